"""The route of each run of a streamed transaction. `choose_route` is the only place where that is decided."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from walbeam.options import Streaming
from walbeam.protocol.runs import Facts, Kind, Run, SavepointId

# Each open savepoint takes a place in the target's lock table, which all its sessions share.
MAX_SAVEPOINTS = 1000
# With more open transactions than this, segments go straight to files, so that buffers cannot add up.
MAX_BUFFERING = 4


class Action(Enum):
    FORWARD = auto()  # send the segment to its writer now
    HOLD = auto()  # buffer it, and spill past the memory limit
    DRAIN = auto()  # hold it, and send the oldest held segments to the writer
    ROLL_BACK = auto()  # undo a subtransaction
    DISCARD = auto()  # undo the whole transaction
    RELEASE = auto()  # send on the oldest held segments of a transaction that has ended
    FINISH = auto()  # send on the rest, and the commit or prepare


class Route(NamedTuple):
    action: Action
    writer: int | None


@dataclass
class Progress:
    """What Dispatch has done with a transaction so far."""

    runs: int = 0
    writer: int | None = None
    has_held: bool = False  # once a segment is held, later ones are too, to keep their order
    buffered: int = 0  # bytes
    savepoints: int = 0
    greatest_age: int = 0  # of the subtransactions in the held segments
    # The savepoints that the writer has, each with the age of its subtransaction (see `held.ages`).
    forwarded: list[tuple[int, SavepointId]] = field(default_factory=list)


def choose_route(run: Run, progress: Progress) -> Route:
    facts, writer = run.facts, progress.writer
    if run.kind is Kind.ABORT:
        return Route(Action.ROLL_BACK if run.subxids else Action.DISCARD, writer)
    if run.kind is not Kind.SEGMENT:
        return Route(Action.FINISH if run.kind is Kind.FINISH else Action.RELEASE, writer)

    savepoints = progress.savepoints + len(run.subxids) // 4
    can_drain = facts.committed and not savepoints  # held changes get no savepoints on the target
    starts_early = facts.mode is Streaming.PARALLEL or (facts.mode is Streaming.AUTO and run.bulk_load)
    if facts.is_offer and not facts.wait_for_commit and (can_drain if progress.has_held else starts_early):
        writer = facts.writer
    if writer is None or facts.writer_lags or savepoints > MAX_SAVEPOINTS:
        return Route(Action.HOLD, writer)
    if progress.has_held:
        return Route(Action.DRAIN if can_drain else Action.HOLD, writer)
    return Route(Action.FORWARD, writer)


def memory_limit(facts: Facts) -> int:
    """How many bytes of a held transaction may stay out of spill files."""
    return facts.spill_after if facts.open_transactions <= MAX_BUFFERING else 0
