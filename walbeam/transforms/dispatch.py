"""Dispatch, the leader: decides for each streamed transaction whether to forward, buffer, spill, release or discard."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import apache_beam as beam
from apache_beam.coders import PickleCoder
from apache_beam.pvalue import PCollection
from apache_beam.transforms.timeutil import TimeDomain
from apache_beam.transforms.userstate import BagStateSpec, ReadModifyWriteStateSpec, TimerSpec, on_timer

from walbeam.protocol.runs import STREAMED, Kind, Run
from walbeam.transforms.held import HeldTransaction
from walbeam.transforms.routing import Progress, memory_limit

_STREAMED = "streamed"
_AT_COMMIT = (Kind.RELEASE, Kind.FINISH)

_SEGMENTS = BagStateSpec("segments", PickleCoder())  # and aborts
_ENDINGS = BagStateSpec("endings", PickleCoder())
_PROGRESS = ReadModifyWriteStateSpec("progress", PickleCoder())
_BUFFER = BagStateSpec("buffer", PickleCoder())
_FILES = BagStateSpec("files", PickleCoder())
_STREAM_STOP = TimerSpec("stream_stop", TimeDomain.WATERMARK)
_STREAM_COMMIT = TimerSpec("stream_commit", TimeDomain.WATERMARK)

_segments, _endings, _progress, _buffer, _files = map(
    beam.DoFn.StateParam, (_SEGMENTS, _ENDINGS, _PROGRESS, _BUFFER, _FILES)
)
_stream_stop, _stream_commit = map(beam.DoFn.TimerParam, (_STREAM_STOP, _STREAM_COMMIT))


def _take_in_order(arrived: Any, transaction: HeldTransaction) -> list[Run]:
    """Give what becomes of the runs that have no gap before them. The others stay in the bag."""
    runs, results = sorted(arrived.read(), key=lambda run: run.sequence), []
    arrived.clear()
    for run in runs:
        if run.ordinal == transaction.progress.runs:
            results.append(transaction.take(run))
        else:
            arrived.add(run)
    return results


def _save(transaction: HeldTransaction, progress: Any) -> None:
    transaction.save()
    progress.write(transaction.progress) if transaction.progress.runs else progress.clear()


class _Leader(beam.DoFn):
    """Beam does not order elements, so `process` only collects a transaction's runs, and the timers act on them."""

    def __init__(self, spill_prefix: str) -> None:
        self._spill_prefix = spill_prefix

    def process(
        self,
        element: tuple[int, Run],
        timestamp: Any = beam.DoFn.TimestampParam,
        segments: Any = _segments,
        endings: Any = _endings,
        stream_stop: Any = _stream_stop,
        stream_commit: Any = _stream_commit,
    ) -> list[Run]:
        _, run = element
        arrived, timer = (endings, stream_commit) if run.kind in _AT_COMMIT else (segments, stream_stop)
        arrived.add(run)
        timer.set(timestamp)
        return []

    @on_timer(_STREAM_STOP)
    def on_stream_stop(
        self,
        timestamp: Any = beam.DoFn.TimestampParam,
        segments: Any = _segments,
        endings: Any = _endings,
        progress: Any = _progress,
        buffer: Any = _buffer,
        files: Any = _files,
        stream_commit: Any = _stream_commit,
    ) -> list[Run]:
        """Send the segments that have arrived on to their writer, or buffer or spill them."""
        transaction = HeldTransaction(progress.read() or Progress(), buffer, files, self._spill_prefix)
        results = _take_in_order(segments, transaction)
        if any(True for _ in endings.read()):  # its timer may have fired before these runs were taken
            stream_commit.set(timestamp)
        elif results:
            transaction.spill_past(memory_limit(results[-1].facts), results[-1].xid)
        _save(transaction, progress)
        return results

    @on_timer(_STREAM_COMMIT)
    def on_stream_commit(
        self, endings: Any = _endings, progress: Any = _progress, buffer: Any = _buffer, files: Any = _files
    ) -> list[Run]:
        """Release what is held, as references to the spill files, and at last the commit or prepare itself."""
        transaction = HeldTransaction(progress.read() or Progress(), buffer, files, self._spill_prefix)
        results = _take_in_order(endings, transaction)
        _save(transaction, progress)
        return results


def _split(run: Run) -> Iterator[Any]:
    yield beam.pvalue.TaggedOutput(_STREAMED, (run.xid, run)) if run.kind in STREAMED else run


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
