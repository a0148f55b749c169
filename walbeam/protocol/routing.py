"""Which writer holds each streamed transaction. Read decides this, since it alone sees all of them in order."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from walbeam.options import Streaming

# Each open savepoint takes a place in the target's lock table, which all its sessions share.
MAX_SAVEPOINTS = 1000
# With more open transactions than this, segments go straight to files, so that buffers cannot add up.
MAX_BUFFERING = 4


@dataclass
class OpenStream:
    xid: int
    definitions: dict[int, bytes] = field(default_factory=dict)  # Relation messages, private until the commit
    runs: int = 0
    subxid: int = 0
    savepoints: int = 0
    writer: int | None = None
    hold: bool = False
    committed: bool = False  # on the publisher, whose sender is still behind
    drains: bool = False  # what is held goes to the writer bit by bit


@dataclass
class Router:
    mode: Streaming
    free_writers: list[int]
    spill_after: int
    spill_xids: frozenset[int] = frozenset()
    must_spill: bool = False  # a skip is set or a table is not ready
    is_lagging: Callable[[int], bool] = lambda writer: False
    open: dict[int, OpenStream] = field(default_factory=dict)

    @property
    def memory_limit(self) -> int:
        return self.spill_after if len(self.open) <= MAX_BUFFERING else 0

    def route(self, stream: OpenStream, bulk_load: bool, marks: int) -> None:
        """Set `writer` and `hold` for the stream's next segment. Once held, a stream stays held."""
        stream.savepoints += marks
        if stream.runs == 0:
            if self.mode is Streaming.PARALLEL or (self.mode is Streaming.AUTO and bulk_load):
                self._assign(stream)
        elif stream.writer is None and stream.committed and not stream.savepoints:
            stream.drains = self._assign(stream)
        stream.drains &= not stream.savepoints  # held changes get no savepoints on the target
        stream.hold = (
            stream.hold or stream.writer is None or stream.savepoints > MAX_SAVEPOINTS or self.is_lagging(stream.writer)
        )

    def _assign(self, stream: OpenStream) -> bool:
        if self.free_writers and not self.must_spill and stream.xid not in self.spill_xids:
            stream.writer = self.free_writers.pop()
        return stream.writer is not None

    def close(self, stream: OpenStream) -> None:
        del self.open[stream.xid]
        if stream.writer is not None:
            self.free_writers.append(stream.writer)  # last in, first out: an open connection is used again
