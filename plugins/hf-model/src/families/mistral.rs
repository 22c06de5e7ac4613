//! Mistral: Llama with a sliding window.

use recipec_sdk::schema::Model;
use serde_json::{Value, json};

use crate::config::Config;
use crate::decoder::{self, Defaults, LLAMA};
use crate::family::{Described, Family};

pub const FAMILY: Family =
    Family { write, ..Family::language_model(&["mistral"], "MistralForCausalLM", read) };

pub(super) const MISTRAL: Defaults =
    Defaults { ffn: 14_336, kv_heads: Some(8), max_len: 131_072, ..LLAMA };

fn read(config: &Config) -> Described {
    let mut blocks = MISTRAL.blocks(config);
    blocks.attention.window = decoder::common_window(config, blocks.layers, |_| true);
    MISTRAL.described(config, blocks)
}

fn write(model: &Model) -> Option<Value> {
    decoder::written(model, json!({ "sliding_window": model.decoder.blocks.attention.window }))
}
