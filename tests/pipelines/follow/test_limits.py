"""Backlogs that strain a server: the target's lock table, and the publisher's standbys, VACUUM and sender."""

import re
import time

import pytest

from tests.support import wait_for
from tests.support.command import patched
from tests.support.replication import subscribe
from walbeam.io.source import reader, sql_decoding

DECODING = "select count(*) from pg_stat_activity where application_name = 'walbeam backlog' and state = 'active'"


def each_in_turn(database, count, statement):
    database.sql(f"do $$ begin for n in 1..{count} loop execute format('{statement}', n); commit; end loop; end $$")


def test_small_transactions_that_overflow_the_lock_table_together(pair):
    subscribe(pair, "create table t (id int primary key, locks int)")
    pair.target.sql(
        """create function take_locks() returns trigger language plpgsql as $$ begin
               perform pg_advisory_xact_lock(new.id, n) from generate_series(1, new.locks) n; return new;
           end $$; -- as a transaction over many tables would
           create trigger locking before insert on t for each row execute function take_locks();
           alter table t enable replica trigger locking"""
    )
    each_in_turn(pair.source, 101, "insert into t values (%s, 500)")
    pair.walbeam.sync()
    pair.assert_equal()
    assert pair.target.sql("select transactions, changes from walbeam.progress") == [(101, 101)]

    pair.source.sql("insert into t values (0, 100000)")
    run = pair.walbeam.start()
    run.wait_for_log("max_locks_per_transaction")
    run.stop()


def test_a_block_that_goes_row_by_row_commits_in_slices_up_to_a_refusal(pair):
    subscribe(pair, "create table t (id int primary key, place int unique); create table log (n int primary key)")
    pair.source.sql("insert into t values (1, 1), (2, 2)")
    pair.walbeam.sync()
    pair.target.sql("insert into log values (2500)")
    swap = """update t set place = -place where id = 1; update t set place = 3 - place where id = 2;
              update t set place = 3 + place where id = 1; insert into log values (%s)"""
    each_in_turn(pair.source, 3001, swap)
    assert "insert_exists" in pair.walbeam.sync(expect=3).stderr
    assert pair.target.count("log") == 2500
    assert pair.target.value("select count(distinct xmin::text) from log") > 3
    pair.target.sql("delete from log where n = 2500")
    pair.walbeam.sync()
    pair.assert_equal()
    assert pair.target.value("select transactions from walbeam.progress") == 3002


def small_rows(pair, transactions):
    """With 600 transactions or more, this is enough log to be read through SQL."""
    each_in_turn(pair.source, transactions, "insert into t select repeat(''x'', 300) from generate_series(1, 100)")


def test_a_failover_slot_waits_for_its_standby_under_a_backlog(pair):
    subscribe(pair, "create table t (filler text)", "--failover")
    pair.source.each(
        "select pg_create_physical_replication_slot('standby', true)",
        "alter system set synchronized_standby_slots = 'standby'",
        "select pg_reload_conf()",
    )
    small_rows(pair, 600)
    run = pair.walbeam.start("--streaming", "off")
    waiting = "select count(*) from pg_stat_activity where wait_event = 'WaitForStandbyConfirmation'"
    run.wait_for(lambda: pair.source.value(waiting))
    assert pair.target.count("t") == 0
    pair.source.each("alter system reset synchronized_standby_slots", "select pg_reload_conf()")
    pair.wait_equal()
    run.stop()


def test_a_blocked_target_leaves_no_statement_open_on_the_publisher(pair):
    subscribe(pair, "create table t (filler text)")
    small_rows(pair, 2000)
    locker = pair.target.connect()
    locker.execute("lock table t")
    run = pair.walbeam.start("--streaming", "off", program=patched((sql_decoding, "LONGEST_CHUNK_S", 0.5)))
    run.wait_for(lambda: pair.source.value(DECODING))
    run.wait_for(lambda: pair.target.value("select count(*) from pg_locks where not granted"))
    wait_for(lambda: not any(time.sleep(0.1) or pair.source.value(DECODING) for _ in range(10)), "a quiet second")
    locker.rollback()
    pair.wait_confirmed()
    pair.assert_equal()
    assert "Restarting" not in run.stop().stderr


def test_a_publisher_that_answers_late_by_its_own_setting_is_waited_for(pair):
    slow_filter = "for table t where (length(md5(repeat('x', size))) = 0)"
    subscribe(pair, "create table t (size int)", publish=slow_filter)
    pair.source.each("alter system set wal_sender_timeout = '5min'", "select pg_reload_conf()")
    pair.source.sql("insert into t select 2000000 from generate_series(1, 300)")
    result = pair.walbeam.sync("--streaming", "off", program=patched((reader, "SILENCE_LIMIT_S", 0.5)), timeout=20)
    assert "sent nothing" not in result.stderr


@pytest.mark.parametrize("major", [None, 14], ids=["newest", "oldest"])
def test_large_sets_scan_no_table_and_search_no_array_for_each_row(make_pair, make_server, major):
    logs_plans = {"session_preload_libraries": "auto_explain", "auto_explain.log_min_duration": 0}
    pair = make_pair(target=make_server({**logs_plans, "track_commit_timestamp": "on"}, major))
    pair.create("""create table hashed (id int primary key, v int); create index on hashed using hash (id);
        create table paired (id int, v int, half int default 0, primary key (id, half));
        create table swept (id int primary key, v int)""")
    tables = ("hashed", "paired", "swept")
    pair.source.each(*(f"insert into {table} select generate_series(1, 3000), 0" for table in tables))
    pair.walbeam.sync()
    pair.target.sql("analyze")
    pair.source.each(*(f"update {table} set v = 1" for table in tables))
    pair.walbeam.sync("--streaming", "off")
    plans = pair.target.server.log()
    pair.assert_equal()
    assert not re.search(r"Seq Scan on (hashed|paired|swept)|(Recheck Cond|Filter): .*id = ANY \(+\$1", plans)
    assert re.search(r"using swept_pkey.*\s+Index Cond: \(id = ANY \(+\$1", plans)
