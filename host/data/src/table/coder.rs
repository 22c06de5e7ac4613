//! From a cell to its ids, and back.

use std::borrow::Cow;
use std::ops::Range;

use recipec_plan::cells::{self, inverse_yeo_johnson, yeo_johnson};
use recipec_plan::schema::{Coding, Column, Digits, Floats, Notation, Table, Transform};

pub struct ColumnCoder<'a> {
    pub column: &'a Column,
    first_id: u32,
}

/// How far along its column's range a value lies, from 0 to 1.
fn share_of(value: f64, Floats { minimum, maximum, transform, .. }: &Floats) -> f64 {
    let between =
        |x: f64, low: f64, high: f64| if high > low { (x - low) / (high - low) } else { 0.0 };
    match transform {
        Transform::Robust => between(value, *minimum, *maximum),
        Transform::YeoJohnson { lambda } => {
            let [value, low, high] = [value, *minimum, *maximum].map(|x| yeo_johnson(x, *lambda));
            between(value, low, high)
        }
        Transform::Quantile { points } => {
            let below = points.partition_point(|&x| x < value);
            let up_to = points.partition_point(|&x| x <= value);
            let last = points.len() - 1;
            let rank = match below {
                // A value that several points share lies in their middle.
                _ if up_to > below => (below + up_to - 1) as f64 / 2.0,
                0 => 0.0,
                _ => {
                    (below - 1) as f64 + between(value, points[below - 1], points[below.min(last)])
                }
            };
            rank / last as f64
        }
    }
}

fn value_at(share: f64, Floats { minimum, maximum, transform, .. }: &Floats) -> f64 {
    let along = |share: f64, low: f64, high: f64| low + share * (high - low);
    let value = match transform {
        Transform::Robust => along(share, *minimum, *maximum),
        Transform::YeoJohnson { lambda } => inverse_yeo_johnson(
            along(share, yeo_johnson(*minimum, *lambda), yeo_johnson(*maximum, *lambda)),
            *lambda,
        ),
        Transform::Quantile { points } => {
            let rank = share * (points.len() - 1) as f64;
            let below = (rank as usize).min(points.len() - 2);
            along(rank - below as f64, points[below], points[below + 1])
        }
    };
    value.min(*maximum).max(*minimum)
}

impl<'a> ColumnCoder<'a> {
    pub fn all_of(table: &'a Table) -> Vec<Self> {
        let mut next_id = 0;
        let coder = |column: &'a Column| {
            next_id += column.ids() as u32;
            Self { column, first_id: next_id - column.ids() as u32 }
        };
        table.columns.iter().map(coder).collect()
    }

    /// The tokens of one cell.
    pub fn places(&self) -> usize {
        self.column.digits().map_or(1, |digits| digits.length)
    }

    fn missing_id(&self) -> Option<u32> {
        self.column.missing.as_ref().map(|_| self.first_id + self.column.ids() as u32 - 1)
    }

    fn spell(&self, mut number: u64, digits: Digits) -> Vec<u32> {
        let id = |place: usize| {
            let digit = number % digits.base as u64;
            number /= digits.base as u64;
            self.first_id + (place * digits.base) as u32 + digit as u32
        };
        let mut ids: Vec<_> = (0..digits.length).rev().map(id).collect();
        ids.reverse();
        ids
    }

    /// The cell as a plain number.
    fn bare<'c>(&self, cell: &'c str, decimal_comma: bool) -> Option<Cow<'c, str>> {
        Some(match &self.column.notation {
            None => cell.into(),
            Some(Notation::Amount(amount)) => {
                cells::bare_amount(cell, amount, decimal_comma)?.into()
            }
            Some(Notation::Time { format, step }) => {
                cells::time(cell, format)?.div_euclid(i128::from(*step)).to_string().into()
            }
        })
    }

    fn written(&self, bare: String) -> String {
        match &self.column.notation {
            None => bare,
            Some(Notation::Amount(amount)) => cells::written_amount(&bare, amount),
            Some(Notation::Time { format, step }) => {
                cells::written_time(bare.parse().unwrap_or(0) * i128::from(*step), format)
            }
        }
    }

    /// Or why the column has no code for it.
    pub(super) fn encode(&self, cell: &str) -> Result<Vec<u32>, &'static str> {
        const OUTSIDE: &str = "is not a value within the range that the column was fitted to";
        match &self.column.coding {
            Coding::Category { values } => {
                let place = values.binary_search_by(|value| value.as_str().cmp(cell));
                Ok(vec![
                    self.first_id + place.map_err(|_| "is not one of the column's values")? as u32,
                ])
            }
            _ if cells::is_missing(cell) => {
                Ok(vec![
                    self.missing_id().ok_or("is missing, and the column allows no gaps")?;
                    self.places()
                ])
            }
            Coding::Integer(range) => {
                let value = self
                    .bare(cell, false)
                    .and_then(|bare| cells::integer(&bare))
                    .filter(|value| (range.minimum..=range.maximum).contains(value));
                Ok(self.spell(value.ok_or(OUTSIDE)?.abs_diff(range.minimum), range.digits))
            }
            Coding::Float(range) => {
                let value = self
                    .bare(cell, range.decimal_comma)
                    .and_then(|bare| cells::number(&bare, range.decimal_comma))
                    .filter(|value| (range.minimum..=range.maximum).contains(value));
                let share = share_of(value.ok_or(OUTSIDE)?, range).clamp(0.0, 1.0);
                Ok(self.spell((share * range.digits.highest() as f64).round() as u64, range.digits))
            }
        }
    }

    /// The ids that can follow those that a cell has so far.
    pub fn allowed(&self, so_far: &[u32]) -> Vec<u32> {
        let (digits, highest) = match &self.column.coding {
            Coding::Category { values } => return (self.first_id..).take(values.len()).collect(),
            _ if so_far.first().is_some_and(|&id| Some(id) == self.missing_id()) => {
                return vec![so_far[0]];
            }
            Coding::Integer(range) => (range.digits, range.maximum.abs_diff(range.minimum)),
            Coding::Float(range) => (range.digits, range.digits.highest()),
        };
        let limit = self.spell(highest, digits);
        let first = self.first_id + (so_far.len() * digits.base) as u32;
        let ids: Range<u32> = first..if limit.starts_with(so_far) {
            limit[so_far.len()] + 1
        } else {
            first + digits.base as u32
        };
        ids.chain(self.missing_id().filter(|_| so_far.is_empty())).collect()
    }

    /// The text of a whole cell's ids, each of which was allowed.
    pub fn decode(&self, ids: &[u32]) -> String {
        let number = |digits: Digits| {
            let base = digits.base as u64;
            ids.iter().fold(0, |number, id| number * base + u64::from(id - self.first_id) % base)
        };
        match &self.column.coding {
            Coding::Category { values } => values[(ids[0] - self.first_id) as usize].clone(),
            _ if Some(ids[0]) == self.missing_id() => {
                self.column.missing.clone().unwrap_or_default()
            }
            Coding::Integer(range) => {
                self.written(range.minimum.wrapping_add_unsigned(number(range.digits)).to_string())
            }
            Coding::Float(range) => {
                let value =
                    value_at(number(range.digits) as f64 / range.digits.highest() as f64, range);
                let text = format!("{value:.*}", range.decimals);
                let is_zero = text.parse() == Ok(0.0);
                let text = text.strip_prefix('-').filter(|_| is_zero).unwrap_or(&text);
                self.written(text.replace('.', if range.decimal_comma { "," } else { "." }))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::Index;
    use proptest::test_runner::RngSeed;
    use recipec_plan::schema::Integers;

    use super::*;

    #[test]
    fn whatever_is_allowed_decodes_to_a_cell_that_encodes_to_the_same_text() {
        let float = |transform| {
            let mut range = Floats::new(-3.5, 120.25, Digits::new(4, 40), transform);
            range.decimals = 2;
            Coding::Float(range)
        };
        let codings = [
            Coding::Integer(Integers::new(-7, 1234, Digits::new(3, 11))),
            Coding::Integer(Integers::new(i64::MIN, i64::MAX, Digits::new(10, 100))),
            float(Transform::Robust),
            float(Transform::YeoJohnson { lambda: 0.0 }),
            float(Transform::YeoJohnson { lambda: 0.7 }),
            float(Transform::Quantile { points: vec![-3.5, 0.0, 0.0, 0.0, 2.5, 120.25] }),
        ];
        let mut table = Table::default();
        table.columns = codings.map(|coding| Column::new("x", coding)).into();
        table.columns[0].missing = Some("NA".into());
        let config = ProptestConfig {
            cases: 500,
            rng_seed: RngSeed::Fixed(0),
            failure_persistence: None,
            ..Default::default()
        };
        proptest!(config, |(choices: [Index; 16])| {
            for coder in ColumnCoder::all_of(&table) {
                let mut ids = Vec::new();
                for choice in &choices[..coder.places()] {
                    ids.push(*choice.get(&coder.allowed(&ids)));
                }
                let cell = coder.decode(&ids);
                prop_assert_eq!(coder.decode(&coder.encode(&cell).unwrap()), cell, "{:?}", coder.column);
            }
        });
    }
}
