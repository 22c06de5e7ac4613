//! AdamW in 8 bits, and Muon. `objectives.rs` compares Muon with PyTorch.

use candle_core::DType;

use crate::sharding::{SHARDINGS, STEADY, assert_independent_of_execution, saved};
use crate::support::{Scratch, assert_close, parse};
use crate::training::assert_same_run;

#[test]
fn muon_is_independent_of_the_execution() {
    let scratch = Scratch::new();
    scratch.build(&format!("--set optimizer.kind=muon --set layers=3 --set train.steps=3 --set optimizer.lr=1e-3 {STEADY}"));
    assert_independent_of_execution(&scratch, "run", 3);
    let state = saved(&scratch, "run", "optimizer");
    for name in [
        "blocks.0.mlp.up.weight.momentum",
        "blocks.0.mlp.up.bias.first_moment",
        "embedding.weight.second_moment",
    ] {
        assert!(state.contains_key(&format!("decoder.{name}")), "{name}");
    }
    scratch.ok("run plan.json --out rounded --set train.precision=bf16 --devices cpu:2");
    assert_close(&scratch.metric("rounded", "loss"), &scratch.metric("run", "loss"), 5e-3);
    scratch.fails("build gpt --set optimizer.momentum=0.9", &["only Muon"]);
}

#[test]
fn blocks_of_8_bit_moments_do_not_depend_on_the_sharding() {
    let scratch = Scratch::new();
    // With one sample in a batch the other ranks add zeros, so every bit must agree.
    scratch.build("--set optimizer.kind=adamw8bit --set width=22 --set train.global_batch=1 --set optimizer.clip=null");
    scratch.ok("run plan.json --out one --devices cpu");
    for shard in SHARDINGS {
        for (stop, ranks) in [(3, 3), (8, 2)] {
            scratch.ok(&format!("run plan.json --out {shard} --devices cpu:{ranks} --set parallel.shard={shard} --stop-after {stop}"));
        }
        for file in ["model", "optimizer"] {
            let [ours, theirs] = [shard, "one"]
                .map(|run| scratch.read(&format!("{run}/checkpoints/step-8/{file}.safetensors")));
            assert!(ours == theirs, "{shard}: {file}");
        }
    }
}

#[test]
fn adamw8bit_follows_adamw_with_a_quarter_of_its_state() {
    let scratch = Scratch::new();
    let mut bytes = Vec::new();
    for kind in ["adamw", "adamw8bit"] {
        scratch.build(&format!("--set width=32 --set train.steps=100 --set optimizer.kind={kind}"));
        scratch.ok(&format!("run plan.json --out {kind}"));
        let state = saved(&scratch, kind, "optimizer");
        assert!(state.values().all(|tensor| [DType::F32, DType::U32].contains(&tensor.dtype())));
        bytes.push(4.0 * state.values().map(|tensor| tensor.elem_count() as f64).sum::<f64>());
        let costs = parse(scratch.ok("explain plan.json --json").stdout);
        assert_eq!(costs["memory_bytes"]["cpu"]["optimizer"].as_f64(), bytes.last().copied());
    }
    assert!(bytes[1] < 0.26 * bytes[0]);
    assert_close(
        &scratch.metric("adamw8bit", "val_loss"),
        &scratch.metric("adamw", "val_loss"),
        0.01,
    );

    scratch.ok("run plan.json --out small --set train.micro_batch=1 --stop-after 10");
    assert_close(
        &scratch.metric("small", "loss"),
        &scratch.metric("adamw8bit", "loss")[..10],
        1e-5,
    );
    for stop in [40, 100] {
        scratch.ok(&format!("run plan.json --out parts --stop-after {stop}"));
    }
    assert_same_run(&scratch, "parts", "adamw8bit", 100);
}
