//! `generate`.

use std::fs;

use crate::families::NEWER;
use crate::support::{SMALL, Scratch, parse};

#[test]
fn a_checkpoint_alone_recites_what_it_learned() {
    let scratch = Scratch::new();
    // 23 bytes share no factor with the length of 16, so windows start at every letter.
    let verse = "the quiet owl née bat\n";
    scratch.write("corpus.txt", verse.repeat(100));
    scratch.build("--set width=32 --set train.steps=600 --set optimizer.lr=0.005");
    scratch.ok("run plan.json --out run");
    fs::rename(scratch.path("run/checkpoints/step-600"), scratch.path("alone")).unwrap();
    fs::remove_dir_all(scratch.path("run")).unwrap();
    fs::remove_file(scratch.path("corpus.txt")).unwrap();
    // Three verses are four times the model's length, so its window must slide.
    let line = format!("generate alone --prompt the␣q --max-tokens {}", 3 * verse.len() - 6);
    for choice in
        ["--greedy", "--greedy --kernels portable", "--temperature 9 --top-k 1", "--top-p 0.01"]
    {
        assert_eq!(scratch.ok(&format!("{line} {choice}")).stdout, verse.repeat(3), "{choice}");
    }
}

#[test]
fn the_seed_decides_the_sample() {
    let scratch = Scratch::new();
    scratch.ok(&format!("run gpt {SMALL} --out run"));
    let sample =
        |seed: u32| scratch.ok(&format!("generate run --max-tokens 30 --seed {seed}")).stdout;
    assert_eq!(sample(1), sample(1));
    assert_ne!(sample(1), sample(2));
}

#[test]
fn a_file_of_prompts_gives_a_result_for_each() {
    let scratch = Scratch::new();
    scratch
        .ok(&format!("run gpt {SMALL} --out run --input tokenizer=fixtures/tokenizers/metaspace"));
    scratch.write("prompts.txt", "\u{feff}The fox\r\n\r\nThe owl\r\n");
    let output = scratch.ok("generate run --prompts prompts.txt --max-tokens 3 --json");
    let prompts: Vec<_> = output.stdout.lines().map(|line| parse(line)["prompt"].clone()).collect();
    assert_eq!(prompts, ["The fox", "The owl"]);
    scratch.fails("generate fixtures", &["error[bad-checkpoint]"]);
}

#[test]
fn batches_change_no_text() {
    let scratch = Scratch::new();
    scratch
        .write("prompts.txt", "the\n\nthe sea at dawn is wide\nwhy\nat dawn the sea\nso so so\n");
    let families = ["llama", "t5", "gpt2"].into_iter().chain(NEWER);
    for (family, choice) in families.zip(["--seed 3", "--beams 3", "--greedy"].iter().cycle()) {
        let line = format!(
            "generate fixtures/families/{family} --prompts prompts.txt --max-tokens 40 --json {choice}"
        );
        let [alone, some, all] = ["--batch 1", "--batch 2", ""]
            .map(|batch| scratch.ok(&format!("{line} {batch}")).stdout);
        assert!(
            alone.lines().count() >= 5 && some == alone && all == alone,
            "{family}:\n{alone}\n{all}"
        );
    }
    scratch.fails("generate fixtures/families/llama --batch 2", &["error[no-effect]"]);
}
