//! Qwen2: Llama with biases on queries, keys and values.

use recipec_sdk::schema::{Blocks, Model};
use serde_json::{Value, json};

use crate::config::Config;
use crate::decoder::{self, Defaults, LLAMA};
use crate::family::{Described, Family};

pub const FAMILY: Family =
    Family { write, ..Family::language_model(&["qwen2"], "Qwen2ForCausalLM", read) };

pub(super) const QWEN2: Defaults =
    Defaults { vocab_size: 151_936, ffn: 22_016, kv_heads: Some(32), max_len: 32_768, ..LLAMA };

/// The first layer with a window, if the config does not list the layers' types.
pub(super) fn first_sliding_layer(config: &Config, usual: usize) -> usize {
    config.count("max_window_layers", usual)
}

pub(super) fn blocks(config: &Config, usual: &Defaults, first_sliding: usize) -> Blocks {
    let mut blocks = usual.blocks(config);
    blocks.attention.qkv_bias = true;
    if config.flag("use_sliding_window", false) {
        let first = first_sliding_layer(config, first_sliding);
        blocks.attention.window =
            decoder::common_window(config, blocks.layers, |layer| layer >= first);
    }
    blocks
}

fn read(config: &Config) -> Described {
    QWEN2.described(config, blocks(config, &QWEN2, 28))
}

fn write(model: &Model) -> Option<Value> {
    let window = model.decoder.blocks.attention.window;
    let own = json!({ "use_sliding_window": window.is_some(), "sliding_window": window, "max_window_layers": 0 });
    decoder::written(model, own)
}
