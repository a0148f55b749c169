"""Runs: the elements that Read emits and Dispatch routes.

A run's payload is a series of frames, each a 4-byte length and a pgoutput message: Begin, Commit, Insert, Update,
Delete or Truncate, without the xid prefix of a stream. One frame is walbeam's own: a mark, `X`, stands wherever a
streamed transaction enters a subtransaction.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import NamedTuple

from walbeam.protocol.messages import Ending


class Matching(IntEnum):
    """How the target finds the row that an UPDATE or DELETE means."""

    KEY = auto()  # by a unique index
    ANY_EQUAL = auto()  # any one of the rows that equal the old one
    NONE = auto()  # it cannot: the table takes inserts only


class Table(NamedTuple):
    """What Plan must know of a published table and its counterpart on the target. Small, as each run carries it."""

    version: int  # names this definition for as long as the connection lasts
    definition: bytes  # the Relation message
    element_types: tuple[int, ...]  # for each column, the type OID under which its values travel in arrays
    key: tuple[int, ...]  # the columns that identify a row
    matching: Matching
    binary: bool
    in_order: bool = False  # the target has replica triggers or rules, which must see each change
    one_key: bool = False  # changes to different keys may still depend on each other
    alone: bool = False  # a deferred trigger must run at the end of each transaction, so none shares a block


class Kind(Enum):
    BLOCK = auto()  # whole ordinary transactions; none if it only moves the position
    FRAGMENT = auto()  # a piece of one transaction that is too big for a block, or is prepared
    RESOLVE = auto()  # COMMIT PREPARED or ROLLBACK PREPARED
    SEGMENT = auto()  # changes of a streamed transaction
    ABORT = auto()  # of a streamed transaction or one of its subtransactions
    FINISH = auto()  # the commit or prepare of a streamed transaction
    PLACEHOLDER = auto()  # Dispatch kept or dropped this run's content, so only its number goes on


class SavepointId(NamedTuple):
    """The place where a subtransaction's changes start: a run, and the ordinal of the mark in its payload."""

    sequence: int
    ordinal: int


class Marking(NamedTuple):
    """What a commit stores while prepared transactions are involved. See `undecided`."""

    position: int
    marked: tuple[int, ...]  # xids
    unmarked: tuple[int, ...]


@dataclass(frozen=True)
class HeldSegment:
    """A segment that waits for its commit, in memory or in a spill file."""

    sequence: int
    tables: dict[int, Table]
    payload: bytes = b""
    path: str = ""
    cut: int | None = None  # the ordinal of the mark from which on it was rolled back


@dataclass(frozen=True)
class Run:
    sequence: int
    kind: Kind
    payload: bytes = b""
    tables: dict[int, Table] = field(default_factory=dict)
    xid: int = 0
    finish_lsn: int = 0  # of the one transaction that it belongs to, where that is known
    ending: Ending | None = None
    skipped: bool = False
    transactions: int = 0
    counts: tuple[str, ...] = ()  # the stored counters that it raises by one
    marking: Marking | None = None
    reordered: bool = False  # prepared transactions are out of place, so the block can only commit as a whole

    # Streamed transactions only.
    ordinal: int = 0  # counts the transaction's runs from 0
    writer: int | None = None  # the writer that holds the transaction
    hold: bool = False  # it has no writer, or its writer takes no more before the commit
    drains: bool = False  # it is held, but known to commit, so its writer can start on the oldest pieces
    memory_limit: int = 0
    subxids: bytes = b""  # four bytes for each mark in the payload; in an abort, the subtransaction

    # Set by Dispatch.
    rollback_to: SavepointId | None = None
    pieces: tuple[HeldSegment, ...] = ()
    obsolete: tuple[str, ...] = ()  # spill files that are no longer needed once this run is applied
