"""walbeam's sessions keep their settings, and pass them on to no one."""

import os
import shutil
import socket
import subprocess
from contextlib import closing

import psycopg
import pytest

from tests.support import wait_for
from walbeam.demo.servers import HOST, SUPERUSER
from walbeam.io.postgres.connections import connect


def test_a_reload_changes_no_setting_that_correctness_depends_on(database):
    harmful = {
        "synchronous_commit": "off",
        "transform_null_equals": "on",
        "quote_all_identifiers": "on",
        "extra_float_digits": "0",
        "timezone_abbreviations": "India",
        "gin_fuzzy_search_limit": "1",
        "work_mem": "1234kB",  # not pinned, so it shows that the reload has arrived
    }
    with closing(connect(database.dsn, "target", "test")) as session:
        database.each(*(f"alter system set {name} = '{value}'" for name, value in harmful.items()))
        database.sql("select pg_reload_conf()")
        wait_for(lambda: session.value("show work_mem") == "1234kB")
        assert [name for name, value in harmful.items() if session.value(f"show {name}") == value] == ["work_mem"]


@pytest.mark.parametrize(("default", "used"), [("off", "on"), ("local", "local"), ("remote_apply", "remote_apply")])
def test_commits_are_as_durable_as_the_target_asks_and_at_least_flushed(database, default, used):
    database.sql(f"alter database {database.name} set synchronous_commit = {default}")
    with closing(connect(database.dsn, "target", "test")) as session:
        assert session.value("show synchronous_commit") == used


@pytest.mark.skipif(not shutil.which("pgbouncer"), reason="PgBouncer is not installed")
def test_a_pooler_is_refused_before_anything_is_set(pair, cleanup, tmp_path):
    server = pair.target.server
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    (tmp_path / "pgbouncer.ini").write_text(
        f"[databases]\n* = host={HOST} port={server.port} user={SUPERUSER} password={server.password}\n"
        f"[pgbouncer]\nlisten_addr = {HOST}\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n"
        f"pool_mode = transaction\ndefault_pool_size = 1\nignore_startup_parameters = replication\n"
        + "user = nobody\n"
        * (os.geteuid() == 0)
    )
    pooler = cleanup.enter_context(subprocess.Popen(["pgbouncer", "--quiet", tmp_path / "pgbouncer.ini"]))
    cleanup.callback(pooler.kill)
    pooled = pair.walbeam.env["WALBEAM_TARGET"] = pair.target.dsn_with(port=port)
    wait_for(lambda: psycopg.pq.PGconn.ping(pooled.encode()) == psycopg.pq.Ping.OK)
    pair.create("create table t (id int primary key)")

    assert "connection pooler" in pair.walbeam("check", expect=2).stdout
    assert "connection pooler" in pair.walbeam.sync(expect=2).stderr
    with psycopg.connect(pooled) as application:
        assert application.execute("select name from pg_settings where source = 'session'").fetchall() in (
            [],
            [("application_name",)],
        )
