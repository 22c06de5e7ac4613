//! The objective against the data and the models.

use super::{model, weights};
use crate::schema::{Model, Preference};
use crate::{Code, Plan, Problem, Problems, lower};

const TEACHER: &str = "objective.teacher";

pub(super) fn check(plan: &Plan, problems: &mut Problems) {
    if let Some(settings) = plan.preference() {
        let conflicts =
            preference_conflicts(plan, settings).into_iter().filter(|conflict| conflict.0);
        problems.extend(conflicts.map(|(_, at, message, hint)| {
            Problem::error(Code::Conflict, message).at(at).hint(hint)
        }));
    }
    if let Some(teacher) = plan.teacher() {
        check_teacher(plan, teacher, problems);
    }
}

/// Whether each holds, with its place, its message and its hint.
fn preference_conflicts(
    plan: &Plan,
    settings: Preference,
) -> [(bool, &'static str, &'static str, &'static str); 5] {
    let reader = plan.data.reader.conversations().filter(|_| !plan.data.has_first_rules());
    let least_batch = plan.train.rampup.map_or(plan.train.global_batch, |ramp| ramp.start);
    [
        (
            reader.is_none(),
            "data.reader",
            "preferences are between the answers of conversations",
            "use the `preference` recipe, in a new folder",
        ),
        (
            reader.is_some_and(|reader| reader.packing),
            "data.reader.packing",
            "preference records are not packed",
            "leave it out: nothing is padded in any case",
        ),
        (
            plan.data.scan_samples.is_some(),
            "data.scan_samples",
            "a preference run needs the length of every record",
            "leave it out",
        ),
        (
            plan.train.label_smoothing > 0.0,
            "train.label_smoothing",
            "a preference loss has no labels to smooth",
            "leave it out",
        ),
        (
            !settings.loss.is_paired() && least_batch < 2,
            "train.global_batch",
            "KTO tries each prompt with another record's answer, and a batch of one has none",
            "use at least 2; `train.micro_batch` may be 1",
        ),
    ]
}

fn check_teacher(plan: &Plan, teacher: &Model, problems: &mut Problems) {
    let graph = lower(teacher);
    problems.extend(graph.problems.iter().cloned().map(|mut problem| {
        problem.at = problem.at.map(|at| at.replacen("model", TEACHER, 1));
        problem
    }));
    weights::check(plan, (teacher, TEACHER), &graph.parameters, problems);
    let at = format!("{TEACHER}.decoder");
    model::check_positions(&at, &teacher.decoder.positions, plan.data.seq_len, problems);

    let is_decoder = |model: &Model| model.parts().len() == 1 && model.decoder.input_only_rows == 0;
    let ids = plan.tokenizer().map_or(0, |tokenizer| tokenizer.vocab_size);
    let rows = teacher.decoder.vocab_size.saturating_sub(teacher.decoder.added_rows);
    let problem = if !plan.models().all(is_decoder) {
        Problem::error(Code::Conflict, "only a decoder that stands alone teaches, or is taught")
            .hint("use the `gpt` or the `finetune` recipe, with a causal language model")
    } else if graph.parameters.iter().any(|spec| spec.is_trained) {
        Problem::error(Code::Conflict, "a teacher is not trained")
            .hint("give it pretrained weights, `decoder` in `frozen`, and no adapters")
    } else if rows < ids {
        Problem::error(
            Code::TokenOutOfRange,
            format!("the tokenizer has {ids} ids, and the teacher knows {rows}"),
        )
        .hint("use a teacher with the model's own vocabulary")
    } else {
        return;
    };
    problems.push(problem.at(TEACHER));
}
