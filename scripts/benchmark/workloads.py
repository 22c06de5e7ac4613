"""The work that all sides of the benchmark do."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Work:
    layers: int
    width: int
    heads: int
    ffn: int
    vocabulary: int
    batch: int
    seq_len: int
    steps: int


WORKS = {
    # Only for trying the scripts.
    "tiny": Work(
        layers=1, width=64, heads=2, ffn=256, vocabulary=512, batch=4, seq_len=64, steps=6
    ),
    "small": Work(
        layers=4, width=256, heads=4, ffn=1024, vocabulary=8192, batch=8, seq_len=256, steps=14
    ),
    "gpt2": Work(
        layers=12, width=768, heads=12, ffn=3072, vocabulary=50304, batch=1, seq_len=1024, steps=5
    ),
    "gpt2-gpu": Work(
        layers=12, width=768, heads=12, ffn=3072, vocabulary=50304, batch=16, seq_len=1024, steps=60
    ),
}
CPU_WORKS = ["small", "gpt2"]
GPU_WORKS = ["gpt2-gpu"]
