"""Each work's batch for PyTorch. What recipec does ahead of a run is not done in a step here."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

import indexed_dataset
import inputs
from workloads import Captioning, RandomTokens, Seeing, Translation, Work

UNSUPERVISED = -100
IMAGE = "<image>"


@dataclass(frozen=True)
class Batch:
    inputs: dict[str, torch.Tensor]
    # For the last so many positions. The head runs on no others.
    labels: torch.Tensor
    # As recipec counts them: the positions of the encoder and the decoder, without padding.
    tokens: int


Loader = Callable[[], Batch]


def build_loader(work: Work, folder: Path) -> Loader:
    match work:
        case RandomTokens():
            return windows(work, folder / inputs.CORPUS)
        case Captioning():
            return photos(work, folder)
        case Seeing():
            return whole_photos(folder)
        case Translation():
            return pairs(work, folder)
    raise TypeError(work)


def padded(rows: Sequence[list[int]], filler: int) -> torch.Tensor:
    """On the right, where causal attention needs no mask to ignore it."""
    length = max(map(len, rows))
    return torch.tensor([row + [filler] * (length - len(row)) for row in rows])


def windows(work: RandomTokens, prefix: Path) -> Loader:
    # `read` checks the pair; the steps then take their rows from a memory map, as Megatron does.
    count = len(indexed_dataset.read(prefix))
    dtype = torch.uint16 if Path(f"{prefix}.bin").stat().st_size == 2 * count else torch.int32
    tokens = torch.from_file(f"{prefix}.bin", size=count, dtype=dtype)

    def load() -> Batch:
        rows = tokens.unfold(0, work.seq_len + 1, work.seq_len).long()
        ids, labels = rows[:, :-1].contiguous(), rows[:, 1:].contiguous()
        return Batch({"input_ids": ids}, labels, ids.numel())

    return load


def labelled(prompt: list[int], reply: list[int]) -> tuple[list[int], list[int]]:
    """The ids that are read, and the label of each."""
    return prompt + reply[:-1], [UNSUPERVISED] * (len(prompt) - 1) + reply


def answering(model_inputs: dict[str, torch.Tensor], labels: Sequence[list[int]]) -> Batch:
    targets = padded(labels, UNSUPERVISED)
    first_supervised = int((targets != UNSUPERVISED).any(dim=0).nonzero()[0])
    return Batch(model_inputs, targets[:, first_supervised:].contiguous(), sum(map(len, labels)))


def photos(work: Captioning, folder: Path) -> Loader:
    # Here, so that the works on random tokens do not need Pillow.
    from PIL import Image

    records = json.loads((folder / inputs.CONVERSATIONS).read_bytes())
    processor = transformers.SiglipImageProcessorPil.from_pretrained(work.vision)
    tower = transformers.SiglipVisionConfig.from_pretrained(work.vision)
    patches = (tower.image_size // tower.patch_size) ** 2
    # AutoTokenizer would drop the Digits step of SmolLM2's tokenizer.json.
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(work.language)
    tokenizer.add_tokens([IMAGE], special_tokens=True)

    def encode(question: str, answer: str) -> tuple[list[int], list[int]]:
        turn = {"role": "user", "content": question.replace(IMAGE, IMAGE * patches)}
        prompt = tokenizer.apply_chat_template([turn], add_generation_prompt=True)["input_ids"]
        reply = [*tokenizer.encode(answer, add_special_tokens=False), tokenizer.eos_token_id]
        return labelled(prompt, reply)

    def load() -> Batch:
        paths = [folder / inputs.IMAGES / record["image"] for record in records]
        pixels = processor([Image.open(path).convert("RGB") for path in paths], return_tensors="pt")
        turns = ([turn["value"] for turn in record["conversations"]] for record in records)
        ids, labels = zip(*(encode(*texts) for texts in turns), strict=True)
        return answering({"input_ids": padded(ids, tokenizer.pad_token_id), **pixels}, labels)

    return load


def whole_photos(folder: Path) -> Loader:
    from PIL import Image

    records = json.loads((folder / inputs.CONVERSATIONS).read_bytes())
    processor = transformers.AutoProcessor.from_pretrained(folder / inputs.MODEL)
    tokenizer = processor.tokenizer

    def encode(question: str, answer: str, tokens: int) -> tuple[list[int], list[int]]:
        parts = [{"type": "image"}, {"type": "text", "text": question.replace(f"{IMAGE}\n", "")}]
        text = processor.apply_chat_template(
            [{"role": "user", "content": parts}], add_generation_prompt=True
        )
        prompt = tokenizer.encode(
            text.replace(processor.image_token, processor.image_token * tokens)
        )
        return labelled(prompt, [*tokenizer.encode(answer), tokenizer.eos_token_id])

    def load() -> Batch:
        paths = [folder / inputs.IMAGES / record["image"] for record in records]
        pixels = processor.image_processor(
            [Image.open(path) for path in paths], return_tensors="pt"
        )
        counts = (
            pixels["image_grid_thw"].prod(1) // processor.image_processor.merge_size**2
        ).tolist()
        turns = ([turn["value"] for turn in record["conversations"]] for record in records)
        rows = [
            encode(question, answer, count)
            for (question, answer), count in zip(turns, counts, strict=True)
        ]
        ids = padded([row[0] for row in rows], tokenizer.pad_token_id)
        types = (ids == processor.image_token_id).long()
        return answering(
            {"input_ids": ids, "mm_token_type_ids": types, **pixels}, [row[1] for row in rows]
        )

    return load


def pairs(work: Translation, folder: Path) -> Loader:
    tokenizer = transformers.AutoTokenizer.from_pretrained(work.model)
    pad = tokenizer.pad_token_id
    sources, targets = (
        [tokenizer.encode(prefix + line) for line in inputs.read_lines(folder / name)]
        for prefix, name in ((work.prefix, inputs.SOURCE), ("", inputs.TARGET))
    )

    def load() -> Batch:
        ids = padded(sources, pad)
        # T5's decoder starts from the padding id.
        shifted = padded([[pad, *target[:-1]] for target in targets], pad)
        return Batch(
            {"input_ids": ids, "attention_mask": ids != pad, "decoder_input_ids": shifted},
            padded(targets, UNSUPERVISED),
            sum(map(len, sources + targets)),
        )

    return load
