"""Runs the rows of the check within their time, and keeps the table and the log."""

import shlex
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import processes
from processes import Ended, Failed

OK, FAILED, SKIPPED = "ok", "FAILED", "SKIPPED"
# Correct, and slower than the aim. It does not fail the check.
SLOW = "SLOW"


class Session:
    def __init__(self, out: Path, workers: int = 1) -> None:
        self.workers, self.lock = workers, threading.Lock()
        out.mkdir(parents=True, exist_ok=True)
        self.table_path, self.log_path = out / "table.md", out / "log.txt"
        self.log_path.write_text("")
        self.rows: list[tuple[str, str, str, str]] = []
        self.start = time.monotonic()
        self.until = self.each = 0.0

    def elapsed(self) -> float:
        return time.monotonic() - self.start

    def allow(self, *, until: float, each: float) -> None:
        """Commands now get `each` seconds, and end when the session is `until` seconds old."""
        self.until, self.each = until, each

    def log(self, text: str) -> None:
        with self.log_path.open("a", encoding="utf-8") as log:
            print(text, file=log)

    def execute(
        self,
        command: Sequence[object],
        environment: Mapping[str, str],
        watch: Callable[[int], None] = lambda pid: None,
    ) -> Ended:
        limit = min(self.each, self.until - self.elapsed())
        if limit <= 0:
            raise Failed("not run: the rows before it took its time")
        ended = processes.execute(command, environment, limit=limit, watch=watch)
        line, ending = shlex.join(map(str, command)), f"{ended.status}, {ended.seconds:.1f} s"
        self.log(f"$ {line}\n{ended.stderr}{ended.stdout}[status {ending}]")
        return ended

    def together(self, jobs: Iterable[Callable[[], object]]) -> None:
        """Runs as many at once as there are workers."""
        if self.workers == 1:
            # In this thread, where a signal unwinds it.
            for job in jobs:
                job()
            return
        with ThreadPoolExecutor(self.workers) as pool:
            list(pool.map(lambda job: job(), jobs))

    def check(self, name: str, action: Callable[[], str]) -> bool:
        """Adds a row with what `action` returns. Whatever it raises fails that row alone."""
        self.log(f"\n== {name}")
        start = time.monotonic()
        try:
            verdict, detail = OK, action()
        except Failed as failure:
            verdict, detail = FAILED, str(failure)
        except Exception as error:
            verdict, detail = FAILED, f"{error!r}\n{traceback.format_exc()}"
        self.add(name, verdict, detail, f"{time.monotonic() - start:.0f}")
        return verdict == OK

    def add(self, name: str, verdict: str, detail: str, seconds: str = "") -> None:
        self.log(f"{verdict} {name}: {detail}")
        print(f"{self.elapsed():4.0f} s  {verdict:8}{name}", file=sys.stderr, flush=True)
        summary = detail.partition("\n")[0][:200].replace("|", "/")
        with self.lock:
            self.rows.append((name, verdict, seconds, summary))
            # After every row, so that it survives a machine that does not.
            self.table_path.write_text(self.table(), encoding="utf-8")

    def count(self, verdict: str) -> int:
        return sum(row[1] == verdict for row in self.rows)

    def table(self) -> str:
        width = max(len(row[0]) for row in self.rows)
        rows = [
            ("Check", "Result", "s", "Detail"),
            ("-" * width, "-" * 7, "--:", "---"),
            *self.rows,
        ]
        lines = [f"| {a:{width}} | {b:7} | {c:>3} | {d} |" for a, b, c, d in rows]
        counts = [f"{self.count(verdict)} {verdict.lower()}" for verdict in (OK, FAILED, SKIPPED)]
        return "\n".join([*lines, "", f"{', '.join(counts)}, in {self.elapsed():.0f} s.", ""])
