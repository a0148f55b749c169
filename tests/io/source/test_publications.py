"""Which tables, rows and columns arrive."""

from contextlib import closing

import pytest

from walbeam.io.postgres.connections import connect
from walbeam.io.source.publications import published_tables, row_filter

LAYOUT = """
    create schema a;  create schema b;
    create table a.root (id int, n int) partition by range (id);
    create table b.middle partition of a.root for values from (0) to (100) partition by range (id);
    create table a.low partition of b.middle for values from (0) to (10);
    create table b.high (gone int, n int, id int);  alter table b.high drop gone;
    alter table b.middle attach partition b.high for values from (10) to (100);
    create table public.rest partition of a.root default;
    create table b.bare (id int) partition by list (id);
    create table a.parent (id int, n int);  create table b.child (more int) inherits (a.parent);
    create table a.computed (id int, twice int generated always as (id * 2) stored);
    create unlogged table a.scratch (id int);  create view a.seen as select 1;
    create materialized view a.kept as select 1;  create table a.empty ()"""
CHOICES = {
    14: [
        "all tables",
        "table a.root",
        "table b.middle",
        "table a.low, b.bare",
        "table a.root, a.low",
        "table b.middle, b.high, rest",
        "table a.parent",
        "table only a.parent, a.computed, a.empty",
    ],
    15: [
        "tables in schema a",
        "tables in schema b",
        "tables in schema b, table a.root",
        "tables in schema a, table only a.parent where (id > 1), b.child where (id > 2)",
        "table a.parent (id) where (n > 1)",
        "table b.high (id) where (id > 20), rest",
    ],
    18: ["table a.computed (id, twice)"],
}


@pytest.mark.parametrize("major", [14, 15, 18])
def test_the_catalogs_are_read_as_the_publisher_reads_them(request, make_server, make_database, major):
    usual = {14: "old_publisher", 18: "publisher"}
    database = make_database(request.getfixturevalue(usual[major]) if major in usual else make_server(major=major))
    database.sql(LAYOUT)
    choices = [choice for since, listed in CHOICES.items() if since <= major for choice in listed]
    settings = ["publish_via_partition_root = false", "publish_via_partition_root = true"]
    settings += ["publish_generated_columns = stored"] * (major >= 18)
    clauses = [f"{choice} with ({setting})" for choice in choices for setting in settings]
    clauses += ["table a.root (id) where (id > 5), a.low where (id > 1) with (publish_via_partition_root)"] * (
        major > 14
    )

    with closing(connect(database.dsn, "publisher", "test")) as source:
        for number, clause in enumerate(clauses):
            database.sql(f"create publication p{number} for {clause}")
            listed = database.column(
                "select to_json(t) from pg_publication_tables t where pubname = %s", [f"p{number}"]
            )
            expected = {f"{row['schemaname']}.{row['tablename']}": row for row in listed}
            found = {table.label: table for table in published_tables(source, [f"p{number}"])}
            assert found.keys() == expected.keys(), clause
            for label, table in found.items() if major > 14 else ():
                condition, columns = expected[label]["rowfilter"], expected[label]["attnames"] or []
                assert row_filter(source, table) == (f"(({condition}))" if condition else "true"), clause
                if major >= 18 or label != "a.computed":  # 15 lists generated columns, but does not send them
                    assert [column.name for column in table.columns] == columns, clause


def test_filters_columns_partitions_and_inheritance_hold_in_the_copy_and_in_the_stream(pair):
    pair.both("""
        create schema whole;  create table whole.t (id int primary key);
        create table ored (id int primary key);  create table lifted (id int primary key);
        create table parent (id int primary key);  create table child (primary key (id)) inherits (parent);
        create table unlisted (primary key (id)) inherits (parent);
        create table by_leaf (id int primary key) partition by list (id);
        create table leaf partition of by_leaf default""")
    pair.source.sql("""
        create table narrow (id int primary key, secret text default 'secret', shown int default 7);
        create table computed (id int primary key, twice int generated always as (id * 2) stored);
        create table by_root (id int primary key) partition by hash (id);
        create table root_0 partition of by_root for values with (modulus 2, remainder 0);
        create table root_1 partition of by_root for values with (modulus 2, remainder 1)""")
    pair.target.sql("""
        create table narrow (shown bigint, own text default 'own', id int primary key);
        create table computed (id int primary key, twice int);
        create table by_root (id int primary key) partition by range (id);
        create table root_low partition of by_root for values from (0) to (5);
        create table root_high partition of by_root default""")
    pair.publish("""
        for table ored where (id % 10 = 1), lifted where (id < 0), narrow (id, shown), only parent, child, by_leaf,
        root_0""")
    pair.publish(
        """for tables in schema whole, table ored where (id % 10 = 2), lifted, computed, by_root where (id % 10 <> 3)
           with (publish_via_partition_root, publish_generated_columns = stored)""",
        name="other",
    )
    pair.walbeam.env["WALBEAM_PUBLICATION"] = "pub,other"
    tables = ["whole.t", "ored", "lifted", "parent", "child", "unlisted", "by_leaf", "narrow", "computed", "by_root"]
    ids = []

    for first in (1, 11):
        ids += range(first, first + 6)
        pair.source.sql(";".join(f"insert into {t} select generate_series({first}, {first + 5})" for t in tables))
        pair.walbeam.sync()

        pair.assert_equal("whole.t", "lifted", "child", "by_leaf", "computed")
        assert pair.target.column("select id from ored order by 1") == [n for n in ids if n % 10 in (1, 2)]
        assert pair.target.column("select id from by_root order by 1") == [n for n in ids if n % 10 != 3]
        assert pair.target.sql("select * from narrow order by id") == [(7, "own", n) for n in ids]
        assert (pair.target.count("only parent"), pair.target.count("unlisted")) == (len(ids), 0)


def test_row_security_fails_the_copy_instead_of_hiding_rows(pair):
    pair.create("create table t (id int primary key)")
    pair.source.sql("""
        insert into t values (1), (2);  alter table t enable row level security;  create policy one on t using (id = 1);
        create role reader replication login password 'reader-secret';  grant select on t to reader""")
    pair.walbeam.env["WALBEAM_SOURCE"] = pair.source.dsn_with(user="reader", password="reader-secret")

    refused = pair.walbeam.sync(expect=None)
    assert refused.returncode in (2, 3) and "security" in refused.stderr and pair.target.count("t") == 0

    pair.source.sql("alter role reader bypassrls")
    pair.walbeam.sync()
    pair.assert_equal()
