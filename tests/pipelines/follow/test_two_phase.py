"""Prepared transactions: ordinary, spilled and applied by a stream writer."""

import signal
import sys

import pytest

from tests.support.replication import MANY, counters, prepare, prepared_count, refusals, rows_from, subscribe

TABLE = "create table t (id int primary key, v text)"
HOLD_PROGRESS = "select from walbeam.progress for update"


def wait_prepared(run, database, count):
    run.wait_for(lambda: prepared_count(database) == count, f"{count} prepared transactions")


@pytest.mark.parametrize(("workers", "route"), [(0, "nstream_file"), (2, "nstream_writer")])
def test_the_target_prepares_and_ends_when_the_publisher_does(pair, workers, route):
    pair.create(TABLE)
    pair.source.sql("insert into t values (0, 'copied')")
    run = pair.walbeam.start("--two-phase", "--max-parallel-workers", workers)
    run.wait_for(
        lambda: pair.source.value("select two_phase from pg_replication_slots where slot_name = %s", [pair.name])
    )
    undone = f"savepoint s; {rows_from(50000)}; rollback to s"
    transactions = {
        "": "insert into t values (1, 'small')",
        "it''s \\ é %": "insert into t values (2, 'small')",
        "x" * 199: f"{rows_from(10000)}; {undone}; insert into t values (3, 'last')",
        "large": rows_from(20000),
        "locks only": "select from t where id = 0 for update",
        "no rows": "create type unused as enum ()",
    }
    for gid, statements in transactions.items():
        prepare(pair.source, statements, gid)
    pair.source.sql("insert into t values (4, 'overtakes')")
    run.wait_for(lambda: pair.target.count("t") == 2)
    assert prepared_count(pair.target) >= 4
    for number, gid in enumerate(transactions):
        pair.source.sql(f"{'rollback' if number % 2 else 'commit'} prepared '{gid}'")
    pair.wait_confirmed()
    pair.assert_equal()
    assert pair.target.count("t") == MANY + 4
    assert (prepared_count(pair.target), pair.target.count("walbeam.prepared")) == (0, 0)
    assert counters(pair.target)[route] == 2


def test_without_the_option_a_prepared_transaction_arrives_at_its_commit(each_pair):
    pair = each_pair
    pair.create(TABLE)
    pair.walbeam.start("--no-copy-data")
    pair.wait_streaming()
    for gid, statements in {"a": rows_from(1, count=1), "b": rows_from(10), "c": rows_from(10000)}.items():
        prepare(pair.source, statements, gid)
    pair.wait_confirmed()
    assert (prepared_count(pair.target), pair.target.count("t")) == (0, 0)
    pair.source.each("commit prepared 'b'", "rollback prepared 'c'", "commit prepared 'a'")
    pair.wait_confirmed()
    pair.assert_equal()


def test_prepares_from_before_the_option_arrive_once_and_can_be_skipped(pair):
    subscribe(pair, TABLE)
    pair.target.sql("insert into t values (9, 'local')")
    for gid, statements in {"a": rows_from(1, count=1), "b": rows_from(10), "c": rows_from(2, count=1)}.items():
        prepare(pair.source, statements, gid)
    prepare(pair.source, "insert into t values (8, ''), (9, '')", "refused")
    pair.walbeam.sync()
    pair.source.each("commit prepared 'b'", "rollback prepared 'c'", "commit prepared 'refused'", "commit prepared 'a'")
    (lsn,) = refusals(pair.walbeam.sync("--two-phase", expect=3).stderr)
    pair.walbeam("skip", lsn)
    pair.walbeam.sync()
    assert pair.target.sql("select * from t where id < 10 order by 1") == [(1, "v1"), (9, "local")]
    assert (pair.target.count("t"), prepared_count(pair.target)) == (MANY + 2, 0)


def test_a_crash_between_each_step_and_its_stored_position(make_pair, make_server):
    pair = make_pair(target=make_server())
    subscribe(pair, "create table t (id int, v text)", "--two-phase")  # no key, so a repeat would show
    stuck = "select count(*) from pg_stat_activity where wait_event_type = 'Lock' and query like '%%WITH moved%%'"
    steps = [
        (f"begin; {rows_from(1, count=3)}; prepare transaction 'small'", 1),
        (f"begin; {rows_from(10)}; prepare transaction 'large'", 2),
        ("commit prepared 'large'", 1),
        ("rollback prepared 'small'", 0),
    ]
    for number, (step, open_after) in enumerate(steps):
        run = pair.walbeam.start()
        pair.source.sql("insert into t values (0, 'flows')")
        pair.wait_confirmed()
        run.process.send_signal(signal.SIGSTOP)  # so that no idle position comes between the lock and the step
        holder = pair.target.connect()
        holder.execute("set lock_timeout = '20s'; " + HOLD_PROGRESS)
        pair.source.sql(step)
        run.process.send_signal(signal.SIGCONT)
        wait_prepared(run, pair.target, open_after)
        run.wait_for(lambda: pair.target.value(stuck))
        run.kill()
        if number % 2:
            pair.target.server.crash()
            pair.target.server.start()
        else:
            pair.target.sql(
                "select pg_terminate_backend(pid, 5000) from pg_stat_activity where application_name ~ '^walbeam'"
            )
            holder.close()
    pair.walbeam.sync()
    pair.assert_equal()
    assert (prepared_count(pair.target), pair.target.count("walbeam.prepared")) == (0, 0)


def test_a_commit_whose_prepare_was_rolled_back_by_hand_stops_the_stream(pair):
    subscribe(pair, TABLE, "--two-phase")
    prepare(pair.source, rows_from(1, count=1), "a")
    pair.walbeam.sync()
    pair.target.sql(f"rollback prepared '{pair.target.value('select gid from pg_prepared_xacts')}'")
    pair.source.sql("commit prepared 'a'")
    assert "rolled back on the target" in pair.walbeam.sync(expect=3).stderr


def test_an_old_publisher_refuses_the_options_that_it_lacks(old_pair):
    old_pair.create(TABLE)
    assert "15" in old_pair.walbeam.sync("--two-phase", expect=2).stderr
    assert "16" in old_pair.walbeam.sync("--origin", "none", expect=2).stderr
    assert not old_pair.source.slots()


def overlapping(database, numbers):
    """Each is committed or rolled back once the next is prepared, with an ordinary transaction in between."""
    for number in numbers:
        prepare(database, f"insert into t values ({number}, 'prepared')", number)
        database.sql(f"insert into t values (-{number}, 'ordinary')")
        if number > 1:
            database.sql(f"{'commit' if number % 5 else 'rollback'} prepared '{number - 1}'")


def test_a_backlog_of_overlapping_prepares_survives_a_crash_before_the_last_is_prepared(pair):
    subscribe(pair, "create table t (id int, v text); create table last (id int)", "--two-phase")  # a repeat would show
    pair.walbeam.sync()
    holder = pair.target.connect()
    holder.execute("lock last")
    overlapping(pair.source, range(1, 41))
    prepare(pair.source, "insert into last values (1)", "last")
    overlapping(pair.source, range(41, 51))
    expected = pair.source.count("t")
    run = pair.walbeam.start(program=patient_reader())
    run.wait_for(lambda: pair.target.count("t") == expected)
    assert pair.target.count("walbeam.prepared") > 10
    assert pair.target.value("select version from walbeam.format") >= 2
    run.kill()
    holder.rollback()
    pair.walbeam.sync()
    pair.assert_equal()
    assert prepared_count(pair.target) == 2
    pair.source.each("commit prepared '50'", "commit prepared 'last'")
    pair.walbeam.sync()
    pair.assert_equal()
    assert (prepared_count(pair.target), pair.target.count("walbeam.prepared")) == (0, 0)


def patient_reader():
    """The command, cutting a block only at a halt or after a second, however the backlog's bytes arrive."""
    patch = "r.SHORT_DELAY_S = r.LONG_DELAY_S = 1; b.Backlog.idle = False"
    imports = "import walbeam.cli, walbeam.io.source.reader as r, walbeam.io.backlog as b"
    return sys.executable, "-c", f"{imports}; {patch}; walbeam.cli.main()"


def test_a_refusal_among_overlapping_prepares_names_the_prepare(pair):
    subscribe(pair, TABLE, "--two-phase")
    pair.walbeam.sync()
    pair.target.sql("insert into t values (7, 'local')")
    overlapping(pair.source, range(1, 13))
    (lsn,) = refusals(pair.walbeam.sync(program=patient_reader(), expect=3).stderr)
    assert pair.target.column("select id from t where v = 'ordinary' order by id") == [-6, -5, -4, -3, -2, -1]
    pair.walbeam("skip", lsn)
    pair.source.sql("commit prepared '12'")
    pair.walbeam.sync()
    pair.target.sql("update t set v = 'prepared' where id = 7")
    pair.assert_equal()
