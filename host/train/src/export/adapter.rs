//! LoRA adapters in the layout that the `peft` library loads.

use std::collections::HashSet;

use candle_core::Tensor;
use recipec_model::Weights;
use recipec_plan::Result;
use recipec_plan::parameters::{ParameterSpec, matches};
use recipec_plan::schema::{Export, Lora};
use recipec_plan::tensor_map::{Mapping, expand, with_new_prefix};
use serde_json::{Map, Value, json};

use super::no_adapter;
use crate::compute::compute;
use crate::tensors::{dense, numbers_of, tensor_of};

const PREFIX: &str = "base_model.model.";
const EMBEDDING: &str = "decoder.embedding.weight";

fn adapter_of(spec: &ParameterSpec, weights: &Weights) -> Option<[Tensor; 2]> {
    let [down, up] = spec.adapter_names()?.map(|name| weights.find(&name));
    Some([down?.value, up?.value])
}

/// A parameter's numbers, with its adapter added in if there is one and `lora` is given.
pub(super) fn merged(
    spec: &ParameterSpec,
    weights: &Weights,
    lora: Option<&Lora>,
) -> Result<Vec<f32>> {
    let weight = dense(spec, compute(|| weights.parameter(&spec.name))?.value)?;
    match lora.zip(adapter_of(spec, weights)) {
        Some((lora, [down, up])) => {
            numbers_of(&compute(|| weight + (up.matmul(&down)? * lora.scale())?)?)
        }
        None => numbers_of(&weight),
    }
}

/// The two halves for a stored matrix. Where that joins several projections, their adapters are
/// joined too, and each keeps to its own rows.
fn halves(
    matrix: &[&ParameterSpec],
    runs: usize,
    weights: &Weights,
    rank: usize,
) -> Result<Option<[Tensor; 2]>> {
    let adapters = Vec::from_iter(matrix.iter().map(|spec| adapter_of(spec, weights)));
    let downs = Vec::from_iter(adapters.iter().flatten().map(|[down, _]| down));
    if downs.is_empty() {
        return Ok(None);
    }
    let joined_rank = downs.len() * rank;
    let mut before = 0;
    let mut ups = Vec::new();
    for (spec, adapter) in matrix.iter().zip(&adapters) {
        let Some([_, up]) = adapter else {
            ups.push(vec![0.0; spec.shape[0] * joined_rank]);
            continue;
        };
        ups.push(numbers_of(&compute(|| {
            up.pad_with_zeros(1, before, joined_rank - before - rank)
        })?)?);
        before += rank;
    }
    let up = recipec_weights::join_rows(&ups, runs);
    let shape = [up.len() / joined_rank, joined_rank];
    Ok(Some([compute(|| Tensor::cat(&downs, 0))?, tensor_of(up, &shape)?]))
}

/// The same for a whole tensor. In a stack, peft lays the first halves one after another, and lets
/// the columns of the second take turns.
fn stacked_halves(
    mapping: &Mapping,
    weights: &Weights,
    rank: usize,
) -> Result<Option<[Tensor; 2]>> {
    let each = mapping.matrices().map(|matrix| halves(matrix, mapping.runs, weights, rank));
    let each = each.collect::<Result<Vec<_>>>()?;
    let ranks =
        Vec::from_iter(each.iter().map(|halves| halves.as_ref().map(|[down, _]| down.dims()[0])));
    if ranks.iter().any(|rank| *rank != ranks[0]) {
        return Err(no_adapter(&format!(
            "`{}` stacks experts, so all of them need the same adapters",
            mapping.name
        )));
    }
    let (downs, ups): (Vec<_>, Vec<_>) =
        each.into_iter().flatten().map(|[down, up]| (down, up)).unzip();
    let stack = || Ok([Tensor::cat(&downs, 0)?, Tensor::stack(&ups, 2)?.flatten_from(1)?]);
    (!downs.is_empty()).then(|| compute(stack)).transpose()
}

fn named(module: &str, [down, up]: [Tensor; 2]) -> [(String, Tensor); 2] {
    [("A", down), ("B", up)]
        .map(|(half, tensor)| (format!("{PREFIX}{module}.lora_{half}.weight"), tensor))
}

/// As the loaded model holds the parameters.
fn loaded_mappings<'a>(export: &Export, specs: &'a [ParameterSpec]) -> Vec<Mapping<'a>> {
    let stacks = expand(&export.stacks, specs);
    let stacked: HashSet<_> =
        stacks.iter().flat_map(|stack| &stack.parameters).map(|spec| &spec.name).collect();
    let mut mappings = expand(&export.tensors, specs);
    mappings.retain(|mapping| !stacked.contains(&mapping.parameters[0].name));
    mappings.into_iter().chain(stacks).collect()
}

/// `adapter_config.json`, and the tensors: the adapters, and every module that was trained whole.
pub(super) fn lay_out(
    export: &Export,
    weights: &Weights,
    lora: &Lora,
) -> Result<(Value, Vec<(String, Tensor)>)> {
    let specs: Vec<_> = weights.iter().map(|(spec, _)| spec.clone()).collect();
    let loaded_name = |name: &str| with_new_prefix(&export.module_renames, name);
    let module_of =
        |name: &str| name.rsplit_once('.').map_or(name, |(module, _)| module).to_owned();
    let mut tensors = Vec::new();
    let mut targets = Vec::new();
    let mut stacks: Vec<(String, String, [Tensor; 2])> = Vec::new();
    let mut whole = Vec::new();
    let mut ranks = Map::new();
    let mut alphas = Map::new();
    let mut is_transposed = false;
    let mut plain_fused = None;
    let mappings = loaded_mappings(export, &specs);
    for mapping in &mappings {
        let module = module_of(&loaded_name(&mapping.name));
        let fused = export.fused_modules.iter().find(|name| module.ends_with(&format!(".{name}")));
        let is_trained = mapping.parameters.iter().any(|spec| spec.is_trained);
        if is_trained && !whole.contains(&module) {
            whole.push(module.clone());
        }
        let Some([down, up]) = stacked_halves(mapping, weights, lora.rank)? else {
            if fused.is_some() && (is_trained || plain_fused.is_none()) {
                plain_fused = Some(module);
            }
            continue;
        };
        let rank = down.dims()[0] / mapping.stacked.unwrap_or(1);
        let target =
            if mapping.stacked.is_some() { loaded_name(&mapping.name) } else { module.clone() };
        if rank != lora.rank {
            ranks.insert(target.clone(), rank.into());
            alphas.insert(target.clone(), (lora.scale() * rank as f64).into());
        }
        if mapping.stacked.is_some() {
            stacks.push((module, target, [down, up]));
            continue;
        }
        tensors.extend(named(&module, [down, up]));
        is_transposed |= mapping.transposed;
        let target = fused.cloned().unwrap_or(module);
        if !targets.contains(&target) {
            targets.push(target);
        }
    }
    for (place, (module, _, halves)) in stacks.iter().enumerate() {
        // peft wraps a module once for each of its parameters, so the first ends up innermost.
        let wrappers = stacks[place + 1..].iter().filter(|(other, ..)| other == module).count();
        tensors.extend(named(&(module.clone() + &".base_layer".repeat(wrappers)), halves.clone()));
    }
    let adapts_fused = targets.iter().any(|target| export.fused_modules.contains(target));
    if let Some(module) = plain_fused.filter(|module| adapts_fused || whole.contains(module)) {
        return Err(no_adapter(&format!(
            "transformers fuses `{module}` with its like, so all of them need an adapter, or none may change"
        )));
    }
    // A module is saved with all that lies within it.
    let all = whole.clone();
    whole.retain(|module| !all.iter().any(|outer| outer != module && matches(module, outer)));
    let is_saved = |name: &str| whole.iter().any(|module| matches(name, module));
    if let Some(module) = targets
        .iter()
        .chain(stacks.iter().map(|(module, ..)| module))
        .find(|module| is_saved(module))
    {
        return Err(no_adapter(&format!(
            "`{module}` was trained both whole and through an adapter"
        )));
    }
    for mapping in mappings.iter().filter(|mapping| is_saved(&loaded_name(&mapping.name))) {
        let numbers = recipec_weights::lay_out(mapping, |spec| merged(spec, weights, None))?;
        let tensor = tensor_of(numbers, &mapping.shape(|spec| spec.shape[0]))?;
        tensors.push((format!("{PREFIX}{}", loaded_name(&mapping.name)), tensor));
    }
    // peft unties a saved embedding, which would leave the head as it was.
    let is_trained =
        |name: &str| specs.iter().find(|spec| spec.name == name).map(|spec| spec.is_trained);
    if (is_trained(EMBEDDING), is_trained("decoder.head.weight")) == (Some(true), None) {
        tensors.extend(
            weights.find(EMBEDDING).map(|table| (format!("{PREFIX}lm_head.weight"), table.value)),
        );
        whole.push("lm_head".to_owned());
    }
    let mut config = json!({
        "peft_type": "LORA",
        "inference_mode": true,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": lora.dropout,
        "bias": "none",
        "fan_in_fan_out": is_transposed,
        "target_modules": targets,
        "rank_pattern": ranks,
        "alpha_pattern": alphas,
        "modules_to_save": Some(whole).filter(|modules| !modules.is_empty()),
    });
    if !stacks.is_empty() {
        config["target_parameters"] = stacks.into_iter().map(|(_, target, _)| target).collect();
    }
    Ok((config, tensors))
}
