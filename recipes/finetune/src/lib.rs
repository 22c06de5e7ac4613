//! The `finetune` recipe: teaches a language model to answer, whole or through LoRA adapters.

use recipec_recipe_common::templates::Template;
use recipec_recipe_common::{
    Format, MAX, Pace, Size, Sizes, Style, Teaching, Tuning, conversations, embed,
    pretrained_decoder, set_balance, sums, text_tokenizer, usual_draft,
};
use recipec_sdk::schema::{Conversations, Decoder, Model, Positions};
use recipec_sdk::{Code, Draft, Problem, RecipeContext, Result};
use schemars::JsonSchema;
use serde::Deserialize;

recipec_sdk::recipe! {
    name: "finetune",
    summary: "Fine-tune a language model on chats or instructions, whole or with LoRA",
    inputs: {
        "data": "Records with `messages`, `conversations` or `instruction`; a sample if unbound",
        "model": "A pretrained language model or an earlier run; a fresh one if unbound",
        "adapter": "A peft adapter of `model`, to go on training",
        "template": "A Jinja file, or a model whose chat template to take",
        "tokenizer": "A tokenizer in place of the model's own",
        "teacher": "A language model or an earlier run to distil from",
        "validation": "Validation data, in place of 5% of `data`",
        "test": "Test data, measured after the last step",
    },
    plugins: ["bytes", "hf-model", "hf-tokenizer"],
    export_if: feature = "component",
    build: build,
}

#[derive(Default, Deserialize, JsonSchema)]
pub struct Parameters {
    /// The model's own chat template, or `v1` if it has none; `molmo` is the shortest.
    pub template: Option<Template>,
    /// Tokens to add to the tokenizer. Their rows train, under LoRA too.
    pub special_tokens: Option<Vec<String>>,
    /// Whether a sample is as many conversations as fit in `seq_len`; not unless set.
    pub packing: Option<bool>,
    /// The most tokens in one sample; 2048 unless set.
    #[schemars(range(min = 1, max = MAX))]
    pub seq_len: Option<usize>,
    /// Dropout; as the model says unless set.
    #[schemars(range(min = 0), extend("exclusiveMaximum" = 1))]
    pub dropout: Option<f64>,
    /// The weight of the experts' balancing loss; as `model` says unless set.
    #[schemars(range(min = 0, max = 1000))]
    pub balance: Option<f64>,
    #[serde(flatten)]
    pub tuning: Tuning,
    #[serde(flatten)]
    pub teaching: Teaching,
    /// The size of a fresh model; `mini` with data, `tiny` without.
    pub size: Option<Size>,
    #[serde(flatten)]
    pub sizes: Sizes,
}

/// The recipe's draft, for another recipe to edit.
pub fn build(context: &mut RecipeContext, set: Parameters) -> Result<Draft> {
    let preset = set.size.unwrap_or(Size::usual(context, "data")).preset();
    let is_pretrained = context.bound("model").is_some();
    if !is_pretrained && context.bound("data").is_some() {
        let message = "no `model` is bound, so this starts from random weights";
        let hint = "bind the model to improve, with `--input model=SOURCE`";
        context.report(Problem::warning(Code::MissingInput, message).hint(hint));
    }
    let mut format = Format::of(context, set.template, set.special_tokens.as_deref())?;
    let tokenizer = text_tokenizer(context, &mut format)?;
    let mut model = if is_pretrained {
        set.sizes.refuse(context, &[("size", set.size.is_some())]);
        pretrained_decoder(context, "model", tokenizer.vocab_size, set.dropout)?
    } else {
        let blocks = set.sizes.blocks(context, preset.shape, Style::Llama);
        let mut decoder = Decoder::new(tokenizer.vocab_size, Positions::rope(10_000.0), blocks);
        decoder.set_dropout(set.dropout.unwrap_or(0.0));
        Model::new(decoder)
    };
    set_balance(context, &mut model, set.balance);
    set.tuning.apply(context, &mut model, &[])?;
    format.train_new_rows(context, &mut model);
    model.export = context.export("hf-model", &model, &tokenizer, None)?;

    let objective = set.teaching.objective(context, &tokenizer)?;
    let mut reader = Conversations::new(tokenizer.id);
    let usual_template = match tokenizer.has_chat_template {
        true => Template::Model,
        false if is_pretrained => Template::V1,
        false => Template::Molmo,
    };
    if let Some(Template::Plain) = set.template {
        let problem = Problem::error(
            Code::InvalidValue,
            "`plain` leaves the question out, and suits only captions",
        );
        context.report(problem.at("template").hint("use another, such as `model` or `chatml`"));
    }
    format.choose(usual_template, "<image>", &mut reader);
    reader.packing = set.packing.unwrap_or(false);

    let (global_batch, micro_batch) = if reader.packing { (4, 1) } else { (16, 4) };
    let lr = if model.lora.is_some() { 2e-4 } else { 2e-5 };
    let pace =
        if is_pretrained { Pace::one_epoch(global_batch, micro_batch, lr) } else { preset.pace };
    let data = conversations(context, reader, &model, set.seq_len);
    let mut draft = usual_draft(model, data, pace);
    draft.objective = objective;
    if is_pretrained {
        draft.optimizer.betas = [0.9, 0.999];
        draft.optimizer.weight_decay = 0.0;
    }
    if context.bound("data").is_none() {
        embed(&mut draft, "data", "sums.jsonl", sums::instructions());
        draft.eval.answers = 48;
    }
    Ok(draft)
}
