"""Check that recipec's description of Molmo-7B-D has exactly the published tensors.

The names are those of a 4-bit export. Its index has no shapes, so they follow the published sizes.
"""

import json
import math
import re
import shutil
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import harness
from llava_7b import check_refusals, write_weights

WIDTH, FFN, KEYS, ROWS = 3584, 18944, 512, 152064
EYES, EYES_FFN = 1024, 4096
# The first pattern that a name matches gives its shape. A bias has the first dimension alone.
SHAPES = {
    r"wte\.embedding|transformer\.ff_out": [ROWS, WIDTH],
    r"wte\.new_embedding": [128, WIDTH],
    r"attn_norm|ff_norm|ln_f": [WIDTH],
    r"att_proj": [WIDTH + 2 * KEYS, WIDTH],
    r"attn_out": [WIDTH, WIDTH],
    r"ff_proj": [2 * FFN, WIDTH],
    r"ff_out|projector\.w2": [WIDTH, FFN],
    r"projector\.w[13]": [FFN, EYES],
    r"pooling_2d\.w[qkv]": [EYES, 2 * EYES],
    r"pad_embed": [2, 2 * EYES],
    r"\.w[qkvo]\.": [EYES, EYES],
    r"feed_forward\.w1": [EYES_FFN, EYES],
    r"feed_forward\.w2": [EYES, EYES_FFN],
    r"patch_embedding": [EYES, 14 * 14 * 3],
    r"positional_embedding": [24 * 24 + 1, EYES],
    r"class_embedding|pre_ln|attention_norm|ffn_norm": [EYES],
}
# In the last block of the tower, which Molmo never runs.
REMOVED = "model.vision_backbone.image_vit.transformer.resblocks.22.feed_forward.w2.bias"
ADDED = "model.transformer.blocks.0.attn_out.bias"


def shape_of(name: str) -> list[int]:
    shape = next(shape for pattern, shape in SHAPES.items() if re.search(pattern, name))
    return shape[:1] if name.endswith(".bias") else shape


def write_tokenizer(folder: Path) -> None:
    """A stand-in with Qwen2's size and Molmo's special tokens."""
    added = json.loads((folder / "added_tokens.json").read_text())
    words = sorted(pre_tokenizers.ByteLevel.alphabet())
    words += [f"word{index}" for index in range(len(words), min(added.values()))]
    tokenizer = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(sorted(added, key=added.get))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|endoftext|>"}))


def main() -> None:
    args = harness.parser(__doc__, data=True).parse_args()
    published = args.data / "configs" / "Molmo-7B-D"
    index = json.loads((published / "model.safetensors.index.nf4.json").read_text())["weight_map"]
    # The quantisation state of X.weight is in X.weight.absmax and the like.
    shards = {name: shard for name, shard in index.items() if ".weight." not in name}
    shapes = {name: shape_of(name) for name in [*shards, ADDED]}
    config = json.loads((published / "config.nf4.json").read_text())
    del config["quantization_config"]

    report = harness.Report()
    with report.case("molmo-7b-d", args.recipec) as recipec:
        folder = recipec.folder / "model"
        folder.mkdir()
        for name in ("added_tokens.json", "preprocessor_config.json"):
            shutil.copyfile(published / name, folder / name)
        (folder / "config.json").write_text(json.dumps(config))
        write_tokenizer(folder)
        build = ["build", "molmo", "--input", f"model={folder}"]

        write_weights(folder, shards, shapes)
        ours = recipec(*build)[-1]["parameters"]
        theirs = sum(math.prod(shapes[name]) for name in shards)
        report.check(ours == theirs, f"{len(shards)} tensors: {ours} parameters against {theirs}")
        check_refusals(report, recipec, build, shards, shapes, REMOVED, ADDED)
    report.finish()


if __name__ == "__main__":
    main()
