//! The fresh decoder that the parameters ask for.

use recipec_recipe_common::{Preset, Style};
use recipec_sdk::schema::{Decoder, Model, NormKind, Positions};
use recipec_sdk::{Code, Problem, RecipeContext};

use crate::parameters::{Parameters, PositionKind};

pub fn fresh(
    context: &mut RecipeContext,
    set: &Parameters,
    preset: &Preset,
    vocab_size: usize,
) -> Model {
    let style = set.style.unwrap_or(Style::Gpt2);
    let mut blocks = set.sizes.blocks(context, preset.shape, style);
    let norm = &mut blocks.norm;
    let attention = &mut blocks.attention;
    let mlp = &mut blocks.mlp;
    (norm.kind, mlp.kind) = (set.norm.unwrap_or(norm.kind), set.mlp.unwrap_or(mlp.kind));
    mlp.ffn = set.sizes.ffn_for(mlp.kind, blocks.width);
    mlp.activation = set.activation.unwrap_or(mlp.activation);
    [attention.qkv_bias, attention.output_bias, mlp.bias] = [set.bias.unwrap_or(mlp.bias); 3];
    norm.bias = mlp.bias && norm.kind == NormKind::Layer;

    let usual_positions =
        if style == Style::Gpt2 { PositionKind::Learned } else { PositionKind::Rope };
    let positions = match set.positions.unwrap_or(usual_positions) {
        PositionKind::Rope => Positions::rope(set.rope_base.unwrap_or(10_000.0)),
        PositionKind::Learned => {
            if set.rope_base.is_some() {
                let problem = Problem::error(Code::NoEffect, "learned positions have no base");
                context.report(problem.at("rope_base").hint("add `--set positions=rope`"));
            }
            Positions::learned(set.seq_len.unwrap_or(preset.seq_len))
        }
    };
    let padded_vocab_size = vocab_size.next_multiple_of(set.vocab_multiple.unwrap_or(128));
    let mut decoder = Decoder::new(padded_vocab_size, positions, blocks);
    decoder.set_dropout(set.dropout.unwrap_or(0.0));
    decoder.tied_head = set.tied_head.unwrap_or(style == Style::Gpt2);
    Model::new(decoder)
}
