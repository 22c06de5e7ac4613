//! The causal language model: its loss, and its logits for the next token.

use candle_core::Result;
use recipec_ops::{Kernels, Layer, LossShape, Parameter, Rotation, Tape, Var};
use recipec_plan::random::Key;
use recipec_plan::schema::{self, Positions};

use crate::block::Block;
use crate::rows::Rows;
use crate::{KvCache, Weights};

/// One sample of a batch.
#[derive(Clone, Copy)]
pub struct Sequence<'a> {
    pub tokens: &'a [u32],
    /// For each token, the one that should follow, where it is supervised.
    pub labels: &'a [Option<u32>],
}

/// What a training pass needs beyond a measuring one.
#[derive(Clone, Copy)]
pub struct Learning<'a> {
    /// A dropout key for each sequence.
    pub keys: &'a [Key],
    /// The weight of one token's loss in the gradient.
    pub gradient_scale: f32,
    pub label_smoothing: f32,
    pub recompute: bool,
}

pub struct Decoder {
    spec: schema::Decoder,
    embedding: Parameter,
    positions: Option<Parameter>,
    blocks: Vec<Block>,
    final_norm: Layer,
    /// When tied, it shares the embedding's value and gradient, so the two cannot drift apart.
    head: Layer,
}

impl Decoder {
    pub fn new(spec: &schema::Decoder, weights: &Weights) -> Result<Self> {
        Ok(Self {
            spec: spec.clone(),
            embedding: weights.layer("decoder.embedding")?.weight,
            positions: weights.optional_layer("decoder.positions").map(|layer| layer.weight),
            blocks: Block::stack("decoder", &spec.blocks, weights)?,
            final_norm: weights.layer("decoder.final_norm")?,
            head: weights.layer(if spec.tied_head {
                "decoder.embedding"
            } else {
                "decoder.head"
            })?,
        })
    }

    /// The summed loss of the supervised tokens. With `learning`, dropout is on and the
    /// gradients are added to the parameters' buffers.
    pub fn loss(
        &self,
        kernels: &dyn Kernels,
        batch: &[Sequence],
        learning: Option<Learning>,
    ) -> Result<f64> {
        let all_labels = batch.iter().flat_map(|sequence| sequence.labels);
        let (supervised, labels): (Vec<u32>, Vec<u32>) =
            (0..).zip(all_labels).filter_map(|(row, label)| Some((row, (*label)?))).unzip();
        if labels.is_empty() {
            return Ok(0.0);
        }
        let lengths: Vec<_> = batch.iter().map(|sequence| sequence.tokens.len()).collect();
        let rows = &self
            .with_rotation(Rows::of_sequences(&lengths, learning.map(|learning| learning.keys)))?;
        let tokens = batch.iter().flat_map(|sequence| sequence.tokens).copied().collect();

        let mut tape =
            if learning.is_some() { Tape::training(kernels) } else { Tape::inference(kernels) };
        let mut x = self.embed(&mut tape, tokens, rows)?;
        for block in &self.blocks {
            x = match learning.is_some_and(|learning| learning.recompute) {
                true => tape.recomputed(&x, move |tape, x| block.forward(tape, x, rows, None))?,
                false => block.forward(&mut tape, &x, rows, None)?,
            };
        }
        if supervised.len() < rows.positions.len() {
            x = tape.select_rows(&x, supervised)?;
        }
        x = tape.norm(&x, &self.final_norm, self.spec.blocks.norm)?;
        let shape = LossShape {
            labels: &labels,
            smoothing: learning.map_or(0.0, |learning| learning.label_smoothing),
            gradient_scale: learning.map(|learning| learning.gradient_scale),
        };
        let losses = tape.finish_with_loss(x, &self.head.weight, &shape)?;
        Ok(losses.to_vec1::<f32>()?.into_iter().map(f64::from).sum())
    }

    /// Appends `tokens` to the cache, and returns the logits of the token after them.
    pub fn next_logits(
        &self,
        kernels: &dyn Kernels,
        tokens: &[u32],
        cache: &mut KvCache,
    ) -> Result<Vec<f32>> {
        let rows = self.with_rotation(Rows::continuing(cache.tokens(), tokens.len()))?;
        cache.layers.resize_with(self.blocks.len(), Default::default);
        let mut tape = Tape::inference(kernels);
        let mut x = self.embed(&mut tape, tokens.to_vec(), &rows)?;
        for (block, cache) in self.blocks.iter().zip(&mut cache.layers) {
            x = block.forward(&mut tape, &x, &rows, Some(cache))?;
        }
        x = tape.select_rows(&x, vec![tokens.len() as u32 - 1])?;
        x = tape.norm(&x, &self.final_norm, self.spec.blocks.norm)?;
        tape.linear(&x, &self.head)?.value().squeeze(0)?.to_vec1()
    }

    fn embed<'a>(&'a self, tape: &mut Tape<'a>, tokens: Vec<u32>, rows: &Rows) -> Result<Var> {
        let mut x = tape.embedding(&self.embedding, tokens)?;
        if let Some(table) = &self.positions {
            let positions = tape.embedding(table, rows.positions.clone())?;
            x = tape.add(&x, &positions)?;
        }
        let site = Key::new(0).named("decoder.embedding");
        tape.dropout(x, rows.dropout(self.spec.embedding_dropout, site))
    }

    fn with_rotation(&self, mut rows: Rows) -> Result<Rows> {
        if let Positions::Rope { base } = self.spec.positions {
            let half = self.spec.blocks.attention.head_dim / 2;
            let frequency = |pair: usize| base.powf(-(pair as f64) / half as f64) as f32;
            let frequencies: Vec<_> = (0..half).map(frequency).collect();
            rows.rotation =
                Some(Rotation::new(&rows.positions, &frequencies, self.embedding.value.device())?);
        }
        Ok(rows)
    }
}
