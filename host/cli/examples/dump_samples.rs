//! Writes a plan's validation samples to a safetensors file, for the checks against transformers:
//! `dump_samples PLAN OUT`. Sample N has `N.tokens`, `N.labels` (-100 where unsupervised) and, with
//! pictures, `N.pixels`. Where tiles may have any size, they are `N.tile0` and so on instead.

use std::collections::HashMap;
use std::error::Error;

use candle_core::{Device, Tensor};
use recipec_data::{HeldOut, Tile};
use recipec_plan::{PictureLayout, Problems};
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
    let any_size = PictureLayout::of(&prepared.plan.model).is_some_and(|it| it.takes_any_size());
    let mut tensors = HashMap::new();
    for (index, sample) in prepared.dataset.held_out(HeldOut::Validation, None).enumerate() {
        let sample = sample?;
        let tokens = sample.tokens.iter().map(|&id| i64::from(id));
        let labels = sample.labels.iter().map(|label| label.map_or(-100, i64::from));
        tensors.insert(format!("{index}.tokens"), Tensor::from_iter(tokens, &Device::Cpu)?);
        tensors.insert(format!("{index}.labels"), Tensor::from_iter(labels, &Device::Cpu)?);
        let tensor = |tile: Tile| {
            Tensor::from_vec(
                tile.numbers,
                (3, tile.height as usize, tile.width as usize),
                &Device::Cpu,
            )
        };
        let tiles = sample.tiles.into_iter().map(tensor).collect::<Result<Vec<_>, _>>()?;
        if any_size {
            tensors.extend((0..).zip(tiles).map(|(n, tile)| (format!("{index}.tile{n}"), tile)));
        } else if !tiles.is_empty() {
            tensors.insert(format!("{index}.pixels"), Tensor::stack(&tiles, 0)?);
        }
    }
    Ok(candle_core::safetensors::save(&tensors, out)?)
}
