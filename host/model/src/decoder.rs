//! The causal language model.

use std::f64::consts::TAU;

use candle_core::Result;
use recipec_ops::{Layer, Parameter, Reach, Rotation, Tape, Var};
use recipec_plan::random::Key;
use recipec_plan::schema::{self, Positions, RopeScaling};

use crate::block::Block;
use crate::rows::Rows;
use crate::{Host, KvCache, Weights};

pub(crate) struct Decoder {
    spec: schema::Decoder,
    embedding: Parameter,
    positions: Option<Parameter>,
    blocks: Vec<Block>,
    final_norm: Layer,
    /// When tied, it shares the embedding's value and gradient, so the two cannot drift apart.
    pub head: Layer,
}

impl Decoder {
    pub fn new(spec: &schema::Decoder, weights: &Weights) -> Result<Self> {
        let reach = Reach::Causal { window: spec.blocks.attention.window };
        Ok(Self {
            spec: spec.clone(),
            embedding: weights.layer("decoder.embedding")?.weight,
            positions: weights.optional_layer("decoder.positions").map(|layer| layer.weight),
            blocks: Block::stack("decoder", &spec.blocks, reach, weights)?,
            final_norm: weights.layer("decoder.final_norm")?,
            head: weights.layer(if spec.tied_head {
                "decoder.embedding"
            } else {
                "decoder.head"
            })?,
        })
    }

    pub fn embed<'a>(&'a self, tape: &mut Tape<'a>, tokens: Vec<u32>) -> Result<Var> {
        tape.embedding(&self.embedding, tokens, self.spec.padding_id)
    }

    /// From embeddings to the last block's output.
    pub fn forward<'a>(
        &'a self,
        tape: &mut Tape<'a>,
        mut x: Var,
        rows: &'a Rows,
        host: &'a dyn Host,
        cache: Option<&mut KvCache>,
    ) -> Result<Var> {
        if let Some(table) = &self.positions {
            let positions = tape.embedding(table, rows.positions.clone(), None)?;
            x = tape.add(&x, &positions)?;
        }
        let site = Key::new(0).named("decoder.embedding");
        x = tape.dropout(x, rows.dropout(self.spec.embedding_dropout, site))?;
        let caches = cache.map(|cache| {
            cache.layers.resize_with(self.blocks.len(), Default::default);
            &mut cache.layers[..]
        });
        Block::forward_all(&self.blocks, tape, x, rows, host, caches.unwrap_or_default())
    }

    pub fn final_norm<'a>(&'a self, tape: &mut Tape<'a>, x: &Var) -> Result<Var> {
        tape.norm(x, &self.final_norm, self.spec.blocks.norm)
    }

    pub fn with_rotation(&self, mut rows: Rows) -> Rows {
        if let Positions::Rope { base, scaling, .. } = self.spec.positions {
            let half = self.spec.blocks.attention.head_dim / 2;
            let plain = (0..half).map(|pair| base.powf(-(pair as f64) / half as f64));
            let frequencies: Vec<_> =
                plain.map(|frequency| scaled(frequency, scaling) as f32).collect();
            rows.rotation = Some(Rotation::new(&rows.positions, &frequencies));
        }
        rows
    }
}

fn scaled(frequency: f64, scaling: Option<RopeScaling>) -> f64 {
    let Some(RopeScaling { factor, shortest, longest, .. }) = scaling else { return frequency };
    let (slowest, fastest) = (TAU / longest, TAU / shortest);
    let kept = ((frequency - slowest) / (fastest - slowest)).clamp(0.0, 1.0);
    frequency * (kept + (1.0 - kept) / factor)
}
