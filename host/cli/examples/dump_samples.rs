//! Writes a plan's validation samples to a safetensors file, for the checks against transformers:
//! `dump_samples PLAN OUT`. Sample N has `N.tokens`, `N.labels` (-100 where unsupervised) and, with
//! pictures, `N.pixels`.

use std::collections::HashMap;
use std::error::Error;

use candle_core::{Device, Tensor};
use recipec_data::HeldOut;
use recipec_plan::Problems;
use recipec_store::{Cache, Environment, Silent};

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [plan, out] = &arguments[..] else { return Err("usage: dump_samples PLAN OUT".into()) };
    let environment = Environment { cache: &Cache::from_environment()?, progress: &Silent };
    let prepared = recipec_compiler::verify(
        plan.as_ref(),
        &[],
        &[],
        environment,
        recipec_train::open_pickle,
        &mut Problems::default(),
    )?;
    let side = prepared.plan.model.vision.as_ref().map_or(0, |vision| vision.image_size);
    let mut tensors = HashMap::new();
    for (index, sample) in prepared.dataset.held_out(HeldOut::Validation, None).enumerate() {
        let sample = sample?;
        let tokens = sample.tokens.iter().map(|&id| i64::from(id));
        let labels = sample.labels.iter().map(|label| label.map_or(-100, i64::from));
        tensors.insert(format!("{index}.tokens"), Tensor::from_iter(tokens, &Device::Cpu)?);
        tensors.insert(format!("{index}.labels"), Tensor::from_iter(labels, &Device::Cpu)?);
        if !sample.tiles.is_empty() {
            let shape = (sample.tiles.len(), 3, side, side);
            tensors.insert(
                format!("{index}.pixels"),
                Tensor::from_vec(sample.tiles.concat(), shape, &Device::Cpu)?,
            );
        }
    }
    Ok(candle_core::safetensors::save(&tensors, out)?)
}
