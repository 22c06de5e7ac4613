//! LoRA adapters in the layout that the `peft` library loads.

use candle_core::{Error, Result, Tensor};
use recipec_model::Weights;
use recipec_plan::parameters::matches;
use recipec_plan::schema::{Export, Lora};
use recipec_plan::tensor_map::{Mapping, expand, with_new_prefix};
use serde_json::{Map, Value, json};

const PREFIX: &str = "base_model.model.";
const EMBEDDING: &str = "decoder.embedding.weight";

/// The two halves for a stored matrix. Where that joins several projections, their adapters are
/// joined too, and each keeps to its own rows.
fn halves(mapping: &Mapping, weights: &Weights) -> Result<Option<[Tensor; 2]>> {
    let (mut downs, mut ups, mut before) = (Vec::new(), Vec::new(), 0);
    let rows: usize = mapping.parameters.iter().map(|spec| spec.shape[0]).sum();
    for spec in &mapping.parameters {
        let half = |name| weights.find(&format!("{}.{name}", spec.name.strip_suffix(".weight")?));
        if let Some((down, up)) = half("lora_a").zip(half("lora_b")) {
            downs.push(down.value);
            ups.push(up.value.pad_with_zeros(0, before, rows - before - spec.shape[0])?);
        }
        before += spec.shape[0];
    }
    (!downs.is_empty()).then(|| Ok([Tensor::cat(&downs, 0)?, Tensor::cat(&ups, 1)?])).transpose()
}

/// A stored matrix's change, as it is stored.
pub(super) fn change(mapping: &Mapping, weights: &Weights, lora: &Lora) -> Result<Option<Tensor>> {
    let product = |[down, up]: [Tensor; 2]| {
        let change = (up.matmul(&down)? * lora.scale())?;
        if mapping.transposed { change.t() } else { Ok(change) }
    };
    halves(mapping, weights)?.map(product).transpose()
}

/// `adapter_config.json`, and the tensors: the adapters, and every module that was trained whole.
/// `stored` has those modules' tensors.
pub(super) fn lay_out(
    export: &Export,
    weights: &Weights,
    lora: &Lora,
    stored: Vec<(String, Tensor)>,
) -> Result<(Value, Vec<(String, Tensor)>)> {
    let specs: Vec<_> = weights.iter().map(|(spec, _)| spec.clone()).collect();
    let loaded_name = |name: &str| with_new_prefix(&export.module_renames, name);
    let module_of =
        |name: &str| name.rsplit_once('.').map_or(name, |(module, _)| module).to_owned();
    let (mut tensors, mut targets, mut whole) = (Vec::new(), Vec::new(), Vec::new());
    let (mut ranks, mut alphas, mut is_transposed) = (Map::new(), Map::new(), false);
    let mut plain_fused = None;
    for mapping in expand(&export.tensors, &specs) {
        let module = module_of(&loaded_name(&mapping.name));
        let fused = export.fused_modules.iter().find(|name| module.ends_with(&format!(".{name}")));
        let is_trained = mapping.parameters.iter().any(|spec| spec.is_trained);
        if is_trained && !whole.contains(&module) {
            whole.push(module.clone());
        }
        let Some([down, up]) = halves(&mapping, weights)? else {
            if fused.is_some() && (is_trained || plain_fused.is_none()) {
                plain_fused = Some(module);
            }
            continue;
        };
        let rank = down.dim(0)?;
        if rank != lora.rank {
            ranks.insert(module.clone(), rank.into());
            alphas.insert(module.clone(), (lora.scale() * rank as f64).into());
        }
        tensors.extend(
            [("A", down), ("B", up)]
                .map(|(half, tensor)| (format!("{PREFIX}{module}.lora_{half}.weight"), tensor)),
        );
        is_transposed |= mapping.transposed;
        let target = fused.cloned().unwrap_or(module);
        if !targets.contains(&target) {
            targets.push(target);
        }
    }
    let adapts_fused = targets.iter().any(|target| export.fused_modules.contains(target));
    if let Some(module) = plain_fused.filter(|module| adapts_fused || whole.contains(module)) {
        return Err(Error::msg(format!(
            "transformers fuses `{module}` with its like, so all of them need an adapter, or none may change"
        )));
    }
    // A module is saved with all that lies within it.
    let all = whole.clone();
    whole.retain(|module| !all.iter().any(|outer| outer != module && matches(module, outer)));
    let is_saved = |name: &str| whole.iter().any(|module| matches(name, module));
    if let Some(module) = targets.iter().find(|module| is_saved(module)) {
        return Err(Error::msg(format!(
            "`{module}` was trained both whole and through an adapter"
        )));
    }
    let saved = stored
        .into_iter()
        .map(|(name, tensor)| (loaded_name(&name), tensor))
        .filter(|(name, _)| is_saved(name));
    tensors.extend(saved.map(|(name, tensor)| (format!("{PREFIX}{name}"), tensor)));
    // peft unties a saved embedding, which would leave the head as it was.
    let is_trained =
        |name: &str| specs.iter().find(|spec| spec.name == name).map(|spec| spec.is_trained);
    if (is_trained(EMBEDDING), is_trained("decoder.head.weight")) == (Some(true), None) {
        tensors.extend(
            weights.find(EMBEDDING).map(|table| (format!("{PREFIX}lm_head.weight"), table.value)),
        );
        whole.push("lm_head".to_owned());
    }
    let config = json!({
        "peft_type": "LORA",
        "inference_mode": true,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": is_transposed,
        "target_modules": targets,
        "rank_pattern": ranks,
        "alpha_pattern": alphas,
        "modules_to_save": Some(whole).filter(|modules| !modules.is_empty()),
    });
    Ok((config, tensors))
}
