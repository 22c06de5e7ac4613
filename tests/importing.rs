//! `import`, on configs in the styles of Axolotl and LLaMA-Factory.

use serde_json::{Value, json};

use crate::support::{Scratch, chat, json_lines};

const AXOLOTL: &str = "base_model: ./fixtures/families/llama
datasets:
  - path: data/chats.jsonl
    type: chat_template
    split: train[:30]
chat_template: chatml
val_set_size: 0.1
adapter: qlora
load_in_4bit: true
load_in_8bit: false
lora_r: 4
lora_alpha: 6
lora_target_modules: [q_proj, self_attn.v_proj]
sequence_len: 64
micro_batch_size: 2
gradient_accumulation_steps: 3
learning_rate: 2e-4
optimizer: paged_adamw_8bit
warmup_steps: 0.25
gradient_checkpointing: true
wandb_project:
flash_attention: true
special_tokens:
  pad_token: <pad>
";
const LLAMA_FACTORY: &str = "model_name_or_path: fixtures/families/llama
do_train: true
dataset: mine
template: alpaca
cutoff_len: 300
lr_scheduler_type: constant
warmup_ratio: 0.1
max_steps: 2
report_to: none
";

fn with_data() -> Scratch {
    let scratch = Scratch::new();
    scratch
        .write("data/chats.jsonl", json_lines((0..40).map(|n| chat(&format!("{n}?"), "Yes", &[]))));
    let columns = json!({ "messages": "conversations" });
    let info = json!({
        "mine": { "file_name": "chats.jsonl", "formatting": "sharegpt", "columns": columns },
        "remote": { "hf_hub_url": "org/name", "subset": "en", "split": "train_sft" },
        "elsewhere": { "ms_hub_url": "org/name" },
        "odd": { "file_name": "chats.jsonl", "columns": { "prompt": "frage" } },
    });
    scratch.write("data/dataset_info.json", info.to_string());
    scratch
}

fn assert_plan(scratch: &Scratch, expected: &[(&str, Value)]) {
    scratch.ok("run jobs/tune.yaml --out run");
    let plan = scratch.json("run/plan.json");
    for (field, value) in expected {
        assert_eq!(plan.pointer(&format!("/{}", field.replace('.', "/"))), Some(value), "{field}");
    }
}

#[test]
fn an_axolotl_config_keeps_its_meaning() {
    let scratch = with_data();
    scratch.write("peer.yml", AXOLOTL);
    scratch.ok("import peer.yml -o jobs/tune.yaml --gpus 2");
    assert_plan(
        &scratch,
        &[
            ("model.lora.alpha", json!(6.0)),
            ("model.lora.targets", json!(["decoder.*.query", "decoder.*.value"])),
            ("model.quantize.kind", json!("nf4")),
            ("train.global_batch", json!(12)),
            ("train.micro_batch", json!(2)),
            ("train.epochs", json!(1.0)),
            ("train.recompute", json!(true)),
            ("data.split", json!("90,10")),
            ("data.max_records", json!(30)),
            ("optimizer.kind", json!("adamw8bit")),
            ("optimizer.lr", json!(2e-4)),
            ("optimizer.schedule.kind", json!("cosine")),
            ("optimizer.schedule.warmup_ratio", json!(0.25)),
        ],
    );
    // 27 of the first 30 records train.
    assert_eq!(scratch.metric("run", "step").len(), 3);
    scratch.fails("import peer.yml -o jobs/tune.yaml", &["not replaced"]);
}

#[test]
fn a_llama_factory_config_keeps_its_defaults() {
    let scratch = with_data();
    scratch.write("peer.yaml", LLAMA_FACTORY);
    scratch.ok("import peer.yaml -o jobs/tune.yaml");
    assert_plan(
        &scratch,
        &[
            ("model.lora.rank", json!(8)),
            ("model.lora.alpha", json!(16.0)),
            ("train.global_batch", json!(8)),
            ("train.steps", json!(2)),
            ("train.precision", json!("f32")),
            ("data.split", json!("100")),
            ("optimizer.lr", json!(5e-5)),
            ("optimizer.betas", json!([0.9, 0.999])),
            // transformers' `constant` has no warmup, whatever is set.
            ("optimizer.schedule.warmup_steps", json!(0)),
        ],
    );
    scratch.write("hub.yaml", LLAMA_FACTORY.replace("mine", "remote"));
    scratch.ok("import hub.yaml -o out.yaml");
    let written = String::from_utf8(scratch.read("out.yaml")).unwrap();
    assert!(
        written.contains("data: hf:datasets/org/name,subset=en,split=train_sft\n"),
        "{written}"
    );
}

#[test]
fn nothing_is_written_until_each_unsupported_key_is_dropped() {
    let scratch = with_data();
    for (config, key, line) in [
        (format!("{AXOLOTL}peft_use_dora: true"), "peft_use_dora", ":25"),
        (format!("{AXOLOTL}lerning_rate: 1"), "lerning_rate", ":25"),
        (AXOLOTL.replace("8bit: false", "8bit: true"), "load_in_8bit", ":10"),
        (AXOLOTL.replace("paged_adamw_8bit", "lion_8bit"), "optimizer", ":18"),
        (AXOLOTL.replace("[:30]", "[:5%]"), "datasets.split", ""),
        (AXOLOTL.replace("chatml", "gemma3"), "chat_template", ":6"),
        (format!("{LLAMA_FACTORY}train_on_prompt: true"), "train_on_prompt", ":10"),
        (
            AXOLOTL.replace("datasets:", "datasets:\n  - type: chat_template").replace("[:30]", ""),
            "datasets.path",
            "",
        ),
        (LLAMA_FACTORY.replace("mine", "mine,elsewhere"), "dataset.file_name", ":3"),
        (LLAMA_FACTORY.replace("mine", "odd"), "dataset.columns.prompt", ":3"),
    ] {
        scratch.write("peer.yml", config);
        let import = format!("import peer.yml -o {key}.yaml");
        scratch.fails(&import, &[&format!("--drop {key}`"), &format!("peer.yml{line}")]);
        assert!(!scratch.path(&format!("{key}.yaml")).exists());
        assert!(
            scratch
                .ok(&format!("{import} --drop {key}"))
                .stdout
                .contains(&format!("Dropped: {key}"))
        );
    }
    scratch.write("peer.yml", AXOLOTL);
    scratch.fails("import peer.yml -o new.yaml --drop lora_r", &["needs no dropping"]);
    scratch.write("peer.yml", "model_name_or_path: org/name\nexport_dir: merged");
    scratch.fails("import peer.yml -o new.yaml", &["no training config"]);
}
