//! Tells a spreadsheet's rows of totals from its data.

use recipec_plan::cells::{self, Signed};

const TOTAL_WORDS: [&str; 13] = [
    "total",
    "totals",
    "subtotal",
    "sum",
    "gesamt",
    "summe",
    "zwischensumme",
    "totaal",
    "totale",
    "合计",
    "合計",
    "小计",
    "итого",
];
const STATISTICS: [&str; 9] =
    ["average", "avg", "mean", "median", "min", "minimum", "max", "maximum", "count"];

pub(super) struct Totals {
    columns: Vec<Sums>,
    /// Whether the row before was one.
    follows_total: bool,
}

#[derive(Clone, Default)]
struct Sums {
    all: f64,
    since_total: f64,
    /// Cells with a number, and those of them that are not zero.
    count: u64,
    terms: u64,
    /// Whether "total" has been one of the column's values.
    has_total_word: bool,
}

pub(super) fn number(cell: &str) -> Option<f64> {
    let in_any_notation = || {
        let signed = cell.contains(|c: char| c.is_ascii_digit()).then(|| Signed::of(cell))?;
        [false, true].into_iter().find_map(|comma| cells::number(&signed.bare(comma), comma))
    };
    cell.parse().ok().filter(|value: &f64| value.is_finite()).or_else(in_any_notation)
}

/// As in `Grand Total` or `Total North:`.
fn has_word(cell: &str, words: &[&str]) -> bool {
    let mut own = cell.trim_end_matches(':').split(' ');
    let ends = [own.next(), own.next_back()];
    cell.len() <= 48
        && ends.into_iter().flatten().any(|word| words.contains(&&*word.to_lowercase()))
}

impl Totals {
    pub fn new(width: usize) -> Self {
        Self { columns: vec![Sums::default(); width], follows_total: false }
    }

    /// Whether a row is named as a total and adds up, or is the last and does either. Any other
    /// joins the sums.
    pub fn is_one(&mut self, cells: &[String], is_last: bool) -> bool {
        let mut numbers = 0;
        let mut sums = 0;
        let mut subtotals = 0;
        let mut means = 0;
        let mut is_named = false;
        let mut is_statistic = false;
        let mut has_text = false;
        let values = Vec::from_iter(cells.iter().map(|cell| number(cell)));
        for ((cell, value), column) in cells.iter().zip(&values).zip(&self.columns) {
            match *value {
                Some(value) => {
                    let is_near =
                        |sum: f64| value != 0.0 && (value - sum).abs() <= 1e-3 * sum.abs();
                    numbers += 1;
                    sums += usize::from(column.terms >= 3 && is_near(column.all));
                    subtotals += usize::from(is_near(column.since_total));
                    means +=
                        usize::from(column.terms >= 3 && is_near(column.all / column.count as f64));
                }
                None if has_word(cell, &TOTAL_WORDS) => is_named |= !column.has_total_word,
                None if has_word(cell, &STATISTICS) => is_statistic = true,
                None => has_text |= !cells::is_missing(cell),
            }
        }
        let adds_up = sums == numbers && (sums > 1 || (sums == 1 && cells.len() > 1 && !has_text));
        self.follows_total = (is_named && sums + subtotals > 0)
            || (is_last && numbers > 0 && ((is_named && !has_text) || adds_up))
            || (is_statistic && !has_text && (self.follows_total || (is_last && means > 0)));
        for ((cell, value), column) in cells.iter().zip(values).zip(&mut self.columns) {
            match value {
                _ if self.follows_total => column.since_total = 0.0,
                Some(value) => {
                    column.all += value;
                    column.since_total += value;
                    column.count += 1;
                    column.terms += u64::from(value != 0.0);
                }
                None => column.has_total_word |= is_named && has_word(cell, &TOTAL_WORDS),
            }
        }
        self.follows_total
    }
}
