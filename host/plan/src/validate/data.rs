//! The data section against the inputs.

use crate::schema::{Fields, Pairs, Reader, Source};
use crate::split::{PARTS, Split};
use crate::wording::suggestion;
use crate::{Code, Plan, Problem, Problems};

fn check_reader(plan: &Plan, problems: &mut Problems) {
    let (fields, mut usual) = (&plan.data.fields, Fields::default());
    let unused = match plan.data.reader {
        Reader::Text { .. } | Reader::Pairs(_) | Reader::Table(_)
            if plan.data.max_records.is_some() =>
        {
            Some("data.max_records")
        }
        Reader::Pairs(_) if plan.data.delimiter.is_some() => Some("data.delimiter"),
        Reader::Text { .. } | Reader::Table(_) if plan.eval.answers > 0 => Some("eval.answers"),
        Reader::Text { .. } => {
            usual.text.clone_from(&fields.text);
            (*fields != usual).then_some("data.fields")
        }
        Reader::Pairs(_) | Reader::Table(_) if plan.data.weights.is_some() => Some("data.weights"),
        Reader::Conversations(_)
            if plan.preference().is_none()
                && fields.rejected.as_ref().or(fields.label.as_ref()).is_some() =>
        {
            Some("data.fields")
        }
        Reader::Conversations(_) => (fields.text != usual.text).then_some("data.fields.text"),
        Reader::Pairs(_) | Reader::Table(_) => (*fields != usual).then_some("data.fields"),
    };
    if let Some(at) = unused {
        let problem =
            Problem::error(Code::NoEffect, "this plan's reader has no use for that setting");
        problems.push(
            problem
                .at(at)
                .hint("`data.fields.text` is for text, `data.weights` for text and conversations, `rejected` and `label` for preferences, the other fields and `data.max_records` for conversations, and `eval.answers` for conversations and pairs"),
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

fn check_scan(plan: &Plan, problems: &mut Problems) {
    let (code, message) = match plan.data.reader.conversations() {
        _ if plan.data.scan_samples.is_none() => return,
        None => {
            (Code::NoEffect, "training needs this data's tokens, so all of it is read in any case")
        }
        Some(reader) if reader.packing => {
            (Code::Conflict, "`packing` needs the length of every conversation")
        }
        Some(_) => return,
    };
    let hint = "leave it out; only conversations that are not packed can be sampled";
    problems.push(Problem::error(code, message).at("data.scan_samples").hint(hint));
}

fn check_blend(plan: &Plan, weights: &[f64], problems: &mut Problems) {
    let sources = plan.inputs.get(&plan.data.train).map_or(0, Vec::len);
    let (message, hint) = if weights.len() != sources {
        (
            format!("the weights number {}, and the sources {sources}", weights.len()),
            "give one for each `--input`, in their order",
        )
    } else if !weights.iter().all(|weight| (1e-300..=1e300).contains(weight)) {
        ("a weight is not above 0".to_owned(), "leave that source out")
    } else {
        return;
    };
    problems.push(Problem::error(Code::InvalidValue, message).at("data.weights").hint(hint));
}

fn check_pairs(plan: &Plan, pairs: &Pairs, problems: &mut Problems) {
    let count = |input: Option<&str>| plan.inputs.get(input?).map(Vec::len);
    for (name, (sources, targets)) in
        PARTS.iter().zip(plan.data.inputs().into_iter().zip(pairs.inputs()))
    {
        let [sources, targets] = [sources, targets].map(|input| count(input).unwrap_or(0));
        if sources != targets {
            let message = format!(
                "the {name} data's source and target files differ in number: {sources} and {targets}"
            );
            let problem =
                Problem::error(Code::MissingInput, message).at(format!("data.reader.{name}"));
            problems
                .push(problem.hint("bind each source file and its target file, in the same order"));
        }
    }
    let sides = [
        ("source", plan.source_tokenizer(), pairs.source_start),
        ("target", plan.tokenizer().map(Some), Some(pairs.target_start)),
    ];
    for (side, tokenizer, start) in sides {
        let Ok(Some(tokenizer)) = tokenizer else { continue };
        if tokenizer.special.eos.is_none()
            || start.is_some_and(|id| id as usize >= tokenizer.vocab_size)
        {
            let message = format!("the {side} tokenizer lacks its end token, or the start token");
            let problem = Problem::error(Code::TokenOutOfRange, message)
                .at(format!("data.reader.{side}_start"));
            problems.push(problem.hint("use the tokenizer that belongs to the model"));
        }
    }
    if plan.data.seq_len < 3 {
        let problem =
            Problem::error(Code::InvalidValue, "no text fits between a start and an end token");
        problems.push(problem.at("data.seq_len").hint("use at least 3"));
    }
    if pairs.bucket_batches > 1 && plan.train.rampup.is_some() {
        let problem =
            Problem::error(Code::Conflict, "batches that grow cannot be bucketed by length");
        problems.push(problem.at("train.rampup").hint("add `--set bucket_batches=1`"));
    }
}

pub(super) fn check(plan: &Plan, problems: &mut Problems) {
    let split = problems.recover(Split::parse(&plan.data.split));
    check_reader(plan, problems);
    check_scan(plan, problems);
    plan.data.weights.iter().for_each(|weights| check_blend(plan, weights, problems));
    plan.data.reader.pairs().iter().for_each(|pairs| check_pairs(plan, pairs, problems));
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
