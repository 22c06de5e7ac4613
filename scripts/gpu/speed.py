"""The rows of the benchmark: one round of recipec, eager PyTorch and compiled PyTorch."""

import statistics
from functools import partial

from machine import Machine
from session import OK, SKIPPED, SLOW
from sides import PEERS, Bench, Sample, Setup, require_same_work, usable_cpus
from workloads import WORKS

# Over eager PyTorch, on an H100.
AIM = 1.2


def check_speed(machine: Machine, *, skip_compile: bool) -> None:
    session, work = machine.session, "gpt2-gpu" if machine.is_gpu else "tiny"
    binary, cache = str(machine.binary), machine.folder / "benchmark-cache"
    setup = Setup(binary, machine.device, "bf16", usable_cpus(), cache, machine.environment)
    bench = Bench(work, WORKS[work], setup, machine.folder / "benchmark")
    samples: dict[str, Sample] = {}
    speeds: dict[str, float] = {}

    def measure(side: str) -> str:
        sample = samples[side] = bench.measure(side, session.execute)
        if side in PEERS and "recipec" in samples:
            require_same_work(bench.work, samples["recipec"], sample)
        speeds[side] = statistics.median(sample.tokens_per_s)
        parts = [f"{speeds[side]:,.0f} tokens/s"]
        if sample.peak_mib:
            parts.append(f"{sample.peak_mib:,.0f} MiB")
        if side in PEERS and "recipec" in speeds:
            parts.append(f"recipec is {speeds['recipec'] / speeds[side]:.2f} times as fast")
        return ", ".join(parts)

    for side in ("recipec", *PEERS):
        name = f"benchmark {work}, bf16: {side}"
        if side == "compiled" and skip_compile:
            session.add(name, SKIPPED, "--skip-compile")
        else:
            # Compiling takes minutes.
            session.allow(until=session.until, each=session.until if side == "compiled" else 75)
            session.check(name, partial(measure, side))

    if machine.is_gpu and {"recipec", "eager"} <= speeds.keys():
        ratio = speeds["recipec"] / speeds["eager"]
        detail = f"{ratio:.3f} times eager PyTorch; the aim on an H100 is {AIM}"
        session.add("speed", OK if ratio >= AIM else SLOW, detail)
