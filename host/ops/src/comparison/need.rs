//! The ops that a model needs, with the sizes that choose a kernel's path.

use std::fmt;

use recipec_plan::schema::{Activation, Attention, Blocks, MlpKind, Model, Norm, Positions};

use crate::{Op, Reach};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Need {
    Linear {
        inputs: usize,
        outputs: usize,
    },
    Norm {
        width: usize,
        norm: Norm,
    },
    Activation {
        width: usize,
        kind: Activation,
        is_gated: bool,
    },
    Add {
        width: usize,
    },
    Scaling {
        width: usize,
    },
    Dropout {
        width: usize,
    },
    Embedding {
        entries: usize,
        width: usize,
    },
    Rotation {
        heads: usize,
        head_dim: usize,
    },
    Attention {
        heads: usize,
        kv_heads: usize,
        head_dim: usize,
        reach: Reach,
        has_dropout: bool,
        has_bias: bool,
    },
    HeadLoss {
        width: usize,
        vocab: usize,
    },
    Optimizer {
        numbers: usize,
    },
}

/// A size that is quick to check, and as well or badly aligned as `size`.
fn capped(size: usize) -> usize {
    if size > 1024 { 768 + size % 256 } else { size }
}

impl Need {
    pub fn of(model: &Model) -> Vec<Self> {
        let decoder = &model.decoder;
        let (width, vocab) = (capped(decoder.blocks.width), capped(decoder.vocab_size));
        let attention = &decoder.blocks.attention;
        let mut needs = vec![Self::Embedding { entries: vocab, width }];
        // A window this short has both of its edges within the rows that are checked.
        let window = attention.window.map(|window| window.min(100));
        needs.extend(Self::of_blocks(
            &decoder.blocks,
            Some(&decoder.positions),
            Reach::Causal { window },
        ));
        if let Some(encoder) = &model.encoder {
            needs.extend(Self::of_blocks(
                &encoder.blocks,
                Some(&encoder.positions),
                Reach::Everything,
            ));
            needs.push(Self::of_attention(attention, Reach::Everything, false));
        }
        if let Some((vision, connector)) = model.vision.as_ref().zip(model.connector.as_ref()) {
            let (inputs, outputs) = (3 * vision.patch_size.pow(2), vision.blocks.width);
            needs.push(Self::Linear { inputs: capped(inputs), outputs: capped(outputs) });
            needs.extend(Self::of_blocks(&vision.blocks, None, Reach::Everything));
            needs.extend(
                connector
                    .pooling
                    .iter()
                    .map(|pooling| Self::of_attention(pooling, Reach::Everything, false)),
            );
            needs.extend(connector.activation.map(|kind| Self::Activation {
                width,
                kind,
                is_gated: connector.gated_ffn.is_some(),
            }));
        }
        needs.extend([
            Self::Add { width },
            Self::Scaling { width },
            Self::Dropout { width },
            Self::HeadLoss { width, vocab },
            Self::Optimizer { numbers: width * vocab },
        ]);
        let mut distinct = Vec::new();
        needs
            .into_iter()
            .for_each(|need| distinct.extend((!distinct.contains(&need)).then_some(need)));
        distinct
    }

    fn of_blocks(blocks: &Blocks, positions: Option<&Positions>, reach: Reach) -> Vec<Self> {
        let Blocks { width, attention, mlp, norm, .. } = blocks;
        let mut needs = vec![
            Self::Linear { inputs: capped(*width), outputs: capped(mlp.ffn) },
            Self::Norm { width: *width, norm: *norm },
            Self::Activation {
                width: capped(mlp.ffn),
                kind: mlp.activation,
                is_gated: mlp.kind == MlpKind::Gated,
            },
            Self::of_attention(
                attention,
                reach,
                matches!(positions, Some(Positions::Relative { .. })),
            ),
        ];
        if let Some(Positions::Rope { .. }) = positions {
            needs.push(Self::Rotation { heads: attention.heads, head_dim: attention.head_dim });
        }
        needs
    }

    fn of_attention(attention: &Attention, reach: Reach, has_bias: bool) -> Self {
        let (kv_heads, head_dim) = (attention.kv_heads.min(2), attention.head_dim);
        let heads = kv_heads * (attention.heads / attention.kv_heads).min(4);
        Self::Attention {
            heads,
            kv_heads,
            head_dim,
            reach,
            has_dropout: attention.dropout > 0.0,
            has_bias,
        }
    }

    /// Every kernel, at sizes of well-known models.
    pub fn usual() -> Vec<Self> {
        use Activation::{Gelu, GeluTanh, QuickGelu, Relu, Silu};
        use recipec_plan::schema::NormKind::{Layer, Rms};
        let (width, vocab, causal) = (768, capped(50_257), Reach::Causal { window: None });
        let attention = |(head_dim, kv_heads, reach, has_dropout)| Self::Attention {
            heads: 4,
            kv_heads,
            head_dim,
            reach,
            has_dropout,
            has_bias: false,
        };
        let mut needs = vec![
            Self::Embedding { entries: vocab, width },
            Self::Linear { inputs: width, outputs: 1024 },
            Self::Linear { inputs: 588, outputs: 257 },
            Self::Rotation { heads: 4, head_dim: 64 },
            Self::Add { width },
            Self::Scaling { width },
            Self::Dropout { width },
            Self::HeadLoss { width, vocab },
            Self::Optimizer { numbers: width * vocab },
        ];
        needs.extend(
            [(width, Layer), (4096, Rms)]
                .map(|(width, kind)| Self::Norm { width, norm: Norm::new(kind, 1e-5) }),
        );
        needs.extend([Gelu, GeluTanh, QuickGelu, Relu, Silu].map(|kind| Self::Activation {
            width,
            kind,
            is_gated: kind == Silu,
        }));
        let forms = [
            (32, 4, causal, false),
            (64, 4, causal, true),
            (72, 4, Reach::Everything, false),
            (128, 1, Reach::Causal { window: Some(100) }, false),
        ];
        needs.extend(forms.map(attention));
        needs
    }

    pub fn op(&self) -> Op {
        match self {
            Self::Linear { .. } => Op::Linear,
            Self::Norm { .. } => Op::Norm,
            Self::Activation { .. } => Op::Activation,
            Self::Add { .. } => Op::Add,
            Self::Scaling { .. } => Op::Scaling,
            Self::Dropout { .. } => Op::Dropout,
            Self::Embedding { .. } => Op::Embedding,
            Self::Rotation { .. } => Op::Rotation,
            Self::Attention { .. } => Op::Attention,
            Self::HeadLoss { .. } => Op::HeadLoss,
            Self::Optimizer { .. } => Op::Optimizer,
        }
    }
}

impl fmt::Display for Need {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Linear { inputs, outputs } => write!(f, "linear {inputs} to {outputs}"),
            Self::Norm { width, norm } => write!(f, "{:?}Norm of {width}", norm.kind),
            Self::Activation { kind, is_gated, .. } => {
                write!(f, "{}{kind:?}", if is_gated { "gated " } else { "" })
            }
            Self::Add { .. } => f.write_str("addition"),
            Self::Scaling { .. } => f.write_str("scaling of rows"),
            Self::Dropout { .. } => f.write_str("dropout"),
            Self::Embedding { .. } => f.write_str("embedding"),
            Self::Rotation { .. } => f.write_str("RoPE"),
            Self::Attention { head_dim, reach, .. } => {
                let kind = if reach == Reach::Everything { "full" } else { "causal" };
                write!(f, "{kind} attention with heads of {head_dim}")
            }
            Self::HeadLoss { .. } => f.write_str("head with cross-entropy"),
            Self::Optimizer { .. } => f.write_str("clipping with AdamW"),
        }
    }
}
