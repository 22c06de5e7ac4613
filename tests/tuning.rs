//! The `finetune` recipe, packing, and LoRA.

use candle_core::Device;
use recipec_data::HeldOut;
use serde_json::json;

use crate::families::{CONVERSATIONS, arguments};
use crate::support::{Scratch, assert_close, parse};

fn saved_names(scratch: &Scratch, file: &str) -> Vec<String> {
    candle_core::safetensors::load(scratch.path(file), &Device::Cpu).unwrap().into_keys().collect()
}

#[test]
fn instruction_formats_give_the_same_sample_as_messages() {
    let scratch = Scratch::new();
    let records = [
        json!({ "messages": [{ "role": "user", "content": "Add.\n\n1 and 2" }, { "role": "assistant", "content": "3" }] }),
        json!({ "instruction": "Add.", "input": "1 and 2", "output": "3" }),
        json!({ "instruction": "Add.", "context": "1 and 2", "response": 3, "category": "sums" }),
        json!({ "prompt": "Add.\n\n1 and 2", "context": "", "completion": "3" }),
    ];
    scratch.write("all.jsonl", records.map(|record| format!("{record}\n")).concat());
    let dataset =
        scratch.prepare("finetune --input data=all.jsonl --input validation=all.jsonl --set data.allow_overlap=true").dataset;
    let samples: Vec<_> = dataset.held_out(HeldOut::Validation, None).map(Result::unwrap).collect();
    assert!(samples.len() == 4 && samples.iter().all(|sample| *sample == samples[0]));
}

#[test]
fn packed_and_unpacked_losses_agree() {
    let scratch = Scratch::new();
    let record = |number: usize| {
        format!(
            "{}\n",
            json!({ "instruction": "la ".repeat(number), "output": format!("{number}") })
        )
    };
    scratch.write("chats.jsonl", (1..=30).map(record).collect::<String>());
    let build = "finetune --input data=chats.jsonl --set size=tiny --set seq_len=256 --set data.split=100 --set train.steps=3";
    let packed = scratch.prepare(&format!("{build} --set packing=true")).dataset;
    let packs = packed.samples_per_epoch();
    let tokens = |pack| {
        packed
            .training()
            .batch(pack..pack + 1)
            .unwrap()
            .iter()
            .map(|sample| sample.tokens.len())
            .sum::<usize>()
    };
    assert!(packs < 11 && (0..packs).all(|pack| tokens(pack) <= 256));
    // Each step takes one whole epoch.
    scratch.ok(&format!(
        "run {build} --set packing=true --set train.global_batch={packs} --out packed"
    ));
    scratch.ok(&format!("run {build} --set train.global_batch=30 --out plain"));
    for field in ["loss", "grad_norm", "tokens"] {
        assert_close(&scratch.metric("packed", field), &scratch.metric("plain", field), 1e-5);
    }
}

#[test]
fn lora_starts_from_the_model_and_merges_into_the_same_one() {
    let scratch = Scratch::new();
    for family in ["gpt2", "llama", "mixtral", "t5", "idefics3", "molmo"] {
        let start = arguments(family, family).replace("--set freeze=[]", "");
        scratch.ok(&format!("run {start} --set lora_rank=2 --set train.steps=4 --set optimizer.lr=0.02 --out {family}"));
        let (losses, expected) = (
            scratch.metric(family, "loss"),
            scratch.json(&format!("fixtures/families/{family}/expected/values.json")),
        );
        assert_close(&losses[..1], &[expected["loss"].as_f64().unwrap()], 1e-4);
        assert!(losses[3] < losses[0] - 0.01, "{family}: {losses:?}");
        let saved =
            saved_names(&scratch, &format!("{family}/checkpoints/step-4/model.safetensors"));
        assert!(
            saved.iter().all(|name| name.contains(".lora_") || name.starts_with("connector.")),
            "{saved:?}"
        );

        scratch.ok(&format!("export {family} --dtype f32 -o {family}-merged"));
        for model in [format!("{family}-merged"), family.to_owned()] {
            let again = start
                .replace(&format!("model=fixtures/families/{family}"), &format!("model={model}"));
            scratch.ok(&format!(
                "run {again} --set train.steps=1 --set optimizer.lr=1e-30 --out {model}-again"
            ));
            assert_close(
                &scratch.metric(&format!("{model}-again"), "val_loss"),
                &scratch.metric(family, "val_loss"),
                1e-5,
            );
        }
    }
}

/// `scripts/checks/adapters.py` has peft itself load them.
#[test]
fn an_adapter_holds_all_that_was_trained() {
    let scratch = Scratch::new();
    let model = "--input model=fixtures/families/llava-clip";
    scratch.ok(&format!("run llava {model} {CONVERSATIONS} --set lora_rank=2 --set lora_targets=q_proj,value --out run"));
    assert!(
        parse(scratch.ok("export run -o adapter --adapter --json").stdout)["export"] == "adapter"
    );
    let names = saved_names(&scratch, "adapter/adapter_model.safetensors");
    let count = |part: &str| names.iter().filter(|name| name.contains(part)).count();
    assert_eq!(
        [count("q_proj.lora_"), count("v_proj.lora_"), count("multi_modal_projector"), names.len()],
        [4, 4, 4, 12]
    );
}

#[test]
fn lora_settings_that_would_do_nothing_are_refused() {
    let scratch = Scratch::new();
    scratch.fails("build finetune --set lora_rank=4", &["no pretrained weights to adapt"]);
    scratch.fails("build finetune --set lora_alpha=4", &["there is no `lora_rank`"]);
    let build = format!("build {} --set lora_rank=4", arguments("llama", "llama"));
    scratch.fails(
        &format!("{build} --set lora_targets=qeury"),
        &["no projection inside a block matches `qeury`"],
    );
    scratch.ok(&format!("run {} --out run", arguments("llama", "llama")));
    scratch.fails("export run -o adapter --adapter", &["the run has no `lora_rank`"]);
}

#[test]
fn an_adapter_gives_a_tied_head_its_trained_embedding() {
    let scratch = Scratch::new();
    scratch
        .ok(&format!("build {} --set lora_rank=2 --set train.steps=1", arguments("gpt2", "gpt2")));
    scratch.edit("plan.json", |plan| {
        plan["model"]["lora"]["modules_to_save"] = json!(["decoder.embedding"])
    });
    scratch.ok("run plan.json --out run");
    scratch.ok("export run --adapter -o adapter");
    let config = scratch.json("adapter/adapter_config.json");
    assert_eq!(config["modules_to_save"], json!(["transformer.wte", "lm_head"]));
    let tensors = crate::families::tensors(&scratch, "adapter/adapter_model.safetensors");
    let [embedding, head] = ["transformer.wte", "lm_head"]
        .map(|name| tensors[&format!("base_model.model.{name}.weight")].to_vec2::<f32>().unwrap());
    assert_eq!(embedding, head);
}
