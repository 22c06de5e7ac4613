//! A table's coding against itself, its reader and the sequence length.

use crate::cells::yeo_johnson;
use crate::schema::{Codec, Coding, Column, Floats, Notation, Reader, Transform};
use crate::{Code, Plan, Problem, Problems};

pub(super) fn check(plan: &Plan, problems: &mut Problems) {
    let reads_rows = matches!(plan.data.reader, Reader::Table(_));
    for (id, tokenizer) in &plan.tokenizers {
        let at = format!("tokenizers.{id}");
        let Codec::Table(table) = &tokenizer.codec else {
            problems.extend(reads_rows.then(|| unmatched(&at)));
            continue;
        };
        problems.extend((!reads_rows).then(|| unmatched(&at)));
        let end = table.row_end().saturating_add(1);
        if table.columns.is_empty() || tokenizer.special.eos.map(|id| id as usize) != Some(end) {
            let problem = Problem::error(
                Code::BadTokenizer,
                format!("a table needs a column, and the end token {end}"),
            );
            problems.push(problem.at(&at).hint("build the plan again"));
        }
        if plan.data.seq_len < table.row_len() {
            let problem = Problem::error(
                Code::SequenceTooLong,
                format!("one row takes {} tokens", table.row_len()),
            );
            problems
                .push(problem.at("data.seq_len").hint("raise the length with `--set seq_len=N`"));
        }
        for column in &table.columns {
            problems.extend(fault(column).map(|fault| {
                Problem::error(Code::InvalidValue, format!("the column `{}` {fault}", column.name))
                    .at(&at)
                    .hint("choose another `code_len`, `base` or `transform` in `columns`")
            }));
        }
    }
}

fn unmatched(at: &str) -> Problem {
    Problem::error(Code::Conflict, "a table's tokenizer and a reader of rows need each other")
        .at(at)
        .hint("the `tabular` recipe trains on tables, and the others on text")
}

fn fault(column: &Column) -> Option<String> {
    match &column.coding {
        Coding::Category { .. } if column.notation.is_some() => {
            Some("has no numbers for its `notation`".to_owned())
        }
        Coding::Float(_) if matches!(column.notation, Some(Notation::Time { .. })) => {
            Some("needs integers for its times".to_owned())
        }
        Coding::Category { values } => {
            let is_sound =
                !values.is_empty() && values.is_sorted_by(|a, b| a < b) && column.missing.is_none();
            (!is_sound).then(|| "needs sorted, distinct values and no `missing`".to_owned())
        }
        Coding::Integer(range) => {
            let span = range.maximum.abs_diff(range.minimum);
            let highest = range.digits.highest();
            (range.minimum > range.maximum || span > highest)
                .then(|| format!("spans {span}, and its digits reach {highest}"))
        }
        Coding::Float(Floats { minimum, maximum, transform, digits, .. }) => {
            let is_sound = match transform {
                Transform::Quantile { points } => points.len() > 1 && points.is_sorted(),
                Transform::YeoJohnson { lambda } => {
                    (yeo_johnson(*maximum, *lambda) - yeo_johnson(*minimum, *lambda)).is_finite()
                }
                Transform::Robust => true,
            };
            let is_sound = is_sound && minimum <= maximum && (maximum - minimum).is_finite();
            (!is_sound || digits.highest() >= 1 << 53)
                .then(|| "has a range or digits beyond a 64-bit float".to_owned())
        }
    }
}
