"""Runs bundles through Beam's own operations, on the driver and on executors alike.

Beam's BundleProcessor would encode every element at a stage's border and start a thread for each bundle.
This builds the same operations and calls them directly.
"""

from __future__ import annotations

import logging
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, cast

from apache_beam import coders
from apache_beam.options.value_provider import RuntimeValueProvider
from apache_beam.portability.api import beam_runner_api_pb2
from apache_beam.runners import common
from apache_beam.runners.worker import bundle_processor, operation_specs, operations, statesampler
from apache_beam.transforms import trigger
from apache_beam.utils.counters import CounterFactory

from walbeam.errors import WalbeamError
from walbeam.runners.bundle import Bundle, Element, Outcome, Residual, StageTypes
from walbeam.runners.metrics import take_readings
from walbeam.runners.stages import Edge, Kind, Stage, Step
from walbeam.runners.state import START_OF_TIME, Key, StateHandler, TimerChannel, TimerQueue

# Operations pickle a sample of their outputs just to report a size. This coder gives one without looking.
_UNMEASURED = coders.SingletonCoder(None)
_STEP_SUFFIX = re.compile(r" \[while running '.*'\]\Z")

# Beam logs a DoFn's exception, with its traceback, before it raises it. Reporting it is up to the caller.
logging.getLogger(common.__name__).addFilter(lambda record: not isinstance(record.msg, BaseException))


@contextmanager
def _original_errors() -> Iterator[None]:
    """Raise a DoFn's own exception in place of Beam's copy, which lacks its attributes."""
    try:
        yield
    except BaseException as copy:
        original = copy.__context__
        if original is None or not hasattr(copy, "_tagged_with_step"):
            raise
        step = _STEP_SUFFIX.search(copy.args[0])
        has_message = original.args and isinstance(original.args[0], str)
        if step and has_message and not isinstance(original, WalbeamError | OSError):
            original.args = (original.args[0] + step[0], *original.args[1:])
        raise original from original.__cause__


def _detach(value: Any) -> Any:
    """Read out a lazy view of state or of a side input, since it is good only during its bundle."""
    if isinstance(value, bundle_processor._ConcatIterable | bundle_processor._StateBackedIterable):
        return list(value)
    return tuple(map(_detach, value)) if type(value) is tuple else value


class _Factory(bundle_processor.BeamTransformFactory):
    def get_output_coders(self, transform_proto: Any) -> dict[str, Any]:
        return dict.fromkeys(transform_proto.outputs, _UNMEASURED)


class _Collector(operations.Operation):
    """Keeps the elements of a collection that leaves the stage."""

    def __init__(self, collection: str, counters: Any, sampler: Any) -> None:
        super().__init__(common.NameContext(collection), None, counters, sampler)
        self.elements: list[Element] = []

    def process(self, element: Element) -> None:
        value = _detach(element.value)
        self.elements.append(element if value is element.value else element.with_value(value))

    def take(self) -> list[Element]:
        elements, self.elements = self.elements, []
        return elements


class Worker:
    """One set-up copy of a stage's DoFns. It runs one bundle at a time, and none after a failure."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.types = StageTypes(stage)
        self._state = StateHandler(
            {
                (step.name, tag): (collection, self.types.coder(collection))
                for step in stage.steps.values()
                for tag, collection in step.side_inputs.items()
            }
        )
        counters = CounterFactory()
        # Never started: it only tells metrics which step is running.
        self._sampler = statesampler.StateSampler(stage.id, counters)
        self._collectors = {name: _Collector(name, counters, self._sampler) for name in stage.exports}
        self._steps: dict[str, Any] = {}
        self._entries: dict[Edge, Any] = {}
        self._build(counters)
        self._timers = {
            step.name: self._connect_timers(step) for step in stage.steps.values() if step.kind is Kind.STATEFUL
        }
        self._consumers_first = [*self._collectors.values(), *self._steps.values(), *self._entries.values()]
        # Otherwise a DoFn would keep the side inputs of its first bundle.
        RuntimeValueProvider.experiments.add("disable_global_windowed_args_caching")
        with self._running(), ExitStack() as teardown:
            for operation in self._consumers_first:
                operation.setup()
                teardown.callback(operation.teardown)
            self._teardown = teardown.pop_all()

    def _build(self, counters: Any) -> None:
        descriptor = self.types.descriptor
        # The factory needs no data channel here, and no more of a state handler than ours has.
        factory = cast(Any, _Factory)(frozenset(), descriptor, None, counters, self._sampler, self._state, None)
        consumers = defaultdict(list, {name: [collector] for name, collector in self._collectors.items()})
        for step in reversed(self.stage.steps.values()):
            outputs = descriptor.transforms[step.name].outputs
            operation = factory.create_operation(step.name, {tag: consumers[name] for tag, name in outputs.items()})
            self._steps[step.name] = operation
            for collection in step.inputs:
                if step.kind is not Kind.IMPULSE:
                    consumers[collection].append(operation)
        for edge in self.stage.entries:
            # Going through an operation's output gives a batching DoFn its batches.
            spec = operation_specs.WorkerFlatten(None, [_UNMEASURED])
            entry = operations.FlattenOperation(common.NameContext(str(edge)), spec, counters, self._sampler)
            entry.add_receiver(self._steps[edge.step])
            self._entries[edge] = entry

    def _connect_timers(self, step: Step) -> TimerQueue:
        queue = TimerQueue(step.name, self.types.coder(step.inputs[0]))
        payload = self.types.descriptor.transforms[step.name].spec.payload
        for family, spec in beam_runner_api_pb2.ParDoPayload.FromString(payload).timer_family_specs.items():
            channel = TimerChannel(queue, family, spec.time_domain == beam_runner_api_pb2.TimeDomain.EVENT_TIME)
            self._steps[step.name].add_timer_info(family, bundle_processor.TimerInfo(channel, channel))
        return queue

    @contextmanager
    def _running(self) -> Iterator[None]:
        statesampler.set_current_tracker(self._sampler)
        try:
            with _original_errors():
                yield
        finally:
            statesampler.set_current_tracker(None)

    def run(self, bundle: Bundle) -> Outcome:
        """Process the elements, then fire the due timers. The bundle's states are changed in place."""
        context = bundle_processor.ExecutionContext()
        self._state.load(bundle.states, bundle.side_inputs)
        for name, queue in self._timers.items():
            queue.load(bundle.states, bundle.clocks[name])
        with self._running():
            for operation in self._consumers_first:
                operation.execution_context = context
                operation.start()
            for edge, elements in bundle.inputs.items():
                self._feed(edge, elements)
            for name, queue in self._timers.items():
                for family, timer in queue.fire():
                    self._steps[name].process_timer(family, timer)
            for operation in reversed(self._consumers_first):
                operation.finish()
            metrics = []
            for operation in self._steps.values():
                operation.finalize_bundle()
                metrics += take_readings(operation.metrics_container)
                operation.reset()
        self._state.load({}, {})
        return Outcome(
            outputs={name: collector.take() for name, collector in self._collectors.items()},
            states=bundle.states,
            residuals=[self._residual(*deferred) for deferred in context.delayed_applications],
            metrics=metrics,
        )

    def _feed(self, edge: Edge, elements: list[Element]) -> None:
        entry = self._entries[edge]
        is_grouped = self.stage.steps[edge.step].kind is Kind.GROUP
        for element in self._group(edge, elements) if is_grouped else elements:
            entry.process(element)
        entry.receivers[0].flush()

    def _group(self, edge: Edge, elements: list[Element]) -> Iterator[Element]:
        groups: defaultdict[Key, list[Element]] = defaultdict(list)
        for element in elements:
            groups[self.types.key_of(edge, element)].append(element)
        driver = trigger.create_trigger_driver(self.types.windowing(edge.collection), is_batch=True)
        for group in groups.values():
            values = [element.with_value(element.value[1]) for element in group]
            for pane in driver.process_entire_key(group[0].value[0], values):
                key, grouped = pane.value
                yield pane.with_value((key, list(grouped)))

    def _residual(self, operation: Any, deferred: Any) -> Residual:
        step = self.stage.steps[operation.name_context.transform_id]
        element, watermark, delay = deferred
        hold = START_OF_TIME if watermark is None else watermark.micros
        return Residual(Edge(step.inputs[0], step.name), element, hold, float(delay or 0))

    def close(self) -> None:
        """Tear every DoFn down, even if one of them fails at it."""
        with self._running():
            self._teardown.close()
