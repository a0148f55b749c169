import pytest

from tests.support.roles import act_as
from walbeam.io.postgres.connections import connect
from walbeam.io.postgres.declared_types import declared_columns


def apply_fixes(pair, report):
    """Run the SQL in a report, each statement on the server that it is listed under."""
    for line in report.splitlines():
        if line.startswith("On the "):
            database = pair.source if "publisher" in line else pair.target
        elif line.startswith("      "):
            database.sql(line)


def assert_mentions(text, *phrases):
    assert not [phrase for phrase in phrases if phrase not in text], text


def test_one_report_has_every_problem_and_its_sql_fixes_them(each_pair):
    pair = each_pair
    pair.source.sql("""
        create schema "Odd one"; create table "Odd one".absent (id int primary key, tags varchar(5)[]);
        create type mood as enum ('sad', 'ok', 'it''s fine');
        create table narrow (id bigint primary key, note text, feeling mood, price numeric(8, 2), twice int);
        create table loose (id int);
        create table keyed (id int primary key, value int);
        create table guarded (id int primary key); alter table guarded enable row level security;
        insert into narrow values (1 << 20, 'n', 'it''s fine', 1.25, 2); insert into keyed values (1, null);
        insert into "Odd one".absent values (1, '{a}'); insert into guarded values (1)""")
    pair.target.sql("""
        create type mood as enum ('sad', 'ok');
        create table narrow (id smallint primary key, feeling mood, price numeric(8, 1), own int not null,
            twice int generated always as (2) stored);
        create table loose (id int);
        create table keyed (id int, value int not null);
        create table guarded (id int primary key); alter table guarded enable row level security""")
    pair.publish()
    act_as(pair)

    report = pair.walbeam("check", expect=2).stdout
    assert_mentions(
        report,
        *("may not replicate", "session_replication_role", "replication origins", "cannot keep the subscription's"),
        *("may not use the schema Odd one", "lacks SELECT on public.keyed", "lacks SELECT, INSERT, UPDATE, DELETE"),
        *("public.loose has no replica identity", "public.keyed has no key", "no table Odd one.absent"),
        *("lacks the published column note", "the target generates it", "own of public.narrow is NOT NULL, has no"),
        *("id of public.narrow is smallint", "price of public.narrow is numeric(8,1)", "lacks the value it's fine"),
        "value of public.keyed is NOT NULL only",
    )
    assert report.count("Row security on public.guarded") == 2
    assert pair.target.value("select to_regnamespace('walbeam')") is None

    apply_fixes(pair, report)
    apply_fixes(pair, pair.walbeam("check", expect=2).stdout)  # the new table needs its grants
    assert pair.walbeam("check").stdout.count("nothing to fix") == 2
    pair.walbeam.sync()
    pair.assert_equal()

    pair.walbeam("check", env={"WALBEAM_PUBLICATION": None})
    pair.source.wait_for("select not active from pg_replication_slots where slot_name = %s", [pair.name])
    pair.source.sql("select pg_drop_replication_slot(%s)", [pair.name])
    assert "is gone from the publisher" in pair.walbeam("check", expect=2).stdout


def test_settings_are_judged_by_the_options_and_a_run_fits_into_what_check_asks_for(make_server, make_pair):
    scarce = {"max_replication_slots": 1, "max_wal_senders": 1}
    source = make_server({"wal_level": "replica", **scarce})
    target = make_server({"max_prepared_transactions": 0, **scarce})
    origins = "max_active_replication_origins" if target.programs.major >= 18 else "max_replication_slots"
    target.configure({origins: 2})
    target.restart()
    pair = make_pair(source, target)
    pair.create("create table t (id int primary key)")
    options = ("--two-phase", "--writers", 2, "--max-sync-workers", 1)

    assert "ALTER SYSTEM SET wal_level = 'logical'" in pair.walbeam.sync(expect=2).stderr
    assert f"{origins} = 4" in pair.walbeam("check", "--streaming", "off", expect=2).stdout
    report = pair.walbeam("check", *options, expect=2).stdout
    assert_mentions(report, "max_replication_slots = 3", "max_wal_senders = 3", f"{origins} = 7", "max_prepared_trans")

    apply_fixes(pair, report)
    source.restart()
    target.restart()
    run = pair.walbeam.start(*options)
    pair.wait_streaming()
    pair.both("create table later (id int primary key)")
    pair.source.each("insert into later select generate_series(1, 5000)", "insert into t values (1)")
    pair.wait_equal()
    pair.wait_caught_up()
    pair.walbeam("check", *options)  # what the run holds is not counted against it
    run.stop()


def test_each_server_is_checked_without_the_other(pair):
    pair.source.sql("create table loose (id int)")
    pair.publish()
    act_as(pair)
    report = pair.walbeam("check", env={"WALBEAM_SOURCE": pair.source.dsn_with(dbname="none")}, expect=2).stdout
    assert_mentions(report, "Cannot connect to the publisher", "session_replication_role")
    wrong_target = {"WALBEAM_TARGET": pair.target.dsn_with(dbname="none")}
    report = pair.walbeam("check", "--publication", "pub,typo", env=wrong_target, expect=2).stdout
    assert_mentions(report, "Cannot connect to the target", "no replica identity", "no publication named typo")


def test_replica_identity_matters_only_where_updates_or_deletes_are_published(pair):
    pair.both("""
        create table events (id int); create table whole (id int); alter table whole replica identity full;
        create table parts (id int) partition by list (id); create table part partition of parts default;
        create table listed (id int primary key, value int)""")
    pair.publish("for table events with (publish = 'insert')", "inserts")
    pair.publish("for table whole, parts, listed (value) with (publish_via_partition_root)")
    report = pair.walbeam("check", "--publication", "inserts,pub", expect=2).stdout
    assert_mentions(report, "public.part has no replica identity", "lacks its key column id")
    assert "events" not in report
    assert "whole" not in report.replace("send whole rows", "")


def test_a_first_run_refuses_what_is_sure_to_fail_before_it_makes_a_slot(pair):
    pair.source.sql("""
        create table absent (id int); create table short (id int, extra int); create table strict (id int);
        create table secret (id int); insert into strict values (1)""")
    pair.target.sql("""
        create table short (id int); create table strict (id int, own int not null); create table secret (id int)""")
    pair.publish()
    act_as(pair)
    assert_mentions(pair.walbeam.sync(expect=2).stderr, 'ALTER ROLE "mover" REPLICATION', "GRANT EXECUTE")

    pair.source.sql("alter role mover replication; grant select on absent, short, strict to mover")
    pair.target.sql("alter role mover superuser")
    errors = pair.walbeam.sync(expect=2).stderr
    assert_mentions(errors, "no table public.absent", '"extra" integer', "own of public.strict", "on public.secret")
    assert "replica identity" not in errors
    assert pair.source.slots() == []
    assert pair.target.value("select to_regnamespace('walbeam')") is None


def test_a_first_run_allows_what_may_well_work(pair):
    pair.source.sql("""
        create table keyless (id int); create table wide (id bigint primary key, note text);
        create table empty (id int primary key); create table filled (id int primary key);
        insert into keyless values (1); insert into wide values (1, 'short'); insert into filled values (1)""")
    pair.target.sql("""
        create table keyless (id int); create table wide (id smallint, note varchar(5) not null);
        create table empty (id int primary key, own int not null);
        create table filled (id int primary key, own int not null);
        create function fill() returns trigger language plpgsql as 'begin new.own = 1; return new; end';
        create trigger fill before insert on filled for each row execute function fill();
        alter table filled enable always trigger fill""")
    pair.target.sql(f"alter database {pair.target.name} set default_transaction_read_only = on")
    pair.publish()
    pair.walbeam("check", expect=2)
    assert "`walbeam check` lists them" in pair.walbeam.sync().stderr
    pair.assert_equal()


def test_the_publication_is_advised_last_and_a_unique_index_before_whole_rows(each_pair):
    pair = each_pair
    tables = {
        "coded": ("id int, code int not null, wide int not null, unique (wide, code), unique (code)", "i"),
        "nullable": ("id int unique", "f"),
        "deferred": ("id int primary key deferrable", "f"),
        "nothing": ("id int primary key", "d"),
    }
    pair.both(";".join(f"create table {name} ({columns})" for name, (columns, _) in tables.items()))
    pair.source.sql("alter table nothing replica identity nothing; create unlogged table cache (id int)")

    report = pair.walbeam("check", expect=2).stdout
    statements = [line for line in report.splitlines() if line.startswith("      ")]
    for statement in statements:
        pair.source.each(statement, ";".join(f"update {name} set id = 1" for name in tables))
    assert "CREATE PUBLICATION" in statements[-1] and "cache" not in report and '"coded_code_key"' in report
    identity = "select relreplident from pg_class where relname = %s"
    assert [pair.source.value(identity, [name]) for name in tables] == [kind for _, kind in tables.values()]


LIST_PARTITIONED = """create table {0} (id int primary key, v int) partition by list (id);
    create table {0}_a partition of {0} for values in (1, 2);
    create table {0}_b partition of {0} for values in (3, 4)"""
# Each is done on the publisher alone, to the table of that name.
CHANGES = {
    "tiered": "alter table tiered add tier text not null default 'it''s basic', add tags int[] default '{1,2}'",
    "stamped": "alter table stamped add at timestamptz default now()",
    "drawn": "alter table drawn add r float8 default random()",
    "typed": "create type mood as enum ('ok'); alter table typed add m mood default 'ok'",
    "relabelled": "alter table relabelled rename v to w",
    "recycled": "alter table recycled rename v to old_v; alter table recycled add v int",
    "widened": "alter table widened alter v type bigint",
    "before": "alter table before rename to after; alter table after add n int default 7",
    "by_leaf": """alter table by_leaf add n int default 7; alter table by_leaf rename v to w; drop table by_leaf_b;
        create table by_leaf_c partition of by_leaf for values in (5); insert into by_leaf values (5)""",
    "by_root": """create table by_root_c partition of by_root for values in (5, 6) partition by list (id);
        create table by_root_d partition of by_root_c default; insert into by_root values (5)""",
}


def test_advice_after_changed_definitions_ends_in_equal_tables(each_pair):
    pair, plain = each_pair, [name for name in CHANGES if not name.startswith("by_")]
    pair.both(";".join(f"create table {name} (id int primary key, v int)" for name in plain))
    pair.both(";".join(map(LIST_PARTITIONED.format, ("by_leaf", "by_root"))))
    pair.target.sql(f"alter database {pair.target.name} set timezone = 'Asia/Tokyo'")
    pair.source.sql(";".join(f"insert into {name} values (1, 1), (2, 2), (3, 3)" for name in CHANGES))
    pair.publish(f"for table by_leaf, {', '.join(plain)}")
    pair.publish("for table by_root with (publish_via_partition_root)", "roots")
    pair.walbeam.env["WALBEAM_PUBLICATION"] = "pub,roots"
    pair.walbeam.sync()
    pair.source.each(*CHANGES.values())
    pair.source.sql(";".join(f"update {name} set id = id where id = 1" for name in pair.source.tables()))

    report = pair.walbeam("check", expect=2).stdout
    assert "add it and then run `walbeam resync public.drawn`" in report
    apply_fixes(pair, report)
    pair.walbeam("resync", "drawn")
    pair.walbeam.sync()

    pair.assert_equal()
    assert pair.target.value("insert into stamped values (9) returning at = now()")
    pair.target.sql("delete from stamped where id = 9")
    assert set(pair.walbeam.status()["drifted_tables"]) == {"public.recycled", "public.stamped", "public.widened"}
    pair.walbeam("verify")
    pair.walbeam("check")


FITTING = """int>bigint, smallint>real, int>numeric, int>numeric(12,2), numeric(5,2)>numeric(8,3), real>float8,
    varchar(5)>varchar(9), char(3)>varchar(3), text>varchar, uuid>text, int[]>bigint[], int[]>text, varchar(3)[]>text[],
    date>timestamp, timestamp(3)>timestamp, timestamp>timestamp(6), json>jsonb, short>varchar(4), varchar(4)>short,
    point>point, name>name, mood>text, mood>mood, mood[]>mood[], interval day>interval"""
UNFITTING = """bigint>int, int>numeric(9), numeric>numeric(20,5), numeric(5,2)>numeric(9,1), numeric(5,2)>int,
    float8>real, varchar(9)>varchar(5), text>varchar(100), text>int, text>mood, bigint[]>int[], int>int[],
    varchar(9)[]>varchar(5)[], timestamp>date, timestamp>timestamp(0), timestamptz>timestamp,
    varchar(5)>short, bytea>uuid"""


@pytest.mark.parametrize(("cases", "fits"), [(FITTING, True), (UNFITTING, False)], ids=["fit", "do not fit"])
def test_types(database, cases, fits):
    pairs = [case.split(">") for case in " ".join(cases.split()).split(", ")]
    columns = ", ".join(f"a{place} {sent}, b{place} {stored}" for place, (sent, stored) in enumerate(pairs))
    database.sql(f"create domain short as varchar(4); create type mood as enum ('ok'); create table t ({columns})")
    oid = database.value("select 't'::regclass::oid")
    with connect(database.dsn, "target", "test") as connection:
        types = {name: column.type for name, column in declared_columns(connection, [oid])[oid].items()}
    assert [pair for place, pair in enumerate(pairs) if types[f"a{place}"].fits(types[f"b{place}"]) != fits] == []
