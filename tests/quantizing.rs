//! QLoRA. `scripts/checks/qlora.py` compares more families with bitsandbytes and peft.

use serde_json::json;

use crate::families::{CONVERSATIONS, arguments};
use crate::sharding::{STEADY, assert_independent_of_execution};
use crate::support::{Scratch, assert_close, parse};
use crate::training::assert_same_run;

const QLORA: &str =
    "--set lora_rank=2 --set quantize=nf4 --set train.steps=3 --set optimizer.lr=0.01";

fn on_text(family: &str, model: &str) -> String {
    let own = arguments(family, family).replace("--set freeze=[]", "");
    own.replace(&format!("model=fixtures/families/{family}"), &format!("model={model}"))
}

/// With the tiny Llama as bitsandbytes has quantized it, in `stored`.
fn with_checkpoint() -> Scratch {
    let scratch = Scratch::new();
    scratch.copy_folder("fixtures/objectives/llama-nf4", "stored");
    for name in ["tokenizer.json", "tokenizer_config.json"] {
        scratch.write(
            &format!("stored/{name}"),
            scratch.read(&format!("fixtures/families/llama/{name}")),
        );
    }
    scratch
}

#[test]
fn quantizing_gives_the_bits_of_a_bitsandbytes_checkpoint() {
    let scratch = with_checkpoint();
    let own = on_text("llama", "fixtures/families/llama");
    scratch.ok(&format!("run {own} {QLORA} --out ours"));
    scratch.ok(&format!(
        "run {} {} --out theirs",
        on_text("llama", "stored"),
        QLORA.replace("--set quantize=nf4", "")
    ));
    assert_same_run(&scratch, "ours", "theirs", 3);
    assert!(scratch.json("theirs/plan.json")["model"]["quantize"].is_object());

    scratch.ok(&format!("run {own} {QLORA} --set quantize=none --out plain"));
    assert!((scratch.metric("plain", "loss")[0] - scratch.metric("ours", "loss")[0]).abs() > 1e-3);
    scratch.ok(&format!("run {} --set train.steps=1 --out whole", on_text("llama", "stored")));
    assert_close(&scratch.metric("whole", "loss"), &scratch.metric("ours", "loss")[..1], 1e-6);
}

#[test]
fn qlora_with_dropout_is_independent_of_the_execution() {
    let scratch = Scratch::new();
    let vision = format!(
        "llava --input model=fixtures/families/llava-clip {CONVERSATIONS} --set lora_targets=all-linear"
    );
    for (name, start) in [
        ("gpt2", on_text("gpt2", "fixtures/families/gpt2")),
        ("mixtral", on_text("mixtral", "fixtures/families/mixtral")),
        ("seeing", vision),
    ] {
        scratch.ok(&format!("build {start} {QLORA} --set lora_dropout=0.3 {STEADY}"));
        assert_independent_of_execution(&scratch, name, 3);

        scratch.ok(&format!("run {start} {QLORA} {STEADY} --out {name}-still"));
        let [dropped, still] =
            [name, &format!("{name}-still")].map(|run| scratch.metric(run, "loss"));
        assert_close(&dropped[..1], &still[..1], 1e-6);
        assert!((dropped[2] - still[2]).abs() > 1e-4, "{name}");
    }
}

#[test]
fn what_follows_a_qlora_run_computes_what_it_did() {
    let scratch = Scratch::new();
    scratch.ok(&format!(
        "run {} {QLORA} --set lora_dropout=0.1 --out run",
        on_text("gpt2", "fixtures/families/gpt2")
    ));
    let expected = scratch.metric("run", "val_loss");
    assert_close(
        &[parse(scratch.ok("eval run --json").stdout)["loss"].as_f64().unwrap()],
        &expected,
        1e-6,
    );
    scratch.ok("generate run --max-tokens 3");
    scratch.ok("export run --adapter -o adapter");
    assert_eq!(scratch.json("adapter/adapter_config.json")["lora_dropout"], 0.1);
    assert!(scratch.ok("export run -o merged").stderr.contains("merged into the 4-bit"));

    let still = "--set train.steps=1 --set optimizer.lr=1e-30";
    for (out, model, settings) in
        [("a", "merged", ""), ("b", "run", ""), ("c", "run", QLORA), ("d", "c", QLORA)]
    {
        scratch.ok(&format!("run {} {settings} {still} --out {out}", on_text("gpt2", model)));
        assert_close(&scratch.metric(out, "val_loss"), &expected, 1e-5);
    }
    scratch.fails(
        &format!("build {} {QLORA} --set lora_rank=4", on_text("gpt2", "run")),
        &["--set lora_rank=2 --set lora_alpha=4"],
    );
}

#[test]
fn quantization_that_cannot_be_trained_or_read_is_refused() {
    let scratch = with_checkpoint();
    let build = format!("build {}", on_text("llama", "stored"));
    scratch.fails(&format!("{build} --set quantize=nf4"), &["4-bit weights cannot be trained"]);
    scratch.fails(&format!("{build} {QLORA} --set freeze=[]"), &["none is quantized"]);
    scratch.fails("explain stored --set quantize=nf4", &["lora_rank"]);
    scratch.edit("stored/config.json", |config| config["intermediate_size"] = 48.into());
    scratch.fails(&build, &["of another shape"]);
    scratch.edit("stored/config.json", |config| {
        config["quantization_config"]["load_in_4bit"] = false.into()
    });
    scratch.fails(&build, &["only those in four bits"]);
}

#[test]
fn llama_3_8b_fits_in_9_gib() {
    let scratch = Scratch::new();
    let config = json!({
        "model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
        "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128_256, "max_position_embeddings": 8192,
    });
    scratch.write("llama/config.json", config.to_string());
    let line = "explain llama --set quantize=nf4 --set lora_rank=16 --set seq_len=2048 --set train.recompute=true --json";
    let costs = parse(scratch.ok(line).stdout);
    let [weights, peak] =
        ["weights", "peak"].map(|kind| costs["memory_bytes"]["gpu"][kind].as_f64().unwrap());
    // 4.127 bits for each weight in the layers, and bf16 for the embedding, the head and the adapters.
    assert_close(
        &[weights],
        &[6_979_321_856.0 * 4.127 / 8.0 + 2.0 * (1_050_673_152.0 + 41_943_040.0)],
        1e-3,
    );
    assert!(peak <= 9.0 * f64::from(1 << 30), "{peak}");
}
