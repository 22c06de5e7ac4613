"""A small config of each language family, and more for the options that real configs use.

They are spelled as published configs are, and leave out the keys that those leave out.
"""

from typing import Any

Config = dict[str, Any]

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
SIZES = {
    "vocab_size": 128,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 256,
    "pad_token_id": 5,
}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32}
LONGROPE = {"short_factor": [1.0, 1.1, 1.3, 1.6], "long_factor": [1.2, 2.0, 3.5, 9.0]}
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 8}
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.3}
LATENT = {
    **ROUTED,
    "num_key_value_heads": 2,
    "kv_lora_rank": 8,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 8,
    "v_head_dim": 8,
    "n_routed_experts": 8,
    "first_k_dense_replace": 1,
}
DELTA = {
    "head_dim": 16,
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
}
SHARED = {**ROUTED, "num_experts": 4, "shared_expert_intermediate_size": 12}
MAMBA = {
    "head_dim": 8,
    "mamba_num_heads": 4,
    "mamba_head_dim": 6,
    "n_groups": 2,
    "ssm_state_size": 8,
    "n_routed_experts": 4,
    "moe_shared_expert_intermediate_size": 12,
    **ROUTED,
}
GEMMA = {"head_dim": 8, "sliding_window": 7, "query_pre_attn_scalar": 6}
GEMMA4 = {"head_dim": 8, "global_head_dim": 16, "sliding_window": 7}
TOWER = {
    "hidden_size": 16,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def text(model_type: str, *options: Config, without: str = "", **more: object) -> Config:
    config = {"model_type": model_type, **SIZES}
    for each in (*options, more):
        config |= each
    return {key: value for key, value in config.items() if key not in without.split()}


CASES: dict[str, Config] = {
    "llama-yarn": text("llama", rope_scaling={**YARN, "beta_fast": 4, "attention_factor": 1.1}),
    "llama-longrope": text(
        "llama",
        rope_scaling={"type": "longrope", "original_max_position_embeddings": 12, **LONGROPE},
    ),
    "qwen3": text(
        "qwen3",
        head_dim=16,
        rope_scaling=YARN,
        use_sliding_window=True,
        sliding_window=7,
        max_window_layers=1,
    ),
    "qwen3_moe": text(
        "qwen3_moe",
        ROUTED,
        num_experts=4,
        head_dim=16,
        norm_topk_prob=True,
        router_aux_loss_coef=0.3,
    ),
    "qwen3_moe-balanced": text(
        "qwen3_moe",
        ROUTED,
        BALANCED,
        num_local_experts=4,
        num_hidden_layers=4,
        decoder_sparse_step=2,
        mlp_only_layers=[3],
        use_sliding_window=True,
        sliding_window=7,
        attention_bias=True,
    ),
    "gemma2": text("gemma2", GEMMA, attn_logit_softcapping=2.0, final_logit_softcapping=3.0),
    "gemma2-usual-caps": text(
        "gemma2", GEMMA, rope_scaling={"type": "linear", "factor": 3.0}, hidden_act="gelu"
    ),
    "gemma3_text": text(
        "gemma3_text",
        GEMMA,
        sliding_window_pattern=2,
        rope_local_base_freq=50,
        rope_scaling=YARN,
        final_logit_softcapping=3.0,
    ),
    "phi3": text(
        "phi3",
        original_max_position_embeddings=12,
        rope_scaling={"type": "su", **LONGROPE},
        sliding_window=7,
    ),
    "phi3-partial": text(
        "phi3",
        hidden_size=32,
        partial_rotary_factor=0.5,
        tie_word_embeddings=True,
        original_max_position_embeddings=128,
        rope_scaling={"type": "longrope", **LONGROPE},
        without="num_key_value_heads",
    ),
    "ministral3": text(
        "ministral3",
        head_dim=16,
        rope_parameters={
            **YARN,
            "original_max_position_embeddings": 6,
            "rope_theta": 1e3,
            "mscale": 1.0,
            "mscale_all_dim": 0.5,
            "llama_4_scaling_beta": 0.4,
        },
    ),
    "ministral3-usual-rope": text("ministral3", head_dim=16, sliding_window=7),
    "olmo2": text("olmo2", attention_bias=True, rope_theta=500),
    "olmo3": text(
        "olmo3",
        num_hidden_layers=4,
        sliding_window=7,
        rope_theta=500_000,
        rope_scaling={**YARN, "attention_factor": 1.2},
    ),
    "smollm3": text("smollm3", num_hidden_layers=4, mlp_bias=True),
    "smollm3-listed": text(
        "smollm3", no_rope_layers=[0, 1], use_sliding_window=True, sliding_window=7
    ),
    "gpt_neox": text(
        "gpt_neox", hidden_size=32, rotary_emb_base=100, without="num_key_value_heads"
    ),
    "gpt_neox-sequential": text(
        "gpt_neox",
        use_parallel_residual=False,
        rotary_pct=0.5,
        attention_bias=False,
        rope_scaling={"type": "linear", "factor": 2.0},
        without="num_key_value_heads",
    ),
    "gemma4_text": text(
        "gemma4_text",
        GEMMA4,
        num_hidden_layers=4,
        layer_types=[SLIDING, FULL, SLIDING, FULL],
        num_kv_shared_layers=2,
        use_double_wide_mlp=True,
        # The norm after a much narrower branch would magnify rounding to the bound, in PyTorch too.
        hidden_size_per_layer_input=32,
        vocab_size_per_layer_input=128,
        final_logit_softcapping=3.0,
    ),
    "gemma4_text-experts": text(
        "gemma4_text",
        GEMMA4,
        num_key_value_heads=2,
        attention_k_eq_v=True,
        num_global_key_value_heads=1,
        hidden_size_per_layer_input=0,
        enable_moe_block=True,
        num_experts=4,
        top_k_experts=2,
        moe_intermediate_size=8,
    ),
    "gpt_oss": text(
        "gpt_oss",
        head_dim=8,
        sliding_window=7,
        num_local_experts=4,
        num_experts_per_tok=2,
        intermediate_size=8,
        swiglu_limit=1.0,
        router_aux_loss_coef=0.9,
    ),
    "gpt_oss-balanced": text(
        "gpt_oss",
        BALANCED,
        head_dim=8,
        sliding_window=7,
        num_local_experts=4,
        num_experts_per_tok=2,
        rope_scaling={**YARN, "truncate": False},
    ),
    "deepseek_v2": text(
        "deepseek_v2",
        LATENT,
        q_lora_rank=None,
        rope_scaling={**YARN, "mscale": 0.707, "mscale_all_dim": 0.707},
    ),
    "deepseek_v2-groups": text(
        "deepseek_v2",
        LATENT,
        q_lora_rank=6,
        topk_method="group_limited_greedy",
        n_group=4,
        topk_group=2,
        num_experts_per_tok=3,
        routed_scaling_factor=4.0,
        attention_bias=True,
        mlp_bias=True,
    ),
    "deepseek_v3": text(
        "deepseek_v3",
        LATENT,
        q_lora_rank=6,
        n_group=2,
        topk_group=1,
        rope_scaling={**YARN, "mscale": 1.0, "mscale_all_dim": 1.0},
    ),
    "deepseek_v3-halves": text(
        "deepseek_v3",
        LATENT,
        q_lora_rank=None,
        n_group=1,
        topk_group=1,
        rope_interleave=False,
        norm_topk_prob=False,
        n_shared_experts=2,
    ),
    "glm4_moe": text(
        "glm4_moe",
        ROUTED,
        n_routed_experts=4,
        head_dim=16,
        attention_bias=True,
        use_qk_norm=True,
        routed_scaling_factor=2.5,
    ),
    "glm4_moe-air": text(
        "glm4_moe", ROUTED, n_routed_experts=4, partial_rotary_factor=1.0, first_k_dense_replace=0
    ),
    "qwen3_5_text": text("qwen3_5_text", DELTA),
    "qwen3_5_moe_text": text(
        "qwen3_5_moe_text",
        DELTA,
        SHARED,
        BALANCED,
        without="intermediate_size",
        rope_parameters={**YARN, "partial_rotary_factor": 0.5},
    ),
    "qwen3_next": text(
        "qwen3_next",
        DELTA,
        SHARED,
        mlp_only_layers=[1],
        norm_topk_prob=False,
        linear_conv_kernel_dim=3,
    ),
    "lfm2": text(
        "lfm2",
        full_attn_idxs=[1],
        block_ff_dim=50,
        block_multiple_of=8,
        block_ffn_dim_multiplier=0.9,
        without="intermediate_size",
    ),
    "lfm2-listed": text(
        "lfm2",
        layer_types=["conv", FULL],
        conv_bias=True,
        conv_L_cache=4,
        block_auto_adjust_ff_dim=False,
        tie_embedding=False,
    ),
    "nemotron_h": text(
        "nemotron_h",
        MAMBA,
        num_hidden_layers=4,
        hybrid_override_pattern="M*E-",
        routed_scaling_factor=2.5,
        time_step_limit=[0.0, float("inf")],
    ),
    "nemotron_h-latent": text(
        "nemotron_h",
        MAMBA,
        layers_block_type=["mamba", "moe"],
        moe_latent_size=8,
        use_bias=True,
        mlp_bias=True,
        use_conv_bias=False,
    ),
}


def multimodal(model_type: str, language: str, tower: Config, **more: object) -> Config:
    return {
        "model_type": model_type,
        "text_config": CASES[language],
        "vision_config": tower,
        **more,
    }


QWEN_TOWER = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 8,
    "num_heads": 2,
    "out_hidden_size": 16,
    "patch_size": 2,
    "num_position_embeddings": 4,
}
MROPE = {
    "rope_parameters": {
        "rope_type": "default",
        "mrope_section": [1, 1, 0],
        "mrope_interleaved": True,
    }
}
CASES["gemma3_text-linear"] = text(
    "gemma3_text",
    GEMMA,
    sliding_window_pattern=2,
    rope_scaling={"rope_type": "linear", "factor": 8.0},
)
CASES |= {
    "gemma3": multimodal(
        "gemma3",
        "gemma3_text-linear",
        {**TOWER, "model_type": "siglip_vision_model", "image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
    ),
    "mistral3": multimodal(
        "mistral3",
        "ministral3",
        {**TOWER, "model_type": "pixtral", "head_dim": 8, "image_size": 8, "patch_size": 4},
        tie_word_embeddings=False,
        image_token_index=127,
    ),
    "gemma4": multimodal(
        "gemma4",
        "gemma4_text",
        {
            **TOWER,
            "num_key_value_heads": 2,
            "head_dim": 8,
            "patch_size": 2,
            "position_embedding_size": 4,
        },
    ),
    "llava": multimodal(
        "llava",
        "qwen3",
        {**TOWER, "model_type": "siglip_vision_model", "image_size": 8, "patch_size": 4},
        image_token_index=127,
    ),
    "idefics3": multimodal(
        "idefics3",
        "llama-yarn",
        {**TOWER, "image_size": 8, "patch_size": 4},
        image_token_id=127,
        pad_token_id=5,
    ),
    "qwen3_5": multimodal(
        "qwen3_5",
        "qwen3_5_text",
        QWEN_TOWER,
        tie_word_embeddings=True,
        text_config=CASES["qwen3_5_text"] | MROPE,
    ),
    "qwen3_5_moe": multimodal("qwen3_5_moe", "qwen3_5_moe_text", QWEN_TOWER),
}
CASES |= {
    "qwen2_vl": text(
        "qwen2_vl",
        rope_scaling={"type": "mrope", "mrope_section": [2, 1, 1]},
        vision_config={"depth": 1, "embed_dim": 16, "num_heads": 2, "hidden_size": 16},
    ),
    "qwen3_vl": {
        "model_type": "qwen3_vl",
        "text_config": text("qwen3_vl_text", MROPE, head_dim=8),
        "vision_config": QWEN_TOWER | {"deepstack_visual_indexes": [0]},
    },
}
