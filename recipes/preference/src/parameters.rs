//! What `--set` can change.

use recipec_recipe_common::templates::Template;
use recipec_recipe_common::{MAX, Size, Sizes, Tuning};
use recipec_sdk::RecipeContext;
use recipec_sdk::schema::{Preference, PreferenceLoss};
use schemars::JsonSchema;
use serde::Deserialize;

#[derive(Deserialize, JsonSchema)]
pub struct Parameters {
    /// As TRL defines it; `dpo` unless set.
    pub(crate) loss: Option<PreferenceLoss>,
    /// Scales the rewards; 0.1 unless set.
    #[schemars(range(min = 1e-6, max = 1000))]
    beta: Option<f64>,
    /// SimPO's target margin; 0.5 unless set.
    #[schemars(range(min = 0, max = 1000))]
    gamma: Option<f64>,
    /// KTO's weight of a good answer; 1 unless set.
    #[schemars(range(max = 1000), extend("exclusiveMinimum" = 0))]
    desirable_weight: Option<f64>,
    /// KTO's weight of a bad answer; 1 unless set.
    #[schemars(range(max = 1000), extend("exclusiveMinimum" = 0))]
    undesirable_weight: Option<f64>,
    /// The model's own, or `v1` if it has none; `plain` continues a `prompt` without any, as TRL does.
    pub(crate) template: Option<Template>,
    /// Tokens to add to the tokenizer. Their rows train, under LoRA too.
    pub(crate) special_tokens: Option<Vec<String>>,
    /// The most tokens in a prompt with one answer; 2048 unless set.
    #[schemars(range(min = 1, max = MAX))]
    pub(crate) seq_len: Option<usize>,
    /// Dropout; 0 unless set, since the reference has none.
    #[schemars(range(min = 0), extend("exclusiveMaximum" = 1))]
    pub(crate) dropout: Option<f64>,
    /// The weight of the experts' balancing loss; as `model` says unless set.
    #[schemars(range(min = 0, max = 1000))]
    pub(crate) balance: Option<f64>,
    #[serde(flatten)]
    pub(crate) tuning: Tuning,
    /// Whether an Idefics3 or SmolVLM model cuts pictures into tiles; as its processor says unless set.
    pub(crate) tiling: Option<bool>,
    /// The most pixels that a picture, or its grid of tiles, is given; as its processor says unless set.
    #[schemars(range(min = 1, max = 268_435_456))]
    pub(crate) max_pixels: Option<u32>,
    /// The size of a fresh model; `mini` with data, `tiny` without.
    pub(crate) size: Option<Size>,
    #[serde(flatten)]
    pub(crate) sizes: Sizes,
}

impl Parameters {
    pub(crate) fn objective(&self, context: &mut RecipeContext) -> Preference {
        let loss = self.loss.unwrap_or_default();
        let mut settings = Preference::new(loss, self.beta.unwrap_or(0.1));
        settings.plain_prompts = matches!(self.template, Some(Template::Plain));
        if loss == PreferenceLoss::Simpo {
            settings.gamma = self.gamma.unwrap_or(0.5);
        } else {
            context.refuse_unused(&[("gamma", self.gamma.is_some())], "the loss is not `simpo`");
        }
        if loss == PreferenceLoss::Kto {
            settings.desirable_weight = self.desirable_weight.unwrap_or(1.0);
            settings.undesirable_weight = self.undesirable_weight.unwrap_or(1.0);
        } else {
            let weights = [
                ("desirable_weight", self.desirable_weight.is_some()),
                ("undesirable_weight", self.undesirable_weight.is_some()),
            ];
            context.refuse_unused(&weights, "the loss is not `kto`");
        }
        settings
    }
}
