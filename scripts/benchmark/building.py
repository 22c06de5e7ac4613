"""Measure `recipec build`: warm rebuilds, the scan's speed, and how it grows with the data.

Prints a Markdown table. Run it on an otherwise idle machine, with 3 GB of temporary space.
Downloads GPT-2's tokenizer and SmolLM2-135M-Instruct.
"""

# A child's peak RSS starts from its parent's, so this process must import nothing large.
import argparse
import json
import math
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from importlib.metadata import version
from itertools import cycle, islice
from pathlib import Path
from typing import TypeVar

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "common"))

import runs
from compare import cpu_name, positive
from processes import Ended, Failed, execute
from sides import usable_cpus

GPT2, SMOLLM2 = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
T5 = "google-t5/t5-small"
REBUILDS, PHOTOS, TEXT_BYTES, RECORDS, GROWTH = 5, 4000, 100_000_000, 60_000, 10
# recipec does not remember the digest of a file that is fresher than 2 s.
SETTLING_SECONDS = 2.1
# The peer's speed depends on how the text is handed to it, so it gets the best of these.
PIECE_BYTES, BATCH_BYTES, TRIAL_BYTES = [1 << 8, 1 << 11, 1 << 14], 1 << 20, 4 << 20
SKIP = {"data.on_bad_sample": "skip"}

T = TypeVar("T")
Row = tuple[str, str, str]


def apart(work: Callable[[], T]) -> T:
    """Runs it in another process, which takes its imports and its memory with it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work).result()


def download(repository: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(repository, allow_patterns=patterns, ignore_patterns="*/*"))


@cache
def gpt2_tokenizer() -> Path:
    return apart(partial(download, GPT2, ["tokenizer*.json", "vocab.json", "merges.txt"]))


@cache
def smollm2() -> Path:
    return apart(partial(download, SMOLLM2, ["*.json", "*.txt", "*.safetensors"]))


def peer_speed(tokenizer_file: Path, text: Path) -> float:
    """In bytes a second. Only the calls count: not loading, reading or storing the ids."""
    from tokenizers import Tokenizer

    def encode(piece_bytes: int, most_bytes: float) -> float:
        tokenizer, seconds, done = Tokenizer.from_file(str(tokenizer_file)), 0.0, 0
        with text.open("rb") as file:
            pieces = iter(lambda: (file.read(piece_bytes) + file.readline()).decode(), "")
            while done < most_bytes and (batch := list(islice(pieces, BATCH_BYTES // piece_bytes))):
                start = time.perf_counter()
                tokenizer.encode_batch_fast(batch, add_special_tokens=False)
                seconds += time.perf_counter() - start
                done = file.tell()
        return done / seconds

    return encode(max(PIECE_BYTES, key=lambda size: encode(size, TRIAL_BYTES)), math.inf)


@dataclass(frozen=True)
class Job:
    recipe: str
    inputs: Mapping[str, Path]
    settings: Mapping[str, object]


@dataclass(frozen=True)
class Bench:
    recipec: str
    data: Path
    scale: float
    folder: Path

    def scaled(self, count: int) -> int:
        return math.ceil(count * self.scale)

    def build(self, job: Job, settings: Mapping[str, object]) -> Ended:
        command = [self.recipec, "build", job.recipe, "--out", str(self.folder / "plan.json")]
        for name, path in job.inputs.items():
            command += ["--input", f"{name}={path}"]
        command += runs.flags({**job.settings, **settings})
        return execute(command, {"RECIPEC_CACHE": str(self.folder / "cache")}).require_success()

    def cold(self, job: Job, primer: Job) -> Ended:
        """Builds with nothing in the cache but the components, which `primer` has compiled."""
        self.build(primer, {})
        entries = set((self.folder / "cache").iterdir())
        compiled = {entry for entry in entries if entry.name.startswith("components")}
        if not compiled:
            raise Failed("the cache has no folder of compiled components")
        for entry in entries - compiled:
            shutil.rmtree(entry)
        time.sleep(SETTLING_SECONDS)
        return self.build(job, {})

    def shakespeare(self) -> Path:
        return self.data / "text" / "tinyshakespeare.txt"

    def dolly(self) -> Path:
        return self.data / "chat" / "dolly_3000.jsonl"

    def write_text(self, size: int) -> Path:
        """Repeats verse and prose: the plays alone have few words, which flatters a word cache."""
        answers = runs.records(self.dolly().read_text(encoding="utf-8"))
        prose = "".join(f"{record['context']}\n{record['response']}\n" for record in answers)
        unit = self.shakespeare().read_bytes() + prose.encode()
        path = self.folder / "text.txt"
        with path.open("wb") as file:
            for _ in range(size // len(unit)):
                file.write(unit)
            file.write(unit[: size % len(unit)].decode(errors="ignore").encode())
        return path

    def write_records(self, count: int) -> Path:
        records = runs.records(self.dolly().read_text(encoding="utf-8"))
        path = self.folder / "records.jsonl"
        with path.open("w") as file:
            for number, record in enumerate(islice(cycle(records), count)):
                distinct = {**record, "instruction": f"{number}. {record['instruction']}"}
                file.write(json.dumps(distinct) + "\n")
        return path

    def write_photos(self, count: int) -> dict[str, Path]:
        coco, images = self.data / "coco", self.folder / "images"
        records = json.loads((coco / "llava.json").read_text(encoding="utf-8"))
        one_each = {record["image"]: record for record in records}
        images.mkdir()
        path = self.folder / "photos.jsonl"
        with path.open("w") as file:
            for number, record in enumerate(islice(cycle(one_each.values()), count)):
                name = f"{number}-{record['image']}"
                shutil.copyfile(coco / "images" / record["image"], images / name)
                file.write(json.dumps({**record, "image": name}) + "\n")
        return {"data": path, "images": images}


def gpt(text: Path, tokenizer: Path | None = None) -> Job:
    return Job("gpt", {"data": text, "tokenizer": tokenizer or gpt2_tokenizer()}, {})


def finetune(records: Path) -> Job:
    return Job("finetune", {"data": records, "model": smollm2()}, SKIP)


def llava(data: Path) -> Job:
    inputs = {"data": data / "coco" / "llava.json", "images": data / "coco" / "images"}
    return Job("llava", inputs, {"size": "tiny"})


def rebuilt_jobs(bench: Bench) -> dict[str, Job]:
    news = bench.data / "parallel" / "newstest2019"
    pairs = {"source": news.with_suffix(".en"), "target": news.with_suffix(".de")}
    return {
        "Tiny Shakespeare, bytes": Job("gpt", {"data": bench.shakespeare()}, {}),
        "Tiny Shakespeare, GPT-2's tokenizer": gpt(bench.shakespeare()),
        "Dolly, SmolLM2-135M-Instruct": finetune(bench.dolly()),
        "penguins": Job("tabular", {"data": bench.data / "tables" / "penguins.csv"}, {}),
        "news pairs": Job("translate", pairs, {}),
        "COCO photos": llava(bench.data),
    }


def rebuilds(bench: Bench) -> Iterator[Row]:
    jobs = rebuilt_jobs(bench)
    time.sleep(SETTLING_SECONDS)
    for name, job in jobs.items():
        bench.build(job, {})
        rates = [1e-3 + 1e-4 * number for number in range(1, REBUILDS + 1)]
        seconds = statistics.median(bench.build(job, {"optimizer.lr": lr}).seconds for lr in rates)
        yield f"Warm rebuild of `{job.recipe}`: {name}", f"{seconds:.2f} s", "under 0.3 s"


def photos(bench: Bench) -> Iterator[Row]:
    count, primer = bench.scaled(PHOTOS), llava(bench.data)
    seconds = bench.cold(Job("llava", bench.write_photos(count), primer.settings), primer).seconds
    yield f"Scan of {count:,} COCO photos", f"{count / seconds:,.0f} a second", "200 or more"


def tokenizing(bench: Bench) -> Iterator[Row]:
    """T5's tokenizer goes through its own stages for every word, and is slow."""
    t5 = apart(partial(download, T5, ["tokenizer*.json"]))
    for name, folder, share in [("GPT-2", gpt2_tokenizer(), 1), ("T5", t5, 0.25)]:
        size = bench.scaled(int(share * TEXT_BYTES))
        text = bench.write_text(size)
        job, primer = (gpt(data, folder) for data in (text, bench.shakespeare()))
        ours = size / bench.cold(job, primer).seconds
        theirs = apart(partial(peer_speed, folder / "tokenizer.json", text))
        yield (
            f"Scan of {size / 1e6:,g} MB of text, {name}'s tokenizer",
            f"{ours / 1e6:.1f} MB/s against {theirs / 1e6:.1f} for `tokenizers`: "
            f"{ours / theirs:.2f} times",
            "1 or more",
        )


def growth(size: int, name: Callable[[int], str], build: Callable[[int], Ended]) -> Iterator[Row]:
    small = build(size)
    yield f"Cold build of {name(size)}", f"{small.seconds:.1f} s, {small.peak_mib:,.0f} MiB", ""
    large = build(size * GROWTH)
    yield (
        f"Cold build of {name(size * GROWTH)}",
        f"{large.seconds:.1f} s ({large.seconds / small.seconds:.1f} times), "
        f"{large.peak_mib:,.0f} MiB",
        f"about {GROWTH} times, under 1,024 MiB",
    )


def text_growth(bench: Bench) -> Iterator[Row]:
    return growth(
        bench.scaled(TEXT_BYTES),
        lambda size: f"{size / 1e6:,g} MB of text",
        lambda size: bench.cold(gpt(bench.write_text(size)), gpt(bench.shakespeare())),
    )


def record_growth(bench: Bench) -> Iterator[Row]:
    return growth(
        bench.scaled(RECORDS),
        lambda count: f"{count:,} conversations",
        lambda count: bench.cold(finetune(bench.write_records(count)), finetune(bench.dolly())),
    )


MEASURES = {
    "rebuilds": rebuilds,
    "photos": photos,
    "tokenizing": tokenizing,
    "text-growth": text_growth,
    "record-growth": record_growth,
}


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    option("--recipec", required=True, help="the recipec binary")
    option("--data", type=Path, required=True, help="the real data's folder")
    option("--only", nargs="+", choices=MEASURES, default=list(MEASURES))
    option("--scale", type=float, default=1.0, help="multiplies the sizes of the cold builds")
    option("--threads", type=positive, default=usable_cpus(), help="default: all")
    args = parser.parse_args()
    if not shutil.which(args.recipec):
        parser.error(f"{args.recipec} is not a program; build it with `cargo build --release`")
    if not args.data.is_dir():
        parser.error(f"{args.data} is not a folder")
    if not 0 < args.scale < math.inf:
        parser.error("--scale must be above 0")
    return args


def main() -> None:
    args = arguments()
    # recipec and the peer both inherit these.
    os.environ.update(RAYON_NUM_THREADS=str(args.threads), TOKENIZERS_PARALLELISM="true")
    print("| Measure | Result | Aim |", "|---|--:|---|", sep="\n", flush=True)
    for name in args.only:
        with tempfile.TemporaryDirectory() as folder:
            for row in MEASURES[name](Bench(args.recipec, args.data, args.scale, Path(folder))):
                print(f"| {' | '.join(row)} |", flush=True)
    ours = subprocess.check_output([args.recipec, "--version"], text=True).strip()
    print(
        "",
        f"A rebuild changes `optimizer.lr`, and is the median of {REBUILDS}. Components are "
        "compiled already. recipec's times are of the whole command, and memory is its peak RSS.",
        f"CPU: {cpu_name()}. Threads: {args.threads}. "
        f"Versions: {ours}, tokenizers {version('tokenizers')}.",
        sep="\n",
    )


if __name__ == "__main__":
    try:
        main()
    except Failed as failure:
        sys.exit(str(failure))
