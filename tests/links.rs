//! Links in folders from strangers, and outputs that would replace the user's files.

use std::fs;

use crate::support::{SMALL, Scratch, chat, json_lines, prose};

const MINE: &str = "line one\n{\"my\": \"notes\"}";

#[test]
fn a_run_writes_through_no_link_in_its_folder() {
    let scratch = Scratch::new();
    scratch.build("");
    scratch.write("mine/notes.txt", MINE);
    let refused = [".lock", "metrics.jsonl", "tensorboard", "checkpoints"];
    for name in refused.into_iter().chain(["report.html", "samples.json"]) {
        let run = format!("run{name}");
        scratch.ok(&format!("run plan.json --out {run} --stop-after 2"));
        let is_folder = scratch.path(&run).join(name).is_dir();
        fs::rename(scratch.path(&run).join(name), scratch.path(&format!("old{name}"))).unwrap();
        scratch.link(&format!("{run}/{name}"), if is_folder { "mine" } else { "mine/notes.txt" });
        if refused.contains(&name) {
            scratch.fails(&format!("run {run}"), &["error[output-in-use]", name]);
        } else {
            scratch.ok(&format!("run {run}"));
        }
        assert!(
            scratch.list("mine") == ["notes.txt"]
                && scratch.read("mine/notes.txt") == MINE.as_bytes()
        );
    }

    scratch.ok("run plan.json --out run --stop-after 2");
    fs::hard_link(scratch.path("run/metrics.jsonl"), scratch.path("mine/metrics.jsonl")).unwrap();
    scratch.ok("run run");
    assert_eq!(scratch.metric("mine", "step"), [1.0, 2.0]);
}

#[test]
fn an_output_replaces_only_what_is_wholly_of_its_kind_and_no_input() {
    let scratch = Scratch::new();
    scratch.build("");
    scratch.ok("run plan.json --out run");
    scratch.ok("recipes --save components");
    let record = r#"{"format": 1, "recipe": {"name": "Pancakes"}, "inputs": {}, "model": {}}"#;
    let with_notes = |name: &str| [scratch.read(name), b"my notes".into()].concat();
    let mut annotated = scratch.json("plan.json");
    annotated["notes"] = "mine".into();
    for (command, content) in [
        ("build gpt -o", format!("{record}\n{record}\n").into_bytes()),
        ("build gpt -o", with_notes("plan.json")),
        ("build gpt -o", annotated.to_string().into()),
        ("report run -o", with_notes("run/report.html")),
        ("report run -o", scratch.read("plan.json")),
    ] {
        scratch.write("file", &content);
        scratch.fails(&format!("{command} file"), &["error[output-in-use]"]);
        assert!(scratch.read("file") == content);
    }
    scratch.ok("recipes --save components");
    scratch.write("components/gpt.wasm", b"\0asm\x01\0\0\0");
    scratch.fails("recipes --save components", &["is not a component"]);

    scratch.write("plans.txt", scratch.read("plan.json"));
    scratch.fails(
        &format!("build gpt --input data=plans.txt {SMALL} -o ./plans.txt"),
        &["one of the plan's inputs"],
    );
    fs::remove_file(scratch.path("run/samples.json")).unwrap();
    scratch.fails("build gpt -o run/samples.json", &["belongs to a run"]);
}

fn with_private_files() -> Scratch {
    let scratch = Scratch::new();
    scratch.write("private/diary.txt", prose(50));
    scratch.write(
        "private/rows.csv",
        String::from_iter((0..40).map(|row| format!("a{},b{}\n", row % 3, row % 5))),
    );
    scratch.copy_folder("fixtures/families/images", "private");
    scratch.copy_folder("fixtures/families/qwen2", "private");
    scratch
}

#[test]
fn no_link_leads_a_build_out_of_a_bound_folder_unless_it_is_allowed() {
    let scratch = with_private_files();
    scratch.write("chats.jsonl", json_lines([chat("<image>", "Mine", &["more/wide.png"])]));
    scratch.link("texts/more", "private");
    scratch.link("text/diary.txt", "private/diary.txt");
    scratch.link("table/rows.csv", "private/rows.csv");
    scratch.link("images/more", "private");
    let mut lines = vec![
        format!(
            "gpt --input data=texts {SMALL} --set data.on_bad_sample=skip --set data.fields.text=a0"
        ),
        format!("gpt --input data=text {SMALL}"),
        "tabular --input data=table".to_owned(),
        "llava --input data=chats.jsonl --input images=images --set data.split=100".to_owned(),
    ];
    for file in ["model.safetensors", "config.json", "tokenizer.json", "generation_config.json"] {
        scratch.copy_folder("private", &format!("model-{file}"));
        fs::remove_file(scratch.path(&format!("model-{file}/{file}"))).unwrap();
        scratch.link(&format!("model-{file}/{file}"), &format!("private/{file}"));
        lines.push(format!("gpt --input model=model-{file} --set seq_len=16"));
    }
    for line in &lines {
        scratch.fails(&format!("build {line}"), &["error[access-denied]", "--allow-read"]);
    }
    for line in &lines[1..] {
        scratch.ok(&format!("build {line} --allow-read private"));
        scratch.ok("check plan.json");
    }
    scratch.fails("build gpt --allow-read nowhere", &["`nowhere` does not exist"]);

    scratch.build("");
    scratch.ok("run plan.json --out run");
    scratch.fails("eval run --input data=text", &["error[access-denied]"]);
    scratch.ok("eval run --input data=text --allow-read private");
}

#[test]
fn links_within_a_folder_or_a_hubs_cache_and_a_bound_link_are_followed() {
    let scratch = with_private_files();
    scratch.write("texts/.store/a", prose(50));
    scratch.link("texts/a.txt", "texts/.store/a");
    scratch.link("bound.txt", "private/diary.txt");
    scratch.ok(&format!("build gpt --input data=texts --input data=bound.txt {SMALL}"));

    let snapshot = "elsewhere/models--org--name/snapshots/abc";
    for name in scratch.list("private") {
        scratch.write(
            &format!("elsewhere/models--org--name/blobs/{name}"),
            scratch.read(&format!("private/{name}")),
        );
        scratch.link(
            &format!("{snapshot}/{name}"),
            &format!("elsewhere/models--org--name/blobs/{name}"),
        );
    }
    scratch.ok(&format!("build gpt --input model={snapshot} --set seq_len=16"));
}

#[test]
fn a_bound_run_leads_to_no_other_runs_checkpoints() {
    let scratch = Scratch::new();
    scratch.build("");
    scratch.ok("run plan.json --out private");
    for (run, link) in [("a", "checkpoints"), ("b", "checkpoints/step-8")] {
        scratch.write(&format!("{run}/plan.json"), scratch.read("plan.json"));
        scratch.link(&format!("{run}/{link}"), &format!("private/{link}"));
        scratch.fails(&format!("build gpt --input model={run}"), &["error[access-denied]"]);
    }
    assert!(!scratch.path("private/checkpoints/step-8/keep").exists());
}

#[test]
fn an_output_keeps_its_permissions_and_an_empty_folder_its_place() {
    use std::os::unix::fs::{MetadataExt, PermissionsExt};
    let scratch = Scratch::new();
    scratch.build("");
    scratch.ok("run plan.json --out run");
    fs::create_dir(scratch.path("out")).unwrap();
    for (name, mode) in [("out", 0o700), ("plan.json", 0o600)] {
        fs::set_permissions(scratch.path(name), PermissionsExt::from_mode(mode)).unwrap();
    }
    let look =
        |name: &str| scratch.path(name).metadata().map(|it| (it.mode() & 0o777, it.ino())).unwrap();
    let before = look("out");
    scratch.build("--set layers=1");
    scratch.ok("export run -o out");
    assert_eq!((look("plan.json").0, look("out")), (0o600, before));
    assert_eq!(scratch.list("out")[..2], ["README.md", "config.json"]);
    scratch.fails("export run -o run/checkpoints/step-9", &["for a run's checkpoints"]);
}
