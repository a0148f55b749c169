"""The comparison of two snapshots as a transform."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import PCollection

from walbeam.io.verify.compare import SIDES, CompareJob, Digest, Outcome, Range, judge, open_readers
from walbeam.placement import OnDriver
from walbeam.transforms.driver_ref import DriverRef

_PAGES_OF_A_QUERY = 8  # what a query costs by itself


def deal_ranges(job: CompareJob, workers: int) -> list[tuple[int, list[Range]]]:
    """Give each side `workers` shards of about equal work, so that neither server waits for the other."""
    shards: dict[int, list[Range]] = defaultdict(list)
    for offset, side in enumerate(SIDES):
        loads = dict.fromkeys(range(offset, workers * len(SIDES), len(SIDES)), 0.0)
        scans = [(number, pair.scans[side]) for number, pair in enumerate(job.pairs)]
        for pair, scan in sorted(scans, key=lambda entry: -entry[1].pages):
            for number in range(scan.ranges):
                shard = min(loads, key=loads.__getitem__)
                loads[shard] += scan.pages / scan.ranges + _PAGES_OF_A_QUERY
                shards[shard].append(Range(pair, side, number))
    return list(shards.items())


class _Shard(beam.DoFn):
    """An element is a whole shard's work, so that its connections last for all of it."""

    def __init__(self, job: CompareJob, workers: int, stop: DriverRef[threading.Event]) -> None:
        self._job = job
        self._workers = workers
        self._stop = stop


class _HashRanges(_Shard):
    def process(self, shard: Any) -> Iterator[tuple[int, Any]]:
        digests: dict[int, list[tuple[int, Digest]]] = defaultdict(list)
        with open_readers(self._job, self._stop.find()) as readers:
            for part in chain.from_iterable(shard[1]):
                digests[part.pair % self._workers].append((part.pair, readers[part.side].digest(part)))
        yield from digests.items()


class _Narrow(_Shard):
    def process(self, shard: Any) -> Iterator[Any]:
        tables: dict[int, list[Digest]] = defaultdict(list)
        for pair, digest in chain.from_iterable(shard[1]):
            tables[pair].append(digest)
        with open_readers(self._job, self._stop.find()) as readers:
            yield from (judge(self._job, pair, digests, readers) for pair, digests in tables.items())


class CompareTables(beam.PTransform):  # type: ignore[type-arg]
    """Emits one `Outcome` for each table, in no order. Each server has up to `workers` queries at a time."""

    def __init__(self, job: CompareJob, workers: int, stop: threading.Event) -> None:
        super().__init__()
        self._shared = (job, workers, DriverRef(stop))

    def expand(self, begin: beam.pvalue.PBegin) -> PCollection[Outcome]:
        outcomes: PCollection[Outcome] = (
            begin
            | "Ranges" >> beam.Create(deal_ranges(*self._shared[:2]), reshuffle=False)
            | "Spread" >> beam.GroupByKey()
            | "HashRanges" >> beam.ParDo(_HashRanges(*self._shared))
            | "ByTable" >> beam.GroupByKey()
            | "Narrow" >> beam.ParDo(_Narrow(*self._shared))
        )
        return outcomes


class Report(OnDriver):
    """Hands each outcome to a function of the process that built the pipeline."""

    def __init__(self, receive: Callable[[Outcome], None]) -> None:
        super().__init__()
        self._receive = DriverRef(receive)

    def expand(self, outcomes: PCollection[Outcome]) -> PCollection[None]:
        receive = self._receive
        done: PCollection[None] = outcomes | "Hand" >> beam.Map(lambda outcome: receive.get()(outcome))
        return done
