"""The random corpus of a workload, and a tokenizer of its size."""

import json
import random
from pathlib import Path

import indexed_dataset
from workloads import Work

END = "<|endoftext|>"


def write_corpus(work: Work, prefix: Path) -> None:
    generator = random.Random(0)
    # A window is one token longer than `seq_len`; the spare document keeps the run in one epoch.
    documents = [
        generator.choices(range(work.vocabulary), k=work.seq_len)
        for _ in range(work.steps * work.batch + 1)
    ]
    indexed_dataset.write(prefix, documents, work.vocabulary)


def write_tokenizer(work: Work, path: Path) -> None:
    """Nothing is tokenized: the file is there to give recipec the vocabulary size."""
    words = [END, *(f"w{index}" for index in range(1, work.vocabulary))]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": 0, "content": END, "special": True, **flags}],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {
            "type": "WordLevel",
            "vocab": {word: index for index, word in enumerate(words)},
            "unk_token": END,
        },
    }
    path.write_text(json.dumps(tokenizer))
