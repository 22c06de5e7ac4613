//! Chooses a column's coding from its summary.

use recipec_sdk::cells::{self, yeo_johnson};
use recipec_sdk::schema::{Coding, Column, Digits, Floats, Integers, Transform};
use recipec_sdk::{Code, PluginContext, Problem, Result};
use serde::Deserialize;

use crate::summary::{MOST_CATEGORIES, Numbers, Summary};

const QUANTILES: usize = 100;
const USUAL_BASE: usize = 32;

/// What the user has said of a column.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Choice {
    #[serde(rename = "type")]
    pub kind: Option<Kind>,
    code_len: Option<usize>,
    base: Option<usize>,
    transform: Option<TransformKind>,
    decimal_comma: Option<bool>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Category,
    Int,
    Float,
    Skip,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
enum TransformKind {
    Quantile,
    YeoJohnson,
    Robust,
}

fn inferred(summary: &Summary, numbers: &Numbers) -> Kind {
    match numbers {
        Numbers { text: Some(_), .. } | Numbers { range: None, .. } => Kind::Category,
        _ if summary.has_codes && !summary.has_too_many => Kind::Category,
        Numbers { fraction: None, .. } => Kind::Int,
        _ => Kind::Float,
    }
}

fn advice(name: &str, setting: &str) -> String {
    format!(r#"correct the table, or use `--set 'columns={{"{name}": {{{setting}}}}}'`"#)
}

/// A guess about the column that the user should know of.
fn doubt(name: &str, summary: &Summary, choice: Choice, kind: Kind) -> Option<Problem> {
    let [with_point, with_comma] = &summary.readings;
    let numeric =
        summary.values.iter().filter(|value| cells::number(value, false).is_some()).count();
    let (message, hint) = match (kind, &with_point.text, &summary.grouped) {
        (Kind::Category, Some(text), _)
            if choice.kind.is_none() && numeric * 10 > summary.values.len() * 9 =>
        {
            (
                format!("is taken as categories, because `{text}` is no number"),
                advice(name, r#""type": "category""#),
            )
        }
        (Kind::Category, ..) => return None,
        (_, None, Some(cell)) if with_comma.text.is_none() && choice.decimal_comma.is_none() => (
            format!("has `{cell}`, whose comma is taken to mark thousands"),
            advice(name, r#""decimal_comma": true"#),
        ),
        _ if choice.kind.is_none() && cells::number(name, false).is_some() => (
            "has a number for its name".to_owned(),
            "if the first line is a row, put a header above it".to_owned(),
        ),
        _ => return None,
    };
    Some(
        Problem::warning(Code::BadSample, format!("the column `{name}` {message}"))
            .at("columns")
            .hint(hint),
    )
}

pub fn fit(
    name: &str,
    summary: &Summary,
    choice: Choice,
    context: &mut PluginContext,
) -> Result<Column> {
    let unfit = |code, fault: String, kind: &str| {
        let problem = Problem::error(code, format!("the column `{name}` {fault}")).at("columns");
        Err(problem.hint(advice(name, &format!(r#""type": "{kind}""#))).into())
    };
    let [with_point, with_comma] = &summary.readings;
    let decimal_comma =
        choice.decimal_comma.unwrap_or(with_point.text.is_some() && with_comma.text.is_none());
    let numbers = if decimal_comma { with_comma } else { with_point };
    let kind = choice.kind.unwrap_or_else(|| inferred(summary, numbers));
    let has_digits = choice.code_len.or(choice.base).is_some() || choice.decimal_comma.is_some();
    if (kind != Kind::Float && choice.transform.is_some()) || (kind == Kind::Category && has_digits)
    {
        return unfit(
            Code::NoEffect,
            "is of a type that has no use for those settings".to_owned(),
            "float",
        );
    }
    doubt(name, summary, choice, kind).into_iter().for_each(|problem| context.report(problem));
    let obstacle =
        numbers.text.as_ref().or(numbers.fraction.as_ref().filter(|_| kind == Kind::Int));
    let coding = match (kind, numbers.integers, numbers.range) {
        (Kind::Category, ..) if summary.has_too_many => {
            let such =
                numbers.text.as_ref().map(|text| format!(", such as `{text}`")).unwrap_or_default();
            return unfit(
                Code::UnsupportedInput,
                format!("has over {MOST_CATEGORIES} values or 1 MiB of text{such}"),
                "skip",
            );
        }
        (Kind::Category, ..) => {
            return Ok(Column::new(
                name,
                Coding::Category { values: summary.values.iter().cloned().collect() },
            ));
        }
        _ if let Some(cell) = obstacle => {
            return unfit(Code::WrongType, format!("holds `{cell}`"), "category");
        }
        (Kind::Int, Some((minimum, maximum)), _) => Coding::Integer(Integers::new(
            minimum,
            maximum,
            digits_for(maximum.abs_diff(minimum), choice),
        )),
        (Kind::Float, _, Some(range)) => {
            Coding::Float(floats(numbers, range, choice, decimal_comma))
        }
        _ => return unfit(Code::WrongType, "holds no number".to_owned(), "skip"),
    };
    let mut column = Column::new(name, coding);
    column.missing.clone_from(&summary.missing);
    Ok(column)
}

/// The fewest digits that reach `span`, in the smallest base.
fn digits_for(span: u64, choice: Choice) -> Digits {
    let reaches = |length, base| Digits::new(length, base).highest() >= span;
    let length = choice
        .code_len
        .or((1..=64).find(|&length| reaches(length, choice.base.unwrap_or(USUAL_BASE))))
        .unwrap_or(64);
    Digits::new(
        length,
        choice.base.or((2..=65_536).find(|&base| reaches(length, base))).unwrap_or(65_536),
    )
}

fn floats(
    numbers: &Numbers,
    (minimum, maximum): (f64, f64),
    choice: Choice,
    decimal_comma: bool,
) -> Floats {
    let transform = match choice.transform.unwrap_or(TransformKind::Quantile) {
        TransformKind::Quantile => Transform::Quantile {
            points: quantiles([&numbers.kept[..], &[minimum, maximum]].concat()),
        },
        TransformKind::YeoJohnson => {
            Transform::YeoJohnson { lambda: likeliest_lambda(&numbers.kept) }
        }
        TransformKind::Robust => Transform::Robust,
    };
    let mut floats = Floats::new(
        minimum,
        maximum,
        Digits::new(choice.code_len.unwrap_or(3), choice.base.unwrap_or(16)),
        transform,
    );
    (floats.decimals, floats.decimal_comma) = (numbers.decimals, decimal_comma);
    floats
}

fn quantiles(mut values: Vec<f64>) -> Vec<f64> {
    values.sort_by(f64::total_cmp);
    (0..QUANTILES)
        .map(|point| values[(point * (values.len() - 1) + QUANTILES / 2 - 1) / (QUANTILES - 1)])
        .collect()
}

/// The exponent under which the values are likeliest to be normal, by ternary search.
fn likeliest_lambda(values: &[f64]) -> f64 {
    let (count, logs) =
        (values.len() as f64, values.iter().map(|x| x.signum() * x.abs().ln_1p()).sum::<f64>());
    let likelihood = |lambda: f64| {
        let turned: Vec<_> = values.iter().map(|&x| yeo_johnson(x, lambda)).collect();
        let mean = turned.iter().sum::<f64>() / count;
        let variance = turned.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / count;
        // A power that flattens all values into one rounding step would lose them.
        let is_usable = variance.is_finite() && variance.sqrt() > 1e-9 * mean.abs();
        if is_usable {
            (lambda - 1.0) * logs - count / 2.0 * variance.ln()
        } else {
            -1e300 * (1.0 + (lambda - 1.0).abs())
        }
    };
    let (mut low, mut high) = (-4.0, 6.0);
    for _ in 0..30 {
        let [left, right] = [1.0, 2.0].map(|thirds| low + thirds * (high - low) / 3.0);
        if likelihood(left) < likelihood(right) { low = left } else { high = right }
    }
    (low + high) / 2.0
}

#[cfg(test)]
mod tests {
    use recipec_sdk::cells::inverse_yeo_johnson;

    #[test]
    fn the_exponent_that_skewed_the_values_is_found() {
        let bell = |n: usize| {
            (1..=12)
                .map(|term| ((n * term * term * 7919 + term * 104_729) % 1009) as f64 / 1009.0)
                .sum::<f64>()
                - 4.0
        };
        let values: Vec<_> = (0..1009).map(|n| inverse_yeo_johnson(bell(n), 0.3)).collect();
        assert!(
            (super::likeliest_lambda(&values) - 0.3).abs() < 0.15,
            "{}",
            super::likeliest_lambda(&values)
        );
    }
}
