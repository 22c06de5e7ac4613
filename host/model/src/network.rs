//! A whole model: its forward pass on a batch, and its logits for the next token.

use std::sync::Arc;

use candle_core::Result;
use rayon::prelude::*;
use recipec_data::Sample;
use recipec_graph::{Graph, RopeTable, Rows, lower};
use recipec_ops::{Backend, Layer, Rotation, Tape};
use recipec_plan::schema::Model;

use crate::batch::{Batch, Training};
use crate::cache::KvCache;
use crate::executor::Executor;
use crate::experts::{Balance, RouterCounts};
use crate::head::Head;
use crate::modules::Module;
use crate::visits::Host;
use crate::weights::Weights;

pub struct Network {
    graph: Graph,
    modules: Vec<Module>,
    ropes: Vec<RopeTable>,
    /// When tied, it shares the embedding's value and gradient, so the two cannot drift apart.
    head: Layer,
}

impl Network {
    pub fn new(model: &Model, weights: &Weights) -> Result<Self> {
        let graph = lower(model);
        if graph.problems.has_errors() {
            candle_core::bail!("{}", graph.problems);
        }
        let head = weights.parameter(&graph.parameters[graph.head].name)?;
        let mut ropes = Vec::new();
        let modules =
            graph.nodes.iter().map(|node| Module::new(node, weights, &head.value, &mut ropes));
        Ok(Self { modules: modules.collect::<Result<_>>()?, graph, ropes, head: head.into() })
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
        let all_labels = samples.iter().flat_map(|sample| &sample.labels);
        let (supervised, labels): (Vec<u32>, Vec<u32>) =
            (0..).zip(all_labels).filter_map(|(row, label)| Some((row, (*label)?))).unzip();
        if labels.is_empty() {
            return Ok(None);
        }
        let batch = Batch::new(&self.graph, samples, supervised, training);
        let rotations = self.rotations(&batch);
        let routers = self.graph.routers().next().zip(training).map(|(experts, training)| {
            Arc::new(RouterCounts::new(experts, samples, training.token_weight))
        });

        let mut tape =
            if training.is_some() { Tape::training(backend) } else { Tape::inference(backend) };
        let executor = Executor { routers: routers.as_ref(), ..self.executor(&batch, &rotations) };
        let input = executor.run(&mut tape, host, None)?;
        let result = objective(Head {
            tape,
            input,
            weight: &self.head.weight,
            labels: &labels,
            softcap: self.graph.logit_softcap,
        })?;
        Ok(Some((result, routers.map(|counts| counts.balance()))))
    }

    /// Appends a piece to each of these `sequences` of the cache, and returns the logits of the
    /// token after each. Only first pieces have a source, or pictures, and they come apart from later ones.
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
        let x = self.executor(&batch, &rotations).run(&mut tape, host, Some(cache))?;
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
        history.tokens.extend(&piece.tokens);
        if history.tokens.len() > next_limit {
            *piece = history.clone();
            cache.restart(sequence);
            cache.tracks[sequence].history = Some(piece.clone());
        }
    }

    fn rotations(&self, batch: &Batch) -> Vec<Rotation> {
        self.ropes.iter().map(|table| batch.rotation(table)).collect()
    }

    fn executor<'a>(&'a self, batch: &'a Batch, rotations: &'a [Rotation]) -> Executor<'a> {
        Executor { graph: &self.graph, modules: &self.modules, batch, rotations, routers: None }
    }
}
