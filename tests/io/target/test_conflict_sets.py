"""Many conflicts in one batch are judged as sets, with the same outcome as one by one."""

import random
import re

import pytest

from tests.support.replication import counters, flush_log, writers_in_transaction

ROWS = 400
CONFLICTS = "insert_exists multiple_unique_conflicts update_missing delete_missing update_origin_differs"
RECORDS = """select conflict, action, finish_lsn::text, key::text, local_row::text, remote_row::text
    from walbeam.conflicts where table_name = %s order by 1, 2, 3, 4"""
SHAPES = {
    "plain": "(id int primary key, code int unique, v text)",
    "parted": """(id int primary key, code int, v text) partition by range (id);
        create table {0}_low partition of {0} for values from (0) to (200);
        create table {0}_high partition of {0} default; create index on {0} (v, id)""",
}


def history(chance):
    """Statements that are valid on the publisher, and never insert and then delete a row."""
    for number in range(1, 2 * ROWS):
        if number > ROWS:
            yield f"insert into {{0}} values ({number}, {number}, 'new')"
        yield from [f"update {{0}} set v = v || '!' where id = {number}"] * chance.choice([0, 0, 1, 3])
        if number <= ROWS and chance.random() < 0.4:
            yield f"delete from {{0}} where id = {number}"


@pytest.mark.parametrize("action", ["skip", "apply"])
def test_sets_give_the_rows_and_records_of_the_replay(tracking_pair, action):
    pair = tracking_pair
    tables = [f"{shape}{suffix}" for shape in SHAPES for suffix in ("", "_by_row")]
    for table in tables:
        pair.both(f"create table {table} {SHAPES[table.removesuffix('_by_row')]}".format(table))
        pair.source.sql(f"insert into {table} select n, n, 'old' from generate_series(1, {ROWS}) n")
    pair.publish("for all tables with (publish_via_partition_root)")
    pair.walbeam.sync()
    for table in tables:
        pair.target.sql(
            f"""delete from {table} where id % 5 = 0; update {table} set v = 'local' where id % 7 = 0;
                insert into {table} select n, nullif(n, n / 2 * 2), 'local' from generate_series(401, 700, 3) n"""
        )
        if table.endswith("_by_row"):  # a replica trigger makes a table's changes go one by one
            pair.target.sql(
                f"""create or replace function nothing() returns trigger language plpgsql as 'begin return null; end';
                    create trigger watch after insert on {table} for each row execute function nothing();
                    alter table {table} enable replica trigger watch"""
            )
    # Skipping a delete leaves its row in the way of later inserts, so that always takes the replay.
    options = [f"--on-conflict={conflict}={action}" for conflict in CONFLICTS.split()]
    options.append("--on-conflict=delete_origin_differs=apply")
    statements = ";".join(history(random.Random(1)))
    logs, spent = [], []
    for group in (tables[::2], tables[1::2]):
        before = pair.target.server.log().count("ERROR:")
        pair.source.each(*(statements.format(table) for table in group))
        logs.append(pair.walbeam.sync("--streaming=off", *options).stderr)
        spent.append(pair.target.server.log().count("ERROR:") - before)
    assert spent[0] < 10 < 100 < spent[1], "each violation that is met alone is an error in the server's log"
    for shape in SHAPES:
        rows = [pair.target.sql(f"select * from {table} order by 1") for table in (shape, f"{shape}_by_row")]
        assert rows[0] == rows[1]
        as_sets, by_row = (pair.target.sql(RECORDS, [f"public.{table}"]) for table in (shape, f"{shape}_by_row"))
        assert len({record[2] for record in as_sets}) == 1
        assert sorted((*own[:2], *own[3:]) for own in as_sets) == sorted((*own[:2], *own[3:]) for own in by_row)
    stored = pair.target.count("walbeam.conflicts")
    stats = pair.walbeam.status()["stats"]
    assert sum(stats.get(conflict, 0) for conflict in [*CONFLICTS.split(), "delete_origin_differs"]) == stored
    log = "".join(logs)
    assert log.count("Conflict insert_exists in public.plain at key (id=") == 10
    assert log.count("Conflict ") + sum(map(int, re.findall(r"(\d+) more ", log))) == stored


def test_a_streamed_transaction_keeps_its_writer_and_its_conflicts_get_its_lsn(pair):
    pair.create("create table t (id int primary key); insert into t select generate_series(1, 9000)")
    pair.target.sql("delete from t where id % 10 = 0")
    run = pair.walbeam.start("--no-copy-data", "--streaming=parallel")
    pair.wait_streaming()
    with pair.source.connect() as source:
        source.execute("delete from t where id <= 3000; savepoint s; delete from t where id > 4000")
        flush_log(pair.source)
        run.wait_for(lambda: writers_in_transaction(pair.target))
        source.execute("rollback to s")
    pair.wait_confirmed()
    ((lsn, count),) = pair.target.sql("select finish_lsn::text, count(*) from walbeam.conflicts group by 1")
    assert count == counters(pair.target)["delete_missing"] == 300
    assert pair.target.count("t") == 5400
    log = run.stop().stderr
    assert f"Finish LSN: {lsn}" in log and lsn != "0/0"
    assert "Restarting" not in log
