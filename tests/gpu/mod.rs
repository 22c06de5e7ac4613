//! The GPU kernels' own source, run on the CPU through the launcher that real GPUs use.
//! They need g++: `cargo test --release -- --ignored gpu::`.

mod emulator;

use candle_core::{DType, Device, Tensor};
use recipec_data::Prepared;
use recipec_ops::gpu::{self, Argument, Driver, Launch};
use recipec_ops::{Backend, Op};
use recipec_plan::Problems;
use recipec_train::{Trainer, check_kernels};

use self::emulator::Emulator;
use crate::kernels::assert_ops_match;
use crate::parity::{Fixture, MODELS, backward};
use crate::support::{SMALL, Scratch, assert_close};

fn emulated(dtype: DType) -> Backend {
    gpu::backend(Emulator::new(dtype), dtype)
}

#[test]
#[ignore = "needs g++"]
fn f32_kernels_match_their_portable_forms() {
    assert_ops_match(&emulated(DType::F32), 0..30, &[16]);
}

#[test]
#[ignore = "needs g++"]
fn bf16_kernels_match_their_portable_forms() {
    // Each width of flash attention, full and padded, and heads that it leaves to the portable form.
    assert_ops_match(&emulated(DType::BF16), 0..60, &[8, 32, 40, 64, 72, 96, 120, 128, 10, 136]);
}

#[test]
#[ignore = "needs g++"]
fn five_steps_match_pytorch() {
    for (name, settings) in MODELS {
        Fixture::load(name, settings).check_training(emulated(DType::F32), name);
    }
}

/// The loss and gradient norm of each of a few steps.
fn train(scratch: &Scratch, prepared: &Prepared, backend: Backend) -> Vec<f64> {
    let trainer = scratch
        .with_environment(|environment| Trainer::fresh(prepared, backend, environment))
        .unwrap();
    let step = |step: u64| {
        let batch = prepared.dataset.training().batch(3 * step..3 * step + 3).unwrap();
        let gradient = backward(&trainer, &batch, step);
        trainer.update(step, 1e-3, &gradient).unwrap();
        [gradient.loss, gradient.norm]
    };
    (1..=3).flat_map(step).collect()
}

#[test]
#[ignore = "needs g++"]
fn every_recipe_in_bf16_tracks_the_cpu_in_f32() {
    let scratch = Scratch::new();
    let gpt = "gpt --set layers=2 --set width=64 --set heads=2 --set seq_len=80 --set dropout=0.1";
    for recipe in [
        gpt,
        &format!("{gpt} --set style=llama --set kv_heads=1 --set train.recompute=true"),
        "llava",
        "molmo",
        "tabular",
        "translate",
        "finetune",
        "mixtral --set seq_len=32 --set experts=2",
    ] {
        let (prepared, mut backend) = (scratch.prepare(recipe), emulated(DType::BF16));
        let mut problems = Problems::default();
        check_kernels(&mut backend, &prepared.plan, &mut problems).unwrap();
        assert_eq!(problems.to_string(), "", "{recipe}");
        let expected = train(&scratch, &prepared, Backend::tuned_cpu(DType::F32));
        assert_close(&train(&scratch, &prepared, backend), &expected, 1e-2);
    }
}

#[test]
#[ignore = "needs g++"]
fn a_wrong_kernel_is_replaced_at_start_up_and_an_uncovered_op_is_named() {
    let scratch = Scratch::new();
    let prepared = scratch.prepare(&format!("gpt {SMALL}"));
    let expected = train(&scratch, &prepared, Backend::tuned_cpu(DType::F32));
    for (broken, op, told) in [
        ("normalise_backward", Op::Norm, "LayerNorm of 16"),
        ("scatter_rows", Op::Embedding, "embedding"),
    ] {
        let mut emulator = Emulator::new(DType::F32);
        emulator.broken = broken;
        let (mut backend, mut problems) = (gpu::backend(emulator, DType::F32), Problems::default());
        check_kernels(&mut backend, &prepared.plan, &mut problems).unwrap();
        let problems = problems.to_string();
        assert!(
            problems.contains(&format!("warning[kernel-mismatch]: {told} takes")),
            "{problems}"
        );
        assert!(
            problems.contains("note[portable-form]: causal attention with heads of 8"),
            "{problems}"
        );
        assert!(!backend.is_tuned(op) && backend.is_tuned(Op::Linear));
        assert_close(&train(&scratch, &prepared, backend), &expected, 1e-4);
    }
}

#[test]
#[ignore = "needs g++"]
fn the_emulator_catches_bad_launches() {
    let [a, out] = [(); 2].map(|()| Tensor::zeros(9, DType::F32, &Device::Cpu).unwrap());
    let (input, output) = (Argument::In(Some(&a)), Argument::Out(Some(&out)));
    for (arguments, report) in [
        (&[output, input, input, Argument::Count(10)][..], "heap-buffer-overflow"),
        (&[output, input, input, Argument::Int(9)], "an argument is i32, not i64"),
        (&[output, input, input], "the number of arguments"),
    ] {
        let launch =
            Launch { kernel: "add", blocks: [1, 1], threads: 32, shared_bytes: 0, arguments };
        let error = Emulator::new(DType::F32).launch(&launch).unwrap_err().to_string();
        assert!(error.contains(report), "{error}");
    }
}
