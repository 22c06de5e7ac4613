//! The `gpt` recipe: pretrains a decoder on text.

mod model;
mod parameters;

use recipec_recipe_common::{
    Format, Size, on_text, pretrained_decoder, set_balance, text_tokenizer,
};
use recipec_sdk::{Draft, RecipeContext, Result};

pub use crate::parameters::Parameters;

recipec_sdk::recipe! {
    name: "gpt",
    summary: "Train a GPT-2 or Llama style decoder on text, fresh or pretrained",
    inputs: {
        "data": "Text files, JSON Lines or Megatron files; an embedded sample if unbound",
        "tokenizer": "tokenizer.json, a .model, or vocab.json and merges.txt; bytes if unbound",
        "model": "A pretrained language model or an earlier run to continue, with its tokenizer",
        "adapter": "A peft adapter of `model`, to go on training",
        "teacher": "A language model or an earlier run to distil from",
        "validation": "Validation data, in place of 5% of `data`",
        "test": "Test data, measured after the last step",
    },
    plugins: ["bytes", "hf-model", "hf-tokenizer"],
    export_if: feature = "component",
    build: build,
}

/// The recipe's draft, for another recipe to edit.
pub fn build(context: &mut RecipeContext, set: Parameters) -> Result<Draft> {
    let preset = set.size.unwrap_or(Size::usual(context, "data")).preset();
    let mut format = Format::of(context, None, set.special_tokens.as_deref())?;
    let tokenizer = text_tokenizer(context, &mut format)?;
    let mut model = if context.bound("model").is_some() {
        set.sizes.refuse(context, &set.of_a_fresh_model());
        pretrained_decoder(context, "model", tokenizer.vocab_size, set.dropout)?
    } else {
        model::fresh(context, &set, &preset, tokenizer.vocab_size)
    };
    set_balance(context, &mut model, set.balance);
    set.tuning.apply(context, &mut model, &[])?;
    format.train_new_rows(context, &mut model);
    let objective = set.teaching.objective(context, &tokenizer)?;
    let mut draft = on_text(context, model, tokenizer, set.seq_len, &preset)?;
    draft.objective = objective;
    Ok(draft)
}
