"""Compare recipec's training speed and peak memory with PyTorch's, on the CPU or one GPU.

Prints a Markdown table. Run it on an otherwise idle machine.
"""

# A child's peak RSS starts from its parent's, so this process must import nothing large.
import argparse
import platform
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "common"))

from processes import Failed
from sides import PEERS, WARM_UP_STEPS, Bench, Sample, Setup, usable_cpus
from workloads import CPU_WORKS, GPU_WORKS, WORKS

HERE = Path(__file__).resolve().parent


def measure(name: str, setup: Setup, peers: Sequence[str], rounds: int) -> dict[str, list[Sample]]:
    order = ["recipec", *peers]
    samples: dict[str, list[Sample]] = {side: [] for side in order}
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(name, setup, Path(folder))
        for number in range(1, rounds + 1):
            for side in order:
                print(f"{name}, round {number} of {rounds}: {side}", file=sys.stderr)
                samples[side].append(bench.measure(side))
            # No side should always be the one that meets a cool or a busy machine.
            order.reverse()
    return samples


def table_row(name: str, peer: str, ours: list[Sample], theirs: list[Sample]) -> str:
    sides = (ours, theirs)
    speeds = [statistics.median(s for run in side for s in run.tokens_per_s) for side in sides]
    peaks = [max(run.peak_mib for run in side) for side in sides]
    cells = [
        f"{a:,.0f} | {b:,.0f} | {a / b:.2f}" if a and b else "- | - | -" for a, b in (speeds, peaks)
    ]
    return f"| `{name}` | {peer} | {' | '.join(cells)} |"


def cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    for line in cpuinfo.read_text().splitlines() if cpuinfo.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def one_device(text: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:[0-9]+)?", text):
        raise argparse.ArgumentTypeError("expected cpu, cuda or one GPU, as in cuda:1")
    # To recipec, `cuda` alone means every GPU.
    return "cuda:0" if text == "cuda" else text


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    option("--recipec", default=str(HERE.parents[1] / "target/release/recipec"))
    option("--devices", type=one_device, default="cpu", help="cpu (default), cuda or cuda:N")
    option("--precision", choices=["f32", "bf16"], help="default: bf16 on a GPU, else f32")
    option("--peer", action="append", choices=PEERS, help="repeatable; default: both on a GPU")
    option("--work", action="append", choices=WORKS, help="repeatable; default: by the device")
    option("--rounds", type=positive, default=3, help="default: 3")
    option("--threads", type=positive, default=usable_cpus(), help="default: all")
    args = parser.parse_args()
    if not shutil.which(args.recipec):
        parser.error(f"{args.recipec} is not a program; build it with `cargo build --release`")
    return args


def main() -> None:
    args = arguments()
    on_gpu = args.devices != "cpu"
    precision = args.precision or ("bf16" if on_gpu else "f32")
    peers = list(dict.fromkeys(args.peer or (PEERS if on_gpu else ["eager"])))
    setup = Setup(args.recipec, args.devices, precision, args.threads)

    versions = [subprocess.check_output([args.recipec, "--version"], text=True).strip()]
    versions += [f"{package} {version(package)}" for package in ("torch", "transformers")]
    rows = []
    for name in args.work or (GPU_WORKS if on_gpu else CPU_WORKS):
        samples = measure(name, setup, peers, args.rounds)
        rows += [table_row(name, peer, samples["recipec"], samples[peer]) for peer in peers]

    memory = "rise in GPU memory that nvidia-smi saw" if on_gpu else "peak RSS"
    gpu = f"GPU: {samples['recipec'][0].device}. " if on_gpu else ""
    print(
        "| Work | PyTorch | recipec tokens/s | PyTorch tokens/s | Speed ratio "
        "| recipec peak MiB | PyTorch peak MiB | Memory ratio |",
        "|---|---|--:|--:|--:|--:|--:|--:|",
        *rows,
        "",
        f"Ratios are recipec over PyTorch. Speed is the median step after the first "
        f"{WARM_UP_STEPS} of each round; memory is the highest {memory}.",
        f"{gpu}CPU: {cpu_name()}. Threads: {args.threads}. Precision: {precision}. "
        f"Rounds: {args.rounds}. Versions: {', '.join(versions)}.",
        sep="\n",
    )


if __name__ == "__main__":
    try:
        main()
    except Failed as failure:
        sys.exit(str(failure))
