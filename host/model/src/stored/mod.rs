//! Pretrained weights in other programs' files: checking them from their headers, loading them a
//! tensor at a time, and laying weights out for export.

mod fitting;
mod reader;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use candle_core::pickle::{PthTensors, read_pth_tensor_info};
use candle_core::{DType, Tensor};
use recipec_data::inputs::{Folder, Inputs, Pinned};
use recipec_data::{Progress, layout, read_plan};
use recipec_plan::parameters::{self, ParameterSpec};
use recipec_plan::schema::{Model, Pretrained, StoredWeights, TensorRule};
use recipec_plan::tensor_map::{Mapping, expand, renamed};
use recipec_plan::wording::listed;
use recipec_plan::{Code, Problem, Problems, Result};

pub use self::fitting::fit_to_files;
pub use self::reader::{Reader, with_added_rows};
use crate::Weights;
use crate::tensor_file::{read_rows, read_shapes};

const MISMATCHES_SHOWN: usize = 5;

fn is_pickle(file: &str) -> bool {
    !file.ends_with(".safetensors")
}

fn stored_rows(spec: &ParameterSpec) -> usize {
    spec.shape[0] - spec.added_rows
}

fn wanted<'a>(
    pretrained: &Pretrained,
    stored: &StoredWeights,
    specs: &'a [ParameterSpec],
) -> Vec<Mapping<'a>> {
    let mut mappings = expand(&stored.tensors, specs);
    mappings.retain(|mapping| mapping.parameters.iter().any(|spec| spec.comes_from(pretrained)));
    mappings
}

/// Compares every stored tensor's name and shape with the description.
pub fn check(model: &Model, inputs: &Inputs, progress: &dyn Progress, problems: &mut Problems) {
    let specs = parameters::list(model);
    for pretrained in &model.pretrained {
        let Some(pinned) = inputs.only(&pretrained.input) else { continue };
        let Some(stored) = &pretrained.stored else {
            problems.recover(check_run(pretrained, pinned, &specs));
            continue;
        };
        if stored.files.is_empty() {
            let message = "there is no model.safetensors or pytorch_model.bin, whole or in shards";
            let problem = Problem::error(Code::MissingInput, message).at(pinned.path().display());
            problems.push(
                problem.hint(
                    "copy the weights too; `recipec explain FOLDER` costs a model without them",
                ),
            );
            continue;
        }
        let shapes =
            pinned.folder_with(&stored.files).and_then(|folder| listing(folder, stored, progress));
        let Some(mut shapes) = problems.recover(shapes) else { continue };
        let (mut missing, mut misshapen) = (Vec::new(), Vec::new());
        for mapping in wanted(pretrained, stored, &specs) {
            let (name, expected) = (&mapping.name, mapping.shape(stored_rows));
            match shapes.remove(name).map(|tensor| tensor.shape) {
                None => missing.push(mapping.name),
                Some(shape) if !mapping.fits(&shape, stored_rows) => {
                    misshapen.push(format!("`{name}` is {shape:?}, not {expected:?}"))
                }
                Some(_) => {}
            }
        }
        let is_of_other_part = |name: &str, rule: &TensorRule| {
            let is_taken = |parameter: &String| {
                pretrained.parts.iter().any(|part| parameter.starts_with(part.name()))
            };
            !rule.parameters.iter().any(is_taken)
                && parameters::matches(name, &rule.name.replace("{n}", "*"))
        };
        shapes.retain(|name, _| {
            !stored.ignore.iter().any(|pattern| parameters::matches(name, pattern))
                && !stored.tensors.iter().any(|rule| is_of_other_part(name, rule))
        });
        let first = misshapen[..misshapen.len().min(MISMATCHES_SHOWN)].join("\n");
        let faults = [
            (missing.len(), "missing", listed(&missing)),
            (misshapen.len(), "of another shape", first),
            (shapes.len(), "not in the description", listed(shapes.keys())),
        ];
        for (count, fault, which) in faults.into_iter().filter(|fault| fault.0 > 0) {
            problems.push(
                Problem::error(
                    Code::WeightMismatch,
                    format!("stored tensors {fault} ({count}):\n{which}"),
                )
                .at(format!("inputs.{}", pretrained.input))
                .hint("check that the weights belong to this config.json, and are not quantized"),
            );
        }
    }
}

fn check_run(pretrained: &Pretrained, pinned: &Pinned, specs: &[ParameterSpec]) -> Result<()> {
    let plan =
        read_plan(&pinned.folder_with(&layout::CHECKPOINT_FILES)?.path().join(layout::PLAN))?;
    let earlier = parameters::list(&plan.model);
    let is_there = |spec: &ParameterSpec| {
        earlier.iter().any(|old| {
            old.name == spec.name
                && old.shape[0] == stored_rows(spec)
                && old.shape[1..] == spec.shape[1..]
        })
    };
    let Some(spec) = specs.iter().find(|spec| spec.comes_from(pretrained) && !is_there(spec))
    else {
        return Ok(());
    };
    let problem = Problem::error(
        Code::WeightMismatch,
        format!("the earlier run has no `{}` of shape {:?}", spec.name, spec.shape),
    );
    Err(problem
        .at(format!("inputs.{}", pretrained.input))
        .hint("keep the model as that run had it")
        .into())
}

/// A tensor in a file.
struct Listed {
    file: String,
    name: String,
    shape: Vec<usize>,
}

impl Listed {
    fn rows(
        &self,
        folder: &Folder,
        ranges: &[Range<usize>],
        progress: &dyn Progress,
    ) -> Result<Vec<Tensor>> {
        if !is_pickle(&self.file) {
            return read_rows(folder, &self.file, &self.name, ranges);
        }
        let path = folder.local(&self.file, progress)?;
        let read = || {
            let whole = PthTensors::new(&path, None)?.get(&self.name)?;
            let whole =
                whole.ok_or_else(|| candle_core::Error::msg("a listed tensor is missing"))?;
            let part =
                |rows: &Range<usize>| whole.narrow(0, rows.start, rows.len())?.to_dtype(DType::F32);
            ranges.iter().map(part).collect::<candle_core::Result<_>>()
        };
        read().map_err(|error| unreadable_pickle(&path, error).into())
    }
}

/// By the names that the rules know them by.
fn listing(
    folder: &Folder,
    stored: &StoredWeights,
    progress: &dyn Progress,
) -> Result<BTreeMap<String, Listed>> {
    let mut shapes = BTreeMap::new();
    for file in &stored.files {
        let found = if is_pickle(file) {
            // A pickle has no header to read on its own.
            let path = folder.local(file, progress)?;
            let infos = read_pth_tensor_info(&path, false, None)
                .map_err(|error| unreadable_pickle(&path, error))?;
            infos.into_iter().map(|info| (info.name, info.layout.dims().to_vec())).collect()
        } else {
            read_shapes(folder, file)?
        };
        shapes.extend(found.into_iter().map(|(name, shape)| {
            (renamed(stored, &name), Listed { file: file.clone(), name, shape })
        }));
    }
    Ok(shapes)
}

/// The stored rows of one parameter in each of `ranges`, if they can be read.
pub fn rows(
    model: &Model,
    inputs: &Inputs,
    name: &str,
    ranges: &[Range<usize>],
    progress: &dyn Progress,
) -> Option<Vec<Vec<Vec<f32>>>> {
    let specs = parameters::list(model);
    let spec = specs.iter().find(|spec| spec.name == name)?;
    let pretrained = model.pretrained.iter().find(|pretrained| spec.comes_from(pretrained))?;
    let stored = pretrained.stored.as_ref()?;
    let folder = inputs.only(&pretrained.input)?.folder_with(&stored.files).ok()?;
    let mapping = expand(&stored.tensors, &specs)
        .into_iter()
        .find(|mapping| mapping.parameters[0].name == name)?;
    let tensors = listing(folder, stored, progress).ok()?;
    let rows = tensors.get(&mapping.name)?.rows(folder, ranges, progress).ok()?;
    rows.iter().map(|rows| rows.to_vec2().ok()).collect()
}

fn unreadable_pickle(path: &Path, error: candle_core::Error) -> Problem {
    let cause = error.to_string();
    Problem::error(
        Code::UnsupportedModel,
        format!("cannot read these PyTorch weights: {}", cause.lines().next().unwrap_or("")),
    )
    .at(path.display())
    .hint("convert them to safetensors; files from before PyTorch 1.6 cannot be read")
}

/// The stored form of each rule's tensor. `pick` chooses a parameter's value or its gradient.
pub fn lay_out(
    rules: &[TensorRule],
    weights: &Weights,
    pick: impl Fn(&recipec_ops::Parameter) -> candle_core::Result<Tensor>,
) -> candle_core::Result<Vec<(String, Tensor)>> {
    let specs: Vec<_> = weights.iter().map(|(spec, _)| spec.clone()).collect();
    let join = |mapping: Mapping| {
        let parts = mapping.parameters.iter().filter_map(|spec| weights.find(&spec.name));
        let joined = Tensor::cat(
            &parts.map(|part| pick(&part)).collect::<candle_core::Result<Vec<_>>>()?,
            0,
        )?;
        Ok((mapping.name, if mapping.transposed { joined.t()? } else { joined }))
    };
    expand(rules, &specs).into_iter().map(join).collect()
}
