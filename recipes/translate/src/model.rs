//! The encoder-decoder, and the ids that its sequences start with.

use recipec_recipe_common::Style;
use recipec_sdk::schema::{Activation, Decoder, Encoder, Model, NormKind, Positions};
use recipec_sdk::{Code, Problem, RecipeContext, Result, Starts, TokenizerHandle};

use crate::parameters::{Layout, Parameters, Preset};

pub fn pretrained(
    context: &mut RecipeContext,
    set: &Parameters,
    [source, target]: &[TokenizerHandle; 2],
) -> Result<(Model, Starts)> {
    set.sizes.refuse(context, &[("size", set.size.is_some()), ("style", set.style.is_some())]);
    let parts = context.model("hf-model", &context.input("model"))?;
    let (Some(encoder), Some(mut decoder), Some(starts)) =
        (parts.encoder, parts.decoder, parts.starts)
    else {
        let problem = Problem::error(Code::UnsupportedInput, "this model has no encoder of text");
        return Err(problem.at("model").hint("bind a T5, or an earlier run of `translate`").into());
    };
    decoder.make_room_for(target.vocab_size.max(if encoder.vocab_size.is_none() {
        source.vocab_size
    } else {
        0
    }));
    let mut model = Model::new(decoder);
    model.encoder = Some(encoder);
    model.pretrained.extend(parts.pretrained);
    Ok((model, starts))
}

pub fn fresh(
    context: &mut RecipeContext,
    set: &Parameters,
    preset: &Preset,
    [source, target]: &[TokenizerHandle; 2],
) -> (Model, Starts) {
    let mut blocks = set.sizes.blocks(context, preset.shape, Style::Gpt2);
    let mut starts = Starts::default();
    let is_t5 = set.style == Some(Layout::T5);
    starts.target = target.special.bos.unwrap_or_default();
    let positions = if is_t5 {
        blocks.norm.kind = NormKind::Rms;
        blocks.mlp.activation = Activation::Relu;
        blocks.attention.scale = Some(1.0);
        [
            blocks.norm.bias,
            blocks.attention.qkv_bias,
            blocks.attention.output_bias,
            blocks.mlp.bias,
        ] = [false; 4];
        Positions::relative(32, 128)
    } else {
        blocks.mlp.activation = Activation::Gelu;
        starts.source = source.special.bos;
        Positions::learned(set.seq_len.unwrap_or(preset.seq_len))
    };
    let own_rows = (source.id != target.id).then(|| source.vocab_size.next_multiple_of(128));
    let encoder = Encoder::new(own_rows, positions.clone(), blocks.clone());
    let mut model =
        Model::new(Decoder::new(target.vocab_size.next_multiple_of(128), positions, blocks));
    // T5 scales what a tied head is given, which suits only its own large embeddings.
    model.decoder.tied_head = !is_t5;
    model.encoder = Some(encoder);
    (model, starts)
}
