"""The files that every side of a work reads: one batch of its data."""

import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import indexed_dataset
from processes import Failed
from workloads import Captioning, Family, Fresh, RandomTokens, Seeing, Translation, Work

CORPUS, TOKENIZER = "corpus", "tokenizer.json"
CONVERSATIONS, IMAGES = "conversations.json", "images"
SOURCE, TARGET = "source.txt", "target.txt"
MODEL = "model"
END = "<|endoftext|>"
# The `translate` recipe's default.
BUCKET_BATCHES = 8

DATA_HELP = "the folder with coco/, chat/dolly_3000.jsonl and parallel/newstest2019.{en,de}"


def needs_real_data(work: Work) -> bool:
    return not isinstance(work, RandomTokens)


def write_inputs(work: Work, data: Path | None, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        if isinstance(work, RandomTokens):
            write_corpus(work, folder / CORPUS)
            if isinstance(work, Fresh):
                write_tokenizer(work.vocabulary, folder / TOKENIZER)
            if isinstance(work, Family):
                write_model(work.config, folder / MODEL)
                write_tokenizer(work.vocabulary, folder / MODEL / TOKENIZER)
        elif data is None:
            raise Failed("this work needs real data")
        elif isinstance(work, Captioning | Seeing):
            write_photos(work, data / "coco", folder)
            if isinstance(work, Seeing):
                write_model(work.config, folder / MODEL, work.tokenizer)
        elif isinstance(work, Translation):
            write_pairs(work, data / "parallel", folder)
    except OSError as error:
        raise Failed(str(error)) from error


def write_model(config: object, folder: Path, *tokenizer: str) -> None:
    """In another process, since this one must not hold torch."""
    command = [sys.executable, str(Path(__file__).with_name("pytorch_save.py")), json.dumps(config)]
    subprocess.run([*command, folder, *tokenizer], check=True, capture_output=True)


def write_corpus(work: RandomTokens, prefix: Path) -> None:
    # The last token is only a label.
    tokens = random.Random(0).choices(range(work.vocabulary), k=work.batch * work.seq_len + 1)
    indexed_dataset.write(prefix, [tokens], work.vocabulary)


def write_tokenizer(vocabulary: int, path: Path) -> None:
    """Nothing is tokenized: the file is there to give recipec the vocabulary size."""
    words = [END, *(f"w{index}" for index in range(1, vocabulary))]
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


def write_photos(work: Work, coco: Path, folder: Path) -> None:
    """The first photos, each with its first conversation."""
    by_photo: dict[str, object] = {}
    for record in json.loads((coco / "llava.json").read_bytes()):
        by_photo.setdefault(record["image"], record)
    photos = list(by_photo)[: work.batch]
    (folder / CONVERSATIONS).write_text(json.dumps([by_photo[photo] for photo in photos]))
    (folder / IMAGES).mkdir(exist_ok=True)
    for photo in photos:
        shutil.copyfile(coco / "images" / photo, folder / IMAGES / photo)


def write_pairs(work: Translation, parallel: Path, folder: Path) -> None:
    """The middle of a bucket that is sorted by length, which spares PyTorch needless padding."""
    sides = [read_lines(parallel / f"newstest2019.{language}") for language in ("en", "de")]
    bucket = list(zip(*sides, strict=True))[: BUCKET_BATCHES * work.batch]
    bucket.sort(key=lambda pair: sum(map(len, pair)))
    pairs = bucket[(len(bucket) - work.batch) // 2 :][: work.batch]
    for side, name in enumerate((SOURCE, TARGET)):
        (folder / name).write_text("".join(f"{pair[side]}\n" for pair in pairs), encoding="utf-8")


def read_lines(path: Path) -> list[str]:
    return path.read_text(encoding="utf-8").removesuffix("\n").split("\n")
