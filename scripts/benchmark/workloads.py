"""The work that all sides of the benchmark do.

A work's data is a single batch, which is loaded anew in every step. So the sides meet the same
samples, however they shuffle.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEARNING_RATE, BETAS, WEIGHT_DECAY, CLIP = 2e-5, (0.9, 0.95), 0.1, 1.0


@dataclass(frozen=True, kw_only=True)
class Work:
    batch: int
    steps: int


@dataclass(frozen=True, kw_only=True)
class RandomTokens(Work):
    vocabulary: int
    seq_len: int


@dataclass(frozen=True, kw_only=True)
class Fresh(RandomTokens):
    """GPT-2's design, unless a subclass says otherwise."""

    layers: int
    width: int
    heads: int
    ffn: int


@dataclass(frozen=True, kw_only=True)
class Mixtral(Fresh):
    experts: int
    top_k: int
    balance: float


@dataclass(frozen=True, kw_only=True)
class Pretrained(RandomTokens):
    model: str
    # 0 trains the model's own weights.
    lora_rank: int = 0
    quantize: str = "none"


@dataclass(frozen=True, kw_only=True)
class Family(RandomTokens):
    """A model of random weights that transformers saves, and both sides load."""

    config: Mapping[str, object]


@dataclass(frozen=True, kw_only=True)
class Captioning(Work):
    """The tower is frozen. In LLaVA's first stage, so is the language model."""

    vision: str
    language: str
    stage: int = 2


@dataclass(frozen=True, kw_only=True)
class Seeing(Work):
    """A Qwen-VL of random weights, with another model's tokenizer. All but its tower trains."""

    config: Mapping[str, object]
    tokenizer: str


@dataclass(frozen=True, kw_only=True)
class Translation(Work):
    model: str
    prefix: str


SMALL = Fresh(
    layers=4, width=256, heads=4, ffn=1024, vocabulary=8192, batch=8, seq_len=256, steps=10
)
GPT2 = Fresh(
    layers=12, width=768, heads=12, ffn=3072, vocabulary=50304, batch=1, seq_len=1024, steps=4
)
FULL_TUNING = Pretrained(model=SMOLLM2, vocabulary=49152, batch=2, seq_len=512, steps=4)
LLAVA = Captioning(vision="google/siglip-base-patch16-224", language=SMOLLM2, batch=4, steps=4)
QWEN3_VL = Seeing(
    config={
        "model_type": "qwen3_vl",
        "tie_word_embeddings": True,
        "text_config": {
            "vocab_size": 49216,
            "hidden_size": 640,
            "intermediate_size": 2048,
            "num_hidden_layers": 14,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
        },
        "vision_config": {
            "depth": 6,
            "hidden_size": 512,
            "intermediate_size": 2048,
            "num_heads": 8,
            "out_hidden_size": 640,
            "deepstack_visual_indexes": [1, 3],
        },
    },
    tokenizer=SMOLLM2,
    batch=4,
    steps=4,
)


def family(model_type: str, layers: int, **heads: object) -> Family:
    """Of about 100M parameters."""
    sizes = {
        "vocab_size": 32768,
        "hidden_size": 640,
        "intermediate_size": 2048,
        "tie_word_embeddings": True,
    }
    config = {"model_type": model_type, "num_hidden_layers": layers, **sizes, **heads}
    return Family(config=config, vocabulary=32768, batch=1, seq_len=1024, steps=4)


WORKS: dict[str, Work] = {
    # Only for trying the scripts.
    "tiny": Fresh(
        layers=1, width=64, heads=2, ffn=256, vocabulary=512, batch=4, seq_len=64, steps=6
    ),
    "small": SMALL,
    "gpt2": GPT2,
    "smollm2": FULL_TUNING,
    "llava": LLAVA,
    "lora": replace(FULL_TUNING, lora_rank=16),
    "qlora": replace(FULL_TUNING, lora_rank=16, quantize="nf4"),
    "mixtral": Mixtral(**vars(SMALL), experts=8, top_k=2, balance=0.02),
    "t5": Translation(
        model="google-t5/t5-small", prefix="translate English to German: ", batch=16, steps=6
    ),
    "qwen3": family("qwen3", 14, num_attention_heads=8, num_key_value_heads=4),
    "gemma3": family(
        "gemma3_text", 14, num_attention_heads=4, num_key_value_heads=1, sliding_window=512
    ),
    "qwen3.5": family(
        "qwen3_5_text",
        12,
        num_attention_heads=4,
        num_key_value_heads=1,
        linear_num_key_heads=8,
        linear_num_value_heads=8,
    ),
    "qwen3-vl": QWEN3_VL,
    "gpt2-gpu": replace(GPT2, batch=16, steps=60),
}
GPU_WORKS = ["gpt2-gpu"]
CPU_WORKS = [name for name in WORKS if name not in ("tiny", *GPU_WORKS)]
