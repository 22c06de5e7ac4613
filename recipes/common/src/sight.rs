//! The fresh parts of a model that sees.

use recipec_sdk::RecipeContext;
use recipec_sdk::schema::{Decoder, Positions, Vision};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::{Shape, Sizes, Style};

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Size {
    Tiny,
    Mini,
    Small,
}

impl Size {
    /// The shape of both parts, and the sides of a tile and of a patch.
    fn preset(self) -> (Shape, usize, usize) {
        let (layers, width, heads, image_size, patch_size) = match self {
            Self::Tiny => (2, 64, 4, 32, 8),
            Self::Mini => (4, 128, 4, 64, 8),
            Self::Small => (12, 768, 12, 224, 16),
        };
        (Shape { layers, width, heads }, image_size, patch_size)
    }

    /// SigLIP's layout.
    pub fn vision(self, context: &mut RecipeContext) -> Vision {
        let (shape, image_size, patch_size) = self.preset();
        let mut vision = Vision::new(
            image_size,
            patch_size,
            Sizes::default().blocks(context, shape, Style::Gpt2),
        );
        vision.blocks.norm.eps = 1e-6;
        vision.patch_bias = true;
        vision
    }

    /// Llama's layout.
    pub fn decoder(self, context: &mut RecipeContext, sizes: &Sizes, vocab_size: usize) -> Decoder {
        let mut blocks = sizes.blocks(context, self.preset().0, Style::Llama);
        blocks.mlp.ffn = sizes.ffn.unwrap_or(2 * blocks.width);
        Decoder::new(vocab_size, Positions::rope(10_000.0), blocks)
    }
}
