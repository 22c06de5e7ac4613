//! Qwen3: Llama with a norm on each head of the queries and keys, and a window in some layers.

use super::qwen2::{QWEN2, first_sliding_layer};
use crate::branches::{SelfAttention, pre_norm_layer};
use crate::config::Config;
use crate::decoder::{self, Defaults, QK_NORMS, attention_type};
use crate::family::{Described, Family};
use crate::rope;

pub const FAMILY: Family = Family::language_model(&["qwen3"], "Qwen3ForCausalLM", read);

pub(super) const QWEN3: Defaults = Defaults { head_dim: Some(128), ..QWEN2 };

pub(super) fn window(config: &Config) -> Option<usize> {
    config
        .nullable_size("sliding_window", Some(4096))
        .filter(|_| config.flag("use_sliding_window", false))
}

fn read(config: &Config) -> Described {
    read_with(config, &QWEN3, window(config))
}

pub(super) fn read_with(config: &Config, usual: &Defaults, window: Option<usize>) -> Described {
    let sizes = usual.biased_blocks(config, false);
    let (positions, rope) = rope::read(config, usual.usual_rope(config, &sizes));
    let attention = SelfAttention::new(&sizes, Some(&rope)).with_head_norm(sizes.norm);
    let first = first_sliding_layer(config, 28);
    let windows = decoder::windows(config, sizes.layers, window, |layer| layer >= first);

    let layer = |number: usize| {
        let attention = attention.with_window(windows[number]);
        pre_norm_layer(
            sizes.norm,
            |x| attention.forward(x),
            |x| x.mlp("mlp", &sizes.mlp, sizes.width),
        )
    };
    let blocks =
        decoder::stack(&sizes, sizes.norm, |number| attention_type(windows[number]), layer);
    decoder::described(usual.decoder(config, positions, blocks), &QK_NORMS)
}
