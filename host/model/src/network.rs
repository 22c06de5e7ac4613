//! A whole model: its forward pass on a batch, and its logits for the next token.

use std::sync::Arc;

use candle_core::Result;
use rayon::prelude::*;
use recipec_data::Sample;
use recipec_graph::{Graph, Node, Op, RopeTable, Rows, ValueId, lower};
use recipec_ops::{Backend, Balance, Layer, Rotation, RouterCounts, Tape};
use recipec_plan::schema::Model;
use recipec_store::Blobs;

use crate::batch::{Batch, Training};
use crate::cache::KvCache;
use crate::executor::{Executor, Values};
use crate::frozen_tower::FrozenTower;
use crate::head::Head;
use crate::modules::Module;
use crate::shared_prefixes::without_shared_prefixes;
use crate::visits::Host;
use crate::weights::Weights;

pub struct Network {
    graph: Graph,
    modules: Vec<Module>,
    ropes: Vec<RopeTable>,
    /// When tied, it shares the embedding's value and gradient, so the two cannot drift apart.
    head: Layer,
    tower: Option<FrozenTower>,
    /// Whether attention is all that it does by sequence. Experts' balancing loss is by sequence too.
    can_share_prefixes: bool,
    has_dropout: bool,
}

impl Network {
    pub fn new(model: &Model, weights: &Weights) -> Result<Self> {
        let graph = lower(model);
        if graph.problems.has_errors() {
            candle_core::bail!("{}", graph.problems);
        }
        let head = weights.parameter(&graph.parameters[graph.head].name)?;
        let (mut ropes, like) =
            (Vec::new(), (weights.dtype().unwrap_or(head.value.dtype()), head.value.device()));
        let modules = graph.nodes.iter().map(|node| Module::new(node, weights, like, &mut ropes));
        let modules = modules.collect::<Result<Vec<_>>>()?;
        let is_plain = |(_, node): (ValueId, &Node)| match &node.op {
            Op::Convolution { .. } | Op::Recurrence(_) | Op::Experts { .. } => false,
            Op::Rope(table) => table.factors.as_ref().is_none_or(|factors| factors.long.is_none()),
            _ => true,
        };
        let can_share_prefixes = model.encoder.is_none() && graph.scheduled().all(is_plain);
        let has_dropout = graph.scheduled().any(|(id, node)| modules[id].has_dropout(node));
        Ok(Self {
            modules,
            graph,
            ropes,
            head: head.into(),
            tower: None,
            can_share_prefixes,
            has_dropout,
        })
    }

    /// For the tuned CPU kernels alone. `open` is called if the model has a frozen image encoder.
    pub fn remember_features(&mut self, open: impl FnOnce() -> Option<Blobs>) {
        let is_random = |id: ValueId| self.modules[id].has_dropout(&self.graph.nodes[id]);
        self.tower = FrozenTower::of(&self.graph, is_random, open);
    }

    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// Runs the model up to its head, which `objective` is given. With `training`, dropout is on,
    /// and the experts' balance comes back too. `None` if no token is supervised.
    pub fn forward<T>(
        &self,
        backend: &Backend,
        host: &dyn Host,
        samples: &[Sample],
        training: Option<Training>,
        objective: impl FnOnce(Head) -> Result<T>,
    ) -> Result<Option<(T, Option<Balance>)>> {
        // Each sample has its own dropout.
        let are_apart = training.is_some() && self.has_dropout;
        let pieces = (self.can_share_prefixes && !are_apart)
            .then(|| without_shared_prefixes(samples))
            .flatten();
        let samples = pieces.as_ref().map_or(samples, |(pieces, _)| pieces);
        let all_labels = samples.iter().flat_map(|sample| &sample.labels);
        let (supervised, labels): (Vec<u32>, Vec<u32>) =
            (0..).zip(all_labels).filter_map(|(row, label)| Some((row, (*label)?))).unzip();
        if labels.is_empty() {
            return Ok(None);
        }
        let batch = Batch::new(&self.graph, samples, supervised, training);
        let batch = pieces.iter().fold(batch, |batch, (_, shared)| batch.sharing(shared));
        let rotations = self.rotations(&batch);
        let routers = self.graph.routers().next().zip(training).map(|(experts, training)| {
            let sizes = samples.iter().map(|sample| [sample.tokens.len(), sample.supervised()]);
            Arc::new(RouterCounts::new(experts, sizes.collect(), training.token_weight))
        });

        let mut tape =
            if training.is_some() { Tape::training(backend) } else { Tape::inference(backend) };
        let executor = Executor { routers: routers.as_ref(), ..self.executor(&batch, &rotations) };
        let input = executor.run(&mut tape, host, self.recall(backend, host, samples)?, None)?;
        let result = objective(Head {
            tape,
            input,
            weight: &self.head.weight,
            labels: &labels,
            softcap: self.graph.logit_softcap,
        })?;
        Ok(Some((result, routers.map(|counts| counts.balance(backend)).transpose()?)))
    }

    /// Appends a piece to each of these `sequences` of the cache, and returns the logits of the
    /// token after each. Only first pieces have a source, and they come apart from later ones.
    pub fn next_logits(
        &self,
        backend: &Backend,
        host: &dyn Host,
        (sequences, mut pieces): (&[usize], Vec<Sample>),
        cache: &mut KvCache,
    ) -> Result<Vec<Vec<f32>>> {
        for (&sequence, piece) in sequences.iter().zip(&mut pieces) {
            self.reread(sequence, piece, cache);
        }
        cache.admit(backend, sequences, &pieces)?;
        let batch = Batch::continuing(&self.graph, (sequences, &pieces), cache);
        let rotations = self.rotations(&batch);
        let mut tape = Tape::inference(backend);
        let x = self.executor(&batch, &rotations).run(
            &mut tape,
            host,
            Default::default(),
            Some(cache),
        )?;
        for ((&sequence, piece), next_time) in sequences.iter().zip(&pieces).zip(batch.next_times())
        {
            cache.tracks[sequence].tokens += piece.tokens.len();
            cache.tracks[sequence].next_time = next_time;
        }
        let logits = tape.linear(&x, &self.head)?;
        let mut logits = tape.output(&logits)?;
        if let Some(cap) = self.graph.logit_softcap {
            logits.par_iter_mut().for_each(|logit| *logit = cap * (*logit / cap).tanh());
        }
        Ok(logits.par_chunks(self.graph.vocab_size()).map(<[f32]>::to_vec).collect())
    }

    /// When a sequence grows long, LongRoPE turns all its tokens differently. This then restarts it,
    /// with all of them as the piece.
    fn reread(&self, sequence: usize, piece: &mut Sample, cache: &mut KvCache) {
        let track = &mut cache.tracks[sequence];
        let ropes = self.ropes.iter().filter(|table| table.rows == Rows::Tokens);
        let limits = ropes.filter_map(|table| Some(table.factors.as_ref()?.long.as_ref()?.beyond));
        let Some(next_limit) = limits.filter(|&limit| limit >= track.tokens).min() else { return };
        let Some(history) = &mut track.history else {
            track.history = Some(piece.clone());
            return;
        };
        history.append(piece);
        if history.tokens.len() > next_limit {
            *piece = history.clone();
            cache.restart(sequence);
            cache.tracks[sequence].history = Some(piece.clone());
        }
    }

    /// How many stages a pass can skip, and what they leave.
    fn recall(
        &self,
        backend: &Backend,
        host: &dyn Host,
        samples: &[Sample],
    ) -> Result<(usize, Values)> {
        let Some(tower) = &self.tower else { return Ok(Default::default()) };
        let compute = |samples: &[Sample]| {
            let batch = Batch::new(&self.graph, samples, Vec::new(), None);
            let (rotations, stages) = (self.rotations(&batch), &self.graph.stages[..tower.stages]);
            self.executor(&batch, &rotations).run_stages(
                &mut Tape::inference(backend),
                host,
                (stages, Values::new()),
                None,
            )
        };
        let values = tower.outputs((&self.graph, backend), samples, compute)?;
        Ok(values.map(|values| (tower.stages, values)).unwrap_or_default())
    }

    fn rotations(&self, batch: &Batch) -> Vec<Rotation> {
        self.ropes.iter().map(|table| batch.rotation(table)).collect()
    }

    fn executor<'a>(&'a self, batch: &'a Batch, rotations: &'a [Rotation]) -> Executor<'a> {
        Executor { graph: &self.graph, modules: &self.modules, batch, rotations, routers: None }
    }
}
