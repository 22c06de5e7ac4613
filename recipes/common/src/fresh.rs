//! The blocks of a model that starts from scratch.

use recipec_sdk::RecipeContext;
use recipec_sdk::schema::{Activation, Attention, Blocks, Mlp, MlpKind, Norm, NormKind};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::MAX;

#[derive(Clone, Copy, Default, Deserialize, JsonSchema)]
pub struct Sizes {
    /// The number of blocks in a fresh language model, and in its encoder if it has one.
    #[schemars(range(min = 1, max = 4096))]
    pub layers: Option<usize>,
    /// The width of its residual stream.
    #[schemars(range(min = 1, max = MAX))]
    pub width: Option<usize>,
    /// Its MLP's inner width.
    #[schemars(range(min = 1, max = MAX))]
    pub ffn: Option<usize>,
    /// Its attention heads.
    #[schemars(range(min = 1, max = 4096))]
    pub heads: Option<usize>,
    /// Its key and value heads; as many as `heads` unless set.
    #[schemars(range(min = 1, max = 4096))]
    pub kv_heads: Option<usize>,
}

/// What `Sizes` falls back on.
#[derive(Clone, Copy)]
pub struct Shape {
    pub layers: usize,
    pub width: usize,
    pub heads: usize,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Style {
    Gpt2,
    Llama,
}

/// About as many weights either way.
fn usual_ffn(kind: MlpKind, width: usize) -> usize {
    if kind == MlpKind::Gated { (8 * width / 3).next_multiple_of(64) } else { 4 * width }
}

impl Sizes {
    /// Reports those that are set, and `others`, as having no effect on a pretrained model.
    pub fn refuse(&self, context: &mut RecipeContext, others: &[(&str, bool)]) {
        let own = [
            ("layers", self.layers),
            ("width", self.width),
            ("ffn", self.ffn),
            ("heads", self.heads),
            ("kv_heads", self.kv_heads),
        ];
        let all = [others, &own.map(|(name, size)| (name, size.is_some()))].concat();
        context.refuse_unused(&all, "the model is pretrained");
    }

    pub fn blocks(&self, context: &mut RecipeContext, usual: Shape, style: Style) -> Blocks {
        let width = self.width.unwrap_or(usual.width);
        let heads = self.heads.unwrap_or(usual.heads);
        let (norm, kind, activation) = match style {
            Style::Gpt2 => (NormKind::Layer, MlpKind::Plain, Activation::GeluTanh),
            Style::Llama => (NormKind::Rms, MlpKind::Gated, Activation::Silu),
        };
        let mut norm = Norm::new(norm, 1e-5);
        let mut attention =
            Attention::new(heads, self.kv_heads.unwrap_or(heads), context.head_dim(width, heads));
        let mut mlp = Mlp::new(kind, self.ffn_for(kind, width), activation);
        [norm.bias, attention.qkv_bias, attention.output_bias, mlp.bias] =
            [style == Style::Gpt2; 4];
        Blocks::new(self.layers.unwrap_or(usual.layers), width, norm, attention, mlp)
    }

    pub fn ffn_for(&self, kind: MlpKind, width: usize) -> usize {
        self.ffn.unwrap_or(usual_ffn(kind, width))
    }
}
