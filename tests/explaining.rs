//! `explain` and `diff`.

use serde_json::json;

use crate::families::CONVERSATIONS;
use crate::support::{SMALL, Scratch, chat, json_lines, parse};

#[test]
fn each_kind_of_plan_is_explained() {
    let scratch = Scratch::new();
    scratch.build("");
    scratch.snapshot("explain-text", "explain plan.json");
    scratch.snapshot("explain-pictures", &format!("explain llava --input model=fixtures/families/llava-clip {CONVERSATIONS} --set lora_rank=2"));
    scratch.snapshot("explain-pairs", "explain translate --set seq_len=8");
    scratch.snapshot("explain-table", "explain tabular --set train.steps=10");
}

#[test]
fn recipes_models_and_codes_are_explained() {
    let scratch = Scratch::new();
    let recipe = scratch.ok("explain tabular").stdout;
    assert!(
        recipe.contains("plugins: hf-model, tabular") && recipe.contains("downloads: none"),
        "{recipe}"
    );
    scratch.write("model/config.json", scratch.read("fixtures/families/mixtral/config.json"));
    scratch.snapshot("explain-model", "explain model --set parallel.devices=2 --set lora_rank=1");
    scratch.fails("explain model --set optimizer.lr=1", &["error[no-effect]"]);
    assert!(scratch.ok("explain not-divisible").stdout.starts_with("not-divisible: One size"));
    scratch.fails("explain not-divisable", &["did you mean `not-divisible`"]);
}

#[test]
fn truncation_is_counted_in_tokens() {
    let scratch = Scratch::new();
    // The template adds " User: ", " Assistant: " and the end token to each.
    scratch.write(
        "chats.jsonl",
        json_lines([10, 20, 40].map(|length| chat("?", &"a".repeat(length), &[]))),
    );
    let explain = |seq_len| {
        parse(scratch.ok(&format!("explain finetune --input data=chats.jsonl --set data.split=100 --set seq_len={seq_len} --json")).stdout)
    };
    let whole = explain(100)["data"].clone();
    let longest = whole["lengths"]["max"].as_u64().unwrap();
    assert_eq!(
        [&whole["lengths"]["min"], &whole["lengths"]["median"], &whole["lost_tokens"]],
        [longest - 30, longest - 20, 0]
    );
    let cut = explain(longest - 23)["data"].clone();
    assert_eq!(
        (&cut["truncated_samples"], &cut["lost_tokens"], &cut["lengths"]),
        (&json!(2), &json!(26), &whole["lengths"])
    );
}

#[test]
fn plans_and_runs_are_compared() {
    let scratch = Scratch::new();
    scratch.build("-o a.json");
    scratch.write("other/corpus.txt", scratch.read("corpus.txt"));
    scratch.ok(&format!("build gpt --input data=other/corpus.txt {SMALL} -o b.json --set optimizer.lr=0.1 --set eval.every=2"));
    scratch.snapshot("diff-plans", "diff a.json b.json");
    assert_eq!(scratch.ok("diff a.json a.json").stdout, "the plans are the same\n");

    scratch.ok("run a.json --out a");
    scratch.ok("run a.json --out short --stop-after 3 --set checkpoint.keep=1");
    scratch.ok("run b.json --out b");
    let compare = |other: &str| parse(scratch.ok(&format!("diff a {other} --json")).stdout);
    let (short, other) = (compare("short"), compare("b"));
    assert_eq!(
        json!([
            short["same_run"],
            short["runs"]["step"]["old"],
            short["runs"]["step"]["new"],
            short["runs"]["first_different_step"]
        ]),
        json!([true, 8, 3, null])
    );
    assert_eq!(
        json!([other["same_run"], other["runs"]["first_different_step"]]),
        json!([false, 2])
    );
    let rate = json!({ "field": "optimizer.lr", "effect": "result", "old": 0.002, "new": 0.1 });
    assert!(other["differences"].as_array().unwrap().contains(&rate), "{other}");
    assert_eq!(compare("a.json")["same_run"], true);
}
