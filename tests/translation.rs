//! Pairs, their tokenizers, beam search and scores.

use recipec_data::{HeldOut, TextCodec};
use recipec_plan::Problems;
use recipec_plan::random::Key;
use recipec_train::{Hardware, KernelChoice, Stored, Trained, scores};
use serde_json::json;

use crate::families::{arguments, samples};
use crate::support::{Scratch, parse};

const TINY: &str = "--set size=tiny --set train.steps=2";

#[test]
fn t5s_ids_and_searches_match_transformers() {
    let scratch = Scratch::new();
    for family in ["t5", "t5-gated"] {
        let expected = scratch.json(&format!("fixtures/families/{family}/expected/values.json"));
        // A step this small leaves every weight as it is.
        let prepared =
            scratch.prepare(&format!("{} --set optimizer.lr=1e-30", arguments(family, family)));
        scratch.ok(&format!("run plan.json --out {family}"));
        let load = |environment: recipec_store::Environment| {
            let (hardware, mut problems) = (
                Hardware { devices: "cpu".parse().unwrap(), kernels: KernelChoice::Portable },
                Problems::default(),
            );
            let stored = Stored::open(&scratch.path(family), &[], environment, &mut problems)?;
            Trained::load(stored, &hardware, &mut problems)
        };
        let trained = scratch.with_environment(load).unwrap();
        let (generator, questions) =
            (trained.generator().unwrap(), prepared.dataset.questions(HeldOut::Validation, 3));
        for (index, (sample, question)) in samples(&prepared).iter().zip(questions).enumerate() {
            assert_eq!(
                json!({ "source": sample.source, "labels": sample.labels }),
                expected["samples"][index]
            );
            let prompt = question.unwrap().prompt;
            let [greedy, beam] = [1, 4].map(|width| {
                generator.search(vec![(prompt.clone(), 12)], width).unwrap().remove(0)
            });
            assert_eq!(
                json!({ "greedy": greedy, "beam": beam }),
                expected["beams"][index],
                "{family}"
            );
        }
    }
}

#[test]
fn scores_equal_sacrebleus() {
    for case in Scratch::new().json("fixtures/scores.json").as_array().unwrap() {
        let [given, expected] =
            ["hypotheses", "references"].map(|key| case[key].as_array().unwrap());
        let pairs: Vec<_> = given
            .iter()
            .zip(expected)
            .map(|pair| [pair.0, pair.1].map(|line| line.as_str().unwrap()))
            .collect();
        for (ours, key) in [(scores::bleu(&pairs), "bleu"), (scores::chrf(&pairs), "chrf")] {
            assert!(
                (ours - case[key].as_f64().unwrap()).abs() < 1e-6,
                "{key} is {ours} for {case}"
            );
        }
    }
}

#[test]
fn model_files_give_their_own_libraries_ids() {
    let (scratch, mut differences) = (Scratch::new(), Vec::new());
    for (file, lines) in scratch.json("fixtures/sentencepiece/expected.json").as_object().unwrap() {
        let plan =
            scratch.prepare(&format!("gpt --input tokenizer=fixtures/sentencepiece/{file}")).plan;
        let codec = TextCodec::new(plan.tokenizer().unwrap()).unwrap();
        for line in lines.as_array().unwrap() {
            let text = line["text"].as_str().unwrap();
            // As in transformers, a control token's name stands for it: chat templates need that.
            if codec.spec().added_tokens.iter().any(|token| text.contains(&token.content)) {
                continue;
            }
            let ids = codec.encode(text).unwrap();
            let has_unknown = ids.iter().any(|&id| Some(id) == codec.spec().special.unk);
            let decoded = codec.decode(&ids).unwrap();
            if json!(ids) != line["ids"] || (!has_unknown && decoded != line["decoded"]) {
                differences.push(format!("{file}: {ids:?} {decoded:?} for {line}"));
            }
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

#[test]
fn a_damaged_model_file_is_refused() {
    let scratch = Scratch::new();
    for file in ["bpe.model", "yttm.model"] {
        let whole = scratch.read(&format!("fixtures/sentencepiece/{file}"));
        scratch.write(file, &whole[..whole.len() / 2]);
        scratch.fails(
            &format!("build gpt --input tokenizer={file}"),
            &["error[bad-tokenizer]", "cut short"],
        );
    }
}

#[test]
fn the_embedded_sample_is_learned_from_scratch() {
    let scratch = Scratch::new();
    let outcome = parse(scratch.ok("run translate --out run --json").stdout);
    assert!(outcome["bleu"].as_f64().unwrap() >= 90.0, "{}", outcome["bleu"]);
    assert_eq!(parse(scratch.ok("eval run --json").stdout)["bleu"], outcome["bleu"]);
    scratch.write(
        "new.en",
        "The big owl saw a young dog today.\r\n\r\nThe small fox woke a quick deer again.\r\n",
    );
    let expected = "Die große Eule hat heute einen jungen Hund gesehen.\n\nDer kleine Fuchs hat wieder ein schnelles Reh geweckt.\n";
    assert_eq!(scratch.ok("generate run --prompts new.en").stdout, expected);
    scratch.write("new.de", expected);
    assert_eq!(
        parse(scratch.ok("eval run --input source=new.en --input target=new.de --json").stdout)["chrf"],
        100.0
    );
}

#[test]
fn a_trained_tokenizer_loses_no_text() {
    let scratch = Scratch::new();
    let plan = scratch.prepare("translate --set shared_tokenizer=false").plan;
    assert_eq!(plan.tokenizers.len(), 2);
    let codec = TextCodec::new(plan.tokenizer().unwrap()).unwrap();
    let text = "Der schöne Fuchs, 狐 🦊 (x-1)!";
    assert_eq!(codec.decode(&codec.encode(text).unwrap()).unwrap(), text);
    assert_eq!(codec.encode("Der Fuchs hat gesehen.").unwrap().len(), 5);
}

#[test]
fn a_tokenizer_is_trained_on_many_different_long_words() {
    let scratch = Scratch::new();
    let word = |number: u64| format!("{:o} ", Key::new(number % 700).bits());
    scratch.write(
        "a.txt",
        (0..300)
            .map(|line| (0..10).map(|place| word(10 * line + place)).collect::<String>() + "\n")
            .collect::<String>(),
    );
    let plan = scratch.prepare("translate --input source=a.txt --input target=a.txt").plan;
    assert_eq!(plan.tokenizer().unwrap().vocab_size, 4000);
}

#[test]
fn pairs_that_do_not_line_up_are_refused() {
    let scratch = Scratch::new();
    let lines = |count: usize, word: &str| {
        (0..count).map(|number| format!("{word} {number}\n")).collect::<String>()
    };
    scratch.write("a.en", lines(40, "one"));
    scratch.write("short.de", lines(39, "eins"));
    scratch.write("gap.de", lines(40, "eins").replace("eins 7\n", "\n") + "\n\n");
    let build = |target: &str| {
        format!("build translate {TINY} --input source=a.en --input target={target}")
    };
    scratch.fails(&build("short.de"), &["40 sources and 39 targets"]);
    scratch.fails(&build("gap.de"), &["one side of a pair is empty", "gap.de:8"]);
    assert!(
        scratch
            .ok(&build("gap.de --set data.on_bad_sample=skip"))
            .stderr
            .contains("1 record left out")
    );
    assert!(
        scratch.ok(&build("a.en")).stderr.contains("the sources and the targets are the same text")
    );
    scratch.fails(&build("a.en --input validation_source=a.en"), &["differ in number: 1 and 0"]);
    scratch.fails("build translate --input source=a.en", &["`source` and `target` go together"]);
}

#[test]
fn buckets_hold_pairs_of_like_length_and_lose_none() {
    let scratch = Scratch::new();
    scratch.write(
        "a.txt",
        (0..64).map(|number| format!("{}{number}\n", "la ".repeat(number))).collect::<String>(),
    );
    let inputs =
        "--input source=a.txt --input target=a.txt --set data.split=100 --set train.global_batch=4";
    let epoch = scratch
        .prepare(&format!("translate {TINY} {inputs}"))
        .dataset
        .training()
        .batch(0..64)
        .unwrap();
    let spread =
        |batch: &[recipec_data::Sample]| batch[3].source.len().abs_diff(batch[0].source.len());
    assert!(epoch.chunks(4).map(spread).sum::<usize>() < 16 * 10);
    assert!(!epoch[..32].is_sorted_by_key(|sample| sample.source.len()));
    assert_eq!(
        epoch.iter().map(|sample| &sample.source).collect::<std::collections::BTreeSet<_>>().len(),
        64
    );
}
