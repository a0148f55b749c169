"""Dispatch, the leader: decides for each streamed transaction whether to forward, buffer, spill, release or discard."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import apache_beam as beam
from apache_beam.coders import PickleCoder
from apache_beam.pvalue import PCollection
from apache_beam.transforms.timeutil import TimeDomain
from apache_beam.transforms.userstate import BagStateSpec, ReadModifyWriteStateSpec, TimerSpec, on_timer

from walbeam.protocol.runs import Kind, Run
from walbeam.transforms.held import Action, HeldTransaction, Route, choose_action

_STREAMED = "streamed"
_ARRIVED = BagStateSpec("arrived", PickleCoder())
_ROUTE = ReadModifyWriteStateSpec("route", PickleCoder())
_MARKS = BagStateSpec("marks", PickleCoder())
_BUFFER = BagStateSpec("buffer", PickleCoder())
_FILES = BagStateSpec("files", PickleCoder())
_STREAM_STOP = TimerSpec("stream_stop", TimeDomain.WATERMARK)
_STREAM_COMMIT = TimerSpec("stream_commit", TimeDomain.WATERMARK)
_arrived, _route, _marks, _buffer, _files = map(beam.DoFn.StateParam, (_ARRIVED, _ROUTE, _MARKS, _BUFFER, _FILES))
_stream_stop, _stream_commit = map(beam.DoFn.TimerParam, (_STREAM_STOP, _STREAM_COMMIT))


class _Leader(beam.DoFn):
    """Beam does not order elements, and a timer that is set twice fires once. So `process` only collects the runs,
    and either timer takes all that have no gap before them.
    """

    def __init__(self, spill_prefix: str) -> None:
        self._spill_prefix = spill_prefix

    def process(
        self,
        element: tuple[int, Run],
        timestamp: Any = beam.DoFn.TimestampParam,
        arrived: Any = _arrived,
        stream_stop: Any = _stream_stop,
        stream_commit: Any = _stream_commit,
    ) -> list[Run]:
        _, run = element
        arrived.add(run)
        (stream_commit if run.kind is Kind.FINISH else stream_stop).set(timestamp)
        return []

    @on_timer(_STREAM_STOP)
    def on_stream_stop(
        self,
        arrived: Any = _arrived,
        route: Any = _route,
        marks: Any = _marks,
        buffer: Any = _buffer,
        files: Any = _files,
    ) -> list[Run]:
        return self._drain(arrived, route, marks, buffer, files)

    @on_timer(_STREAM_COMMIT)
    def on_stream_commit(
        self,
        arrived: Any = _arrived,
        route: Any = _route,
        marks: Any = _marks,
        buffer: Any = _buffer,
        files: Any = _files,
    ) -> list[Run]:
        return self._drain(arrived, route, marks, buffer, files)

    def _drain(self, arrived: Any, route: Any, marks: Any, buffer: Any, files: Any) -> list[Run]:
        runs = sorted(arrived.read(), key=lambda run: run.sequence)
        transaction = HeldTransaction(route.read() or Route(), marks, buffer, files, self._spill_prefix)
        results: list[Run] = []
        for run in runs:
            if run.ordinal != transaction.route.following:
                break
            results.append(transaction.take(run))
        if results:
            transaction.save(runs[len(results) - 1])
            arrived.clear()
            for run in runs[len(results) :]:
                arrived.add(run)
            route.write(transaction.route) if transaction.route.following else route.clear()
        return results


def _split(run: Run) -> Iterator[Any]:
    yield run if choose_action(run) is Action.PASS else beam.pvalue.TaggedOutput(_STREAMED, (run.xid, run))


class Dispatch(beam.PTransform):  # type: ignore[type-arg]
    """Emits one run for each that it gets, under the same number, in no particular order.

    Spill files get names that start with `spill_prefix`, which all workers must be able to reach.
    """

    def __init__(self, spill_prefix: str) -> None:
        super().__init__()
        self._spill_prefix = spill_prefix

    def expand(self, runs: PCollection[Run]) -> PCollection[Run]:
        split = runs | "KeyByXid" >> beam.FlatMap(_split).with_outputs(_STREAMED, main="ordinary")
        split[_STREAMED].element_type = beam.typehints.KV[int, Run]
        led = split[_STREAMED] | "Lead" >> beam.ParDo(_Leader(self._spill_prefix)).with_output_types(Run)
        merged: PCollection[Run] = (split.ordinary, led) | "Merge" >> beam.Flatten()
        return merged
