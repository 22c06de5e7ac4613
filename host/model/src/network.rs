//! A whole model: its forward pass on a batch, and its logits for the next token.

use std::sync::Arc;

use candle_core::Result;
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

    /// Appends the tokens of `piece` to the cache, and returns the logits of the token after them.
    /// Only the first piece has a source, or pictures.
    pub fn next_logits(
        &self,
        backend: &Backend,
        host: &dyn Host,
        piece: &Sample,
        cache: &mut KvCache,
    ) -> Result<Vec<f32>> {
        let whole = self.reread(piece, cache);
        let piece = whole.as_ref().unwrap_or(piece);
        cache.source_len += piece.source.len();
        let batch = Batch::continuing(&self.graph, piece, cache);
        let rotations = self.rotations(&batch);
        let mut tape = Tape::inference(backend);
        let x = self.executor(&batch, &rotations).run(&mut tape, host, Some(cache))?;
        cache.tokens += piece.tokens.len();
        cache.next_time = batch.next_time();
        let logits = tape.linear(&x, &self.head)?;
        let mut logits = tape.output(&logits)?;
        if let Some(cap) = self.graph.logit_softcap {
            logits.iter_mut().for_each(|logit| *logit = cap * (*logit / cap).tanh());
        }
        Ok(logits)
    }

    /// When a sequence grows long, LongRoPE turns all its tokens differently. This then empties the
    /// cache, and returns them all.
    fn reread(&self, piece: &Sample, cache: &mut KvCache) -> Option<Sample> {
        let ropes = self.ropes.iter().filter(|table| table.rows == Rows::Tokens);
        let limits = ropes.filter_map(|table| Some(table.factors.as_ref()?.long.as_ref()?.beyond));
        let next_limit = limits.filter(|&limit| limit >= cache.tokens).min()?;
        let Some(history) = &mut cache.history else {
            cache.history = Some(piece.clone());
            return None;
        };
        history.tokens.extend(&piece.tokens);
        let whole = (history.tokens.len() > next_limit).then(|| history.clone())?;
        *cache = KvCache::default();
        cache.history = Some(whole.clone());
        Some(whole)
    }

    fn rotations(&self, batch: &Batch) -> Vec<Rotation> {
        self.ropes.iter().map(|table| batch.rotation(table)).collect()
    }

    fn executor<'a>(&'a self, batch: &'a Batch, rotations: &'a [Rotation]) -> Executor<'a> {
        Executor { graph: &self.graph, modules: &self.modules, batch, rotations, routers: None }
    }
}
