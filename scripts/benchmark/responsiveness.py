"""Measure recipec's start-up, memory by length, wait for data, later epochs, and `generate`.

Prints Markdown tables. Run it on an otherwise idle machine.
Downloads SmolLM2-135M-Instruct and SigLIP-base.
"""

# A child's peak RSS starts from its parent's, so this process must import nothing large.
import json
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "common"))

import runs
from compare import common_parser, conditions, ratio_with_spread, speed_of
from inputs import DATA_HELP
from processes import Failed, execute
from runs import Record
from sides import WARM_UP_STEPS, Bench, Setup, lasting_cache, read_steps, script_command
from workloads import FULL_TUNING, LLAVA, QWEN3_VL, SMALL, SMOLLM2, Work

SEQ_LENS = [512, 1024, 2048, 4096, 8192]
# For the parts in which training itself is not measured.
BRIEF_TUNING = replace(FULL_TUNING, batch=1, seq_len=64, steps=1)
# The model goes on counting, and so writes no end token.
PROMPT = "1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12,"
NEW_TOKENS = [16, 272]
QUESTIONS, ANSWER_TOKENS, PEER_BATCHES = 64, 64, [16, 64]


@dataclass(frozen=True)
class Trial:
    setup: Setup
    rounds: int
    data: Path | None
    folder: Path

    def bench(self, name: str, work: Work) -> Bench:
        return Bench(name, work, self.setup, self.folder / name, self.data)


def seconds_to_first_step(trial: Trial, subject: Sequence[object]) -> float:
    """From the command to the beginning of its first step."""
    out, setup = trial.folder / "run", trial.setup
    log = out / "metrics.jsonl"
    logged_at: list[float] = []

    def watch(_pid: int) -> None:
        if not logged_at and log.exists() and log.stat().st_size:
            logged_at.append(time.monotonic())

    options = ["--devices", "cpu", "--stop-after", 1, "--out", out]
    start = time.monotonic()
    execute(
        [setup.recipec, "run", *subject, *options], setup.environment("recipec"), watch=watch
    ).require_success()
    # A tiny run may end between two looks.
    watch(0)
    (step,) = read_steps(out, 1)
    shutil.rmtree(out)
    return float(logged_at[0] - start - step["tokens"] / step["tokens_per_s"])


def startup(trial: Trial) -> Iterator[str]:
    smollm2 = trial.bench("smollm2", BRIEF_TUNING)
    smollm2.prepare()
    subjects: dict[str, Sequence[object]] = {
        "The tiny model, from its recipe": ["gpt"],
        "SmolLM2, from its recipe": smollm2.recipe,
        "SmolLM2, from a plan": [smollm2.plan],
    }
    yield "| `recipec run`, with a warm cache | Seconds until the first step begins |\n|---|--:|"
    for name, subject in subjects.items():
        _warming, *times = (seconds_to_first_step(trial, subject) for _ in range(trial.rounds + 1))
        yield f"| {name} | {statistics.median(times):.2f} |"


def memory(trial: Trial) -> Iterator[str]:
    """Growth is linear if the last column is level."""
    yield "| `seq_len` of one `small` sample | Peak MiB | KiB for each added token |\n|--:|--:|--:|"
    last_len, last_peak = 0, 0.0
    for seq_len in SEQ_LENS:
        work = replace(SMALL, batch=1, seq_len=seq_len, steps=2)
        peak = trial.bench(f"small-{seq_len}", work).measure("recipec").peak_mib
        growth = f"{1024 * (peak - last_peak) / (seq_len - last_len):,.0f}" if last_len else ""
        yield f"| {seq_len:,} | {peak:,.0f} | {growth} |"
        last_len, last_peak = seq_len, peak


def data_wait(trial: Trial) -> Iterator[str]:
    yield "| Steps | Seconds a step | Waiting for data, ms | Share |\n|---|--:|--:|--:|"
    for work_name, work in {"llava": LLAVA, "qwen3-vl": QWEN3_VL}.items():
        sample = trial.bench(work_name, work).measure("recipec")
        # Only the first batch cannot be loaded ahead.
        groups = {"first": sample.steps[:WARM_UP_STEPS], "later": sample.steps[WARM_UP_STEPS:]}
        for name, steps in groups.items():
            seconds = statistics.mean(sample.tokens_per_step / it["tokens_per_s"] for it in steps)
            wait = statistics.mean(step["data_wait_s"] for step in steps)
            figures = f"{seconds:.2f} | {1000 * wait:.2f} | {wait / seconds:.2%}"
            yield f"| `{work_name}`, {name} | {figures} |"


def added_tokens_per_s(short: Record, long: Record) -> float:
    """The difference leaves out loading the model and reading the prompt."""
    if [short["tokens"], long["tokens"]] != NEW_TOKENS:
        raise Failed(f"the text ended after {long['tokens']} tokens\n{long['text']}")
    return float((long["tokens"] - short["tokens"]) / (long["seconds"] - short["seconds"]))


def generate(trial: Trial) -> Iterator[str]:
    bench, setup = trial.bench("generate", BRIEF_TUNING), trial.setup
    # A `gpt` run takes a prompt without the chat template. At this rate no weight changes.
    unchanged = runs.flags({"optimizer.lr": 1e-12})
    bench.recipec("run", *bench.recipe, *unchanged, "--devices", "cpu", "--out", bench.out)

    def ours(length: int) -> Record:
        options = ["--prompt", PROMPT, "--greedy", "--max-tokens", length, "--devices", "cpu"]
        ended = bench.recipec("generate", bench.out, *options, "--json")
        return {**runs.records(ended.stdout)[0], "seconds": ended.seconds}

    peer = script_command(
        "pytorch_generate.py",
        model=SMOLLM2,
        prompt=PROMPT,
        lengths=NEW_TOKENS,
        threads=setup.threads,
    )
    ours(1)
    speeds = []
    for _ in range(trial.rounds):
        own = [ours(length) for length in NEW_TOKENS]
        theirs = runs.records(execute(peer, setup.environment("eager")).require_success().stdout)
        speeds.append((added_tokens_per_s(*own), added_tokens_per_s(*theirs)))
    own_speed, their_speed = map(statistics.median, zip(*speeds, strict=True))
    same = "yes" if own[-1]["text"] == theirs[-1]["text"] else "no"
    yield "| Greedy, new tokens/s | recipec | transformers | Ratio | Same text |"
    yield "|---|--:|--:|--:|---|"
    ratio = own_speed / their_speed
    yield f"| SmolLM2 | {own_speed:.1f} | {their_speed:.1f} | {ratio:.2f} | {same} |"


def answers(trial: Trial) -> Iterator[str]:
    """recipec is timed with its loading, and transformers without."""
    assert trial.data
    setup, prompts = trial.setup, trial.folder / "prompts.jsonl"
    records = runs.records((trial.data / "chat/dolly_3000.jsonl").read_text())
    # Without a context they are of like length, which spares transformers padding.
    questions = [record["instruction"] for record in records if not record["context"]][:QUESTIONS]
    lines = (json.dumps({"messages": [{"role": "user", "content": it}]}) for it in questions)
    prompts.write_text("\n".join(lines))

    def ours(*options: object) -> Record:
        command = [setup.recipec, "generate", f"hf:{SMOLLM2}", "--prompts", prompts, "--json"]
        command += ["--greedy", "--devices", "cpu", "--max-tokens", *options]
        ended = execute(command, setup.environment("recipec")).require_success()
        return {
            "seconds": ended.seconds,
            "texts": [it["text"] for it in runs.records(ended.stdout)],
        }

    def theirs(batch: int) -> Record:
        options = {"model": SMOLLM2, "prompts": prompts, "tokens": ANSWER_TOKENS, "batch": batch}
        command = script_command("pytorch_answer.py", **options, threads=setup.threads)
        ended = execute(command, setup.environment("eager")).require_success()
        return runs.records(ended.stdout)[0]

    sides = {
        "recipec": partial(ours, ANSWER_TOKENS),
        "recipec, one at a time": partial(ours, ANSWER_TOKENS, "--batch", 1),
        **{f"transformers, {size} at a time": partial(theirs, size) for size in PEER_BATCHES},
    }
    ours(0)
    rounds = [{name: side() for name, side in sides.items()} for _ in range(trial.rounds)]
    seconds = {name: statistics.median(it[name]["seconds"] for it in rounds) for name in sides}
    yield f"| {QUESTIONS} answers | Seconds | Over recipec's | The same text |\n|---|--:|--:|--:|"
    for name, result in rounds[0].items():
        pairs = zip(result["texts"], rounds[0]["recipec"]["texts"], strict=True)
        same = sum(one.strip() == other.strip() for one, other in pairs)
        ratio = seconds[name] / seconds["recipec"]
        yield f"| {name} | {seconds[name]:.1f} | {ratio:.2f} | {same} |"


def epochs(trial: Trial) -> Iterator[str]:
    """Each step is an epoch. The very first also warms up, so an empty cache is a second run's."""
    work = replace(LLAVA, stage=1, steps=4)

    def bench(limit: str) -> Bench:
        variables = {"RECIPEC_CACHE": str(trial.folder / "cache"), "RECIPEC_CACHE_LIMIT": limit}
        setup = replace(trial.setup, recipec_environment=variables)
        return replace(trial, setup=setup).bench("stage-1", work)

    benches = [bench("1B"), bench("1GB")]
    rounds = [[it.measure("recipec") for it in benches] for _ in range(trial.rounds)]
    first, later = zip(*rounds, strict=True)
    yield "| `llava` stage 1 | Tokens/s | Ratio |\n|---|--:|--:|"
    yield f"| Without the tower's features | {speed_of(first):.0f} | |"
    yield f"| With them | {speed_of(later):.0f} | {ratio_with_spread(later, first)} |"


PARTS: dict[str, Callable[[Trial], Iterator[str]]] = {
    "startup": startup,
    "memory": memory,
    "generate": generate,
    "answers": answers,
    "data-wait": data_wait,
    "epochs": epochs,
}


def main() -> None:
    parser = common_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    args = parser.parse_args()
    real = [name for name in args.only if name in ("answers", "data-wait", "epochs")]
    if real and not args.data:
        parser.error(f"--data is needed for {' and '.join(real)}: {DATA_HELP}")

    setup = Setup(args.recipec, "cpu", "f32", args.threads, lasting_cache())
    for name in args.only:
        print(f"measuring {name}", file=sys.stderr)
        with tempfile.TemporaryDirectory() as folder:
            table = list(PARTS[name](Trial(setup, args.rounds, args.data, Path(folder))))
        print(*table, "", sep="\n", flush=True)
    print(conditions(setup, args.rounds))


if __name__ == "__main__":
    try:
        main()
    except Failed as failure:
        sys.exit(str(failure))
