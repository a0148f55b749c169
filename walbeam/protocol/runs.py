"""Runs: the elements that Read emits and Dispatch routes.

A run's payload is a series of frames, each a 4-byte length and a pgoutput message: Begin, Commit, Insert, Update,
Delete or Truncate, without the xid prefix of a stream. One frame is walbeam's own: a savepoint, `X`, stands wherever
a streamed transaction enters a subtransaction.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import NamedTuple

from walbeam.options import Streaming
from walbeam.protocol.messages import Ending

RUN_SIZE = 2 << 20
RELEASE_SIZE = 2 * RUN_SIZE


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
    FRAGMENT = auto()  # some or all of one transaction that is too big for a block, or is prepared
    RESOLVE = auto()  # COMMIT PREPARED or ROLLBACK PREPARED
    SEGMENT = auto()  # changes of a streamed transaction
    ABORT = auto()  # of a streamed transaction or one of its subtransactions
    RELEASE = auto()  # a place in the commit sequence for about RELEASE_SIZE of a transaction's held segments
    FINISH = auto()  # the commit or prepare of a streamed transaction
    PLACEHOLDER = auto()  # Dispatch kept or dropped this run's content, so only its number goes on


STREAMED = (Kind.SEGMENT, Kind.ABORT, Kind.RELEASE, Kind.FINISH)


class SavepointId(NamedTuple):
    """A run, and the ordinal of a savepoint frame in its payload."""

    sequence: int
    ordinal: int


class Marking(NamedTuple):
    """What a commit stores while prepared transactions are involved. See `undecided`."""

    position: int
    marked: tuple[int, ...]  # xids
    unmarked: tuple[int, ...]


class Facts(NamedTuple):
    """What Read tells Dispatch about a streamed transaction, as of one of its runs."""

    mode: Streaming = Streaming.ON
    writer: int | None = None  # the one that is set aside for it
    is_offer: bool = False  # only with this run may Dispatch take that writer
    writer_lags: bool = False
    wait_for_commit: bool = False  # a skip is set, a table is not ready, or the target has refused it before
    committed: bool = False  # on the publisher, which is still sending it
    open_transactions: int = 0
    spill_after: int = 0


class HeldSegment(NamedTuple):
    """A segment that waits for its commit, in memory or in a spill file. `held.ages` says what an age is."""

    sequence: int
    tables: dict[int, Table]
    size: int
    greatest_age: int  # of the subtransactions up to its end
    payload: bytes = b""
    ages: bytes = b""  # a uint32 for each savepoint frame in the payload
    path: str = ""  # of the file that has the payload and the ages instead
    void_from: int | None = None  # it is rolled back from the first savepoint of this age or more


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
    subxids: bytes = b""  # four bytes for each savepoint frame in the payload; in an abort, the subtransaction
    bulk_load: bool = False  # it has only inserts, some of which share a record of the log, as those of COPY do
    facts: Facts = field(default_factory=Facts)

    # Set by Dispatch.
    writer: int | None = None  # the writer that has the transaction open
    rollback_to: SavepointId | None = None
    released: tuple[HeldSegment, ...] = ()
    obsolete: tuple[str, ...] = ()  # spill files that are no longer needed once this run is planned
