//! What the scan records, what a sampled one leaves to the run, and what a rebuild remembers.

use serde_json::json;

use crate::support::{Scratch, assert_close, chat, json_lines, prose};

const LLAVA: &str = "llava --input data=chats.jsonl --input images=pictures --set data.split=100 --set template=v1 --set width=16 --set heads=2";

/// Of these twelve, the second and the sixth name a picture that is missing.
fn with_two_bad_records() -> Scratch {
    let scratch = Scratch::new();
    scratch.copy_folder("fixtures/families/images", "pictures");
    let record = |number: usize| {
        chat(
            "<image>",
            &"word ".repeat(1 + number),
            &[if [1, 5].contains(&number) { "gone.png" } else { "wide.png" }],
        )
    };
    scratch.write("chats.jsonl", json_lines((0..12).map(record)));
    scratch
}

#[test]
fn the_plan_lists_what_is_skipped_wherever_the_file_lies() {
    let scratch = with_two_bad_records();
    scratch.ok(&format!("build {LLAVA} --set data.on_bad_sample=skip"));
    let places = ["chats.jsonl:2 (record 2)", "chats.jsonl:6 (record 6)"];
    let expected = json!([{ "input": "data", "source": 0, "reason": "a picture is missing: `gone.png`", "count": 2, "places": places }]);
    assert_eq!(scratch.json("plan.json")["skipped"], expected);

    let records = json_lines([
        json!({ "text": prose(40) }),
        json!({ "txt": "a" }),
        json!({ "text": prose(41) }),
    ]);
    for (folder, name) in [("here", "a.jsonl"), ("there", "b.jsonl")] {
        scratch.write(&format!("{folder}/{name}"), &records);
        let line = format!(
            "build gpt --input data=corpus.txt --input data={folder}/{name} --set data.on_bad_sample=skip"
        );
        assert!(scratch.ok(&line).stderr.contains(&format!("{folder}/{name}:2")));
        let skipped = &scratch.json("plan.json")["skipped"][0];
        assert_eq!(
            (&skipped["source"], &skipped["places"]),
            (&json!(1), &json!([format!("{name}:2")]))
        );
    }
}

#[test]
fn a_bad_sample_that_a_sampled_scan_missed_gets_no_weight() {
    let scratch = with_two_bad_records();
    // Each step takes all the records, so leaving two out beforehand must give the same steps.
    let run = |name: &str, extra: &str| {
        scratch.ok(&format!(
            "run {LLAVA} --set train.steps=3 --set optimizer.eps=1e-5 --out {name} {extra}"
        ))
    };
    run("skipped", "--set train.global_batch=10 --set data.on_bad_sample=skip");
    for devices in ["cpu", "cpu:2"] {
        let said = run(devices, &format!("--set train.global_batch=12 --set train.micro_batch=1 --set data.scan_samples=3 --devices {devices}")).stderr;
        assert_eq!(said.matches("(it gets no weight)").count(), 2, "{said}");
        for field in ["loss", "grad_norm", "tokens"] {
            assert_close(&scratch.metric(devices, field), &scratch.metric("skipped", field), 1e-5);
        }
    }
    assert_eq!(scratch.json("cpu/plan.json")["data"]["scan_samples"], 3);
}

#[test]
fn too_many_bad_samples_stop_the_run_with_a_checkpoint() {
    let scratch = with_two_bad_records();
    scratch.ok(&format!(
        "build {LLAVA} --set train.steps=14 --set train.global_batch=1 --set data.scan_samples=3"
    ));
    scratch.fails(
        "run plan.json --out run --set data.max_bad_samples=0",
        &["error[bad-sample]", "the run saved and stopped"],
    );
    assert!(
        scratch.ok("run run --set data.max_bad_samples=2").stderr.contains("resuming after step")
    );
    assert_eq!(scratch.metric("run", "loss").iter().filter(|loss| loss.is_finite()).count(), 14);
    scratch.fails("build gpt --set data.scan_samples=3", &["error[no-effect]"]);
    scratch
        .fails("build finetune --set packing=true --set data.scan_samples=3", &["error[conflict]"]);
}

#[test]
fn a_plugins_reply_is_remembered_until_what_it_read_changes() {
    let scratch = Scratch::new();
    scratch.write("tables/a.csv", "kind,size\n".to_owned() + &"pear,1\nfig,2\n".repeat(20));
    let build = || {
        scratch.ok("build tabular --input data=tables");
        scratch.json("plan.json")
    };
    let kinds =
        || build()["tokenizers"]["tokenizer-1"]["codec"]["columns"][0]["coding"]["values"].clone();
    assert_eq!(build(), build());
    let remembered = scratch
        .list(".cache/descriptions")
        .into_iter()
        .map(|name| format!(".cache/descriptions/{name}"));
    remembered.for_each(|path| {
        scratch.write(
            &path,
            String::from_utf8(scratch.read(&path)).unwrap().replace(r#"rows\":40"#, r#"rows\":41"#),
        )
    });
    assert_eq!(build()["tokenizers"]["tokenizer-1"]["codec"]["rows"], 41, "the plugin ran again");

    scratch.write("tables/a.csv", "kind,size\n".to_owned() + &"plum,1\nfig,2\n".repeat(20));
    assert_eq!(kinds(), json!(["fig", "plum"]));
    scratch.write("tables/b.csv", "kind,size\nlime,3\n");
    assert_eq!(kinds(), json!(["fig", "lime", "plum"]));
}

#[test]
fn the_usual_length_cuts_no_more_than_a_tenth_of_the_data() {
    let scratch = Scratch::new();
    let write = |long: usize| {
        let answer = |number| "Yes. ".repeat(if number < long { 500 } else { 1 });
        scratch.write(
            "chats.jsonl",
            json_lines((0..20).map(|number| chat("Well?", &answer(number), &[]))),
        );
    };
    let line = "build finetune --input data=chats.jsonl --set data.split=100";
    write(2);
    assert!(scratch.ok(line).stderr.contains("warning[truncated]"));
    write(3);
    scratch.fails(line, &["error[truncated]", "3 of 20", "about 2,5"]);
    scratch.ok(&format!("{line} --set seq_len=2048"));
}
