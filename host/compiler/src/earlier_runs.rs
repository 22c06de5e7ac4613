//! Checks a model against the runs that it starts from.

use std::collections::HashMap;

use recipec_data::read_plan;
use recipec_plan::parameters::ParameterSpec;
use recipec_plan::schema::{Lora, Model, Pretrained};
use recipec_plan::{Code, Problem, Result, lower};
use recipec_store::inputs::{Inputs, Pinned};
use recipec_store::layout;

pub(crate) fn model_of_run(pinned: &Pinned) -> Result<Model> {
    Ok(read_plan(&pinned.folder_with(&layout::CHECKPOINT_FILES)?.path().join(layout::PLAN))?.model)
}

pub(crate) fn check_earlier_runs(model: &Model, inputs: &Inputs) -> Result<()> {
    for pretrained in model.pretrained.iter().filter(|it| it.stored.is_none()) {
        let Some(pinned) = inputs.only(&pretrained.input) else { continue };
        let earlier = model_of_run(pinned)?;
        if let Some(problem) = missing_weight(model, &earlier, pretrained)
            .or_else(|| lost_adapter(model, &earlier, pretrained))
        {
            return Err(problem.at(format!("inputs.{}", pretrained.input)).into());
        }
    }
    Ok(())
}

fn shapes_of(model: &Model) -> HashMap<String, Vec<usize>> {
    lower(model).parameters.into_iter().map(|spec| (spec.name, spec.shape)).collect()
}

fn missing_weight(model: &Model, earlier: &Model, pretrained: &Pretrained) -> Option<Problem> {
    let shapes = shapes_of(earlier);
    let is_there = |spec: &ParameterSpec| {
        shapes.get(&spec.name).is_some_and(|old| {
            old[0] == spec.shape[0] - spec.added_rows && old[1..] == spec.shape[1..]
        })
    };
    let spec = lower(model)
        .parameters
        .into_iter()
        .find(|spec| spec.comes_from(pretrained) && !is_there(spec))?;
    let message = format!("the earlier run has no `{}` of shape {:?}", spec.name, spec.shape);
    Some(Problem::error(Code::WeightMismatch, message).hint("keep the model as that run had it"))
}

/// A 4-bit run's adapters go on training, so each needs its like.
fn lost_adapter(model: &Model, earlier: &Model, pretrained: &Pretrained) -> Option<Problem> {
    let lora = earlier.lora.as_ref().filter(|_| model.continues(earlier))?;
    let shapes = shapes_of(model);
    let is_kept = |spec: &ParameterSpec| {
        shapes.get(&spec.name) == Some(&spec.shape)
            && model.lora.as_ref().map(Lora::scale) == Some(lora.scale())
    };
    let mut adapters = lower(earlier)
        .parameters
        .into_iter()
        .filter(|spec| spec.is_adapter && pretrained.parts.contains(&spec.part));
    let spec = adapters.find(|spec| !is_kept(spec))?;
    let message = format!(
        "a 4-bit run's adapters cannot be merged and quantized again, and `{}` has none like it here",
        spec.name
    );
    let hint = format!(
        "go on training them, with `--set lora_rank={} --set lora_alpha={} --set lora_targets={}`, or leave `quantize` out",
        lora.rank,
        lora.alpha,
        lora.targets.join(",")
    );
    Some(Problem::error(Code::Conflict, message).hint(hint))
}
