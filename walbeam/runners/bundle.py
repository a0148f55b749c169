"""The unit of work: all that a stage needs for one run, and all that the run changes."""

from __future__ import annotations

import zlib
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from apache_beam.coders import WindowedValueCoder
from apache_beam.portability.api import beam_fn_api_pb2
from apache_beam.runners.pipeline_context import PipelineContext

from walbeam.runners.metrics import Reading
from walbeam.runners.stages import Edge, Stage
from walbeam.runners.state import Clock, Key, KeyState

Element = Any
"""A Beam WindowedValue, or its encoding while it travels between processes."""


class Residual(NamedTuple):
    """Work that a splittable DoFn left for later."""

    edge: Edge
    element: Element
    watermark: int
    delay_seconds: float


@dataclass
class Bundle:
    """Holds the state of each key that has an element or a due timer in it, so running it twice is harmless."""

    inputs: dict[Edge, list[Element]] = field(default_factory=dict)
    side_inputs: dict[str, list[Element]] = field(default_factory=dict)
    states: dict[Key, KeyState] = field(default_factory=dict)
    clocks: dict[str, Clock] = field(default_factory=dict)


@dataclass
class Outcome:
    outputs: dict[str, list[Element]]
    states: dict[Key, KeyState]
    residuals: list[Residual]
    metrics: list[Reading]


class StageTypes:
    """The coders and windowing of the collections that a stage touches."""

    def __init__(self, stage: Stage) -> None:
        self.descriptor = beam_fn_api_pb2.ProcessBundleDescriptor.FromString(stage.serialized_descriptor)
        self._context = PipelineContext(self.descriptor)
        self.coder = cache(self._coder)
        self.key_coder = cache(self._key_coder)

    def windowing(self, collection: str) -> Any:
        strategy_id = self.descriptor.pcollections[collection].windowing_strategy_id
        return self._context.windowing_strategies.get_by_id(strategy_id)

    def _coder(self, collection: str) -> Any:
        coder = self._context.coders.get_by_id(self.descriptor.pcollections[collection].coder_id)
        if isinstance(coder, WindowedValueCoder):
            return coder
        return WindowedValueCoder(coder, self.windowing(collection).windowfn.get_window_coder())

    def _key_coder(self, collection: str) -> Any:
        return self.coder(collection).key_coder().get_impl()

    def key_of(self, edge: Edge, element: Element) -> Key:
        """Keys are equal when their encodings are."""
        return Key(edge.step, self.key_coder(edge.collection).encode_nested(element.value[0]))

    def shard_of(self, edge: Edge, element: Element, shards: int) -> int:
        """Return where a GroupByKey sends an element. Integer keys below `shards` each get a shard of their own."""
        key = element.value[0]
        return (key if type(key) is int else zlib.crc32(self.key_of(edge, element).encoded)) % shards
