"""The table copy as a transform."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import PCollection

from walbeam.io.copy.ranges import CopyJob, RangeCopier
from walbeam.transforms.copy_rows import RowCopier, RowWork
from walbeam.transforms.driver_ref import DriverRef


class _CopyRanges(beam.DoFn):
    def __init__(self, job: CopyJob, stop: DriverRef[threading.Event], work: RowWork | None) -> None:
        self._job = job
        self._stop = stop
        self._work = work

    def process(self, _shard: Any) -> Iterator[int]:
        stop = self._stop.find()
        copier = RowCopier(self._job, stop, self._work) if self._work else RangeCopier(self._job, stop)
        yield copier.copy_all()


class CopyTables(beam.PTransform):  # type: ignore[type-arg]
    """Copies the job's ranges on `workers` concurrent tasks, and emits the number of rows that each has copied.

    Tasks claim ranges on the target as they go, so a slow table holds up only one of them. `stop` reaches the tasks in
    this process. Those elsewhere end when their connections are ended.
    """

    def __init__(self, job: CopyJob, workers: int, stop: threading.Event, work: RowWork | None = None) -> None:
        super().__init__()
        self._copy = _CopyRanges(job, DriverRef(stop), work)
        self._workers = workers

    def expand(self, begin: beam.pvalue.PBegin) -> PCollection[int]:
        counts: PCollection[int] = (
            begin
            | "Workers" >> beam.Create([(shard, shard) for shard in range(self._workers)], reshuffle=False)
            | "Spread" >> beam.GroupByKey()
            | "CopyRanges" >> beam.ParDo(self._copy)
        )
        return counts
