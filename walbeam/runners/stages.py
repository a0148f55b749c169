"""Cuts a portable pipeline into stages: sets of steps that hand elements straight to each other.

A step starts a new level when the engine must see its input first: to group it, to attach state to it, to
add deferred work to it, to finish a side input, or to move it between the driver and the executors. The
steps of one level and one place form a stage, which may have many inputs and outputs.
"""

from __future__ import annotations

import enum
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from apache_beam.portability import common_urns
from apache_beam.portability.api import beam_fn_api_pb2, beam_runner_api_pb2
from apache_beam.runners.portability.fn_api_runner import translations
from apache_beam.runners.worker.bundle_processor import BeamTransformFactory

from walbeam.placement import ON_DRIVER
from walbeam.runners.engine import UnsupportedFeatureError


class Kind(enum.Enum):
    """What the engine does with a step's input before the step sees it."""

    PLAIN = enum.auto()
    IMPULSE = enum.auto()
    GROUP = enum.auto()
    RESHUFFLE = enum.auto()
    STATEFUL = enum.auto()
    SPLITTABLE = enum.auto()


# The engine does the work of these, and the operation that remains passes elements on.
_ENGINE_PRIMITIVES = {
    common_urns.primitives.IMPULSE.urn: Kind.IMPULSE,
    common_urns.primitives.GROUP_BY_KEY.urn: Kind.GROUP,
    common_urns.composites.RESHUFFLE.urn: Kind.RESHUFFLE,
}
_LEAF_URNS = {*_ENGINE_PRIMITIVES, common_urns.primitives.PAR_DO.urn}


class Edge(NamedTuple):
    """A collection as the main input of one step."""

    collection: str
    step: str


@dataclass
class Step:
    """A primitive transform. It refers to collections by their ids."""

    name: str
    kind: Kind
    inputs: list[str]
    side_inputs: dict[str, str]
    outputs: list[str]
    on_driver: bool


@dataclass
class Stage:
    """Steps in topological order, with all that another process needs to run them."""

    id: str
    label: str
    on_driver: bool
    streaming: bool
    steps: dict[str, Step]
    entries: list[Edge]
    exports: list[str]
    serialized_descriptor: bytes
    shuffles_to: Stage | None = None
    """The stage that takes all of this one's output on the executors, so that the driver never sees it."""

    @property
    def kinds(self) -> set[Kind]:
        return {step.kind for step in self.steps.values()}

    @property
    def side_collections(self) -> set[str]:
        return {collection for step in self.steps.values() for collection in step.side_inputs.values()}


@dataclass
class Graph:
    """Stages in an order in which they can run."""

    stages: list[Stage]
    upstream: dict[str, frozenset[str]]
    """For each collection, the steps that can still add to it, and so hold its watermark back."""
    unbounded: set[str]


def translate(pipeline: Any, distributed: bool) -> Graph:
    """Return the stages of a pipeline proto. Unless `distributed`, all of them are on the driver."""
    components = pipeline.components
    transforms = {}
    steps = []
    context = translations.TransformContext(components, frozenset())
    for leaf, on_driver in _leaves(components, pipeline.root_transform_ids, not distributed):
        for part in translations.expand_sdf([translations.Stage(leaf.unique_name, [leaf])], context):
            (transform,) = part.transforms
            transforms[transform.unique_name] = transform
            steps.append(_step(transform, on_driver))
    _keep_keying_on_driver(steps)

    upstream: dict[str, frozenset[str]] = {}
    unbounded: set[str] = set()
    for step in steps:
        ancestors = frozenset([step.name]).union(*(upstream.get(collection, ()) for collection in step.inputs))
        upstream.update(dict.fromkeys(step.outputs, ancestors))
        if _is_streaming(step, components, unbounded):
            unbounded.update(step.outputs)
    stages = [_stage(members, steps, transforms, components, unbounded) for members in _levels(steps)]
    return Graph(_chain_shuffles(stages), upstream, unbounded)


def _leaves(components: Any, ids: Iterable[str], on_driver: bool) -> Iterator[tuple[Any, bool]]:
    """Yield the primitives in the order of their application, which is a topological one."""
    for transform_id in ids:
        transform = components.transforms[transform_id]
        pinned = on_driver or ON_DRIVER in transform.annotations
        if transform.subtransforms and transform.spec.urn not in _LEAF_URNS:
            yield from _leaves(components, transform.subtransforms, pinned)
        elif transform.spec.urn in _LEAF_URNS or set(transform.outputs.values()) - set(transform.inputs.values()):
            yield transform, pinned


def _step(transform: Any, on_driver: bool) -> Step:
    name, urn = transform.unique_name, transform.spec.urn
    kind = _ENGINE_PRIMITIVES.get(urn, Kind.PLAIN)
    if kind is not Kind.PLAIN:
        transform.spec.CopyFrom(beam_runner_api_pb2.FunctionSpec(urn=common_urns.primitives.FLATTEN.urn))
    elif urn not in BeamTransformFactory._known_urns:
        raise UnsupportedFeatureError(f"the transform {urn}", name)
    elif urn == common_urns.sdf_components.PROCESS_SIZED_ELEMENTS_AND_RESTRICTIONS.urn:
        kind = Kind.SPLITTABLE
    elif urn == common_urns.primitives.PAR_DO.urn:
        payload = beam_runner_api_pb2.ParDoPayload.FromString(transform.spec.payload)
        if any(spec.HasField("ordered_list_spec") for spec in payload.state_specs.values()):
            raise UnsupportedFeatureError("ordered list state", name)
        if payload.requires_time_sorted_input:
            raise UnsupportedFeatureError("time-sorted input", name)
        if payload.state_specs or payload.timer_family_specs:
            kind = Kind.STATEFUL
    side_inputs = translations.side_inputs(transform)
    inputs = [collection for tag, collection in transform.inputs.items() if tag not in side_inputs]
    outputs = list(transform.outputs.values())
    # An impulse is fed like any other step, with an element of its own output's type.
    return Step(name, kind, outputs if kind is Kind.IMPULSE else inputs, side_inputs, outputs, on_driver)


def _is_streaming(step: Step, components: Any, unbounded: set[str]) -> bool:
    """Tell whether a step emits epoch by epoch. A GroupByKey does not: it emits once, when its input has ended."""
    for collection in unbounded.intersection(step.side_inputs.values()):
        strategy = components.windowing_strategies[components.pcollections[collection].windowing_strategy_id]
        if strategy.window_fn.urn != common_urns.global_windows.urn:
            raise UnsupportedFeatureError("a windowed side input from an unbounded collection", step.name)
    if step.kind is Kind.SPLITTABLE:
        declared = {components.pcollections[output].is_bounded for output in step.outputs}
        return beam_runner_api_pb2.IsBounded.UNBOUNDED in declared
    return step.kind is not Kind.GROUP and not unbounded.isdisjoint(step.inputs)


def _keep_keying_on_driver(steps: list[Step]) -> None:
    """Move the steps between the driver and a stateful step to the driver.

    The driver must know an element's key to send the key's state with it. This saves a job for each epoch.
    """
    feeds_state: set[str] = set()
    for step in reversed(steps):
        if step.kind is Kind.STATEFUL or (step.kind is Kind.PLAIN and feeds_state.intersection(step.outputs)):
            feeds_state.update(step.inputs)
    made_on_driver: set[str] = set()
    for step in steps:
        if step.kind is Kind.PLAIN and feeds_state.intersection(step.outputs):
            step.on_driver |= made_on_driver.issuperset(step.inputs)
        if step.on_driver:
            made_on_driver.update(step.outputs)


def _levels(steps: list[Step]) -> list[list[Step]]:
    made_at: dict[str, tuple[int, bool]] = {}
    groups: defaultdict[tuple[int, bool], list[Step]] = defaultdict(list)
    for step in steps:
        level = max((made_at[collection][0] + 1 for collection in step.side_inputs.values()), default=0)
        for input_level, on_driver in (made_at[collection] for collection in step.inputs if collection in made_at):
            fuses = step.kind is Kind.PLAIN and on_driver == step.on_driver
            level = max(level, input_level if fuses else input_level + 1)
        made_at.update(dict.fromkeys(step.outputs, (level, step.on_driver)))
        groups[level, step.on_driver].append(step)
    return [groups[place] for place in sorted(groups)]


def _chain_shuffles(stages: list[Stage]) -> list[Stage]:
    """Attach each stage that only regroups one other stage's whole output to that stage. Return the rest."""
    attached = set()
    for producer in stages:
        if producer.on_driver or producer.streaming or producer.kinds & {Kind.STATEFUL, Kind.SPLITTABLE}:
            continue
        exports = set(producer.exports)
        readers = [s for s in stages if exports & {*s.side_collections, *(edge.collection for edge in s.entries)}]
        match readers:
            case [reader] if (
                not reader.on_driver
                and not reader.side_collections
                and all(
                    edge.collection in exports and reader.steps[edge.step].kind in (Kind.GROUP, Kind.RESHUFFLE)
                    for edge in reader.entries
                )
            ):
                producer.shuffles_to = reader
                attached.add(reader.id)
    return [stage for stage in stages if stage.id not in attached]


def _stage(
    members: list[Step], steps: list[Step], transforms: dict[str, Any], components: Any, unbounded: set[str]
) -> Stage:
    by_name = {step.name: step for step in members}
    made = {output for step in members for output in step.outputs}
    wanted = {c for step in steps if step.name not in by_name for c in (*step.inputs, *step.side_inputs.values())}
    descriptor = beam_fn_api_pb2.ProcessBundleDescriptor(
        transforms={name: transforms[name] for name in by_name},
        pcollections=dict(components.pcollections),
        coders=dict(components.coders),
        windowing_strategies=dict(components.windowing_strategies),
        environments=dict(components.environments),
    )
    return Stage(
        id=uuid.uuid4().hex,
        label=", ".join(dict.fromkeys(name.partition("/")[0] for name in by_name)),
        on_driver=members[0].on_driver,
        streaming=not made.isdisjoint(unbounded),
        steps=by_name,
        entries=[
            Edge(collection, step.name)
            for step in members
            for collection in step.inputs
            if collection not in made or step.kind is Kind.IMPULSE
        ],
        exports=sorted(made & wanted),
        serialized_descriptor=descriptor.SerializeToString(),
    )
