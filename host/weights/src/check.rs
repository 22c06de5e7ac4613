//! Checks pretrained weights against the description, without loading them.

use std::ops::Range;

use recipec_plan::parameters;
use recipec_plan::schema::{Model, TensorRule};
use recipec_plan::tensor_map::{as_pattern, expand};
use recipec_plan::wording::listed;
use recipec_plan::{Code, Problem, Problems, lower};
use recipec_store::Progress;
use recipec_store::inputs::Inputs;

use crate::listing::{Files, is_carried, stored_rows, wanted};
use crate::pickle::OpenPickle;

const MISMATCHES_SHOWN: usize = 5;

/// Compares every stored tensor's name and shape with the description.
pub fn check(
    model: &Model,
    inputs: &Inputs,
    open_pickle: OpenPickle,
    progress: &dyn Progress,
    problems: &mut Problems,
) {
    let specs = lower(model).parameters;
    for pretrained in &model.pretrained {
        let Some(pinned) = inputs.only(&pretrained.input) else { continue };
        let Some(stored) = &pretrained.stored else { continue };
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
        let shapes = pinned
            .folder_with(&stored.files)
            .and_then(|folder| Files { folder, open_pickle, progress }.list(stored));
        let Some(mut shapes) = problems.recover(shapes) else { continue };
        let (mut missing, mut misshapen) = (Vec::new(), Vec::new());
        for mapping in wanted(pretrained, stored, &specs) {
            let name = &mapping.name;
            let expected = mapping.shape(stored_rows);
            match shapes.remove(name) {
                None => missing.push(mapping.name),
                Some(tensor) if !tensor.is_readable() => misshapen
                    .push(format!("`{name}` is {}, without scales that fit it", tensor.dtype)),
                Some(tensor) if !tensor.has_shape(&expected) => {
                    misshapen.push(format!("`{name}` is {:?}, not {expected:?}", tensor.shape))
                }
                Some(_) => {}
            }
        }
        let is_of_other_part = |name: &str, rule: &TensorRule| {
            let is_taken = |parameter: &String| {
                pretrained.parts.iter().any(|part| parameter.starts_with(part.name()))
            };
            !rule.parameters.iter().any(is_taken)
                && parameters::matches(name, &as_pattern(&rule.name))
        };
        shapes.retain(|name, _| {
            !stored.ignore.iter().any(|pattern| parameters::matches(name, pattern))
                && !is_carried(stored, name)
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
                .hint("check that the weights belong to this config.json, and that it states any quantization"),
            );
        }
    }
}

/// The stored rows of one parameter in each of `ranges`, if they can be read.
pub fn rows(
    model: &Model,
    inputs: &Inputs,
    name: &str,
    ranges: &[Range<usize>],
    open_pickle: OpenPickle,
    progress: &dyn Progress,
) -> Option<Vec<Vec<Vec<f32>>>> {
    let specs = lower(model).parameters;
    let spec = specs.iter().find(|spec| spec.name == name)?;
    let pretrained = model.pretrained.iter().find(|pretrained| spec.comes_from(pretrained))?;
    let stored = pretrained.stored.as_ref()?;
    let folder = inputs.only(&pretrained.input)?.folder_with(&stored.files).ok()?;
    let mapping = expand(&stored.tensors, &specs)
        .into_iter()
        .find(|mapping| mapping.parameters[0].name == name)?;
    let files = Files { folder, open_pickle, progress };
    let parts = files.rows(files.list(stored).ok()?.get(&mapping.name)?, ranges).ok()?;
    let rows = |numbers: &Vec<f32>| numbers.chunks(spec.shape[1]).map(<[f32]>::to_vec).collect();
    Some(parts.iter().map(rows).collect())
}
