//! Phi-3 and Phi-4: Llama with joined projections, and often LongRoPE on a part of each head.

use recipec_sdk::schema::{Blocks, Linear, Node, nodes};

use crate::branches::SelfAttention;
use crate::config::Config;
use crate::decoder::{self, Defaults, LLAMA};
use crate::family::{Described, Family};
use crate::rope::{self, Usual};

pub const FAMILY: Family = Family::language_model(&["phi3"], "Phi3ForCausalLM", read);

const PHI3: Defaults = Defaults {
    vocab_size: 32_064,
    width: 3072,
    ffn: 8192,
    eps: 1e-5,
    max_len: 4096,
    padding_id: Some(32_000),
    ..LLAMA
};

const JOINED: [(&str, &str); 2] =
    [("self_attn.qkv_proj", "attention.query_key_value"), ("mlp.gate_up_proj", "mlp.gate_up")];

fn layer(
    Blocks { width, norm, mlp, .. }: &Blocks,
    attention: &SelfAttention,
    dropout: f64,
) -> Vec<Node> {
    let sizes = &attention.sizes;
    let widths = [sizes.heads, sizes.kv_heads, sizes.kv_heads].map(|heads| heads * sizes.head_dim);
    nodes(|x| {
        let joined = x
            .norm("attention_norm", *norm)
            .linear("attention.query_key_value", widths.iter().sum::<usize>());
        let [q, k, v] = joined.split(1, widths);
        let mixed = attention.placed(q, "query").attention(
            "attention",
            attention.placed(k, "key"),
            v,
            attention.heads,
        );
        let x = x + attention.output(mixed).dropout("attention.dropout", dropout);

        let [gate, up] =
            x.norm("mlp_norm", *norm).linear("mlp.gate_up", 2 * mlp.ffn).split(1, [mlp.ffn; 2]);
        let branch =
            (gate.activation(mlp.activation) * up).linear("mlp.down", Linear::residual(*width));
        x + branch.dropout("mlp.dropout", dropout)
    })
}

fn read(config: &Config) -> Described {
    // transformers reads none of these.
    config.ignore("embd_pdrop full_attn_mod interpolate_factor");
    config.require("lm_head_bias", false);
    let sizes = PHI3.blocks(config);
    let usual = PHI3.usual_rope(config, &sizes).partial(1.0);
    let (positions, rope) = rope::read(
        config,
        Usual { original_len: Some(4096), longrope_aliases: &["su", "yarn"], ..usual },
    );
    let attention =
        SelfAttention::new(&sizes, Some(&rope)).with_window(config.optional_size("sliding_window"));
    let dropout = config.number("resid_pdrop", 0.0);
    let blocks =
        decoder::stack(&sizes, sizes.norm, |_| "layer", |_| layer(&sizes, &attention, dropout));
    decoder::described(PHI3.decoder(config, positions, blocks), &JOINED)
}
