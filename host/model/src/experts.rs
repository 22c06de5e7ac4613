//! Routed experts. The host chooses for each token, and each expert computes only its own rows.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use candle_core::{DType, Result};
use recipec_ops::{Layer, Tape, Var};
use recipec_plan::random::Key;
use recipec_plan::schema;

use crate::Weights;
use crate::mlp::Mlp;
use crate::rows::Rows;

pub(crate) struct Experts {
    spec: schema::Experts,
    dropout: f64,
    router: Layer,
    experts: Vec<Mlp>,
}

/// One block's choices for a batch.
struct Routing {
    /// For each row, of each expert.
    probabilities: Vec<f32>,
    /// An expert and a row that goes to it, sorted.
    choices: Vec<(usize, u32)>,
    /// For each row, what the chosen probabilities are divided by.
    divisors: Vec<f32>,
}

/// The routing of every block in one pass. The balancing loss pools the blocks, as transformers
/// does, and keeps the sequences apart, so that it does not depend on the micro-batch.
pub(crate) struct Tally {
    spec: schema::Experts,
    /// For each row, its sequence.
    sequence_of: Vec<usize>,
    /// For each sequence, its rows and how many of them are supervised.
    sizes: Vec<[usize; 2]>,
    gradient_scale: f32,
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
    fn enter(&self, block: usize, routing: &Routing) {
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
    fn slopes(&self) -> Vec<[f64; 2]> {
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

impl Routing {
    fn new(mut logits: Vec<f32>, spec: schema::Experts) -> Self {
        let (mut choices, mut divisors, mut ranked) = (Vec::new(), Vec::new(), Vec::new());
        for (row, numbers) in (0..).zip(logits.chunks_mut(spec.count)) {
            let most = numbers.iter().copied().fold(f32::NEG_INFINITY, f32::max);
            numbers.iter_mut().for_each(|x| *x = (*x - most).exp());
            let sum: f32 = numbers.iter().sum();
            numbers.iter_mut().for_each(|x| *x /= sum);
            ranked.splice(.., 0..spec.count);
            ranked.sort_by(|&a, &b| numbers[b].total_cmp(&numbers[a]));
            let chosen = &ranked[..spec.top_k];
            choices.extend(chosen.iter().map(|&expert| (expert, row)));
            divisors.push(if spec.renormalise {
                chosen.iter().map(|&expert| numbers[expert]).sum()
            } else {
                1.0
            });
        }
        choices.sort_unstable();
        Self { probabilities: logits, choices, divisors }
    }

    /// For each choice.
    fn weights(&self, count: usize) -> Vec<f32> {
        let weight = |&(expert, row): &(usize, u32)| {
            self.probabilities[row as usize * count + expert] / self.divisors[row as usize]
        };
        self.choices.iter().map(weight).collect()
    }

    fn logits_gradient(
        &self,
        dweights: &[f32],
        spec: schema::Experts,
        tally: Option<Arc<Tally>>,
    ) -> Vec<f32> {
        let count = spec.count;
        let mut along = vec![0.0; self.divisors.len()];
        if spec.renormalise {
            for ((&(_, row), dweight), weight) in
                self.choices.iter().zip(dweights).zip(self.weights(count))
            {
                along[row as usize] += dweight * weight;
            }
        }
        let mut grads = vec![0.0; self.probabilities.len()];
        for (&(expert, row), dweight) in self.choices.iter().zip(dweights) {
            grads[row as usize * count + expert] =
                (dweight - along[row as usize]) / self.divisors[row as usize];
        }
        if let Some(tally) = tally {
            let (slopes, weight) = (tally.slopes(), spec.balance * f64::from(tally.gradient_scale));
            for (place, grad) in grads.iter_mut().enumerate() {
                *grad += (weight
                    * slopes[tally.sequence_of[place / count] * count + place % count][1])
                    as f32;
            }
        }
        for (grads, probabilities) in grads.chunks_mut(count).zip(self.probabilities.chunks(count))
        {
            let mean: f32 =
                grads.iter().zip(probabilities).map(|(grad, probability)| grad * probability).sum();
            grads
                .iter_mut()
                .zip(probabilities)
                .for_each(|(grad, probability)| *grad = probability * (*grad - mean));
        }
        grads
    }
}

impl Experts {
    pub fn new(
        name: &str,
        mlp: &schema::Mlp,
        spec: schema::Experts,
        weights: &Weights,
    ) -> Result<Self> {
        let expert = |number| {
            Mlp::new(&format!("{name}.experts.{number}"), ["up", "down"], mlp.activation, weights)
        };
        let experts = (0..spec.count).map(expert).collect::<Result<_>>()?;
        Ok(Self {
            spec,
            dropout: mlp.dropout,
            router: weights.layer(&format!("{name}.router"))?,
            experts,
        })
    }

    pub fn forward<'a>(
        &'a self,
        tape: &mut Tape<'a>,
        x: &Var,
        rows: &Rows,
        (block, site): (usize, Key),
    ) -> Result<Var> {
        let (spec, logits) = (self.spec, tape.linear(x, &self.router)?);
        let routing =
            Routing::new(logits.value().to_dtype(DType::F32)?.flatten_all()?.to_vec1()?, spec);
        let tally = rows.tally.clone();
        tally.iter().for_each(|tally| tally.enter(block, &routing));

        let order: Vec<_> = routing.choices.iter().map(|(_, row)| *row).collect();
        let start = |expert| routing.choices.partition_point(|choice| choice.0 < expert);
        let lengths: Vec<_> =
            (0..spec.count).map(|expert| start(expert + 1) - start(expert)).collect();
        let sorted = tape.select_rows(x, order.clone())?;
        let outputs = tape.for_each_run(&sorted, &lengths, |tape, expert, x| {
            let own = &order[start(expert)..start(expert + 1)];
            self.experts[expert].forward(
                tape,
                x,
                rows.dropout_of(own, self.dropout, site.with(expert as u64)),
            )
        })?;
        let weights = routing.weights(spec.count);
        let weighed = tape.weigh_rows(&outputs, weights, &logits, move |dweights| {
            routing.logits_gradient(dweights, spec, tally)
        })?;
        tape.sum_rows(&weighed, order, rows.positions.len())
    }
}
