"""Turns an exception into a problem that shows the author's own frames."""

import itertools
import sys
import traceback
from pathlib import Path
from typing import NamedTuple

from .problems import Problem

_MOST_FRAMES = 12
_MOST_CAUSES = 3


class _Frame(NamedTuple):
    file: str
    line: int
    function: str


class Sources:
    """The imported files under `root`. They are read now, as the sandbox will have no files."""

    def __init__(self, root: Path) -> None:
        self._root = root
        files = (getattr(module, "__file__", None) for module in list(sys.modules.values()))
        self._lines = {
            str(path): path.read_bytes().decode(errors="replace").split("\n")
            for path in map(Path, filter(None, files))
            if path.suffix == ".py"
            and path.is_relative_to(root)
            and path.parent != Path(__file__).parent
        }

    def problem(self, error: BaseException) -> Problem:
        frames = self._frames(error)
        at = f"{self._short(frames[-1])}:{frames[-1].line}" if frames else None
        lines = self._shown(error)
        cause: BaseException | None = error
        for _ in range(_MOST_CAUSES):
            if cause := _cause(cause):
                first, *rest = self._shown(cause)
                lines += [f"It followed {first}", *rest]
        return Problem("guest-failed", "\n".join(lines), at=at, hint=_hint(error))

    def _frames(self, error: BaseException) -> list[_Frame]:
        return [
            _Frame(frame.f_code.co_filename, line, frame.f_code.co_name)
            for frame, line in traceback.walk_tb(error.__traceback__)
            if frame.f_code.co_filename in self._lines
        ]

    def _short(self, frame: _Frame) -> Path:
        return Path(frame.file).relative_to(self._root)

    def _shown(self, error: BaseException) -> list[str]:
        entries = []
        for frame, repeats in itertools.groupby(self._frames(error)):
            count = len(list(repeats))
            times = f" ({count} times)" if count > 1 else ""
            source = "".join(self._lines[frame.file][frame.line - 1 : frame.line]).strip()
            place = f'File "{self._short(frame)}", line {frame.line}, in {frame.function}'
            entries.append(f"  {place}{times}\n    {source}")
        if len(entries) > _MOST_FRAMES:
            entries[1 : 1 - _MOST_FRAMES] = ["  ..."]
        title = type(error).__name__ + (f": {error}" if str(error) else "")
        return [title, "Traceback (most recent call last):", *entries] if entries else [title]


def _cause(error: BaseException | None) -> BaseException | None:
    if error is None:
        return None
    return error.__cause__ if error.__suppress_context__ else error.__context__


def _hint(error: BaseException) -> str | None:
    if isinstance(error, ImportError):
        return f"import {error.name or 'it'} at the top of app.py: only those modules are built in"
    if type(error) is LookupError and "encoding" in str(error):
        return "import its codec at the top of app.py, as in `import encodings.cp1252`"
    if isinstance(error, OSError):
        return "the sandbox has no files and no network: read inputs through the context"
    return None
