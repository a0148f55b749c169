"""`verify` while the publisher is written to, and what it asks of the running leader."""

import itertools
import signal
import threading
from contextlib import closing, contextmanager

import pytest

from walbeam.io.state.pause_request import PauseRequest
from walbeam.options import Subscription
from walbeam.protocol.lsn import parse_lsn

TABLE = "create table t (id int primary key, v int)"
HELD = "select count(*) > 0 from pg_stat_activity where application_name like 'walbeam holds%'"


@contextmanager
def writing(database, prepared=False):
    """Small transactions without pause, and now and then one that is streamed."""
    connection, stop = database.connect(autocommit=True), threading.Event()

    def write():
        for number in itertools.takewhile(lambda _: not stop.wait(0.002), itertools.count()):
            rows = 1500 if number % 100 == 0 else 1
            change = f"insert into t select generate_series(1, {rows}), 0 on conflict (id) do update set v = t.v + 1"
            if prepared and number % 2:
                connection.execute(f"begin; {change}; prepare transaction 'p{number}'")
                connection.execute(f"commit prepared 'p{number}'")
            else:
                connection.execute(change)

    thread = threading.Thread(target=write)
    thread.start()
    try:
        yield
        assert thread.is_alive()
    finally:
        stop.set()
        thread.join()


@pytest.mark.parametrize("two_phase", [False, True])
def test_lag_is_no_difference(pair, two_phase):
    pair.create(TABLE)
    pair.source.sql("insert into t values (-1, 0)")
    run = pair.walbeam.start(*["--two-phase"] * two_phase)
    pair.wait_equal()
    pair.wait_caught_up()
    with writing(pair.source, two_phase):
        for verifying in [pair.walbeam.spawn("verify") for _ in range(2)]:
            assert "Starting again" not in verifying.wait().stderr
        pair.target.sql("update t set v = 1 where id = -1")
        assert pair.walbeam("verify", expect=4).stdout.splitlines()[1:-1] == ["  changed (id)=(-1)"]
        run.stop()
        pair.target.sql("update t set v = 0 where id = -1")
        assert "Catching up" in pair.walbeam("verify").stderr


def test_the_stream_flows_while_verify_waits_or_is_gone(old_pair):
    pair = old_pair
    pair.create(TABLE)
    run = pair.walbeam.start()
    pair.wait_caught_up()
    pair.wait_streaming()
    blocker = pair.source.connect()
    blocker.execute("insert into t values (0, 0)")
    numbers = itertools.count(1)

    def assert_flowing():
        pair.source.sql("insert into t values (%s, 0)", [next(numbers)])
        run.wait_for(lambda: not pair.unequal_tables("t"))

    for how in (signal.SIGKILL, signal.SIGSTOP):
        verifying = pair.walbeam.spawn("verify")
        verifying.wait_for_log(f"first for pid {blocker.info.backend_pid}")
        assert_flowing()
        assert pair.target.value(HELD)
        verifying.process.send_signal(how)
        pair.target.wait_for(f"select not ({HELD})")
        assert_flowing()
    verifying.process.send_signal(signal.SIGCONT)
    verifying.wait_for_log("Starting again")
    blocker.commit()
    assert "1 equal (5 rows)" in verifying.wait().stdout
    run.wait_for(lambda: pair.source.slots() == [pair.name])


def test_a_held_leader_stops_exactly_at_the_lsn(pair):
    pair.create(TABLE)
    run = pair.walbeam.start()
    pair.wait_streaming()
    pair.wait_caught_up()
    with closing(PauseRequest(Subscription("", pair.target.dsn, name=pair.name), 1)) as pause:
        pair.source.sql("insert into t values (1, 0)")
        lsn = pair.source.lsn()
        pair.source.sql("insert into t values (2, 0)")
        pause.renew(parse_lsn(lsn))
        run.wait_for(lambda: pause.renew() or pair.target.value("select lsn >= %s from walbeam.progress", [lsn]))
        assert pair.target.sql("select lsn::text, array(select id from t) from walbeam.progress") == [(lsn, [1])]
    pair.wait_equal()


def test_a_truncation_during_the_comparison_is_no_difference(pair):
    pair.create(TABLE)
    pair.source.sql("insert into t values (1, 1)")
    pair.walbeam.sync()
    rewriter = pair.target.connect()
    rewriter.execute("lock table t")
    verifying = pair.walbeam.spawn("verify")
    waiting = "select true from pg_stat_activity where application_name = 'walbeam verify' and wait_event = 'relation'"
    verifying.wait_for(lambda: pair.target.value(waiting))
    rewriter.execute("truncate t; insert into t values (1, 1)")
    rewriter.commit()
    assert "Comparing public.t again" in verifying.wait().stderr


def test_a_backlog_is_applied_only_as_the_last_run_would(pair):
    pair.create(f"{TABLE}; create table other (id int)")
    pair.walbeam.sync("--on-conflict", "insert_exists=skip")
    pair.source.sql("create unlogged table scratch as select 1 as id")
    assert "Catching up" not in pair.walbeam("verify").stderr
    pair.source.sql("insert into t values (1, 1)")
    assert "--on-conflict insert_exists=skip" in pair.walbeam("verify", expect=2).stderr
    pair.walbeam("verify", "other")
    assert pair.target.count("t") == 0


def test_a_refused_transaction_ends_the_wait(pair):
    pair.create(TABLE)
    pair.walbeam.sync()
    pair.both("insert into t values (1, 1)")
    assert "walbeam skip" in pair.walbeam("verify", expect=3).stderr
    pair.walbeam.start().wait_for_log("insert_exists")
    for command in ("verify", "cutover"):
        assert "insert_exists" in pair.walbeam(command, expect=3).stderr
    pair.target.sql("delete from t")
    pair.walbeam("verify")
