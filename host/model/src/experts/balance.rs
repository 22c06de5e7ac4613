//! The balancing loss.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use recipec_data::Sample;
use recipec_graph::{Graph, ValueId};
use recipec_plan::schema;

/// The routing of every block in one pass. The balancing loss pools the blocks, as transformers
/// does, and keeps the sequences apart, so that it does not depend on the micro-batch.
pub(crate) struct RouterCounts {
    spec: schema::Experts,
    /// For each row, its sequence.
    pub(super) sequence_of: Vec<usize>,
    /// For each sequence, its rows and how many of them are supervised.
    sizes: Vec<[usize; 2]>,
    pub(super) token_weight: f32,
    /// By block, the sums for each sequence and expert: of its selections, and of its probability.
    blocks: Mutex<BTreeMap<ValueId, Vec<[f64; 2]>>>,
}

/// What routing did in one pass.
#[derive(Clone, Debug)]
pub struct Balance {
    /// The sum of each sequence's balancing loss times its supervised tokens.
    pub loss: f64,
    /// For each router, the rows that each expert got.
    pub selections: Vec<Vec<f64>>,
}

impl Balance {
    pub fn zero(graph: &Graph) -> Self {
        Self {
            loss: 0.0,
            selections: graph.routers().map(|experts| vec![0.0; experts.count]).collect(),
        }
    }

    pub fn add(&mut self, other: &Self) {
        let parts = [&other.loss].into_iter().chain(other.selections.iter().flatten());
        self.numbers_mut().zip(parts).for_each(|(sum, part)| *sum += part);
    }

    pub fn numbers_mut(&mut self) -> impl Iterator<Item = &mut f64> {
        [&mut self.loss].into_iter().chain(self.selections.iter_mut().flatten())
    }
}

impl RouterCounts {
    pub fn new(spec: schema::Experts, samples: &[Sample], token_weight: f32) -> Self {
        let sizes =
            Vec::from_iter(samples.iter().map(|sample| [sample.tokens.len(), sample.supervised()]));
        let sequence_of =
            sizes.iter().enumerate().flat_map(|(number, [rows, _])| vec![number; *rows]).collect();
        Self { spec, sequence_of, sizes, token_weight, blocks: Mutex::default() }
    }

    /// A block that is computed again replaces its own entry.
    pub(super) fn enter(&self, block: ValueId, choices: &[(usize, u32)], probabilities: &[f32]) {
        let count = self.spec.count;
        let mut sums = vec![[0.0; 2]; self.sizes.len() * count];
        for &(expert, row) in choices {
            sums[self.sequence_of[row as usize] * count + expert][0] += 1.0;
        }
        for (place, probability) in probabilities.iter().enumerate() {
            sums[self.sequence_of[place / count] * count + place % count][1] +=
                f64::from(*probability);
        }
        self.blocks.lock().unwrap_or_else(PoisonError::into_inner).insert(block, sums);
    }

    /// For each sequence and expert: the sum of its probability over all blocks, and what one unit
    /// of that adds to the sequence's loss, times its supervised tokens.
    pub(super) fn slopes(&self) -> Vec<[f64; 2]> {
        let blocks = self.blocks.lock().unwrap_or_else(PoisonError::into_inner);
        let count = self.spec.count;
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
        let blocks = self.blocks.lock().unwrap_or_else(PoisonError::into_inner);
        let count = self.spec.count;
        let of_block =
            |sums: &Vec<[f64; 2]>| {
                Vec::from_iter((0..count).map(|expert| {
                    sums[expert..].iter().step_by(count).map(|sum| sum[0]).sum::<f64>()
                }))
            };
        Balance { loss, selections: blocks.values().map(of_block).collect() }
    }
}
