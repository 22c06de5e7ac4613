//! OLMo 2. Branches are normed only on their way out, and queries and keys across all their heads.

use recipec_sdk::schema::{Blocks, Node, nodes};

use crate::branches::{SelfAttention, joined};
use crate::config::Config;
use crate::decoder::{self, Defaults, LLAMA, QK_NORMS};
use crate::family::{Described, Family};
use crate::rope;

pub const FAMILY: Family = Family::language_model(&["olmo2"], "Olmo2ForCausalLM", read);

pub(super) const OLMO2: Defaults =
    Defaults { vocab_size: 50_304, eps: 1e-5, padding_id: Some(1), ..LLAMA };

pub(super) const NORMS: [(&str, &str); 4] = [
    ("post_attention_layernorm", "attention_output_norm"),
    ("post_feedforward_layernorm", "mlp_output_norm"),
    QK_NORMS[0],
    QK_NORMS[1],
];

pub(super) fn layer(
    Blocks { width, norm, mlp, .. }: &Blocks,
    attention: SelfAttention,
) -> Vec<Node> {
    let attention = SelfAttention { qk_norm: Some((*norm).into()), ..attention };
    nodes(|x| {
        let x = joined(x, "attention", attention.forward(x).norm("attention_output_norm", *norm));
        joined(x, "mlp", x.mlp("mlp", mlp, *width).norm("mlp_output_norm", *norm))
    })
}

fn read(config: &Config) -> Described {
    let sizes = OLMO2.biased_blocks(config, false);
    let (positions, rope) = rope::read(config, OLMO2.usual_rope(config, &sizes));
    let blocks = decoder::stack(
        &sizes,
        sizes.norm,
        |_| "layer",
        |_| layer(&sizes, SelfAttention::new(&sizes, Some(&rope))),
    );
    decoder::described(OLMO2.decoder(config, positions, blocks), &NORMS)
}
