//! From the terms of micro-batches to the means of a global batch.

use std::collections::BTreeMap;

use candle_core::{Result, Tensor};

/// The metric that every objective has, and minimises.
pub(crate) const LOSS: &str = "loss";

pub type Metrics = BTreeMap<String, f64>;

pub(crate) enum Term {
    /// Numbers that each count once. They stay on the device until the step ends.
    Each(Tensor),
    Sum {
        sum: f64,
        count: f64,
    },
}

impl From<f64> for Term {
    fn from(sum: f64) -> Self {
        Self::Sum { sum, count: 1.0 }
    }
}

pub(crate) type Terms = Vec<(&'static str, Term)>;

/// By name, a sum and how many it is over.
pub(crate) struct Totals(BTreeMap<&'static str, [f64; 2]>);

impl Totals {
    pub fn new(names: &[&'static str]) -> Self {
        Self(names.iter().map(|&name| (name, [0.0; 2])).collect())
    }

    /// It waits for the device.
    pub fn add(&mut self, terms: &Terms) -> Result<()> {
        for (name, term) in terms {
            let Some(total) = self.0.get_mut(name) else {
                candle_core::bail!("the objective does not declare `{name}`")
            };
            let [sum, count] = match term {
                Term::Each(numbers) => [
                    numbers.to_vec1::<f32>()?.into_iter().map(f64::from).sum(),
                    numbers.elem_count() as f64,
                ],
                Term::Sum { sum, count } => [*sum, *count],
            };
            *total = [total[0] + sum, total[1] + count];
        }
        Ok(())
    }

    /// All its numbers, in an order that every rank shares.
    pub fn numbers_mut(&mut self) -> impl Iterator<Item = &mut f64> {
        self.0.values_mut().flatten()
    }

    /// Of the names that have had a term.
    pub fn means(&self) -> Metrics {
        let counted = self.0.iter().filter(|(_, [_, count])| *count > 0.0);
        counted.map(|(name, [sum, count])| (name.to_string(), sum / count)).collect()
    }
}
