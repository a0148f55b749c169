import pytest

from tests.support.pgoutput import (
    change,
    cut,
    cutter,
    relation,
    resolver,
    segment,
    stream_abort,
    stream_commit,
    transaction,
    wire,
)
from walbeam.errors import ProtocolError
from walbeam.protocol.changes import Change, read_frames
from walbeam.protocol.runs import Kind

TABLE = relation(1, "t", ["id"], ["id"])


def ids(run):
    return [int(frame.new[0]) for _, frame in read_frames(run.payload, run.tables) if isinstance(frame, Change)]


def inserts(*numbers, xid=None):
    return [change(1, new=[number], xid=xid) for number in numbers]


def test_a_block_holds_whole_transactions_and_a_big_one_goes_in_parts():
    runs = cut(
        [
            *transaction(10, TABLE, *inserts(1)),
            *transaction(20, *inserts(*range(2, 30))),
            *transaction(30, *inserts(30)),
        ],
        run_size=200,
    )
    assert (runs[0].kind, ids(runs[0])) == (Kind.BLOCK, [1])
    assert (runs[-1].kind, ids(runs[-1])) == (Kind.BLOCK, [30])
    parts = runs[1:-1]
    assert {run.kind for run in parts} == {Kind.FRAGMENT}
    assert [number for run in parts for number in ids(run)] == list(range(2, 30))
    assert [bool(run.ending) for run in parts] == [False] * (len(parts) - 1) + [True]


def test_the_cut_does_not_depend_on_how_the_bytes_arrive():
    bodies = [*transaction(10, TABLE, *inserts(1, 2)), *segment(9, True, *inserts(3, xid=9)), *stream_commit(9, 20)]
    machine, arrived = cutter(), bytearray()
    for byte in wire(bodies):
        arrived.append(byte)
        del arrived[: machine.feed(arrived, 0, len(arrived))]
    assert machine.runs == cut(bodies)


def test_a_table_joins_in_the_middle_of_a_block():
    def resolve(definition, finish_lsn):
        return 20 if finish_lsn < 20 else resolver()(definition, finish_lsn)

    (run,) = cut(
        [*transaction(10, TABLE, *inserts(1)), *transaction(20, *inserts(2)), *transaction(30, *inserts(3))],
        resolve=resolve,
    )
    assert ids(run) == [2, 3]


def test_halt_and_skip():
    machine = cutter(skip_lsn=20)
    machine.halt_at(30)
    data = wire([*transaction(10, TABLE, *inserts(1)), *transaction(20, *inserts(2)), *transaction(30, *inserts(3))])
    stopped_at = machine.feed(data, 0, len(data))
    machine.flush(position=True)
    assert (machine.halted, machine.position, [ids(run) for run in machine.runs]) == (True, 30, [[1], []])
    machine.halt_at(99)
    machine.feed(data, stopped_at, len(data))
    machine.flush()
    assert ids(machine.runs[-1]) == [3]


def test_a_definition_in_a_stream_is_private_until_its_commit():
    wider = relation(1, "t", ["id", "added"], ["id"], xid=9)
    start = [*transaction(10, TABLE, *inserts(1)), *segment(9, True, wider, change(1, new=[2, 0], xid=9))]
    assert ids(cut([*start, *stream_abort(9, 9), *transaction(20, *inserts(3))])[-1]) == [3]
    assert ids(cut([*start, *stream_commit(9, 15), *transaction(20, change(1, new=[3, 0]))])[-1]) == [3]


def test_a_free_writer_is_offered_to_one_transaction_at_a_time():
    def opened(xid):
        return segment(xid, True, *inserts(xid, xid=xid))

    runs = cut([*transaction(1, TABLE), *opened(5), *opened(6), *stream_commit(5, 10), *opened(7)])
    assert [(run.xid, run.facts.writer) for run in runs if run.kind is Kind.SEGMENT] == [(5, 0), (6, None), (7, 0)]


@pytest.mark.parametrize(
    "bodies",
    [
        inserts(1),
        transaction(10, *inserts(1)),
        transaction(10)[1:],
        transaction(10)[:1] * 2,
        segment(9, False),
        stream_commit(9, 10),
    ],
)
def test_a_message_out_of_place_is_refused(bodies):
    with pytest.raises(ProtocolError):
        cut(bodies)


def test_a_row_without_columns_may_be_the_last_that_has_arrived():
    machine, data = cutter(), wire(transaction(10, relation(2, "beat", [], []), change(2, new=[]))[:-1])
    assert machine.feed(data, 0, len(data)) == len(data)
    assert not machine.runs
