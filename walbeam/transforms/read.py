"""Read: an unbounded source of numbered runs, and the commit sequence that goes with them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import apache_beam as beam
from apache_beam.io.unbounded_source import CheckpointMark, ReadFromUnboundedSource, UnboundedReader, UnboundedSource
from apache_beam.pvalue import PCollection
from apache_beam.utils.timestamp import MAX_TIMESTAMP, Timestamp

from walbeam.io.backlog import SHARED_LIMIT, Backlog, weight
from walbeam.placement import OnDriver
from walbeam.protocol.runs import Run
from walbeam.transforms.driver_ref import DriverRef

EPOCH_SIZE = SHARED_LIMIT // 2  # one epoch can be planned while the one before it is applied
_IDLE_EPOCH_S = 2.0


class _Checkpoint(CheckpointMark):
    """Finalizing it confirms nothing: a runner may do that before the later steps have run."""

    def __init__(self, following: int) -> None:
        self.following = following


class _RunReader(UnboundedReader):
    """An epoch takes the runs that are waiting. So it is small when caught up, and grows under a backlog."""

    def __init__(self, backlog: Backlog, following: int) -> None:
        self._backlog = backlog
        self._following = following
        self._current: Run | None = None
        self._epoch_size = 0

    def start(self) -> bool:
        return self.advance()

    def advance(self) -> bool:
        full = self._epoch_size >= EPOCH_SIZE
        self._current = run = None if full else self._backlog.take(0 if self._epoch_size else _IDLE_EPOCH_S)
        self._epoch_size = self._epoch_size + weight(run) if run else 0
        self._following = run.sequence + 1 if run else self._following
        return run is not None

    def get_current(self) -> Run | None:
        return self._current

    def get_current_timestamp(self) -> Timestamp:
        return Timestamp(self._following - 1)

    def get_watermark(self) -> Timestamp:
        return MAX_TIMESTAMP if self._backlog.exhausted else Timestamp(self._following)

    def get_checkpoint_mark(self) -> CheckpointMark:
        return _Checkpoint(self._following)


class _RunSource(UnboundedSource):
    """The connection belongs to the stream, since Beam closes and recreates readers as it likes."""

    def __init__(self, backlog: DriverRef[Backlog]) -> None:
        self._backlog = backlog

    def split(self, desired_num_splits: int, options: Any = None) -> Iterable[UnboundedSource]:
        return [self]

    def create_reader(self, options: Any, checkpoint_mark: CheckpointMark | None) -> UnboundedReader:
        following = checkpoint_mark.following if isinstance(checkpoint_mark, _Checkpoint) else 0
        return _RunReader(self._backlog.get(), following)

    def get_checkpoint_mark_coder(self) -> beam.coders.Coder:
        return beam.coders.PickleCoder()


class Read(OnDriver):
    """Emits a stream's runs until its backlog is closed. A run's event time, in seconds, is its sequence number."""

    def __init__(self, backlog: Backlog) -> None:
        super().__init__()
        self._backlog = DriverRef(backlog)

    def expand(self, begin: beam.pvalue.PBegin) -> PCollection[Run]:
        runs: PCollection[Run] = begin | "Runs" >> ReadFromUnboundedSource(_RunSource(self._backlog), poll_interval=0)
        return runs


def _sequence_number(run: Run) -> int:
    return run.sequence


class CommitSequence(OnDriver):
    """The numbers of the runs, in the order in which Read has emitted them. The driver's steps keep that order."""

    def expand(self, runs: PCollection[Run]) -> PCollection[int]:
        numbers: PCollection[int] = runs | "Numbers" >> beam.Map(_sequence_number)
        return numbers
