"""What the checks share: their arguments, a recipec in a folder of its own, and the verdict."""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file

FAMILIES = Path(__file__).resolve().parents[2] / "tests" / "fixtures" / "families"
UNSUPERVISED = -100
# The largest and the mean difference in 8-bit levels. Decoders may round the inverse transform,
# the chroma upsampling and the colour conversion differently, and resizing can overshoot.
LOSSY = (8.0, 0.5)
EXACT = (0.0, 0.0)


class Refused(Exception):
    """recipec exited with an error."""


def absolute(text: str) -> Path:
    path = Path(text).resolve()
    if not path.exists():
        raise argparse.ArgumentTypeError(f"{text} does not exist")
    return path


def parser(description: str | None, *, data: bool) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument(
        "--recipec",
        type=lambda text: absolute(shutil.which(text) or text),
        required=True,
        help="the recipec binary, with examples/dump_samples beside it",
    )
    if data:
        result.add_argument("--data", type=absolute, required=True, help="the real data's folder")
    return result


def choices(inputs: Mapping[str, object], settings: Mapping[str, object]) -> list[str]:
    pairs = [("--input", pair) for pair in inputs.items()]
    pairs += [("--set", pair) for pair in settings.items()]
    # Many checks compare the losses of training and of validation with one oracle.
    sides = [("data", "validation"), ("source", "validation_source")]
    if any(train in inputs and inputs[train] == inputs.get(held_out) for train, held_out in sides):
        pairs.append(("--set", ("data.allow_overlap", "true")))
    return [word for flag, (key, value) in pairs for word in (flag, f"{key}={value}")]


def parallel(source: Path, target: Path) -> dict[str, object]:
    """The inputs that train and validate `translate` on the same pairs."""
    sides = {"source": source, "target": target}
    return {part + side: path for part in ("", "validation_") for side, path in sides.items()}


def lines(path: Path) -> list[str]:
    return path.read_text(encoding="utf-8").removesuffix("\n").split("\n")


def json_lines(text: str) -> list[dict[str, Any]]:
    # Not `splitlines`, which also cuts at characters that JSON strings may hold unescaped.
    return [json.loads(line) for line in text.split("\n") if line]


@dataclass(frozen=True)
class Batch:
    """One sample for a model of transformers, with a label for each row of its logits."""

    inputs: dict[str, torch.Tensor]
    labels: torch.Tensor

    @staticmethod
    def of_pair(
        tokenizer: transformers.PreTrainedTokenizerBase, source: str, target: str, start: int = 0
    ) -> "Batch":
        """For T5, whose decoder starts from the id `start`."""
        ids = torch.tensor([start, *tokenizer.encode(target)])
        encoded = torch.tensor([tokenizer.encode(source)])
        return Batch({"input_ids": encoded, "decoder_input_ids": ids[None, :-1]}, ids[1:])

    def logits(self, model: torch.nn.Module) -> torch.Tensor:
        return model(**self.inputs, use_cache=False).logits[0]


def mean_loss(model: torch.nn.Module, batches: Sequence[Batch]) -> torch.Tensor:
    logits = torch.cat([batch.logits(model) for batch in batches])
    labels = torch.cat([batch.labels for batch in batches])
    return torch.nn.functional.cross_entropy(logits, labels, ignore_index=UNSUPERVISED)


@dataclass(frozen=True)
class Recipec:
    binary: Path
    folder: Path

    def execute(self, *words: object) -> str:
        command = [str(word) for word in words]
        environment = {**os.environ, "RECIPEC_CACHE": str(self.folder / "cache")}
        done = subprocess.run(command, cwd=self.folder, env=environment, capture_output=True)
        if done.returncode != 0:
            said = done.stderr.decode(errors="replace")
            raise Refused(f"{shlex.join(command)}\nexited with {done.returncode}:\n{said}")
        return done.stdout.decode()

    def __call__(self, *words: object) -> list[dict[str, Any]]:
        return json_lines(self.execute(self.binary, *words, "--json"))

    def write_records(self, name: str, records: Iterable[object]) -> Path:
        path = self.folder / name
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        return path

    def train(self, run: str, *words: object) -> list[dict[str, Any]]:
        """Return the metrics of each step."""
        self("run", *words, "--out", run)
        return json_lines((self.folder / run / "metrics.jsonl").read_text())

    def samples(self, *words: object) -> list[dict[str, torch.Tensor]]:
        """Build plan.json, and return its validation samples."""
        self("build", *words, "--out", "plan.json")
        return self.samples_of(self.folder / "plan.json")

    def samples_of(self, plan: Path) -> list[dict[str, torch.Tensor]]:
        """The `tokens`, `labels` and `pixels` of each validation sample."""
        dump = self.folder / "samples.safetensors"
        self.execute(self.binary.parent / "examples" / "dump_samples", plan, dump)
        found: dict[int, dict[str, torch.Tensor]] = {}
        for name, tensor in load_file(dump).items():
            index, key = name.split(".")
            # The tensors may be mapped from the file, which the next call replaces.
            found.setdefault(int(index), {})[key] = tensor.clone()
        return [found[index] for index in range(len(found))]


class Report:
    def __init__(self) -> None:
        self.failures = 0
        transformers.logging.disable_progress_bar()

    def check(self, passed: bool, line: str) -> None:
        print("ok  " if passed else "FAIL", line, flush=True)
        self.failures += not passed

    def close(self, name: str, ours: float, theirs: float, tolerance: float) -> None:
        error = abs(ours - theirs) / theirs
        self.check(
            error <= tolerance,
            f"{name} {ours:.6f} against {theirs:.6f}, "
            f"relative error {error:.1e} (bound {tolerance:g})",
        )

    @contextmanager
    def case(self, name: str, binary: Path) -> Iterator[Recipec]:
        """An error from recipec fails this case, and lets the others run."""
        try:
            with tempfile.TemporaryDirectory() as folder:
                yield Recipec(binary, Path(folder))
        except Refused as error:
            self.check(False, f"{name}: {error}")

    def pixels(
        self, name: str, ours: torch.Tensor, theirs: torch.Tensor, std: float, *, lossy: bool
    ) -> None:
        """Both are normalised, by dividing by `std`."""
        if ours.shape != theirs.shape:
            self.check(False, f"{name}: pixels of shape {ours.shape}, not {theirs.shape}")
            return
        levels = (ours - theirs).abs() * std * 255
        largest, mean = levels.max().item(), levels.mean().item()
        bounds = LOSSY if lossy else EXACT
        self.check(
            largest <= bounds[0] and mean <= bounds[1],
            f"{name}: pixels differ by at most {largest:.3g} levels and {mean:.3g} on average "
            f"(bounds {bounds[0]:g} and {bounds[1]:g})",
        )

    def finish(self) -> None:
        sys.exit(f"{self.failures} failed" if self.failures else 0)
