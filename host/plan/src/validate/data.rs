//! The data section against the inputs.

use crate::split::{PARTS, Split};
use crate::wording::suggestion;
use crate::{Code, Plan, Problem, Problems};

pub(super) fn check(plan: &Plan, problems: &mut Problems) {
    let split = problems.recover(Split::parse(&plan.data.split));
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
