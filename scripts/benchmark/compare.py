"""Compare recipec's CPU training speed and peak memory with eager PyTorch's.

Prints a Markdown table. Run it on an otherwise idle machine.
"""

# A child's peak RSS starts from its parent's, so this process must import nothing large.
import argparse
import json
import os
import platform
import random
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "common"))

import indexed_dataset
from workloads import WORKS, Work

HERE = Path(__file__).resolve().parent
WARM_UP_STEPS = 2
END = "<|endoftext|>"


@dataclass
class Samples:
    """One side's measurements over all rounds: a speed per step and a peak per process."""

    tokens_per_s: list[float] = field(default_factory=list)
    peak_mib: list[float] = field(default_factory=list)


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


def recipec_command(recipec: str, work: Work, data: Path, tokenizer: Path) -> list[str]:
    settings = {
        "layers": work.layers,
        "width": work.width,
        "heads": work.heads,
        "ffn": work.ffn,
        "seq_len": work.seq_len,
        "dropout": 0,
        "data.split": 100,
        "train.steps": work.steps,
        "train.global_batch": work.batch,
        "train.micro_batch": work.batch,
    }
    command = [recipec, "run", "gpt.wasm"]
    command += ["--input", f"data={data}", "--input", f"tokenizer={tokenizer}"]
    for key, value in settings.items():
        command += ["--set", f"{key}={value}"]
    return command


def pytorch_command(name: str, data: Path, threads: int) -> list[str]:
    script = str(HERE / "pytorch_side.py")
    return [sys.executable, script, f"--work={name}", f"--data={data}", f"--threads={threads}"]


def peak_mib_of(command: list[str], environment: dict[str, str]) -> float:
    """Run the command, showing its output only if it fails."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        child = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        # Unlike getrusage, wait4 reports this child alone.
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
        if child.returncode != 0:
            log.seek(0)
            raise SystemExit(f"{log.read()}{shlex.join(command)} exited with {child.returncode}")
    return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def speeds_of(out: Path, work: Work) -> list[float]:
    lines = (out / "metrics.jsonl").read_text().splitlines()
    if len(lines) != work.steps:
        raise SystemExit(f"expected {work.steps} steps in metrics.jsonl, found {len(lines)}")
    return [json.loads(line)["tokens_per_s"] for line in lines[WARM_UP_STEPS:]]


def measure(name: str, recipec: str, rounds: int, threads: int) -> dict[str, Samples]:
    work = WORKS[name]
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        data, tokenizer, out = folder / "corpus", folder / "tokenizer.json", folder / "run"
        write_corpus(work, data)
        write_tokenizer(work, tokenizer)
        environment = {
            **os.environ,
            "RAYON_NUM_THREADS": str(threads),
            "OMP_NUM_THREADS": str(threads),
            "RECIPEC_CACHE": str(folder / "cache"),
            # recipec would otherwise take a GPU where there is one.
            "CUDA_VISIBLE_DEVICES": "",
        }
        commands = {
            "recipec": recipec_command(recipec, work, data, tokenizer),
            "PyTorch": pytorch_command(name, data, threads),
        }
        samples = {side: Samples() for side in commands}
        order = list(commands)
        for number in range(1, rounds + 1):
            for side in order:
                print(f"{name}, round {number} of {rounds}: {side}", file=sys.stderr)
                peak = peak_mib_of([*commands[side], "--out", str(out)], environment)
                samples[side].peak_mib.append(peak)
                samples[side].tokens_per_s += speeds_of(out, work)
                # recipec would find a finished run there and do nothing.
                shutil.rmtree(out)
            # Neither side should always be the one that meets a cool or a busy machine.
            order.reverse()
    return samples


def table_row(name: str, ours: Samples, theirs: Samples) -> str:
    speeds = [statistics.median(side.tokens_per_s) for side in (ours, theirs)]
    peaks = [max(side.peak_mib) for side in (ours, theirs)]
    cells = [f"{a:,.0f} | {b:,.0f} | {a / b:.2f}" for a, b in (speeds, peaks)]
    return f"| `{name}` | {' | '.join(cells)} |"


def cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    for line in cpuinfo.read_text().splitlines() if cpuinfo.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def usable_cpus() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipec", default=str(HERE.parents[1] / "target/release/recipec"))
    parser.add_argument("--work", action="append", choices=WORKS, help="repeatable; default: all")
    parser.add_argument("--rounds", type=positive, default=3, help="default: 3")
    parser.add_argument("--threads", type=positive, default=usable_cpus(), help="default: all")
    args = parser.parse_args()
    if not shutil.which(args.recipec):
        parser.error(f"{args.recipec} is not a program; build it with `cargo build --release`")

    versions = [subprocess.check_output([args.recipec, "--version"], text=True).strip()]
    versions += [f"{package} {version(package)}" for package in ("torch", "transformers")]
    rows = []
    for name in args.work or WORKS:
        samples = measure(name, args.recipec, args.rounds, args.threads)
        rows.append(table_row(name, samples["recipec"], samples["PyTorch"]))

    print(
        "| Work | recipec tokens/s | PyTorch tokens/s | Speed ratio "
        "| recipec peak MiB | PyTorch peak MiB | Memory ratio |",
        "|---|--:|--:|--:|--:|--:|--:|",
        *rows,
        "",
        f"Ratios are recipec over PyTorch. Speed is the median step after the first "
        f"{WARM_UP_STEPS} of each round; memory is the highest peak RSS.",
        f"CPU: {cpu_name()}. Threads: {args.threads}. Rounds: {args.rounds}. "
        f"Versions: {', '.join(versions)}.",
        sep="\n",
    )


if __name__ == "__main__":
    main()
