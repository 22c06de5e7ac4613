//! Each record and each field is accounted for.

use std::collections::BTreeSet;

use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use serde_json::{Value, json};

use crate::dialogue::{FULL, plan_with, shown};
use crate::support::{Scratch, chat, for_all, json_lines, parse};

/// Whether each record of a file is good, and the file's format.
fn any_file() -> impl Strategy<Value = (Vec<bool>, &'static str)> {
    (prop::collection::vec(prop::bool::weighted(0.85), 5..25), select(vec!["csv", "jsonl", "json"]))
}

/// Each record has a number of its own, from `first` on.
fn text_of(are_good: &[bool], format: &str, recipe: &str, first: usize) -> String {
    let rows = Vec::from_iter((first..).zip(are_good.iter().copied()));
    let (a, b) = if recipe == "gpt" { ("id", "text") } else { ("question", "answer") };
    let record = |&(n, is_good): &(usize, bool)| {
        if is_good { json!({ a: n, b: format!("{n}") }) } else { json!({ a: n }) }
    };
    let row =
        |&(n, is_good): &(usize, bool)| format!("{n},{n}{}\n", if is_good { "" } else { ",more" });
    match format {
        "csv" => format!("{a},{b}\n{}", String::from_iter(rows.iter().map(row))),
        "jsonl" => json_lines(rows.iter().map(record)),
        _ => Value::from_iter(rows.iter().map(record)).to_string(),
    }
}

#[test]
fn for_any_mix_of_files_all_that_is_found_is_trained_held_out_or_left_out() {
    let places = ["a", "sub/b", "deep/er/c", "train-0", "dev/d", "valData", "test/e", "sub/test_1"];
    let others = prop::collection::vec(prop::option::weighted(0.7, any_file()), places.len() - 1);
    for_all(
        18,
        (select(vec!["finetune", "gpt", "tabular"]), any_file(), others),
        |(recipe, first, others)| {
            let (scratch, mut written, mut good) = (Scratch::new(), 0, [0; 3]);
            for (number, file) in [Some(first)].into_iter().chain(others).enumerate() {
                let Some((are_good, format)) = file else { continue };
                let format = if recipe == "tabular" { "csv" } else { format };
                scratch.write(
                    &format!("data/{}.{format}", places[number]),
                    text_of(&are_good, format, recipe, written),
                );
                written += are_good.len();
                good[number.saturating_sub(2) / 2] +=
                    are_good.iter().filter(|&&is_good| is_good).count();
            }
            scratch.write("data/README.md", "About the data.");
            let length = if recipe == "gpt" { "--set seq_len=2" } else { "" };
            let line = format!(
                "explain {recipe} --input data=data --set size=tiny {length} --set data.split=100 --set data.on_bad_sample=skip --json"
            );
            let ledger = &parse(scratch.ok(&line).stdout)["data"]["ledger"];
            let left_out: u64 =
                ledger["left_out"].as_object().unwrap().values().flat_map(Value::as_u64).sum();
            assert_eq!(ledger["found"], written);
            assert_eq!(
                json!(["train", "validation", "test"].map(|part| &ledger[part])),
                json!(good)
            );
            assert_eq!(good.iter().sum::<usize>() + left_out as usize, written);
        },
    );
}

/// The pointers to a record's objects, and to its plain values.
fn places(value: &Value, at: String, found: &mut Vec<String>) {
    match value {
        Value::Array(items) => {
            items.iter().zip(0..).for_each(|(item, n)| places(item, format!("{at}/{n}"), found))
        }
        Value::Object(fields) => {
            fields.iter().for_each(|(key, item)| places(item, format!("{at}/{key}"), found))
        }
        _ => {}
    }
    found.extend((!value.is_array()).then_some(at));
}

fn any_record() -> impl Strategy<Value = Value> {
    let answer =
        json!({ "role": "assistant", "content": "A", "weight": 1, "reasoning_content": "R" });
    let call = json!({ "id": "c", "function": { "name": "f", "arguments": { "x": [1, true] } } });
    let question =
        json!({ "role": "user", "name": "n", "content": [{ "type": "text", "text": "Q" }] });
    let layouts = vec![
        json!({ "instruction": "I", "input": "X", "context": "Y", "output": "O", "thinking": "T" }),
        json!({ "prompt": [question], "completion": [answer] }),
        json!({ "conversations": [{ "from": "human", "value": "Q" }, { "from": "gpt", "value": "A", "loss": true }] }),
        json!({ "messages": [
            question,
            { "role": "assistant", "content": "C", "tool_calls": [call], "train": false },
            { "role": "tool", "content": "T", "tool_call_id": "c" },
            answer,
        ] }),
    ];
    let extras = vec![
        ("system", json!("S")),
        ("history", json!([["H", "J"]])),
        ("tools", json!([{ "name": "f", "description": "D" }])),
        ("chat_template_kwargs", json!({ "style": "Z" })),
    ];
    (select(layouts), subsequence(extras, 0..=4)).prop_map(|(mut record, extras)| {
        extras.into_iter().for_each(|(name, value)| record[name] = value);
        record
    })
}

#[test]
fn changing_any_field_changes_the_sample_or_the_verdict_or_is_reported() {
    let scratch = Scratch::new();
    for_all(16, any_record(), |record| {
        let mut pointers = Vec::new();
        places(&record, String::new(), &mut pointers);
        // A variable that the template never reads has no effect in transformers either.
        pointers.retain(|pointer| pointer != "/chat_template_kwargs");
        let changed = pointers.iter().map(|pointer| {
            let mut record = record.clone();
            match record.pointer_mut(pointer).unwrap() {
                Value::Object(fields) => _ = fields.insert("novel".into(), "N".into()),
                Value::String(text) => text.push('!'),
                Value::Bool(truth) => *truth ^= true,
                number => *number = 0.into(),
            }
            record
        });
        scratch.write(
            "v.jsonl",
            json_lines([record.clone()].into_iter().chain(changed).chain([chat(
                "Last?",
                "Yes.",
                &[],
            )])),
        );
        plan_with(&scratch, FULL, "v.jsonl");
        let prepared = scratch.open_plan();
        let (samples, ledger) = (shown(&prepared), prepared.dataset.ledger());
        // Only the extra column leaves the sample as it was.
        assert_eq!(
            samples.iter().filter(|sample| **sample == samples[0]).count(),
            2,
            "{record}\n{samples:#?}"
        );
        assert_eq!(json!(ledger.unread["novel"]), 1);
        assert_eq!(
            samples.len() as u64 + ledger.left_out.values().sum::<u64>(),
            2 + pointers.len() as u64
        );
    });
}

#[test]
fn a_sorted_file_is_shuffled_before_it_is_split() {
    let scratch = Scratch::new();
    scratch.write(
        "d.jsonl",
        json_lines((0..400).map(|n| chat(&format!("{n}?"), ["a", "b", "c", "d"][n / 100], &[]))),
    );
    let samples = shown(&scratch.prepare("finetune --input data=d.jsonl --set size=tiny"));
    let answers =
        BTreeSet::from_iter(samples.iter().map(|sample| sample.split_once('⟦').unwrap().1));
    assert_eq!((samples.len(), answers.len()), (20, 4));
}

#[test]
fn what_is_bound_as_held_out_is_never_trained_on() {
    let scratch = Scratch::new();
    for name in ["a", "b"] {
        scratch.write(&format!("data/{name}.jsonl"), json_lines([chat(name, "A", &[])]));
    }
    let line = "explain finetune --set size=tiny --input validation=data/b.jsonl --input data=data";
    let ledger = &parse(scratch.ok(&format!("{line} --json")).stdout)["data"]["ledger"];
    assert_eq!([&ledger["found"], &ledger["train"], &ledger["validation"]], [2, 1, 1]);
    scratch.fails(&format!("{line}/b.jsonl"), &["both held out and trained on"]);
    scratch.fails("build finetune --input data=data/b.jsonl --input test=data", &["both held out"]);
    scratch.write("data/more.xlsx", "PK");
    scratch.fails(line, &["more.xlsx", "cannot be read"]);
}

#[test]
fn text_that_the_tokenizer_cannot_spell_is_refused_and_a_little_is_counted() {
    let scratch = Scratch::new();
    let line = "build translate --input model=fixtures/families/t5 --input source=s --input target=t --set data.split=100";
    scratch.write("s", "the cat\n".repeat(40));
    scratch.write("t", "Кошка спит\n".repeat(40));
    scratch.fails(line, &["cannot spell"]);
    scratch.write("t", "the cat\n".repeat(39) + "the Ж\n");
    assert!(scratch.ok(line).stderr.contains("warning[bad-tokenizer]: 1 of "));
}

#[test]
fn partitioned_parquet_has_its_partition_columns() {
    let scratch = Scratch::new();
    for place in ["North", "South%20West"] {
        scratch.write(
            &format!("set/zone={place}/0.parquet"),
            scratch.read("fixtures/parquet/table.parquet"),
        );
    }
    scratch.ok("build tabular --input data=set --set size=tiny");
    let columns = &scratch.json("plan.json")["tokenizers"]["tokenizer-1"]["codec"]["columns"];
    let zone = columns.as_array().unwrap().iter().find(|column| column["name"] == "zone").unwrap();
    assert_eq!(zone["coding"]["values"], json!(["North", "South West"]));
}
