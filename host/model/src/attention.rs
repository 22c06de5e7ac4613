//! The four projections around an attention op.

use candle_core::Result;
use recipec_ops::{AttentionShape, Dropout, Layer, Reach, SequenceRows, Tape, Var};
use recipec_plan::schema;

use crate::Weights;

pub(crate) struct Attention {
    spec: schema::Attention,
    pub query: Layer,
    pub key: Layer,
    pub value: Layer,
    output: Layer,
}

/// Who attends to whom.
pub(crate) struct Pattern {
    pub reach: Reach,
    pub sequences: Vec<SequenceRows>,
    pub bias: Option<Var>,
    pub dropout: Option<Dropout>,
}

impl Attention {
    pub fn new(name: &str, spec: &schema::Attention, weights: &Weights) -> Result<Self> {
        let layer = |part: &str| weights.layer(&format!("{name}.{part}"));
        Ok(Self {
            spec: spec.clone(),
            query: layer("query")?,
            key: layer("key")?,
            value: layer("value")?,
            output: layer("output")?,
        })
    }

    /// From projected queries, keys and values to the projected result.
    pub fn mix<'a>(&'a self, tape: &mut Tape<'a>, qkv: [Var; 3], pattern: Pattern) -> Result<Var> {
        let schema::Attention { heads, kv_heads, head_dim, scale, .. } = self.spec;
        let Pattern { reach, sequences, bias, dropout } = pattern;
        let scale = scale.map_or((head_dim as f32).sqrt().recip(), |scale| scale as f32);
        let shape = AttentionShape {
            heads,
            kv_heads,
            head_dim,
            scale,
            bias: None,
            reach,
            sequences,
            dropout,
        };
        let mixed = tape.attention(qkv, bias, shape)?;
        tape.linear(&mixed, &self.output)
    }
}
