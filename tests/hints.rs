//! Following a hint works: each case runs again with the flags that its hint names.

use serde_json::json;

use crate::support::{SMALL, Scratch, chat, json_lines, parse};

/// Those of the first suggestion, with `values` in place of its capitals.
fn flags_of(hint: &str, values: &[(&str, &str)]) -> String {
    let flags = hint.split('`').skip(1).step_by(2).find(|quoted| quoted.starts_with("--"));
    let flags = flags.unwrap_or_else(|| panic!("no flag in: {hint}")).replace('\'', "");
    values.iter().fold(flags, |flags, (old, new)| flags.replace(old, new))
}

#[test]
fn the_flags_that_a_hint_names_mend_its_problem() {
    let scratch = Scratch::new();
    let llama = json!({ "model_type": "llama", "hidden_size": 4096, "num_hidden_layers": 32,
        "num_attention_heads": 32, "intermediate_size": 14336, "vocab_size": 128256 });
    scratch.write("large/config.json", llama.to_string());
    scratch.copy_folder("fixtures/families/llama", "bare");
    for name in ["tokenizer.json", "tokenizer_config.json"] {
        std::fs::remove_file(scratch.path("bare").join(name)).unwrap();
    }
    let chats = || (0..40).map(|n| chat(&format!("{n}?"), "Yes", &[]));
    scratch.write("chats.jsonl", json_lines(chats()));
    scratch.write("few.jsonl", json_lines(chats().take(3)));
    scratch.write("odd.jsonl", json_lines(chats().chain([chat("And?", "", &[])])));
    scratch.write(
        "labelled.jsonl",
        json_lines(chats().map(|mut it| {
            it["label"] = true.into();
            it
        })),
    );
    scratch
        .write("seen.jsonl", json_lines(chats().chain([chat("<image>Why?", "So", &["wide.png"])])));

    let values = [
        ("=FILE", "=fixtures/families/llama"),
        ("=SOURCE", "=fixtures/families/llama"),
        ("=N", "=64"),
        ("=FOLDER", "=fixtures/families/images"),
    ];
    for line in [
        "explain large --set lora_rank=16 --set seq_len=2048 --set parallel.memory=16GB",
        "explain large --set parallel.memory=40GB",
        "explain large --set quantize=nf4",
        &format!("build gpt {SMALL} --set rope_base=100"),
        "build finetune --input model=bare --input data=chats.jsonl --set template=molmo",
        "build finetune --input data=chats.jsonl",
        "build finetune --input data=few.jsonl",
        "build finetune --input data=odd.jsonl",
        "build finetune --input data=labelled.jsonl",
        "build finetune --input data=chats.jsonl --set seq_len=4",
        "build preference --input data=labelled.jsonl",
        "build llava --input data=seen.jsonl --set data.split=100",
    ] {
        let problems = |line: &str| {
            Vec::from_iter(scratch.run(&format!("{line} --json")).stderr.lines().map(parse))
        };
        let found = problems(line);
        let of = |severity: &str| found.iter().find(|it| it["severity"] == severity);
        let problem = of("error").or(of("warning")).unwrap_or_else(|| panic!("{line}"));
        let mended = format!("{line} {}", flags_of(problem["hint"].as_str().unwrap(), &values));
        let remains =
            problems(&mended).into_iter().find(|it| it["severity"] == "error" || it == problem);
        assert_eq!(remains, None, "{mended}");
    }
}

#[test]
fn a_config_is_costed_by_stage_with_a_duration() {
    let scratch = Scratch::new();
    let costs = |flags: &str| {
        parse(scratch.ok(&format!("explain fixtures/families/llava-clip {flags} --json")).stdout)
    };
    let trained = |flags: &str| {
        ["vision", "connector", "decoder"].map(|part| costs(flags)["parts"][part]["trained"] != 0)
    };
    assert_eq!(trained("--set stage=1"), [false, true, false]);
    assert_eq!(trained(""), [false, true, true]);
    assert_eq!(trained("--set freeze=language"), [true, true, false]);
    scratch.fails("explain fixtures/families/llama --set stage=1", &["has stages"]);

    let timed = costs(
        "--gpu A100 --set parallel.devices=4 --set train.steps=10 --set train.global_batch=8",
    );
    let expected = 80.0 * timed["flops_per_sample"].as_f64().unwrap() / (4.0 * 0.35 * 312e12);
    assert!((timed["duration"]["seconds"].as_f64().unwrap() / expected - 1.0).abs() < 1e-9);
    scratch.fails("explain fixtures/families/llama --gpu abacus", &["h100"]);
}
