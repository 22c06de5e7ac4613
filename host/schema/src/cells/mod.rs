//! What the text of a table's cell stands for. The plugin that fits a table and the reader that
//! codes it both use this, so they agree.

mod amount;
mod time;

pub use self::amount::{Signed, bare_amount, written_amount};
pub use self::time::{DAY, SECOND, time, time_at_start, written_time};

const MISSING: [&str; 9] = ["", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-"];

pub fn is_missing(cell: &str) -> bool {
    MISSING.iter().any(|mark| cell.trim().eq_ignore_ascii_case(mark))
}

/// Whether commas stand between its thousands, as in `1,250`.
fn is_grouped(cell: &str) -> bool {
    let whole = cell.trim().trim_start_matches(['+', '-']).split('.').next().unwrap_or_default();
    whole.split_once(',').is_some_and(|(first, rest)| {
        (1..=3).contains(&first.len())
            && !first.starts_with('0')
            && rest.split(',').all(|group| group.len() == 3)
    })
}

/// Spelt as Rust reads it.
fn plain(cell: &str, decimal_comma: bool) -> String {
    let keeps_commas = !decimal_comma && !is_grouped(cell);
    cell.trim().replace(
        ',',
        if decimal_comma {
            "."
        } else if keeps_commas {
            ","
        } else {
            ""
        },
    )
}

/// A finite number, with a decimal comma or else with a decimal point.
pub fn number(cell: &str, decimal_comma: bool) -> Option<f64> {
    cell.parse()
        .or_else(|_| plain(cell, decimal_comma).parse())
        .ok()
        .filter(|x: &f64| x.is_finite())
}

/// A whole number, also where a program has written it as `3.0`.
pub fn integer(cell: &str) -> Option<i64> {
    let is_exact = |x: &f64| x.fract() == 0.0 && x.abs() < 1e15;
    cell.parse()
        .or_else(|_| plain(cell, false).parse())
        .ok()
        .or_else(|| number(cell, false).filter(is_exact).map(|x| x as i64))
}

pub fn yeo_johnson(x: f64, lambda: f64) -> f64 {
    let (sign, power) = if x >= 0.0 { (1.0, lambda) } else { (-1.0, 2.0 - lambda) };
    let log = x.abs().ln_1p();
    sign * if power == 0.0 { log } else { (power * log).exp_m1() / power }
}

pub fn inverse_yeo_johnson(y: f64, lambda: f64) -> f64 {
    let (sign, power) = if y >= 0.0 { (1.0, lambda) } else { (-1.0, 2.0 - lambda) };
    sign * if power == 0.0 { y.abs() } else { (power * y.abs()).ln_1p() / power }.exp_m1()
}
