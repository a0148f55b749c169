"""A publisher, a slot or a target that is not the one that the subscription left. Each refusal names the way out."""

import re
import shutil
import signal

import psycopg
import pytest
from psycopg.conninfo import make_conninfo

from tests.support import wait_for
from walbeam.demo.servers import HOST

SCHEMA = "create table t (id serial primary key)"
INSERT = "insert into t default values"


def subscribe(pair, *options):
    pair.create(SCHEMA)
    pair.source.sql(INSERT)
    pair.walbeam.sync(*options)
    wait_until_slot_is_free(pair)


def wait_until_slot_is_free(pair):
    pair.source.wait_for("select not active from pg_replication_slots where slot_name = %s", [pair.name])


def refused(pair, *phrases, **how):
    message = " ".join(pair.walbeam.sync(expect=2, **how).stderr.split())
    assert all(phrase in message for phrase in phrases), message


def start_over(pair):
    pair.walbeam("drop")
    pair.target.sql("truncate t")
    pair.walbeam.sync()
    pair.assert_equal()


def test_a_slot_that_was_advanced_dropped_or_recreated(pair):
    subscribe(pair)
    pair.source.sql(INSERT)
    pair.source.sql("select pg_replication_slot_advance(%s, pg_current_wal_lsn())", [pair.name])
    refused(pair, "advanced by someone else", "walbeam drop")
    pair.source.sql("select pg_drop_replication_slot(%s)", [pair.name])
    refused(pair, "is gone from the publisher", "walbeam drop")
    pair.source.sql("select pg_create_logical_replication_slot(%s, 'pgoutput')", [pair.name])
    refused(pair, "recreated", "walbeam drop")
    assert pair.target.count("t") == 1
    start_over(pair)


def test_a_slot_that_is_advanced_under_a_running_process(pair):
    pair.create(SCHEMA)
    run = pair.walbeam.start()
    pair.wait_streaming()
    run.process.send_signal(signal.SIGSTOP)
    pair.source.sql(
        "select pg_terminate_backend(active_pid, 5000) from pg_replication_slots where slot_name = %s", [pair.name]
    )
    pair.source.sql(INSERT)
    pair.source.sql("select pg_replication_slot_advance(%s, pg_current_wal_lsn())", [pair.name])
    run.process.send_signal(signal.SIGCONT)
    assert "advanced by someone else" in run.wait(expect=2).stderr


def test_an_invalidated_slot(make_pair, make_server):
    pair = make_pair(make_server({"max_slot_wal_keep_size": "0"}))
    subscribe(pair)
    pair.source.each(*[INSERT, "select pg_switch_wal()", "checkpoint"] * 2)
    refused(pair, "has been invalidated", "walbeam drop")
    start_over(pair)


def test_another_source(pair, make_database, publisher, target_server):
    def source(database):
        return {"env": {"WALBEAM_SOURCE": database.dsn}}

    pair.target.sql("create publication pub")
    refused(pair, "same database", "--target", **source(pair.target))
    pair.target.sql("drop publication pub")
    subscribe(pair)
    refused(pair, "another system id", "walbeam drop --force", **source(make_database(target_server)))
    refused(pair, "another database", "walbeam drop --force", **source(make_database(publisher)))


def test_a_target_from_an_older_backup(pair, make_database, target_server):
    subscribe(pair)
    pair.target.disconnect()
    backup = make_database(target_server, f"template {pair.target.name}")
    pair.source.sql(INSERT)
    pair.walbeam.sync()
    refused(pair, "restored from an older backup", "walbeam drop", env={"WALBEAM_TARGET": backup.dsn})
    empty = make_database(target_server)
    empty.sql(SCHEMA)
    refused(pair, "knows nothing of", "pg_drop_replication_slot", env={"WALBEAM_TARGET": empty.dsn})


def test_a_dropped_publication(each_pair):
    pair = each_pair
    pair.create(SCHEMA)
    run = pair.walbeam.start()
    pair.wait_streaming()
    pair.source.each("drop publication pub", INSERT)
    assert re.search("CREATE PUBLICATION|Start over", run.wait(expect=2).stderr)
    pair.publish()
    refused(pair, "walbeam resync")  # the row from the time in between was never sent
    pair.walbeam("resync", "t")
    if pair.source.server.programs.major >= 18:
        pair.walbeam.sync()
        pair.assert_equal()
    else:  # it cannot decode past the time without the publication
        refused(pair, "does not exist", "Start over")


class TestFailover:
    @pytest.fixture
    def pair(self, make_pair, make_server):
        server = make_server()
        if server.programs.major < 17:
            pytest.skip("failover slots need PostgreSQL 17")
        pair = make_pair(server)
        pair.source.sql("select pg_create_physical_replication_slot('standby', true)")
        return pair

    @pytest.fixture
    def standby(self, pair, make_server):
        """A server of its own, whose files are replaced by a cold copy of the publisher's."""
        primary, standby = pair.source.server, make_server()
        primary.stop()
        standby.stop()
        shutil.rmtree(standby.data_directory)
        shutil.copytree(primary.data_directory, standby.data_directory, ignore=shutil.ignore_patterns("standby"))
        (standby.data_directory / "standby.signal").touch()
        for path in (standby.data_directory, *standby.data_directory.rglob("*")):
            standby.give(path)
        standby.password = primary.password
        link = {"primary_conninfo": primary.dsn(), "primary_slot_name": "standby", "hot_standby_feedback": "on"}
        standby.configure({"port": standby.port, **link})
        primary.start()
        standby.start()
        return standby

    @staticmethod
    def on_standby(standby, query):
        with psycopg.connect(standby.dsn(), autocommit=True) as connection:
            return connection.execute(query).fetchone()[0]

    def wait_until_slot_is_synced(self, pair, standby):
        def is_synced():
            pair.source.sql("select pg_log_standby_snapshot()")
            self.on_standby(standby, "select pg_sync_replication_slots()")
            return self.on_standby(standby, "select count(*) from pg_replication_slots where synced and not temporary")

        wait_for(is_synced, "the slot to reach the standby", interval=0.2)

    def test_walbeam_carries_on_at_the_promoted_standby(self, pair, standby, cleanup):
        primary = pair.source.server
        pair.source.each("alter system set synchronized_standby_slots = 'standby'", "select pg_reload_conf()")
        both = make_conninfo(pair.source.dsn, host=f"{HOST},{HOST}", port=f"{primary.port},{standby.port}")
        pair.create(SCHEMA)
        run = pair.walbeam.start("--failover", env={"WALBEAM_SOURCE": both})
        pair.wait_streaming()
        self.wait_until_slot_is_synced(pair, standby)
        pair.source.sql(INSERT)
        pair.wait_equal()

        primary.crash()
        run.wait_for_log("only once it is promoted")
        self.on_standby(standby, "select pg_promote()")
        cleanup.callback(setattr, pair.source, "server", primary)
        pair.source.server = standby
        pair.source.sql(INSERT)
        pair.wait_equal()
        assert pair.target.count("t") == 2
        assert "synchronized_standby_slots" not in run.stop().stderr

    def test_a_standby_that_was_behind_the_target_is_refused(self, pair, standby):
        pair.create(SCHEMA)
        run = pair.walbeam.start("--failover")
        run.wait_for_log("synchronized_standby_slots is empty")
        self.wait_until_slot_is_synced(pair, standby)
        self.on_standby(standby, "select pg_promote()")
        pair.source.sql(INSERT)
        pair.wait_equal()
        run.stop()
        refused(pair, "promoted before it had everything", env={"WALBEAM_SOURCE": standby.dsn(pair.source.name)})
