//! Where each parameter's value comes from: a checkpoint, pretrained weights, or the seed.

use std::collections::HashMap;

use recipec_data::inputs::{Inputs, Pinned};
use recipec_data::{Environment, layout};
use recipec_model::tensor_file::{TensorFile, damaged};
use recipec_model::{Weights, initial_value, stored};
use recipec_plan::parameters::{self, ParameterSpec};
use recipec_plan::schema::{Model, Pretrained};
use recipec_plan::{Code, Plan, Problem, Result};

use crate::checkpoint::Checkpoint;
use crate::engine::compute;

/// A checkpoint refers to frozen pretrained weights instead of copying them.
pub(crate) fn is_saved(model: &Model, spec: &ParameterSpec) -> bool {
    spec.is_trained
        || !model.pretrained.iter().any(|pretrained| pretrained.parts.contains(&spec.part))
}

/// The pretrained weights that a checkpoint of this model refers to.
pub(crate) fn referenced(model: &Model) -> Vec<&Pretrained> {
    let specs = parameters::list(model);
    let is_referenced = |pretrained: &&Pretrained| {
        specs.iter().any(|spec| !spec.is_trained && pretrained.parts.contains(&spec.part))
    };
    model.pretrained.iter().filter(is_referenced).collect()
}

fn source<'a>(inputs: &'a Inputs, pretrained: &Pretrained) -> Result<&'a Pinned> {
    let unbound = || {
        Problem::error(
            Code::MissingInput,
            format!("the input `{}` has no source", pretrained.input),
        )
    };
    Ok(inputs.only(&pretrained.input).ok_or_else(unbound)?)
}

fn earlier_run(pinned: &Pinned) -> Result<Checkpoint> {
    Checkpoint::open(&pinned.folder_with(&layout::CHECKPOINT_FILES)?.path())
}

pub(crate) fn load(
    plan: &Plan,
    inputs: &Inputs,
    saved: Option<&TensorFile>,
    environment: Environment,
) -> Result<Weights> {
    let model = &plan.model;
    let is_needed = |spec: &ParameterSpec| saved.is_none() || !is_saved(model, spec);
    let mut loaded = HashMap::new();
    for pretrained in
        if saved.is_some() { referenced(model) } else { model.pretrained.iter().collect() }
    {
        let pinned = source(inputs, pretrained)?;
        pinned.fetch(&pretrained.input, environment.cache, environment.progress)?;
        if let Some(files) = &pretrained.stored {
            let folder = pinned.folder_with(&files.files)?.path();
            loaded.extend(stored::load(model, pretrained, files, &folder, is_needed)?);
        } else {
            let (_, weights) = earlier_run(pinned)?.load(pinned.copies(), environment)?;
            let taken = weights.iter().filter(|(spec, _)| pretrained.parts.contains(&spec.part));
            loaded.extend(
                taken.map(|(spec, parameter)| (spec.name.clone(), parameter.value.clone())),
            );
        }
    }
    Weights::new(model, |spec| {
        let is_pretrained =
            model.pretrained.iter().find(|pretrained| pretrained.parts.contains(&spec.part));
        match (saved.filter(|_| is_saved(model, spec)), is_pretrained) {
            (Some(saved), _) => saved.load(&spec.name, &spec.shape),
            (None, None) => compute(|| initial_value(spec, plan.train.seed)),
            (None, Some(pretrained)) => {
                let path = source(inputs, pretrained)?.path();
                let tensor = loaded
                    .remove(&spec.name)
                    .ok_or_else(|| damaged(&path, format!("it has no `{}`", spec.name)))?;
                stored::with_added_rows(tensor, spec).map_err(|error| damaged(&path, error))
            }
        }
    })
}

/// Verifies the weights that a plan's earlier runs refer to, at any depth, and returns them.
pub fn inherited_inputs(
    model: &Model,
    inputs: &Inputs,
    environment: Environment,
) -> Result<Vec<Inputs>> {
    let mut inherited = Vec::new();
    for pretrained in model.pretrained.iter().filter(|pretrained| pretrained.stored.is_none()) {
        // Only what a checkpoint refers to is among its inputs.
        let Some(pinned) = inputs.only(&pretrained.input) else { continue };
        let checkpoint = earlier_run(pinned)?;
        let plan = checkpoint.plan()?;
        let referenced = checkpoint.referenced_inputs(&plan, pinned.copies(), environment)?;
        inherited.extend(inherited_inputs(&plan.model, &referenced, environment)?);
        inherited.push(referenced);
    }
    Ok(inherited)
}
