"""One thing that a subscription lacks, with the way to mend it."""

from __future__ import annotations

import logging
import shlex
from collections.abc import Collection, Iterable
from typing import NamedTuple

from walbeam.errors import PrerequisiteError
from walbeam.io.postgres.connections import Connection, Side, literal, quote

log = logging.getLogger(__name__)
_SHOWN_PROBLEMS = 10


class Problem(NamedTuple):
    side: Side
    cause: str  # and the way out, if SQL is not the only one
    sql: str = ""  # the fix, to be run on that side
    fatal: bool = True  # `walbeam run` is sure to fail; otherwise that depends on what it will meet
    optional: bool = False  # it only costs speed, so `check` mentions it and still succeeds
    recurs: bool = False  # once it has stopped one transaction, it will stop the next ones too

    def __str__(self) -> str:
        return f"{self.cause} Run on the {self.side}: {self.sql}" if self.sql else self.cause


def require(*groups: Iterable[Problem]) -> None:
    problems = list(dict.fromkeys(problem for group in groups for problem in group))
    if fatal := [str(problem) for problem in problems if problem.fatal]:
        more = len(problems) - len(fatal[:_SHOWN_PROBLEMS])
        rest = [f"And {more} more, which `walbeam check` lists."] if more else []
        raise PrerequisiteError("\n".join(fatal[:_SHOWN_PROBLEMS] + rest))
    if problems:
        log.info("Problems that may stop the stream later: %d. `walbeam check` lists them.", len(problems))


def resync_command(labels: Collection[str]) -> str:
    return f"walbeam resync {shlex.join(labels) if len(labels) <= 3 else '--all'}"


def role_of(connection: Connection) -> str:
    """Quoted for SQL."""
    return quote(connection.value("SELECT current_user"))


def setting_problem(connection: Connection, cause: str, name: str, value: object, fatal: bool = True) -> Problem:
    """For a setting that takes a restart."""
    return Problem(connection.side, cause, f"ALTER SYSTEM SET {name} = {literal(value)}; -- then restart it", fatal)
