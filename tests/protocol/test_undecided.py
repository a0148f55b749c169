"""Prepared transactions that wait for their decision, against a model of the target, with a crash at any step."""

import random
from collections import Counter

import pytest

from tests.protocol.test_cutter import TABLE, ids, inserts
from tests.support.pgoutput import commit_prepared, cut, cutter, prepared, rollback_prepared, transaction, wire
from walbeam.protocol.messages import CommitPrepared, Prepare
from walbeam.protocol.runs import Kind


def test_decided_ones_join_the_block_and_the_position_waits_for_the_others():
    runs = cut(
        [
            *prepared(10, 1, TABLE, *inserts(1)),
            *prepared(20, 2, *inserts(2)),
            *prepared(30, 3, *inserts(3)),
            *rollback_prepared(35, 3),
            *commit_prepared(40, 1),
            *transaction(50, *inserts(4), xid=4),
        ]
    )
    assert [(run.kind, ids(run), run.marking) for run in runs] == [
        (Kind.BLOCK, [1, 4], (20, (3, 1, 4), ())),
        (Kind.FRAGMENT, [2], (51, (), (3, 1, 4))),
    ]


def history(chance):
    """Each event is its LSN, its messages, and the rows that it makes visible. A row is its transaction's xid."""
    events, undecided = [], []
    for lsn in range(10, 600, 10):
        draw, xid = chance.random(), lsn
        if draw < 0.4:
            events.append((lsn, prepared(lsn, xid, TABLE, *inserts(xid)), []))
            undecided.append(xid)
        elif draw < 0.8 and undecided:
            xid = undecided.pop(chance.randrange(len(undecided)))
            commits = draw < 0.7
            events.append((lsn, (commit_prepared if commits else rollback_prepared)(lsn, xid), [xid] * commits))
        else:
            events.append((lsn, transaction(lsn, TABLE, *inserts(xid), xid=xid), [xid]))
    return events, set(undecided)


class Target:
    def __init__(self):
        self.position, self.rows, self.prepared, self.marked = 0, [], {}, set()

    def steps(self, runs):
        """Pauses after each durable step, as the writers take them."""
        known = {*self.prepared, *self.marked}
        for run in runs:
            xid = run.ending.xid
            if isinstance(run.ending, Prepare) and xid not in known:
                self.prepared[xid] = ids(run)
                yield
            elif run.kind is Kind.RESOLVE:
                rows = self.prepared.pop(xid, None)
                if isinstance(run.ending, CommitPrepared):
                    assert rows is not None or xid in self.marked
                    self.rows += rows or []
                    self.marked.add(xid)
                yield
            else:
                self.rows += ids(run)
            position, marked, unmarked = run.marking or (run.ending.end_lsn, (), ())
            self.position, self.marked = max(self.position, position), {*self.marked, *marked} - {*unmarked}
            yield


@pytest.mark.parametrize("seed", range(4))
def test_each_commit_arrives_once_and_in_order(seed):
    for case in range(100):
        chance = random.Random(seed * 100 + case)
        events, undecided = history(chance)
        commits, target, end = [row for *_, rows in events for row in rows], Target(), events[-1][0] + 1
        for crash_after in [*(chance.randint(1, 6) for _ in range(chance.randrange(12))), None]:
            machine = cutter(
                position=target.position,
                prepared=target.prepared,
                marked=dict.fromkeys(target.marked, end + 1),
                merging=chance.random() < 0.9,
            )
            machine.block_limit = chance.choice([200, 1 << 20])
            for data in (wire(bodies) for lsn, bodies, _ in events if lsn >= target.position):
                assert machine.feed(data, 0, len(data)) == len(data)
                if chance.random() < 0.1:
                    machine.flush()
            machine.flush(position=True)
            for number, _ in enumerate(target.steps(machine.runs), 1):
                assert Counter(target.rows) == Counter(commits[: len(target.rows)]), f"case {case}"
                if number == crash_after:
                    break
        assert (len(target.rows), target.prepared.keys(), target.marked) == (len(commits), undecided, set())
        assert target.position == end
