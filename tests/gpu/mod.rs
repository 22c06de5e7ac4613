//! The CUDA build's kernels, on a GPU or on the stand-ins. `scripts/checks/cuda-run` runs these.

mod altered;

use candle_core::{DType, Tensor};
use recipec_data::Prepared;
use recipec_graph::RecurrenceSettings;
use recipec_model::initial_value;
use recipec_ops::comparison::{Finding, Form, check};
use recipec_ops::gpu::{self, Argument, Driver, Launch};
use recipec_ops::{Backend, Mask, Need, Op};
use recipec_plan::Problems;
use recipec_plan::parameters::ParameterSpec;
use recipec_train::{Trainer, check_kernels};

use self::altered::Altered;
use crate::families::{NEWER, arguments, samples};
use crate::kernels::assert_ops_match;
use crate::parity::{Fixture, MODELS, backward};
use crate::support::{SMALL, Scratch, assert_close};

fn on_gpu(dtype: DType) -> Backend {
    gpu::backend(Altered::new(dtype), dtype)
}

#[test]
fn f32_kernels_match_their_portable_forms() {
    assert_ops_match(&on_gpu(DType::F32), 30, &[8, 16, 64, 10, 72, 136]);
}

#[test]
fn bf16_kernels_match_their_portable_forms() {
    // Each width of flash attention, full and padded, wider ones, and heads that it leaves to the portable form.
    assert_ops_match(&on_gpu(DType::BF16), 60, &[8, 32, 40, 64, 72, 96, 120, 128, 10, 136, 192]);
}

#[test]
fn the_widest_heads_and_states_match_their_portable_forms() {
    let attention = |(head_dim, value_dim, has_softcap, has_sinks)| Need::Attention {
        heads: 2,
        kv_heads: 1,
        head_dim,
        value_dim,
        has_softcap,
        has_sinks,
        mask: Mask::Causal { window: Some(100) },
        has_blocks: head_dim == 256,
        has_dropout: false,
        has_bias: false,
    };
    let recurrence = |is_delta_rule| {
        Need::Recurrence(RecurrenceSettings {
            heads: 2,
            key_heads: 1,
            key_dim: 128,
            value_dim: 64,
            is_delta_rule,
        })
    };
    let heads = [
        (512, 512, false, false),
        (256, 256, true, false),
        (192, 128, false, false),
        (64, 64, false, true),
    ];
    let needs = [&heads.map(attention)[..], &[recurrence(false), recurrence(true)]].concat();
    for (dtype, needs) in [(DType::BF16, &needs[..]), (DType::F32, &needs[1..4])] {
        for finding in check(&mut on_gpu(dtype), needs).unwrap() {
            assert!(finding.form == Form::Tuned && finding.agrees(), "{finding:?}");
        }
    }
}

#[test]
fn the_newer_families_in_both_precisions_track_the_cpu() {
    let scratch = Scratch::new();
    for family in NEWER {
        // Its pictures have over a thousand patches, which the stand-ins would take minutes for.
        let (cap, count) =
            if family == "vision-gemma4" { ("--set max_pixels=2520", 1) } else { ("", 3) };
        let prepared = scratch.prepare(&format!("{} {cap}", arguments(family, family)));
        let batch = &samples(&prepared)[..count];
        let measure = |trainer: Trainer| {
            let gradient = backward(&trainer, batch, 1);
            [gradient.loss, gradient.norm]
        };
        let stored = |backend| {
            measure(
                scratch
                    .with_environment(|environment| Trainer::fresh(&prepared, backend, environment))
                    .unwrap(),
            )
        };
        assert_close(&stored(on_gpu(DType::F32)), &stored(Backend::tuned_cpu(DType::F32)), 1e-4);

        // The fixtures' weights are so large that bf16's rounding alone can double a gradient.
        let drawn = |backend| {
            let start = |spec: &ParameterSpec| {
                // Gemma 4 leaves its scores to this norm to scale.
                let scale = if spec.name.ends_with("query_norm.weight") { 0.3 } else { 1.0 };
                Ok((initial_value(spec, 0).unwrap() * scale).unwrap())
            };
            measure(Trainer::starting_from(&prepared.plan, backend, start).unwrap())
        };
        let [ours, cpu] = [on_gpu(DType::BF16), Backend::tuned_cpu(DType::BF16)].map(drawn);
        println!("{family}: {ours:?} against {cpu:?}");
        assert_close(&ours, &cpu, 2e-2);
    }
}

#[test]
fn five_steps_match_pytorch() {
    for (name, settings) in MODELS {
        Fixture::load(name, settings).check_training(on_gpu(DType::F32), name);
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
        let (prepared, mut backend) = (scratch.prepare(recipe), on_gpu(DType::BF16));
        let mut problems = Problems::default();
        check_kernels(&mut backend, &prepared.plan, &mut problems).unwrap();
        assert_eq!(problems.to_string(), "", "{recipe}");
        let expected = train(&scratch, &prepared, Backend::tuned_cpu(DType::F32));
        assert_close(&train(&scratch, &prepared, backend), &expected, 1e-2);
    }
}

#[test]
fn a_wrong_kernel_is_replaced_at_start_up_and_an_uncovered_op_is_named() {
    let scratch = Scratch::new();
    let prepared = scratch.prepare(&format!("gpt {SMALL} --set heads=4"));
    let expected = train(&scratch, &prepared, Backend::tuned_cpu(DType::F32));
    for (broken, op, told) in [
        ("normalise_backward", Op::Norm, "LayerNorm of 16"),
        ("scatter_rows", Op::Embedding, "embedding of 384"),
    ] {
        let mut driver = Altered::new(DType::F32);
        driver.broken = broken;
        let (mut backend, mut problems) = (gpu::backend(driver, DType::F32), Problems::default());
        check_kernels(&mut backend, &prepared.plan, &mut problems).unwrap();
        let problems = problems.to_string();
        assert!(
            problems.contains(&format!("warning[kernel-mismatch]: {told} takes")),
            "{problems}"
        );
        assert!(
            problems.contains("note[portable-form]: causal attention with heads of 4"),
            "{problems}"
        );
        assert!(!backend.is_tuned(op) && backend.is_tuned(Op::Linear));
        assert_close(&train(&scratch, &prepared, backend), &expected, 1e-4);
    }
}

#[test]
fn a_wrong_kernel_of_the_experts_is_found() {
    let routing = serde_json::json!({ "count": 4, "top_k": 2, "balance": 0.02 });
    let need = Need::Experts {
        routing: serde_json::from_value(routing).unwrap(),
        width: 16,
        ffn: 24,
        has_bias: true,
    };
    for broken in ["", "tally", "route_backward", "grouped_weight_grad", "grouped_bias_grad", "mix"]
    {
        let mut driver = Altered::new(DType::BF16);
        driver.broken = broken;
        let finding = check(&mut gpu::backend(driver, DType::BF16), &[need]).unwrap().remove(0);
        assert!(
            finding.agrees() && (finding.form == Form::Tuned) == broken.is_empty(),
            "{broken}: {finding:?}"
        );
    }
}

#[test]
fn arguments_that_do_not_fit_the_kernel_are_refused() {
    let driver = Altered::new(DType::F32);
    let [a, out, ids] = [DType::F32, DType::F32, DType::U32]
        .map(|dtype| Tensor::zeros(9, dtype, driver.device()).unwrap());
    let [input, ids] = [&a, &ids].map(|tensor| Argument::In(Some(tensor)));
    let (output, count) = (Argument::Out(Some(&out)), Argument::Count(9));
    let launch = |arguments: &[Argument]| {
        driver.launch(&Launch {
            kernel: "add",
            blocks: [1, 1],
            threads: 32,
            shared_bytes: 0,
            arguments,
        })
    };
    launch(&[output, input, input, count]).unwrap();
    for (arguments, report) in [
        (&[output, input, input, Argument::Int(9)][..], "argument 4 has the wrong type"),
        (&[output, input, ids, count], "argument 3 has the wrong type"),
        (&[input, input, input, count], "argument 1 has the wrong type"),
        (&[output, input, input], "cannot launch `add`: it takes 4 arguments, not 3"),
    ] {
        let error = launch(arguments).unwrap_err().to_string();
        assert!(error.contains(report), "{error}");
    }
}

#[test]
fn the_start_up_check_passes_with_real_vocabularies() {
    let scratch = Scratch::new();
    let mut plan = scratch.prepare(&format!("gpt {SMALL}")).plan;
    for (vocab, dtype) in [(50_257, DType::BF16), (151_936, DType::F32), (262_144, DType::BF16)] {
        plan.model.decoder.vocab_size = vocab;
        let findings = check(&mut on_gpu(dtype), &recipec_plan::lower(&plan.model).needs).unwrap();
        let is_head = |need| matches!(need, Need::HeadLoss { vocab: own, .. } if own == vocab);
        assert!(findings.iter().any(|finding| is_head(finding.need)));
        let is_sound = |it: &Finding| it.agrees() && !matches!(it.form, Form::Replaced(_));
        assert!(findings.iter().all(is_sound), "{findings:?}");
    }
}
