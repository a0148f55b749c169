"""Dispatch, Plan and the order of Apply, on Beam's stock direct engine."""

import gc
import random
import sys

import apache_beam as beam
import pytest
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.testing import test_pipeline
from apache_beam.testing.util import assert_that, equal_to

from tests.protocol.test_cutter import TABLE, ids, inserts
from tests.support.pgoutput import cut, cutter, segment, stream_abort, stream_commit, transaction, wire
from walbeam.errors import WalbeamError
from walbeam.io.backlog import Backlog
from walbeam.options import Streaming
from walbeam.protocol.batches import Batch
from walbeam.protocol.runs import Kind, Run, SavepointId
from walbeam.runners import open_engine
from walbeam.transforms import wiring
from walbeam.transforms.apply import Sequencer
from walbeam.transforms.dispatch import Dispatch
from walbeam.transforms.plan import released_parts
from walbeam.transforms.step import Rewrite

# Transaction 5 gets the one writer, and 6 and 7 are held. 50, 60 and 61 are subtransactions.
STREAM = [
    *transaction(10, TABLE, *inserts(1)),
    *segment(5, True, *inserts(2, xid=5), *inserts(3, xid=50)),
    *segment(6, True, *inserts(4, xid=6), *inserts(5, xid=60)),
    *segment(7, True, *inserts(6, xid=7)),
    *segment(6, False, *inserts(7, xid=61), *inserts(8, xid=60)),
    *stream_abort(5, 50),
    *stream_abort(6, 61),
    *stream_abort(6, 60),
    *stream_abort(6, 62),
    *segment(6, False, *inserts(9, xid=6)),
    *stream_abort(7, 7),
    *stream_commit(6, 20),
    *transaction(30, *inserts(10)),
    *stream_commit(5, 40),
]


def stock_pipeline():
    return test_pipeline.TestPipeline(runner=FnApiRunner(), options=PipelineOptions(flags=[]))


def summary(run):
    return run.sequence, run.kind, ids(run), run.rollback_to, [n for part in released_parts(run) for n in ids(part)]


@pytest.mark.parametrize("spill_after", [0, 1 << 20])
def test_dispatch_routes_runs_that_come_in_any_order(tmp_path, spill_after):
    runs = cut(STREAM, spill_after=spill_after)
    random.Random(1).shuffle(runs)
    expected = [(number, Kind.PLACEHOLDER, [], None, []) for number in (2, 3, 4, 6, 7, 8, 9, 10)] + [
        (0, Kind.BLOCK, [1], None, []),
        (1, Kind.SEGMENT, [2, 3], None, []),
        (5, Kind.ABORT, [], SavepointId(1, 0), []),
        (11, Kind.FINISH, [], None, [4, 9]),
        (12, Kind.BLOCK, [10], None, []),
        (13, Kind.FINISH, [], None, []),
    ]
    with stock_pipeline() as pipeline:
        dispatched = pipeline | beam.Create(runs) | Dispatch(str(tmp_path / "spill"))
        assert_that(dispatched | beam.Map(summary), equal_to(expected))


def test_a_held_transaction_drains_to_a_writer_once_it_is_known_to_commit(tmp_path):
    machine = cutter(spill_after=0)
    machine._router.mode = Streaming.ON

    def feed(*bodies):
        data = wire(bodies)
        machine.feed(data, 0, len(data))
        machine.flush()

    feed(*transaction(10, TABLE), *segment(5, True, *inserts(1, xid=5)))
    machine._router.open[5].committed = True
    feed(*segment(5, False, *inserts(2, xid=5)))
    feed(*segment(5, False, *inserts(3, xid=5), *inserts(4, xid=50)), *stream_abort(5, 50))
    feed(*stream_commit(5, 20))
    expected = [
        (0, Kind.PLACEHOLDER, [], None, []),
        (1, Kind.SEGMENT, [], None, [1, 2]),
        (2, Kind.PLACEHOLDER, [], None, []),  # it has a savepoint, so it stays held
        (3, Kind.PLACEHOLDER, [], None, []),
        (4, Kind.FINISH, [], None, [3]),
    ]
    assert [run.writer for run in machine.runs] == [None, 0, 0, 0, 0]
    with stock_pipeline() as pipeline:
        dispatched = pipeline | beam.Create(machine.runs) | Dispatch(str(tmp_path / "spill"))
        assert_that(dispatched | beam.Map(summary), equal_to(expected))


def test_dispatch_holds_back_what_follows_a_gap(tmp_path):
    runs = [run for run in cut(STREAM) if run.xid == 6 and run.sequence != 4]
    with stock_pipeline() as pipeline:
        dispatched = pipeline | beam.Create(runs) | Dispatch(str(tmp_path / "spill"))
        assert_that(dispatched | beam.Map(lambda run: run.sequence), equal_to([2]))


class Recorder:
    def __init__(self):
        self.runs = []

    def submit(self, batch, done=lambda: None):
        self.runs.append(batch.run)
        done()

    def wait_for_room(self, run):
        pass


def run_graph(pipeline, backlog, writers, tmp_path):
    sequencer = Sequencer(writers, backlog.finish)
    with pipeline:
        wiring.wire(pipeline, wiring.Ports(backlog, Rewrite(None), str(tmp_path / "spill"), False, sequencer))
    sequencer.check_complete()


def test_the_whole_graph_applies_a_finite_stream_in_order(tmp_path):
    backlog, writers = Backlog(), Recorder()
    backlog.put(cut(STREAM, spill_after=0))
    backlog.close()
    run_graph(stock_pipeline(), backlog, writers, tmp_path)
    assert [run.sequence for run in writers.runs] == sorted(run.sequence for run in writers.runs)
    assert [(run.writer, ids(run)) for run in writers.runs if ids(run)] == [
        (None, [1]),
        (0, [2, 3]),
        (None, [4]),
        (None, [9]),
        (None, [10]),
    ]
    assert [run.ending.lsn for run in writers.runs if run.ending] == [10, 20, 30, 40]
    assert not list(tmp_path.iterdir())


def batch(number):
    return Batch(Run(number, Kind.PLACEHOLDER), [])


def test_the_sequencer_orders_batches_and_ignores_repeats():
    writers = Recorder()
    sequencer = Sequencer(writers)
    sequencer.announce([2, 0, 1])
    for number in (2, 0, 0, 1, 2):
        sequencer.offer(batch(number))
    assert [run.sequence for run in writers.runs] == [0, 1, 2]


def test_the_sequencer_refuses_gaps():
    sequencer = Sequencer(Recorder())
    with pytest.raises(WalbeamError, match="gap"):
        sequencer.announce([0, 2])
    sequencer.announce([0, 1])
    with pytest.raises(WalbeamError, match="not in the commit sequence"):
        sequencer.offer(batch(2))
    sequencer.offer(batch(1))
    with pytest.raises(WalbeamError, match="never reached"):
        sequencer.announce([2])


def test_memory_stays_flat_over_20000_epochs(tmp_path):
    """Each run is made only when the one before it is applied, so each is an epoch."""
    backlog, machine, allocated = Backlog(), cutter(writers=0, spill_after=1 << 20), []

    def stream():
        yield transaction(1, TABLE, *inserts(0))
        for number in range(1, 20_000 // 10 + 1):
            yield segment(number, True, *inserts(number, xid=number))
            yield stream_commit(number, 100 * number)
            yield from (transaction(100 * number + 2 * step, *inserts(step)) for step in range(1, 9))

    class Feeder(Recorder):
        steps = stream()

        def submit(self, batch, done=lambda: None):
            done()
            if batch.run.sequence in (2000, 20_000):
                gc.collect()
                allocated.append(sys.getallocatedblocks())
            if batch.run.kind is not Kind.FRAGMENT:
                self.feed()

        def feed(self):
            data = wire(next(self.steps, []))
            machine.feed(data, 0, len(data))
            machine.flush()
            backlog.put(machine.runs) if data else backlog.close()
            machine.runs.clear()

    feeder = Feeder()
    feeder.feed()
    run_graph(beam.Pipeline(open_engine("direct").runner("test"), PipelineOptions(flags=[])), backlog, feeder, tmp_path)
    assert allocated[-1] - allocated[0] < 2000
