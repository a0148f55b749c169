"""Rows are found by each type's own equality, through the identity's own index, and without a user's casts."""

import pytest

from tests.support.replication import counters, skip_next_refusal, subscribe

# The publisher's value, and one on the target that is equal but looks different.
EQUAL = {
    "numeric": ("1.0", "1.00"),
    "float8": ("0", "-0"),
    "interval": ("1 day", "24 hours"),
    "citext": ("key", "KEY"),
    "text collate caseless": ("key", "KEY"),
    "bpchar": ("a", "a  "),
    "jsonb": ("[1.0]", "[1.00]"),
    "numeric[]": ("{1.0,NULL}", "{1.00,NULL}"),
    "citext[]": ("{a}", "{A}"),
    "numrange": ("[1.0,2)", "[1.00,2)"),
    "amount": ("1.0", "1.00"),
    "priced": ("(1.0,)", "(1.00,)"),
}


def test_full_identity_prefers_the_identical_row_and_else_takes_an_equal_one(pair):
    pair.both(
        """create extension citext; create domain amount as numeric; create type priced as (n numeric, m int);
           create type tagged as (n int, tag json);
           create collation caseless (provider = icu, locale = '@colStrength=secondary', deterministic = false)"""
    )
    tables = {f"t{number}": case for number, case in enumerate(EQUAL.items())}
    for table, (kind, (own, equal)) in tables.items():
        pair.both(
            f"""create table {table} (k {kind}, n int, j json default '{{}}', a json[], c tagged default '(1,{{}})',
                b box default '(1,1),(0,0)', x xml); alter table {table} replica identity full"""
        )
        pair.source.sql(f"insert into {table} select '{own}', n from generate_series(1, 50) n")
        pair.target.sql(f"insert into {table} select '{equal}', n from generate_series(1, 48) n")
        pair.target.sql(f"insert into {table} values ('{own}', 1), (null, 49)")
        if int(table[1:]) % 2:
            pair.target.sql(f"create index on {table} (k)")
    pair.publish()
    pair.walbeam.sync("--no-copy-data")
    for table in tables:
        pair.source.each(f"update {table} set n = -n where n = 2", f"delete from {table} where n > 0")
    pair.walbeam.sync()
    for table, (_, (own, equal)) in tables.items():
        left = pair.target.sql(f"select n, concat(k) from {table} order by n")
        spelled = [pair.target.value(f"select concat('{text}'::{tables[table][0]})") for text in (own, equal)]
        assert left == [(-2, spelled[0]), (1, spelled[1]), (49, "")], table
    assert counters(pair.target)["delete_missing"] == 2 * len(tables)


def test_a_padded_key_finds_its_row_in_a_shorter_column_and_a_longer_key_finds_none(pair):
    shapes = [(kind, key) for kind in ("varchar(5)", "char(5)") for key in ("primary key", "")]
    for number, (kind, key) in enumerate(shapes):
        pair.source.sql(f"create table t{number} (k char(10)); alter table t{number} replica identity full")
        pair.target.sql(f"create table t{number} (k {kind} {key})")
        pair.both(f"insert into t{number} select rpad(n::text, 10) from generate_series(1, 1200) n")
        pair.source.sql(f"insert into t{number} values ('abcdefg')")
        pair.target.sql(f"insert into t{number} values ('abcde')")
    pair.publish()
    run = pair.walbeam.start("--no-copy-data", "--streaming=off")
    pair.wait_streaming()
    for number in range(len(shapes)):
        for condition in ("k = '1'", "true"):
            pair.source.sql(f"delete from t{number} where {condition}")
            pair.wait_confirmed()
        assert pair.target.column(f"select k from t{number}") == ["abcde"]
    run.stop()


@pytest.mark.parametrize("array", ["", ", a int[]"], ids=["binary", "text"])
def test_a_users_cast_is_never_used(pair, array):
    pair.both("create type mood as enum ('sad', 'ok'); create type shade as enum ('dark', 'light')")
    casts = [("text", kind) for kind in ("mood", "jsonb", "int", "tid")]
    casts += [(string, "shade") for string in ("text", "varchar", "bpchar")] + [("text[]", "int[]")]
    for number, (source, kind) in enumerate(casts):
        pair.target.sql(
            f"""create function f{number}({source}) returns {kind} language sql immutable as 'select null::{kind}';
                create cast ({source} as {kind}) with function f{number}({source})"""
        )
    subscribe(
        pair,
        f"""create table t (id int primary key, m mood, j jsonb{array}); create table u (id int primary key, s shade);
            create table whole (id int, m mood); alter table whole replica identity full""",
    )
    run = pair.walbeam.start("--disable-on-error", "--on-conflict=insert_exists=apply", "--streaming=off")
    pair.target.sql("insert into u values (1, 'light')")
    for step in (
        """insert into t select n, 'ok', '{"a": 1}' from generate_series(1, 1100) n""",
        """insert into t select n, 'ok', '{"a": 1}' from generate_series(-9, 0) n""",
        "insert into u select n, 'dark' from generate_series(1, 9) n; insert into whole select id, m from t",
        "update t set m = 'sad'; update whole set m = 'sad' where id < 9; delete from whole where id > 1000",
        "delete from t where id > 1090",
    ):
        pair.source.sql(step)
        pair.wait_confirmed()
    run.stop()
    pair.assert_equal()
    assert "delete_missing" not in counters(pair.target)


def test_an_older_target_refuses_an_infinite_interval(make_pair, old_publisher):
    pair = make_pair(target=old_publisher)
    subscribe(pair, "create table t (id int primary key, v interval)")
    run = pair.walbeam.start()
    pair.source.sql("insert into t values (1, 'infinity')")
    assert "interval" in skip_next_refusal(pair, run)
    assert pair.target.count("t") == 0


@pytest.mark.parametrize("server", ["target_server", "old_publisher"])
def test_rows_are_found_by_the_identitys_own_index(make_pair, request, server):
    pair = make_pair(target=request.getfixturevalue(server))
    shapes = {
        "two": "; alter table two add primary key (a, b); create index two_rival on two (a)",
        "mixed": """; create unique index mixed_key on mixed (a desc, c nulls first, b);
            alter table mixed replica identity using index mixed_key; create index mixed_rival on mixed (a, c)""",
        "one": "; alter table one add primary key (b); create index one_rival on one (a, b)",
        "whole": """; alter table whole replica identity full; create unique index on whole (a, b) ;
            alter table whole alter b drop not null; create index whole_rival on whole (a)""",
        "parted": """partition by range (b); create table low partition of parted for values from (0) to (700);
            create table high partition of parted default; alter table parted add primary key (a, b);
            create index low_rival on low (a); create index high_rival on high (b)""",
    }
    for table, shape in shapes.items():
        pair.both(f"create table {table} (a int not null, b int not null, c text not null, v int) {shape}")
        pair.both(f"insert into {table} select n, -n, 'x', 0 from generate_series(2, 3000) n")
        pair.target.sql(f"alter table {'low' if table == 'parted' else table} set (autovacuum_enabled = off)")
    pair.both("create table barrier (); analyze")  # its TRUNCATE keeps changes from being folded
    pair.publish("for all tables with (publish_via_partition_root)")
    pair.walbeam.sync("--no-copy-data")
    for table in shapes:
        pair.source.sql(f"insert into {table} select 1, n, 'x', 0 from generate_series(1, 1200) n")
    pair.walbeam.sync()
    for table in shapes:
        pair.source.sql(f"update {table} set v = 1 where a = 1; delete from {table} where a = 1 and b > 1100")
    for table in shapes:
        pair.source.sql(f"truncate barrier; update {table} set v = 2 where a = 1 and b = 9; truncate barrier")
    pair.walbeam.sync()
    pair.target.wait_for("select sum(n_tup_del) = %s from pg_stat_user_tables where schemaname = 'public'", [500])
    used = "select indexrelname from pg_stat_user_indexes where indexrelname like '%rival' and idx_tup_read > 1000"
    assert pair.target.column(used) == []
    pair.assert_equal(*shapes)
