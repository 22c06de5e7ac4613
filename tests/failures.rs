//! The ways in which other trainers fail late, one test for each, with what `build` says instead.

use recipec_data::HeldOut;
use serde_json::json;

use crate::conversations::shown;
use crate::corpora::megatron;
use crate::families::samples;
use crate::support::{SMALL, Scratch, chat, json_lines, prose, tokens_of};

const LLAMA: &str = "fixtures/families/llama";
const BOTH: &str =
    "--input data=chats.jsonl --input validation=chats.jsonl --set data.allow_overlap=true";

#[test]
fn a_batch_that_does_not_divide() {
    let line = "build gpt --input data=corpus.txt --set train.global_batch=256 --set train.micro_batch=4 --set parallel.devices=7";
    Scratch::new().snapshot("uneven-batch", line);
}

#[test]
fn a_warmup_longer_than_the_run_after_overrides() {
    let scratch = Scratch::new();
    scratch.build("--set optimizer.schedule.warmup_steps=6");
    scratch.snapshot("long-warmup", "check plan.json --set train.steps=5");
}

#[test]
fn a_misspelt_or_misplaced_key() {
    let scratch = Scratch::new();
    scratch.snapshot(
        "misspelt-setting",
        "build gpt --input data=corpus.txt --set optimizer.weight_decy=0 --set train.lr=1",
    );
    scratch.build("");
    scratch.edit("plan.json", |plan| plan["train"]["warmup_steps"] = 3.into());
    scratch.snapshot("misplaced-key", "check plan.json");
}

#[test]
fn a_token_beyond_the_embedding() {
    let scratch = Scratch::new();
    scratch.build("--set vocab_multiple=1");
    scratch.edit("plan.json", |plan| {
        let tokenizer = &mut plan["tokenizers"]["tokenizer-1"];
        tokenizer["added_tokens"]
            .as_array_mut()
            .unwrap()
            .push(json!({ "id": 257, "content": "<pad>" }));
        (tokenizer["vocab_size"], tokenizer["special"]["pad"]) = (258.into(), 257.into());
    });
    scratch.snapshot("token-beyond-embedding", "check plan.json");
    scratch.edit("plan.json", |plan| plan["model"]["decoder"]["vocab_size"] = 300.into());
    scratch.ok("check plan.json");
}

#[test]
fn a_vocabulary_too_large_for_the_files_integers() {
    let scratch = Scratch::new();
    megatron(&scratch, "narrow", 1, 1, &[(0..200).collect()]);
    scratch.snapshot("narrow-ids", "build gpt --input data=narrow");
}

#[test]
fn a_pad_token_that_is_the_end_token_is_still_learned() {
    let scratch = Scratch::new();
    scratch.copy_folder(LLAMA, "model");
    scratch.edit("model/tokenizer_config.json", |config| {
        config["pad_token"] = config["eos_token"].clone()
    });
    scratch.write("chats.jsonl", json_lines([chat("Which?", "This", &[])]));
    let arguments = format!("finetune --input model=model {BOTH} --set template=molmo");
    let prepared = scratch.prepare(&arguments);
    let special = prepared.plan.tokenizer().unwrap().special;
    assert!(
        special.pad == special.eos && samples(&prepared)[0].labels.last() == Some(&special.eos)
    );
    scratch.snapshot("pad-is-end", &format!("explain {arguments}"));
}

#[test]
fn metadata_that_json_cannot_hold_never_reaches_a_save() {
    let scratch = Scratch::new();
    scratch.copy_folder(LLAMA, "model");
    scratch.edit("model/tokenizer_config.json", |config| {
        config["dtype"] = json!({ "__class__": "torch.bfloat16" })
    });
    scratch.edit("model/generation_config.json", |config| {
        (config["do_sample"], config["temperature"]) = (false.into(), 0.9.into())
    });
    scratch.ok("run gpt --input model=model --input data=corpus.txt --set seq_len=16 --set train.steps=1 --out run");
    scratch.snapshot("odd-metadata", "export run -o exported");
}

#[test]
fn a_token_cache_is_not_used_with_another_tokenizer() {
    let scratch = Scratch::new();
    let read = |extra| {
        tokens_of(
            &scratch.prepare(&format!("gpt --input validation=corpus.txt {extra}")),
            HeldOut::Validation,
        )
    };
    let bytes = read("");
    assert_ne!(read("--input tokenizer=fixtures/tokenizers/byte-level"), bytes);
    assert_eq!(read(""), bytes);
    scratch.build("");
    scratch.snapshot("other-tokenizer", &format!("build gpt --input data=corpus.txt {SMALL} --input tokenizer=fixtures/tokenizers/byte-level"));
}

#[test]
fn a_template_and_a_tokenizer_that_both_add_a_start_token_give_one() {
    let scratch = Scratch::new();
    scratch.copy_folder(LLAMA, "model");
    scratch.write(
        "model/chat_template.jinja",
        "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}",
    );
    scratch.write("chats.jsonl", json_lines([chat("Which?", "This", &[])]));
    let arguments = format!("finetune --input model=model {BOTH}");
    let prepared = scratch.prepare(&arguments);
    let tokenizer = prepared.plan.tokenizer().unwrap();
    let starts = samples(&prepared)[0]
        .tokens
        .iter()
        .filter(|&&id| Some(id) == tokenizer.special.bos)
        .count();
    assert!(tokenizer.add_bos && starts == 1);
    scratch.snapshot("one-start-token", &format!("explain {arguments}"));
}

fn with_chats(records: impl IntoIterator<Item = serde_json::Value>) -> Scratch {
    let scratch = Scratch::new();
    scratch.copy_folder("fixtures/families/images", "pictures");
    scratch.write("chats.jsonl", json_lines(records));
    scratch
}

const LLAVA: &str = "build llava --input data=chats.jsonl --input images=pictures --set data.split=100 --set template=molmo";

#[test]
fn no_supervised_token_is_left() {
    let scratch = with_chats([chat("Why?", "So", &[]), chat(&prose(9), "So", &[])]);
    scratch.snapshot("answer-cut-off", "build finetune --input data=chats.jsonl --set seq_len=64");
    scratch.copy_folder(LLAMA, "model");
    scratch.write(
        "model/chat_template.jinja",
        "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}",
    );
    scratch
        .snapshot("wrong-template", "build finetune --input data=chats.jsonl --input model=model");
}

#[test]
fn truncation_cuts_through_a_picture() {
    let scratch = with_chats([chat("<image>\nWhat?", "Sea", &["wide.png"])]);
    scratch.snapshot("picture-cut", &format!("{LLAVA} --set seq_len=10"));
}

#[test]
fn markers_and_pictures_differ_in_number() {
    let scratch = with_chats([
        chat("<image>\nA?", "B", &["wide.png"]),
        chat("<image><image>", "B", &["wide.png"]),
        chat("C?", "D", &["tall.png"]),
    ]);
    scratch.snapshot("marker-count", LLAVA);
}

#[test]
fn a_picture_is_missing_or_cut_short_and_a_misnamed_one_is_read() {
    let names =
        ["gone.png", "half.png", "gif.jpg", "gone-2.png", "gone-3.png", "gone-4.png", "half.jpg"];
    let scratch = with_chats(names.map(|name| chat("<image>", "B", &[name])));
    let picture = image::load_from_memory(&scratch.read("pictures/large.png")).unwrap().to_rgb8();
    picture.save_with_format(scratch.path("pictures/gif.jpg"), image::ImageFormat::Gif).unwrap();
    for name in ["pictures/half.png", "pictures/half.jpg"] {
        picture.save(scratch.path(name)).unwrap();
        let whole = scratch.read(name);
        scratch.write(name, &whole[..whole.len() * 3 / 4]);
    }
    scratch.snapshot("bad-pictures", LLAVA);
}

/// `scripts/checks/pictures.py` compares such files, CMYK ones too, with Pillow's pixels.
#[test]
fn grey_and_rotated_pictures_are_converted() {
    let scratch =
        with_chats(["rgb.png", "grey.png", "turned.png"].map(|name| chat("<image>", "B", &[name])));
    let grey = image::DynamicImage::from(
        image::open(scratch.path("pictures/wide.png")).unwrap().to_luma8(),
    );
    grey.save(scratch.path("pictures/grey.png")).unwrap();
    grey.to_rgb8().save(scratch.path("pictures/rgb.png")).unwrap();
    let mut encoder = image::codecs::png::PngEncoder::new(
        std::fs::File::create(scratch.path("pictures/turned.png")).unwrap(),
    );
    let turn_clockwise = b"II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0\x06\0\0\0\0\0\0\0";
    image::ImageEncoder::set_exif_metadata(&mut encoder, turn_clockwise.to_vec()).unwrap();
    grey.rotate270().write_with_encoder(encoder).unwrap();
    let all = samples(
        &scratch.prepare(&format!("llava {BOTH} --input images=pictures --set template=plain")),
    );
    assert!(
        all.len() == 3
            && all.iter().all(|sample| sample.tiles == all[0].tiles && shown(sample) == "▣⟦B\n⟧")
    );
    scratch.snapshot("converted-pictures", LLAVA);
}

#[test]
fn a_validation_set_smaller_than_the_ranks() {
    let scratch = Scratch::new();
    scratch.write("one.txt", "One short line.");
    scratch.snapshot("small-validation", &format!("build gpt --input data=corpus.txt --input validation=one.txt {SMALL} --set parallel.devices=3 --set train.micro_batch=2"));
    scratch.ok("run plan.json --out three --devices cpu:3");
    scratch.ok("run plan.json --out one");
    crate::support::assert_close(
        &scratch.metric("three", "val_loss"),
        &scratch.metric("one", "val_loss"),
        1e-5,
    );
}

#[test]
fn parallel_files_of_different_lengths() {
    let scratch = Scratch::new();
    scratch.write("short.txt", prose(99).to_uppercase());
    scratch.snapshot(
        "unequal-sides",
        "build translate --input source=corpus.txt --input target=short.txt",
    );
    scratch.write("gap.txt", prose(100).to_uppercase().replace("LINE 7 OF THE TALE, NÉE 49.", ""));
    scratch
        .snapshot("blank-side", "build translate --input source=corpus.txt --input target=gap.txt");
}

#[test]
fn other_plans_that_could_not_run() {
    let scratch = Scratch::new();
    megatron(&scratch, "half", 8, 2, &[(0..200).collect()]);
    scratch.write("half.bin", &scratch.read("half.bin")[..200]);
    scratch.write("two.jsonl", json_lines(vec![json!({ "text": prose(20) }); 2]));
    let text = "build gpt --input data=corpus.txt";
    for (name, line) in [
        ("sizes", format!("{text} --set width=30 --set kv_heads=3")),
        ("not-finite", format!("{text} --set optimizer.lr=nan --set dropout=1e999")),
        ("positions", format!("{text} --input model=fixtures/families/gpt2 --set seq_len=2000")),
        ("empty-split", "build gpt --input data=two.jsonl --set data.split=98,1,1".into()),
        ("half-copied", "build gpt --input data=half".into()),
        (
            "all-frozen",
            format!("{text} --input model={LLAMA} --set seq_len=16 --set freeze=decoder"),
        ),
        ("wrong-reader", format!("{text} --input model=fixtures/families/t5")),
        ("no-weights", format!("{text} --input model=bare --set seq_len=16")),
    ] {
        for file in ["config.json", "tokenizer.json"] {
            scratch.write(&format!("bare/{file}"), scratch.read(&format!("{LLAMA}/{file}")));
        }
        scratch.snapshot(name, &line);
    }
}
