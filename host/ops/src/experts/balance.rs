//! The balancing loss.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use candle_core::{DType, Result, Tensor};
use recipec_graph::{Graph, ValueId};
use recipec_plan::schema;

use crate::{Backend, BalanceSlopes, Op};

/// The routing of every block in one pass. The balancing loss pools the blocks, as transformers
/// does, and keeps the sequences apart, so that it does not depend on the micro-batch.
pub struct RouterCounts {
    spec: schema::Experts,
    /// For each row, its sequence.
    sequence_of: Vec<u32>,
    /// For each sequence, its rows and how many of them are supervised.
    sizes: Vec<[usize; 2]>,
    token_weight: f32,
    blocks: Mutex<BTreeMap<ValueId, Tally>>,
    /// The sum of all tallies, and each sequence's factor.
    on_device: OnceLock<(Tensor, Vec<f32>)>,
}

/// A block's sums for each sequence and expert: of its selections, and of its probability.
enum Tally {
    Host(Vec<[f64; 2]>),
    Device(Tensor),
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
    pub fn new(spec: schema::Experts, sizes: Vec<[usize; 2]>, token_weight: f32) -> Self {
        let sequence_of =
            (0..).zip(&sizes).flat_map(|(number, [rows, _])| vec![number; *rows]).collect();
        Self {
            spec,
            sequence_of,
            sizes,
            token_weight,
            blocks: Mutex::default(),
            on_device: OnceLock::new(),
        }
    }

    fn blocks(&self) -> MutexGuard<'_, BTreeMap<ValueId, Tally>> {
        self.blocks.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn place(&self, row: usize, expert: usize) -> usize {
        self.sequence_of[row] as usize * self.spec.count + expert
    }

    /// Each sequence's first row, and the end of the last.
    pub(super) fn starts(&self) -> Vec<u32> {
        let start = |number| self.sequence_of.partition_point(|&own| own < number) as u32;
        (0..=self.sizes.len() as u32).map(start).collect()
    }

    /// A block that is computed again replaces its own entry.
    pub(super) fn enter(&self, block: ValueId, choices: &[(usize, u32)], probabilities: &[f32]) {
        let count = self.spec.count;
        let mut sums = vec![[0.0; 2]; self.sizes.len() * count];
        for &(expert, row) in choices {
            sums[self.place(row as usize, expert)][0] += 1.0;
        }
        for (place, probability) in probabilities.iter().enumerate() {
            sums[self.place(place / count, place % count)][1] += f64::from(*probability);
        }
        self.blocks().insert(block, Tally::Host(sums));
    }

    pub(super) fn enter_tally(&self, block: ValueId, tally: Tensor) {
        self.blocks().insert(block, Tally::Device(tally));
    }

    /// Of all blocks. It waits for the device once.
    fn tallies(&self, backend: &Backend) -> Result<Vec<Vec<[f64; 2]>>> {
        let (blocks, len) = (self.blocks(), 2 * self.sizes.len() * self.spec.count);
        let mut fetched = Vec::<Vec<f32>>::new();
        if blocks.values().any(|tally| matches!(tally, Tally::Device(_))) {
            let all = Tensor::zeros((blocks.len(), len), DType::F32, backend.device())?;
            for (number, tally) in blocks.values().enumerate() {
                if let Tally::Device(tally) = tally {
                    backend.kernels(Op::Copy).set_rows(&all, number, tally)?;
                }
            }
            fetched = all.to_vec2()?;
        }
        let on_host = |(number, tally): (usize, &Tally)| match tally {
            Tally::Host(sums) => sums.clone(),
            Tally::Device(_) => {
                fetched[number].as_chunks().0.iter().map(|sums| sums.map(f64::from)).collect()
            }
        };
        Ok(blocks.values().enumerate().map(on_host).collect())
    }

    /// What a selection times a probability adds to a sequence's loss, times its supervised tokens.
    fn factor(&self, sequence: usize, blocks: usize) -> f64 {
        let [rows, supervised] = self.sizes[sequence];
        (supervised * self.spec.count) as f64 / ((rows * blocks) as f64).powi(2)
    }

    /// For each sequence and expert: the sum of its probability over all blocks, and what one unit
    /// of that adds to the sequence's loss, times its supervised tokens.
    fn slopes(&self, tallies: &[Vec<[f64; 2]>]) -> Vec<[f64; 2]> {
        let slope = |place: usize| {
            let [selections, probability] =
                [0, 1].map(|kind| tallies.iter().map(|sums| sums[place][kind]).sum::<f64>());
            [probability, selections * self.factor(place / self.spec.count, tallies.len())]
        };
        (0..self.sizes.len() * self.spec.count).map(slope).collect()
    }

    fn weight(&self) -> f64 {
        self.spec.balance * f64::from(self.token_weight)
    }

    /// For each row and expert.
    pub(super) fn probabilities_gradient(&self, backend: &Backend) -> Result<Vec<f32>> {
        let (count, slopes) = (self.spec.count, self.slopes(&self.tallies(backend)?));
        let slope = |place: usize| {
            (self.weight() * slopes[self.place(place / count, place % count)][1]) as f32
        };
        Ok((0..self.sequence_of.len() * count).map(slope).collect())
    }

    /// The same for the grouped kernels.
    pub(super) fn device_slopes(&self, backend: &Backend) -> Result<BalanceSlopes<'_>> {
        let (tallies, factors) = match self.on_device.get() {
            Some(known) => known,
            None => {
                let (blocks, dims) = (self.blocks(), (1, 2 * self.sizes.len() * self.spec.count));
                let total = Tensor::zeros(dims, DType::F32, backend.device())?;
                for tally in blocks.values() {
                    let tally = match tally {
                        Tally::Device(tally) => tally.clone(),
                        Tally::Host(sums) => {
                            let numbers = sums.as_flattened().iter().map(|&sum| sum as f32);
                            Tensor::from_vec(numbers.collect(), dims, backend.device())?
                        }
                    };
                    backend.kernels(Op::Optimizer).mix(&total, 1.0, &tally, 1.0)?;
                }
                let factor =
                    |sequence| (self.weight() * self.factor(sequence, blocks.len())) as f32;
                self.on_device.get_or_init(|| (total, (0..self.sizes.len()).map(factor).collect()))
            }
        };
        Ok(BalanceSlopes { tallies, factors, sequences: &self.sequence_of })
    }

    pub fn balance(&self, backend: &Backend) -> Result<Balance> {
        let (tallies, count) = (self.tallies(backend)?, self.spec.count);
        let loss =
            self.slopes(&tallies).iter().map(|[probability, slope]| probability * slope).sum();
        let of_block = |sums: &Vec<[f64; 2]>| {
            let of_expert =
                |expert: usize| sums[expert..].iter().step_by(count).map(|sum| sum[0]).sum::<f64>();
            Vec::from_iter((0..count).map(of_expert))
        };
        Ok(Balance { loss, selections: tallies.iter().map(of_block).collect() })
    }
}
