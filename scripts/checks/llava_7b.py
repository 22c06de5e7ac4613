"""Check that recipec's description of LLaVA-1.5-7B has exactly the published tensors.

The weights are sparse files of zeros, so they take no room on a file system that allows holes.
"""

import json
import math
import re
import shutil
import struct
from pathlib import Path

import torch
from tokenizers import Tokenizer, models
from transformers import AutoConfig, LlavaForConditionalGeneration

import harness

INDEX = "model.safetensors.index.json"
# From the published names to those of transformers 5's modules.
RENAMES = [
    (r"^language_model\.lm_head\.", "lm_head."),
    (r"^language_model\.model\.", "model.language_model."),
    (r"^vision_tower\.vision_model\.", "model.vision_tower."),
    (r"^multi_modal_projector\.", "model.multi_modal_projector."),
]
# In the last block of the tower, which LLaVA never runs, and so is the easiest to overlook.
REMOVED = "vision_tower.vision_model.encoder.layers.23.mlp.fc2.bias"
ADDED = "language_model.model.layers.0.self_attn.q_proj.bias"


def module_name(name: str) -> str:
    for pattern, replacement in RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


def write_tokenizer(folder: Path) -> None:
    """A stand-in with Vicuna's size and special tokens."""
    added = json.loads((folder / "added_tokens.json").read_text())
    specials = ["<unk>", "<s>", "</s>"]
    words = specials + [f"<0x{byte:02X}>" for byte in range(256)]
    words += [f"word{index}" for index in range(len(words), min(added.values()))]
    vocabulary = {word: index for index, word in enumerate(words)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(specials + sorted(added, key=added.get))
    tokenizer.save(str(folder / "tokenizer.json"))


def write_weights(folder: Path, shards: dict[str, str], shapes: dict[str, list[int]]) -> None:
    for shard in set(shards.values()):
        header, end = {}, 0
        for name in (name for name in shards if shards[name] == shard):
            start, end = end, end + 2 * math.prod(shapes[name])
            header[name] = {"dtype": "F16", "shape": shapes[name], "data_offsets": [start, end]}
        text = json.dumps(header).encode()
        with (folder / shard).open("wb") as file:
            file.write(struct.pack("<Q", len(text)) + text)
            file.truncate(file.tell() + end)
    (folder / INDEX).write_text(json.dumps({"weight_map": shards}))


def check_refusals(
    report: harness.Report,
    recipec: harness.Recipec,
    build: list[str],
    shards: dict[str, str],
    shapes: dict[str, list[int]],
    removed: str,
    added: str,
) -> None:
    """`build` must fail when the folder `model` has a tensor too few, or one too many."""
    fewer = {name: shard for name, shard in shards.items() if name != removed}
    more = {**shards, added: shards[removed]}
    for change, name, edited in (("without", removed, fewer), ("with", added, more)):
        write_weights(recipec.folder / "model", edited, shapes)
        try:
            recipec(*build)
        except harness.Refused as error:
            # recipec may spell the start of a name as either version of transformers does.
            wanted = ("weight-mismatch", re.sub(r"^\D*\.(?=\w+\.\d)", "", name))
            named = all(text in str(error) for text in wanted)
            report.check(named, f"{change} {name}: {'refused by name' if named else error}")
        else:
            report.check(False, f"{change} {name}: accepted")


def main() -> None:
    args = harness.parser(__doc__, data=True).parse_args()
    published = args.data / "configs" / "llava-1.5-7b-hf"
    shards = json.loads((published / INDEX).read_text())["weight_map"]
    with torch.device("meta"):
        model = LlavaForConditionalGeneration(AutoConfig.from_pretrained(published))
    modules = {name: list(tensor.shape) for name, tensor in model.named_parameters()}
    if differing := set(modules) ^ {module_name(name) for name in shards}:
        raise SystemExit(f"transformers and the index disagree on {sorted(differing)}")
    shapes = {name: modules[module_name(name)] for name in shards}

    report = harness.Report()
    with report.case("llava-1.5-7b", args.recipec) as recipec:
        folder = recipec.folder / "model"
        folder.mkdir()
        for path in published.iterdir():
            shutil.copyfile(path, folder / path.name)
        write_tokenizer(folder)
        build = ["build", "llava", "--input", f"model={folder}"]

        write_weights(folder, shards, shapes)
        ours, theirs = recipec(*build)[-1]["parameters"], model.num_parameters()
        report.check(ours == theirs, f"{len(shards)} tensors: {ours} parameters against {theirs}")

        shapes[ADDED] = [model.config.text_config.hidden_size]
        check_refusals(report, recipec, build, shards, shapes, REMOVED, ADDED)
    report.finish()


if __name__ == "__main__":
    main()
