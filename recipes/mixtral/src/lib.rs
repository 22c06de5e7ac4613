//! The `mixtral` recipe: pretrains a decoder whose MLPs are routed experts.

use recipec_recipe_common::{
    Format, MAX, Size, Sizes, Style, Tuning, on_text, pretrained_decoder, text_tokenizer,
};
use recipec_sdk::schema::{Decoder, Experts, Model, Positions};
use recipec_sdk::{Code, Draft, Problem, RecipeContext, Result};
use schemars::JsonSchema;
use serde::Deserialize;

recipec_sdk::recipe! {
    name: "mixtral",
    summary: "Train a mixture of experts on text, fresh or pretrained",
    inputs: {
        "data": "Text files, JSON Lines or Megatron files; an embedded sample if unbound",
        "tokenizer": "tokenizer.json, a .model, or vocab.json and merges.txt; bytes if unbound",
        "model": "A pretrained Mixtral or an earlier run to continue, with its tokenizer",
        "adapter": "A peft adapter of `model`, to go on training",
        "validation": "Validation data, in place of 5% of `data`",
        "test": "Test data, measured after the last step",
    },
    plugins: ["bytes", "hf-model", "hf-tokenizer"],
    export_if: feature = "component",
    build: build,
}

#[derive(Deserialize, JsonSchema)]
pub struct Parameters {
    /// Defaults for the model, batch and rate; `mini` with data, `tiny` without.
    size: Option<Size>,
    #[serde(flatten)]
    sizes: Sizes,
    /// Experts in each block; 8 unless set.
    #[schemars(range(min = 2, max = 1024))]
    experts: Option<usize>,
    /// How many of them each token goes to; 2, or as `model` says, unless set.
    #[schemars(range(min = 1, max = 1024))]
    top_k: Option<usize>,
    /// The weight of the balancing loss; 0.02, or as `model` says, unless set.
    #[schemars(range(min = 0, max = 1000))]
    balance: Option<f64>,
    /// Whether the chosen experts' weights sum to 1; yes, but for a `top_k` of 1, unless set.
    renormalize: Option<bool>,
    /// Tokens in one sample.
    #[schemars(range(min = 1, max = MAX))]
    seq_len: Option<usize>,
    /// Dropout on embeddings, attention and residual branches; 0, or as `model` says, unless set.
    #[schemars(range(min = 0), extend("exclusiveMaximum" = 1))]
    dropout: Option<f64>,
    #[serde(flatten)]
    tuning: Tuning,
}

/// The recipe's draft, for another recipe to edit.
pub fn build(context: &mut RecipeContext, set: Parameters) -> Result<Draft> {
    let preset = set.size.unwrap_or(Size::usual(context, "data")).preset();
    let tokenizer = text_tokenizer(context, &mut Format::default())?;
    let mut model = if context.bound("model").is_some() {
        set.sizes
            .refuse(context, &[("size", set.size.is_some()), ("experts", set.experts.is_some())]);
        pretrained_decoder(context, "model", tokenizer.vocab_size, set.dropout)?
    } else {
        let mut blocks = set.sizes.blocks(context, preset.shape, Style::Llama);
        let experts = blocks.mlp.experts.insert(Experts::new(set.experts.unwrap_or(8), 2));
        // A lone weight that is always 1 would leave the router nothing to learn from.
        experts.balance = 0.02;
        experts.renormalize = set.top_k != Some(1);
        let mut decoder =
            Decoder::new(tokenizer.vocab_size.next_multiple_of(128), Positions::rope(1e6), blocks);
        decoder.set_dropout(set.dropout.unwrap_or(0.0));
        Model::new(decoder)
    };
    if model.decoder.blocks.experts_mut().next().is_none() {
        let problem = Problem::error(Code::UnsupportedInput, "this model has no experts");
        return Err(problem.at("model").hint("continue it with the `gpt` recipe").into());
    }
    for experts in model.decoder.blocks.experts_mut() {
        experts.top_k = set.top_k.unwrap_or(experts.top_k);
        experts.balance = set.balance.unwrap_or(experts.balance);
        experts.renormalize = set.renormalize.unwrap_or(experts.renormalize);
    }
    set.tuning.apply(context, &mut model, &[])?;
    on_text(context, model, tokenizer, set.seq_len, &preset)
}
