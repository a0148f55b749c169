"""Pipelines with the shape of walbeam's own, free of PostgreSQL. Executors import this module."""

import os
from dataclasses import dataclass

import apache_beam as beam
from apache_beam.io.unbounded_source import CheckpointMark, ReadFromUnboundedSource, UnboundedReader, UnboundedSource
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.transforms import userstate
from apache_beam.utils.timestamp import MAX_TIMESTAMP, Timestamp

from walbeam.placement import OnDriver

# DoFns are pickled, so the ends of a stream find the test's objects here, by the stream's name.
SCRIPTS = {}
OBSERVERS = {}


@dataclass(frozen=True)
class Item:
    """An item with a key is held in state until one with `last` releases all of that key's."""

    number: int
    key: int | None = None
    last: bool = False
    payload: bytes = b""


@dataclass(frozen=True)
class Planned:
    number: int
    released: tuple[int, ...]
    payload: bytes
    process: int


class ScriptReader(UnboundedReader):
    def __init__(self, script):
        self.script = script
        self.epoch = None
        self.current = None
        self.ended = False

    def start(self):
        return self.advance()

    def advance(self):
        if self.epoch is None:
            items = next(self.script, None)
            self.ended = items is None
            self.epoch = iter(items or ())
        if item := next(self.epoch, None):
            self.current = item
        else:
            self.epoch = None
        return item is not None

    def get_current(self):
        return self.current

    def get_current_timestamp(self):
        return Timestamp(self.current.number)

    def get_watermark(self):
        return MAX_TIMESTAMP if self.ended else Timestamp(self.current.number + 1 if self.current else 0)

    def get_checkpoint_mark(self):
        return CheckpointMark()


class ScriptSource(UnboundedSource):
    def __init__(self, name):
        self.name = name

    def split(self, desired_num_splits, options=None):
        return [self]

    def create_reader(self, options, checkpoint_mark):
        return ScriptReader(SCRIPTS[self.name])

    def get_checkpoint_mark_coder(self):
        return beam.coders.PickleCoder()


class Pinned(OnDriver):
    def __init__(self, transform):
        super().__init__()
        self.transform = transform

    def expand(self, inputs):
        return inputs | self.transform


def route(item):
    yield (item, ()) if item.key is None else beam.pvalue.TaggedOutput("keyed", (item.key, item))


class Hold(beam.DoFn):
    ARRIVED = userstate.BagStateSpec("arrived", beam.coders.PickleCoder())
    HELD = userstate.BagStateSpec("held", beam.coders.VarIntCoder())
    DRAIN = userstate.TimerSpec("drain", userstate.TimeDomain.WATERMARK)
    arrived_param = beam.DoFn.StateParam(ARRIVED)
    held_param = beam.DoFn.StateParam(HELD)
    drain_param = beam.DoFn.TimerParam(DRAIN)

    def process(self, keyed, timestamp=beam.DoFn.TimestampParam, arrived=arrived_param, drain=drain_param):
        arrived.add(keyed[1])
        drain.set(timestamp)

    @userstate.on_timer(DRAIN)
    def on_drain(self, arrived=arrived_param, held=held_param):
        for item in sorted(arrived.read(), key=lambda item: item.number):
            held.add(item.number)
            yield item, tuple(held.read()) if item.last else ()
            if item.last:
                held.clear()
        arrived.clear()


def plan(dispatched):
    item, released = dispatched
    beam.metrics.Metrics.counter("test", "planned").inc()
    return Planned(item.number, released, item.payload, os.getpid())


class Observe(beam.DoFn):
    def __init__(self, name):
        self.name = name

    def start_bundle(self):
        self.planned = []

    def process(self, planned, sequence):
        self.planned.append(planned)
        self.sequence = sequence

    def finish_bundle(self):
        if self.planned:
            OBSERVERS[self.name](sorted(self.planned, key=lambda planned: planned.number), self.sequence)


def pipeline(engine, name="test", parallelism=1):
    return beam.Pipeline(runner=engine.runner(name, parallelism), options=PipelineOptions(flags=[]))


def run_stream(engine, epochs, observe, name="stream", plan=plan):
    """Send each list of `epochs` through, and call observe(planned items, side input) once for each."""
    SCRIPTS[name], OBSERVERS[name] = iter(epochs), observe
    with pipeline(engine, name) as p:
        items = p | "Read" >> Pinned(ReadFromUnboundedSource(ScriptSource(name), poll_interval=0))
        sequence = items | "Sequence" >> Pinned(beam.Map(lambda item: item.number))
        routed = items | "Route" >> beam.FlatMap(route).with_outputs("keyed", main="plain")
        routed.keyed.element_type = beam.typehints.KV[int, Item]
        held = routed.keyed | "Dispatch" >> beam.ParDo(Hold())
        planned = (routed.plain, held) | beam.Flatten() | "Plan" >> beam.Map(plan)
        _ = planned | "Apply" >> Pinned(beam.ParDo(Observe(name), beam.pvalue.AsList(sequence)))
    return p.result


def run_lanes(engine, work, shards, name="shards"):
    """BoundStatement work(shard) for each shard after a GroupByKey, and return the results."""
    results = OBSERVERS[name] = []
    with pipeline(engine, name, shards) as p:
        grouped = p | beam.Create([(shard, shard) for shard in range(shards)]) | beam.GroupByKey()
        _ = grouped | "Work" >> beam.MapTuple(lambda shard, _: work(shard)) | Pinned(beam.Map(_collect, name))
    return results


def _collect(result, name):
    OBSERVERS[name].append(result)
