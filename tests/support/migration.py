"""What the tests of table sync share: a write load, and ways to hold a sync at a chosen point."""

import contextlib
import itertools
import random
import sys
import threading

from walbeam.demo.servers import find_programs

# Tables of a few thousand rows are then copied in several ranges.
SMALL_RANGES = (
    sys.executable,
    "-c",
    "import runpy, walbeam.io.copy.ranges as r; r.RANGE_PAGES = 4; runpy.run_module('walbeam', run_name='__main__')",
)
# On the target, `gate(n)` waits for as long as the test keeps gate n shut.
GATE = """
    create function public.gate(n bigint) returns boolean language sql
    as 'select pg_catalog.pg_advisory_xact_lock_shared(n); select true'"""


def use_pg_dump(pair):
    pair.walbeam.env["WALBEAM_PG_BIN"] = str(find_programs().directory)


@contextlib.contextmanager
def shut(database, gate):
    """Gives a function that tells who waits at the gate."""
    waiting = "select pid from pg_locks where locktype = 'advisory' and objid = %s and not granted"
    with database.connect() as holder:
        holder.execute("select pg_advisory_xact_lock(%s)", [gate])
        yield lambda: database.column(waiting, [gate])


def states(pair):
    """Quicker than `walbeam status`."""
    if not pair.target.value("select to_regclass('walbeam.tables')"):
        return {}
    return dict(pair.target.sql("select table_name, state from walbeam.tables where published"))


def wait_ready(pair, run, *tables):
    run.wait_for(lambda: all(states(pair).get(table) == "ready" for table in tables), f"{tables} to be ready")


def counter_table(name, rows=0, keyless=False):
    """A table for `load`. Applying a change to it twice, or not at all, leaves a trace."""
    key = "" if keyless else "primary key"
    identity = f"alter table {name} replica identity full;" if keyless else ""
    fill = f"insert into {name} select g, 0 from generate_series(1, {rows}) g;" if rows else ""
    return f"create table {name} (id int {key}, n int); {identity} {fill}"


@contextlib.contextmanager
def load(database, *tables, prepared=False):
    """Each transaction inserts, updates and deletes in all the tables. With `prepared`, each commits in two phases."""
    stop, connection, chance = threading.Event(), database.connect(autocommit=True), random.Random(1)
    first = max(database.value(f"select coalesce(max(id), 0) from {table}") for table in tables) + 1
    errors = []

    def write():
        try:
            for new in itertools.count(first):
                changes = "".join(
                    f"insert into {table} values ({new}, 0);"
                    f"update {table} set n = n + 1 where id = {chance.randint(1, new)};"
                    f"delete from {table} where id = {chance.randint(1, new)};"
                    for table in tables
                )
                connection.execute(f"begin; {changes} prepare transaction 'load'" if prepared else changes)
                stopping = stop.wait(0.2 if prepared else 0.01)
                if prepared:
                    connection.execute(f"{'commit' if new % 5 else 'rollback'} prepared 'load'")
                if stopping:
                    return
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=write)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
    assert not errors, errors


def wait_leader_past_snapshot(pair, run, table):
    query = """
        select lsn > start_lsn from walbeam.progress, walbeam.tables where slot = %s and table_name = %s"""
    run.wait_for(lambda: pair.target.value(query, [pair.name, table]), f"the leader to pass the snapshot of {table}")
