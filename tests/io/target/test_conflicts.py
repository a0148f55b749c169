"""The seven conflict types with each action, on plain and partitioned tables, and in streamed transactions."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.replication import TOASTED, counters, refusals, rows_from, subscribe

SCHEMA = """
    create table plain (id int primary key, code int unique, v text);
    create table parted (id int primary key, code int, v text) partition by range (id);
    create table leaf (v text, code int unique, id int not null);
    alter table parted attach partition leaf default"""
TABLES = ("plain", "parted")
ROWS = "insert into {0} select n, n, 'old' from generate_series(1, 9) n"
# What the target does first, what the publisher does then, and the key in the report.
CASES = {
    "insert_exists": ("insert into {0} values (10, 0, 'local')", "insert into {0} values (10, 10, 'remote')", "id=10"),
    "update_exists": (
        "insert into {0} values (11, 11, 'local')",
        "update {0} set code = 11, v = 'remote' where id = 1",
        "code=11",
    ),
    "multiple_unique_conflicts": (
        "insert into {0} values (12, 12, 'local'), (13, 13, 'local')",
        "insert into {0} values (12, 13, 'remote')",
        "id=12",
    ),
    "update_missing": ("delete from {0} where id = 2", "update {0} set v = 'remote' where id = 2", "id=2"),
    "delete_missing": ("delete from {0} where id = 3", "delete from {0} where id = 3", "id=3"),
    "update_origin_differs": (
        "update {0} set v = 'local' where id = 4",
        "update {0} set v = 'remote' where id = 4",
        "id=4",
    ),
    "delete_origin_differs": ("update {0} set v = 'local' where id = 5", "delete from {0} where id = 5", "id=5"),
}
# Enough changes for the conflict to be in the middle of a batch.
BYSTANDERS = "update {0} set v = 'fine' where id between 6 and 9"


def rules(**actions):
    return [f"--on-conflict={conflict}={action}" for conflict, action in actions.items()]


def set_up(pair, conflicts, tables=TABLES):
    pair.create(SCHEMA, "for table plain, parted with (publish_via_partition_root)")
    pair.source.each(*(ROWS.format(table) for table in tables))
    pair.walbeam.sync()
    for table in tables:
        for conflict in conflicts:
            local, remote, _ = CASES[conflict]
            pair.target.sql(local.format(table))
            pair.source.sql(f"{BYSTANDERS}; {remote}".format(table))


def recorded(pair):
    return Counter(pair.target.sql("select conflict, action from walbeam.conflicts"))


def test_skip_keeps_the_local_rows_and_records_each_conflict(tracking_pair):
    pair = tracking_pair
    set_up(pair, CASES)
    query = "select id, code, v from {} where id not between 6 and 9 order by 1"
    before = pair.target.sql(query.format("plain"))
    log = pair.walbeam.sync(*rules(**dict.fromkeys(CASES, "skip"))).stderr
    for table in TABLES:
        assert pair.target.sql(query.format(table)) == before
        assert pair.target.count(f"{table} where v = 'fine'") == 4
        for conflict, (_, _, key) in CASES.items():
            assert f"Conflict {conflict} in public.{table} at key ({key})" in log
    assert recorded(pair) == {(conflict, "skip"): 2 for conflict in CASES}
    stats = pair.walbeam.status()["stats"]
    assert {conflict: stats[conflict] for conflict in CASES} == dict.fromkeys(CASES, 2)
    ((lsn, *rows),) = pair.target.sql(
        """select finish_lsn::text, key, local_row, remote_row from walbeam.conflicts
           where conflict = 'insert_exists' and table_name = 'public.plain'"""
    )
    assert rows == [{"id": 10}, {"id": 10, "code": 0, "v": "local"}, {"id": 10, "code": 10, "v": "remote"}]
    assert f"Finish LSN: {lsn}" in log


def test_apply_makes_the_target_equal(tracking_pair):
    pair = tracking_pair
    conflicts = [conflict for conflict in CASES if conflict != "multiple_unique_conflicts"]
    set_up(pair, conflicts)
    pair.both("insert into plain values (20, 20, 'on both sides')")
    pair.walbeam.sync(*rules(**dict.fromkeys(CASES, "apply")))
    pair.assert_equal()
    expected = {(conflict, "apply"): 2 for conflict in conflicts}
    assert recorded(pair) == {**expected, ("multiple_unique_conflicts", "apply"): 1}


def test_stop_names_each_conflict_and_applies_nothing_of_its_transaction(tracking_pair):
    pair = tracking_pair
    set_up(pair, CASES, ["plain"])
    run = pair.walbeam.start(*rules(**dict.fromkeys(CASES, "stop")))
    for conflict, (_, _, key) in CASES.items():
        run.wait_for_log(f"Conflict {conflict} in public.plain at key ({key})")
        lsn = run.wait_for(lambda conflict=conflict: refusals(run.log.partition(f"Conflict {conflict}")[2]))[0]
        pair.target.sql("update walbeam.subscriptions set skip_lsn = %s", [lsn])  # what `skip` does, without its start
    pair.wait_confirmed()
    assert "Local row: (id=10, code=0, v=local). Remote row: (id=10, code=10, v=remote)." in run.log
    assert pair.target.count("plain where v in ('fine', 'remote')") == 0
    assert not recorded(pair)
    assert counters(pair.target).keys() == CASES.keys()


def test_defaults_go_on_only_where_nothing_is_lost(tracking_pair):
    pair = tracking_pair
    harmless = ["delete_missing", "update_origin_differs", "delete_origin_differs"]
    set_up(pair, [*harmless, "update_missing"], ["plain"])
    pair.source.sql("insert into plain values (30, 30, 'later')")
    result = pair.walbeam("run", "--disable-on-error", expect=3)
    assert "update_missing" in result.stderr.splitlines()[-2]
    assert recorded(pair) == Counter(zip(harmless, ["skip", "apply", "apply"], strict=True))
    assert pair.target.sql("select id, v from plain where id in (4, 5, 30)") == [(4, "remote")]


def test_apply_stops_where_it_would_have_to_guess(pair):
    subscribe(
        pair,
        f"""create table t (id int primary key, code int unique, body text); create unique index on t (abs(id));
            insert into t values (1, 1, {TOASTED})""",
        "--no-copy-data",
    )
    pair.target.sql("delete from t; insert into t values (2, 2, 'a'), (3, 3, 'b')")
    run = pair.walbeam.start(*rules(**dict.fromkeys(CASES, "apply")))
    for change, cause in (
        ("update t set code = 0", "did not send the whole row"),
        ("insert into t values (2, 3, '')", "several rows are in the way"),
        ("insert into t values (-3, 9, '')", "has an expression"),
    ):
        pair.source.sql(change)
        lsn = run.wait_for(lambda cause=cause: refusals(run.log.partition(cause)[2]))[0]
        pair.walbeam("skip", lsn)
    pair.wait_confirmed()
    assert pair.target.sql("select * from t order by 1") == [(2, 2, "a"), (3, 3, "b")]


def test_the_row_in_the_way_is_found_by_its_indexes_own_rules(pair):
    pair.both("create table t (id int primary key, a int, b text); create table p (id int primary key, v text)")
    pair.target.sql(
        """create collation caseless (provider = icu, locale = '@colStrength=secondary', deterministic = false);
           create unique index on t (a) nulls not distinct; create unique index on t (b collate caseless);
           insert into t values (1, null, null), (2, 2, 'NAME');
           drop table p; create table p (id int primary key, v text) partition by range (id);
           create table p0 partition of p for values from (0) to (10)"""
    )
    pair.publish()
    run = pair.walbeam.start("--no-copy-data", "--disable-on-error", *rules(insert_exists="apply"))
    pair.wait_streaming()
    pair.source.sql("insert into t values (11, null, null), (12, 3, 'name'); insert into p values (1, '')")
    pair.wait_equal()
    pair.target.sql("create table late partition of p default; insert into p values (10, 'local')")
    pair.source.sql("insert into p values (10, 'remote')")
    pair.wait_equal()
    run.stop()


def test_folding_hides_no_conflict(pair):
    subscribe(pair, "create table t (id int primary key, v text)")
    pair.target.sql("insert into t values (3, 'local')")
    pair.source.each(rows_from(1, count=6), "delete from t")
    assert "insert_exists" in pair.walbeam.sync(expect=3).stderr
    assert pair.target.sql("select * from t") == [(3, "local")]


@pytest.mark.parametrize("action", ["stop", "apply"])
def test_a_parallel_writer_reports_its_conflict_with_the_finish_lsn(pair, action):
    subscribe(pair, "create table t (id int primary key, v text)")
    pair.target.sql("insert into t values (700, 'local')")
    pair.source.each(f"begin; {rows_from(1)}; rollback", "insert into t values (0, 'before')", rows_from(1))
    result = pair.walbeam.sync(*rules(insert_exists=action), expect=3 if action == "stop" else 0)
    assert result.stderr.count("Conflict insert_exists in public.t at key (id=700). Local row: (id=700, v=local)") == 1
    assert counters(pair.target)["insert_exists"] == 1
    if action == "apply":
        pair.assert_equal()
        return
    (lsn,) = refusals(result.stderr)
    pair.walbeam("skip", lsn)
    pair.walbeam.sync()
    assert pair.target.sql("select * from t order by 1") == [(0, "before"), (700, "local")]


LOCAL_CHURN = {
    "keyless": "",
    "watched": """create trigger watch before update on t for each row
            execute function suppress_redundant_updates_trigger();
        alter table t enable replica trigger watch""",
    "overwritten": "alter table t add primary key (id); insert into t values (2, 0)",
}


@pytest.mark.parametrize("kind", LOCAL_CHURN)
def test_a_row_that_local_writers_keep_replacing_still_gets_its_change(pair, kind):
    subscribe(pair, "create table t as select 1 as id, 0 as n; alter table t replica identity full", "--no-copy-data")
    pair.target.sql(f"alter table t add views int default 0; {LOCAL_CHURN[kind]}")
    pair.source.sql("insert into t values (2, 1)" if kind == "overwritten" else "update t set n = 1")
    hot, done = pair.target.value("select max(id) from t"), threading.Event()

    def count_views(connection):
        while not done.is_set():
            connection.execute(f"update t set views = views + 1 where id = {hot}; select pg_sleep(0.05)")

    with ThreadPoolExecutor() as pool:
        for _ in range(3):
            pool.submit(count_views, pair.target.connect(autocommit=True))
        try:
            pair.walbeam.sync("--on-conflict", "insert_exists=apply", timeout=20)
        finally:
            done.set()
    pair.assert_equal()
