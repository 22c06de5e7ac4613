//! DeepSeek-V3: V2 with sigmoid routing, and layers for multi-token prediction that are only stored.

use super::deepseek_v2::{LATENTS, LatentAttention, Mixture};
use crate::config::Config;
use crate::decoder::{self, Defaults, LLAMA};
use crate::experts::SigmoidRouting;
use crate::family::{Described, Family};

pub const FAMILY: Family = Family::language_model(&["deepseek_v3"], "DeepseekV3ForCausalLM", read);

const DEEPSEEK_V3: Defaults = Defaults {
    vocab_size: 129_280,
    width: 7168,
    layers: 61,
    heads: 128,
    kv_heads: Some(128),
    ffn: 18_432,
    max_len: 4096,
    ..LLAMA
};
const ROUTING: SigmoidRouting =
    SigmoidRouting { count: 256, top_k: 8, groups: 8, top_groups: 4, scale: 2.5 };

/// They are numbered on from the model's own.
pub(super) fn predicting_layers(config: &Config, layers: usize) -> Vec<String> {
    let count = config.count(config.either("num_mtp_layers", "num_nextn_predict_layers"), 1);
    (layers..layers + count).map(|number| format!("model.layers.{number}")).collect()
}

fn read(config: &Config) -> Described {
    let sizes = DEEPSEEK_V3.blocks(config);
    let (positions, attention) =
        LatentAttention::read(config, &DEEPSEEK_V3, &sizes, config.flag("rope_interleave", true));
    let blocks = Mixture::read(config, &sizes, ROUTING.read(config), [3, 2048, 1])
        .stack(&sizes, |x| attention.forward(x));
    let mut described =
        decoder::described(DEEPSEEK_V3.decoder(config, positions, blocks), &LATENTS);
    Mixture::add_rules(&mut described);
    described.stored.carried = predicting_layers(config, sizes.layers);
    described
}
