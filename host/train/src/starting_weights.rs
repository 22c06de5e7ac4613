//! Where each parameter's value comes from: a checkpoint, pretrained weights, or the seed.

use std::collections::HashMap;
use std::path::Path;

use candle_core::Tensor;
use recipec_data::export::needs_its_source;
use recipec_model::initial_value;
use recipec_plan::parameters::ParameterSpec;
use recipec_plan::schema::{Model, Part, Pretrained};
use recipec_plan::{Code, Plan, Problem, Result, lower};
use recipec_store::inputs::{Binding, Inputs, Pinned};
use recipec_store::{Environment, layout};
use recipec_weights::peft::StoredAdapter;
use recipec_weights::tensor_file::{TensorFile, damaged};
use recipec_weights::{FourBitMatrix, Reader};

use crate::checkpoint::Checkpoint;
use crate::compute::compute;
use crate::tensors::{dense, numbers_of, open_pickle, tensor_of};

/// The pretrained weights that a checkpoint of this model refers to.
fn referenced<'a>(model: &'a Model, specs: &[ParameterSpec]) -> Vec<&'a Pretrained> {
    let is_referenced = |pretrained: &&Pretrained| {
        specs.iter().any(|spec| !spec.is_trained && spec.comes_from(pretrained))
    };
    model.pretrained.iter().filter(is_referenced).collect()
}

/// The inputs that hold a checkpoint's frozen pretrained weights. It needs no others.
fn referenced_inputs(
    checkpoint: &Checkpoint,
    plan: &Plan,
    copies: &[Binding],
    environment: Environment,
) -> Result<Inputs> {
    let needed = referenced(&plan.model, &lower(&plan.model).parameters);
    let mut sources = plan.inputs.clone();
    sources.retain(|input, _| needed.iter().any(|pretrained| pretrained.input == *input));
    // An export may still want the model, for its code or its settings, and `eval` as a reference.
    let is_model = |copy: &Binding| plan.model.pretrained.iter().any(|it| it.input == copy.name);
    let is_wanted =
        needs_its_source(plan) || plan.preference().is_some_and(|it| it.loss.has_reference());
    let is_for_later = sources.is_empty() && is_wanted && copies.iter().all(is_model);
    Inputs::verify(
        &sources,
        checkpoint.folder(),
        if is_for_later { &[] } else { copies },
        environment,
    )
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
    specs: HashMap<String, ParameterSpec>,
    seed: u64,
    saved: Option<TensorFile>,
    adapter: Option<StoredAdapter>,
    pretrained: Vec<(Vec<Part>, Pinned, Origin)>,
}

enum Origin {
    Files(Reader),
    Run(Box<StartingWeights>),
}

impl StartingWeights {
    /// `saved` is a checkpoint's weights.
    pub fn open(
        model: &Model,
        seed: u64,
        inputs: &Inputs,
        saved: Option<TensorFile>,
        environment: Environment,
    ) -> Result<Self> {
        let specs = lower(model).parameters;
        let open = |pretrained: &Pretrained| {
            let pinned = source(inputs, pretrained)?;
            pinned.fetch(&pretrained.input, environment.cache, environment.progress)?;
            let origin = match &pretrained.stored {
                Some(stored) => {
                    let folder = pinned.folder_with(&stored.files)?.path();
                    Origin::Files(Reader::open(&specs, (pretrained, stored), &folder, open_pickle)?)
                }
                None => {
                    let (_, weights) =
                        Self::of_checkpoint(&earlier_run(pinned)?, pinned.copies(), environment)?;
                    Origin::Run(weights.into())
                }
            };
            Ok((pretrained.parts.clone(), pinned.clone(), origin))
        };
        let needed = if saved.is_some() {
            referenced(model, &specs)
        } else {
            model.pretrained.iter().collect()
        };
        let pretrained = needed.into_iter().map(open).collect::<Result<_>>()?;
        // All that an adapter holds is trained, and so is in a checkpoint.
        let adapter = match saved {
            Some(_) => None,
            None => StoredAdapter::open(model, &specs, inputs, environment)?,
        };
        let specs = specs.into_iter().map(|spec| (spec.name.clone(), spec)).collect();
        Ok(Self { model: model.clone(), specs, seed, saved, adapter, pretrained })
    }

    /// With the checkpoint's plan. `copies` say where its frozen pretrained weights have moved.
    pub fn of_checkpoint(
        checkpoint: &Checkpoint,
        copies: &[Binding],
        environment: Environment,
    ) -> Result<(Plan, Self)> {
        let plan = checkpoint.plan()?;
        let inputs = referenced_inputs(checkpoint, &plan, copies, environment)?;
        let weights = Self::open(
            &plan.model,
            plan.train.seed,
            &inputs,
            Some(checkpoint.tensors(layout::WEIGHTS)?),
            environment,
        )?;
        Ok((plan, weights))
    }

    /// What a checkpoint's plan started from. `folder` is that plan's.
    pub fn before_training(
        plan: &Plan,
        folder: &Path,
        copies: &[Binding],
        environment: Environment,
    ) -> Result<Self> {
        let mut sources = plan.inputs.clone();
        let adapter = plan.model.lora.as_ref().and_then(|lora| lora.adapter.as_ref());
        sources.retain(|input, _| {
            adapter == Some(input) || plan.model.pretrained.iter().any(|it| it.input == *input)
        });
        let inputs = Inputs::verify(&sources, folder, copies, environment)?;
        Self::open(&plan.model, plan.train.seed, &inputs, None, environment)
    }

    /// The two halves of a weight's adapter, if it has one.
    pub fn adapter_of(&self, spec: &ParameterSpec) -> Result<Option<[Tensor; 2]>> {
        match spec.adapter_names().map(|names| names.map(|name| self.specs.get(&name))) {
            Some([Some(down), Some(up)]) => Ok(Some([self.load(down)?, self.load(up)?])),
            _ => Ok(None),
        }
    }

    /// A weight in f32, with its adapter, if it has one, added in.
    pub fn merged(&self, spec: &ParameterSpec) -> Result<Tensor> {
        let weight = dense(spec, self.load(spec)?)?;
        let Some((lora, [down, up])) = self.model.lora.as_ref().zip(self.adapter_of(spec)?) else {
            return Ok(weight);
        };
        compute(|| weight + (up.matmul(&down)? * lora.scale())?)
    }

    /// On the CPU: in f32, or as the words of a 4-bit matrix.
    pub fn load(&self, spec: &ParameterSpec) -> Result<Tensor> {
        if let Some(saved) = self.saved.as_ref().filter(|_| spec.is_saved(&self.model)) {
            return tensor_of(saved.load(&spec.name, &spec.shape)?, &spec.shape);
        }
        if let Some(numbers) = self.adapter.as_ref().map_or(Ok(None), |it| it.load(spec))? {
            return tensor_of(numbers, &spec.shape);
        }
        let source = self.pretrained.iter().find(|(parts, ..)| parts.contains(&spec.part));
        let Some((_, pinned, origin)) =
            source.filter(|(.., origin)| !spec.is_adapter || self.continues(origin, spec))
        else {
            return compute(|| initial_value(spec, self.seed));
        };
        let tensor = match (origin, spec.nf4) {
            (Origin::Files(reader), Some(layout)) => reader
                .load_four_bit(spec, layout)
                .and_then(|words| tensor_of(words, &[layout.words()])),
            (Origin::Files(reader), None) => {
                let shape = [&[spec.shape[0] - spec.added_rows], &spec.shape[1..]].concat();
                reader.load(spec).and_then(|numbers| tensor_of(numbers, &shape))
            }
            (Origin::Run(earlier), _) => {
                let absent = || damaged(&pinned.path(), format!("it has no `{}`", spec.name));
                let old = earlier.specs.get(&spec.name).ok_or_else(absent)?;
                match self.continues(origin, spec) {
                    true if old.nf4 == spec.nf4 => earlier.load(old),
                    true => in_form_of(spec, dense(old, earlier.load(old)?)?),
                    false => in_form_of(spec, earlier.merged(old)?),
                }
            }
        };
        pinned.require_untouched()?;
        with_added_rows(tensor?, spec).map_err(|error| damaged(&pinned.path(), error))
    }

    /// Whether it is taken from an earlier run as it is, adapters and all.
    fn continues(&self, origin: &Origin, spec: &ParameterSpec) -> bool {
        matches!(origin, Origin::Run(earlier) if self.model.continues(&earlier.model) && earlier.specs.contains_key(&spec.name))
    }
}

fn in_form_of(spec: &ParameterSpec, value: Tensor) -> Result<Tensor> {
    let Some(layout) = spec.nf4 else { return Ok(value) };
    let FourBitMatrix { layout, words } =
        FourBitMatrix::quantize(&numbers_of(&value)?, layout.shape);
    tensor_of(words, &[layout.words()])
}

/// Fills the rows that stored weights lack with the mean of the others.
fn with_added_rows(stored: Tensor, spec: &ParameterSpec) -> candle_core::Result<Tensor> {
    let whole = match spec.added_rows {
        0 => stored,
        added => Tensor::cat(&[&stored, &stored.mean_keepdim(0)?.repeat((added, 1))?], 0)?,
    };
    if whole.dims() != spec.nf4.map_or(spec.shape.clone(), |layout| vec![layout.words()]) {
        candle_core::bail!("`{}` has the shape {:?}", spec.name, whole.dims());
    }
    Ok(whole)
}

/// The stored model whose `carried` tensors an export of this plan holds, through any earlier runs.
pub(crate) fn carrier(
    plan: &Plan,
    folder: &Path,
    copies: &[Binding],
    environment: Environment,
) -> Result<Option<Reader>> {
    let Some(pretrained) =
        plan.model.pretrained.first().filter(|_| plan.model.carried_parameters() > 0)
    else {
        return Ok(None);
    };
    let mut sources = plan.inputs.clone();
    sources.retain(|input, _| *input == pretrained.input);
    let inputs = Inputs::verify(&sources, folder, copies, environment)?;
    let pinned = source(&inputs, pretrained)?;
    pinned.fetch(&pretrained.input, environment.cache, environment.progress)?;
    let Some(stored) = &pretrained.stored else {
        let earlier = earlier_run(pinned)?;
        return carrier(&earlier.plan()?, earlier.folder(), pinned.copies(), environment);
    };
    let folder = pinned.folder_with(&stored.files)?.path();
    Reader::open(&[], (pretrained, stored), &folder, open_pickle).map(Some)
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
        let referenced = referenced_inputs(&checkpoint, &plan, pinned.copies(), environment)?;
        inherited.extend(inherited_inputs(&plan.model, &referenced, environment)?);
        inherited.push(referenced);
    }
    Ok(inherited)
}
