//! The cases that the project began with, scaled down. Each trains, resumes, and is then used by a
//! new process without its data and tokenizer.

use std::fs;

use crate::corpora::megatron;
use crate::support::{Scratch, parse, prose};
use crate::training::assert_same_run;

/// `inputs/` is gone by the time that `generate` runs.
fn train_and_generate(scratch: &Scratch, build: &str, generate: &str) -> String {
    scratch.ok(&format!("build {build} --set train.steps=6"));
    scratch.ok("run plan.json --out whole");
    scratch.ok("run plan.json --out run --stop-after 2");
    scratch.ok("run run");
    assert_same_run(scratch, "run", "whole", 6);
    for folder in ["inputs", ".cache"] {
        fs::remove_dir_all(scratch.path(folder)).unwrap();
    }
    scratch.ok(&format!("generate run/checkpoints/step-6 {generate}")).stdout
}

#[test]
fn llava_from_json_with_the_v1_template() {
    let scratch = Scratch::new();
    scratch.copy_folder("fixtures/families/images", "inputs/images");
    scratch.write("inputs/chats.jsonl", scratch.read("fixtures/families/conversations.jsonl"));
    let build = "llava --input model=fixtures/families/llava-clip --input data=inputs/chats.jsonl --input images=inputs/images --set template=v1 \
                 --set pad=true --set freeze=[] --set seq_len=256 --set data.split=100 --set train.global_batch=4";
    let answer = train_and_generate(
        &scratch,
        build,
        "--image fixtures/families/images/wide.png --max-tokens 5 --json",
    );
    assert!(parse(answer)["tokens"].as_u64() > Some(0));
}

#[test]
fn tabular_gpt_in_bf16_with_a_warmup_as_long_as_the_run() {
    let scratch = Scratch::new();
    let row = |number: usize| {
        format!(
            "{},{}.{:02},{},{}\n",
            number % 7,
            number * 37 % 200,
            number % 100,
            number % 24,
            ["chip", "swipe"][number % 2]
        )
    };
    scratch.write(
        "inputs/cards.csv",
        "user,amount,hour,use\n".to_owned() + &(0..200).map(row).collect::<String>(),
    );
    let columns = r#"{"amount":{"code_len":3,"base":32,"transform":"yeo_johnson"},"hour":{"code_len":3,"base":47}}"#;
    let build = format!(
        "tabular --input data=inputs/cards.csv --set group_by=user --set columns={columns} --set layers=2 --set width=32 \
         --set ffn=128 --set heads=2 --set seq_len=64 --set dropout=0.1 --set train.global_batch=4 --set train.precision=bf16 \
         --set optimizer.lr=2e-4 --set optimizer.weight_decay=0.01 --set optimizer.schedule.warmup_steps=6 \
         --set optimizer.schedule.min_lr=1e-5 --set eval.every=3 --set data.split=80,20"
    );
    let table = train_and_generate(&scratch, &build, "--rows 20");
    assert!(
        table.starts_with("user,amount,hour,use\n1,") && table.lines().count() == 21,
        "{table}"
    );
}

#[test]
fn mixtral_from_a_blend_of_megatron_files_with_a_growing_batch() {
    let scratch = Scratch::new();
    let pipeline = scratch.json("fixtures/families/gpt2/tokenizer.json")["model"].clone();
    let merge = |pair: &serde_json::Value| {
        format!("{} {}\n", pair[0].as_str().unwrap(), pair[1].as_str().unwrap())
    };
    scratch.write("inputs/vocab.json", pipeline["vocab"].to_string());
    scratch.write(
        "inputs/merges.txt",
        pipeline["merges"].as_array().unwrap().iter().map(merge).collect::<String>(),
    );
    for (name, first) in [("a", 0), ("b", 20)] {
        let documents: Vec<Vec<i64>> = (0..100)
            .map(|number| (0..9).map(|place| first + (number + place) % 20).collect())
            .collect();
        megatron(&scratch, &format!("inputs/{name}"), 8, 2, &documents);
    }
    let build = r#"mixtral --input data=inputs/a --input data=inputs/b --set data.weights=[30,70] --set data.split=90,5,5
        --input tokenizer=inputs/vocab.json --input tokenizer=inputs/merges.txt --set size=tiny --set seq_len=8 --set experts=4
        --set train.global_batch=6 --set train.rampup={"start":2,"increment":2,"samples":8}"#;
    let drawn = scratch.prepare(build).dataset.training().batch(0..100).unwrap();
    assert_eq!(drawn.iter().filter(|sample| sample.tokens[0] < 20).count(), 30);
    assert!(train_and_generate(&scratch, build, "--prompt the --max-tokens 5").starts_with("the"));
    assert_eq!(
        scratch.metric("run", "tokens"),
        [2, 4, 8, 14, 20, 26].map(|samples| f64::from(8 * samples))
    );
    let last = parse(
        String::from_utf8(scratch.read("run/metrics.jsonl")).unwrap().lines().last().unwrap(),
    );
    let load: Vec<Vec<f64>> = serde_json::from_value(last["expert_load"].clone()).unwrap();
    assert!(
        load.len() == 2
            && load
                .iter()
                .all(|block| block.len() == 4 && (block.iter().sum::<f64>() - 1.0).abs() < 1e-3)
    );
    assert!(last["test_loss"].is_f64() && last["balance_loss"].as_f64() > Some(1.9));
}

#[test]
fn molmo_fully_sharded() {
    let scratch = Scratch::new();
    scratch.copy_folder("fixtures/families/images", "inputs/images");
    scratch.write(
        "inputs/chats.jsonl",
        scratch.read("fixtures/families/molmo/expected/conversations.jsonl"),
    );
    let build = "molmo --input model=fixtures/families/molmo --input data=inputs/chats.jsonl --input images=inputs/images \
                 --set data.split=100 --set train.global_batch=2 --set parallel.shard=full";
    scratch.ok(&format!("run {build} --devices cpu:2 --out sharded"));
    let answer = train_and_generate(
        &scratch,
        build,
        "--image fixtures/families/images/wide.png --max-tokens 5 --json",
    );
    assert!(parse(answer)["tokens"].as_u64() > Some(0));
    scratch.ok("export sharded -o exported");
    for file in ["modeling_molmo.py", "tokenizer_config.json", "preprocessor_config.json"] {
        assert_eq!(
            scratch.read(&format!("exported/{file}")),
            scratch.read(&format!("fixtures/families/molmo/{file}"))
        );
    }
}

#[test]
fn translation_with_two_tokenizers_from_text_or_binarised_files() {
    let scratch = Scratch::new();
    scratch.copy_folder("fixtures/sentencepiece", "inputs");
    // These small vocabularies lack most digits.
    let text = prose(60).replace(|c: char| c.is_ascii_digit(), "a");
    scratch.write("inputs/train.en", &text);
    scratch.write("inputs/train.sl", text.replace("Line", "Vrstica"));
    let build = "translate --input source_tokenizer=inputs/yttm.model --input target_tokenizer=inputs/bpe-plain.model \
                 --set size=tiny --set train.global_batch=4 --set bucket_batches=1";
    let text = format!(
        "{build} --input source=inputs/train.en --input target=inputs/train.sl --set data.split=100"
    );
    let prepared = scratch.prepare(&text);
    let pairs = prepared.dataset.training().batch(0..60).unwrap();
    let inner = |ids: &[u32]| ids.iter().map(|&id| i64::from(id)).collect();
    megatron(
        &scratch,
        "inputs/en",
        8,
        2,
        &Vec::from_iter(pairs.iter().map(|pair| inner(&pair.source[1..pair.source.len() - 1]))),
    );
    megatron(
        &scratch,
        "inputs/sl",
        8,
        2,
        &Vec::from_iter(pairs.iter().map(|pair| inner(&pair.tokens[1..]))),
    );
    let binarised =
        format!("{build} --input source=inputs/en --input target=inputs/sl --set data.split=100");
    let sorted = |mut pairs: Vec<recipec_data::Sample>| {
        pairs.sort_by(|a, b| (&a.source, &a.tokens).cmp(&(&b.source, &b.tokens)));
        Vec::from_iter(pairs.into_iter().map(|pair| (pair.source, pair.tokens, pair.labels)))
    };
    let all_of =
        |build: &str| sorted(scratch.prepare(build).dataset.training().batch(0..60).unwrap());
    assert_eq!(all_of(&binarised), all_of(&text));
    assert_eq!(
        train_and_generate(&scratch, &binarised, "--prompt Line --max-tokens 5").lines().count(),
        1
    );
}
