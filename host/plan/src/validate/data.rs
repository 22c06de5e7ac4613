//! The data section against the inputs.

use crate::schema::{Fields, Source};
use crate::split::{PARTS, Split};
use crate::wording::suggestion;
use crate::{Code, Plan, Problem, Problems};

fn check_reader(plan: &Plan, problems: &mut Problems) {
    let (fields, usual) = (&plan.data.fields, Fields::default());
    let unused = match plan.data.reader.conversations() {
        None if plan.eval.answers > 0 => Some("eval.answers"),
        None => (Fields { text: usual.text.clone(), ..fields.clone() } != usual)
            .then_some("data.fields"),
        Some(_) => (fields.text != usual.text).then_some("data.fields.text"),
    };
    if let Some(at) = unused {
        let problem =
            Problem::error(Code::NoEffect, "this plan's reader has no use for that setting");
        problems.push(
            problem
                .at(at)
                .hint("text has `data.fields.text`; the other fields are for conversations"),
        );
    }
    let Some(input) = plan.data.reader.conversations().and_then(|reader| reader.images.as_ref())
    else {
        return;
    };
    if !matches!(plan.inputs.get(input).map(Vec::as_slice), Some([] | [Source::Images { .. }])) {
        let problem = Problem::error(
            Code::UnknownReference,
            format!("the input `{input}` must be one folder"),
        );
        problems.push(
            problem.at("data.reader.images").hint(format!("give `--input {input}=FOLDER` once")),
        );
    }
}

pub(super) fn check(plan: &Plan, problems: &mut Problems) {
    let split = problems.recover(Split::parse(&plan.data.split));
    check_reader(plan, problems);
    for (part, input) in plan.data.inputs().into_iter().enumerate() {
        let Some(input) = input else { continue };
        let name = PARTS[part];
        if plan.inputs.get(input).is_none_or(Vec::is_empty) {
            let hint = match plan.inputs.contains_key(input) || plan.inputs.is_empty() {
                true => format!("bind it with `--input {input}=PATH`"),
                false => suggestion(input, plan.inputs.keys()),
            };
            let message = format!("the input `{input}` has no source");
            problems.push(
                Problem::error(Code::UnknownReference, message)
                    .at(format!("data.{name}"))
                    .hint(hint),
            );
        }
        if part > 0 && split.is_some_and(|split| split.has(part)) {
            let message = format!(
                "{name} data comes from both the input `{input}` and the split `{}`",
                plan.data.split
            );
            problems.push(
                Problem::error(Code::Conflict, message)
                    .at("data.split")
                    .hint(format!("make the {name} share 0, or leave that input out")),
            );
        }
    }
}
