//! The decoder that the parameters ask for.

use recipec_sdk::schema::{
    Activation, Attention, Blocks, Decoder, Mlp, MlpKind, Model, Norm, NormKind, Part, Positions,
};
use recipec_sdk::{Code, Problem, RecipeContext, Result};

use crate::parameters::{Parameters, PositionKind, Preset, Style};

/// The decoder of the `model` input, with its weights.
pub fn pretrained(
    context: &mut RecipeContext,
    set: &Parameters,
    vocab_size: usize,
) -> Result<Model> {
    context.refuse_unused(&set.of_a_fresh_model(), "the model is pretrained");
    let parts = context.model("hf-model", &context.input("model"))?;
    let (mut decoder, mut weights) = parts.decoder.zip(parts.pretrained).ok_or_else(|| {
        let problem =
            Problem::error(Code::UnsupportedInput, "this model has no language model in it");
        problem.at("model").hint("bind a GPT-2, Llama, Mistral or Qwen2 model")
    })?;
    weights.parts = vec![Part::Decoder];
    decoder.make_room_for(vocab_size);
    if let Some(dropout) = set.dropout {
        decoder.set_dropout(dropout);
    }
    let mut model = Model::new(decoder);
    model.pretrained.push(weights);
    Ok(model)
}

pub fn fresh(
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
    let bias = set.bias.unwrap_or(style == Style::Gpt2);

    let mut norm = Norm::new(set.norm.unwrap_or(norm), 1e-5);
    norm.bias = bias && norm.kind == NormKind::Layer;

    let head_dim = context.head_dim(width, heads);
    let mut attention = Attention::new(heads, set.kv_heads.unwrap_or(heads), head_dim);
    (attention.qkv_bias, attention.output_bias) = (bias, bias);

    let mlp = set.mlp.unwrap_or(mlp);
    let usual_ffn =
        if mlp == MlpKind::Gated { (8 * width / 3).next_multiple_of(64) } else { 4 * width };
    let mut mlp = Mlp::new(mlp, set.ffn.unwrap_or(usual_ffn), set.activation.unwrap_or(activation));
    mlp.bias = bias;

    let blocks = Blocks::new(set.layers.unwrap_or(preset.layers), width, norm, attention, mlp);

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
    decoder.set_dropout(set.dropout.unwrap_or(0.0));
    decoder.tied_head = set.tied_head.unwrap_or(style == Style::Gpt2);
    Model::new(decoder)
}
