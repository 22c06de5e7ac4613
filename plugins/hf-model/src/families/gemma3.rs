//! Gemma 3's text model: Gemma 2 with a norm on each head of the queries and keys. Five layers in six
//! have a window, and a RoPE of their own.

use super::gemma2::{self, GEMMA2, SANDWICH};
use crate::branches::SelfAttention;
use crate::config::Config;
use crate::decoder::{self, Defaults, QK_NORMS};
use crate::family::{Described, Family};
use crate::rope;

pub const FAMILY: Family = Family::language_model(&["gemma3_text"], "Gemma3ForCausalLM", read);

const GEMMA3: Defaults =
    Defaults { vocab_size: 262_208, max_len: 131_072, rope_base: 1e6, ..GEMMA2 };

fn read(config: &Config) -> Described {
    // transformers never passes it on.
    config.ignore("attn_logit_softcapping");
    let sizes = gemma2::sizes(config, &GEMMA3);
    let usual = GEMMA3.usual_rope(config, &sizes);
    let [full, sliding] =
        rope::by_layer_type(config, usual, config.number("rope_local_base_freq", 1e4));
    let (positions, full) = rope::shared(full, usual.max_len);
    let window = config.nullable_size("sliding_window", Some(4096));
    let period = config.size("sliding_window_pattern", 6);
    let windows = decoder::windows(config, sizes.layers, window, |layer| (layer + 1) % period != 0);

    let blocks = gemma2::stack(&sizes, &windows, |window| {
        let rope = if window.is_some() { &sliding } else { &full };
        SelfAttention::new(&sizes, Some(rope))
            .with_head_norm(gemma2::norm(&sizes))
            .with_window(window)
    });
    let mut decoder = GEMMA3.decoder(config, positions, blocks);
    decoder.logit_softcap = config.optional_number("final_logit_softcapping");
    decoder::described(decoder, &[&SANDWICH[..], &QK_NORMS].concat())
}
