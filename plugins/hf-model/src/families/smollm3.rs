//! SmolLM3: Llama without RoPE in every fourth layer.

use serde_json::Value;

use crate::branches::{SelfAttention, pre_norm_layer};
use crate::config::Config;
use crate::decoder::{self, Defaults, LLAMA, attention_type};
use crate::family::{Described, Family};
use crate::rope;

pub const FAMILY: Family = Family::language_model(&["smollm3"], "SmolLM3ForCausalLM", read);

const SMOLLM3: Defaults = Defaults {
    vocab_size: 128_256,
    width: 2048,
    layers: 36,
    heads: 16,
    kv_heads: Some(4),
    max_len: 32_768,
    rope_base: 2e6,
    tied_head: true,
    padding_id: Some(128_004),
    ..LLAMA
};

/// Whether a layer has RoPE. Despite its name, the list has a 1 where it does.
fn layers_with_rope(config: &Config, layers: usize) -> impl Fn(usize) -> bool + use<> {
    let interval = config.size("no_rope_layer_interval", 4);
    let flags = |list: &Value| {
        let list = list.as_array().filter(|list| list.len() >= layers)?;
        list.iter().map(|flag| Some(flag.as_u64()? != 0)).collect::<Option<Vec<_>>>()
    };
    let listed = config.read("no_rope_layers", "0 or 1 for each layer", flags);
    move |layer| listed.as_ref().map_or((layer + 1) % interval != 0, |listed| listed[layer])
}

fn read(config: &Config) -> Described {
    let mut sizes = SMOLLM3.biased_blocks(config, false);
    sizes.mlp.bias = config.flag("mlp_bias", false);
    let (positions, rope) = rope::read(config, SMOLLM3.usual_rope(config, &sizes));
    let has_rope = layers_with_rope(config, sizes.layers);
    let window =
        config.optional_size("sliding_window").filter(|_| config.flag("use_sliding_window", false));
    let windows = decoder::windows(config, sizes.layers, window, |layer| !has_rope(layer));

    let kind = |number: usize| {
        attention_type(windows[number]).to_owned()
            + if has_rope(number) { "" } else { "_without_rope" }
    };
    let layer = |number: usize| {
        let attention = SelfAttention::new(&sizes, has_rope(number).then_some(&rope))
            .with_window(windows[number]);
        pre_norm_layer(
            sizes.norm,
            |x| attention.forward(x),
            |x| x.mlp("mlp", &sizes.mlp, sizes.width),
        )
    };
    let blocks = decoder::stack(&sizes, sizes.norm, kind, layer);
    decoder::described(SMOLLM3.decoder(config, positions, blocks), &[])
}
