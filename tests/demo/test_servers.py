"""The throw-away servers, and the helpers that every other test trusts."""

import signal
import socket
import sys
from pathlib import Path

import psycopg
import pytest

from tests.support import Database, wait_for
from walbeam.demo.servers import HOST, Server, find_programs
from walbeam.errors import PrerequisiteError, WalbeamError


def test_a_server_asks_for_its_password(database):
    with pytest.raises(psycopg.OperationalError, match="password"):
        database.connect(password="wrong")


def test_committed_rows_survive_a_crash(database):
    database.sql("create table t as select 7 as n")
    database.server.crash()
    assert not database.server.running
    database.server.start()
    assert database.value("select n from t") == 7
    assert "automatic recovery" in database.server.log()


def test_a_killed_process_leaves_no_server(walbeam):
    script = """if True:
        import sys, time
        from walbeam.demo.servers import Server
        server = Server()
        print(server.port, server.directory, "started", file=sys.stderr, flush=True)
        time.sleep(600)"""
    owner = walbeam.spawn("-c", script, program=[sys.executable])
    owner.wait_for_log("started")
    port, directory, _ = owner.log.split()
    owner.stop(signal.SIGKILL, expect=-signal.SIGKILL)
    wait_for(lambda: not Path(directory).exists(), "the files to go")
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((HOST, int(port)))


def test_a_server_that_cannot_start_says_why():
    with pytest.raises(WalbeamError, match="no_such_setting"):
        Server({"no_such_setting": 1})


def test_missing_programs_name_the_variable(monkeypatch, tmp_path):
    with pytest.raises(PrerequisiteError, match="WALBEAM_PG_BIN_99"):
        find_programs(99)
    monkeypatch.setenv("WALBEAM_PG_BIN", str(tmp_path))
    with pytest.raises(PrerequisiteError, match="WALBEAM_PG_BIN is"):
        find_programs()


def test_the_comparison_sees_twin_rows_and_nulls(each_pair):
    each_pair.create("create table t (v text); insert into t values ('a'), ('')")
    each_pair.assert_equal()
    each_pair.target.sql("insert into t values ('a'); update t set v = null where v = ''")
    with pytest.raises(AssertionError, match=r"lacks 1 rows .* extra 2 rows"):
        each_pair.assert_equal()


def test_a_database_is_dropped_with_its_slots_and_prepared_transactions(make_database, publisher):
    database = Database(publisher, "untidy")
    database.sql("select pg_create_logical_replication_slot('left_over', 'pgoutput')")
    database.sql("begin; create table t (); prepare transaction 'left over'")
    database.drop()
    assert make_database(publisher).count("pg_replication_slots") == 0


def test_the_proxy_drops_refuses_and_goes_silent(database, make_proxy):
    proxy = make_proxy(database, delay=0.001)
    connection = database.connect(port=proxy.port)
    assert connection.execute("select repeat('x', 3000000)").fetchone() == ("x" * 3_000_000,)
    proxy.refuse()
    with pytest.raises(psycopg.OperationalError):
        connection.execute("select")
    with pytest.raises(psycopg.OperationalError):
        database.connect(port=proxy.port)
    proxy.resume()
    proxy.silence()
    with pytest.raises(psycopg.errors.ConnectionTimeout):
        database.connect(port=proxy.port, connect_timeout=2)
    proxy.resume()
    assert database.connect(port=proxy.port).execute("select 1").fetchone() == (1,)
