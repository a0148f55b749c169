"""A backend, a server, the network, the disk or walbeam itself goes away."""

import os
import resource
import signal
import stat
import subprocess

import pytest

from tests.support import wait_for
from tests.support.slow import slow

SCHEMA = "create table t (id serial primary key, filler text)"
BLOCKED = "select count(*) from pg_locks where not granted"


def insert(count=1, width=1):
    return f"insert into t (filler) select repeat('x', {width}) from generate_series(1, {count})"


def follow(pair, *options, **how):
    pair.create(SCHEMA)
    run = pair.walbeam.start(*options, **how)
    run.wait_for_log("Following from")
    return run


def block_target(pair, backlog=1):
    locker = pair.target.connect()
    locker.execute("lock table t")
    pair.source.sql(insert(backlog, width=1000))
    pair.target.wait_for(BLOCKED)
    return locker


def spill_an_open_transaction(pair, folder):
    session = pair.source.connect()
    session.execute(insert(5000, width=1000))
    return session, wait_for(lambda: list(folder.glob("*/*.arrow")), "a spill file")


@pytest.fixture
def proxies(pair, make_proxy):
    both = {"source": make_proxy(pair.source), "target": make_proxy(pair.target)}
    pair.walbeam.env |= {f"WALBEAM_{side.upper()}": proxy.dsn for side, proxy in both.items()}
    return both


def test_a_dropped_or_refusing_network(pair, proxies):
    run = follow(pair)
    for proxy in proxies.values():
        session = pair.source.connect()
        session.execute(insert(3000))
        proxy.drop()
        session.commit()
        pair.wait_equal()
        refusals = run.log.count("Cannot connect")
        proxy.refuse()
        pair.source.sql(insert())
        run.wait_for_log("Cannot connect", refusals + 1)
        proxy.resume()
        pair.wait_equal()
    run.stop()


@slow
@pytest.mark.parametrize("side", ["source", "target"])
def test_a_silent_network(pair, proxies, side):
    run = follow(pair)
    proxies[side].silence()
    pair.source.sql(insert())
    run.wait_for_log("Trying again", timeout=90)
    proxies[side].resume()
    pair.wait_equal()
    run.stop()


@pytest.mark.parametrize("side", ["source", "target"])
def test_sigterm_does_not_wait_for_a_silent_network(pair, proxies, side):
    run = follow(pair)
    proxies[side].silence()
    pair.source.sql(insert())
    with pytest.raises(subprocess.TimeoutExpired):
        run.process.wait(2)
    run.process.terminate()
    run.wait(timeout=20)  # less than any limit on silence


def test_sigterm_while_the_slot_or_a_writer_waits(pair):
    pair.create(SCHEMA)
    session = pair.source.connect()
    session.execute(insert())
    run = pair.walbeam.start()
    pair.source.wait_for(BLOCKED)
    run.stop()
    assert pair.source.slots() == []
    session.commit()

    run = pair.walbeam.start()
    run.wait_for_log("Following from")
    locker = block_target(pair, backlog=40_000)
    run.stop()
    assert pair.target.value(BLOCKED) == 0
    locker.rollback()
    pair.walbeam.sync()
    pair.assert_equal()


def test_the_publisher_can_shut_down_while_the_target_is_blocked(make_pair, make_server):
    server = make_server()
    pair = make_pair(server)
    run = follow(pair)
    locker = block_target(pair, backlog=60_000)  # more than walbeam and the sockets hold
    for shutdown in (signal.SIGINT, signal.SIGTERM):  # fast, then smart
        pair.wait_streaming()
        pair.source.disconnect()
        postmaster = int((server.data_directory / "postmaster.pid").read_text().split()[0])
        os.kill(postmaster, shutdown)
        run.wait_for(lambda: not server.running, "the publisher to stop")
        server.start()
    locker.rollback()
    pair.wait_equal()
    run.stop()


def test_a_full_spill_disk(pair, tmp_path):
    run = follow(pair, "--streaming", "on", "--spill-after", "0", "--spill-dir", tmp_path)
    resource.prlimit(run.pid, resource.RLIMIT_FSIZE, (10_000, 10_000))
    pair.source.sql(insert(5000, width=1000))
    message = run.wait(expect=1).stderr
    assert "Cannot write the spill file" in message and "--spill-dir" in message
    assert list(tmp_path.iterdir()) == []
    pair.walbeam.sync("--streaming", "off")
    pair.assert_equal()


def test_spill_files_are_private_and_do_not_outlast_a_crash(pair, tmp_path):
    options = ("--streaming", "on", "--spill-after", "0", "--spill-dir", tmp_path)
    run = follow(pair, *options)
    session, files = spill_an_open_transaction(pair, tmp_path)
    assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o600}
    assert stat.S_IMODE(files[0].parent.stat().st_mode) == 0o700
    run.kill()

    run = pair.walbeam.start(*options)
    run.wait_for_log("Following from")
    assert not files[0].parent.exists()
    lost, *_ = wait_for(lambda: sorted(tmp_path.glob("*/*.arrow")), "a spill file")
    lost.unlink()
    session.commit()
    pair.wait_equal()
    assert "Cannot read the spill file" in run.log

    spill_an_open_transaction(pair, tmp_path)
    run.kill()
    pair.walbeam("drop")
    assert list(tmp_path.iterdir()) == []


def test_a_second_process_is_refused_unless_the_first_is_frozen(pair):
    pair.create("create table t (filler text)")  # no key would show a change that is applied twice
    first = pair.walbeam.start()
    first.wait_for_log("Following from")
    assert "Another walbeam process" in pair.walbeam.sync(expect=2).stderr

    locker = block_target(pair)  # so that it freezes with a transaction that it has only to commit
    first.process.send_signal(signal.SIGSTOP)
    locker.rollback()
    second = pair.walbeam.start()
    pair.source.sql(insert())
    pair.wait_equal()
    assert "Taking over" in second.log

    first.process.send_signal(signal.SIGCONT)
    assert "Another walbeam process" in first.wait(expect=2).stderr
    pair.source.sql(insert())
    pair.wait_equal()
    second.stop()


def test_a_backlog_that_is_read_through_sql_survives_its_backend_and_a_kill(pair):
    pair.create("create table t (filler text)")
    pair.walbeam.sync()
    pair.source.sql(f"do $$ begin for i in 1..1500 loop {insert(100, width=300)}; commit; end loop; end $$")
    locker = pair.target.connect()
    locker.execute("lock table t")  # keeps walbeam in the backlog
    decoder = "select pid from pg_stat_activity where application_name = 'walbeam backlog' and query like 'COPY%'"
    run = pair.walbeam.start("--streaming", "off")
    run.wait_for(lambda: pair.source.value(decoder))
    run.kill()

    pair.source.wait_for(f"select not exists ({decoder})")
    run = pair.walbeam.start("--streaming", "off")
    pair.source.sql("select pg_terminate_backend(%s)", [run.wait_for(lambda: pair.source.value(decoder))])
    locker.rollback()
    pair.wait_confirmed()
    pair.assert_equal()
    run.stop()
    assert pair.source.slots() == [pair.name]
