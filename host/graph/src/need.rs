//! The kernels that a model needs, with the sizes that choose a kernel's path.

use std::fmt;

use recipec_schema::schema::{Activation, Experts, NormKind, OptimizerKind, Plan};

use crate::nf4::{self, Scales};
use crate::node::{ActivationSettings, AttentionSettings, Mask, NormSettings, RecurrenceSettings};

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
        settings: NormSettings,
    },
    Activation {
        width: usize,
        kind: ActivationSettings,
        is_gated: bool,
    },
    Clamp,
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
        rotary_dim: usize,
        is_interleaved: bool,
        has_factors: bool,
        has_axes: bool,
    },
    Convolution {
        width: usize,
        taps: usize,
    },
    Recurrence(RecurrenceSettings),
    Experts {
        routing: Experts,
        width: usize,
        ffn: usize,
        has_bias: bool,
    },
    Attention {
        heads: usize,
        kv_heads: usize,
        head_dim: usize,
        value_dim: usize,
        has_softcap: bool,
        has_sinks: bool,
        mask: Mask,
        /// Whether some runs of rows also see their later ones.
        has_blocks: bool,
        has_dropout: bool,
        has_bias: bool,
    },
    HeadLoss {
        width: usize,
        vocab: usize,
        has_softcap: bool,
    },
    /// The head's loss beside a teacher's.
    Divergence {
        width: usize,
        vocab: usize,
        has_softcap: bool,
    },
    Nf4(nf4::Layout),
    Optimizer {
        numbers: usize,
    },
    Adam8bit {
        numbers: usize,
    },
    Muon {
        shape: [usize; 2],
    },
}

/// A size that is quick to check, and as well or badly aligned as `size`.
fn capped(size: usize) -> usize {
    if size > 1024 { 768 + size % 256 } else { size }
}

/// Several tiles of every kernel, and a part of one.
const CHECKED_ROWS: usize = 203;
/// More than one chunk of a recurrence, whose portable form is slow.
const CHECKED_STEPS: usize = 75;
/// The portable head on the CPU takes a moment for this many.
const CHECKED_LOGITS: usize = 1 << 21;

impl Need {
    /// How many to check it on.
    pub fn rows(&self) -> usize {
        match self {
            Self::HeadLoss { vocab, .. } | Self::Divergence { vocab, .. } => {
                (CHECKED_LOGITS / vocab).clamp(3, CHECKED_ROWS)
            }
            Self::Recurrence(_) => CHECKED_STEPS,
            _ => CHECKED_ROWS,
        }
    }

    /// The whole vocabulary decides the loss kernel's threads and the products' strides. With the
    /// whole width too it would take minutes, so each is checked beside a small form of the other.
    fn of_vocabulary(vocab: usize, width: usize, has_softcap: bool) -> impl Iterator<Item = Self> {
        let narrow = (8 + width % 8).min(width);
        let whole = (vocab > capped(vocab)).then_some((vocab, narrow));
        [(capped(vocab), capped(width))].into_iter().chain(whole).flat_map(move |(vocab, width)| {
            [
                Self::Embedding { entries: vocab, width },
                Self::HeadLoss { width, vocab, has_softcap },
            ]
        })
    }

    /// What every model needs, whatever its layers.
    pub(crate) fn of_any_model(
        vocab: usize,
        width: usize,
        softcap: Option<f32>,
    ) -> impl Iterator<Item = Self> {
        let width = capped(width);
        Self::of_vocabulary(vocab, width, softcap.is_some()).chain([
            Self::Copy { width },
            Self::Add { width },
            Self::Scaling { width },
            Self::Dropout { width },
            Self::Optimizer { numbers: width * capped(vocab) },
        ])
    }

    pub(crate) fn linear(inputs: usize, outputs: usize) -> Self {
        Self::Linear { inputs: capped(inputs), outputs: capped(outputs) }
    }

    pub(crate) fn nf4(shape: [usize; 2], scales: Scales) -> Self {
        Self::Nf4(nf4::Layout { shape: shape.map(capped), scales })
    }

    /// What training needs besides the model's own.
    pub fn of_training(plan: &Plan) -> Vec<Self> {
        let decoder = &plan.model.decoder;
        let (width, vocab) = (capped(decoder.blocks.width), decoder.vocab_size);
        let has_softcap = plan.models().any(|model| model.decoder.logit_softcap.is_some());
        let divergence = Self::Divergence { width: (8 + width % 8).min(width), vocab, has_softcap };
        let optimizer = match plan.optimizer.kind {
            OptimizerKind::Adamw => None,
            OptimizerKind::Adamw8bit => Some(Self::Adam8bit { numbers: width * CHECKED_ROWS }),
            OptimizerKind::Muon => Some(Self::Muon { shape: [width, CHECKED_ROWS] }),
        };
        plan.teacher().map(|_| divergence).into_iter().chain(optimizer).collect()
    }

    pub(crate) fn activation(width: usize, kind: ActivationSettings, is_gated: bool) -> Self {
        Self::Activation { width: capped(width), kind, is_gated }
    }

    pub(crate) fn convolution(width: usize, taps: usize) -> Self {
        Self::Convolution { width: capped(width), taps }
    }

    /// Each expert's matrices are drawn, so they are small, with several tiles.
    pub(crate) fn experts(routing: Experts, [width, ffn]: [usize; 2], has_bias: bool) -> Self {
        Self::Experts {
            routing,
            width: width.min(136 + width % 8),
            ffn: ffn.min(72 + ffn % 8),
            has_bias,
        }
    }

    pub(crate) fn recurrence(settings: RecurrenceSettings) -> Self {
        let heads = (settings.heads / settings.key_heads).clamp(1, 2);
        Self::Recurrence(RecurrenceSettings { heads, key_heads: 1, ..settings })
    }

    /// As in measuring, which has no dropout, and as in training.
    pub(crate) fn attention(settings: AttentionSettings, has_bias: bool) -> [Self; 2] {
        let kv_heads = settings.kv_heads.min(2);
        let heads = kv_heads * (settings.heads / settings.kv_heads.max(1)).min(4);
        let mask = match settings.mask {
            // A window this short has both of its edges within the rows that are checked.
            Mask::Causal { window } => {
                Mask::Causal { window: window.map(|window| window.min(100)) }
            }
            Mask::Full => Mask::Full,
        };
        [false, settings.dropout > 0.0].map(|has_dropout| Self::Attention {
            heads,
            kv_heads,
            head_dim: settings.head_dim,
            value_dim: settings.value_dim,
            has_softcap: settings.softcap.is_some(),
            has_sinks: settings.has_sinks,
            mask,
            has_blocks: settings.sees_pictures_whole,
            has_dropout,
            has_bias,
        })
    }

    /// Every kernel, at sizes of well-known models.
    pub fn usual() -> Vec<Self> {
        use Activation::{Gelu, GeluTanh, Identity, QuickGelu, Relu, Relu2, Sigmoid, Silu, Tanh};
        let (width, causal) = (768, Mask::Causal { window: None });
        let attention = |(head_dim, kv_heads, mask, has_dropout, has_bias)| Self::Attention {
            heads: 4,
            kv_heads,
            head_dim,
            value_dim: head_dim,
            has_softcap: head_dim == 256,
            has_sinks: head_dim == 32,
            mask,
            has_blocks: head_dim >= 128,
            has_dropout,
            has_bias,
        };
        let recurrence = |is_delta_rule| {
            Self::recurrence(RecurrenceSettings {
                heads: 2,
                key_heads: 1,
                key_dim: 128,
                value_dim: 64,
                is_delta_rule,
            })
        };
        let mut needs = vec![
            Self::Linear { inputs: width, outputs: 1024 },
            Self::Linear { inputs: 588, outputs: 257 },
            Self::Rotation {
                heads: 4,
                head_dim: 64,
                rotary_dim: 64,
                is_interleaved: false,
                has_factors: false,
                has_axes: true,
            },
            Self::Rotation {
                heads: 4,
                head_dim: 64,
                rotary_dim: 16,
                is_interleaved: true,
                has_factors: true,
                has_axes: false,
            },
            Self::Clamp,
            Self::experts(Experts::new(4, 2), [width, 1024], true),
            Self::nf4([width, 100], Scales::Nested),
            Self::nf4([width, 100], Scales::Plain),
            Self::Divergence { width: 8, vocab: 50_257, has_softcap: false },
            Self::Adam8bit { numbers: width * CHECKED_ROWS },
            Self::Muon { shape: [width, CHECKED_ROWS] },
            Self::convolution(width, 4),
            recurrence(false),
            recurrence(true),
            Self::activation(
                width,
                ActivationSettings { function: QuickGelu, limit: Some(7.0) },
                true,
            ),
            Self::Norm { width, settings: NormSettings::new(NormKind::Layer, 1e-5) },
            Self::Norm { width: 4096, settings: NormSettings::new(NormKind::Rms, 1e-5) },
            Self::Norm {
                width: 256,
                settings: NormSettings { kind: NormKind::Rms, eps: 1e-6, offset: 1.0 },
            },
        ];
        needs.extend(Self::of_any_model(50_257, width, None));
        let functions = [Gelu, GeluTanh, QuickGelu, Relu, Silu, Relu2, Sigmoid, Tanh, Identity];
        needs
            .extend(functions.map(|kind| {
                Self::activation(width, kind.into(), [Silu, Identity].contains(&kind))
            }));
        let forms = [
            (32, 4, causal, false, false),
            (64, 4, causal, true, false),
            (64, 4, Mask::Full, false, true),
            (72, 4, Mask::Full, false, false),
            (128, 1, Mask::Causal { window: Some(100) }, false, false),
            (256, 1, causal, false, false),
        ];
        needs.extend(forms.map(attention));
        needs
    }
}

impl fmt::Display for Need {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Linear { inputs, outputs } => write!(f, "linear {inputs} to {outputs}"),
            Self::Norm { width, settings } => write!(f, "{:?}Norm of {width}", settings.kind),
            Self::Activation { kind, is_gated, .. } => {
                let clamped = if kind.limit.is_some() { "clamped " } else { "" };
                write!(f, "{clamped}{}{:?}", if is_gated { "gated " } else { "" }, kind.function)
            }
            Self::Convolution { taps, .. } => write!(f, "causal convolution of {taps}"),
            Self::Recurrence(RecurrenceSettings { key_dim, value_dim, is_delta_rule, .. }) => {
                let kind = if is_delta_rule { "gated delta rule" } else { "Mamba-2 scan" };
                write!(f, "{kind} with states of {key_dim} × {value_dim}")
            }
            Self::Experts { routing, .. } => {
                write!(f, "routing to {} of {} experts", routing.top_k, routing.count)
            }
            Self::Copy { .. } => f.write_str("copying and casting"),
            Self::Clamp => f.write_str("clamping"),
            Self::Add { .. } => f.write_str("addition"),
            Self::Scaling { .. } => f.write_str("scaling of rows"),
            Self::Dropout { .. } => f.write_str("dropout"),
            Self::Embedding { entries, .. } => write!(f, "embedding of {entries}"),
            Self::Rotation { head_dim, rotary_dim, is_interleaved, .. } => {
                let partial = if rotary_dim < head_dim { "partial " } else { "" };
                write!(f, "{partial}{}RoPE", if is_interleaved { "interleaved " } else { "" })
            }
            Self::Attention { head_dim, mask, has_bias, .. } => {
                let kind = match mask {
                    Mask::Full => "full",
                    Mask::Causal { window: None } => "causal",
                    Mask::Causal { window: Some(_) } => "windowed",
                };
                let bias = if has_bias { " and a bias" } else { "" };
                write!(f, "{kind} attention with heads of {head_dim}{bias}")
            }
            Self::HeadLoss { vocab, .. } => write!(f, "head with cross-entropy over {vocab}"),
            Self::Divergence { vocab, .. } => write!(f, "divergence from a teacher over {vocab}"),
            Self::Nf4(nf4::Layout { scales: Scales::Plain, .. }) => {
                f.write_str("NF4 with plain scales")
            }
            Self::Nf4(_) => f.write_str("NF4 with quantized scales"),
            Self::Adam8bit { .. } => f.write_str("AdamW with 8-bit moments"),
            Self::Muon { .. } => f.write_str("Muon"),
            Self::Optimizer { .. } => f.write_str("clipping with AdamW"),
        }
    }
}
