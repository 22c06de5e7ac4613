//! Plans, models and data sets from a stranger.

use serde_json::{Value, json};

use super::refused;
use crate::conversations::shard;
use crate::support::{Scratch, chat, json_lines};

#[track_caller]
fn is_refused(build: &str, change: impl FnOnce(&mut Value), expected: &[&str]) {
    let scratch = Scratch::new();
    scratch.ok(&format!("build {build}"));
    scratch.edit("plan.json", change);
    refused(&scratch, "run plan.json --out run", expected);
    assert!(!scratch.path("run").exists());
}

#[test]
fn absurd_sizes_are_refused_before_anything_is_allocated() {
    let blocks = |change: Value| {
        move |plan: &mut Value| {
            for (path, value) in change.as_object().unwrap() {
                *plan["model"]["decoder"]["blocks"].pointer_mut(path).unwrap() = value.clone();
            }
        }
    };
    is_refused(
        "gpt",
        blocks(json!({ "/layers": 4096, "/width": 1 << 24, "/mlp/ffn": 1 << 24 })),
        &["error[out-of-memory]"],
    );
    is_refused("gpt", blocks(json!({ "/width": 1_u64 << 62 })), &["error[invalid-value]"]);
    is_refused(
        "mixtral",
        blocks(json!({ "/layers": 4096, "/mlp/experts/count": 1024 })),
        &["error[too-large]"],
    );
    let batch = |plan: &mut Value| {
        (plan["train"]["global_batch"], plan["train"]["micro_batch"]) =
            ((1 << 24).into(), (1 << 24).into())
    };
    is_refused("gpt", batch, &["error[out-of-memory]"]);
    is_refused("finetune", batch, &["error[out-of-memory]"]);
    is_refused(
        "gpt",
        |plan| plan["model"]["frozen"] = json!(vec!["x"; 100_000]),
        &["at most 1000"],
    );
    is_refused(
        "gpt",
        |plan| plan["train"] = (0..200_000).map(|key| (key.to_string(), 0)).collect(),
        &["error[unknown-key]"],
    );
}

#[test]
fn a_file_past_a_stated_limit_is_refused() {
    let scratch = Scratch::new();
    std::fs::File::create(scratch.path("plan.json")).unwrap().set_len(200 << 20).unwrap();
    refused(&scratch, "check plan.json", &["error[too-large]", "128 MiB"]);
    scratch.write("plan.json", "[".repeat(1 << 20));
    refused(&scratch, "check plan.json", &["error[too-large]", "nested"]);
    let objects = format!("{{\"text\": [{}0]}}\n", "{\"a\":0},".repeat(4 << 20));
    scratch.write("plan.json", &objects);
    refused(&scratch, "check plan.json", &["error[too-large]", "million values"]);
    for (name, text, recipe) in [
        ("objects.jsonl", objects, "gpt"),
        ("long.jsonl", format!("{{\"text\": \"{}", "a".repeat(70 << 20)), "gpt"),
        ("long.csv", format!("a,b\n1,2\n3,{}", "a".repeat(70 << 20)), "tabular"),
        ("chat.jsonl", json_lines([chat("?", &"a".repeat(5 << 20), &[])]), "finetune"),
    ] {
        scratch.write(name, text);
        refused(
            &scratch,
            &format!("build {recipe} --input data={name} -o new.json"),
            &["error[too-large]"],
        );
    }
    // A GIF's header, for 65,535 × 65,535 pixels.
    scratch.write(
        "pictures/vast.gif",
        b"GIF89a\xff\xff\xff\xff\x80\0\0\0\0\0\xff\xff\xff,\0\0\0\0\x01\0\x01\0\0\x02\x02D\x01\0;",
    );
    scratch.write("chat.jsonl", json_lines([chat("<image>", "A", &["vast.gif"])]));
    refused(
        &scratch,
        "build llava --input data=chat.jsonl --input images=pictures -o new.json",
        &["pixels are over the limit"],
    );
}

#[test]
fn a_template_or_tokenizer_that_runs_away_is_stopped() {
    let template = |text: &'static str| {
        move |plan: &mut Value| plan["data"]["reader"]["template"] = text.into()
    };
    is_refused(
        "finetune",
        template("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"),
        &["error[bad-template]"],
    );
    let doubling = "{% set n = namespace(s='ab') %}{% for a in range(60) %}{% set n.s = n.s ~ n.s %}{% endfor %}";
    is_refused("finetune", template(doubling), &["error[too-large]", "memory"]);
    let searching =
        "{% set s = 'a' * 50000000 %}{% for a in range(99999) %}{{ 'ab' in s }}{% endfor %}";
    is_refused("finetune", template(searching), &["error[too-large]", "time"]);

    let double = json!({ "type": "Replace", "pattern": { "String": "e" }, "content": "ee" });
    let normalizer = json!({ "type": "Sequence", "normalizers": vec![double; 60] });
    let change = |plan: &mut Value| {
        plan["tokenizers"]["tokenizer-1"]["codec"]["pipeline"]["normalizer"] = normalizer
    };
    is_refused(
        "gpt --input data=corpus.txt --input tokenizer=fixtures/tokenizers/byte-level",
        change,
        &["error[too-large]", "tokenizer"],
    );
}

#[test]
fn a_plan_cannot_choose_what_is_written_or_read_what_it_does_not_pin() {
    for name in [
        "../config.json",
        "/tmp/config.json",
        ".bashrc",
        "sitecustomize.py",
        "modeling_../x.py",
        "model.safetensors",
    ] {
        is_refused(
            "gpt",
            |plan| plan["model"]["export"]["copies"][name] = "".into(),
            &["error[access-denied]"],
        );
    }
    let (text, model) =
        ("gpt --input data=corpus.txt", "gpt --set seq_len=8 --input model=fixtures/families/gpt2");
    is_refused(
        text,
        |plan| plan["inputs"]["data"][0]["path"] = "fixtures/scores.json".into(),
        &["error[changed-input]"],
    );
    is_refused(
        text,
        |plan| plan["inputs"]["data"][0]["path"] = "/dev/zero".into(),
        &["not a regular file"],
    );
    let weights = json!(["../llava-clip/model.safetensors"]);
    is_refused(
        model,
        |plan| plan["model"]["pretrained"][0]["stored"]["files"] = weights,
        &["error[access-denied]"],
    );
}

#[test]
fn names_inside_inputs_stay_inside_them() {
    let scratch = Scratch::new();
    let picture = scratch.read("fixtures/families/images/wide.png");
    scratch.write("secret.png", &picture);
    scratch.write("pictures/a.png", &picture);
    scratch.copy_folder("fixtures/families/llama", "model");
    shard(&scratch, "secret.tar", &[("0.png", &picture), ("0.txt", b"A")]);
    scratch.write("set/.nv-meta/dataset.yaml", "field_map: {image: png, caption: txt}");
    for outside in ["..".to_owned(), scratch.path("").display().to_string()] {
        scratch.write(
            "chat.jsonl",
            json_lines([chat("<image>", "A", &[&format!("{outside}/secret.png")])]),
        );
        refused(
            &scratch,
            "build llava --input data=chat.jsonl --input images=pictures",
            &["outside its folder"],
        );
        scratch.edit("model/model.safetensors.index.json", |index| {
            index["weight_map"]["x"] = format!("{outside}/secret.png").into()
        });
        refused(&scratch, "build gpt --input model=model", &["error[access-denied]"]);
        scratch.write(
            "set/.nv-meta/split.yaml",
            format!("split_parts: {{train: ['{outside}/secret.tar']}}"),
        );
        refused(&scratch, "build llava --input data=set", &["error[access-denied]"]);

        // Members are read in place, so a name is only a key, and a link is no picture.
        let mut archive = tar::Builder::new(Vec::new());
        for (name, kind) in [
            (format!("{outside}/planted.txt"), tar::EntryType::Regular),
            (format!("{outside}/planted.png"), tar::EntryType::Symlink),
        ] {
            let mut header = tar::Header::new_ustar();
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.set_entry_type(kind);
            header.set_link_name("secret.png").unwrap();
            header.set_size(0);
            header.set_cksum();
            archive.append(&header, &[][..]).unwrap();
        }
        scratch.write("shards/a.tar", archive.into_inner().unwrap());
        refused(&scratch, "build llava --input data=shards", &["has no picture"]);
        assert!(!scratch.path("planted.txt").exists());
    }
}
