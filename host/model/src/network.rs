//! A whole model: its loss on a batch, and its logits for the next token.

use std::sync::Arc;

use candle_core::{Result, Tensor};
use recipec_data::Sample;
use recipec_ops::{Backend, Layer, LossShape, Tape, Var};
use recipec_plan::random::Key;
use recipec_plan::schema::{Experts, Model};

use crate::block::Surroundings;
use crate::cache::BlockCache;
use crate::experts::Tally;
use crate::rows::Rows;
use crate::stack::Stack;
use crate::vision::Vision;
use crate::{Balance, Host, KvCache, Weights};

/// What a training pass needs beyond a measuring one.
#[derive(Clone, Copy)]
pub struct Learning<'a> {
    /// A dropout key for each sample.
    pub keys: &'a [Key],
    /// The weight of one token's loss in the gradient.
    pub gradient_scale: f32,
    pub label_smoothing: f32,
    pub recompute: bool,
}

pub struct Losses {
    /// Of each supervised token, still on the device.
    pub tokens: Tensor,
    /// With experts, when training.
    pub balance: Option<Balance>,
}

pub struct Network {
    vision: Option<Vision>,
    encoder: Option<Stack>,
    decoder: Stack,
    /// When tied, it shares the embedding's value and gradient, so the two cannot drift apart.
    head: Layer,
    head_scale: Option<f64>,
    experts: Option<Experts>,
}

/// A batch's rows in each part.
struct Batch<'b> {
    samples: &'b [Sample],
    tiles: Option<Rows>,
    sources: Option<Rows>,
    tokens: Rows,
}

impl Network {
    pub fn new(model: &Model, weights: &Weights) -> Result<Self> {
        let (decoder, eyes) = (&model.decoder, model.vision.as_ref().zip(model.connector.as_ref()));
        Ok(Self {
            vision: eyes
                .map(|(vision, connector)| Vision::new(vision, connector, weights))
                .transpose()?,
            encoder: model
                .encoder
                .as_ref()
                .map(|encoder| Stack::encoder(encoder, weights))
                .transpose()?,
            decoder: Stack::decoder(decoder, weights)?,
            head: weights.layer(if decoder.tied_head {
                "decoder.embedding"
            } else {
                "decoder.head"
            })?,
            head_scale: decoder.head_scale,
            experts: decoder.blocks.mlp.experts,
        })
    }

    /// `None` if no token is supervised. With `learning`, dropout is on and the gradients are
    /// added to the parameters' buffers.
    pub fn losses(
        &self,
        backend: &Backend,
        host: &dyn Host,
        samples: &[Sample],
        learning: Option<Learning>,
    ) -> Result<Option<Losses>> {
        let all_labels = samples.iter().flat_map(|sample| &sample.labels);
        let (supervised, labels): (Vec<u32>, Vec<u32>) =
            (0..).zip(all_labels).filter_map(|(row, label)| Some((row, (*label)?))).unzip();
        if labels.is_empty() {
            return Ok(None);
        }
        let lengths: Vec<_> = samples.iter().map(|sample| sample.tokens.len()).collect();
        let mut batch = self.batch(samples, Rows::of_sequences(&lengths, learning), learning);
        batch.tokens.tally = self.experts.zip(learning).map(|(experts, learning)| {
            let sizes = samples.iter().map(|sample| [sample.tokens.len(), sample.supervised()]);
            Arc::new(Tally::new(experts, sizes.collect(), learning.gradient_scale))
        });

        let mut tape =
            if learning.is_some() { Tape::training(backend) } else { Tape::inference(backend) };
        let kept = Some(supervised).filter(|rows| rows.len() < batch.tokens.positions.len());
        let x = self.forward(&mut tape, &batch, host, &mut [], kept)?;
        let shape = LossShape {
            labels: &labels,
            smoothing: learning.map_or(0.0, |learning| learning.label_smoothing),
            gradient_scale: learning.map(|learning| learning.gradient_scale),
        };
        let tokens = tape.finish_with_loss(x, &self.head.weight, &shape)?;
        Ok(Some(Losses {
            tokens,
            balance: batch.tokens.tally.as_ref().map(|tally| tally.balance()),
        }))
    }

    /// Appends the tokens of `piece` to the cache, and returns the logits of the token after them.
    /// Only the first piece has a source.
    pub fn next_logits(
        &self,
        backend: &Backend,
        host: &dyn Host,
        piece: &Sample,
        cache: &mut KvCache,
    ) -> Result<Vec<f32>> {
        let rows = Rows::continuing(cache.tokens(), piece.tokens.len());
        let mut batch = self.batch(std::slice::from_ref(piece), rows, None);
        cache.source_len += piece.source.len();
        batch.tokens.attend_to(&[cache.source_len]);
        cache.layers.resize_with(self.decoder.blocks.len(), Default::default);
        let (mut tape, last) = (Tape::inference(backend), vec![piece.tokens.len() as u32 - 1]);
        let x = self.forward(&mut tape, &batch, host, &mut cache.layers, Some(last))?;
        let logits = tape.linear(&x, &self.head)?;
        tape.output(&logits)
    }

    fn batch<'b>(
        &self,
        samples: &'b [Sample],
        tokens: Rows,
        learning: Option<Learning>,
    ) -> Batch<'b> {
        let lengths: Vec<_> = samples.iter().map(|sample| sample.source.len()).collect();
        let encoder = self.encoder.as_ref().filter(|_| !lengths.contains(&0));
        let mut tokens = self.decoder.place(tokens);
        tokens.attend_to(&lengths);
        Batch {
            samples,
            tiles: self
                .vision
                .as_ref()
                .map(|vision| vision.rows(samples, learning))
                .filter(|rows| !rows.sequences.is_empty()),
            sources: encoder.map(|encoder| encoder.place(Rows::of_sequences(&lengths, learning))),
            tokens,
        }
    }

    /// What the head is given, for the rows that are `kept`.
    fn forward<'a>(
        &'a self,
        tape: &mut Tape<'a>,
        batch: &'a Batch,
        host: &'a dyn Host,
        caches: &mut [BlockCache],
        kept: Option<Vec<u32>>,
    ) -> Result<Var> {
        let joined =
            |ids: fn(&Sample) -> &Vec<u32>| batch.samples.iter().flat_map(ids).copied().collect();
        let mut x = self.decoder.embed(tape, joined(|sample| &sample.tokens))?;
        if let Some((vision, rows)) = self.vision.as_ref().zip(batch.tiles.as_ref()) {
            x = vision.insert_pictures(tape, &x, batch.samples, rows, host)?;
        }
        let mut source = None;
        if let Some((encoder, rows)) = self.encoder.as_ref().zip(batch.sources.as_ref()) {
            let embedded = encoder.embed(tape, joined(|sample| &sample.source))?;
            let around = Surroundings { rows, host, source: None, caches: &mut [] };
            source = Some(encoder.forward(tape, embedded, around, None)?);
        }
        let around = Surroundings { rows: &batch.tokens, host, source: source.as_ref(), caches };
        x = self.decoder.forward(tape, x, around, kept)?;
        self.head_scale.map_or(Ok(x.clone()), |scale| tape.scale(&x, scale as f32))
    }
}
