"""Compare recipec's training speed and peak memory with PyTorch's, on the CPU or one GPU.

Prints a Markdown table. Run it on an otherwise idle machine. After Ctrl-C, the table has the
works that were finished.
Downloads SmolLM2-135M-Instruct, SigLIP-base and t5-small.
"""

# A child's peak RSS starts from its parent's, so this process must import nothing large.
import argparse
import os
import platform
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "common"))

import runs
from inputs import DATA_HELP, needs_real_data
from processes import Failed, execute
from sides import (
    ISA_LIMITS,
    OWN_F32,
    PEERS,
    WARM_UP_STEPS,
    Bench,
    Sample,
    Setup,
    lasting_cache,
    require_same_work,
    script_command,
    usable_cpus,
)
from workloads import CPU_WORKS, GPU_WORKS, WORKS

RELEASE_BUILD = Path(__file__).resolve().parents[2] / "target/release/recipec"
SIDE_NAMES = {"recipec": "recipec", OWN_F32: "recipec in f32"}
HEADER = (
    "| Work | Tokens a step | Side | Tokens/s | GFLOP/s | Of the ceiling | Peak MiB "
    "| Speed ratio | Memory ratio |\n"
    "|---|--:|---|--:|--:|--:|--:|--:|--:|"
)


class Ceiling:
    """Each library's rates so far, in FLOP/s. Other tenants can spoil any one measurement."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.rates: dict[str, list[float]] = {}

    def measure(self) -> None:
        setup = self.setup
        command = script_command(
            "ceiling.py", device=setup.device, precision=setup.precision, threads=setup.threads
        )
        (rates,) = runs.records(
            execute(command, setup.environment("eager")).require_success().stdout
        )
        for name, own in rates.items():
            self.rates.setdefault(name, []).extend(own)

    def __str__(self) -> str:
        return " and ".join(
            f"{name}'s {max(rates) / 1e9:,.0f} (median {statistics.median(rates) / 1e9:,.0f})"
            for name, rates in self.rates.items()
        )


def measure(
    bench: Bench, peers: Sequence[str], rounds: int, ceiling: Ceiling
) -> dict[str, list[Sample]]:
    order = ["recipec", *peers]
    samples: dict[str, list[Sample]] = {side: [] for side in order}
    for number in range(1, rounds + 1):
        for side in order:
            print(f"{bench.name}, round {number} of {rounds}: {side}", file=sys.stderr)
            samples[side].append(bench.measure(side))
            require_same_work(bench.work, samples["recipec"][0], samples[side][-1])
        ceiling.measure()
        # No side should always be the one that meets a cool or a busy machine.
        order.reverse()
    return samples


def speed_of(rounds: Sequence[Sample]) -> float:
    return statistics.median(speed for run in rounds for speed in run.tokens_per_s)


def share_with_spread(rounds: Sequence[Sample], ceiling_tokens_per_s: float) -> str:
    each = [100 * speed_of([run]) / ceiling_tokens_per_s for run in rounds]
    spread = f" ({min(each):.0f}–{max(each):.0f})" if len(each) > 1 else ""
    return f"{speed_of(rounds) / ceiling_tokens_per_s:.0%}{spread}"


def ratio_with_spread(ours: Sequence[Sample], theirs: Sequence[Sample]) -> str:
    each = [speed_of([own]) / speed_of([other]) for own, other in zip(ours, theirs, strict=True)]
    spread = f" ({min(each):.2f}–{max(each):.2f})" if len(each) > 1 else ""
    return f"{speed_of(ours) / speed_of(theirs):.3f}{spread}"


def table_rows(bench: Bench, samples: dict[str, list[Sample]], ceiling: float) -> Iterator[str]:
    def peak(side: str) -> float:
        return max(run.peak_mib for run in samples[side])

    for side, rounds in samples.items():
        is_peer, flops = side != "recipec", speed_of(rounds) * bench.flops_per_token()
        cells = [
            "" if is_peer else f"`{bench.name}`",
            "" if is_peer else f"{rounds[0].tokens_per_step:,}",
            SIDE_NAMES.get(side, f"PyTorch {side}"),
            f"{speed_of(rounds):,.0f}",
            f"{flops / 1e9:,.0f}",
            share_with_spread(rounds, ceiling / bench.flops_per_token()),
            f"{peak(side):,.0f}" if peak(side) else "-",
            ratio_with_spread(samples["recipec"], rounds) if is_peer else "",
            f"{peak('recipec') / peak(side):.2f}" if is_peer and peak(side) else "",
        ]
        yield f"| {' | '.join(cells)} |"


def cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    for line in cpuinfo.read_text().splitlines() if cpuinfo.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def conditions(setup: Setup, rounds: int) -> str:
    versions = [subprocess.check_output([setup.recipec, "--version"], text=True).strip()]
    versions += [f"{package} {version(package)}" for package in ("torch", "transformers")]
    return (
        f"CPU: {cpu_name()}. Instructions: {setup.isa}. "
        f"Threads: {setup.threads}. Precision: {setup.precision}. "
        f"Rounds: {rounds}. Versions: {', '.join(versions)}."
    )


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def beyond_warm_up(text: str) -> int:
    if int(text) <= WARM_UP_STEPS:
        raise argparse.ArgumentTypeError(f"must be at least {WARM_UP_STEPS + 1}")
    return int(text)


def program(text: str) -> str:
    if not shutil.which(text):
        hint = "build it with `cargo build --release`"
        raise argparse.ArgumentTypeError(f"{text} is not a program; {hint}")
    return text


def one_device(text: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:[0-9]+)?", text):
        raise argparse.ArgumentTypeError("expected cpu, cuda or one GPU, as in cuda:1")
    # To recipec, `cuda` alone means every GPU.
    return "cuda:0" if text == "cuda" else text


def common_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    option = parser.add_argument
    option("--recipec", type=program, default=str(RELEASE_BUILD))
    option("--data", type=Path, metavar="DIR", help=DATA_HELP)
    option("--rounds", type=positive, default=3, help="default: 3")
    option("--threads", type=positive, default=usable_cpus(), help="default: all")
    return parser


def arguments() -> argparse.Namespace:
    parser = common_parser(__doc__)
    option = parser.add_argument
    option("--devices", type=one_device, default="cpu", help="cpu (default), cuda or cuda:N")
    option("--precision", choices=["f32", "bf16"], help="default: bf16 on a GPU, else f32")
    option("--isa", choices=ISA_LIMITS, default="native", help="hold all sides to it")
    peers = [*PEERS, OWN_F32]
    option(
        "--peer", action="append", choices=[*peers, "none"], help="repeatable; default: PyTorch's"
    )
    option("--work", action="append", choices=WORKS, help="repeatable; default: by the device")
    option("--steps", type=beyond_warm_up, help="of each run; default: by the work")
    option("--keep", type=Path, metavar="DIR", help="keep each plan and its inputs here")
    args = parser.parse_args()

    on_gpu = args.devices != "cpu"
    args.precision = args.precision or ("bf16" if on_gpu else "f32")
    args.work = list(dict.fromkeys(args.work or (GPU_WORKS if on_gpu else CPU_WORKS)))
    chosen = set(args.peer or PEERS)
    if "none" in chosen and len(chosen) > 1:
        parser.error("--peer none goes with no other peer")
    args.peer = [peer for peer in peers if peer in chosen]
    real = [name for name in args.work if needs_real_data(WORKS[name])]
    if real and not args.data:
        parser.error(f"--data is needed for {' and '.join(real)}: {DATA_HELP}")
    return args


def main() -> None:
    args = arguments()
    on_gpu = args.devices != "cpu"
    # Each step has the same photos, whose features recipec would otherwise keep.
    uncached = {"RECIPEC_CACHE_LIMIT": "1B"}
    setup = Setup(
        args.recipec,
        args.devices,
        args.precision,
        args.threads,
        lasting_cache(),
        uncached,
        args.isa,
    )
    # A limit in the caller's environment would lower the ceiling.
    for name in [*ISA_LIMITS["avx2"], "OPENBLAS_L2_SIZE"]:
        os.environ.pop(name, None)
    ceiling = Ceiling(setup)
    ceiling.measure()

    results: list[tuple[Bench, dict[str, list[Sample]]]] = []
    gpu, failed = "", []
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.work:
            work = replace(WORKS[name], steps=args.steps or WORKS[name].steps)
            try:
                bench = Bench(name, work, setup, Path(args.keep or scratch) / name, args.data)
                samples = measure(bench, args.peer, args.rounds, ceiling)
            except Failed as failure:
                # The other works take minutes, and are still worth having.
                print(f"{name}: {failure}", file=sys.stderr)
                failed.append(name)
                continue
            except KeyboardInterrupt:
                failed.append(name)
                break
            results.append((bench, samples))
            gpu = f"GPU: {samples['recipec'][0].device}. " if on_gpu else ""

    memory = "rise in GPU memory that nvidia-smi saw" if on_gpu else "peak RSS"
    best = max(map(max, ceiling.rates.values()))
    print(
        HEADER,
        *(row for bench, samples in results for row in table_rows(bench, samples, best)),
        "",
        "Ratios are recipec over the peer, with the range over the rounds. "
        "Speed is the median of the steps after step "
        f"{WARM_UP_STEPS} of each round; memory is the highest {memory}.",
        f"The ceiling is the best matrix product between the rounds, of {ceiling} GFLOP/s. "
        "Every side is credited with the FLOPs that `recipec explain` counts.",
        gpu + conditions(setup, args.rounds),
        sep="\n",
    )
    if failed:
        raise Failed(f"unfinished: {', '.join(failed)}")


if __name__ == "__main__":
    try:
        main()
    except Failed as failure:
        sys.exit(str(failure))
