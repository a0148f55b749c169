"""Prepared transactions that wait in Read for their decision.

One whose commit or rollback arrives before its block is cut could never be seen prepared on the target. It joins the
block as an ordinary transaction, which saves four commits. The others are prepared right after the block.

Until they are, the stored position must stay at the first of them, or a restart would lose it. So the transactions that
finish past that position are *marked* on the target, and passed over if they are sent again.
"""

from __future__ import annotations

import struct
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from walbeam.protocol.changes import frames
from walbeam.protocol.lsn import END_OF_LOG
from walbeam.protocol.messages import CommitPrepared, Ending, Prepare
from walbeam.protocol.runs import Marking

BEGIN_FRAME = struct.Struct(">IcQqI")
_COMMIT_FRAME = struct.Struct(">IcxQQq")
_MOST_OVERTAKING = 256 << 10  # of a block, since each transaction in it may need a mark
_MOST_WAITING = 2 << 20


class _Waiting(NamedTuple):
    prepare: Prepare
    changes: bytes
    offset: int  # where the block ended when it came


class Undecided:
    def __init__(self, marked: Mapping[int, int]) -> None:
        """`marked` gives, for each xid, a position by which its transaction has ended."""
        self.has_touched_block = False
        self._waiting: dict[int, _Waiting] = {}  # in the order of their prepares
        self._size = 0
        self._marked = dict(marked)
        self._new: list[int] = []

    def __len__(self) -> int:
        return len(self._waiting)

    def __contains__(self, xid: int) -> bool:
        return xid in self._waiting

    @property
    def block_limit(self) -> int:
        """The size from which the block must take no more transactions."""
        if not self._waiting:
            return END_OF_LOG
        return self._first().offset + _MOST_OVERTAKING if self._size < _MOST_WAITING else 0

    def add(self, prepare: Prepare, changes: bytes, offset: int) -> None:
        self._waiting[prepare.xid] = _Waiting(prepare, changes, offset)
        self._size += len(changes)
        self.has_touched_block = True

    def decide(self, decision: Ending) -> bytes:
        """Give the frames of an ordinary transaction with the same effect."""
        changes = self._remove(decision.xid).changes
        begin = BEGIN_FRAME.pack(BEGIN_FRAME.size - 4, b"B", decision.lsn, decision.time, decision.xid)
        commit = _COMMIT_FRAME.pack(_COMMIT_FRAME.size - 4, b"C", decision.lsn, decision.end_lsn, decision.time)
        return begin + (changes if isinstance(decision, CommitPrepared) else b"") + commit

    def release(self) -> Iterator[tuple[Prepare, bytes]]:
        """Each one stops waiting as it is given."""
        while self._waiting:
            yield self._remove(self._first().prepare.xid)[:2]
        self.has_touched_block = False

    def note_block(self, payload: bytes, repeated: Collection[int]) -> None:
        """Mark the block's transactions that have overtaken a waiting one, and learn where repeated ones end."""
        overtaking = self._first().offset if self._waiting else len(payload)
        xid = 0
        for at, _ in frames(payload, 0 if repeated else overtaking):
            if payload[at + 4] == ord("B"):
                xid = BEGIN_FRAME.unpack_from(payload, at)[-1]
            elif payload[at + 4] == ord("C") and (at > overtaking or xid in repeated):
                self.note_end(xid, _COMMIT_FRAME.unpack_from(payload, at)[3])
        self._waiting = {xid: waiting._replace(offset=0) for xid, waiting in self._waiting.items()}
        self.has_touched_block = bool(self._waiting)

    def note_end(self, xid: int, end_lsn: int) -> None:
        self._marked[xid] = end_lsn
        self._new.append(xid)

    def marking(self, reached: int) -> Marking | None:
        """What a commit must store, if that is more than having reached this position."""
        if not (self._marked or self._waiting):
            return None
        position = min(reached, self._first().prepare.lsn) if self._waiting else reached
        passed = tuple(xid for xid, end_lsn in self._marked.items() if end_lsn <= position)
        for xid in passed:
            del self._marked[xid]
        new, self._new = tuple(xid for xid in self._new if xid in self._marked), []
        return Marking(position, new, passed)

    def _first(self) -> _Waiting:
        return next(iter(self._waiting.values()))

    def _remove(self, xid: int) -> _Waiting:
        waiting = self._waiting.pop(xid)
        self._size -= len(waiting.changes)
        return waiting
