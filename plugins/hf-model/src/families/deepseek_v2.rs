//! DeepSeek-V2: latent attention, leading dense layers, and then routed experts beside a shared one.

use recipec_sdk::schema::{
    Blocks, ExpertGroups, Experts, Heads, Linear, Mlp, MlpKind, Normalization, Positions, Rope,
    Tensor,
};

use crate::branches::{pre_norm_layer, resized};
use crate::config::Config;
use crate::decoder::{self, Defaults, LLAMA};
use crate::experts;
use crate::family::{Described, Family};
use crate::rope::{self, Usual};

pub const FAMILY: Family = Family::language_model(&["deepseek_v2"], "DeepseekV2ForCausalLM", read);

const DEEPSEEK_V2: Defaults = Defaults { vocab_size: 102_400, ..LLAMA };

pub(super) const LATENTS: [(&str, &str); 6] = [
    ("self_attn.q_a_proj", "attention.query_latent"),
    ("self_attn.q_a_layernorm", "attention.query_latent_norm"),
    ("self_attn.q_b_proj", "attention.query_from_latent"),
    ("self_attn.kv_a_proj_with_mqa", "attention.latent"),
    ("self_attn.kv_a_layernorm", "attention.latent_norm"),
    ("self_attn.kv_b_proj", "attention.key_value"),
];

/// Keys and values come from one narrow latent. Only the end of each head turns, and all heads
/// share that end of the key.
pub(super) struct LatentAttention {
    width: usize,
    heads: Heads,
    bias: bool,
    query_rank: Option<usize>,
    rank: usize,
    unturned_dim: usize,
    value_dim: usize,
    rope: Rope,
}

impl LatentAttention {
    pub fn read(
        config: &Config,
        usual: &Defaults,
        sizes: &Blocks,
        is_interleaved: bool,
    ) -> (Positions, Self) {
        // transformers works it out.
        config.ignore("qk_head_dim");
        let (unturned_dim, rope_dim) =
            (config.count("qk_nope_head_dim", 128), config.count("qk_rope_head_dim", 64));
        let section = config.section(rope::key(config));
        let (positions, mut rope) = rope::read_with(
            config,
            &section,
            Usual { head_dim: rope_dim, ..usual.usual_rope(config, sizes) },
        );
        rope.interleaved = is_interleaved;
        let mut scale = ((unturned_dim + rope_dim) as f64).powf(-0.5);
        if section.text(section.either("type", "rope_type"), "default") != "default" {
            scale *=
                rope::mscale(section.number("factor", 1.0), section.number("mscale_all_dim", 0.0))
                    .powi(2);
        }
        let heads = Heads::from(&sizes.attention).with_scale(scale);
        if heads.kv_heads != heads.heads {
            config.refuse("num_key_value_heads", "it must equal `num_attention_heads`");
        }
        let attention = Self {
            width: sizes.width,
            heads,
            bias: config.flag("attention_bias", false),
            query_rank: config.nullable_size("q_lora_rank", Some(1536)),
            rank: config.size("kv_lora_rank", 512),
            unturned_dim,
            value_dim: config.count("v_head_dim", 128),
            rope,
        };
        (positions, attention)
    }

    pub fn forward<'a>(&self, x: Tensor<'a>) -> Tensor<'a> {
        let (heads, unturned, turned) = (self.heads.heads, self.unturned_dim, self.rope.head_dim);
        // Whatever the config says.
        let norm = Normalization::rms(1e-6);
        let biased = |outputs| Linear::new(outputs).with_bias(self.bias);
        let queries = match self.query_rank {
            None => x.linear("attention.query", heads * (unturned + turned)),
            Some(rank) => x
                .linear("attention.query_latent", biased(rank))
                .norm("attention.query_latent_norm", norm)
                .linear("attention.query_from_latent", heads * (unturned + turned)),
        };
        let [queries, query_ends] = queries.split(heads, [unturned, turned]);
        let queries = queries.join(heads, &[query_ends.rope(&self.rope)]);

        let [latent, key_end] =
            x.linear("attention.latent", biased(self.rank + turned)).split(1, [self.rank, turned]);
        let both = latent
            .norm("attention.latent_norm", norm)
            .linear("attention.key_value", heads * (unturned + self.value_dim));
        let [keys, values] = both.split(heads, [unturned, self.value_dim]);
        let keys = keys.join(heads, &[key_end.rope(&self.rope).repeat(heads)]);
        let mixed = queries.attention("attention", keys, values, self.heads);
        mixed.linear("attention.output", Linear::residual(self.width).with_bias(self.bias))
    }
}

/// The MLPs of a DeepSeek-like model.
pub(super) struct Mixture {
    dense_layers: usize,
    routed: Mlp,
    shared: Mlp,
}

impl Mixture {
    /// The defaults are of the dense layers, an expert's inner width and the shared experts.
    pub fn read(
        config: &Config,
        sizes: &Blocks,
        routing: Experts,
        [dense_layers, ffn, shared]: [usize; 3],
    ) -> Self {
        config.require("moe_layer_freq", 1);
        let ffn = config.size("moe_intermediate_size", ffn);
        Self {
            dense_layers: config.count("first_k_dense_replace", dense_layers),
            routed: experts::routed(&sizes.mlp, ffn, routing),
            shared: resized(
                &sizes.mlp,
                ffn.saturating_mul(config.size("n_shared_experts", shared)),
            ),
        }
    }

    pub fn stack(
        &self,
        sizes: &Blocks,
        attention: impl for<'a> Fn(Tensor<'a>) -> Tensor<'a>,
    ) -> Blocks {
        let is_dense = |number| number < self.dense_layers;
        let layer = |number| {
            pre_norm_layer(sizes.norm, &attention, |x| match is_dense(number) {
                true => x.mlp("mlp", &sizes.mlp, sizes.width),
                false => {
                    x.mlp("mlp", &self.routed, sizes.width)
                        + x.mlp("shared_expert", &self.shared, sizes.width)
                }
            })
        };
        decoder::stack(
            sizes,
            sizes.norm,
            |number| if is_dense(number) { "dense" } else { "sparse" },
            layer,
        )
    }

    pub fn add_rules(described: &mut Described) {
        experts::add_rules(described, "model.layers.{n}.mlp", MlpKind::Gated);
        described
            .stored
            .tensors
            .extend(experts::shared_rules("model.layers.{n}.mlp.shared_experts"));
    }
}

fn routing(config: &Config) -> Experts {
    // transformers has no balancing loss for it.
    config.ignore("output_router_logits aux_loss_alpha seq_aux ep_size");
    config.require("scoring_func", "softmax");
    // The model's own code would heed it, and transformers does not.
    config.require("norm_topk_prob", false);
    let count = config.size(config.either("n_routed_experts", "num_experts"), 64);
    let mut experts = Experts::new(count, config.size("num_experts_per_tok", 0));
    experts.scale = Some(config.number("routed_scaling_factor", 1.0));
    let groups = ExpertGroups::new(config.size("n_group", 1), config.size("topk_group", 1), 1);
    match config.text("topk_method", "greedy") {
        "greedy" => {}
        "group_limited_greedy" => experts.groups = Some(groups),
        _ => config.refuse("topk_method", "it must be greedy or group_limited_greedy"),
    }
    experts
}

fn read(config: &Config) -> Described {
    let mut sizes = DEEPSEEK_V2.blocks(config);
    sizes.mlp.bias = config.flag("mlp_bias", false);
    let (positions, attention) = LatentAttention::read(config, &DEEPSEEK_V2, &sizes, true);
    let blocks = Mixture::read(config, &sizes, routing(config), [0, 1407, 2])
        .stack(&sizes, |x| attention.forward(x));
    let mut described =
        decoder::described(DEEPSEEK_V2.decoder(config, positions, blocks), &LATENTS);
    Mixture::add_rules(&mut described);
    described
}
