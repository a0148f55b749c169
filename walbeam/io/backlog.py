"""The runs that have been read but not yet applied. Read stops while it is full, which bounds all memory downstream."""

from __future__ import annotations

import threading
import time
from collections import Counter, deque
from collections.abc import Iterable

from walbeam.protocol.runs import Kind, Run

SHARED_LIMIT = 48 << 20
WRITER_LIMIT = 12 << 20
LAGGING_AFTER_S = 5.0
_SMALLEST_BLOCK = 1 << 20
_RUN_OVERHEAD = 8 << 10


def weight(run: Run) -> int:
    return len(run.payload) + _RUN_OVERHEAD


class Backlog:
    def __init__(self, writers: int = 1) -> None:
        self._shares = max(1, writers - 1)  # a second writer only fills gaps, and is not worth smaller blocks
        self._changed = threading.Condition()
        self._waiting: deque[Run] = deque()
        self._unfinished: dict[int, tuple[int | None, int, float]] = {}  # sequence -> writer, weight, time read
        self._load: Counter[int | None] = Counter()  # by streaming writer; None for all else
        self._closed = False

    def put(self, runs: Iterable[Run]) -> None:
        with self._changed:
            for run in runs:
                writer = run.writer if run.kind is Kind.SEGMENT and not run.hold else None
                self._unfinished[run.sequence] = (writer, weight(run), time.monotonic())
                self._load[writer] += weight(run)
                self._waiting.append(run)
            self._changed.notify_all()

    def take(self, timeout: float) -> Run | None:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._closed, timeout)
            return self._waiting.popleft() if self._waiting else None

    def finish(self, sequence: int) -> None:
        with self._changed:
            writer, size, _ = self._unfinished.pop(sequence)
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
        return min(max(4 * self._load[None] // self._shares, _SMALLEST_BLOCK), SHARED_LIMIT // 4) // self._shares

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
