//! Losses, gradients and updates against PyTorch and transformers.
//! `scripts/fixtures/parity.py` makes the fixtures.

use std::collections::HashMap;

use candle_core::{DType, Device, Tensor};
use recipec_data::Sample;
use recipec_model::{KvCache, Network, Resident, Weights};
use recipec_ops::{Backend, Parameter};
use recipec_plan::Plan;
use recipec_train::{Gradient, Trainer};

use crate::support::{Scratch, assert_close};

pub const TOLERANCE: f64 = 1e-4;
pub const MODELS: [(&str, &str); 2] = [
    ("gpt2", "--set heads=3 --set ffn=56"),
    ("llama", "--set style=llama --set heads=4 --set kv_heads=2 --set ffn=40"),
];

type Tensors = HashMap<String, Tensor>;

fn squares(tensor: &Tensor) -> f64 {
    tensor.to_dtype(DType::F64).unwrap().sqr().unwrap().sum_all().unwrap().to_scalar().unwrap()
}

/// Each tensor within the tolerance of its own norm, plus 1e-6 of the norm of them all: some true
/// gradients are zero and hold only noise.
#[track_caller]
pub fn assert_tensors_within(ours: &Tensors, theirs: &Tensors, tolerance: f64, label: &str) {
    assert!(ours.len() == theirs.len() && !ours.is_empty(), "{label}: {:?}", ours.keys());
    let overall = theirs.values().map(squares).sum::<f64>().sqrt();
    for (name, expected) in theirs {
        let error =
            squares(&(ours[name].to_device(&Device::Cpu).unwrap() - expected).unwrap()).sqrt();
        let allowed = tolerance * squares(expected).sqrt() + 1e-6 * overall;
        assert!(error <= allowed, "{label}, {name}: {error:e} > {allowed:e}");
    }
}

#[track_caller]
pub fn assert_tensors_match(ours: &Tensors, theirs: &Tensors, label: &str) {
    assert_tensors_within(ours, theirs, TOLERANCE, label);
}

/// From micro-batches of unequal size.
pub fn backward(trainer: &Trainer, batch: &[Sample], step: u64) -> Gradient {
    let supervised = batch.iter().map(Sample::supervised).sum::<usize>() as u64;
    let micro_batches = batch.chunks(2).map(|samples| Ok(samples.to_vec()));
    trainer.backward(micro_batches, supervised, step).unwrap().unwrap()
}

pub fn cpu_backends() -> [(&'static str, Backend); 2] {
    [
        ("tuned", Backend::tuned_cpu(DType::F32)),
        ("portable", Backend::portable(Device::Cpu, DType::F32)),
    ]
}

pub struct Fixture {
    plan: Plan,
    tensors: Tensors,
    values: serde_json::Value,
}

impl Fixture {
    pub fn load(name: &str, settings: &str) -> Self {
        let scratch = Scratch::new();
        let optimizer = "--set optimizer.eps=1e-5";
        let mut plan = scratch
            .prepare(&format!("gpt --set width=24 --set seq_len=80 {settings} {optimizer}"))
            .plan;
        plan.model.decoder.vocab_size = 67;
        if name == "llama" {
            plan.model.decoder.blocks.attention.head_dim = 10;
            plan.model.decoder.blocks.norm.eps = 1e-6;
        }
        let path = scratch.path(&format!("fixtures/parity/{name}.safetensors"));
        let tensors = candle_core::safetensors::load(path, &Device::Cpu).unwrap();
        Self { plan, tensors, values: scratch.json(&format!("fixtures/parity/{name}.json")) }
    }

    fn group(&self, prefix: &str) -> Tensors {
        let member = |(name, tensor): (&String, &Tensor)| {
            Some((name.strip_prefix(prefix)?.into(), tensor.clone()))
        };
        self.tensors.iter().filter_map(member).collect()
    }

    fn weights(&self) -> Weights {
        let parameter = |value| Parameter { value, grad: None };
        Weights::new(&self.plan.model, |spec| {
            self.group("initial.")[&spec.name].copy().map(parameter)
        })
        .unwrap()
    }

    /// By step and row.
    fn windows(&self) -> Vec<Vec<Vec<u32>>> {
        self.tensors["tokens"].to_dtype(DType::U32).unwrap().to_vec3().unwrap()
    }

    pub fn check_training(&self, backend: Backend, label: &str) {
        let initial = self.group("initial.");
        let trainer =
            Trainer::starting_from(&self.plan, backend, |spec| Ok(initial[&spec.name].clone()))
                .unwrap();
        let named =
            || trainer.weights().iter().map(|(spec, parameter)| (spec.name.clone(), parameter));
        let (mut losses, mut norms) = (Vec::new(), Vec::new());
        for (step, windows) in (1..).zip(self.windows()) {
            let batch: Vec<_> = windows.iter().map(|window| Sample::from_window(window)).collect();
            let gradient = backward(&trainer, &batch, step);
            if step == 1 {
                let gradients =
                    named().map(|(name, parameter)| (name, parameter.grad.clone().unwrap()));
                assert_tensors_match(&gradients.collect(), &self.group("gradient."), label);
            }
            trainer.update(step, 1e-2, &gradient).unwrap();
            losses.push(gradient.loss);
            norms.push(gradient.norm);
        }
        let expected =
            |key: &str| serde_json::from_value::<Vec<f64>>(self.values[key].clone()).unwrap();
        assert_close(&losses, &expected("losses"), TOLERANCE);
        assert_close(&norms, &expected("grad_norms"), TOLERANCE);
        let weights = named().map(|(name, parameter)| (name, parameter.value.clone()));
        assert_tensors_match(&weights.collect(), &self.group("final."), label);
    }
}

#[test]
fn five_steps_match_pytorch() {
    for (name, settings) in MODELS {
        let mut fixture = Fixture::load(name, settings);
        for (kernels, backend) in cpu_backends() {
            for recompute in [false, true] {
                fixture.plan.train.recompute = recompute;
                fixture.check_training(
                    backend.clone(),
                    &format!("{name}, {kernels}, recompute {recompute}"),
                );
            }
        }
    }
}

#[test]
fn cached_logits_match_pytorch() {
    const PROMPT: usize = 5;
    for (name, settings) in MODELS {
        let fixture = Fixture::load(name, settings);
        let network = Network::new(&fixture.plan.model, &fixture.weights()).unwrap();
        let tokens = &fixture.windows()[0][0][..73];
        let expected =
            fixture.tensors["logits"].narrow(0, PROMPT - 1, tokens.len() - PROMPT + 1).unwrap();
        for (_, backend) in cpu_backends() {
            let mut cache = KvCache::new(&[1]);
            let pieces = [&tokens[..PROMPT]]
                .into_iter()
                .chain(tokens[PROMPT..].chunks(1))
                .map(|piece| Sample::of_tokens(piece.to_vec()));
            let logits: Vec<_> = pieces
                .map(|piece| {
                    network
                        .next_logits(&backend, &Resident, (&[0], vec![piece]), &mut cache)
                        .unwrap()
                        .remove(0)
                })
                .collect();
            let named = |tensor| HashMap::from([("logits".to_owned(), tensor)]);
            assert_tensors_match(
                &named(Tensor::new(logits, &Device::Cpu).unwrap()),
                &named(expected.clone()),
                name,
            );
        }
    }
}
