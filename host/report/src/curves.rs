//! A run's curves, in memory that does not grow with its length.

use std::collections::BTreeMap;

use crate::StepMetrics;

/// About one for each pixel of a chart.
const MOST_POINTS: usize = 600;
/// A run folder may be a stranger's.
const MOST_NAMED: usize = 32;

pub(crate) struct Quantity {
    pub title: &'static str,
    /// TensorBoard groups by what comes before the slash.
    pub tag: &'static str,
    pub value: fn(&StepMetrics) -> Option<f64>,
    pub may_spike: bool,
}

const fn quantity(
    title: &'static str,
    tag: &'static str,
    value: fn(&StepMetrics) -> Option<f64>,
) -> Quantity {
    Quantity { title, tag, value, may_spike: true }
}

pub(crate) const VALIDATION_TAG: &str = "loss/validation";

pub(crate) const QUANTITIES: [Quantity; 5] = [
    quantity("Loss", "loss/train", |step| Some(step.loss)),
    quantity("Validation loss", VALIDATION_TAG, |step| step.val_loss),
    Quantity {
        may_spike: false,
        ..quantity("Learning rate", "optimizer/lr", |step| Some(step.lr))
    },
    quantity("Gradient norm", "optimizer/grad_norm", |step| Some(step.grad_norm)),
    quantity("Tokens a second", "speed/tokens_per_s", |step| Some(step.tokens_per_s)),
];

/// For a metric that is known only by its name.
pub(crate) fn tag_of(name: &str) -> String {
    name.strip_suffix("_loss").map_or(format!("objective/{name}"), |kind| format!("loss/{kind}"))
}

pub(crate) fn title_of(name: &str) -> String {
    let name =
        name.strip_prefix("val_").map_or(name.to_owned(), |rest| format!("validation_{rest}"));
    let name = name.replace("nll", "NLL").replace("kl", "KL");
    let mut letters = name.chars();
    let first = String::from_iter(letters.next().into_iter().flat_map(char::to_uppercase));
    first + &letters.as_str().replace('_', " ")
}

/// Consecutive measurements, taken together.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Point {
    pub steps: [u64; 2],
    pub least: f64,
    pub most: f64,
    sum: f64,
    count: u64,
}

impl Point {
    pub fn mean(&self) -> f64 {
        self.sum / self.count as f64
    }

    pub fn middle(&self) -> f64 {
        f64::midpoint(self.steps[0] as f64, self.steps[1] as f64)
    }

    fn joined(self, later: Self) -> Self {
        Self {
            steps: [self.steps[0], later.steps[1]],
            least: self.least.min(later.least),
            most: self.most.max(later.most),
            sum: self.sum + later.sum,
            count: self.count + later.count,
        }
    }
}

#[derive(Default)]
pub(crate) struct Curve {
    pub points: Vec<Point>,
    /// How often neighbours have been joined.
    halvings: u32,
}

impl Curve {
    fn add(&mut self, step: u64, value: f64) {
        let point = Point { steps: [step; 2], least: value, most: value, sum: value, count: 1 };
        if let Some(last) = self.points.last_mut().filter(|last| last.count < 1 << self.halvings) {
            *last = last.joined(point);
            return;
        }
        if self.points.len() == MOST_POINTS {
            self.points = self.points.chunks(2).map(|pair| pair[0].joined(pair[1])).collect();
            self.halvings += 1;
        }
        self.points.push(point);
    }
}

#[derive(Default)]
pub(crate) struct Curves {
    /// In the order of `QUANTITIES`.
    pub each: [Curve; QUANTITIES.len()],
    pub named: BTreeMap<String, Curve>,
    pub last: Option<StepMetrics>,
    pub initial_val_loss: Option<f64>,
    /// The lowest validation loss, after its step.
    pub best: Option<(u64, f64)>,
}

impl Curves {
    pub fn add(&mut self, metrics: &StepMetrics) {
        for (curve, quantity) in self.each.iter_mut().zip(&QUANTITIES) {
            let initial = metrics.initial_val_loss.filter(|_| quantity.tag == VALIDATION_TAG);
            initial.into_iter().for_each(|value| curve.add(0, value));
            (quantity.value)(metrics).into_iter().for_each(|value| curve.add(metrics.step, value));
        }
        for (name, &value) in &metrics.named {
            if self.named.len() < MOST_NAMED || self.named.contains_key(name) {
                self.named.entry(name.clone()).or_default().add(metrics.step, value);
            }
        }
        let better = metrics.val_loss.filter(|&loss| self.best.is_none_or(|(_, best)| loss < best));
        self.best = better.map(|loss| (metrics.step, loss)).or(self.best);
        self.initial_val_loss = self.initial_val_loss.or(metrics.initial_val_loss);
        self.last = Some(metrics.clone());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_curve_stays_small_and_keeps_its_spike() {
        let mut curve = Curve::default();
        (1..=100_000).for_each(|step| curve.add(step, if step == 54_321 { 9.0 } else { 1.0 }));
        assert!((MOST_POINTS / 2..=MOST_POINTS).contains(&curve.points.len()));
        assert!(curve.points.windows(2).all(|pair| pair[0].steps[1] + 1 == pair[1].steps[0]));
        let all = curve.points.iter().copied().reduce(Point::joined).unwrap();
        assert_eq!((all.steps, all.most, all.sum), ([1, 100_000], 9.0, 100_008.0));
    }
}
