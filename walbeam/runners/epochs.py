"""The loop that both engines share.

An epoch is one pass over the stages in order. A source gives one bundle in it, and everything that follows
from that bundle is done before the source is asked again. The loop waits only inside a bundle, or for the
time at which deferred work or a processing-time timer is due.
"""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from multiprocessing.pool import ThreadPool
from typing import Any, Protocol

from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.runner import PipelineResult, PipelineRunner, PipelineState
from apache_beam.transforms.environments import EmbeddedPythonEnvironment, Environment
from apache_beam.transforms.window import GlobalWindows

from walbeam.runners.bundle import Bundle, Element, Outcome, Residual, StageTypes
from walbeam.runners.metrics import Totals
from walbeam.runners.stages import Edge, Graph, Kind, Stage, translate
from walbeam.runners.state import END_OF_TIME, START_OF_TIME, Clock, Key, KeyState
from walbeam.runners.worker import Worker


class Executors(Protocol):
    """Runs the stages that need not stay on the driver."""

    def slots(self) -> int:
        """Return how many bundles are worth running at once."""

    def run(self, stage: Stage, bundles: list[Bundle]) -> list[Outcome]:
        """Run the bundles side by side, and then the stages that their output is shuffled to."""


class EpochRunner(PipelineRunner):
    """Runs a pipeline on the calling thread, until its sources end or a step raises."""

    def __init__(self, parallelism: int, executors: Executors | None = None) -> None:
        if parallelism < 1:
            raise ValueError(f"parallelism must be at least 1, not {parallelism}")
        self.parallelism = parallelism
        self.executors = executors

    def default_environment(self, options: PipelineOptions) -> Environment:
        return EmbeddedPythonEnvironment()

    def run_portable_pipeline(self, pipeline: Any, options: PipelineOptions) -> PipelineResult:
        graph = translate(pipeline, distributed=self.executors is not None)
        with ExitStack() as cleanup:
            return _Finished(_Execution(self, graph, cleanup).run())


class _Finished(PipelineResult):
    def __init__(self, metrics: Totals) -> None:
        super().__init__(PipelineState.DONE)  # type: ignore[no-untyped-call]
        self._metrics = metrics

    def wait_until_finish(self, duration: int | None = None) -> str:
        return PipelineState.DONE

    def metrics(self) -> Totals:
        return self._metrics


def _wall_clock() -> int:
    return time.time_ns() // 1000


class _Execution:
    """Everything that one pipeline has pending between bundles."""

    def __init__(self, runner: EpochRunner, graph: Graph, cleanup: ExitStack) -> None:
        self._runner = runner
        self._graph = graph
        self._cleanup = cleanup
        self._types = {stage.id: StageTypes(stage) for stage in graph.stages}
        self._workers: dict[tuple[str, int], Worker] = {}
        self._readers: defaultdict[str, list[Edge]] = defaultdict(list)
        self._waiting: dict[Edge, list[Element]] = {}
        self._side_inputs: dict[str, list[Element]] = {}
        self._deferred: list[tuple[int, Residual]] = []
        self._states: dict[Key, KeyState] = {}
        self._metrics = Totals()
        for stage in graph.stages:
            self._side_inputs.update({collection: [] for collection in stage.side_collections})
            for edge in stage.entries:
                if stage.steps[edge.step].kind is Kind.IMPULSE:
                    self._waiting[edge] = [GlobalWindows.windowed_value(b"")]
                else:
                    self._readers[edge.collection].append(edge)

    def run(self) -> Totals:
        """Run epochs until nothing is pending, and return the pipeline's metrics."""
        while self._holds():
            worked = [self._advance(stage) for stage in self._graph.stages]
            for collection in self._graph.unbounded.intersection(self._side_inputs):
                self._side_inputs[collection] = []
            if not any(worked):
                self._sleep()
        return self._metrics

    def _holds(self) -> list[tuple[str, int]]:
        """Return the steps that have work left, each with the earliest timestamp that it may still emit."""
        return [
            *((edge.step, START_OF_TIME) for edge in self._waiting),
            *((residual.edge.step, residual.watermark) for _, residual in self._deferred),
            *((key.step, timer.holds_at) for key, state in self._states.items() for timer in state.timers.values()),
        ]

    def _watermark(self, collection: str) -> int:
        upstream = self._graph.upstream[collection]
        # The end of time says that a collection is complete, which it is not while anything holds it.
        return min(
            (min(hold, END_OF_TIME - 1) for step, hold in self._holds() if step in upstream), default=END_OF_TIME
        )

    def _sleep(self) -> None:
        timers = [timer for state in self._states.values() for timer in state.timers.values()]
        wake_times = [due for due, _ in self._deferred] + [t.fires_at for t in timers if not t.in_event_time]
        now = _wall_clock()
        time.sleep((min((due for due in wake_times if due > now), default=now) - now) / 1e6)

    def _advance(self, stage: Stage) -> bool:
        """Run whatever the stage can do now, and tell whether there was anything."""
        needed_whole = stage.side_collections - self._graph.unbounded
        if stage.shuffles_to:
            needed_whole |= {edge.collection for edge in stage.entries if edge in self._readers[edge.collection]}
        if any(self._watermark(collection) < END_OF_TIME for collection in needed_whole):
            return False
        work = self._take_work(stage)
        if not work.inputs and not work.states:
            return False
        if self._runner.executors is None or stage.on_driver:
            outcomes = self._run_here(stage, self._split(stage, work, slots=1))
        else:
            bundles = self._split(stage, work, self._runner.executors.slots())
            outcomes = self._runner.executors.run(stage, bundles)
        for outcome in outcomes:
            self._commit(outcome)
        return True

    def _take_work(self, stage: Stage) -> Bundle:
        work = Bundle(side_inputs={collection: self._side_inputs[collection] for collection in stage.side_collections})
        now = _wall_clock()
        for edge in stage.entries:
            kind = stage.steps[edge.step].kind
            if edge in self._waiting and (kind is not Kind.GROUP or self._watermark(edge.collection) >= END_OF_TIME):
                work.inputs[edge] = self._waiting.pop(edge)
            if kind is Kind.SPLITTABLE:
                self._take_deferred(edge, now, work)
            elif kind is Kind.STATEFUL:
                clock = work.clocks[edge.step] = Clock(self._watermark(edge.collection), now)
                for key, state in self._states.items():
                    if key.step == edge.step and any(map(clock.is_due, state.timers.values())):
                        work.states[key] = state
        return work

    def _take_deferred(self, edge: Edge, now: int, work: Bundle) -> None:
        later = []
        for due, residual in self._deferred:
            if residual.edge == edge and due <= now:
                work.inputs.setdefault(edge, []).append(residual.element)
            else:
                later.append((due, residual))
        self._deferred = later

    def _split(self, stage: Stage, work: Bundle, slots: int) -> list[Bundle]:
        """Share out the elements so that a key's elements and state meet in one bundle."""
        types = self._types[stage.id]
        is_grouping = any(stage.steps[edge.step].kind is Kind.GROUP for edge in work.inputs)
        count = self._runner.parallelism if is_grouping else slots
        bundles = [Bundle(side_inputs=work.side_inputs, clocks=work.clocks) for _ in range(count)]
        homes: dict[object, Bundle] = {}

        def home(unit: object) -> Bundle:
            return homes.setdefault(unit, bundles[len(homes) % count])

        for key, state in work.states.items():
            home(key).states[key] = state
        for edge, elements in work.inputs.items():
            kind = stage.steps[edge.step].kind
            for position, element in enumerate(elements):
                if kind is Kind.STATEFUL:
                    key = types.key_of(edge, element)
                    bundle = home(key)
                    bundle.states.setdefault(key, self._states.get(key) or KeyState())
                elif kind is Kind.GROUP:
                    bundle = bundles[types.shard_of(edge, element, count)]
                else:
                    bundle = home((edge, position))
                bundle.inputs.setdefault(edge, []).append(element)
        return [bundle for bundle in bundles if bundle.inputs or bundle.states]

    def _run_here(self, stage: Stage, bundles: list[Bundle]) -> list[Outcome]:
        def run(shard: int) -> Outcome:
            if (stage.id, shard) not in self._workers:
                worker = self._workers[stage.id, shard] = Worker(stage)
                self._cleanup.callback(worker.close)
            return self._workers[stage.id, shard].run(bundles[shard])

        return _map_shards(run, len(bundles))

    def _commit(self, outcome: Outcome) -> None:
        for collection, elements in outcome.outputs.items():
            if collection in self._side_inputs:
                self._side_inputs[collection] += elements
            for edge in self._readers[collection] if elements else ():
                self._waiting.setdefault(edge, []).extend(elements)
        for key, state in outcome.states.items():
            if state:
                self._states[key] = state
            else:
                self._states.pop(key, None)
        now = _wall_clock()
        self._deferred += [(now + int(residual.delay_seconds * 1e6), residual) for residual in outcome.residuals]
        self._metrics.add(outcome.metrics)


def _map_shards(run: Callable[[int], Outcome], count: int) -> list[Outcome]:
    """Run the shards at once. A failure is raised when all of them have ended."""
    if count == 1:
        return [run(0)]
    # Its threads are daemons, so a shard that is blocked cannot keep the process from exiting.
    with ThreadPool(count) as pool:
        return pool.map(run, range(count), chunksize=1)
