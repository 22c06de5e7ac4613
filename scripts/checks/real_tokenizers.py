"""Check that recipec tokenizes a text file as transformers does, with published tokenizers.

Downloads only the tokenizer files. Exits with 1 if any token differs.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path

from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer, PreTrainedTokenizerFast

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "common"))

import indexed_dataset

# A repository, and the files of it that recipec is given.
CASES = [
    ("openai-community/gpt2", ["tokenizer.json", "tokenizer_config.json"]),
    ("openai-community/gpt2", ["vocab.json", "merges.txt"]),
    (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"],
    ),
]


def reference_ids(repository: str, text: Path) -> list[int]:
    # AutoTokenizer knows the default EOS, but its GPT2Tokenizer swaps in its own pre-tokenizer,
    # which loses the digit splitting in SmolLM2's tokenizer.json. The generic class keeps it.
    eos = AutoTokenizer.from_pretrained(repository).eos_token_id
    tokenizer = PreTrainedTokenizerFast.from_pretrained(repository)
    # Read as bytes, because text mode would rewrite line endings.
    content = text.read_bytes().decode("utf-8")
    ids = tokenizer.encode(content, add_special_tokens=False, truncation=False, verbose=False)
    return [*ids, eos]


def recipec_ids(recipec: str, repository: str, files: list[str], text: Path) -> Sequence[int]:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        tokenizer, cache = folder / "tokenizer", folder / "cache"
        tokenizer.mkdir()
        for name in files:
            shutil.copyfile(hf_hub_download(repository, name), tokenizer / name)

        command = [recipec, "build", "gpt.wasm", "-o", str(folder / "plan.json")]
        command += ["--input", f"data={text}", "--input", f"tokenizer={tokenizer}"]
        environment = {**os.environ, "RECIPEC_CACHE": str(cache)}
        build = subprocess.run(command, env=environment, capture_output=True, text=True)
        if build.returncode != 0:
            raise SystemExit(f"{build.stderr}{repository}: recipec exited with {build.returncode}")

        found = list(cache.glob("tokens/*/corpus.bin"))
        if len(found) != 1:
            raise SystemExit(f"{repository}: expected one cached token file, found {len(found)}")
        return indexed_dataset.read(found[0].with_suffix(""))


def first_difference(ours: Sequence[int], theirs: Sequence[int]) -> str | None:
    for position, (our, their) in enumerate(zip_longest(ours, theirs)):
        if our != their:
            near = slice(position, position + 5)
            return (
                f"differs at token {position}: recipec has {list(ours[near])} of {len(ours)} "
                f"tokens, transformers has {list(theirs[near])} of {len(theirs)}"
            )
    return None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipec", required=True, help="the recipec binary")
    parser.add_argument("--text", type=Path, required=True, help="a UTF-8 text file")
    args = parser.parse_args()
    if not shutil.which(args.recipec):
        parser.error(f"{args.recipec} is not a program")
    if not args.text.is_file():
        parser.error(f"{args.text} is not a file")

    failed = False
    for repository, files in CASES:
        ours = recipec_ids(args.recipec, repository, files, args.text)
        difference = first_difference(ours, reference_ids(repository, args.text))
        print(f"{repository} from {files[0]}: {difference or f'all {len(ours)} tokens match'}")
        failed |= difference is not None
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
