//! Pretrained weights, freezing and the export.

use std::collections::HashSet;

use crate::parameters::ParameterSpec;
use crate::schema::{Export, Lora, Model, TensorRule};
use crate::wording::{listed, suggestion};
use crate::{Code, Plan, Problem, Problems, lower, tensor_map};

/// `place` is that of `model` in the plan.
pub(super) fn check(
    plan: &Plan,
    (model, place): (&Model, &str),
    specs: &[ParameterSpec],
    problems: &mut Problems,
) {
    let mut taken = Vec::new();
    for (index, pretrained) in model.pretrained.iter().enumerate() {
        let at = format!("{place}.pretrained[{index}]");
        let input = &pretrained.input;
        if plan.inputs.get(input).is_some_and(|sources| sources.len() > 1)
            || !plan.inputs.contains_key(input)
        {
            let problem = Problem::error(
                Code::UnknownReference,
                format!("the input `{input}` must have one source"),
            );
            problems.push(problem.at(&at).hint(format!("give `--input {input}=SOURCE` once")));
        }
        if let Some(part) = pretrained.parts.iter().find(|part| taken.contains(*part)) {
            let problem = Problem::error(
                Code::Conflict,
                format!("the {} has two sets of weights", part.name()),
            );
            problems.push(problem.at(&at).hint("take each part from one input"));
        }
        taken.extend(&pretrained.parts);
        if let Some(stored) = &pretrained.stored {
            let wanted = |spec: &ParameterSpec| spec.comes_from(pretrained);
            check_coverage(&stored.tensors, specs, wanted, &at, problems);
        }
    }

    for (index, pattern) in model.frozen.iter().enumerate() {
        let problem = match specs.iter().find(|spec| !spec.is_adapter && spec.matches(pattern)) {
            None => {
                Problem::error(Code::UnknownReference, format!("no parameter matches `{pattern}`"))
                    .hint(suggestion(pattern, specs.iter().map(|spec| &spec.name)))
            }
            Some(spec) if !taken.contains(&spec.part) => Problem::error(
                Code::Conflict,
                format!("`{pattern}` has no pretrained weights, and would stay random"),
            )
            .hint("freeze only pretrained parts"),
            Some(_) => continue,
        };
        problems.push(problem.at(format!("{place}.frozen[{index}]")));
    }

    check_lora(model, specs, problems);

    let Some(export) = &model.export else { return };
    check_coverage(&export.tensors, specs, |spec| !spec.is_adapter, "model.export", problems);
    for name in
        export.files.keys().chain(export.copies.keys()).filter(|name| !Export::can_hold(name))
    {
        let problem =
            Problem::error(Code::AccessDenied, format!("an export cannot write `{name}`"));
        let hint = "use the names that transformers reads, such as config.json or modeling_NAME.py";
        problems.push(problem.at("model.export.files").hint(hint));
    }
}

fn check_lora(model: &Model, specs: &[ParameterSpec], problems: &mut Problems) {
    let Some(lora) = &model.lora else { return };
    let adapters = || specs.iter().filter(|spec| spec.is_adapter);
    let is_met = |target: &&String| {
        adapters().any(|spec| *target == Lora::ALL_LINEAR || spec.matches(target))
    };
    let unmatched = lora.targets.iter().find(|target| !is_met(target));
    let is_fresh = |spec: &&ParameterSpec| {
        !model.pretrained.iter().any(|weights| weights.parts.contains(&spec.part))
    };
    let problem = if let Some(target) =
        unmatched.map(String::as_str).or(lora.targets.is_empty().then_some(""))
    {
        Problem::error(Code::UnknownReference, format!("no projection inside a block matches `{target}`"))
            .hint(format!("use `all-linear`, or patterns such as `decoder`, `decoder.*.attention` or `decoder.*.down`; the projections are {}", projections(model).join(", ")))
    } else if let Some(spec) = adapters().find(is_fresh) {
        Problem::error(
            Code::Conflict,
            format!("the {} has no pretrained weights to adapt", spec.part.name()),
        )
        .hint("bind a pretrained `model`, and target only its parts")
    } else {
        return;
    };
    problems.push(problem.at("model.lora.targets"));
}

/// The last names of all that could have an adapter.
fn projections(model: &Model) -> Vec<String> {
    let mut model = model.clone();
    model.lora = Some(Lora::new(1, 1.0, vec!["*".to_owned()]));
    let mut names = Vec::new();
    for spec in lower(&model).parameters.iter().filter(|spec| spec.is_adapter) {
        names.extend(
            spec.name.rsplit('.').nth(1).map(str::to_owned).filter(|name| !names.contains(name)),
        );
    }
    names
}

fn check_coverage(
    rules: &[TensorRule],
    specs: &[ParameterSpec],
    wanted: impl Fn(&ParameterSpec) -> bool,
    at: &str,
    problems: &mut Problems,
) {
    let mappings = tensor_map::expand(rules, specs);
    let covered: HashSet<_> =
        mappings.iter().flat_map(|mapping| &mapping.parameters).map(|spec| &spec.name).collect();
    let missing = specs.iter().filter(|spec| wanted(spec) && !covered.contains(&spec.name));
    let missing: Vec<_> = missing.map(|spec| &spec.name).collect();
    if !missing.is_empty() {
        let problem = Problem::error(
            Code::WeightMismatch,
            format!("no tensor is named for {}", listed(missing)),
        );
        problems.push(problem.at(at).hint("add a rule for each to `tensors`"));
    }
}
