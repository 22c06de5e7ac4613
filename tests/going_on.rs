//! Templates and tokens, adapters that train on, and the types and shards of an export.

use safetensors::{Dtype, SafeTensors};
use serde_json::json;

use crate::families::arguments;
use crate::support::{Scratch, assert_close, chat, json_lines, parse};

const TUNE: &str =
    "finetune --input model=fixtures/families/llama --input data=chats.jsonl --set train.steps=2";
const STILL: &str = "--set train.steps=1 --set optimizer.lr=1e-30";

fn with_chats() -> Scratch {
    let scratch = Scratch::new();
    scratch.write("chats.jsonl", json_lines((0..20).map(|_| chat("Why?", "So <mark>", &[]))));
    scratch
}

fn first_sample(scratch: &Scratch, settings: &str) -> String {
    let sample = &parse(scratch.ok(&format!("explain {TUNE} {settings} --json")).stdout)["sample"];
    let marked =
        |it: &serde_json::Value| match (it["text"].as_str().unwrap(), it["supervised"] == true) {
            (text, true) => format!("[{text}]"),
            (text, false) => text.to_owned(),
        };
    sample["passages"].as_array().unwrap().iter().map(marked).collect()
}

#[test]
fn a_base_model_takes_a_template_by_name_from_a_file_or_from_a_model() {
    let scratch = with_chats();
    let chatml = first_sample(&scratch, "--set template=chatml");
    assert!(
        chatml.replace(' ', "").ends_with(
            "<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n[So<mark><|im_end|>]"
        ),
        "{chatml}"
    );
    let alpaca = first_sample(&scratch, "--set template=alpaca --set seq_len=400");
    assert!(
        alpaca.ends_with("request.\n\n### Instruction:\nWhy?\n\n### Response:\n[So <mark></s>]"),
        "{alpaca}"
    );

    scratch.write("mine.jinja", "\u{feff}{% for m in messages %}\r\n<|im_start|>{{ m.role }}\r\n{{ m.content }}<|im_end|>\r\n{% endfor %}\r\n{% if add_generation_prompt %}\r\n<|im_start|>assistant\r\n{% endif %}");
    assert_eq!(first_sample(&scratch, "--input template=mine.jinja"), chatml);
    scratch.ok(&format!("run {TUNE} --set template=chatml --out run"));
    scratch.ok("export run -o chatty");
    for other in ["run", "chatty"] {
        assert_eq!(first_sample(&scratch, &format!("--input template={other}")), chatml);
    }
    scratch.fails(
        &format!("build {TUNE} --input template=fixtures/families/gpt2"),
        &["has no chat template"],
    );
    scratch.fails(&format!("build {TUNE} --input template=run --set template=v1"), &["no effect"]);
}

#[test]
fn added_tokens_train_and_export_with_an_adapter() {
    let scratch = with_chats();
    let lora = "--set lora_rank=2 --set optimizer.lr=0.01";
    scratch.ok(&format!(
        "run {TUNE} {lora} --set template=chatml --set special_tokens=<mark> --out run"
    ));
    scratch.ok("export run --adapter -o adapter");
    assert_eq!(
        scratch.json("adapter/adapter_config.json")["modules_to_save"],
        json!(["model.embed_tokens", "lm_head"])
    );
    // The adapter brings its tokens and its template along.
    scratch.ok(&format!("run {TUNE} --input adapter=adapter {STILL} --out next"));
    assert_close(
        &scratch.metric("next", "initial_val_loss"),
        &scratch.metric("run", "val_loss"),
        1e-6,
    );
    let sample = scratch
        .prepare(&format!("{TUNE} --input adapter=adapter"))
        .dataset
        .training()
        .batch(0..1)
        .unwrap();
    let ids = scratch.json("plan.json")["model"]["decoder"]["vocab_size"].as_u64().unwrap() as u32;
    assert!(sample[0].labels.contains(&Some(ids - 1)));
}

#[test]
fn an_adapter_trains_on_from_where_it_was_and_exports_again() {
    for (family, targets) in [
        ("llama", "--set lora_targets=query,decoder.blocks.1.mlp"),
        ("gpt2", "--set dropout=0"),
        ("mixtral", ""),
        ("gpt_oss", ""),
        ("t5", "--set dropout=0"),
        ("idefics3", ""),
        ("llava-clip", "--set lora_targets=all-linear"),
    ] {
        let scratch = Scratch::new();
        let start = arguments(family, family).replace("--set freeze=[]", "");
        let lora =
            "--set lora_rank=2 --set lora_alpha=3 --set train.steps=2 --set optimizer.lr=0.01";
        scratch.ok(&format!("run {start} {lora} {targets} --out first"));
        scratch.ok("export first --adapter -o first-adapter");
        scratch.ok(&format!("run {start} --input adapter=first-adapter {STILL} --out second"));
        let [before, trained] =
            ["initial_val_loss", "val_loss"].map(|it| scratch.metric("first", it));
        assert!((before[0] - trained[0]).abs() > 1e-3, "{family}");
        assert_close(&scratch.metric("second", "initial_val_loss"), &trained, 1e-6);
        scratch.ok("export second --adapter -o second-adapter");
        let configs = ["first", "second"]
            .map(|it| scratch.json(&format!("{it}-adapter/adapter_config.json")));
        assert_eq!(configs[0], configs[1], "{family}");
    }
}

#[test]
fn what_cannot_go_on_or_be_exported_is_known_at_build() {
    let scratch = with_chats();
    let tune = format!("{TUNE} --set template=molmo");
    assert!(
        !scratch
            .ok(&format!("run {tune} --set lora_rank=2 --out run"))
            .stderr
            .contains("will not export")
    );
    scratch.ok("export run --adapter -o adapter");
    let on = |model: &str| format!("build {}", tune.replace("fixtures/families/llama", model));
    assert!(
        scratch
            .ok(&format!("{} --set lora_rank=2", on("run")))
            .stderr
            .contains("will not export as an adapter")
    );
    scratch.fails(&on("adapter"), &["bind it as `adapter`"]);
    scratch.fails(
        &format!("{} --input adapter=adapter", on("fixtures/families/gpt2")),
        &["for no layer"],
    );
    scratch.fails("build finetune --input adapter=adapter", &["--input model="]);
    scratch.fails(
        &format!("build {tune} --input adapter=adapter --set lora_rank=4"),
        &["has its own"],
    );
    for (key, value, cause) in [
        ("use_dora", json!(true), "use_dora"),
        ("init_lora_weights", json!("pissa"), "pissa"),
        ("r", json!(3), "no halves of shapes"),
        ("alpha_pattern", json!({ "q_proj": 9 }), "otherwise than the rest"),
    ] {
        scratch.copy_folder("adapter", key);
        scratch.edit(&format!("{key}/adapter_config.json"), |config| config[key] = value);
        scratch.fails(&format!("build {tune} --input adapter={key}"), &[cause]);
    }
}

#[test]
fn an_export_has_its_sources_type_and_shards_that_load() {
    let scratch = with_chats();
    scratch.copy_folder("fixtures/families/llama", "base");
    scratch.edit("base/config.json", |config| config["dtype"] = "bfloat16".into());
    scratch.ok(&format!(
        "run {} --set template=molmo --set optimizer.lr=0.01 --out run",
        TUNE.replace("fixtures/families/llama", "base")
    ));
    let loss = |model: &str| {
        parse(scratch.ok(&format!("eval {model} --input data=chats.jsonl --json")).stdout)["loss"]
            .as_f64()
            .unwrap()
    };
    for (flag, dtype, name, tolerance) in [
        ("", Dtype::BF16, "bfloat16", 1e-2),
        ("--dtype f16", Dtype::F16, "float16", 1e-3),
        ("--dtype f32", Dtype::F32, "float32", 1e-6),
    ] {
        scratch.ok(&format!("export run {flag} -o {name}"));
        let bytes = scratch.read(&format!("{name}/model.safetensors"));
        assert!(
            SafeTensors::deserialize(&bytes).unwrap().iter().all(|(_, it)| it.dtype() == dtype)
        );
        assert_eq!(scratch.json(&format!("{name}/config.json"))["dtype"], name);
        assert_close(&[loss(name)], &[loss("run")], tolerance);
    }

    scratch.ok("export run --shard-size 8KiB -o sharded");
    let files = scratch.list("sharded");
    let shards = files.iter().filter(|name| name.starts_with("model-0")).count();
    assert!(shards > 1 && files.contains(&format!("model-{shards:05}-of-{shards:05}.safetensors")));
    assert_eq!(loss("sharded"), loss("bfloat16"));
    let card = String::from_utf8(scratch.read("sharded/README.md")).unwrap();
    assert!(
        card.contains("library_name: transformers")
            && card.contains("2 steps")
            && !card.contains("chats")
    );
}
