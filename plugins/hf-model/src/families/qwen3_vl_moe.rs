//! Qwen3-VL with routed experts, which are stored stacked.

use recipec_sdk::schema::MlpKind;

use super::qwen3_moe;
use super::qwen3_vl::{BODY, QWEN3_VL, complete, joined};
use crate::config::Config;
use crate::decoder::{Defaults, layer_rules};
use crate::experts;
use crate::family::{Described, Family};

pub const FAMILY: Family =
    Family::multimodal(&["qwen3_vl_moe"], "Qwen3VLMoeForConditionalGeneration", read, complete);

const QWEN3_VL_MOE: Defaults = Defaults {
    width: 2048,
    layers: 24,
    heads: 16,
    kv_heads: Some(16),
    head_dim: None,
    ffn: 5632,
    ..QWEN3_VL
};
const FFN: usize = 1408;

fn read(config: &Config) -> Described {
    let text = config.section("text_config");
    // transformers always does.
    text.ignore("norm_topk_prob");
    let mut routing = qwen3_moe::routing(&text, [60, 4]);
    routing.renormalize = true;
    let mut described = qwen3_moe::read_with(&text, &QWEN3_VL_MOE, None, (routing, FFN));
    described
        .parts
        .decoder
        .iter_mut()
        .for_each(|decoder| decoder.family = Some("qwen3_vl_moe_text".to_owned()));
    described.stored.tensors.extend(layer_rules(&[("mlp.gate", "mlp.router")]));

    // Published files have `[inputs, outputs]`. transformers tells that by the shape, and so not for a square.
    let (width, ffn) =
        (text.size("hidden_size", QWEN3_VL_MOE.width), text.size("moe_intermediate_size", FFN));
    let stacks = experts::stacks("model.layers.{n}.mlp.experts", MlpKind::Gated);
    for (mut rule, other_side) in stacks.iter().cloned().zip([2 * ffn, ffn]) {
        rule.transposed = other_side != width;
        described.stored.tensors.push(rule);
    }
    described.parts.other_layouts.clone_from(&stacks);
    described.export.stacks = stacks;
    joined(config, described.nested(BODY, ""), [24, 20, 20], true)
}
