"""Run a command to its end, or to a time limit, and leave none of its processes behind."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

POLL_SECONDS = 0.005


class Failed(Exception):
    """A command, or what it produced, is not as it should be. The first line says how."""


@dataclass(frozen=True)
class Ended:
    # None if it ran out of time.
    status: int | None
    seconds: float
    stdout: str
    stderr: str
    peak_mib: float

    def require_success(self) -> "Ended":
        if self.status == 0:
            return self
        ending = "timed out" if self.status is None else f"exited with {self.status}"
        last_words = self.stderr.strip().rpartition("\n")[2]
        raise Failed(f"{ending} after {self.seconds:.0f} s: {last_words}\n{self.stderr}")


def execute(
    command: Sequence[object],
    environment: Mapping[str, str],
    *,
    limit: float = float("inf"),
    watch: Callable[[int], None] = lambda pid: None,
) -> Ended:
    """`environment` adds to this process's own. `watch` is called often while the command runs."""
    with (
        tempfile.TemporaryFile("w+", errors="replace") as stdout,
        tempfile.TemporaryFile("w+", errors="replace") as stderr,
    ):
        start = time.monotonic()
        child = subprocess.Popen(
            [str(word) for word in command],
            env={**os.environ, **environment},
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            process_group=0,
        )
        try:
            # Unlike getrusage, wait4 reports this child alone.
            while not (waited := os.wait4(child.pid, os.WNOHANG))[0]:
                if time.monotonic() - start > limit:
                    break
                watch(child.pid)
                time.sleep(POLL_SECONDS)
        finally:
            # Without waiting: a process that is stuck in a GPU's driver may never end.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
        pid, status, usage = waited
        if pid:
            child.returncode = os.waitstatus_to_exitcode(status)
        stdout.seek(0)
        stderr.seek(0)
        peak_mib = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
        seconds = time.monotonic() - start
        return Ended(child.returncode, seconds, stdout.read(), stderr.read(), peak_mib)
