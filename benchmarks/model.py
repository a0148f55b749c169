"""What the benchmark runs (a workload), and who runs it (a variant)."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path

from tests.support.command import MODULE

Figures = dict[str, float]


class BenchmarkError(Exception):
    """A run gave no figure that can be trusted."""


def _script(name: str) -> tuple[str, ...]:
    return sys.executable, str(Path(__file__).with_name(name))


@dataclass(frozen=True)
class Variant:
    """A way to subscribe. A script in `program` gets the arguments and WALBEAM_* variables that the command would."""

    name: str
    title: str
    options: tuple[str, ...] = ()
    program: tuple[str, ...] = _script("loaded.py")


NATIVE = Variant("native", "Native")
DUMP = Variant("dump", "`pg_dump` and `pg_restore`")
WALBEAM = Variant("walbeam", "walbeam")
LAUNCH = Variant("launch", "walbeam, from its launch", program=MODULE)
SPARK = Variant("spark", "Spark", ("--runner", "spark"))
CHANGE_LOG = Variant("change-log", "`--change-log`", ("--change-log", "change-log"))
STEP = Variant("step", "a user's step", program=_script("with_step.py"))
ONE_WRITER = Variant("writers-1", "`--writers 1`", ("--writers", "1"))
FOUR_WRITERS = Variant("writers-4", "`--writers 4`", ("--writers", "4"))
FLOORS = Variant("floors", "Floors")  # not a subscriber: each server's share of the work, done alone


class Method(Enum):
    BACKLOG = auto()
    COPY = auto()
    WHOLE_DATABASE = auto()
    LARGE_COMMIT = auto()
    SMALL_COMMITS = auto()
    IDLE = auto()
    VERIFY = auto()


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    group: str
    schema: str
    rows: str = ""  # there before the subscription; it must give the same rows on both servers
    load: Sequence[str] = ()
    changes: int = 0  # row changes in the load, or rows to copy or compare
    method: Method = Method.BACKLOG
    goal: float | None = None  # the peer's time divided by walbeam's
    in_mean: bool = False
    variants: tuple[Variant, ...] = (NATIVE, WALBEAM, LAUNCH)
    source_only: str = ""
    target_only: str = ""
    walbeam_options: tuple[str, ...] = ()
    native_options: Mapping[str, str] = field(default_factory=dict)
    source_round_trip: float = 0.0  # seconds added by a proxy
    target_round_trip: float = 0.0

    @property
    def peer(self) -> Variant:
        """What walbeam is compared with."""
        return DUMP if DUMP in self.variants else NATIVE
