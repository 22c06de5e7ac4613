//! When weights and gradients travel between ranks.
//!
//! Every pass follows one fixed schedule of visits to blocks, whatever its batch holds. So a rank
//! with no picture, or no sample at all, still starts the same collectives as the others.

use candle_core::Result;
use recipec_model::Visit;
use recipec_ops::{Collective, Op, Pending, release, restore};
use recipec_plan::parameters::ParameterSpec;
use recipec_plan::schema::Part;

use super::bucket::{Bucket, Sharding};
use crate::engine::Engine;

/// Streamed blocks take turns in this many slots: one is in use while the next arrives.
pub(super) const SLOTS: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pass {
    Measuring,
    /// More micro-batches follow in this step.
    Accumulating,
    Last,
}

pub(super) struct Traffic {
    /// Forward through all blocks, then backward to the first one that a gradient has to reach.
    schedule: Vec<Visit>,
    blocks: usize,
    /// The first bucket after the decoder's last block. Those, such as the head's, are needed last in
    /// the forward pass, and are the first to have their gradient.
    trailing: usize,
    pass: Pass,
    /// The visits of this pass that have begun.
    begun: usize,
    /// The block whose current weights are in each slot, or on their way there.
    in_slots: [Option<usize>; SLOTS],
    /// For each bucket, what is under way.
    weights: Vec<Option<Pending>>,
    gradients: Vec<Option<Pending>>,
}

fn block_of(visit: Visit) -> usize {
    let (Visit::Forward(block) | Visit::Backward(block)) = visit;
    block
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Block(usize),
    /// Before or between blocks.
    Leading,
    Trailing,
}

impl Traffic {
    pub fn new(buckets: &[Bucket], specs: &[ParameterSpec]) -> Self {
        let blocks = specs.iter().filter_map(|spec| spec.block).max().map_or(0, |last| last + 1);
        let first_trained = specs.iter().position(|spec| spec.is_trained).unwrap_or(specs.len());
        let earliest = specs[first_trained..].iter().find_map(|spec| spec.block).unwrap_or(blocks);
        let backward = (earliest..blocks).rev().map(Visit::Backward);
        let last = specs
            .iter()
            .rposition(|spec| spec.block.is_some())
            .filter(|&last| specs[last].part == Part::Decoder);
        let after = last.map_or(&[][..], |last| &specs[last + 1..]);
        let is_trailing =
            |bucket: &Bucket| after.iter().any(|spec| spec.name == bucket.layout.members[0].0.name);
        let trailing = buckets.iter().position(is_trailing).unwrap_or(buckets.len());
        let idle = || buckets.iter().map(|_| None).collect();
        Self {
            schedule: (0..blocks).map(Visit::Forward).chain(backward).collect(),
            blocks,
            trailing,
            pass: Pass::Measuring,
            begun: 0,
            in_slots: [None; SLOTS],
            weights: idle(),
            gradients: idle(),
        }
    }

    /// With their numbers.
    fn buckets_at<'a>(
        &self,
        buckets: &'a [Bucket],
        place: Place,
    ) -> impl Iterator<Item = (usize, &'a Bucket)> + use<'a> {
        let trailing = self.trailing;
        buckets.iter().enumerate().filter(move |&(number, bucket)| {
            let outside = if number < trailing { Place::Leading } else { Place::Trailing };
            bucket.layout.block.map_or(outside, Place::Block) == place
        })
    }

    fn visits(&self) -> &[Visit] {
        if self.pass == Pass::Measuring { &self.schedule[..self.blocks] } else { &self.schedule }
    }

    pub fn begin_pass(&mut self, engine: &Engine, buckets: &[Bucket], pass: Pass) -> Result<()> {
        self.pass = pass;
        self.begun = 0;
        self.await_weights(engine, buckets, Place::Leading)
    }

    /// Goes through the schedule up to `visit`.
    pub fn advance_to(&mut self, engine: &Engine, buckets: &[Bucket], visit: Visit) -> Result<()> {
        let Some(skipped) = self.visits()[self.begun..].iter().position(|next| *next == visit)
        else {
            candle_core::bail!("{visit:?} is out of turn")
        };
        (0..=skipped).try_for_each(|_| self.begin_visit(engine, buckets))
    }

    pub fn end_pass(&mut self, engine: &Engine, buckets: &[Bucket]) -> Result<()> {
        while self.begun < self.visits().len() {
            self.begin_visit(engine, buckets)?;
        }
        self.send_last_gradient(engine, buckets)?;
        self.send_gradients(engine, buckets, Place::Leading)?;
        (0..buckets.len()).try_for_each(|number| self.await_gradient(engine, buckets, number))
    }

    fn begin_visit(&mut self, engine: &Engine, buckets: &[Bucket]) -> Result<()> {
        let visit = self.visits()[self.begun];
        let next = self.visits().get(self.begun + 1).copied();
        for block in [visit].into_iter().chain(next).map(block_of) {
            self.stream_in(engine, buckets, block)?;
        }
        self.send_last_gradient(engine, buckets)?;
        if let Visit::Backward(block) = visit {
            // The block that had this slot for its gradient must have left it.
            for (number, bucket) in self.buckets_at(buckets, Place::Block(block + SLOTS)) {
                if bucket.sharding == Sharding::Streamed {
                    self.await_gradient(engine, buckets, number)?;
                }
            }
            self.buckets_at(buckets, Place::Block(block))
                .filter_map(|(_, bucket)| bucket.transient_gradient(engine))
                .try_for_each(restore)?;
        }
        self.begun += 1;
        engine.team.progress();
        if visit == Visit::Forward(self.blocks - 1) {
            self.await_weights(engine, buckets, Place::Trailing)?;
        }
        self.await_weights(engine, buckets, Place::Block(block_of(visit)))
    }

    fn stream_in(&mut self, engine: &Engine, buckets: &[Bucket], block: usize) -> Result<()> {
        if self.in_slots[block % SLOTS].replace(block) == Some(block) {
            return Ok(());
        }
        for (number, bucket) in self.buckets_at(buckets, Place::Block(block)) {
            if bucket.sharding == Sharding::Streamed {
                let kernels = engine.backend.kernels(Op::Copy);
                kernels.set_rows(&bucket.whole.weights, bucket.range.start, &bucket.own.weights)?;
                self.weights[number] =
                    engine.start(Collective::AllGather, &bucket.whole.weights)?;
            }
        }
        Ok(())
    }

    fn await_weights(&mut self, engine: &Engine, buckets: &[Bucket], place: Place) -> Result<()> {
        self.buckets_at(buckets, place)
            .try_for_each(|(number, _)| engine.wait(self.weights[number].take()))
    }

    /// Once a backward visit is over, its block's gradient is final for this pass. Before the first, the head's is.
    fn send_last_gradient(&mut self, engine: &Engine, buckets: &[Bucket]) -> Result<()> {
        match self.visits()[..self.begun].last() {
            Some(&Visit::Backward(block)) => {
                self.send_gradients(engine, buckets, Place::Block(block))
            }
            Some(&Visit::Forward(block)) if block + 1 == self.blocks => {
                self.send_gradients(engine, buckets, Place::Trailing)
            }
            _ => Ok(()),
        }
    }

    fn send_gradients(&mut self, engine: &Engine, buckets: &[Bucket], place: Place) -> Result<()> {
        for (number, bucket) in self.buckets_at(buckets, place) {
            let Some(grad) = &bucket.whole.grad else { continue };
            let collective = match (bucket.sharding, self.pass) {
                (Sharding::Replicated, Pass::Last) => Collective::AllReduce,
                (Sharding::Split, Pass::Last) | (Sharding::Streamed, _) => {
                    Collective::ReduceScatter
                }
                _ => continue,
            };
            self.gradients[number] = engine.start(collective, grad)?;
        }
        Ok(())
    }

    fn await_gradient(&mut self, engine: &Engine, buckets: &[Bucket], number: usize) -> Result<()> {
        let Some(pending) = self.gradients[number].take() else { return Ok(()) };
        engine.wait(Some(pending))?;
        let Bucket { sharding, whole, own, range, .. } = &buckets[number];
        if let (Sharding::Streamed, Some(slot), Some(saved)) = (sharding, &whole.grad, &own.grad) {
            let summed = slot.narrow(0, range.start, range.len())?;
            engine.backend.kernels(Op::Optimizer).move_gradient(&summed, saved)?;
            engine.backend.kernels(Op::Copy).zero(slot)?;
        }
        Ok(())
    }

    /// After a rank has updated its part of a bucket.
    pub fn publish(&mut self, engine: &Engine, bucket: &Bucket, number: usize) -> Result<()> {
        self.in_slots = [None; SLOTS];
        if let (Sharding::Split, Some(grad)) = (bucket.sharding, &bucket.whole.grad) {
            engine.backend.kernels(Op::Copy).zero(grad)?;
            self.weights[number] = engine.start(Collective::AllGather, &bucket.whole.weights)?;
        }
        bucket.transient_gradient(engine).map_or(Ok(()), release)
    }

    pub fn await_all_weights(&mut self, engine: &Engine) -> Result<()> {
        self.weights.iter_mut().try_for_each(|pending| engine.wait(pending.take()))
    }
}
