//! Where each parameter's value comes from: a checkpoint, pretrained weights, or the seed.

use candle_core::Tensor;
use recipec_data::inputs::{Inputs, Pinned};
use recipec_data::{Environment, layout};
use recipec_model::tensor_file::{TensorFile, damaged};
use recipec_model::{initial_value, stored};
use recipec_plan::parameters::{self, ParameterSpec};
use recipec_plan::schema::{Model, Part, Pretrained};
use recipec_plan::{Code, Plan, Problem, Result};

use crate::checkpoint::Checkpoint;
use crate::compute::compute;

/// The pretrained weights that a checkpoint of this model refers to.
pub(crate) fn referenced(model: &Model) -> Vec<&Pretrained> {
    let specs = parameters::list(model);
    let is_referenced = |pretrained: &&Pretrained| {
        specs.iter().any(|spec| !spec.is_trained && spec.comes_from(pretrained))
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

/// Gives any parameter when it is asked for, and holds none.
pub(crate) struct StartingWeights {
    model: Model,
    seed: u64,
    saved: Option<TensorFile>,
    pretrained: Vec<(Vec<Part>, Pinned, Origin)>,
}

enum Origin {
    Files(stored::Reader),
    Run(Box<StartingWeights>),
}

impl StartingWeights {
    /// `saved` is a checkpoint's weights.
    pub fn open(
        plan: &Plan,
        inputs: &Inputs,
        saved: Option<TensorFile>,
        environment: Environment,
    ) -> Result<Self> {
        let model = &plan.model;
        let open = |pretrained: &Pretrained| {
            let pinned = source(inputs, pretrained)?;
            pinned.fetch(&pretrained.input, environment.cache, environment.progress)?;
            let origin = match &pretrained.stored {
                Some(files) => {
                    let folder = pinned.folder_with(&files.files)?.path();
                    Origin::Files(stored::Reader::open(model, pretrained, files, &folder)?)
                }
                None => {
                    Origin::Run(earlier_run(pinned)?.load(pinned.copies(), environment)?.1.into())
                }
            };
            Ok((pretrained.parts.clone(), pinned.clone(), origin))
        };
        let needed =
            if saved.is_some() { referenced(model) } else { model.pretrained.iter().collect() };
        let pretrained = needed.into_iter().map(open).collect::<Result<_>>()?;
        Ok(Self { model: model.clone(), seed: plan.train.seed, saved, pretrained })
    }

    /// A weight with its adapter, if it has one, added in.
    pub fn merged(&self, spec: &ParameterSpec) -> Result<Tensor> {
        let weight = self.load(spec)?;
        let Some((lora, layer)) = self.model.lora.as_ref().zip(spec.name.strip_suffix(".weight"))
        else {
            return Ok(weight);
        };
        let mut halves = parameters::list(&self.model);
        halves.retain(|half| half.is_adapter && half.matches(layer));
        let [down, up] = &halves[..] else { return Ok(weight) };
        let (down, up) = (self.load(down)?, self.load(up)?);
        compute(|| weight + (up.matmul(&down)? * lora.scale())?)
    }

    /// In f32, on the CPU.
    pub fn load(&self, spec: &ParameterSpec) -> Result<Tensor> {
        if let Some(saved) = self.saved.as_ref().filter(|_| spec.is_saved(&self.model)) {
            return saved.load(&spec.name, &spec.shape);
        }
        let Some((_, pinned, origin)) = self
            .pretrained
            .iter()
            .find(|(parts, ..)| !spec.is_adapter && parts.contains(&spec.part))
        else {
            return compute(|| initial_value(spec, self.seed));
        };
        let tensor = match origin {
            Origin::Files(reader) => reader.load(spec),
            Origin::Run(earlier) => {
                let same =
                    parameters::list(&earlier.model).into_iter().find(|old| old.name == spec.name);
                let absent = || damaged(&pinned.path(), format!("it has no `{}`", spec.name));
                earlier.merged(&same.ok_or_else(absent)?)
            }
        };
        pinned.require_untouched()?;
        stored::with_added_rows(tensor?, spec).map_err(|error| damaged(&pinned.path(), error))
    }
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
