//! What one pass over a column finds, in bounded memory.

use std::collections::BTreeSet;

use recipec_sdk::cells;

pub const MOST_CATEGORIES: usize = 20_000;
const MOST_CATEGORY_BYTES: usize = 1 << 20;
/// Enough for a hundred quantiles.
const MOST_KEPT: usize = 1 << 14;

#[derive(Default)]
pub struct Summary {
    /// Every cell that occurs, unless there are too many.
    pub values: BTreeSet<String>,
    pub has_too_many: bool,
    bytes: usize,
    /// The first cell that stands for a gap.
    pub missing: Option<String>,
    /// Whether a cell starts with a zero and another digit, as postcodes do.
    pub has_codes: bool,
    /// The first cell such as `1,250`, which can be read in two ways.
    pub grouped: Option<String>,
    /// The cells as read with a decimal point, and with a decimal comma.
    pub readings: [Numbers; 2],
}

#[derive(Default)]
pub struct Numbers {
    /// The first cell that is no number.
    pub text: Option<String>,
    /// The first that is no whole number.
    pub fraction: Option<String>,
    pub integers: Option<(i64, i64)>,
    pub range: Option<(f64, f64)>,
    pub decimals: usize,
    /// An even sample.
    pub kept: Vec<f64>,
    count: u64,
}

/// The digits after the point, once any exponent is written out.
fn decimals_of(cell: &str, point: char) -> usize {
    let (digits, exponent) = cell
        .split_once(['e', 'E'])
        .map_or((cell, 0), |(digits, exponent)| (digits, exponent.parse().unwrap_or(0)));
    let written = digits.split_once(['.', point]).map_or(0, |(_, fraction)| fraction.len() as i64);
    written.saturating_sub(exponent).clamp(0, 340) as usize
}

impl Summary {
    pub fn add(&mut self, cell: &str) {
        if !self.has_too_many && !self.values.contains(cell) {
            self.values.insert(cell.to_owned());
            self.bytes += cell.len();
            self.has_too_many =
                self.values.len() > MOST_CATEGORIES || self.bytes > MOST_CATEGORY_BYTES;
        }
        if cells::is_missing(cell) {
            self.missing.get_or_insert_with(|| cell.to_owned());
            return;
        }
        self.has_codes |= matches!(cell.as_bytes(), [b'0', b'0'..=b'9', ..]);
        if self.grouped.is_none() && cells::is_grouped(cell) {
            self.grouped = Some(cell.to_owned());
        }
        for (numbers, decimal_comma) in self
            .readings
            .iter_mut()
            .zip([false, true])
            .filter(|(numbers, _)| numbers.text.is_none())
        {
            numbers.add(cell, decimal_comma);
        }
    }
}

impl Numbers {
    fn add(&mut self, cell: &str, decimal_comma: bool) {
        let Some(number) = cells::number(cell, decimal_comma) else {
            self.text = Some(cell.to_owned());
            return;
        };
        match cells::integer(cell).filter(|_| !decimal_comma) {
            Some(whole) => {
                self.integers = Some(
                    self.integers
                        .map_or((whole, whole), |(low, high)| (low.min(whole), high.max(whole))),
                )
            }
            None => _ = self.fraction.get_or_insert_with(|| cell.to_owned()),
        }
        self.range = Some(
            self.range.map_or((number, number), |(low, high)| (low.min(number), high.max(number))),
        );
        self.decimals = self.decimals.max(decimals_of(cell, if decimal_comma { ',' } else { '.' }));

        // Reservoir sampling, with a hash of the count as its dice.
        self.count += 1;
        let dice = self.count.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let place = (dice ^ dice >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) % self.count;
        if self.kept.len() < MOST_KEPT {
            self.kept.push(number);
        } else if place < MOST_KEPT as u64 {
            self.kept[place as usize] = number;
        }
    }
}
