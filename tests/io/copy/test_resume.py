"""A copy that is interrupted goes on under a new snapshot, or starts again where that would be wrong."""

import contextlib
import random
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from tests.support.migration import GATE, shut, states, wait_ready
from tests.support.slow import slow

ROWS = 3000
# Small ranges and batches, so that a few thousand rows need many of each.
IN_SMALL_STEPS = (
    sys.executable,
    "-c",
    """import runpy
from walbeam.io.copy import changed_keys, ranges, refresh
ranges.RANGE_PAGES, changed_keys.BATCH_SIZE, refresh.KEYS_IN_A_QUERY = 2, 2000, 70
runpy.run_module('walbeam', run_name='__main__')""",
)
# From the `place` in the table `barriers` on, the target refuses every hundredth row, which ends that table's copy.
BARRIERS = """
    create table barriers (place int);
    create function passes(int) returns bool language sql
    as 'select $1 % 100 <> 0 or $1 < all (select place from public.barriers)'"""
REST = "place int, n int default 0, body text"
FULL_IDENTITY = "; alter table {0} replica identity full"
HALVES = """partition by range (id);
    create table {0}_low partition of {0} for values from (minvalue) to (0);
    create table {0}_high partition of {0} for values from (0) to (1000000)"""


def create(pair, name, key="id int primary key", ending="", value="g", on_target=None):
    """`value` gives the key for a number g. Every hundredth row is a possible barrier, which no test changes."""
    pair.source.sql(f"create table {name} ({key}, {REST}) {ending.format(name)}")
    pair.target.sql(f"create table {name} ({on_target or key}, {REST}, check (passes(place)))")
    pair.source.sql(f"insert into {name} select {value}, g from generate_series(1, {ROWS}) g")


def sync_up_to(pair, place, *options):
    """Give the log of a `walbeam run` whose copies all end at a barrier, or without a place, of one that completes."""
    pair.target.sql("truncate barriers" + (f"; insert into barriers values ({place})" if place else ""))
    return pair.walbeam.sync(*options, program=IN_SMALL_STEPS, expect=3 if place else 0).stderr


def resumed(log):
    """The tables that have kept their rows. A refresh that gives up does not count."""
    return set(re.findall(r"Resuming the copy of public\.(\w+)", log)) - set(re.findall(r"(\w+) failed: it can", log))


class Churn:
    """Changes rows in every way that moves them, or that the log describes in a way of its own."""

    def __init__(self, database, values, seed):
        self._connection = database.connect(autocommit=True)
        self._values = values
        self._chance = random.Random(seed)
        self._next = ROWS + 1

    def once(self):
        chance = self._chance
        name, (columns, value) = chance.choice(list(self._values.items()))
        some = f"place % 100 <> 0 and place % 149 = {chance.randrange(149)}"
        fresh = f"{self._next} + place" if chance.random() < 0.5 else f"-{self._next} - place"
        self._next += ROWS + 1
        new_keys = f"(select {value} from (select ({fresh}) % 1000000 as g) number)"
        statement = chance.choice(
            [
                f"update {name} set n = n + 1 where {some}",
                f"update {name} set n = n + 1 where {some}; update {name} set n = n * 2 where {some}",
                f"update {name} set body = repeat(md5(n::text), {chance.choice([1, 9, 4000])}) where {some}",
                f"update {name} set ({columns}) = {new_keys} where {some}",
                f"delete from {name} where {some}",
                f"""insert into {name} select {value}, place, 7
                    from (select place, ({fresh}) % 1000000 as g from {name} where {some}) numbers""",
                f"with gone as (delete from {name} where {some} returning *) insert into {name} table gone",
                f"begin; delete from {name} where {some}; rollback",
                f"vacuum {name}",
            ]
        )
        with contextlib.suppress(psycopg.errors.UniqueViolation):
            self._connection.execute(statement)

    @contextlib.contextmanager
    def meanwhile(self):
        stop = threading.Event()

        def write():
            while not stop.wait(0.02):
                self.once()

        with ThreadPoolExecutor(1) as threads:
            writing = threads.submit(write)
            try:
                yield
            finally:
                stop.set()
                writing.result()


def interrupt_under_load(pair, seed):
    pair.target.sql(BARRIERS)
    pair.both("create domain code as varchar(40); create type mood as enum ('low', 'so so', 'high')")
    odd_text = r"""'k "{' || g || E'\\,''é\t'"""
    long_text = "g || case when g % 7 = 0 then (select string_agg(md5(i::text), '') from generate_series(1, 70) i) end"
    moment = "(enum_range(null::mood))[abs(g) % 3 + 1], timestamptz '2020-01-01Z' + g * interval '1 h'"
    values = {
        "plain": ("id", "g"),
        "widened": ("id", "g"),
        "bare": ("id", "md5(g::text)::uuid"),
        "worded": ("id", odd_text),
        "toasted": ("id", f"coalesce({long_text}, g::text)"),
        "paired": ("kind, at", moment),
        "whole": ("id", "g * 0.50"),
        "parted": ("id", "g"),
        "filtered": ("id", "g"),
    }
    create(pair, "plain", ending="with (fillfactor = 70)")
    create(pair, "widened", on_target="id bigint primary key")
    create(pair, "bare", "id uuid primary key", FULL_IDENTITY, values["bare"][1], on_target="id uuid")
    create(pair, "worded", "id code primary key", value=odd_text, on_target="id text primary key")
    create(pair, "toasted", "id text primary key", value=values["toasted"][1])
    create(pair, "paired", "kind mood, at timestamptz, primary key (at, kind)", value=moment)
    create(pair, "whole", "id numeric primary key", FULL_IDENTITY, "g * 0.50")
    create(pair, "parted", ending=HALVES)
    create(pair, "filtered")
    pair.source.sql(f"alter database {pair.source.name} set timezone = 'Asia/Kolkata'")
    condition = "where (id % 3 <> 1 or id % 100 = 0)" if pair.source.connect().info.server_version >= 150000 else ""
    pair.publish(f"for table {', '.join(values)} {condition} with (publish_via_partition_root)")
    pair.target.sql("insert into plain values (-7, 1, 1, 'not from the publisher')")

    churn = Churn(pair.source, values, seed)
    with churn.meanwhile():
        sync_up_to(pair, 900)
    for place in (1600, 1600, 2300, None):
        for _ in range(120):
            churn.once()
        with churn.meanwhile():
            assert resumed(sync_up_to(pair, place)) == set(values)
    pair.walbeam.sync()

    assert pair.target.run("delete from plain where id = -7").rowcount == 1
    pair.source.sql(f"create view sent as select * from filtered {condition}")
    pair.target.sql("create view sent as table filtered")
    pair.assert_equal(*(values.keys() - {"filtered"}), "sent")
    assert pair.source.slots() == [pair.name]
    assert not any(pair.target.count(f"walbeam.{table}") for table in ("ranges", "copy_layouts", "changed_keys"))


def test_copies_resume_again_and_again_under_load(pair):
    interrupt_under_load(pair, seed=0)


@slow
@pytest.mark.parametrize("seed", range(1, 6))
def test_copies_resume_with_other_seeds(each_pair, seed):
    interrupt_under_load(each_pair, seed)


def test_a_copy_starts_again_if_its_rows_may_have_changed_unseen(old_pair):
    pair = old_pair
    pair.target.sql(BARRIERS)
    on_publisher = {
        "packed": "cluster packed using packed_pkey",
        "truncated": "truncate truncated; insert into truncated select g, g, 1 from generate_series(1, 3000) g",
        "recolumned": "alter table recolumned drop n, add n int default 4",
        "keyless": "update keyless set n = 1 where id = 5",
        "rounded": "update rounded set n = 1 where place = 5",
        "reidentified": """
            create unique index other on reidentified (place); alter table reidentified alter place set not null;
            alter table reidentified replica identity using index other; update reidentified set id = -5 where id = 5;
            alter table reidentified replica identity default""",
        "detached": """
            alter table detached detach partition detached_high; update detached_high set n = 1 where id = 5;
            alter table detached attach partition detached_high for values from (0) to (1000000)""",
        "cut": "truncate cut_high; insert into cut select g, g, 1 from generate_series(1, 3000) g",
        "unlogged": "update unlogged set n = 1 where id = -5",
        "muted": """
            alter publication quiet set (publish = 'insert'); update muted set n = 1 where id = 5;
            alter publication quiet set (publish = 'insert, update, delete')""",
        "inserts": "update inserts set n = 1 where id = 5",
        "grown": """
            create table grown_top (like grown including all); insert into grown_top values (1000001, 1), (1000002, 2);
            alter table grown attach partition grown_top default; update grown set n = 1 where id in (5, 1000001)""",
    }
    names = [*on_publisher, "untouched", "emptied", "shared", "released"]
    keys = {"keyless": "id int", "untouched": "id int", "rounded": "id numeric primary key"}
    for name in names:
        ending = HALVES if name in ("detached", "cut", "unlogged", "grown") else ""
        narrower = "id numeric(9, 0) primary key" if name == "rounded" else None
        create(pair, name, keys.get(name, "id int primary key"), ending, on_target=narrower)
    pair.source.sql("""
        alter table keyless replica identity full;
        alter table unlogged_low set unlogged; insert into unlogged values (-5, 1)""")
    pair.publish(f"for table {', '.join(set(names) - {'muted', 'inserts'})} with (publish_via_partition_root)")
    pair.publish("for table muted", "quiet")
    pair.publish("for table inserts with (publish = 'insert')", "growing")
    pair.walbeam.env["WALBEAM_PUBLICATION"] = "pub,quiet,growing"
    sync_up_to(pair, 2000)

    pair.source.each(*on_publisher.values())
    pair.target.sql("truncate emptied")
    of_released = "source_oid in (select source_oid from walbeam.tables where table_name = 'released')"
    pair.target.sql(f"delete from walbeam.copy_layouts where {of_released}")  # as stored by formats 1 and 2
    pair.publish("for table shared", "second")
    second = {"WALBEAM_NAME": f"{pair.name}_b", "WALBEAM_PUBLICATION": "second"}
    pair.walbeam.sync("--no-copy-data", env=second)
    pair.target.sql("insert into shared values (-1, 1)")
    log = sync_up_to(pair, None)

    assert resumed(log) == {"grown", "untouched"}
    assert set(re.findall(r"(\w+) failed: it can", log)) == {"emptied"}
    assert pair.target.run("delete from shared where id = -1").rowcount == 1
    pair.assert_equal(*names)

    pair.target.sql("update walbeam.tables set resync = true where table_name = 'shared'")
    assert f"also fed by the subscription {pair.name}_b" in pair.walbeam.sync().stderr
    assert pair.target.count("shared") == ROWS


def test_a_copy_resumes_after_kills_while_the_main_stream_moves_on(pair):
    pair.target.sql(f"{GATE}; {BARRIERS}")
    create(pair, "first")
    create(pair, "late")
    pair.target.sql("alter table late add check (place <> 2000 or gate(1)), add check (n <> -1 or gate(2))")
    pair.publish("for table first")
    run = pair.walbeam.start("--two-phase", program=IN_SMALL_STEPS)
    wait_ready(pair, run, "first")
    first_rows = "select array_agg(xmin::text order by id) from late where id between 1000 and 1500"

    with shut(pair.target, 1) as in_range:
        pair.source.sql("alter publication pub add table late")
        run.wait_for(lambda: in_range() and pair.target.count("late") > 2000)
        written = pair.target.value(first_rows)
        pair.source.sql("begin; update first set n = 1; update late set n = -1 where id = 5; prepare transaction 'p'")
        run.wait_for(lambda: pair.target.count("pg_prepared_xacts"))
        pair.source.each("commit prepared 'p'", "update late set id = -id where id < 50")
        pair.wait_confirmed()
        run.kill()
        with shut(pair.target, 2) as in_refresh:
            run = pair.walbeam.start(program=IN_SMALL_STEPS)
            run.wait_for(in_refresh)
            pair.source.sql("delete from late where id between 50 and 99; update first set n = 2")
            pair.wait_confirmed()
            pair.target.sql("select pg_terminate_backend(pid) from pg_stat_activity where application_name ~ 'walbeam'")
            run.wait_for_log("Resuming the copy", times=2)
        run.wait_for(lambda: pair.target.value("select count(*) = 49 from late where id < 0"))
        pair.source.sql("update late set n = 3 where id between 100 and 200")
        assert states(pair)["late"] == "copying"
    wait_ready(pair, run, "late")

    pair.wait_equal()
    assert pair.target.value(first_rows) == written
    run.wait_for(lambda: pair.source.slots() == [pair.name])
