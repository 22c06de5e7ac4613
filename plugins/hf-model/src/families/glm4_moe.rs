//! GLM-4.5: DeepSeek-V3's experts, with ordinary attention and RoPE on half of each head.

use super::deepseek_v2::Mixture;
use super::deepseek_v3::predicting_layers;
use crate::branches::SelfAttention;
use crate::config::Config;
use crate::decoder::{self, Defaults, LLAMA, QK_NORMS};
use crate::experts::SigmoidRouting;
use crate::family::{Described, Family};
use crate::rope;

pub const FAMILY: Family = Family::language_model(&["glm4_moe"], "Glm4MoeForCausalLM", read);

const GLM4_MOE: Defaults = Defaults {
    vocab_size: 151_552,
    layers: 46,
    heads: 96,
    kv_heads: Some(8),
    ffn: 10_944,
    eps: 1e-5,
    max_len: 131_072,
    ..LLAMA
};
const ROUTING: SigmoidRouting =
    SigmoidRouting { count: 128, top_k: 8, groups: 1, top_groups: 1, scale: 1.0 };

fn read(config: &Config) -> Described {
    let mut sizes = GLM4_MOE.blocks(config);
    sizes.attention.qkv_bias = config.flag("attention_bias", false);
    let (positions, rope) = rope::read(config, GLM4_MOE.usual_rope(config, &sizes).partial(0.5));
    let mut attention = SelfAttention::new(&sizes, Some(&rope));
    if config.flag("use_qk_norm", false) {
        attention = attention.with_head_norm(sizes.norm);
    }
    let blocks = Mixture::read(config, &sizes, ROUTING.read(config), [1, 1408, 1])
        .stack(&sizes, |x| attention.forward(x));
    let mut described = decoder::described(GLM4_MOE.decoder(config, positions, blocks), &QK_NORMS);
    Mixture::add_rules(&mut described);
    described.stored.carried = predicting_layers(config, sizes.layers);
    described
}
