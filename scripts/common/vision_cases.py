"""A small config of each vision-language family, with its processor's settings.

They are spelled as published files are, which mostly means as transformers 4 wrote them.
"""

from dataclasses import dataclass, field

from family_cases import CASES as TEXT
from family_cases import ROUTED, Config, text

VOCABULARY = 320
# Tokens whose ids the configs state. The bytes come after them.
TOKENS = ["<bos>", "<eos>", "<end>", "<unused>", "<video>", "<pad>"]
IMAGE_ID = len(TOKENS)


@dataclass(frozen=True)
class Case:
    config: Config
    image_processor: Config
    processor: Config
    # The first takes a picture's rows.
    tokens: list[str]
    # What the chat template writes for a picture.
    marker: str
    # A cap that changes the pictures, if there is one.
    max_pixels: int | None
    tokenizer: Config = field(default_factory=dict)
    # The name of a published chat template.
    template: str | None = None


def language(config: Config, **more: object) -> Config:
    sizes = {"vocab_size": VOCABULARY, "max_position_embeddings": 2048}
    if "vocab_size_per_layer_input" in config:
        sizes["vocab_size_per_layer_input"] = VOCABULARY
    return config | sizes | more


TOWER = {
    "hidden_size": 16,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": 4,
}
QWEN_TOWER = {"depth": 3, "num_heads": 2, "patch_size": 4, "spatial_merge_size": 2}
QWEN3_TOWER = QWEN_TOWER | {
    "hidden_size": 16,
    "intermediate_size": 12,
    "out_hidden_size": 16,
    "num_position_embeddings": 25,
}
QWEN2_TEXT = language(text("", rope_theta=100.0, sliding_window=4, use_sliding_window=False))
MROPE = {"rope_scaling": {"type": "mrope", "mrope_section": [1, 2, 1]}}
INTERLEAVED = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [4, 2, 2]}
QWEN3_TEXT = {"head_dim": 16, "rope_theta": 100.0, "rope_scaling": INTERLEAVED}
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def qwen(config: Config, processor: str, template: str | None = None, **budget: object) -> Case:
    ids = {"image_token_id": IMAGE_ID, "video_token_id": 4, "vision_start_token_id": IMAGE_ID + 1}
    settings = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4, "merge_size": 2}
    budget = budget or {"size": {"shortest_edge": 1024, "longest_edge": 1800}, **HALVES}
    return Case(
        config | ids,
        settings | {"temporal_patch_size": 2, "processor_class": processor} | budget,
        {},
        ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"],
        "<|vision_start|><|image_pad|><|vision_end|>",
        600,
        template=template,
    )


def qwen3(model_type: str, text_config: Config, tower: Config, **more: object) -> Case:
    config = {"model_type": model_type, "text_config": text_config, **more}
    template = "qwen3_vl" if model_type == "qwen3_vl" else None
    return qwen(config | {"vision_config": QWEN3_TOWER | tower}, "Qwen3VLProcessor", template)


def qwen3_5(model_type: str, **more: object) -> Case:
    rope = INTERLEAVED | {"rope_theta": 100.0, "partial_rotary_factor": 0.75}
    text_config = language(TEXT[f"{model_type}_text"], rope_parameters=rope)
    text_config.pop("output_router_logits", None)
    return qwen3(model_type, text_config, {"deepstack_visual_indexes": []}, **more)


def gemma4(text_config: Config, **tower: object) -> Case:
    rope = {"rope_theta": 100.0, "rope_type": "default"}
    own = {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 2, "rope_parameters": rope}
    sizes = {"patch_size": 2, "pooling_kernel_size": 3}
    tokens = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
    tokens |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
    return Case(
        {
            "model_type": "gemma4",
            "text_config": text_config,
            "vision_config": TOWER | own | {"position_embedding_size": 420} | tower,
            "image_token_id": IMAGE_ID,
        },
        {"image_processor_type": "Gemma4ImageProcessor", "max_soft_tokens": 140, **sizes},
        {
            "processor_class": "Gemma4Processor",
            "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"},
            "video_processor": {"video_processor_type": "Gemma4VideoProcessor", **sizes},
        },
        [*tokens.values(), "<|video|>"],
        "<|image|>",
        100 * 36,
        tokens,
        "gemma4",
    )


def mistral3(text_config: Config, merge: int, **more: object) -> Case:
    tower = {"model_type": "pixtral", "head_dim": 8, "hidden_act": "silu", "rope_theta": 100.0}
    return Case(
        {
            "model_type": "mistral3",
            "text_config": text_config,
            "vision_config": TOWER | tower | {"image_size": 48},
            "image_token_index": IMAGE_ID,
            "spatial_merge_size": merge,
            **more,
        },
        {
            "image_processor_type": "PixtralImageProcessorFast",
            "patch_size": 4,
            "size": {"longest_edge": 48},
        },
        {"processor_class": "PixtralProcessor", "patch_size": 4, "spatial_merge_size": merge},
        ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
        "[IMG]",
        700,
    )


PINPOINTS = {"image_grid_pinpoints": [[12, 24], [24, 12], [24, 24], [36, 12], [12, 36]]}
GEMMA3_TOKENS = {
    "image_token": "<image_soft_token>",
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
}
CASES = {
    "llava_next": Case(
        {
            "model_type": "llava_next",
            "text_config": language(text("mistral", sliding_window=None)),
            "vision_config": TOWER | {"model_type": "clip_vision_model", "image_size": 12},
            "image_token_index": IMAGE_ID,
            "use_image_newline_parameter": True,
            **PINPOINTS,
        },
        {
            "image_processor_type": "LlavaNextImageProcessor",
            "aspect_ratio_setting": "anyres",
            "size": {"shortest_edge": 12},
            "crop_size": {"height": 12, "width": 12},
            **PINPOINTS,
        },
        {
            "processor_class": "LlavaNextProcessor",
            "patch_size": 4,
            "num_additional_image_tokens": 1,
            "vision_feature_select_strategy": "default",
        },
        ["<image>"],
        "<image>\n",
        300,
        template="llava_next",
    ),
    "smolvlm": Case(
        {
            "model_type": "smolvlm",
            "text_config": language(text("llama")),
            "vision_config": TOWER | {"model_type": "smolvlm_vision", "image_size": 16},
            "image_token_id": IMAGE_ID,
            "scale_factor": 2,
        },
        {
            "image_processor_type": "SmolVLMImageProcessor",
            "size": {"longest_edge": 32},
            "max_image_size": {"longest_edge": 16},
            "video_sampling": {"fps": 1, "max_frames": 4, "video_size": {"longest_edge": 16}},
        },
        {"processor_class": "SmolVLMProcessor", "image_seq_len": 4},
        ["<image>", "<fake_token_around_image>", "<global-img>"],
        "<image>",
        300,
    ),
    "qwen2_vl": qwen(
        QWEN2_TEXT
        | MROPE
        | {
            "model_type": "qwen2_vl",
            "tie_word_embeddings": True,
            "vision_config": QWEN_TOWER
            | {"embed_dim": 16, "mlp_ratio": 2, "hidden_size": 16, "in_chans": 3},
        },
        "Qwen2VLProcessor",
        min_pixels=1024,
        max_pixels=1800,
    ),
    "qwen2_5_vl": qwen(
        QWEN2_TEXT
        | MROPE
        | {
            "model_type": "qwen2_5_vl",
            "vision_config": QWEN_TOWER
            | {"hidden_size": 16, "intermediate_size": 12, "out_hidden_size": 16}
            | {"window_size": 16, "fullatt_block_indexes": [1], "tokens_per_second": 2},
        },
        "Qwen2_5_VLProcessor",
        "qwen2_5_vl",
        min_pixels=256,
        max_pixels=100_000,
    ),
    "qwen3_vl": qwen3(
        "qwen3_vl",
        language(text("qwen3_vl_text", QWEN3_TEXT, num_hidden_layers=3)),
        {"model_type": "qwen3_vl", "deepstack_visual_indexes": [0, 2]},
        tie_word_embeddings=True,
    ),
    "qwen3_vl_moe": qwen3(
        "qwen3_vl_moe",
        language(text("qwen3_vl_moe_text", QWEN3_TEXT, ROUTED))
        | {"num_experts": 4, "moe_intermediate_size": 12, "norm_topk_prob": True},
        {"deepstack_visual_indexes": [1, 0]},
    ),
    "qwen3_5": qwen3_5("qwen3_5", tie_word_embeddings=True),
    "qwen3_5_moe": qwen3_5("qwen3_5_moe"),
    "gemma3": Case(
        {
            "model_type": "gemma3",
            "text_config": language(TEXT["gemma3_text-linear"]),
            "vision_config": TOWER
            | {"model_type": "siglip_vision_model", "image_size": 24, "vision_use_head": False},
            "mm_tokens_per_image": 9,
            "image_token_index": IMAGE_ID,
        },
        {
            "image_processor_type": "Gemma3ImageProcessor",
            "size": {"height": 24, "width": 24},
            "do_pan_and_scan": None,
            "image_seq_length": 9,
        },
        {"processor_class": "Gemma3Processor", "image_seq_length": 9},
        list(GEMMA3_TOKENS.values()),
        "<start_of_image>",
        None,
        GEMMA3_TOKENS | {"extra_special_tokens": GEMMA3_TOKENS},
        "gemma3",
    ),
    "gemma4": gemma4(language(TEXT["gemma4_text"]), use_clipped_linears=True, standardize=True),
    "gemma4-bidirectional": gemma4(
        language(TEXT["gemma4_text-experts"], use_bidirectional_attention="vision"),
        num_key_value_heads=1,
    ),
    "mistral3": mistral3(language(TEXT["ministral3"]), 2, tie_word_embeddings=False),
    "mistral3-unmerged": mistral3(
        language(text("mistral", sliding_window=None)),
        1,
        multimodal_projector_bias=True,
        vision_feature_layer=-2,
    ),
}
