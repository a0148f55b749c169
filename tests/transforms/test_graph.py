"""Dispatch, Plan and the order of Apply, on Beam's stock direct engine."""

import gc
import random
import sys
from dataclasses import replace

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
from walbeam.protocol.batches import Batch, Copy, Insert
from walbeam.protocol.runs import RELEASE_SIZE, Facts, Kind, Run, SavepointId
from walbeam.protocol.streamed import StreamedTransactions
from walbeam.runners import open_engine
from walbeam.transforms import wiring
from walbeam.transforms.apply import Apply, Sequencer
from walbeam.transforms.dispatch import Dispatch
from walbeam.transforms.plan import Plan, plan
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
    return (
        run.sequence,
        run.kind,
        ids(run),
        run.rollback_to,
        [n for batch in plan(run).released for n in ids(batch.run)],
    )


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
    transactions = StreamedTransactions(Streaming.ON, 1, 0)
    machine = cutter(transactions=transactions)

    def feed(*bodies):
        data = wire(bodies)
        machine.feed(data, 0, len(data))
        machine.flush()

    feed(*transaction(10, TABLE), *segment(5, True, *inserts(1, xid=5)))
    transactions.note_applied(machine.runs[0])  # it has come back without the writer that it offered
    transactions.note_committed(5)
    feed(*segment(5, False, *inserts(2, xid=5)))
    feed(*segment(5, False, *inserts(3, xid=5), *inserts(4, xid=50)), *stream_abort(5, 50))
    feed(*stream_commit(5, 20))
    expected = [
        (0, Kind.PLACEHOLDER, [], None, []),
        (1, Kind.RELEASE, [], None, [1, 2]),
        (2, Kind.PLACEHOLDER, [], None, []),  # it has a savepoint, so it stays held
        (3, Kind.PLACEHOLDER, [], None, []),
        (4, Kind.FINISH, [], None, [3]),
    ]
    with stock_pipeline() as pipeline:
        dispatched = pipeline | beam.Create(machine.runs) | Dispatch(str(tmp_path / "spill"))
        assert_that(dispatched | beam.Map(summary), equal_to(expected))
        assert_that(dispatched | beam.Map(lambda run: run.writer), equal_to([None, 0, 0, 0, 0]), label="Writers")


def test_dispatch_chooses_each_route_from_the_facts(tmp_path):
    (first,) = cut(segment(5, True, b"R" + (5).to_bytes(4) + TABLE[1:], *inserts(1, xid=5)))
    offer = Facts(Streaming.PARALLEL, writer=1, is_offer=True, spill_after=1 << 20)
    cases = [
        ({"facts": offer}, Kind.SEGMENT, 1),
        ({"facts": offer._replace(mode=Streaming.ON)}, Kind.PLACEHOLDER, None),
        ({"facts": offer._replace(mode=Streaming.AUTO)}, Kind.PLACEHOLDER, None),
        ({"facts": offer._replace(mode=Streaming.AUTO), "bulk_load": True}, Kind.SEGMENT, 1),
        ({"facts": offer._replace(writer=None, is_offer=False)}, Kind.PLACEHOLDER, None),
        ({"facts": offer._replace(wait_for_commit=True)}, Kind.PLACEHOLDER, None),
        ({"facts": offer._replace(writer_lags=True)}, Kind.PLACEHOLDER, 1),
        ({"facts": offer, "subxids": (99).to_bytes(4) * 1001}, Kind.PLACEHOLDER, 1),
    ]
    runs = [
        replace(first, sequence=xid, xid=xid, **{"bulk_load": False, **fields})
        for xid, (fields, *_) in enumerate(cases)
    ]
    with stock_pipeline() as pipeline:
        dispatched = pipeline | beam.Create(runs) | Dispatch(str(tmp_path / "spill"))
        routes = dispatched | beam.Map(lambda run: (run.xid, run.kind, run.writer))
        assert_that(routes, equal_to([(xid, *route) for xid, (_, *route) in enumerate(cases)]))


def test_plan_folds_a_spilled_transaction_a_bounded_share_at_a_time(tmp_path):
    rows = [f"{number:01000}" for number in range(20_000)]
    runs = cut(
        [*transaction(10, TABLE), *segment(5, True, *inserts(*rows, xid=5)), *stream_commit(5, 20)],
        writers=0,
        spill_after=0,
    )

    def folded_rows(batch):
        assert not any(segment.payload for segment in batch.run.released)
        assert sum(len(each.run.payload) for each in batch.released) < 2 * RELEASE_SIZE
        operations = [operation for each in batch.released for operation in each.sections[0].operations]
        return sum(operation.rows for operation in operations if isinstance(operation, Copy | Insert))

    with stock_pipeline() as pipeline:
        batches = pipeline | beam.Create(runs) | Dispatch(str(tmp_path / "spill")) | Plan()
        assert_that(batches | beam.Map(folded_rows) | beam.CombineGlobally(sum), equal_to([len(rows)]))


@pytest.mark.parametrize("xid", [5, 2**32 - 20], ids=["low xids", "wraparound"])
def test_held_subtransactions_roll_back_as_on_the_publisher(tmp_path, xid):
    chance, bodies, kept, open_savepoints, last_xid = random.Random(xid), [], [], [], xid
    for number in range(300):
        if open_savepoints and chance.random() < 0.4:
            subxids, rows_before = open_savepoints.pop()
            if chance.random() < 0.5:  # released, so it now aborts with its parent
                for parent_subxids, _ in open_savepoints[-1:]:
                    parent_subxids[-1:-1] = subxids
                continue
            bodies += [body for subxid in subxids for body in stream_abort(xid, subxid)]
            del kept[rows_before:]
        while chance.random() < 0.45:
            last_xid = (last_xid + 1) % 2**32 or 3
            open_savepoints.append(([last_xid], len(kept)))
        kept.append(number)
        bodies += segment(xid, not bodies, *inserts(number, xid=open_savepoints[-1][0][-1] if open_savepoints else xid))
    runs = cut([*transaction(10, TABLE), *bodies, *stream_commit(xid, 20)], writers=0, spill_after=0, run_size=50)
    with stock_pipeline() as pipeline:
        dispatched = pipeline | beam.Create(runs) | Dispatch(str(tmp_path / "spill"))
        assert_that(dispatched | beam.FlatMap(lambda run: summary(run)[-1]), equal_to(kept))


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
    sequencer.announce([0, 1, 1, 2])
    for number in (2, 0, 0, 1, 2):
        sequencer.offer(batch(number))
    assert [run.sequence for run in writers.runs] == [0, 1, 2]


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [3, 2, 1, 0], [2, 0, 3, 1]])
def test_apply_releases_in_the_order_of_its_side_input(order):
    writers = Recorder()
    sequencer = Sequencer(writers)
    with stock_pipeline() as pipeline:
        commit_sequence = pipeline | "Order" >> beam.Create(order, reshuffle=False)
        pipeline | beam.Create(map(batch, range(4))) | Apply(sequencer, commit_sequence)
    assert [run.sequence for run in writers.runs] == order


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
