"""Tables whose keys, columns or names are out of the ordinary, or differ between the sides."""

import pytest
from psycopg import sql

from tests.support.replication import TOASTED, counters, rows_from, subscribe


def churn(pair, tables, fill="n, 'v' || n"):
    """Reach single statements, arrays and COPY. Each table has the columns id and v."""
    run = pair.walbeam.start("--disable-on-error", "--no-copy-data")
    pair.wait_streaming()
    steps = (
        f"insert into {{}} (id, v) overriding system value select {fill} from generate_series(1, 450) n",
        f"insert into {{}} (id, v) overriding system value select {fill} from generate_series(451, 460) n",
        "update {} set v = v || '!' where id % 3 = 0",
        "update {} set id = id + 1000 where id % 50 = 1",
        "delete from {} where id % 7 = 0",
    )
    for step in steps:
        pair.source.sql(";".join(step.format(table) for table in tables))
        pair.wait_confirmed()
    for table in tables:
        pair.source.sql(f"update {table} set id = 2002, v = 'one' where id = 2; delete from {table} where id = 3")
        pair.wait_confirmed()
    run.stop()
    pair.assert_equal(*tables)


def test_targets_with_other_columns_keys_and_layouts(pair):
    targets = {
        "reordered": "(extra int default 7, v text, gone int, id bigint primary key); alter table reordered drop gone",
        "numbered": "(id int generated always as identity primary key, v text, own int generated always as identity)",
        "computed": """(id int primary key, v text, size int generated always as (length(v)) stored,
            twice int generated always as (id * 2) virtual)""",
        "deferred": "(id int primary key deferrable, v text)",
        "covered": "(id int not null, v text); create unique index on covered (id desc) include (v)",
        "hashed": """(id int primary key, v text) partition by hash (id);
            create table hashed_0 partition of hashed for values with (modulus 2, remainder 0);
            create table hashed_1 (v text, id int not null);
            alter table hashed attach partition hashed_1 for values with (modulus 2, remainder 1)""",
        "keyed_leaves": """(id int, v text) partition by range (v);
            create table keyed_leaves_0 partition of keyed_leaves (primary key (id)) for values from ('a') to ('v3');
            create table keyed_leaves_1 partition of keyed_leaves (primary key (id)) default""",
        "parent": "(id int primary key, v text); create table child () inherits (parent)",
    }
    for name, definition in targets.items():
        pair.source.sql(f"create table {name} (id int primary key, v text)")
        pair.target.sql(f"create table {name} {definition}")
    pair.target.sql("insert into child values (3, 'local'), (7, 'local')")
    pair.publish()
    churn(pair, [name for name in targets if name != "parent"])
    pair.source.each(rows_from(1, "parent", 9), "update parent set v = 'x'", "delete from parent", "truncate parent")
    pair.target.sql("update reordered set extra = 8 where id = 4")
    pair.source.sql("update reordered set v = 'again' where id < 20")
    pair.walbeam.sync()
    assert pair.target.sql("select id, v from parent order by 1") == [(3, "local"), (7, "local")]
    assert pair.target.sql("select extra, count(*) > 1 from reordered group by 1 order by 1") == [(7, True), (8, False)]
    assert pair.target.value("select own from numbered where id = 2002") == 2
    assert pair.target.value("select bool_and(size = length(v) and twice = 2 * id) from computed")


def test_inheritance_children_can_feed_partitions(pair):
    pair.source.sql("create table t (id int primary key, v text); create table low (primary key (id)) inherits (t)")
    pair.target.sql(
        """create table t (id int primary key, v text) partition by range (id);
           create table low partition of t for values from (0) to (100); create table rest partition of t default"""
    )
    pair.publish()
    pair.walbeam.sync()
    pair.source.sql(f"{rows_from(1, 'low', 9)}; {rows_from(100, 't', 9)}")
    pair.walbeam.sync(timeout=20)
    pair.assert_equal()


@pytest.mark.parametrize("array", ["", ", a int[]"], ids=["binary", "text"])
def test_names_with_quotes_backslashes_and_percent_signs(pair, array):
    def name(text):
        return sql.Identifier(text).as_string()

    odd = """a"b'c\\d %s $1 {0}.é"""
    table, key = f"{name(odd)}.{name(odd)}", name(odd)
    columns = f'{key} int primary key, t text, v text, image int, twin int, r int, "select" int, k0 int{array}'
    pair.both(f"create schema {name(odd)}; create table {table} ({columns}); create table wanted (like {table})")
    pair.source.sql("alter table wanted replica identity full")
    pair.publish(name=name(odd))
    pair.walbeam.env["WALBEAM_PUBLICATION"] = name(odd)
    pair.source.sql(f"insert into {table} values (0, 'copied')")
    run = pair.walbeam.start("--on-conflict", "insert_exists=apply", "--disable-on-error")
    pair.wait_equal("wanted")
    pair.wait_caught_up()
    pair.target.sql(f"insert into {table} values (999, 'local')")
    for step in (
        "insert into {} select n, 'x' from generate_series(1, 450) n",
        f"update {{}} set v = 'y' where {key} < 9".replace("{0}", "{{0}}"),
        f"delete from {{}} where {key} > 440".replace("{0}", "{{0}}"),
        "insert into {} values (999, 'remote')",
    ):
        pair.source.sql(f"{step.format(table)}; {step.format('wanted')}")
        pair.wait_confirmed()
    run.stop()
    for each in (table, "wanted"):
        query = f"select row(x.*)::text from {each} x order by 1"
        assert pair.target.sql(query) == pair.source.sql(query)
    assert pair.target.sql("select table_name, key ->> %s from walbeam.conflicts", [odd]) == [(f"{odd}.{odd}", "999")]


def test_keys_that_compare_by_their_own_rules(pair):
    subscribe(
        pair,
        """create extension citext; create extension btree_gist;
           create collation caseless (provider = icu, locale = '@colStrength=secondary', deterministic = false);
           create table collated (k text collate caseless primary key, n int);
           create table folded (k citext primary key, n int);
           create table scaled (k numeric primary key, n int);
           create table temporal (id int, valid daterange, n int, primary key (id, valid without overlaps));
           create table temporal_whole (like temporal including all); alter table temporal_whole replica identity full;
           create table bare (); alter table bare replica identity full;
           insert into collated select 'key' || n, n from generate_series(1, 9) n;
           insert into folded select * from collated;
           insert into scaled select n, n from generate_series(1, 9) n;
           insert into temporal
               select 1, daterange(date '2020-01-01' + 2 * n, date '2020-01-02' + 2 * n), n from scaled;
           insert into temporal_whole select * from temporal""",
        "--no-copy-data",
    )
    pair.target.sql("update collated set k = upper(k); update folded set k = upper(k); update scaled set k = k * 1.00")
    keyed = ("collated", "folded", "scaled", "temporal", "temporal_whole")
    for table in keyed:
        pair.source.sql(f"update {table} set n = n + 10 where n < 7; delete from {table} where n between 7 and 8")
    pair.source.each(
        "update temporal set valid = daterange(lower(valid), upper(valid) + 1)",
        "insert into bare select from generate_series(1, 5)",
        "delete from bare where ctid = '(0,1)'",
    )
    pair.walbeam.sync()
    for table in keyed:
        assert pair.target.column(f"select n from {table} order by 1") == [9, 11, 12, 13, 14, 15, 16]
    for table in ("collated", "folded", "scaled"):  # an UPDATE brings the publisher's spelling of the key
        updated = f"select k::text from {table} where n > 10 order by n"
        assert pair.target.column(updated) == pair.source.column(updated)
    pair.assert_equal("temporal", "temporal_whole")
    assert pair.target.count("bare") == 4
    assert "delete_missing" not in counters(pair.target)


def test_generated_columns_are_published_or_computed(pair):
    generated = "(id int primary key, v text, size int generated always as (length(v)) stored)"
    pair.source.sql(f"create table sent {generated}; create table own {generated}")
    pair.target.sql(f"create table sent (id int primary key, v text, size int); create table own {generated}")
    pair.publish("for table sent (id, v, size), own")
    churn(pair, ["sent", "own"])


def test_full_identity_changes_one_of_equal_rows_and_uses_an_index(pair):
    pair.both(
        """create table t (a int, b text, c json); alter table t replica identity full;
           insert into t select n / 2, nullif(n / 2 % 5, 0), '{}' from generate_series(2, 20001) n"""
    )
    pair.target.sql(
        """create index partial on t (a) where a > 5; create index expression on t ((a + 1));
           create index brin on t using brin (a); create index usable on t (a, b, (a + 1))"""
    )
    pair.publish()
    pair.walbeam.sync("--no-copy-data")

    def scans():
        pair.target.sql("select pg_stat_force_next_flush()")
        return pair.target.sql(
            """select seq_tup_read, (select idx_scan from pg_stat_user_indexes where indexrelname = 'usable')
               from pg_stat_user_tables where relname = 't'"""
        )[0]

    scans()
    read_before, _ = scans()
    one_of_each = "ctid in (select min(ctid) from t where a {} group by a)"
    for rows in ("= 11", "= 15", "in (21, 22, 23, 24, 26, 27)"):
        pair.source.sql(f"update t set b = 'new' where {one_of_each.format(rows)}")
        pair.walbeam.sync()
    read, probes = scans()
    assert probes >= 8
    assert read == read_before
    pair.assert_equal()


def test_an_insert_that_lacks_a_toast_value_stops_the_stream(pair):
    subscribe(pair, "create table t (id int primary key, body text)", publish="for table t where (id > 100)")
    pair.source.each(f"insert into t select n, {TOASTED} from generate_series(1, 6) n", "update t set id = id + 100")
    result = pair.walbeam.sync(expect=3)
    assert "REPLICA IDENTITY FULL" in result.stderr
    assert pair.target.count("t") == 0


def test_messages_and_ddl_that_carry_no_rows_do_no_harm(each_pair):
    pair = each_pair
    subscribe(pair, "create type mood as enum ('ok'); create table t (id int primary key, m mood)")
    pair.source.each(
        "select pg_logical_emit_message(false, 'prefix', 'at once')",
        "select pg_logical_emit_message(true, 'prefix', repeat('x', 200000))",
        "select pg_current_xact_id()",
        "insert into t values (1, 'ok'); select pg_logical_emit_message(true, 'p', ''); insert into t values (2, 'ok')",
        "create materialized view seen as select * from t; create unique index on seen (id)",
        "insert into t values (3, 'ok'); refresh materialized view concurrently seen",
        "drop materialized view seen; alter table t alter id type bigint; insert into t values (4, 'ok')",
        "vacuum full t",
        "select pg_replication_origin_create('elsewhere'); select pg_replication_origin_session_setup('elsewhere')",
        "insert into t values (5, 'ok')",
        "insert into t select generate_series(6, 3000)",
        "select pg_replication_origin_session_reset()",
    )
    pair.walbeam.sync()
    pair.assert_equal()
    assert pair.target.count("t") == 3000


def test_truncate_follows_the_publication_and_never_cascades(pair):
    subscribe(
        pair,
        """create table a (id serial primary key); create table b (id int primary key references a);
           create table kept (id serial primary key); create table unpublished (id int references a)""",
        publish="for table a, b, kept",
    )
    pair.target.sql("drop table unpublished; create table unpublished as select 1 as id")
    pair.target.sql("select setval('a_id_seq', 50), setval('kept_id_seq', 50)")
    pair.source.each(
        "insert into a values (1); insert into b values (1); insert into kept values (1)",
        "truncate a restart identity cascade; insert into a values (2); truncate kept",
    )
    pair.walbeam.sync()
    pair.assert_equal("a", "b", "kept")
    assert pair.target.sql("select nextval('a_id_seq'), nextval('kept_id_seq'), id from unpublished") == [(1, 51, 1)]
