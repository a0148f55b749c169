"""What Read knows of the streamed transactions that are open, and tells Dispatch with each of their runs.

Dispatch sees one transaction at a time, so it cannot know whether a writer is free. Read sets one aside and offers it
with a run. If Dispatch does not take it, Apply says so, and the writer is free again.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass

from walbeam.options import Streaming
from walbeam.protocol.runs import Facts, Run

_LONG_TRANSACTION = 4  # runs; a shorter one is not worth asking the publisher about


@dataclass
class _Transaction:
    runs: int = 0
    unapplied: int = 0  # bytes that Dispatch holds, or may yet hold
    writer: int | None = None
    offered_with: int | None = None  # the sequence number of the run that offered the writer
    committed: bool = False
    changes_schema: bool = False


class StreamedTransactions:
    """The reader, the writers and the supervisor each call this from their own threads."""

    def __init__(
        self,
        mode: Streaming,
        writers: int,
        spill_after: int,
        refused_xids: frozenset[int] = frozenset(),
        is_lagging: Callable[[int], bool] = lambda writer: False,
    ) -> None:
        self._mode = mode
        self._spill_after = spill_after
        self._refused_xids = refused_xids
        self._is_lagging = is_lagging
        self._lock = threading.Lock()
        self._free_writers = list(reversed(range(writers)))  # last in, first out: an open connection is used again
        self._open: dict[int, _Transaction] = {}
        self._wait_for_commit = False

    def facts_for(self, run: Run) -> Facts:
        """Call this for each run of a streamed transaction, in order."""
        with self._lock:
            own = self._open.setdefault(run.xid, _Transaction())
            if own.writer is None and self._free_writers and (own.runs == 0 or own.committed):
                own.writer, own.offered_with = self._free_writers.pop(), run.sequence
            own.runs += 1
            own.unapplied += len(run.payload)
            return Facts(
                mode=self._mode,
                writer=own.writer,
                is_offer=own.offered_with == run.sequence,
                writer_lags=own.writer is not None and (own.changes_schema or self._is_lagging(own.writer)),
                wait_for_commit=self._wait_for_commit or own.changes_schema or run.xid in self._refused_xids,
                committed=own.committed,
                open_transactions=len(self._open),
                spill_after=self._spill_after,
            )

    def close(self, xid: int) -> None:
        with self._lock:
            self._free_writer(self._open.pop(xid))

    def note_applied(self, run: Run) -> None:
        """Learn what Dispatch has made of a run."""
        with self._lock:
            if own := self._open.get(run.xid):
                own.unapplied -= len(run.payload) + sum(segment.size for segment in run.released)
                if own.offered_with == run.sequence and run.writer is None:
                    self._free_writer(own)

    def note_committed(self, xid: int) -> None:
        """The publisher has committed the transaction, but is still sending it."""
        with self._lock:
            if own := self._open.get(xid):
                own.committed = True

    def note_schema_change(self, xid: int) -> None:
        """The rest of it is held until its end, so that schema changes are made in the order of their commits."""
        with self._lock:
            self._open.setdefault(xid, _Transaction()).changes_schema = True

    def wait_for_commits(self, wait: bool) -> None:
        """Whether transactions that have no writer yet must do without one."""
        with self._lock:
            self._wait_for_commit = wait

    def unapplied_size(self, xid: int) -> int:
        with self._lock:
            return self._open[xid].unapplied

    def open_xids(self) -> list[int]:
        with self._lock:
            return list(self._open)

    def long_held_xids(self) -> list[int]:
        """The large transactions without a writer. If one has committed, a writer can start on it early."""
        with self._lock:
            held = {xid: own for xid, own in self._open.items() if own.writer is None and not own.committed}
            return [xid for xid, own in held.items() if own.runs > _LONG_TRANSACTION]

    def any_has_writer(self) -> bool:
        with self._lock:
            return any(own.writer is not None for own in self._open.values())

    def _free_writer(self, transaction: _Transaction) -> None:
        if transaction.writer is not None:
            self._free_writers.append(transaction.writer)
            transaction.writer = None
