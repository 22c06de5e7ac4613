//! What the samples or prompts of a batch start with is computed once, and changes no result.

use serde_json::{Value, json};

use crate::families::NEWER;
use crate::sharding::{STEADY, assert_matches};
use crate::support::{Scratch, json_lines, parse};

const PREAMBLE: &str = "Tell of the sea at dawn. ";
const IMAGES: &str = "--input images=fixtures/families/images";

/// Neighbours part before a picture, after the same one, at another one, and without any.
fn conversations() -> String {
    let record = |(question, images): (&str, &[&str])| {
        let messages = json!([
            { "role": "user", "content": format!("{PREAMBLE}{question}") },
            { "role": "assistant", "content": "the sea is wide." },
        ]);
        json!({ "messages": messages, "images": images })
    };
    let questions: [(_, &[_]); 6] = [
        ("<image>\nWhy?", &["wide.png"]),
        ("<image>\nWhat is it?", &["wide.png"]),
        ("<image>\nIs it tall?", &["wide.png"]),
        ("<image>\nIs it so?", &["tall.png"]),
        ("And this? <image>", &["plump.png"]),
        ("And the month?", &[]),
    ];
    json_lines(questions.map(record))
}

fn seeing_families() -> impl Iterator<Item = &'static str> {
    NEWER.into_iter().filter(|family| family.starts_with("vision-")).chain(["idefics3"])
}

#[test]
fn a_micro_batch_trains_as_its_samples_do_alone() {
    let scratch = Scratch::new();
    scratch.write("chats.jsonl", conversations());
    for family in seeing_families() {
        let gathers = [1, 6].map(|size| {
            let line = format!(
                "run llava --input model=fixtures/families/{family} {IMAGES} {STEADY} --input data=chats.jsonl \
                --input validation=chats.jsonl --set data.allow_overlap=true --set freeze=[] --set train.steps=3 \
                --set train.global_batch=6 --set train.micro_batch={size} --out {family}-{size} --profile --json"
            );
            let rows = parse(scratch.ok(&line).stdout)["profile"].take();
            let calls = |name: &str| {
                let named = |row: &&Value| row["name"] == name;
                rows.as_array().unwrap().iter().find(named).unwrap()["calls"].as_f64().unwrap()
            };
            calls("gather_rows") / calls("head_loss")
        });
        // Each layer gathers its keys and its values.
        assert!(gathers[1] >= gathers[0] + 2.0, "{family}: {gathers:?}");
        assert_matches(&scratch, &format!("{family}-6"), &format!("{family}-1"));
    }
}

#[test]
fn prompts_that_start_alike_get_the_texts_that_they_get_alone() {
    let scratch = Scratch::new();
    let endings = ["", "", "why", "the sea is wide and the month is March", "so", "so so"];
    scratch.write("texts.txt", endings.map(|ending| format!("{PREAMBLE}{ending}\n")).concat());
    scratch.write("chats.jsonl", conversations());
    let families = ["llama", "gpt2", "mixtral", "idefics3"].into_iter().chain(NEWER);
    for (family, choice) in families.zip(["--seed 3", "--beams 3", "--greedy"].iter().cycle()) {
        let sees = seeing_families().any(|own| own == family);
        let prompts = if sees { &format!("chats.jsonl {IMAGES}") } else { "texts.txt" };
        let line = format!(
            "generate fixtures/families/{family} --prompts {prompts} --max-tokens 20 --json {choice}"
        );
        let [alone, all] =
            ["--batch 1", ""].map(|batch| scratch.ok(&format!("{line} {batch}")).stdout);
        assert!(alone.lines().count() == 6 && all == alone, "{family}:\n{alone}\n{all}");
    }
}
