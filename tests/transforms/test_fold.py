"""The folded path against row-by-row replay on a real server, also for histories that do not fit the target."""

import random
import threading
from collections import Counter
from contextlib import closing

import pytest

from tests.support import pgoutput
from walbeam.errors import RefusedError
from walbeam.io.postgres.catalog import TableName
from walbeam.io.postgres.connections import connect
from walbeam.io.state.progress import ProgressRow
from walbeam.io.target import bind
from walbeam.io.target.relations import Mappings, Subscribed
from walbeam.io.target.writer import Destination, Writer
from walbeam.options import Action
from walbeam.protocol.batches import InOrder
from walbeam.protocol.changes import UNCHANGED
from walbeam.protocol.runs import Kind, Run
from walbeam.transforms.plan import plan

CASES = 250
COLUMNS = ["a", "b", "v", "big"]
# `own` is the target's: it shows whether a row was kept, or deleted and inserted again.
BASE = "create table t (a int, b text, v int, big text, own int default 0)"
SHAPES = {
    "key": (f"{BASE}; alter table t add primary key (a)", ["a"], False),
    "two_column_key": (f"{BASE}; alter table t add primary key (b, a)", ["a", "b"], False),
    "full_with_key": (f"{BASE}; alter table t add primary key (a)", ["a"], True),
    "partitioned": (
        f"""{BASE} partition by range (a); alter table t add primary key (a);
            create table low partition of t for values from (0) to (5); create table high partition of t default""",
        ["a"],
        False,
    ),
    "twins": (BASE, [], True),
    "twins_with_index": (f"{BASE}; create index on t (v, a)", [], True),
}


class History:
    """Random changes that are valid on the publisher, as it would send them."""

    def __init__(self, chance, key, full):
        self.chance, self.key, self.full = chance, [COLUMNS.index(name) for name in key], full
        self.rows = []
        for _ in range(chance.randrange(10)):
            self.step("insert")

    def key_of(self, row):
        return [row[place] for place in self.key]

    def step(self, operation):
        chance = self.chance
        old = chance.choice(self.rows) if self.rows and operation != "insert" else None
        new = [
            chance.randrange(9 if self.key else 2),
            chance.choice(["", "x\t\\"]),
            chance.choice([None, 1, 2]),
            chance.choice([None, "p", "q"]),
        ]
        if old and operation == "update":
            new = [old[place] if place in self.key else value for place, value in enumerate(new)]
        if old:
            self.rows.remove(old)
        if operation == "delete" and old:
            return pgoutput.change(1, old=self.identity(old))
        if self.key and self.key_of(new) in map(self.key_of, self.rows):
            self.rows += [old] if old else []
            return None
        sent = list(new)
        if old and old[3] and chance.random() < 0.5:
            new[3], sent[3] = old[3], UNCHANGED
        self.rows.append(new)
        sends_old = old and (self.full or self.key_of(old) != self.key_of(new))
        return pgoutput.change(1, self.identity(old) if sends_old else None, sent, "U" if old else "I")

    def identity(self, row):
        return [value if self.full or place in self.key else None for place, value in enumerate(row)]


@pytest.mark.parametrize("shape", SHAPES)
def test_folding_equals_replay(database, cleanup, monkeypatch, shape):
    monkeypatch.setattr(bind, "LEAST_SWEEP", 3)
    schema, key, full = SHAPES[shape]
    database.sql(schema)
    catalog = cleanup.enter_context(closing(connect(database.dsn, "target", "test")))
    mappings = Mappings(
        catalog, {1: Subscribed(TableName("public", "t"))}, [], {}, lambda name: name, False, "", lambda *_: None
    )
    tables = {1: mappings.resolve(pgoutput.relation(1, "t", COLUMNS, COLUMNS if full else key, full), 1)}
    destination = Destination(
        database.dsn, ProgressRow("test", "test", 0), mappings, lambda conflict: Action.STOP, plan
    )
    writer = Writer(destination, "test", threading.Event())
    cleanup.callback(writer.connection.close)

    def result():
        # Of several equal rows any one may be changed, so their own values cannot be compared.
        rows = Counter(writer.connection.rows(f"select a, b, v, big{', own' * bool(key)} from public.t"))
        writer.rollback()
        return rows

    seen, setup = Counter(), database.connect(autocommit=True)
    for seed in range(CASES):
        chance = random.Random(seed)
        history = History(chance, key, full)
        on_target = history.rows if seed % 3 else History(chance, key, full).rows[:1] + history.rows[1:]
        with setup.cursor() as cursor:
            cursor.execute("delete from t")
            rows = [[*row, number] for number, row in enumerate(on_target, 1)]
            cursor.executemany("insert into t values (%s, %s, %s, %s, %s) on conflict do nothing", rows)
        operations = chance.choices(
            ["insert", "update", "move", "delete"], [3, 4, chance.randrange(3), 2], k=chance.randint(6, 30)
        )
        bodies = pgoutput.transaction(1, *filter(None, map(history.step, operations)))
        run = Run(0, Kind.BLOCK, pgoutput.payload(bodies), tables)
        batch = plan(run)

        folded = result() if writer.try_block(batch) else None
        try:
            writer.replay(run, 0, len(run.payload))
        except RefusedError:
            writer.rollback()
            assert folded is None, f"seed {seed}: folding hid a conflict"
            seen["conflict"] += 1
            continue
        replayed = result()
        assert folded in (None, replayed), f"seed {seed}"
        if seed % 3:
            assert Counter(row[:4] for row in replayed.elements()) == Counter(map(tuple, history.rows)), f"seed {seed}"
        if folded is not None and not any(isinstance(step, InOrder) for step in batch.sections[0].operations):
            seen["folded"] += 1
    assert seen["folded"] > CASES / 2
    assert seen["conflict"] > CASES / 20
