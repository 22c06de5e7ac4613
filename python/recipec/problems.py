"""Diagnostics."""

from collections.abc import Sequence
from typing import Literal

Severity = Literal["error", "warning", "note"]


class Problem(Exception):
    """One diagnostic. Raise it to stop, or pass it to `context.report` to carry on.

    `code` is a stable name such as `invalid-value`, `at` the parameter, input or file concerned,
    and `hint` how to fix it.
    """

    def __init__(
        self,
        code: str,
        message: str,
        *,
        at: str | None = None,
        hint: str | None = None,
        severity: Severity = "error",
    ) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.at = at
        self.hint = hint
        self.severity = severity
        # Found by the same step, and shown with it.
        self.others: list[Problem] = []

    def __str__(self) -> str:
        place = f" (at {self.at})" if self.at else ""
        own = f"{self.severity}[{self.code}]: {self.message}{place}"
        return "\n".join([own, *map(str, self.others)])


def stop_on_error(problems: Sequence[Problem]) -> None:
    """Raise the first error, if there is one, with all the other problems attached."""
    for problem in problems:
        if problem.severity == "error":
            problem.others = [other for other in problems if other is not problem]
            raise problem
