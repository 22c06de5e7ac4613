//! Baselines, and answers to records and in a conversation.

use serde_json::{Value, json};

use crate::families::CONVERSATIONS;
use crate::support::{Scratch, assert_close, chat, json_lines, parse};

const LLAMA: &str = "fixtures/families/llama";
const GREEDY: &str = "--greedy --max-tokens 6 --json";

fn with_chats() -> Scratch {
    let scratch = Scratch::new();
    scratch.write("train.jsonl", json_lines((0..8).map(|n| chat(&format!("{n}?"), "Yes.", &[]))));
    let mut held = chat("Why?", "So", &[]);
    held["id"] = "q1".into();
    scratch.write("held.jsonl", json_lines([held]));
    scratch
}

fn tune(scratch: &Scratch, more: &str) -> String {
    let inputs =
        format!("--input model={LLAMA} --input data=train.jsonl --input validation=held.jsonl");
    scratch.ok(&format!("run finetune {inputs} --set template=molmo --out run {more}")).stdout
}

fn results(scratch: &Scratch, line: &str) -> Vec<Value> {
    scratch.ok(line).stdout.lines().map(parse).collect()
}

#[test]
fn a_run_begins_with_the_loss_that_eval_gives_its_base() {
    let mut losses = Vec::new();
    for (quantize, lora) in [("", ""), ("--set quantize=nf4", "--set lora_rank=2")] {
        let scratch = with_chats();
        tune(&scratch, &format!("{quantize} {lora} --set train.steps=3 --stop-after 1"));
        let base =
            format!("eval {LLAMA} --input data=held.jsonl --set template=molmo {quantize} --json");
        let before = results(&scratch, &base)[0]["loss"].as_f64().unwrap();
        assert!(scratch.ok("run run").stdout.contains(&format!("{before:.4} before")));
        assert_close(&scratch.metric("run", "initial_val_loss"), &[before], 1e-6);
        assert_eq!(scratch.metric("run", "step"), [1.0, 2.0, 3.0]);
        assert!(
            String::from_utf8(scratch.read("run/report.html"))
                .unwrap()
                .contains("Validation loss before")
        );
        losses.push(before);
    }
    assert_ne!(losses[0], losses[1]);
}

#[test]
fn a_base_model_of_each_kind_is_measured_and_generates() {
    let scratch = Scratch::new();
    let corpus = format!("--input data={LLAMA}/expected/corpus --set seq_len=20");
    let loss =
        results(&scratch, &format!("eval {LLAMA} {corpus} --json"))[0]["loss"].as_f64().unwrap();
    assert_close(
        &[loss],
        &[scratch.json(&format!("{LLAMA}/expected/values.json"))["loss"].as_f64().unwrap()],
        1e-4,
    );
    for family in ["llama", "t5", "idefics3", "molmo"] {
        scratch.ok(&format!("generate fixtures/families/{family} --prompt the --max-tokens 2"));
    }
    scratch.fails(&format!("eval {LLAMA}"), &["no data of its own"]);
    scratch.fails(&format!("generate {LLAMA} --best"), &["has no checkpoints"]);
}

#[test]
fn records_are_answered_in_order_without_their_gold_answers() {
    let scratch = with_chats();
    tune(&scratch, "--set train.steps=1");
    let said = |role: &str, content: &str| json!({ "role": role, "content": content });
    let records = [
        json!({ "id": 7, "messages": [said("user", "Why?"), said("assistant", "the sea at dawn")] }),
        json!({ "id": "b", "instruction": "Why?" }),
        json!({ "conversations": [{ "from": "human", "value": "Why?" }, { "from": "gpt", "value": "" }] }),
        json!({ "id": 9, "system": "Be wide.", "prompt": "Why?", "completion": "So" }),
    ];
    scratch.write("asked.jsonl", json_lines(records));
    let text = |flags: &str| {
        results(&scratch, &format!("generate run --prompt Why? {flags} {GREEDY}"))[0]["text"]
            .clone()
    };
    let (plain, instructed) = (text(""), text("--system Be␣wide."));
    assert_ne!(plain, instructed);
    let from_file = results(&scratch, &format!("generate run --prompts asked.jsonl {GREEDY}"));
    let field = |name: &str| Value::from_iter(from_file.iter().map(|it| it[name].clone()));
    assert_eq!(field("id"), json!([7, "b", null, 9]));
    assert_eq!(field("text"), json!([plain, plain, plain, instructed]));
    let piped =
        scratch.run_after("exec <asked.jsonl", &format!("generate run --prompts - {GREEDY}"));
    assert_eq!(Vec::from_iter(piped.stdout.lines().map(parse)), from_file);

    scratch.write(
        "bad.jsonl",
        json_lines([json!({ "prompt": "Why?" }), json!({ "prompt": "Q".repeat(5000) })]),
    );
    let refused = scratch.run("generate run --prompts bad.jsonl");
    assert!(
        refused.stdout.is_empty() && refused.stderr.contains("bad.jsonl:2"),
        "{}",
        refused.stderr
    );
    scratch.fails(
        &format!("generate {LLAMA} --recipe gpt --prompts asked.jsonl"),
        &["takes text, not records"],
    );
    let piped = scratch
        .run_after("exec <asked.jsonl", &format!("generate {LLAMA} --recipe gpt --prompts -"));
    assert!(piped.stdout.is_empty() && piped.stderr.contains("takes text, not records"));
}

#[test]
fn a_chat_remembers_its_turns() {
    let scratch = with_chats();
    tune(&scratch, "--set train.steps=1");
    scratch.write("typed.txt", "Why?\n\nAnd?\n");
    let turns =
        scratch.run_after("exec <typed.txt", &format!("generate run --chat {GREEDY}")).stdout;
    let [first, second] = &Vec::from_iter(turns.lines().map(parse))[..] else { panic!("{turns}") };
    scratch.write(
        "whole.jsonl",
        json_lines([json!({ "history": [["Why?", first["text"]]], "prompt": "And?" })]),
    );
    assert_eq!(
        results(&scratch, &format!("generate run --prompts whole.jsonl {GREEDY}"))[0]["text"],
        second["text"]
    );
    assert_ne!(
        results(&scratch, &format!("generate run --prompt And? {GREEDY}"))[0]["text"],
        second["text"]
    );
}

#[test]
fn records_take_their_pictures_from_the_runs_folder() {
    let scratch = Scratch::new();
    scratch.ok(&format!("run llava --input model=fixtures/families/idefics3 {CONVERSATIONS} --set train.steps=1 --out run"));
    scratch.write(
        "asked.jsonl",
        json_lines(
            ["wide.png", "tall.png"].map(|name| json!({ "image": name, "question": "Why?" })),
        ),
    );
    let answers = results(&scratch, &format!("generate run --prompts asked.jsonl {GREEDY}"));
    for (answer, name) in answers.iter().zip(["wide.png", "tall.png"]) {
        let alone =
            format!("generate run --prompt Why? --image fixtures/families/images/{name} {GREEDY}");
        assert_eq!(answer["text"], results(&scratch, &alone)[0]["text"]);
    }
    assert_eq!(answers.len(), 2);
}

#[test]
fn eval_gives_whole_answers_with_their_ids() {
    let scratch = with_chats();
    tune(&scratch, "--set train.steps=1 --set eval.answers=1");
    assert!(String::from_utf8(scratch.read("run/report.html")).unwrap().contains(">Why?<"));
    let generated = &results(&scratch, "generate run --prompt Why? --greedy --json")[0];
    let answer = &results(&scratch, "eval run --answers 1 --json")[0]["answers"][0];
    assert_eq!(answer["given"], generated["text"].as_str().unwrap().trim());
    assert_eq!(answer["cut"], generated["ending"] == "length");
    assert_eq!((&answer["id"], &answer["question"]), (&json!("q1"), &json!("Why?")));
    assert!(scratch.ok("eval run --answers 1 --max-tokens 1").stdout.contains("(cut short)"));
}

#[test]
fn the_normalized_score_ignores_case_and_punctuation_but_not_numbers() {
    for (given, expected, is_alike) in [
        ("Yes.", "yes", true),
        ("“Left  lung”", "left-lung", true),
        ("It’s 3.", "its 3", true),
        ("是。", "是", true),
        ("1.5", "15", false),
        ("-1", "1", false),
        ("C", "C++", false),
        ("!", "?", false),
    ] {
        assert_eq!(recipec_train::scores::is_alike(given, expected), is_alike, "{given}");
    }
}
