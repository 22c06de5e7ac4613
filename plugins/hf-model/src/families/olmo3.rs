//! OLMo 3: OLMo 2 with a window, and a RoPE of their own, in three layers of four.

use super::olmo2::{self, NORMS, OLMO2};
use crate::branches::SelfAttention;
use crate::config::Config;
use crate::decoder::{self, Defaults, attention_type};
use crate::family::{Described, Family};
use crate::rope;

pub const FAMILY: Family = Family::language_model(&["olmo3"], "Olmo3ForCausalLM", read);

const OLMO3: Defaults = Defaults { rope_base: 5e5, ..OLMO2 };

fn read(config: &Config) -> Described {
    let sizes = OLMO3.biased_blocks(config, false);
    let usual = OLMO3.usual_rope(config, &sizes);
    // transformers 5 gives `rope_theta` to the full layers alone.
    let [full, sliding] = rope::by_layer_type(config, usual, OLMO3.rope_base);
    let (positions, full) = rope::shared(full, usual.max_len);
    let window = config.nullable_size("sliding_window", Some(4096));
    let windows = decoder::windows(config, sizes.layers, window, |layer| (layer + 1) % 4 != 0);

    let layer = |number: usize| {
        let rope = if windows[number].is_some() { &sliding } else { &full };
        olmo2::layer(&sizes, SelfAttention::new(&sizes, Some(rope)).with_window(windows[number]))
    };
    let blocks =
        decoder::stack(&sizes, sizes.norm, |number| attention_type(windows[number]), layer);
    decoder::described(OLMO3.decoder(config, positions, blocks), &NORMS)
}
