//! Qwen3: Llama with a norm on each head of the queries and keys, and a window in some layers.

use recipec_sdk::schema::{Blocks, Heads, Linear, Node, Normalization, Rope, nodes};

use super::qwen2::{QWEN2, first_sliding_layer};
use crate::config::Config;
use crate::decoder::{self, Defaults, FULL, SLIDING, layer_rules};
use crate::family::{Described, Family};

pub const FAMILY: Family = Family::language_model(&["qwen3"], "Qwen3ForCausalLM", read);

const QWEN3: Defaults = Defaults { head_dim: Some(128), ..QWEN2 };

const HEAD_NORMS: [(&str, &str); 2] =
    [("self_attn.q_norm", "attention.query_norm"), ("self_attn.k_norm", "attention.key_norm")];

fn layer(Blocks { width, norm, attention, mlp, .. }: &Blocks, window: Option<usize>) -> Vec<Node> {
    let head_norm = Normalization::from(*norm).per_head(attention.head_dim);
    let rope = Rope::new(attention.head_dim);
    let heads = Heads::from(attention).with_window(window);
    let output = Linear::residual(*width).with_bias(attention.output_bias);
    nodes(|x| {
        let normed = x.norm("attention_norm", *norm);
        let q = normed.queries("attention", attention).norm("attention.query_norm", head_norm);
        let k = normed.keys("attention", attention).norm("attention.key_norm", head_norm);
        let v = normed.values("attention", attention);
        let mixed = q.rope(rope).attention("attention", k.rope(rope), v, heads);
        let x = x + mixed.linear("attention.output", output).dropout("attention.dropout", 0.0);

        let branch = x.norm("mlp_norm", *norm).mlp("mlp", mlp, *width);
        x + branch.dropout("mlp.dropout", 0.0)
    })
}

fn read(config: &Config) -> Described {
    let mut sizes = QWEN3.blocks(config);
    sizes.attention.qkv_bias = config.flag("attention_bias", false);
    sizes.attention.output_bias = sizes.attention.qkv_bias;

    let window = config.nullable_size("sliding_window", Some(4096));
    let window = window.filter(|_| config.flag("use_sliding_window", false));
    let first = first_sliding_layer(config);
    let order =
        decoder::layer_types(config, sizes.layers, |layer| window.is_some() && layer >= first);
    if window.is_none() && order.contains(&SLIDING) {
        config.refuse(
            "layer_types",
            "a sliding layer needs `use_sliding_window` and a `sliding_window`",
        );
    }
    let of_kind = |kind: &str| layer(&sizes, window.filter(|_| kind != FULL));
    let graph = decoder::graph(&order, of_kind, sizes.norm);

    let mut described = QWEN3.described(config, Blocks::of_graph(sizes.layers, sizes.width, graph));
    described.stored.tensors.extend(layer_rules(&HEAD_NORMS));
    described
}
