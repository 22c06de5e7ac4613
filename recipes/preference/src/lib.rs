//! The `preference` recipe: makes a model's good answers likelier than its bad ones.

mod parameters;

use recipec_recipe_common::templates::Template;
use recipec_recipe_common::{embed, sums};
use recipec_sdk::schema::Objective;
use recipec_sdk::{Draft, RecipeContext, Result};

pub use crate::parameters::Parameters;

recipec_sdk::recipe! {
    name: "preference",
    summary: "Train on chosen and rejected answers: DPO, IPO, ORPO, SimPO or KTO",
    inputs: {
        "data": "Records with `chosen` and `rejected`, or for KTO a `label`; a sample if unbound",
        "images": "The folder of the pictures that records name",
        "model": "A pretrained model or an earlier run; a fresh one if unbound",
        "adapter": "A peft adapter of `model`, to go on training",
        "template": "A Jinja file, or a model whose chat template to take",
        "tokenizer": "A tokenizer in place of the model's own",
        "validation": "Validation data, in place of 5% of `data`",
        "test": "Test data, measured after the last step",
    },
    plugins: ["bytes", "hf-model", "hf-tokenizer", "image"],
    export_if: feature = "component",
    build: build,
}

/// Whether `llava` could train it whole. If it cannot be described, `finetune` will say why.
fn sees(context: &RecipeContext) -> bool {
    let sources = context.input("model");
    let parts = (!sources.is_empty()).then(|| RecipeContext::default().model("hf-model", &sources));
    matches!(parts, Some(Ok(parts)) if parts.connector.as_ref().is_some_and(|it| !it.marks_padding))
}

/// What would learn the chosen answers alone.
fn supervised(context: &mut RecipeContext, set: Parameters) -> Result<Draft> {
    let Parameters { seq_len, balance, tuning, tiling, max_pixels, size, sizes, .. } = set;
    let special_tokens = set.special_tokens;
    let template = set.template.filter(|template| !matches!(template, Template::Plain));
    let dropout = Some(set.dropout.unwrap_or(0.0));
    if sees(context) {
        context.refuse_unused(&[("size", size.is_some())], "the model is pretrained");
        let set = recipec_recipe_llava::Parameters {
            template,
            special_tokens,
            seq_len,
            dropout,
            balance,
            tuning,
            tiling,
            max_pixels,
            sizes,
            ..Default::default()
        };
        return recipec_recipe_llava::build(context, set);
    }
    let unused = [("tiling", tiling.is_some()), ("max_pixels", max_pixels.is_some())];
    context.refuse_unused(&unused, "the model reads no pictures here");
    let set = recipec_recipe_finetune::Parameters {
        template,
        special_tokens,
        seq_len,
        dropout,
        balance,
        tuning,
        size,
        sizes,
        ..Default::default()
    };
    recipec_recipe_finetune::build(context, set)
}

/// The recipe's draft, for another recipe to edit.
pub fn build(context: &mut RecipeContext, set: Parameters) -> Result<Draft> {
    let objective = set.objective(context);
    let mut draft = supervised(context, set)?;
    draft.objective = Some(Objective::Preference(objective));
    draft.eval.answers = 0;

    if context.bound("model").is_some() {
        draft.train.global_batch = 16;
        draft.train.micro_batch = 2;
        draft.optimizer.lr = if draft.model.lora.is_some() { 1e-5 } else { 1e-6 };
    }
    if context.bound("data").is_none() {
        embed(&mut draft, "data", "sums.jsonl", sums::preferences());
    }
    Ok(draft)
}
