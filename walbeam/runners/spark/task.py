"""What runs in an executor's Python worker, and the encoding of what travels there and back."""

from __future__ import annotations

import gc
import pickle
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from pyspark import Broadcast

from walbeam.errors import WalbeamError
from walbeam.runners.bundle import Bundle, Element, Outcome, StageTypes
from walbeam.runners.stages import Kind, Stage
from walbeam.runners.worker import Worker

Convert = Callable[[str, Element], Element]

# An executor is not told when a stream ends, so it keeps the workers of the few most recent stages.
_MOST_CACHED_WORKERS = 8
_cached_workers: dict[str, Worker] = {}


def encoder(types: StageTypes) -> Convert:
    return lambda collection, element: types.coder(collection).get_impl().encode(element)


def decoder(types: StageTypes) -> Convert:
    return lambda collection, encoded: types.coder(collection).get_impl().decode(encoded)


def convert_collections(collections: dict[str, list[Element]], convert: Convert) -> dict[str, list[Element]]:
    return {name: [convert(name, element) for element in elements] for name, elements in collections.items()}


def convert_bundle(bundle: Bundle, side_inputs: dict[str, list[Element]], convert: Convert) -> Bundle:
    inputs = {edge: [convert(edge.collection, e) for e in elements] for edge, elements in bundle.inputs.items()}
    return replace(bundle, inputs=inputs, side_inputs=convert_collections(side_inputs, convert))


def convert_outcome(outcome: Outcome, convert: Convert) -> Outcome:
    residuals = [r._replace(element=convert(r.edge.collection, r.element)) for r in outcome.residuals]
    return replace(outcome, outputs=convert_collections(outcome.outputs, convert), residuals=residuals)


@dataclass
class Failure:
    """A DoFn's exception, returned as a value: Spark would run the task again, and put the message in its logs."""

    error: Exception

    @classmethod
    def of(cls, error: Exception) -> Failure:
        try:
            portable: Exception = pickle.loads(pickle.dumps(error))
        except Exception:
            portable = WalbeamError(f"{type(error).__name__}: {error}")
        portable.add_note("On the executor:\n" + "".join(traceback.format_tb(error.__traceback__)))
        return cls(portable)


@dataclass
class Task:
    """Runs one partition of a stage. Its records are encoded bundles, and what earlier stages report."""

    stage: Stage
    side_inputs: Broadcast[dict[str, list[Element]]] | None = None
    next_lanes: int = 0
    """The number of partitions of the stage that this one shuffles to."""

    def __call__(self, records: Iterable[Bundle | Outcome | Failure]) -> Iterator[Any]:
        """Yield outcomes or a failure. Before a shuffle, yield each record with the shard that it goes to."""
        _spare_loaded_modules()
        bundle = Bundle()
        reports: list[Outcome | Failure] = []
        for record in records:
            if isinstance(record, Bundle):
                bundle.states |= record.states
                bundle.clocks |= record.clocks
                for edge, elements in record.inputs.items():
                    bundle.inputs.setdefault(edge, []).extend(elements)
            else:
                reports.append(record)
        if (bundle.inputs or bundle.states) and not any(isinstance(report, Failure) for report in reports):
            try:
                yield from self._run(bundle)
            except Exception as error:
                reports.append(Failure.of(error))
        for report in reports:
            if not self.stage.shuffles_to:
                yield report
            else:
                # Every shard hears of a failure, so that none works on a part of its input.
                yield from ((shard, report) for shard in range(self.next_lanes if isinstance(report, Failure) else 1))

    def _run(self, encoded: Bundle) -> Iterator[Any]:
        worker = _cached_workers.pop(self.stage.id, None) or Worker(self.stage)
        side_inputs = self.side_inputs.value if self.side_inputs else {}
        with ExitStack() as teardown:
            teardown.callback(worker.close)
            outcome = worker.run(convert_bundle(encoded, side_inputs, decoder(worker.types)))
            if self.stage.streaming:
                teardown.pop_all()
                _keep(worker)
        if self.stage.shuffles_to:
            yield from self._shuffle(self.stage.shuffles_to, worker.types, outcome)
        else:
            yield convert_outcome(outcome, encoder(worker.types))

    def _shuffle(self, reader: Stage, types: StageTypes, outcome: Outcome) -> Iterator[tuple[int, Bundle | Outcome]]:
        encode = encoder(types)
        shards: defaultdict[int, Bundle] = defaultdict(Bundle)
        for edge in reader.entries:
            is_grouped = reader.steps[edge.step].kind is Kind.GROUP
            for position, element in enumerate(outcome.outputs[edge.collection]):
                shard = types.shard_of(edge, element, self.next_lanes) if is_grouped else position % self.next_lanes
                shards[shard].inputs.setdefault(edge, []).append(encode(edge.collection, element))
        yield from shards.items()
        yield 0, replace(outcome, outputs={})


def _keep(worker: Worker) -> None:
    _cached_workers[worker.stage.id] = worker
    if len(_cached_workers) > _MOST_CACHED_WORKERS:
        _cached_workers.pop(next(iter(_cached_workers))).close()


@cache
def _spare_loaded_modules() -> None:
    """PySpark collects garbage after every task, and would walk all of Beam each time."""
    gc.freeze()
