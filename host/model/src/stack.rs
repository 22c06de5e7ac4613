//! An encoder or a decoder of tokens: embedding, positions, blocks and final norm.

use candle_core::Result;
use recipec_ops::{Layer, Parameter, Reach, Tape, Var};
use recipec_plan::random::Key;
use recipec_plan::schema::{Blocks, Decoder, Encoder, Positions};

use crate::block::{Block, Surroundings};
use crate::rows::Rows;
use crate::{Weights, positions};

pub(crate) struct Stack {
    part: &'static str,
    spec: Blocks,
    scheme: Positions,
    reach: Reach,
    embedding_dropout: f64,
    padding_id: Option<u32>,
    embedding: Parameter,
    input_only: Option<Parameter>,
    positions: Option<Parameter>,
    pub blocks: Vec<Block>,
    final_norm: Layer,
}

impl Stack {
    pub fn decoder(spec: &Decoder, weights: &Weights) -> Result<Self> {
        let reach = Reach::Causal { window: spec.blocks.attention.window };
        let stack = Self::new("decoder", &spec.blocks, &spec.positions, reach, weights)?;
        Ok(Self { embedding_dropout: spec.embedding_dropout, padding_id: spec.padding_id, ..stack })
    }

    pub fn encoder(spec: &Encoder, weights: &Weights) -> Result<Self> {
        let stack =
            Self::new("encoder", &spec.blocks, &spec.positions, Reach::Everything, weights)?;
        Ok(Self { embedding_dropout: spec.embedding_dropout, ..stack })
    }

    fn new(
        part: &'static str,
        spec: &Blocks,
        scheme: &Positions,
        reach: Reach,
        weights: &Weights,
    ) -> Result<Self> {
        let table = |name: &str| weights.find(&format!("{part}.{name}.weight"));
        Ok(Self {
            part,
            spec: spec.clone(),
            scheme: scheme.clone(),
            reach,
            embedding_dropout: 0.0,
            padding_id: None,
            embedding: table("embedding").unwrap_or(weights.layer("decoder.embedding")?.weight),
            input_only: table("input_only_embedding"),
            positions: table("positions"),
            blocks: Block::stack(part, spec, reach, weights)?,
            final_norm: weights.layer(&format!("{part}.final_norm"))?,
        })
    }

    pub fn place(&self, rows: Rows) -> Rows {
        positions::place(rows, &self.scheme, self.spec.attention.head_dim, self.reach)
    }

    pub fn embed<'a>(&'a self, tape: &mut Tape<'a>, mut tokens: Vec<u32>) -> Result<Var> {
        let (ordinary, count) = (self.embedding.value.dim(0)? as u32, tokens.len() as u32);
        let (mut sources, mut extra) = (Vec::from_iter(0..count), Vec::new());
        for (token, source) in
            tokens.iter_mut().zip(&mut sources).filter(|(token, _)| **token >= ordinary)
        {
            *source = count + extra.len() as u32;
            extra.push(std::mem::take(token) - ordinary);
        }
        let x = tape.embedding(&self.embedding, tokens, self.padding_id)?;
        let Some(table) = self.input_only.as_ref().filter(|_| !extra.is_empty()) else {
            return Ok(x);
        };
        let extra = tape.embedding(table, extra, None)?;
        let both = tape.join_rows(&x, &extra)?;
        tape.select_rows(&both, sources)
    }

    /// From embeddings to the final norm's output, of all rows or only of those that are `kept`.
    pub fn forward<'a>(
        &'a self,
        tape: &mut Tape<'a>,
        mut x: Var,
        around: Surroundings<'a, '_>,
        kept: Option<Vec<u32>>,
    ) -> Result<Var> {
        let (rows, site) = (around.rows, |name| Key::new(0).named(self.part).named(name));
        if let Some(table) = &self.positions {
            let positions = tape.embedding(table, rows.positions.clone(), None)?;
            x = tape.add(&x, &positions)?;
        }
        x = tape.dropout(x, rows.dropout(self.embedding_dropout, site(".embedding")))?;
        x = Block::forward_all(&self.blocks, tape, x, around)?;
        let mut dropout = rows.dropout(self.spec.output_dropout, site(".output"));
        if let Some(kept) = kept {
            dropout = rows.dropout_of(&kept, self.spec.output_dropout, site(".output"));
            x = tape.select_rows(&x, kept)?;
        }
        x = tape.norm(&x, &self.final_norm, self.spec.norm)?;
        tape.dropout(x, dropout)
    }
}
