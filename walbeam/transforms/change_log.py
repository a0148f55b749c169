"""Writing the change log as a transform."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from contextlib import closing

import apache_beam as beam
from apache_beam.pvalue import PCollection

from walbeam.io.changelog.directory import LogDirectory
from walbeam.io.changelog.outbox import write_part
from walbeam.io.postgres.connections import Connection, connect
from walbeam.io.state.outbox import Outbox
from walbeam.options import Subscription


def connect_outbox(subscription: Subscription, stop: threading.Event | None = None) -> Connection:
    target = connect(subscription.target, "target", "change log", stop=stop)
    target.configure({"synchronous_commit": "on"})  # a file must not show what the target can still lose
    return target


def _write_part(shard: tuple[int, Iterable[int]], subscription: Subscription, directory: LogDirectory) -> int:
    (part,) = shard[1]
    with closing(connect_outbox(subscription)) as target, directory.writing():
        write_part(Outbox(target, subscription.name), directory, part)
    return part


class WriteChangeLog(beam.PTransform):  # type: ignore[type-arg]
    """Turns parts of the outbox into Parquet files, each on a task of its own, and emits them. A task may run twice."""

    def __init__(self, subscription: Subscription, directory: LogDirectory, parts: list[int]) -> None:
        super().__init__()
        self._write = beam.Map(_write_part, subscription, directory)
        self._parts = parts

    def expand(self, begin: beam.pvalue.PBegin) -> PCollection[int]:
        written: PCollection[int] = (
            begin
            | "Parts" >> beam.Create(list(enumerate(self._parts)), reshuffle=False)
            | "Spread" >> beam.GroupByKey()
            | "WriteParquet" >> self._write
        )
        return written
