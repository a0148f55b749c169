"""Routine events discard no applied work, and a stream that cannot get on says so."""

import threading

import pytest

import walbeam
from tests.support import wait_for
from tests.support.replication import rows_from, subscribe
from walbeam.errors import RestartNeeded

TABLE = "create table t (id int primary key, v text)"
WAITING_WRITER = "select pid from pg_stat_activity where wait_event = 'advisory'"


@pytest.mark.parametrize("streaming", ["off", "parallel"])
def test_a_join_a_resync_and_a_new_mode_wait_for_the_transaction_in_progress(pair, streaming):
    subscribe(pair, f"{TABLE}; create table other (id int primary key)")
    pair.target.sql("alter table t add check (id <> 1999 or pg_advisory_xact_lock(1)::text = '')")
    pair.target.sql("create table late (id int primary key); select pg_advisory_lock(1)")
    run = pair.walbeam.start("--streaming", streaming)
    pair.wait_streaming()
    pair.source.sql(rows_from(1))
    writer = run.wait_for(lambda: pair.target.value(WAITING_WRITER))

    pair.source.sql("create table late (id int primary key); insert into late values (1)")
    run.wait_for_log("Copied public.late")
    pair.walbeam("resync", "other")
    pair.walbeam("set", "streaming=on")
    assert pair.walbeam.status()["lock_waits"]
    assert pair.target.column(WAITING_WRITER) == [writer]

    pair.target.sql("select pg_advisory_unlock(1)")
    pair.wait_caught_up()
    pair.assert_equal()
    run.stop()


def test_a_trigger_may_alter_tables_for_the_rows_that_follow(pair):
    subscribe(pair, f"{TABLE}; create table ddl (id serial primary key, statement text)")
    pair.target.sql("""
        create function run_ddl() returns trigger language plpgsql as
            $$ begin execute new.statement; return null; end $$;
        create trigger run_ddl after insert on ddl for each row execute function run_ddl();
        alter table ddl enable replica trigger run_ddl""")

    def ddl(statement):
        return f"alter table t {statement}; insert into ddl (statement) values ('alter table public.t {statement}')"

    for number, streaming in enumerate(["off", "parallel", "on"]):
        first = 100_000 * number
        pair.source.each(
            f"{rows_from(first, count=3)}; {ddl(f'add a{number} int')}; update t set a{number} = 1 where id = {first}",
            ddl(f"add b{number} int"),
            f"update t set b{number} = 2 where id = {first}",
            f"{ddl('alter v set not null')}; {rows_from(first + 10, count=70_000)}; {ddl('alter v drop not null')}",
            f"{ddl(f'alter a{number} type bigint')}; update t set a{number} = 5000000000 where id < {first + 2000}",
        )
        log = pair.walbeam.sync("--streaming", streaming).stderr
        assert "Trying again" not in log
        pair.assert_equal()


def test_a_trigger_may_add_an_enum_value_swap_tables_and_change_its_role(pair):
    schema = """create type mood as enum ('a'); create table t (id int primary key, v mood);
        create table t_new (like t including all); create table ddl (id serial primary key, statement text)"""
    subscribe(pair, schema)
    pair.target.sql("""
        create function run_ddl() returns trigger language plpgsql as
            $$ begin execute new.statement; return null; end $$;
        create trigger run_ddl after insert on ddl for each row execute function run_ddl();
        alter table ddl enable replica trigger run_ddl""")

    def ddl(statement):
        return f"{statement}; insert into ddl (statement) values ($${statement}$$)"

    pair.source.each(
        ddl("alter type public.mood add value 'b'"),
        "insert into t values (1, 'b'); insert into t_new values (2, 'b')",
        ddl("alter table public.t rename to t_old; alter table public.t_new rename to t"),
        "truncate t_old",
        "insert into ddl (statement) values ('set synchronous_commit = off; set local role pg_monitor')",
    )
    pair.walbeam.start()
    pair.wait_confirmed()
    pair.source.sql("""insert into ddl (statement)
        values ($$select 1 / (current_setting('synchronous_commit') = 'on')::int$$)""")
    pair.wait_equal()


def test_a_table_that_is_rebuilt_on_the_target_is_noticed(pair):
    subscribe(pair, "create table t (id int primary key, v bigint)")
    pair.walbeam.start()
    pair.source.sql("insert into t values (0, 5)")
    pair.wait_equal()
    pair.target.sql("""create table rebuilt (id int primary key, v float8); insert into rebuilt table t;
        alter table t rename to t_old; alter table rebuilt rename to t""")
    pair.source.sql("insert into t select generate_series(1, 450), 5")
    pair.wait_equal()


def subscriber_thread(pair, cleanup, **particulars):
    subscription = walbeam.Subscription(pair.source.dsn, pair.target.dsn, ("pub",), pair.name)
    subscriber = walbeam.Subscriber(subscription, **particulars)
    thread = threading.Thread(target=subscriber.run, daemon=True)
    thread.start()
    cleanup.callback(thread.join, 30)
    cleanup.callback(subscriber.stop)
    return subscriber, thread


def test_a_second_restart_at_one_position_is_an_error(pair, cleanup):
    def never_passes(run):
        if run.payload:
            raise RestartNeeded("This one never passes.")

    def wiring(pipeline, ports):
        import apache_beam as beam

        runs = pipeline | walbeam.Read(ports.backlog)
        runs | beam.Map(never_passes)
        batches = runs | walbeam.Dispatch(ports.spill_prefix) | walbeam.Plan()
        batches | walbeam.Apply(ports.sequencer, runs | walbeam.CommitSequence())

    subscribe(pair, TABLE)
    pair.source.sql("insert into t values (1)")
    subscriber_thread(pair, cleanup, wiring=wiring)
    pair.target.wait_for(
        "select last_error like '%%never passes%%' and activity->>'failing' = 'true' from walbeam.subscriptions"
    )
    assert pair.walbeam.status()["state"] == "retrying"


def test_a_step_that_hangs_does_not_keep_the_subscriber_from_stopping(pair, cleanup, tmp_path):
    entered, released = tmp_path / "entered", tmp_path / "released"

    def hang(changes):
        entered.touch()
        wait_for(released.exists)
        return changes.rows

    subscribe(pair, TABLE)
    pair.source.sql("insert into t values (1)")
    subscriber, thread = subscriber_thread(pair, cleanup, step=hang)
    cleanup.callback(released.touch)
    wait_for(entered.exists)
    subscriber.stop()
    thread.join(20)
    assert not thread.is_alive()
    assert pair.target.count("t") == 0
