//! GPT-2.

use recipec_sdk::ExportRequest;
use recipec_sdk::schema::{
    Activation, Attention, Blocks, Decoder, Export, Mlp, MlpKind, Model, Norm, NormKind, Positions,
    TensorRule,
};
use serde_json::{Value, json};

use crate::config::{Config, activation_name};
use crate::family::{Described, Family};
use crate::tensors::{renames, rules};

pub const FAMILY: Family =
    Family { write, complete, ..Family::new(&["gpt2"], Some("GPT2LMHeadModel"), read) };

/// For other heads, for half precision, and from before transformers.
const INERT: &str = "summary_activation summary_first_dropout summary_proj_to_labels summary_type summary_use_proj \
    reorder_and_upcast_attn n_ctx n_vocab n_special predict_special_tokens";

fn tensors() -> Vec<TensorRule> {
    let stored = "transformer.h.{n}.";
    let own = "decoder.blocks.{n}.";
    let joined = ["query", "key", "value"].map(|part| format!("{own}attention.{part}"));
    let projections =
        [("attn.c_proj", "attention.output"), ("mlp.c_fc", "mlp.up"), ("mlp.c_proj", "mlp.down")];
    let mut tensors = vec![TensorRule::new(format!("{stored}attn.c_attn"), joined.into())];
    tensors.extend(rules(stored, own, &projections));
    tensors.iter_mut().for_each(|rule| rule.transposed = true);
    tensors.extend(rules(stored, own, &[("ln_1", "attention_norm"), ("ln_2", "mlp_norm")]));
    tensors.extend(rules(
        "transformer.",
        "decoder.",
        &[("wte", "embedding"), ("wpe", "positions"), ("ln_f", "final_norm")],
    ));
    tensors.extend(rules("", "decoder.", &[("lm_head", "head")]));
    tensors
}

fn read(config: &Config) -> Described {
    config.require("scale_attn_weights", true);
    config.require("scale_attn_by_inverse_layer_idx", false);
    config.require("add_cross_attention", false);
    config.require("is_causal", true);
    config.ignore(INERT);
    let width = config.size(config.either("n_embd", "hidden_size"), 768);
    let heads = config.size(config.either("n_head", "num_attention_heads"), 12);
    let layers = config.size(config.either("n_layer", "num_hidden_layers"), 12);
    let max_len = config.size(config.either("n_positions", "max_position_embeddings"), 1024);
    let mut norm = Norm::new(NormKind::Layer, config.number("layer_norm_epsilon", 1e-5));
    let mut attention = Attention::new(heads, heads, width / heads);
    let activation = config.activation("activation_function", Activation::GeluTanh);
    let mut mlp = Mlp::new(MlpKind::Plain, config.size("n_inner", 4 * width), activation);
    norm.bias = true;
    attention.qkv_bias = true;
    attention.output_bias = true;
    mlp.bias = true;
    attention.dropout = config.number("attn_pdrop", 0.1);
    let mut blocks = Blocks::new(layers, width, norm, attention, mlp);
    blocks.residual_dropout = config.number("resid_pdrop", 0.1);

    let positions = Positions::learned(max_len);
    let mut decoder = Decoder::new(config.size("vocab_size", 50257), positions, blocks);
    decoder.embedding_dropout = config.number("embd_pdrop", 0.1);
    decoder.tied_head = config.flag("tie_word_embeddings", true);

    let Described { mut parts, mut stored, export, .. } = Described::default();
    parts.decoder = Some(decoder);
    stored.tensors = tensors();
    // The first GPT-2 files were saved without the head, and so without a prefix.
    stored.renames =
        renames([["transformer.", "transformer."], ["lm_head.", "lm_head."], ["", "transformer."]]);
    stored.ignore = ["*.attn.bias", "*.attn.masked_bias", "lm_head"].map(str::to_owned).into();
    Described::new(parts, stored, export)
}

fn write(Model { decoder, .. }: &Model) -> Option<Value> {
    let Positions::Learned { max_len, .. } = decoder.positions else { return None };
    let Blocks { layers, width, norm, attention, mlp, residual_dropout, .. } = &decoder.blocks;
    Some(json!({
        "vocab_size": decoder.vocab_size,
        "n_positions": max_len,
        // llama.cpp reads the length from here.
        "n_ctx": max_len,
        "n_embd": width,
        "n_layer": layers,
        "n_head": attention.heads,
        "n_inner": mlp.ffn,
        "activation_function": activation_name(mlp.activation)?,
        "layer_norm_epsilon": norm.eps,
        "embd_pdrop": decoder.embedding_dropout,
        "attn_pdrop": attention.dropout,
        "resid_pdrop": residual_dropout,
        "tie_word_embeddings": decoder.tied_head,
    }))
}

fn complete(request: &ExportRequest, config: &mut Value, _: &mut Export) -> Option<()> {
    if let Some(id) = request.tokenizer.special.pad {
        config["pad_token_id"] = id.into();
    }
    Some(())
}
