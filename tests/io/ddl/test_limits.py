"""What following schema changes must not do: lend rights, pass something over, or go around the user's choices."""

import pyarrow.compute as pc
import pyarrow.parquet as pq

from tests.io.ddl.test_follow import subscribed
from tests.support.following import FOLLOW, assert_same_definitions
from walbeam import RunOptions, Subscriber, Subscription
from walbeam.demo.servers import find_programs


def test_a_role_gains_no_rights(pair):
    subscribed(pair)
    pair.source.each(
        f"""create schema own authorization app; set local role app;
        create function own.modest(n int) returns bool language plpgsql immutable as $$ begin
            if current_setting('port') <> '{pair.target.server.port}' then return true; end if;
            begin perform set_config('role', 'none', false); exception when insufficient_privilege then null; end;
            return current_user = 'app'; end $$;
        create domain own.checked as int check (own.modest(value));
        create table own.a (id int primary key, v int, note text); insert into own.a values (1, 1), (2, 2);
        alter table own.a add check (own.modest(id)), add d own.checked;
        insert into own.a values (3, 3, E'it''s $1 \\\\')""",
        "update own.a set d = 1 where id = 1; delete from own.a where id = 2; insert into t values (3, 3)",
        "create table own.b (id own.checked primary key, v int); alter table own.b owner to app",
        "insert into own.b values (1, 1); alter table own.b alter v type text using v + 1",
        "select pg_logical_emit_message(true, 'walbeam_ddl', repeat('x', 40) || '{\"command\": \"\", \"failure\": 1}')",
    )
    pair.walbeam.sync()
    assert_same_definitions(pair)
    pair.assert_equal()

    pair.target.sql("create table own.theirs (id int primary key)")
    pair.source.sql("set local role app; create table own.theirs (id int primary key)")
    assert "belongs to app on the publisher" in pair.walbeam.sync(expect=3).output


def test_it_stops_with_the_way_out_and_then_goes_on(pair):
    subscribed(pair)
    pair.target.sql("create view own as select v from t")
    pair.source.each("alter table t drop v cascade", "insert into t values (3)")
    assert "view public.own depends on column v" in pair.walbeam.sync(expect=3).output
    pair.target.sql("drop view own")
    pair.source.sql("create text search configuration plain (copy = simple)")
    assert "Create it on the target" in pair.walbeam.sync(expect=3).output
    pair.target.sql("create text search configuration plain (copy = simple)")
    pair.walbeam.sync()
    pair.assert_equal()

    pair.source.each(*(f"alter event trigger walbeam_ddl_end {how}" for how in ("disable", "enable always")))
    assert "may have been missed" in pair.walbeam.sync(expect=2).output
    pair.walbeam("drop")
    assert pair.source.value("select to_regnamespace('walbeam_ddl')") is None


def test_a_narrow_publication_brings_only_what_its_tables_need(pair):
    subscribed(
        pair,
        "create table other (id int primary key); create table part (id int primary key, a int)",
        "for table t, part (id)",
    )
    pair.target.sql("create table other (own text)")
    pair.source.each(
        "create type mood as enum ('ok'); create type unused as enum (); create table unpublished (id int)",
        "create function one() returns int return 1; create view listed as select * from t",
        "alter table t add m mood default 'ok', add n int default one(), add s serial; alter table other add v int",
        "alter table part add secret text not null default 'hidden'; insert into part values (1, 1)",
        "alter table t add foreign key (v) references other not valid; drop table other cascade",
        "create table late (id int primary key); insert into late values (1); alter publication pub add table late",
        "alter table late add v int default 2",
    )
    assert "Left out the foreign key" in pair.walbeam.sync().output
    pair.assert_equal("t", "late")
    assert pair.target.columns("other") == ["own"]
    assert pair.target.column("select id from part") == [1]
    assert pair.target.sql("select to_regtype('unused'), to_regclass('unpublished'), to_regclass('listed')") == [
        (None,) * 3
    ]


def mask(changes):
    names = changes.rows.schema.names
    return changes.replace(email=pc.utf8_upper(changes.rows["email"])) if "email" in names else changes.rows


def test_a_step_a_table_map_and_the_change_log_keep_holding(pair, tmp_path, monkeypatch):
    monkeypatch.setenv("WALBEAM_PG_BIN", str(find_programs().directory))
    pair.source.sql("create table t (id int primary key); insert into t values (1)")
    pair.target.sql("create table mapped (id int primary key)")
    pair.publish()

    def sync():
        subscription = Subscription(pair.source.dsn, pair.target.dsn, ["pub"], pair.name)
        options = RunOptions(until="now", follow_ddl=True, change_log=str(tmp_path / "log"))
        Subscriber(subscription, options, step=mask, table_map={"public.t": "public.mapped"}).run()

    sync()
    pair.source.each(
        "alter table t add email text default 'a@b'; alter table t alter email drop default; create index on t (email)",
        "alter table t rename to u; insert into u values (2, 'c@d')",
    )
    sync()
    assert pair.target.sql("select * from mapped order by id") == [(1, "A@B"), (2, "C@D")]
    logged = pq.read_table(tmp_path / "log" / "walbeam" / "schema_changes")["statement"].to_pylist()
    assert 'ALTER TABLE "public"."mapped" ADD "email" text' in logged


def test_prepared_and_streamed_transactions(make_pair):
    pair = subscribed(make_pair(), "", "for all tables", "--two-phase")
    running = pair.walbeam.start("--streaming", "parallel")
    pair.wait_streaming()
    rows = "insert into t select generate_series({}, {})".format
    pair.source.each(
        f"begin; {rows(10, 4000)}; savepoint s; alter table t drop v; {rows(5000, 9000)}; rollback to s; "
        "alter table t add kept int default 1; update t set kept = 2 where id = 1; commit",
        "begin; alter table t add gone int; prepare transaction 'a'",
        "rollback prepared 'a'",
        "begin; create table u (id int primary key); insert into u values (1); "
        "alter table t rename v to w; prepare transaction 'b'",
    )
    pair.target.wait_for("select count(*) from pg_prepared_xacts where database = current_database()")
    pair.source.each("commit prepared 'b'", "insert into u values (2); update t set w = 0 where id < 20")
    pair.wait_caught_up()
    assert "copied again" not in running.log
    assert_same_definitions(pair)
    pair.assert_equal()


def test_two_subscriptions_share_the_triggers_and_a_table(pair):
    pair.walbeam.env["WALBEAM_PG_BIN"] = str(find_programs().directory)
    pair.create("create table t (id int primary key, v int)", "for table t where (id < 10)")
    pair.publish("for table t where (id >= 10)", "high")
    high = ("--name", f"{pair.name}_high")
    both = ((), (*high, "--publication", "high"))
    for options in both:
        pair.walbeam.sync(*FOLLOW, *options)
    pair.source.each("insert into t values (1), (11)", "alter table t add w int default 1; create index on t (w)")
    for options in both:
        pair.walbeam.sync(*options)
    assert_same_definitions(pair)
    pair.assert_equal()

    pair.source.sql("alter table t alter w type bigint using 2")
    assert "also has rows" in pair.walbeam.sync(expect=3).output
    pair.walbeam("drop")
    assert pair.source.value("select count(*) from pg_event_trigger") == 4
    pair.walbeam("drop", *high)
    assert pair.source.value("select count(*) from pg_event_trigger") == 0


def test_rows_flow_while_an_index_is_built(pair):
    gate = "select pg_advisory_xact_lock_shared(1) where current_setting('session_replication_role') = 'replica'"
    subscribed(pair, f"create function slow(n int) returns int language sql immutable as $$ {gate}; select n $$")
    pair.target.sql("select pg_advisory_lock(1)")
    pair.walbeam.start()
    pair.source.sql("create index slow_one on t (slow(id))")
    pair.target.wait_for("select count(*) from pg_locks where locktype = 'advisory' and objid = 1 and not granted")
    pair.source.sql("insert into t values (3, 3)")
    pair.wait_equal()
    pair.source.sql("alter table t rename id to key")
    pair.target.wait_for("select count(*) from pg_stat_activity where query ~ '^DROP INDEX IF'")
    pair.target.sql("select pg_advisory_unlock(1)")
    pair.wait_caught_up()
    assert_same_definitions(pair)
