//! Llama.

use recipec_sdk::schema::Model;
use serde_json::{Value, json};

use crate::config::Config;
use crate::decoder::{self, LLAMA};
use crate::family::{Described, Family};

pub const FAMILY: Family =
    Family { write, ..Family::language_model(&["llama"], "LlamaForCausalLM", read) };

fn read(config: &Config) -> Described {
    let mut blocks = LLAMA.biased_blocks(config, false);
    blocks.mlp.bias = config.flag("mlp_bias", false);
    let max_len = LLAMA.max_len(config);
    if config.size("sliding_window", max_len) < max_len {
        let hint = "transformers' Llama heeds it in generation alone; remove it, or make the model a `mistral`";
        config.refuse("sliding_window", hint);
    }
    LLAMA.described(config, blocks)
}

fn write(model: &Model) -> Option<Value> {
    let blocks = &model.decoder.blocks;
    decoder::written(
        model,
        json!({ "attention_bias": blocks.attention.qkv_bias, "mlp_bias": blocks.mlp.bias }),
    )
}
