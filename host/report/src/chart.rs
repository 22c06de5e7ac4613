//! Places curves and their axes in a picture, which the page's template draws.

use recipec_plan::wording::grouped;
use serde::Serialize;

use crate::curves::{Curve, Point};

/// The plot's edges within the template's `viewBox`.
const ACROSS: [f64; 2] = [58.0, 500.0];
const UP: [f64; 2] = [232.0, 10.0];
const TICKS: f64 = 4.0;
/// Up to here, each point gets a dot.
const FEW_POINTS: usize = 40;

#[derive(Serialize)]
pub(crate) struct Chart {
    title: String,
    is_logarithmic: bool,
    across: Vec<Tick>,
    up: Vec<Tick>,
    lines: Vec<Line>,
}

#[derive(Serialize)]
struct Tick {
    place: f64,
    label: String,
}

#[derive(Serialize)]
struct Line {
    run: usize,
    means: Vec<[f64; 2]>,
    /// The outline of the range that each point stands for.
    band: Vec<[f64; 2]>,
    has_dots: bool,
    /// What pointing at each point shows.
    readings: Vec<String>,
}

struct Axis {
    ends: [f64; 2],
    spacing: f64,
    places: [f64; 2],
}

impl Axis {
    /// Its ends and ticks are multiples of 1, 2 or 5 times a power of ten.
    fn around([least, most]: [f64; 2], finest: f64, places: [f64; 2]) -> Self {
        let margin =
            if most - least > most.abs() * 1e-6 { 0.0 } else { (most.abs() / 10.0).max(1e-12) };
        let rough = ((most - least + 2.0 * margin) / TICKS).max(finest);
        let power = 10_f64.powf(rough.log10().floor());
        let spacing = power
            * [1.0, 2.0, 5.0].into_iter().find(|unit| unit * power * 1.3 >= rough).unwrap_or(10.0);
        let ends = [
            ((least - margin) / spacing).floor() * spacing,
            ((most + margin) / spacing).ceil() * spacing,
        ];
        Self { ends, spacing, places }
    }

    fn place(&self, value: f64) -> f64 {
        let share = (value - self.ends[0]) / (self.ends[1] - self.ends[0]);
        ((self.places[0] + share * (self.places[1] - self.places[0])) * 10.0).round() / 10.0
    }

    fn ticks(&self, label: impl Fn(f64) -> String) -> Vec<Tick> {
        let count =
            ((self.ends[1] - self.ends[0]) / self.spacing).round().min(4.0 * TICKS) as usize;
        let values = (0..=count).map(|tick| self.ends[0] + tick as f64 * self.spacing);
        values.map(|value| Tick { place: self.place(value), label: label(value) }).collect()
    }
}

/// To five figures, and as short as that allows.
pub(crate) fn number(value: f64) -> String {
    let rounded: f64 = format!("{value:.4e}").parse().unwrap_or(value);
    match rounded.abs() {
        ..1e-30 => "0".to_owned(),
        0.01..1000.0 => rounded.to_string(),
        1000.0..1e7 if value > 0.0 => grouped(value.round() as u64),
        _ => format!("{rounded:e}"),
    }
}

impl Chart {
    /// `curves` has one for each run. `None` if all are empty.
    pub fn of(title: &str, may_spike: bool, curves: &[&Curve]) -> Option<Self> {
        let points = || curves.iter().flat_map(|curve| &curve.points);
        let last_step = points().map(|point| point.steps[1]).max()?;
        let least = points().map(|point| point.least).reduce(f64::min)?;
        let most = points().map(|point| point.most).reduce(f64::max)?;
        // One spike would flatten all the rest.
        let is_logarithmic = least > 0.0 && most / least > 1000.0 && may_spike;
        let scaled = |value: f64| if is_logarithmic { value.log10() } else { value };
        let across = Axis::around([0.0, last_step as f64], 1.0, ACROSS);
        let up = Axis::around([least, most].map(scaled), f64::from(is_logarithmic), UP);
        let at =
            |point: &Point, value: f64| [across.place(point.middle()), up.place(scaled(value))];
        let reading = |point: &Point| match point.steps.map(grouped) {
            [first, last] if first == last => format!("{} at step {first}", number(point.mean())),
            [first, last] => format!("{} over steps {first} to {last}", number(point.mean())),
        };
        let line = |(run, Curve { points, .. }): (usize, &&Curve)| {
            let highs = points.iter().map(|point| at(point, point.most));
            Line {
                run,
                means: points.iter().map(|point| at(point, point.mean())).collect(),
                band: highs
                    .chain(points.iter().rev().map(|point| at(point, point.least)))
                    .collect(),
                has_dots: points.len() <= FEW_POINTS,
                readings: points.iter().map(reading).collect(),
            }
        };
        Some(Self {
            title: title.to_owned(),
            is_logarithmic,
            across: across.ticks(number),
            up: up.ticks(|value| number(if is_logarithmic { 10_f64.powf(value) } else { value })),
            lines: curves
                .iter()
                .enumerate()
                .map(line)
                .filter(|line| !line.means.is_empty())
                .collect(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_axis_holds_its_values_between_round_ticks() {
        for (range, labels) in [
            ([1.62, 5.55], "1 2 3 4 5 6"),
            ([0.0, 3e-4], "0 1e-4 2e-4 3e-4"),
            ([2.0, 2.0], "1.8 1.9 2 2.1 2.2"),
            ([9_100.0, 15_000.0], "8,000 10,000 12,000 14,000 16,000"),
        ] {
            let ticks = Axis::around(range, 0.0, UP).ticks(number);
            assert_eq!(Vec::from_iter(ticks.iter().map(|tick| &*tick.label)).join(" "), labels);
            assert_eq!([ticks[0].place, ticks[ticks.len() - 1].place], UP);
        }
    }
}
