//! The ops that a model needs, with the sizes that choose a kernel's path.

use std::fmt;

use recipec_plan::schema::{Activation, Attention, Blocks, MlpKind, Model, Norm, Positions};

use crate::{Op, Reach};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Need {
    Copy {
        width: usize,
    },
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

/// Several tiles of every kernel, and a part of one.
const CHECKED_ROWS: usize = 203;
/// The portable head on the CPU takes a moment for this many.
const CHECKED_LOGITS: usize = 1 << 21;

impl Need {
    /// How many to check it on.
    pub(super) fn rows(&self) -> usize {
        match self {
            Self::HeadLoss { vocab, .. } => (CHECKED_LOGITS / vocab).clamp(3, CHECKED_ROWS),
            _ => CHECKED_ROWS,
        }
    }

    /// The whole vocabulary decides the loss kernel's threads and the products' strides. With the
    /// whole width too it would take minutes, so each is checked beside a small form of the other.
    fn of_vocabulary(vocab: usize, width: usize) -> impl Iterator<Item = Self> {
        let narrow = (8 + width % 8).min(width);
        let whole = (vocab > capped(vocab)).then_some((vocab, narrow));
        [(capped(vocab), capped(width))].into_iter().chain(whole).flat_map(|(vocab, width)| {
            [Self::Embedding { entries: vocab, width }, Self::HeadLoss { width, vocab }]
        })
    }

    pub fn of(model: &Model) -> Vec<Self> {
        let decoder = &model.decoder;
        let (width, vocab) = (capped(decoder.blocks.width), capped(decoder.vocab_size));
        let attention = &decoder.blocks.attention;
        let mut needs = Vec::from_iter(Self::of_vocabulary(decoder.vocab_size, width));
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
            needs.extend(Self::of_attention(attention, Reach::Everything, false));
        }
        if let Some((vision, connector)) = model.vision.as_ref().zip(model.connector.as_ref()) {
            let (inputs, outputs) = (3 * vision.patch_size.pow(2), vision.blocks.width);
            needs.push(Self::Linear { inputs: capped(inputs), outputs: capped(outputs) });
            needs.extend(Self::of_blocks(&vision.blocks, None, Reach::Everything));
            needs.extend(
                connector
                    .pooling
                    .iter()
                    .flat_map(|pooling| Self::of_attention(pooling, Reach::Everything, false)),
            );
            needs.extend(connector.activation.map(|kind| Self::Activation {
                width,
                kind,
                is_gated: connector.gated_ffn.is_some(),
            }));
        }
        needs.extend([
            Self::Copy { width },
            Self::Add { width },
            Self::Scaling { width },
            Self::Dropout { width },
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
        ];
        let has_bias = matches!(positions, Some(Positions::Relative { .. }));
        needs.extend(Self::of_attention(attention, reach, has_bias));
        if let Some(Positions::Rope { .. }) = positions {
            needs.push(Self::Rotation { heads: attention.heads, head_dim: attention.head_dim });
        }
        needs
    }

    /// As in measuring, which has no dropout, and as in training.
    fn of_attention(attention: &Attention, reach: Reach, has_bias: bool) -> [Self; 2] {
        let (kv_heads, head_dim) = (attention.kv_heads.min(2), attention.head_dim);
        let heads = kv_heads * (attention.heads / attention.kv_heads).min(4);
        [false, attention.dropout > 0.0].map(|has_dropout| Self::Attention {
            heads,
            kv_heads,
            head_dim,
            reach,
            has_dropout,
            has_bias,
        })
    }

    /// Every kernel, at sizes of well-known models.
    pub fn usual() -> Vec<Self> {
        use Activation::{Gelu, GeluTanh, QuickGelu, Relu, Silu};
        use recipec_plan::schema::NormKind::{Layer, Rms};
        let (width, vocab, causal) = (768, capped(50_257), Reach::Causal { window: None });
        let attention = |(head_dim, kv_heads, reach, has_dropout, has_bias)| Self::Attention {
            heads: 4,
            kv_heads,
            head_dim,
            reach,
            has_dropout,
            has_bias,
        };
        let mut needs = vec![
            Self::Linear { inputs: width, outputs: 1024 },
            Self::Linear { inputs: 588, outputs: 257 },
            Self::Rotation { heads: 4, head_dim: 64 },
            Self::Copy { width },
            Self::Add { width },
            Self::Scaling { width },
            Self::Dropout { width },
            Self::Optimizer { numbers: width * vocab },
        ];
        needs.extend(Self::of_vocabulary(50_257, width));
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
            (32, 4, causal, false, false),
            (64, 4, causal, true, false),
            (64, 4, Reach::Everything, false, true),
            (72, 4, Reach::Everything, false, false),
            (128, 1, Reach::Causal { window: Some(100) }, false, false),
        ];
        needs.extend(forms.map(attention));
        needs
    }

    pub fn op(&self) -> Op {
        match self {
            Self::Copy { .. } => Op::Copy,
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
            Self::Copy { .. } => f.write_str("copying and casting"),
            Self::Add { .. } => f.write_str("addition"),
            Self::Scaling { .. } => f.write_str("scaling of rows"),
            Self::Dropout { .. } => f.write_str("dropout"),
            Self::Embedding { entries, .. } => write!(f, "embedding of {entries}"),
            Self::Rotation { .. } => f.write_str("RoPE"),
            Self::Attention { head_dim, reach, has_bias, .. } => {
                let kind = match reach {
                    Reach::Everything => "full",
                    Reach::Causal { window: None } => "causal",
                    Reach::Causal { window: Some(_) } => "windowed",
                };
                let bias = if has_bias { " and a bias" } else { "" };
                write!(f, "{kind} attention with heads of {head_dim}{bias}")
            }
            Self::HeadLoss { vocab, .. } => write!(f, "head with cross-entropy over {vocab}"),
            Self::Optimizer { .. } => f.write_str("clipping with AdamW"),
        }
    }
}
