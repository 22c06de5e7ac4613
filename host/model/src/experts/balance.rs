//! The balancing loss.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use recipec_plan::schema;

use super::routing::Routing;

/// The routing of every block in one pass. The balancing loss pools the blocks, as transformers
/// does, and keeps the sequences apart, so that it does not depend on the micro-batch.
pub(crate) struct Tally {
    spec: schema::Experts,
    /// For each row, its sequence.
    pub(super) sequence_of: Vec<usize>,
    /// For each sequence, its rows and how many of them are supervised.
    sizes: Vec<[usize; 2]>,
    pub(super) gradient_scale: f32,
    /// By block, the sums for each sequence and expert: of its selections, and of its probability.
    blocks: Mutex<BTreeMap<usize, Vec<[f64; 2]>>>,
}

/// What routing did in one pass.
#[derive(Clone, Debug, Default)]
pub struct Balance {
    /// The sum of each sequence's balancing loss times its supervised tokens.
    pub loss: f64,
    /// For each block in turn, the rows that each expert got.
    pub selections: Vec<f64>,
}

impl Tally {
    pub fn new(spec: schema::Experts, sizes: Vec<[usize; 2]>, gradient_scale: f32) -> Self {
        let sequence_of =
            sizes.iter().enumerate().flat_map(|(number, [rows, _])| vec![number; *rows]).collect();
        Self { spec, sequence_of, sizes, gradient_scale, blocks: Mutex::default() }
    }

    /// A block that is computed again replaces its own entry.
    pub(super) fn enter(&self, block: usize, routing: &Routing) {
        let count = self.spec.count;
        let mut sums = vec![[0.0; 2]; self.sizes.len() * count];
        for &(expert, row) in &routing.choices {
            sums[self.sequence_of[row as usize] * count + expert][0] += 1.0;
        }
        for (place, probability) in routing.probabilities.iter().enumerate() {
            sums[self.sequence_of[place / count] * count + place % count][1] +=
                f64::from(*probability);
        }
        self.blocks.lock().unwrap_or_else(PoisonError::into_inner).insert(block, sums);
    }

    /// For each sequence and expert: the sum of its probability over all blocks, and what one unit
    /// of that adds to the sequence's loss, times its supervised tokens.
    pub(super) fn slopes(&self) -> Vec<[f64; 2]> {
        let (blocks, count) =
            (self.blocks.lock().unwrap_or_else(PoisonError::into_inner), self.spec.count);
        let slope = |place: usize| {
            let [selections, probability] =
                [0, 1].map(|kind| blocks.values().map(|sums| sums[place][kind]).sum::<f64>());
            let [rows, supervised] = self.sizes[place / count];
            [
                probability,
                (supervised * count) as f64 * selections / ((rows * blocks.len()) as f64).powi(2),
            ]
        };
        (0..self.sizes.len() * count).map(slope).collect()
    }

    pub fn balance(&self) -> Balance {
        let loss = self.slopes().iter().map(|[probability, slope]| probability * slope).sum();
        let (blocks, count) =
            (self.blocks.lock().unwrap_or_else(PoisonError::into_inner), self.spec.count);
        let of_block =
            |sums: &Vec<[f64; 2]>| {
                Vec::from_iter((0..count).map(|expert| {
                    sums[expert..].iter().step_by(count).map(|sum| sum[0]).sum::<f64>()
                }))
            };
        Balance { loss, selections: blocks.values().flat_map(of_block).collect() }
    }
}
