//! Reads a plan from a JSON document.

use serde_json::Value;

use crate::wording::brief;
use crate::{Code, FORMAT, Plan, Problem, Problems, json, json_schema, overrides, validate};

/// Checks a document and reports all that is wrong with it.
///
/// A plan may come back along with errors, so that its inputs can be checked in the same pass.
/// Only a plan without errors may be run.
pub fn from_json(mut document: Value, problems: &mut Problems) -> Option<Plan> {
    if let Some(problem) = unsupported_format(&document) {
        problems.push(problem);
        return None;
    }
    let mut misshapen = Problems::default();
    let has_one_form = have_one_form(&mut document, &mut misshapen);
    // The check removes what it rejects, which may be a part of the form.
    let fits = json::check(&mut document, json_schema(), "", &mut misshapen)
        && has_one_form
        && have_one_form(&mut document, &mut Problems::default());
    problems.extend(misshapen.iter().cloned().map(with_proper_place));
    let plan: Plan = serde_json::from_value(fits.then_some(document)?)
        .map_err(|error| problems.push(Problem::error(Code::InvalidValue, error.to_string())))
        .ok()?;

    if let Some(problem) = plan.models().find_map(recipec_graph::oversized) {
        problems.push(problem);
        return None;
    }

    // A rejected field now holds its default, which the user did not write.
    let follows_from_repair = |problem: &Problem| {
        let places = misshapen.iter().filter_map(|rejected| rejected.at.as_deref());
        let mut rejected = places.filter_map(|place| place.split('[').next());
        rejected.any(|field| {
            problem.at.as_deref() == Some(field) || problem.message.contains(&format!("`{field}`"))
        })
    };
    problems.extend(validate::all(&plan).into_iter().filter(|p| !follows_from_repair(p)));
    Some(plan)
}

fn have_one_form(document: &mut Value, problems: &mut Problems) -> bool {
    validate::check_forms(document.get_mut("model"), problems)
        & validate::check_forms(document.pointer_mut("/objective/teacher"), problems)
}

fn with_proper_place(problem: Problem) -> Problem {
    let unknown_key = problem.at.as_deref().filter(|_| problem.code == Code::UnknownKey.name());
    match unknown_key.and_then(overrides::proper_place) {
        Some(place) => problem.hint(format!("it belongs at `{place}`")),
        None => problem,
    }
}

fn unsupported_format(document: &Value) -> Option<Problem> {
    let (message, hint) = match document["format"].as_u64() {
        Some(format) if format == u64::from(FORMAT) => return None,
        Some(format) if format > u64::from(FORMAT) => (
            format!("the plan has format {format}, and this release reads up to {FORMAT}"),
            "upgrade recipec",
        ),
        _ => (
            format!("this is not a plan: its `format` is {}", brief(&document["format"])),
            "make one with `recipec build`",
        ),
    };
    Some(Problem::error(Code::UnsupportedFormat, message).at("format").hint(hint))
}
