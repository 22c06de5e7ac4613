//! Training a decoder on text, and the sizes of fresh ones.

use recipec_sdk::schema::{Data, Model, Reader};
use recipec_sdk::{Code, Draft, Problem, RecipeContext, Result, TokenizerHandle};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::{Format, Pace, Shape, embed, held_out, sums, usual_draft};

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Size {
    Tiny,
    Mini,
    Small,
    Medium,
    Large,
    Xl,
}

pub struct Preset {
    pub shape: Shape,
    pub seq_len: usize,
    pub pace: Pace,
}

impl Size {
    /// `tiny` and `mini` suit a laptop. The rest are the four GPT-2 sizes, with half a million
    /// tokens a step and about 20 tokens for each weight.
    pub fn preset(self) -> Preset {
        let (layers, width, heads, seq_len, pace) = match self {
            Self::Tiny => (2, 64, 4, 128, Pace::steps(1000, 16, 16, 5e-3)),
            Self::Mini => (4, 128, 4, 128, Pace::steps(2000, 32, 32, 2e-3)),
            Self::Small => (12, 768, 12, 1024, Pace::steps(5000, 512, 4, 6e-4)),
            Self::Medium => (24, 1024, 16, 1024, Pace::steps(14_000, 512, 2, 3e-4)),
            Self::Large => (36, 1280, 20, 1024, Pace::steps(30_000, 512, 1, 2.5e-4)),
            Self::Xl => (48, 1600, 25, 1024, Pace::steps(60_000, 512, 1, 2e-4)),
        };
        Preset { shape: Shape { layers, width, heads }, seq_len, pace }
    }

    /// `mini` if `input` is bound, and `tiny` for the embedded sample.
    pub fn usual(context: &RecipeContext, input: &str) -> Self {
        if context.bound(input).is_some() { Self::Mini } else { Self::Tiny }
    }
}

/// A `model` that cannot be used is told of before whatever its tokenizer lacks.
pub fn require_known_family(context: &mut RecipeContext) -> Result<()> {
    match &context.input("model")[..] {
        [] => Ok(()),
        sources => context.model("hf-model", sources).map(drop),
    }
}

/// That of the `tokenizer` input, else the model's, else the teacher's, else bytes.
pub fn text_tokenizer(context: &mut RecipeContext, format: &mut Format) -> Result<TokenizerHandle> {
    require_known_family(context)?;
    let (chosen, model) = (context.input("tokenizer"), context.input("model"));
    let usual = if model.is_empty() { context.input("teacher") } else { model.clone() };
    let tokenizer = format.tokenizer(context, &usual, &[])?;
    // A model that lacks a tokenizer of its own has none to differ from.
    let id_of =
        |sources| RecipeContext::default().tokenizer("hf-tokenizer", sources).map(|it| it.id);
    if !chosen.is_empty()
        && !model.is_empty()
        && id_of(&model).is_ok_and(|own| id_of(&chosen).ok() != Some(own))
    {
        let problem = Problem::warning(Code::BadTokenizer, "this is not the model's own tokenizer");
        context
            .report(problem.at("tokenizer").hint("unless it keeps the model's ids, leave it out"));
    }
    Ok(tokenizer)
}

/// The preset is for a fresh model.
pub fn on_text(
    context: &mut RecipeContext,
    mut model: Model,
    tokenizer: TokenizerHandle,
    seq_len: Option<usize>,
    preset: &Preset,
) -> Result<Draft> {
    model.export = context.export("hf-model", &model, &tokenizer, None)?;
    let (usual_len, pace) = match model.decoder.positions.max_len() {
        _ if model.pretrained.is_empty() => (preset.seq_len, preset.pace),
        max_len => (
            max_len.unwrap_or(preset.seq_len).min(1024),
            Pace::one_epoch(8, 1, if model.lora.is_some() { 2e-4 } else { 5e-5 }),
        ),
    };
    let data = Data::new(Reader::text(tokenizer.id), "data", seq_len.unwrap_or(usual_len));
    let mut draft = usual_draft(model, held_out(context, data, ["validation", "test"]), pace);
    draft.optimizer.schedule.min_lr_ratio = Some(0.1);
    if context.bound("data").is_none() {
        embed(&mut draft, "data", "sums.txt", sums::text());
    }
    Ok(draft)
}
