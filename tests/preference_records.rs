//! The layouts of preference data, and its bad records.

use recipec_data::Sample;
use serde_json::{Value, json};

use crate::conversations::shown;
use crate::families::samples;
use crate::support::{Scratch, json_lines};

const BUILD: &str = "preference --input data=all.jsonl --input validation=all.jsonl \
    --set data.allow_overlap=true --set size=tiny";

fn said(role: &str, text: &str) -> Value {
    json!({ "role": role, "content": text })
}

fn read(records: &[Value], settings: &str) -> Vec<String> {
    let scratch = Scratch::new();
    scratch.write("all.jsonl", json_lines(records.to_vec()));
    let judged = |sample: &Sample| {
        format!("{} {}", sample.verdict.as_ref().unwrap().is_desirable, shown(sample))
    };
    samples(&scratch.prepare(&format!("{BUILD} {settings}"))).iter().map(judged).collect()
}

#[test]
fn every_layout_of_a_pair_gives_the_same_samples() {
    let [question, good, bad] = [("user", "Why?"), ("assistant", "So."), ("assistant", "No.")]
        .map(|(role, text)| said(role, text));
    let gpt = |text| json!({ "from": "gpt", "value": text });
    let records = [
        json!({ "prompt": [question], "chosen": [good], "rejected": [bad] }),
        json!({ "chosen": [question, good], "rejected": [question, bad] }),
        json!({ "prompt": "Why?", "chosen": "So.", "rejected": "No." }),
        json!({ "prompt": "Why?", "chosen": [question, good], "rejected": [question, bad], "messages": [question, good] }),
        json!({ "prompt": [question], "chosen": [question, good], "rejected": [question, bad] }),
        json!({ "instruction": "Why?", "input": "", "chosen": "So.", "rejected": "No." }),
        json!({ "conversations": [{ "from": "human", "value": "Why?" }], "chosen": gpt("So."), "rejected": gpt("No.") }),
        json!({ "messages": [question, good], "rejected_response": "No." }),
        json!({ "messages": [question, good], "rejected_messages": [question, bad] }),
        json!({ "input": { "messages": [question] }, "preferred_output": [good], "non_preferred_output": [bad] }),
        json!({ "Prompt": "Why?", "Chosen": json!([good]).to_string(), "Rejected": json!([bad]).to_string() }),
    ];
    let expected = ["true ¶ User: Why? Assistant:⟦ So.¶⟧", "false ¶ User: Why? Assistant:⟦ No.¶⟧"];
    assert_eq!(read(&records, ""), expected.repeat(records.len()));
    assert_eq!(read(&records[..1], "--set loss=kto"), expected);

    let named =
        "--set data.fields.context=q --set data.fields.answers=up --set data.fields.rejected=down";
    assert_eq!(read(&[json!({ "q": "Why?", "up": "So.", "down": "No." })], named), expected);
}

#[test]
fn only_the_answers_that_are_judged_count() {
    let earlier = [said("user", "A?"), said("assistant", "B."), said("user", "C?")];
    let [good, bad] = ["D.", "E."].map(|text| [&earlier[..], &[said("assistant", text)]].concat());
    let expected = |verdict: bool, text: &str| {
        format!("{verdict} ¶ User: A? Assistant: B.¶ User: C? Assistant:⟦ {text}¶⟧")
    };
    let pairs = [
        json!({ "chosen": good, "rejected": bad }),
        json!({ "history": [["A?", "B."]], "instruction": "C?", "chosen": "D.", "rejected": "E." }),
    ];
    assert_eq!(read(&pairs, ""), vec![[expected(true, "D."), expected(false, "E.")]; 2].concat());

    let labelled = [
        json!({ "messages": good, "label": true }),
        json!({ "prompt": earlier, "completion": bad[3..], "label": "FALSE" }),
        json!({ "history": [["A?", "B."]], "instruction": "C?", "output": "E.", "kto_tag": 0 }),
    ];
    assert_eq!(
        read(&labelled, "--set loss=kto"),
        [expected(true, "D."), expected(false, "E."), expected(false, "E.")]
    );
}

#[test]
fn plain_text_that_is_no_question_is_continued_as_it_is() {
    let expected = ["true The sky is⟦ blue.¶⟧", "false The sky is⟦ green.¶⟧"];
    assert_eq!(
        read(&[json!({ "chosen": "The sky is blue.", "rejected": "The sky is green." })], ""),
        expected
    );
    let explicit =
        |prompt| [json!({ "prompt": prompt, "chosen": " blue.", "rejected": " green." })];
    assert_eq!(read(&explicit("The sky is"), "--set template=plain"), expected);
    assert_eq!(read(&explicit("<|endoftext|>The sky is"), "")[0], "true ¶The sky is⟦ blue.¶⟧");
}

#[test]
fn a_bad_record_is_refused_with_its_cause() {
    let [question, other, good] = [("user", "Why?"), ("user", "How?"), ("assistant", "So.")]
        .map(|(role, text)| said(role, text));
    let long = "la ".repeat(30);
    let scratch = Scratch::new();
    for (record, loss, cause) in [
        (json!({ "prompt": "Why?", "chosen": "So.", "rejected": "So." }), "dpo", "are equal"),
        (json!({ "prompt": "Why?", "chosen": "So.", "rejected": "So. " }), "kto", "are equal"),
        (json!({ "prompt": "Why?", "chosen": "So.", "rejected": "" }), "dpo", "no rejected answer"),
        (json!({ "prompt": "Why?", "chosen": null, "rejected": "No." }), "dpo", "no chosen answer"),
        (json!({ "messages": [question], "rejected": "No." }), "dpo", "no chosen answer"),
        (
            json!({ "chosen": [question, good], "rejected": [other, good] }),
            "dpo",
            "different prompts",
        ),
        (
            json!({ "prompt": [other], "chosen": [question, good], "rejected": [question, said("assistant", "No.")] }),
            "dpo",
            "different prompts",
        ),
        (json!({ "chosen": "So.", "rejected": "No." }), "dpo", "do not start alike"),
        (
            json!({ "q": "Why?", "chosen": "It is so.", "rejected": "It is not." }),
            "dpo",
            "data.fields.context",
        ),
        (
            json!({ "prompt": "Why?", "chosen": format!("{long}a"), "rejected": format!("{long}b") }),
            "dpo",
            "ends before its answers differ",
        ),
        (json!({ "prompt": "Why?", "completion": "So.", "label": true }), "dpo", "loss=kto"),
        (
            json!({ "prompt": "Why?", "completion": "So.", "label": 3 }),
            "kto",
            "neither true nor false",
        ),
        (json!({ "prompt": "Why?", "completion": "So." }), "kto", "`finetune`"),
        (json!({ "messages": [question], "label": true }), "kto", "a label has no answer"),
    ] {
        scratch.write("all.jsonl", json_lines([record]));
        scratch.fails(
            &format!("build {BUILD} --set seq_len=64 --set loss={loss}"),
            &[cause, "all.jsonl:1"],
        );
    }
    scratch.fails(
        "build finetune --input data=fixtures/objectives/pairs.jsonl",
        &["the `preference` recipe"],
    );
}

#[test]
fn both_sides_of_a_pair_see_its_pictures() {
    let scratch = Scratch::new();
    let record = |name| json!({ "prompt": "What is it?", "chosen": "the sea", "rejected": "dawn", "images": [name] });
    scratch.write("all.jsonl", json_lines(["wide.png", "tall.png"].map(record)));
    let inputs =
        "--input model=fixtures/families/llava-clip --input images=fixtures/families/images";
    let build = format!("{} {inputs} --set train.steps=2", BUILD.replace("--set size=tiny", ""));
    let all = samples(&scratch.prepare(&build));
    assert!(
        all[0].tiles == all[1].tiles
            && all[1].tiles != all[2].tiles
            && all[0].labels != all[1].labels
    );
    for loss in ["orpo", "kto"] {
        scratch.ok(&format!("run {build} --set loss={loss} --set lora_rank=2 --out {loss}"));
    }
}
