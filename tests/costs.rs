//! Memory, arithmetic and disk: their estimates, and the refusals that follow from them.

use crate::support::{SMALL, Scratch, parse};

#[test]
fn flops_are_those_of_the_usual_formula() {
    let scratch = Scratch::new();
    scratch.build("--set vocab_multiple=1");
    let (layers, width, length, vocabulary) = (2.0, 16.0, 16.0, 257.0);
    let weights = 12.0 * layers * width * width + vocabulary * width;
    let per_token = 6.0 * weights + 12.0 * layers * width * (length + 1.0) / 2.0;
    let flops = parse(scratch.ok("explain plan.json --json").stdout)["flops"].as_f64().unwrap();
    crate::support::assert_close(&[flops], &[per_token * length * 6.0 * 8.0], 1e-12);
}

#[test]
fn a_checkpoint_is_as_large_as_foretold() {
    let scratch = Scratch::new();
    for (run, extra) in [("whole", ""), ("adapted", "--set lora_rank=4")] {
        scratch.ok(&format!("run gpt --input model=fixtures/families/llama --set seq_len=16 --set train.steps=1 --out {run} {extra}"));
        let tensors = ["model", "optimizer"].map(|name| {
            let bytes = scratch.read(&format!("{run}/checkpoints/step-1/{name}.safetensors"));
            bytes.len() as u64 - 8 - u64::from_le_bytes(bytes[..8].try_into().unwrap())
        });
        let explained = parse(scratch.ok(&format!("explain {run} --json")).stdout);
        assert_eq!(explained["checkpoint_bytes"], tensors[0] + tensors[1]);
    }
}

#[test]
fn a_frozen_towers_scratch_counts_only_beyond_the_decoders_activations() {
    let scratch = Scratch::new();
    let step_bytes = |inner_width: u64| {
        let mut config = scratch.json("fixtures/families/llava-clip/config.json");
        config["text_config"]["num_hidden_layers"] = 32.into();
        config["vision_config"]["intermediate_size"] = inner_width.into();
        scratch.write("model/config.json", config.to_string());
        let costs = parse(scratch.ok("explain model --set seq_len=256 --json").stdout);
        ["activations", "scratch"].map(|kind| costs["memory_bytes"]["gpu"][kind].as_u64().unwrap())
    };
    assert_eq!(step_bytes(10_000), step_bytes(28));
    let (patches, wide) = (16, 1_000_000);
    assert!(step_bytes(wide).iter().sum::<u64>() > 2 * patches * wide);
}

#[test]
fn a_gpu_has_room_to_decode_one_projection_of_all_small_experts() {
    let scratch = Scratch::new();
    let decoded_bytes = |ffn: u64| {
        let mut config = scratch.json("fixtures/families/mixtral/config.json");
        config["hidden_size"] = 1024.into();
        config["intermediate_size"] = ffn.into();
        config["num_local_experts"] = 64.into();
        config["num_hidden_layers"] = 1.into();
        scratch.write("model/config.json", config.to_string());
        let [whole, quantized] = ["none", "nf4"].map(|kind| {
            let settings = format!("--set seq_len=16 --set lora_rank=8 --set quantize={kind}");
            let costs = parse(scratch.ok(&format!("explain model {settings} --json")).stdout);
            costs["memory_bytes"]["gpu"]["scratch"].as_u64().unwrap()
        });
        quantized - whole
    };
    assert_eq!(decoded_bytes(4096), 64 * 1024 * 4096 * 2);
    assert_eq!(decoded_bytes(8192), 1024 * 8192 * 2);
}

#[test]
fn the_settings_that_a_refusal_names_do_fit() {
    let scratch = Scratch::new();
    scratch.write("corpus.txt", crate::support::prose(1000));
    let line = "build gpt --input data=corpus.txt --set size=xl --set train.micro_batch=16";
    scratch.snapshot("out-of-memory", &format!("{line} --set parallel.memory=40GiB"));
    for (setting, expected) in [
        ("--set parallel.memory=40GiB", "train.micro_batch"),
        ("--set parallel.memory=27GiB", "train.recompute=true"),
        (
            "--set parallel.memory=16GiB --set parallel.devices=8 --set parallel.shard=none",
            "parallel.shard=full",
        ),
        ("--set parallel.memory=16GiB", "parallel.devices="),
    ] {
        let said = scratch.fails(&format!("{line} {setting}"), &["error[out-of-memory]"]);
        let remedy = said.split_once("with `").unwrap().1.split_once('`').unwrap().0;
        assert!(remedy.contains(expected), "{said}");
        scratch.ok(&format!("{line} {setting} {remedy}"));
    }
}

#[test]
fn a_run_that_could_not_save_is_refused_before_its_first_step() {
    let scratch = Scratch::new();
    scratch.build("--set width=64");
    let endless =
        "--set checkpoint.every=1 --set checkpoint.keep=null --set train.steps=60000000000";
    scratch.fails(
        &format!("run plan.json --out run {endless}"),
        &["error[disk-full]", "--set checkpoint.keep="],
    );
    assert!(!scratch.path("run").exists());

    let limited = scratch.run_after("trap '' XFSZ && ulimit -f 400", "run plan.json --out run");
    assert!(
        limited.status == Some(1) && limited.stderr.contains("cannot save a checkpoint"),
        "{}",
        limited.stderr
    );
    assert!(
        !scratch.path("run/metrics.jsonl").exists() && scratch.list("run/checkpoints").is_empty()
    );
    scratch.ok(&format!("run gpt --input data=corpus.txt {SMALL} --set width=64 --out run"));
    assert_eq!(scratch.list("run/checkpoints"), ["step-8"]);
}
