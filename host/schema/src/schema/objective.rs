use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Model, one};

/// What is minimised in place of the plain cross-entropy.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[cfg_attr(target_family = "wasm", non_exhaustive)]
pub enum Objective {
    /// Makes good answers likelier than bad ones. The records are pairs, or have a label.
    Preference(Preference),
    /// Mixes the cross-entropy with the divergence from a frozen model.
    Distillation(Distillation),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Preference {
    /// As TRL defines it.
    pub loss: PreferenceLoss,
    /// Scales the rewards.
    #[schemars(range(min = 1e-6, max = 1000))]
    pub beta: f64,
    /// For `simpo`, the margin that the rewards are to reach.
    #[serde(default)]
    #[schemars(range(min = 0, max = 1000))]
    pub gamma: f64,
    /// For `kto`, the weight of a good answer's loss.
    #[serde(default = "one::<f64>")]
    #[schemars(range(max = 1000), extend("exclusiveMinimum" = 0))]
    pub desirable_weight: f64,
    /// For `kto`, the weight of a bad answer's loss.
    #[serde(default = "one::<f64>")]
    #[schemars(range(max = 1000), extend("exclusiveMinimum" = 0))]
    pub undesirable_weight: f64,
    /// Whether a `prompt` of plain text is continued as it is, instead of being asked in the template.
    #[serde(default)]
    pub plain_prompts: bool,
}

impl Preference {
    pub fn new(loss: PreferenceLoss, beta: f64) -> Self {
        Self {
            loss,
            beta,
            gamma: 0.0,
            desirable_weight: one(),
            undesirable_weight: one(),
            plain_prompts: false,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(target_family = "wasm", non_exhaustive)]
pub enum PreferenceLoss {
    #[default]
    Dpo,
    Ipo,
    Orpo,
    Simpo,
    Kto,
}

impl PreferenceLoss {
    /// Whether it compares two answers to one prompt.
    pub fn is_paired(self) -> bool {
        self != Self::Kto
    }

    /// Whether its rewards are relative to the starting model.
    pub fn has_reference(self) -> bool {
        !matches!(self, Self::Orpo | Self::Simpo)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Distillation {
    /// A pretrained decoder that is all frozen, with the fields of `model`.
    pub teacher: Box<Model>,
    /// The divergence's share of the loss. The cross-entropy has the rest.
    #[schemars(range(max = 1), extend("exclusiveMinimum" = 0))]
    pub weight: f64,
    /// Divides both models' logits in the divergence, which is multiplied by its square.
    #[schemars(range(min = 0.05, max = 100))]
    pub temperature: f64,
}

impl Distillation {
    pub fn new(teacher: Model, weight: f64, temperature: f64) -> Self {
        Self { teacher: teacher.into(), weight, temperature }
    }
}
