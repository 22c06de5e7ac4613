//! What a sample costs, summed over the nodes.

use std::collections::HashSet;
use std::iter::Sum;

use serde::Serialize;

use crate::graph::{Graph, Stage};
use crate::node::{AttentionSettings, Keeps, Mask, Node, Op, Rows, ValueId};
use crate::pictures::PictureLayout;

/// What a sample, or a batch of them, sends through the model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Load {
    /// The decoder's rows.
    pub tokens: u64,
    /// Those that reach the head.
    pub supervised: u64,
    /// The encoder's rows.
    pub source: u64,
    pub tiles: u64,
    /// In all of them.
    pub pixels: u64,
}

impl Load {
    pub fn of_text(tokens: u64) -> Self {
        Self { tokens, supervised: tokens, ..Self::default() }
    }

    /// Combines each count with the other's.
    pub fn zip(self, other: Self, combine: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            tokens: combine(self.tokens, other.tokens),
            supervised: combine(self.supervised, other.supervised),
            source: combine(self.source, other.source),
            tiles: combine(self.tiles, other.tiles),
            pixels: combine(self.pixels, other.pixels),
        }
    }

    pub fn times(self, count: u64) -> Self {
        self.zip(self, |own, _| own.saturating_mul(count))
    }

    /// The tokens that are read, on both sides.
    pub fn length(self) -> u64 {
        self.tokens + self.source
    }
}

impl Sum for Load {
    fn sum<I: Iterator<Item = Self>>(loads: I) -> Self {
        loads.fold(Self::default(), |sum, load| sum.zip(load, u64::saturating_add))
    }
}

/// How many of these `rows` a load has.
fn count(rows: Rows, load: Load, pictures: Option<PictureLayout>) -> f64 {
    match rows {
        Rows::Tokens => load.tokens as f64,
        Rows::Predicting => load.supervised as f64,
        Rows::Source => load.source as f64,
        _ => pictures.map_or(0.0, |layout| {
            let tiles = load.tiles as usize;
            let patches = match layout.takes_any_size() {
                true => load.pixels as usize / layout.patch_size.pow(2),
                false => tiles * (layout.image_size / layout.patch_size).pow(2),
            };
            layout.count(rows, tiles, patches) as f64
        }),
    }
}

/// What floating-point operations grow with.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Unit {
    Row(Rows),
    /// A query, and a key that it sees.
    Pair {
        queries: Rows,
        keys: Rows,
        mask: Mask,
        window_side: Option<usize>,
    },
}

/// The arithmetic of training: the matrix products and attention, without any recomputation.
#[derive(Clone, Debug)]
pub struct Flops {
    rates: Vec<(Unit, f64)>,
    pictures: Option<PictureLayout>,
}

impl Flops {
    pub fn of(graph: &Graph) -> Self {
        let mut flops = Self { rates: Vec::new(), pictures: graph.pictures };
        for (_, node) in graph.scheduled() {
            flops.add(Unit::Row(node.rows), node.cost.flops);
            if let Op::Attention { settings, .. } = node.op {
                let AttentionSettings { keys, mask, window_side, .. } = settings;
                let pair = Unit::Pair { queries: node.rows, keys, mask, window_side };
                flops.add(pair, node.cost.flops_per_pair);
            }
        }
        let head = &graph.parameters[graph.head];
        let passes = 1.0
            + f64::from(graph.nodes[graph.output].needs_gradient || head.is_trained)
            + f64::from(head.is_trained);
        flops.add(Unit::Row(Rows::Predicting), 2.0 * head.elements() as f64 * passes);
        flops
    }

    fn add(&mut self, unit: Unit, rate: f64) {
        match self.rates.iter_mut().find(|(known, _)| *known == unit) {
            Some((_, sum)) => *sum += rate,
            None => self.rates.push((unit, rate)),
        }
    }

    pub fn for_sample(&self, load: Load) -> f64 {
        let count = |rows| count(rows, load, self.pictures);
        let in_tile = count(Rows::Tiles) / load.tiles.max(1) as f64;
        let units = |unit| match unit {
            Unit::Row(rows) => count(rows),
            Unit::Pair { queries, mask: Mask::Causal { window }, .. } => {
                let seen =
                    window.map_or(count(queries), |window| count(queries).min(window as f64));
                seen * (count(queries) - (seen - 1.0) / 2.0)
            }
            Unit::Pair { queries: Rows::Tiles, window_side, .. } => {
                count(Rows::Tiles)
                    * window_side.map_or(in_tile, |side| in_tile.min(side.pow(2) as f64))
            }
            // Each key is seen by its own square.
            Unit::Pair { queries: Rows::PictureTokens, keys, .. } => count(keys),
            Unit::Pair { queries, keys, .. } => count(queries) * count(keys),
        };
        self.rates.iter().map(|&(unit, rate)| rate * units(unit)).sum()
    }
}

/// In numbers.
#[derive(Clone, Copy, Debug, Default)]
pub struct Activations {
    /// From the forward pass to the backward pass.
    pub kept: f64,
    /// The most beyond those, while one stage runs.
    pub passing: f64,
}

impl Activations {
    pub fn of(graph: &Graph, load: Load, on_gpu: bool, recompute: bool) -> Self {
        let rows = |id: ValueId| count(graph.nodes[id].rows, load, graph.pictures);
        let numbers = |id: ValueId| rows(id) * graph.nodes[id].width as f64;
        let (mut total, mut held) = (Self::default(), HashSet::new());
        let mut frozen_peak = 0.0_f64;
        for stage in &graph.stages {
            let (values, inside) = kept_by(graph, stage, on_gpu, rows);
            let widest =
                |id: ValueId| numbers(id).max(rows(id) * graph.nodes[id].cost.inner_width as f64);
            let stream = stage.outputs.last().map_or(0.0, |&output| numbers(output));
            let inner = stage.nodes().map(widest).fold(0.0, f64::max);
            let is_ungated_mlp = |id: ValueId| {
                let Node { op, inputs, .. } = &graph.nodes[id];
                matches!((op, &inputs[..]), (Op::Activation(_), [_])) && widest(id) == inner
            };
            // An MLP's backward pass holds so many inner matrices, and the stream's gradients.
            let matrices = if !on_gpu && stage.nodes().any(is_ungated_mlp) { 2.0 } else { 3.0 };
            let mut passing = matrices * inner + 4.0 * stream;
            let scratch = |id: ValueId| {
                let cost = graph.nodes[id].cost;
                rows(id) * (cost.passing + f64::from(on_gpu) * cost.passing_on_gpu)
            };
            passing += stage.nodes().map(scratch).fold(0.0, f64::max);
            // With no backward pass, it is over before later stages keep anything.
            if !stage.nodes().any(|id| graph.nodes[id].needs_gradient) {
                let kept = total.kept + held.iter().copied().map(numbers).sum::<f64>();
                frozen_peak = frozen_peak.max(kept + passing);
                continue;
            }
            match stage.recomputable().filter(|_| recompute) {
                Some(output) if graph.nodes[output].needs_gradient => {
                    held.extend(&stage.inputs);
                    passing += inside + values.into_iter().map(numbers).sum::<f64>();
                }
                _ => {
                    held.extend(values);
                    total.kept += inside;
                }
            }
            total.passing = total.passing.max(passing);
        }
        total.kept += held.into_iter().map(numbers).sum::<f64>();
        total.passing = total.passing.max(frozen_peak - total.kept);
        total
    }
}

/// The values that a stage's backward pass needs, and the numbers that its nodes keep besides.
fn kept_by(
    graph: &Graph,
    stage: &Stage,
    on_gpu: bool,
    rows: impl Fn(ValueId) -> f64,
) -> (HashSet<ValueId>, f64) {
    let (mut values, mut inside) = (HashSet::new(), 0.0);
    let is_remade = |id: &ValueId| {
        let input = &graph.nodes[*id];
        !on_gpu && input.cost.is_cheap && input.needs_gradient && !stage.inputs.contains(id)
    };
    for id in stage.nodes().filter(|&id| graph.nodes[id].needs_gradient) {
        let node = &graph.nodes[id];
        match node.cost.keeps {
            Keeps::Inputs => values.extend(&node.inputs),
            Keeps::InputIfTrained if node.is_trained => {
                values.extend(node.inputs.iter().filter(|input| !is_remade(input)));
            }
            Keeps::InputIfTrained | Keeps::Nothing => {}
        }
        values.extend((on_gpu && node.cost.keeps_output_on_gpu).then_some(id));
        inside += rows(id) * node.cost.kept_inside[usize::from(on_gpu)];
    }
    (values, inside)
}
