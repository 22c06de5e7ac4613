//! The decoder that the parameters ask for.

use recipec_sdk::schema::{
    Activation, Attention, Blocks, Decoder, Mlp, MlpKind, Model, Norm, NormKind, Positions,
};
use recipec_sdk::{Code, Problem, RecipeContext};

use crate::parameters::{Parameters, PositionKind, Preset, Style};

pub fn describe(
    context: &mut RecipeContext,
    set: &Parameters,
    preset: &Preset,
    vocab_size: usize,
    seq_len: usize,
) -> Model {
    let style = set.style.unwrap_or(Style::Gpt2);
    let (norm, positions, mlp, activation) = match style {
        Style::Gpt2 => {
            (NormKind::Layer, PositionKind::Learned, MlpKind::Plain, Activation::GeluTanh)
        }
        Style::Llama => (NormKind::Rms, PositionKind::Rope, MlpKind::Gated, Activation::Silu),
    };
    let width = set.width.unwrap_or(preset.width);
    let heads = set.heads.unwrap_or(preset.heads);
    let dropout = set.dropout.unwrap_or(0.0);
    let bias = set.bias.unwrap_or(style == Style::Gpt2);

    let mut norm = Norm::new(set.norm.unwrap_or(norm), 1e-5);
    norm.bias = bias && norm.kind == NormKind::Layer;

    let head_dim = head_dim(context, width, heads);
    let mut attention = Attention::new(heads, set.kv_heads.unwrap_or(heads), head_dim);
    (attention.qkv_bias, attention.output_bias, attention.dropout) = (bias, bias, dropout);

    let mlp = set.mlp.unwrap_or(mlp);
    let usual_ffn =
        if mlp == MlpKind::Gated { (8 * width / 3).next_multiple_of(64) } else { 4 * width };
    let mut mlp = Mlp::new(mlp, set.ffn.unwrap_or(usual_ffn), set.activation.unwrap_or(activation));
    mlp.bias = bias;

    let mut blocks = Blocks::new(set.layers.unwrap_or(preset.layers), width, norm, attention, mlp);
    blocks.residual_dropout = dropout;

    let positions = match set.positions.unwrap_or(positions) {
        PositionKind::Rope => Positions::rope(set.rope_base.unwrap_or(10_000.0)),
        PositionKind::Learned => {
            if set.rope_base.is_some() {
                let problem = Problem::error(Code::NoEffect, "learned positions have no base");
                context.report(problem.at("rope_base").hint("add `--set positions=rope`"));
            }
            Positions::learned(seq_len)
        }
    };
    let padded_vocab_size = vocab_size.next_multiple_of(set.vocab_multiple.unwrap_or(128));
    let mut decoder = Decoder::new(padded_vocab_size, positions, blocks);
    decoder.embedding_dropout = dropout;
    decoder.tied_head = set.tied_head.unwrap_or(style == Style::Gpt2);
    Model::new(decoder)
}

fn head_dim(context: &mut RecipeContext, width: usize, heads: usize) -> usize {
    if width.is_multiple_of(heads) {
        return width / heads;
    }
    // An even stand-in lets the other checks run without a second complaint about it.
    let stand_in = width.div_ceil(heads).next_multiple_of(2);
    let message = format!("a width of {width} is not divisible by {heads} heads");
    let hint = format!("use a width of {}, or another number of `heads`", stand_in * heads);
    context.report(Problem::error(Code::NotDivisible, message).at("width").hint(hint));
    stand_in
}
