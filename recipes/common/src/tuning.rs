//! Starting from pretrained weights: what is frozen, what gets adapters, and at what rates.

use recipec_sdk::schema::{Group, Lora, Model, Part, Quantize};
use recipec_sdk::{Code, Problem, RecipeContext, Result};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::peft::bound_adapter;

/// Our names for projections, beside those that peft's users know.
const PROJECTIONS: [[&str; 2]; 9] = [
    ["query_key_value", "qkv_proj"],
    ["gate_up", "gate_up_proj"],
    ["query", "q_proj"],
    ["key", "k_proj"],
    ["value", "v_proj"],
    ["output", "o_proj"],
    ["gate", "gate_proj"],
    ["up", "up_proj"],
    ["down", "down_proj"],
];

#[derive(Default, Deserialize, JsonSchema)]
pub struct Tuning {
    /// Patterns of the pretrained parameters that do not train, in place of the recipe's choice.
    pub freeze: Option<Vec<String>>,
    /// Trains LoRA adapters of this rank in place of the language model; 0 trains its weights.
    #[schemars(range(max = 65_536))]
    pub lora_rank: Option<usize>,
    /// The adapters are scaled by this over the rank; twice the rank unless set.
    #[schemars(range(max = 1e6), extend("exclusiveMinimum" = 0))]
    pub lora_alpha: Option<f64>,
    /// Projections (query, key, value, output, gate, up, down), patterns or `all-linear`; the language model's unless set.
    pub lora_targets: Option<Vec<String>>,
    /// Dropout on the adapters' inputs; 0 unless set.
    #[schemars(range(min = 0), extend("exclusiveMaximum" = 1))]
    pub lora_dropout: Option<f64>,
    /// `nf4` keeps the frozen projections in four bits (QLoRA); as the model is stored unless set.
    pub quantize: Option<Quantization>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Quantization {
    None,
    Nf4,
}

impl Tuning {
    /// `usually_frozen` are frozen as far as they are pretrained.
    pub fn apply(
        &self,
        context: &mut RecipeContext,
        model: &mut Model,
        usually_frozen: &[Part],
    ) -> Result<()> {
        let pretrained: Vec<_> =
            model.pretrained.iter().flat_map(|weights| weights.parts.clone()).collect();
        let language: Vec<_> = model
            .parts()
            .into_iter()
            .filter(|part| [Part::Encoder, Part::Decoder].contains(part))
            .collect();
        let patterns =
            |target: &String| match PROJECTIONS.iter().find(|names| names.contains(&&**target)) {
                Some([own, _]) => {
                    language.iter().map(|part| format!("{}.*.{own}", part.name())).collect()
                }
                None => vec![target.clone()],
            };
        let targets = match &self.lora_targets {
            Some(targets) => targets.iter().flat_map(patterns).collect(),
            None => language.iter().map(|part| part.name().to_owned()).collect(),
        };
        let continued = bound_adapter(context)?;
        if continued.is_some() {
            let own = [
                ("lora_rank", self.lora_rank.is_some()),
                ("lora_alpha", self.lora_alpha.is_some()),
                ("lora_targets", self.lora_targets.is_some()),
            ];
            context.refuse_unused(&own, "the `adapter` has its own");
        }
        let fresh = self
            .lora_rank
            .filter(|&rank| rank > 0)
            .map(|rank| Lora::new(rank, self.lora_alpha.unwrap_or(2.0 * rank as f64), targets));
        model.lora = continued.or(fresh);
        if let Some(lora) = &mut model.lora {
            lora.dropout = self.lora_dropout.unwrap_or(lora.dropout);
        }
        let is_usual = model.lora.is_some() && model.is_stored_in_four_bits();
        model.quantize = self
            .quantize
            .map_or(is_usual, |kind| kind == Quantization::Nf4)
            .then(Quantize::default);
        if model.lora.is_none() {
            context.refuse_unused(
                &[
                    ("lora_alpha", self.lora_alpha.is_some()),
                    ("lora_targets", self.lora_targets.is_some()),
                    ("lora_dropout", self.lora_dropout.is_some()),
                ],
                "there is no `lora_rank`",
            );
        }
        let is_adapted = |part: &Part| {
            model.lora.iter().any(|lora| {
                language.contains(part)
                    || lora
                        .targets
                        .iter()
                        .any(|target| target.starts_with(part.name()) || target == Lora::ALL_LINEAR)
            })
        };
        let frozen =
            pretrained.iter().filter(|part| usually_frozen.contains(part) || is_adapted(part));
        // `llava` calls its decoder's input so.
        let own_name =
            |name: &String| if name == "language" { "decoder".to_owned() } else { name.clone() };
        model.frozen = match &self.freeze {
            Some(patterns) => patterns.iter().map(own_name).collect(),
            None => frozen.map(|part| part.name().to_owned()).collect(),
        };
        Ok(())
    }
}

#[derive(Default, Deserialize, JsonSchema)]
pub struct Rates {
    /// Multiplies the image encoder's learning rate.
    #[schemars(range(min = 0))]
    pub vision_lr_scale: Option<f64>,
    /// Multiplies the connector's learning rate.
    #[schemars(range(min = 0))]
    pub connector_lr_scale: Option<f64>,
    /// Multiplies the language model's learning rate.
    #[schemars(range(min = 0))]
    pub decoder_lr_scale: Option<f64>,
}

impl Rates {
    pub fn groups(&self) -> Vec<Group> {
        let scales = [
            (Part::Vision, self.vision_lr_scale),
            (Part::Connector, self.connector_lr_scale),
            (Part::Decoder, self.decoder_lr_scale),
        ];
        scales
            .into_iter()
            .filter_map(|(part, scale)| Some(Group::new(part.name(), scale?)))
            .collect()
    }
}

/// Sets the weight of the experts' balancing loss, if the user has chosen one.
pub fn set_balance(context: &mut RecipeContext, model: &mut Model, balance: Option<f64>) {
    if model.decoder.blocks.experts_mut().next().is_none() {
        context.refuse_unused(&[("balance", balance.is_some())], "the model has no experts");
    }
    for experts in model.decoder.blocks.experts_mut() {
        experts.balance = balance.unwrap_or(experts.balance);
    }
}

/// The decoder of an input, with its weights and room for so many ids.
pub fn pretrained_decoder(
    context: &mut RecipeContext,
    input: &str,
    ids: usize,
    dropout: Option<f64>,
) -> Result<Model> {
    let parts = context.language_model("hf-model", &context.input(input))?;
    let (mut decoder, mut weights) =
        parts.decoder.zip(parts.pretrained).filter(|_| parts.encoder.is_none()).ok_or_else(
            || {
                let problem = Problem::error(
                    Code::UnsupportedInput,
                    "this model has no language model in it that stands alone",
                );
                problem
                    .at(input)
                    .hint("bind a causal language model; `translate` takes encoder-decoders")
            },
        )?;
    weights.parts = vec![Part::Decoder];
    decoder.make_room_for(ids);
    if let Some(dropout) = dropout {
        decoder.set_dropout(dropout);
    }
    let mut model = Model::new(decoder);
    model.pretrained.push(weights);
    Ok(model)
}
