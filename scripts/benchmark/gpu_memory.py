"""A program's GPU memory, seen from outside, so that every program is measured alike."""

import subprocess
import time

INTERVAL_SECONDS = 0.2
QUERY = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]


def used_mib() -> list[int]:
    """For each GPU, or for none if nvidia-smi does not tell."""
    try:
        return [int(line) for line in subprocess.check_output(QUERY, timeout=5).split()]
    except (OSError, ValueError, subprocess.SubprocessError):
        return []


class GpuMemory:
    """Takes the largest rise on any GPU, because nvidia-smi and CUDA number them differently."""

    def __init__(self) -> None:
        self.before = used_mib()
        self.peak_mib = 0
        self.due = 0.0

    def watch(self, _pid: int) -> None:
        if self.before and time.monotonic() >= self.due:
            rises = (now - before for now, before in zip(used_mib(), self.before, strict=False))
            self.peak_mib = max([self.peak_mib, *rises])
            self.due = time.monotonic() + INTERVAL_SECONDS
