"""A running subscription neither holds the publisher's commits up nor looks abandoned."""

import statistics
import time

import pytest

from tests.support.replication import subscribe


def test_a_publisher_that_waits_for_its_standbys_is_answered_at_once(pair, cleanup):
    subscribe(pair, "create table t (id int); create table unpublished (id int)", publish="for table t")
    run = pair.walbeam.start()
    pair.wait_streaming()
    cleanup.callback(pair.source.each, "alter system reset synchronous_standby_names", "select pg_reload_conf()")
    pair.source.each("alter system set synchronous_standby_names = '*'", "select pg_reload_conf()")
    run.wait_for(lambda: pair.source.value("select sync_state = 'sync' from pg_stat_replication"))

    def seconds_to_commit(table):
        started = time.monotonic()
        pair.source.sql(f"insert into {table} values (1)")
        return time.monotonic() - started

    for table in ("t", "unpublished"):  # feedback on a timer would take 0.1 s and 1 s at the least
        assert statistics.median(seconds_to_commit(table) for _ in range(31)) < 0.08
    assert pair.target.count("t") == 31


def test_the_slot_outlasts_an_idle_timeout_during_a_long_first_copy(pair):
    if pair.source.server.programs.major < 18:
        pytest.skip("idle_replication_slot_timeout is new in PostgreSQL 18")
    pair.create("create table t (id int primary key)")
    pair.source.each("insert into t values (1)", "alter system set idle_replication_slot_timeout = '4s'")
    pair.source.sql("select pg_reload_conf()")
    pair.target.sql("alter table t add check (pg_advisory_xact_lock(1)::text = '')")
    pair.target.sql("select pg_advisory_lock(1)")
    run = pair.walbeam.start("--until", "now")
    run.wait_for(lambda: pair.target.value("select count(*) from pg_locks where not granted"))
    time.sleep(5)
    pair.source.sql("checkpoint")
    pair.target.sql("select pg_advisory_unlock(1)")
    run.wait()
    pair.assert_equal()
