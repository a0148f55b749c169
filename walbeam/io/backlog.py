"""The runs that have been read but not yet applied. Read stops while it is full, which bounds all memory downstream."""

from __future__ import annotations

import threading
import time
from collections import Counter, deque
from collections.abc import Iterable

from walbeam.protocol.runs import RELEASE_SIZE, Kind, Run

SHARED_LIMIT = 48 << 20
WRITER_LIMIT = 12 << 20
LAGGING_AFTER_S = 5.0
_SMALLEST_BLOCK = 1 << 20
_RUN_OVERHEAD = 8 << 10
_WIDE = 32  # columns


def weight(run: Run) -> int:
    """About the memory that a run takes, in its payload or in its batch, whichever is larger."""
    if run.kind is Kind.RELEASE:
        return RELEASE_SIZE
    # A NULL is one byte in the payload, and four in a batch.
    is_wide = any(len(table.element_types) >= _WIDE for table in run.tables.values())
    return len(run.payload) + (3 * 8 * run.payload.count(b"n" * 8) if is_wide else 0) + _RUN_OVERHEAD


class Backlog:
    def __init__(self, writers: int = 1) -> None:
        self._shares = max(1, writers - 1)  # a second writer only fills gaps, and is not worth smaller blocks
        self._changed = threading.Condition()
        self._waiting: deque[Run] = deque()
        self._unfinished: dict[int, tuple[int | None, int, float]] = {}  # sequence -> writer, weight, time read
        self._load: Counter[int | None] = Counter()  # by streaming writer; None for all else
        self._growth = 1.0  # the last large block's weight for each byte
        self._closed = False

    def put(self, runs: Iterable[Run]) -> None:
        with self._changed:
            for run in runs:
                writer = run.facts.writer if run.kind is Kind.SEGMENT and not run.facts.writer_lags else None
                size = weight(run)
                self._unfinished[run.sequence] = (writer, size, time.monotonic())
                self._load[writer] += size
                if run.kind is Kind.BLOCK and len(run.payload) > _SMALLEST_BLOCK // 8:
                    self._growth = size / len(run.payload)
                self._waiting.append(run)
            self._changed.notify_all()

    def take(self, timeout: float) -> Run | None:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._closed, timeout)
            return self._waiting.popleft() if self._waiting else None

    def finish(self, run: Run) -> None:
        with self._changed:
            writer, size, _ = self._unfinished.pop(run.sequence)
            self._load[writer] -= size
            self._changed.notify_all()

    def close(self, discard: bool = False) -> None:
        """No more runs will come."""
        with self._changed:
            self._closed = True
            if discard:
                self._waiting.clear()
            self._changed.notify_all()

    @property
    def exhausted(self) -> bool:
        return self._closed and not self._waiting

    @property
    def idle(self) -> bool:
        """Whether a small run would be applied at once."""
        return self._load[None] == 0

    @property
    def empty(self) -> bool:
        return not self._unfinished

    @property
    def running_dry(self) -> bool:
        """Whether the writers have nothing to go on with after their present run."""
        return len(self._unfinished) <= self._shares

    @property
    def block_size(self) -> int:
        """The further the target is behind, the larger the blocks: they fold better, and touch each page less often."""
        size = min(max(4 * self._load[None] // self._shares, _SMALLEST_BLOCK), SHARED_LIMIT // 4)
        return int(size / self._shares / self._growth)

    def is_lagging(self, writer: int) -> bool:
        """Read does not wait for such a writer: the rest of its transaction goes to files."""
        with self._changed:
            if self._load[writer] < WRITER_LIMIT:
                return False
            oldest = next(read_at for holder, _, read_at in self._unfinished.values() if holder == writer)
            return time.monotonic() - oldest > LAGGING_AFTER_S

    def wait_for_room(self, timeout: float) -> bool:
        with self._changed:
            return self._changed.wait_for(self._has_room, timeout)

    def _has_room(self) -> bool:
        return all(
            load < SHARED_LIMIT if writer is None else load < WRITER_LIMIT or self.is_lagging(writer)
            for writer, load in self._load.items()
        )
