//! Chooses a column's coding from its summary.

use recipec_sdk::cells::{self, yeo_johnson};
use recipec_sdk::schema::{Amount, Coding, Column, Digits, Floats, Integers, Notation, Transform};
use recipec_sdk::{Code, PluginContext, Problem, Problems, Result};
use serde::Deserialize;

use crate::summary::{Numbers, Summary, Times};

const QUANTILES: usize = 100;
const USUAL_BASE: usize = 32;

/// What the user has said of a column.
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Choice {
    #[serde(rename = "type")]
    pub kind: Option<Kind>,
    code_len: Option<usize>,
    base: Option<usize>,
    transform: Option<TransformKind>,
    decimal_comma: Option<bool>,
    pub format: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Category,
    Int,
    Float,
    Time,
    Skip,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
enum TransformKind {
    Quantile,
    YeoJohnson,
    Robust,
}

pub fn advice(name: &str, setting: &str) -> String {
    format!(r#"use `--set 'columns={{"{name}": {{{setting}}}}}'`"#)
}

pub fn unfit(code: Code, name: &str, fault: &str, setting: &str) -> Problems {
    let problem = Problem::error(code, format!("the column `{name}` {fault}")).at("columns");
    problem.hint(format!("correct the table, or {}", advice(name, setting))).into()
}

/// Fractions beside `250` would not all have three digits, so there `1.250` is a whole number too.
fn has_decimal_comma(summary: &Summary, choice: &Choice) -> bool {
    let [with_point, with_comma] = &summary.readings;
    let has_dotted_thousands =
        summary.has_hundreds && with_comma.amount.group == "." && with_comma.decimals == 0;
    choice
        .decimal_comma
        .unwrap_or(with_comma.text.is_none() && (with_point.text.is_some() || has_dotted_thousands))
}

pub fn kind_of(summary: &Summary, choice: &Choice) -> Kind {
    let numbers = &summary.readings[usize::from(has_decimal_comma(summary, choice))];
    choice.kind.unwrap_or(match numbers {
        _ if choice.format.is_some() || summary.times.iter().flatten().next().is_some() => {
            Kind::Time
        }
        Numbers { text: Some(_), .. } | Numbers { range: None, .. } => Kind::Category,
        _ if summary.has_codes => Kind::Category,
        Numbers { fraction: None, .. } => Kind::Int,
        _ => Kind::Float,
    })
}

pub fn refuse_unused(name: &str, kind: Kind, choice: &Choice) -> Result<()> {
    let has_digits = choice.code_len.or(choice.base).is_some() || choice.decimal_comma.is_some();
    if (kind != Kind::Float && choice.transform.is_some())
        || (kind != Kind::Time && choice.format.is_some())
        || (kind == Kind::Category && has_digits)
    {
        return Err(unfit(
            Code::NoEffect,
            name,
            "is of a type that has no use for those settings",
            r#""type": "float""#,
        ));
    }
    Ok(())
}

/// A guess about the column that the user should know of.
fn doubt(name: &str, summary: &Summary, choice: &Choice) -> Option<Problem> {
    let [with_point, with_comma] = &summary.readings;
    let (message, hint) = match (&with_point.text, &summary.grouped) {
        (None, Some(cell)) if with_comma.text.is_none() && choice.decimal_comma.is_none() => (
            format!("has `{cell}`, whose comma is taken to mark thousands"),
            format!("correct the table, or {}", advice(name, r#""decimal_comma": true"#)),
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

fn integers((minimum, maximum): (i64, i64), choice: &Choice) -> Coding {
    Coding::Integer(Integers::new(minimum, maximum, digits_for(maximum.abs_diff(minimum), choice)))
}

fn times(name: &str, summary: &Summary, choice: &Choice) -> Result<(Coding, Notation)> {
    let all = summary.times.as_deref().unwrap_or_default();
    // Years of two digits are taken in the century that keeps them together.
    let decades =
        |times: &&Times| times.range.map(|(first, last)| (last - first) / (3653 * cells::DAY));
    let Some(Times { format, range: Some((first, last)), step, .. }) =
        all.iter().min_by_key(decades)
    else {
        let fault = summary
            .timeless
            .as_ref()
            .map_or("holds no time".to_owned(), |cell| format!("holds `{cell}`"));
        return Err(unfit(Code::WrongType, name, &fault, r#""format": "%Y-%m-%d %H:%M:%S""#));
    };
    let starts_with_day = |format: &str| format.starts_with("%d") || format.starts_with("%-d");
    if let Some(other) =
        all.iter().find(|other| starts_with_day(&other.format) != starts_with_day(format))
    {
        let fault = format!("has dates that fit both `{format}` and `{}`", other.format);
        return Err(unfit(Code::WrongType, name, &fault, &format!(r#""format": "{format}""#)));
    }
    let [Ok(first), Ok(last)] = [first, last].map(|time| i64::try_from(time / step)) else {
        return Err(unfit(
            Code::WrongType,
            name,
            "has nanoseconds, and years far from ours",
            r#""type": "skip""#,
        ));
    };
    Ok((
        integers((first, last), choice),
        Notation::Time { format: format.clone(), step: *step as u64 },
    ))
}

/// For any kind but categories.
pub fn fit(
    name: &str,
    summary: &Summary,
    kind: Kind,
    choice: &Choice,
    context: &mut PluginContext,
) -> Result<Column> {
    doubt(name, summary, choice).into_iter().for_each(|problem| context.report(problem));
    let decimal_comma = has_decimal_comma(summary, choice);
    let numbers = &summary.readings[usize::from(decimal_comma)];
    let amount =
        (numbers.amount != Amount::default()).then(|| Notation::Amount(numbers.amount.clone()));
    let obstacle =
        numbers.text.as_ref().or(numbers.fraction.as_ref().filter(|_| kind == Kind::Int));
    let (coding, notation) = match (kind, numbers.integers, numbers.range) {
        (Kind::Time, ..) => {
            times(name, summary, choice).map(|(coding, notation)| (coding, Some(notation)))?
        }
        _ if let Some(cell) = obstacle => {
            return Err(unfit(
                Code::WrongType,
                name,
                &format!("holds `{cell}`"),
                r#""type": "category""#,
            ));
        }
        (Kind::Int, Some(range), _) => (integers(range, choice), amount),
        (Kind::Float, _, Some(range)) => {
            (Coding::Float(floats(numbers, range, choice, decimal_comma)), amount)
        }
        _ => return Err(unfit(Code::WrongType, name, "holds no number", r#""type": "skip""#)),
    };
    let mut column = Column::new(name, coding);
    column.missing = summary.missing.clone();
    column.notation = notation;
    Ok(column)
}

/// The fewest digits that reach `span`, in the smallest base.
fn digits_for(span: u64, choice: &Choice) -> Digits {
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
    choice: &Choice,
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
    floats.decimals = numbers.decimals;
    floats.decimal_comma = decimal_comma;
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
    let count = values.len() as f64;
    let logs = values.iter().map(|x| x.signum() * x.abs().ln_1p()).sum::<f64>();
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
