//! The tensors of a LoRA adapter, as the `peft` library loads them.

use candle_core::Tensor;
use recipec_plan::Result;
use recipec_plan::parameters::ParameterSpec;
use recipec_plan::tensor_map::Mapping;
use recipec_weights::peft::Layout;

use crate::compute::compute;
use crate::starting_weights::StartingWeights;
use crate::tensors::{dense, numbers_of, tensor_of};

/// The two halves for a stored matrix. Where that joins several projections, their adapters are
/// joined too, and each keeps to its own rows.
fn halves(
    matrix: &[&ParameterSpec],
    runs: usize,
    weights: &StartingWeights,
) -> Result<[Tensor; 2]> {
    let adapters =
        matrix.iter().map(|spec| weights.adapter_of(spec)).collect::<Result<Vec<_>>>()?;
    let downs = Vec::from_iter(adapters.iter().flatten().map(|[down, _]| down));
    let joined_rank = downs.iter().map(|down| down.dims()[0]).sum();
    let mut before = 0;
    let mut ups = Vec::new();
    for (spec, adapter) in matrix.iter().zip(&adapters) {
        let Some([_, up]) = adapter else {
            ups.push(vec![0.0; spec.shape[0] * joined_rank]);
            continue;
        };
        let end = before + up.dims()[1];
        ups.push(numbers_of(&compute(|| up.pad_with_zeros(1, before, joined_rank - end))?)?);
        before = end;
    }
    let up = recipec_weights::join_rows(&ups, runs);
    let shape = [up.len() / joined_rank, joined_rank];
    Ok([compute(|| Tensor::cat(&downs, 0))?, tensor_of(up, &shape)?])
}

/// The same for a whole tensor. In a stack, peft lays the first halves one after another, and lets
/// the columns of the second take turns.
fn stacked_halves(mapping: &Mapping, weights: &StartingWeights) -> Result<[Tensor; 2]> {
    let each = mapping
        .matrices()
        .map(|it| halves(it, mapping.runs, weights).map(<(Tensor, Tensor)>::from));
    let (downs, ups): (Vec<Tensor>, Vec<Tensor>) = each.collect::<Result<_>>()?;
    compute(|| Ok([Tensor::cat(&downs, 0)?, Tensor::stack(&ups, 2)?.flatten_from(1)?]))
}

/// The adapters, and every module that was trained whole.
pub(super) fn tensors(layout: &Layout, weights: &StartingWeights) -> Result<Vec<(String, Tensor)>> {
    let mut tensors = Vec::new();
    for (stem, mapping) in &layout.adapted {
        let names = ["A", "B"].map(|half| format!("{stem}.lora_{half}.weight"));
        tensors.extend(names.into_iter().zip(stacked_halves(mapping, weights)?));
    }
    for (name, mapping) in &layout.saved {
        let whole = |spec: &_| numbers_of(&dense(spec, weights.load(spec)?)?);
        let numbers = recipec_weights::lay_out(mapping, whole)?;
        tensors.push((name.clone(), tensor_of(numbers, &mapping.shape(|spec| spec.shape[0]))?));
    }
    Ok(tensors)
}
