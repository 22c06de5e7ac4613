//! What one pass over a column finds, in bounded memory.

use recipec_sdk::cells::{self, DAY, SECOND, Signed};
use recipec_sdk::schema::Amount;

use crate::formats;

const STEPS: [i128; 7] = [DAY, 3600 * SECOND, 60 * SECOND, SECOND, 1_000_000, 1_000, 1];
/// From 1900 to 2100. Outside of it, eight digits are just a number.
const USUAL_TIMES: std::ops::Range<i128> = -25_567 * DAY..47_482 * DAY;

#[derive(Default)]
pub struct Summary {
    /// The first cell that stands for a gap.
    pub missing: Option<String>,
    /// Whether a cell is like a postcode or a telephone number, or too long for an integer.
    pub has_codes: bool,
    /// Whether a cell is three digits and nothing else.
    pub has_hundreds: bool,
    /// The first cell such as `1,250`, which can be read in two ways.
    pub grouped: Option<String>,
    /// The cells as read with a decimal point, and with a decimal comma.
    pub readings: [Numbers; 2],
    /// In each format that fits all cells; absent before the first.
    pub times: Option<Vec<Times>>,
    /// The first cell that fits none of them.
    pub timeless: Option<String>,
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
    pub amount: Amount,
    /// An even sample.
    pub kept: Vec<f64>,
    most_kept: usize,
    count: u64,
}

pub struct Times {
    pub format: String,
    pub range: Option<(i128, i128)>,
    /// The longest unit of which all are multiples.
    pub step: i128,
    is_guess_from_digits: bool,
}

fn widened<T: PartialOrd + Copy>(range: Option<(T, T)>, value: T) -> Option<(T, T)> {
    let (low, high) = range.unwrap_or((value, value));
    Some((if value < low { value } else { low }, if value > high { value } else { high }))
}

/// The digits after the point, once any exponent is written out.
fn decimals_of(cell: &str) -> usize {
    let (digits, exponent) = cell
        .split_once(['e', 'E'])
        .map_or((cell, 0), |(digits, exponent)| (digits, exponent.parse().unwrap_or(0)));
    let written = digits.split_once(['.', ',']).map_or(0, |(_, fraction)| fraction.len() as i64);
    written.saturating_sub(exponent).clamp(0, 340) as usize
}

impl Times {
    fn new(format: String, is_guess_from_digits: bool) -> Self {
        Self { format, range: None, step: DAY, is_guess_from_digits }
    }

    fn add(&mut self, cell: &str) -> bool {
        let time = cells::time(cell, &self.format);
        let Some(time) =
            time.filter(|time| !self.is_guess_from_digits || USUAL_TIMES.contains(time))
        else {
            return false;
        };
        self.range = widened(self.range, time);
        self.step =
            STEPS.into_iter().find(|&step| step <= self.step && time % step == 0).unwrap_or(1);
        true
    }
}

impl Summary {
    pub fn new(most_kept: usize, format: Option<String>) -> Self {
        Self {
            readings: [(); 2].map(|()| Numbers { most_kept, ..Numbers::default() }),
            times: format.map(|format| vec![Times::new(format, false)]),
            ..Self::default()
        }
    }

    pub fn add(&mut self, cell: &str) {
        let whole = cell.parse::<i64>().ok();
        if whole.is_none() && cells::is_missing(cell) {
            self.missing.get_or_insert_with(|| cell.to_owned());
            return;
        }
        let guess = |format| Times::new(format, whole.is_some());
        let times = self
            .times
            .get_or_insert_with(|| formats::candidates(cell).into_iter().map(guess).collect());
        times.retain_mut(|times| times.add(cell));
        if times.is_empty() && self.timeless.is_none() {
            self.timeless = Some(cell.to_owned());
        }
        self.has_codes |= match cell.as_bytes() {
            [b'0', b'0'..=b'9', ..] => true,
            [b'+', digits @ ..] => digits.len() >= 9 && whole.is_some(),
            digits => whole.is_none() && digits.iter().all(u8::is_ascii_digit),
        };
        self.has_hundreds |= matches!(whole, Some(100..1000));
        for (numbers, decimal_comma) in self.readings.iter_mut().zip([false, true]) {
            match whole {
                _ if numbers.text.is_some() => {}
                Some(whole) => numbers.push(whole as f64, Some(whole)),
                None if numbers.add(cell, decimal_comma).is_none() => {
                    numbers.text = Some(cell.to_owned())
                }
                None if self.grouped.is_none() && numbers.amount.group == "," => {
                    self.grouped = Some(cell.to_owned())
                }
                None => {}
            }
        }
    }
}

impl Numbers {
    fn add(&mut self, cell: &str, decimal_comma: bool) -> Option<()> {
        let signed = Signed::of(cell);
        let mut buffer = [0; 4];
        let group = signed.group(decimal_comma).map_or("", |mark| mark.encode_utf8(&mut buffer));
        let Amount { prefix, suffix, group: usual_group, .. } = &mut self.amount;
        for (usual, own) in [(prefix, signed.prefix), (suffix, signed.suffix), (usual_group, group)]
        {
            if usual.is_empty() {
                usual.push_str(own);
            } else if !own.is_empty() && own.trim() != usual.trim() {
                return None;
            }
        }
        let bare = signed.bare(decimal_comma);
        let number = cells::number(&bare, decimal_comma)?;
        let whole = Some(&bare)
            .filter(|bare| number.fract() == 0.0 && !bare.contains(','))
            .and_then(|bare| cells::integer(bare));
        // `$5.00` keeps its cents.
        let has_signs = !(signed.prefix.is_empty() && signed.suffix.is_empty());
        let whole = whole.filter(|_| !(has_signs && bare.contains('.')));
        if whole.is_none() {
            self.fraction.get_or_insert_with(|| cell.to_owned());
        }
        self.decimals = self.decimals.max(decimals_of(&bare));
        self.push(number, whole);
        Some(())
    }

    fn push(&mut self, number: f64, whole: Option<i64>) {
        self.integers = whole.map_or(self.integers, |whole| widened(self.integers, whole));
        self.range = widened(self.range, number);

        // Reservoir sampling, with a hash of the count as its dice.
        self.count += 1;
        let dice = self.count.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let place = (dice ^ dice >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) % self.count;
        if self.kept.len() < self.most_kept {
            self.kept.push(number);
        } else if place < self.most_kept as u64 {
            self.kept[place as usize] = number;
        }
    }
}
