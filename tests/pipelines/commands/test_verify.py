"""What `verify` calls equal and what it calls different, with nothing being written meanwhile."""

import re

import pytest


def findings(stdout):
    """The lines about each table that differs or was not compared."""
    blocks = re.findall(r"^(\S.*?) ((?:differs|was not compared): .*(?:\n  .*)*)", stdout, re.MULTILINE)
    return {table: [" ".join(line.split()) for line in block.splitlines()] for table, block in blocks}


def test_names_the_keys_in_tables_of_every_shape(pair):
    pair.both("""
        create table plain (id int primary key, v text);
        create table "Odd ""name" ("a b" text, t int, element json, primary key ("a b", t));
        create table keyless (p point, j json);
        create table nothing ();
        create table parent (id int primary key);
        create table child (v int) inherits (parent);
        create table chosen (id int primary key, v int, secret text);
        create table swapped (id int primary key, v int)""")
    pair.source.sql("""
        create table parted (id int primary key, v int) partition by range (id);
        create table low partition of parted for values from (0) to (50);
        create table high partition of parted for values from (50) to (1000);
        insert into plain select g, nullif(g, 7)::text from generate_series(1, 100) g;
        insert into "Odd ""name" values (E'line\\nbreak', 1, '{"a": 1}');
        insert into keyless select '(1,2)', '[]' from generate_series(1, 4);
        insert into nothing select from generate_series(1, 3);
        insert into parent values (1); insert into child values (1, 1);
        insert into chosen select g, g, 'hidden' from generate_series(1, 20) g;
        insert into swapped values (1, 2), (2, 1);
        insert into parted select g, g from generate_series(1, 99) g""")
    pair.target.sql("""
        create table parted (v int, note text default 'mine', id int primary key) partition by hash (id);
        create table even partition of parted for values with (modulus 2, remainder 0);
        create table odd partition of parted for values with (modulus 2, remainder 1)""")
    pair.publish("""for table plain, "Odd ""name", keyless, nothing, parent, swapped, parted,
        chosen (id, v) where (id > 10) with (publish_via_partition_root)""")
    pair.walbeam.sync()
    pair.target.sql("update chosen set secret = 'only here'")
    assert "9 equal (221 rows)." in pair.walbeam("verify").stdout

    pair.target.sql("""
        update plain set v = '' where id = 7; delete from plain where id = 20; insert into plain values (200);
        update "Odd ""name" set element = '{"a":  1}';
        delete from keyless where ctid in (select ctid from keyless limit 2);
        insert into nothing default values;
        update child set v = 2;
        insert into chosen values (3, 3);
        update swapped set v = id;
        update parted set v = 0 where id = 60""")
    found = findings(pair.walbeam("verify", expect=4).stdout)
    assert found["public.plain"][0] == "differs: 100 rows on the publisher, 100 on the target."
    assert {table: lines[1:] for table, lines in found.items()} == {
        "public.plain": ["changed (id)=(7)", "missing (id)=(20)", "extra (id)=(200)"],
        'public.Odd "name': ['changed (a b, t)=("line\\nbreak",1)'],
        "public.keyless": ['missing ("(1,2)",[]), 2 times'],
        "public.nothing": ["extra ()"],
        "public.child": ["missing (1,1)", "extra (1,2)"],
        "public.chosen": ["extra (id)=(3)"],
        "public.swapped": ["changed (id)=(1)", "changed (id)=(2)"],
        "public.parted": ["changed (id)=(60)"],
    }
    assert list(findings(pair.walbeam("verify", "PARENT", "public.swapped", expect=4).stdout)) == ["public.swapped"]
    assert "no table nope" in pair.walbeam("verify", "nope", expect=2).stderr


# The publisher's type, the target's, a value, and another that is close to it.
CONVERSIONS = [
    ("int", "bigint", "1", "4294967296"),
    ("int", "numeric(12,2)", "5", "5.01"),
    ("numeric(6,2)", "numeric(12,5)", "1.50", "1.50001"),
    ("numeric", "numeric", "1.0", "1.00"),
    ("numeric(6,2)[]", "numeric(9,4)[]", "{{1.5,NULL}}", "{1.5,NULL}"),
    ("int[]", "bigint[]", "[2:3]={1,2}", "{1,2}"),
    ("real", "float8", "0.1", "0.10000000149011612"),
    ("float8", "float8", "0", "-0"),
    ("float8", "numeric", "1e21", "1"),
    ("varchar(9)", "text", "é ", "é"),
    ("char(3)", "char(6)", "ab", "ab c"),
    ("char(3)", "text", "ab", "ab"),
    ("bool", "text", "true", "true"),
    ("text", "uuid", "A0EEBC999C0B4EF8BB6D6BB9BD380A11", "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a12"),
    ('text collate "POSIX"', 'text collate "C"', "Grüße", "grüße"),
    ("json", "jsonb", '{"b":1,  "a":2}', '{"a":2}'),
    ("jsonb", "jsonb", '{"é": [1, {}], "ab": null}', '{"é": [1, []], "ab": null}'),
    ("timestamptz", "timestamptz", "2020-06-01 12:00+02", "2020-06-01 12:00:00.000001+02"),
    ("timestamptz[]", "timestamptz[]", '{"2020-06-01 12:00+02"}', "{}"),
    ("timestamp", "timestamptz", "2020-06-01 12:00", "2020-06-01 12:00+00"),
    ("timestamptz", "timestamp", "2020-06-01 12:00+00", "2020-06-01 12:00"),
    ("text", "timestamptz", "2020-06-01 12:00", "2020-06-01 12:00+00"),
    ("date", "timestamp", "2020-06-01", "2020-06-01 00:00:01"),
    ("interval", "interval", "1 day", "24 hours"),
    ("bytea", "bytea", "\\x00ff", "\\x00"),
    ("xml", "xml", "<a>é</a>", "<a>e</a>"),
    ("mood", "text", "glad", "sad"),
    ("price", "numeric(9,3)", "2.5", "2.501"),
]


@pytest.mark.parametrize("encoding", ["UTF8", "LATIN1"])
def test_sees_through_types_versions_and_settings(make_pair, make_database, old_publisher, encoding):
    pair = make_pair(make_database(old_publisher, f"template template0 encoding '{encoding}' locale 'C'"))
    for database, zone, style in ((pair.source, "Asia/Tokyo", "German"), (pair.target, "America/Lima", "SQL")):
        for setting in (f"timezone = '{zone}'", f"datestyle = '{style}'", "extra_float_digits = -5"):
            database.sql(f"alter database {database.name} set {setting}")
    pair.source.sql("create type mood as enum ('glad'); create domain price as numeric(5,1)")
    for number, (sent, stored, value, _) in enumerate(CONVERSIONS):
        pair.source.sql(f"create table t{number} (id int primary key, v {sent})")
        pair.source.sql(f"insert into t{number} values (1, %s), (2, null)", [value])
        pair.target.sql(f"create table t{number} (v {stored}, id bigint primary key)")
    pair.publish()
    pair.walbeam.sync()
    pair.walbeam("verify")

    for number, (*_, other) in enumerate(CONVERSIONS):
        pair.target.sql(f"update t{number} set v = %s where id = 1", [other])
    found = findings(pair.walbeam("verify", expect=4).stdout)
    listed = {case: found.get(f"public.t{number}", [])[1:] for number, case in enumerate(CONVERSIONS)}
    assert listed == {case: ["changed (id)=(1)"] for case in CONVERSIONS}


@pytest.mark.parametrize("runner", ["direct", "spark"])
def test_narrows_down_large_tables(pair, runner):
    pair.both("""
        create table few (id int primary key, v text) with (fillfactor = 10);
        create table many (id int primary key, v int);
        create table twins (v int);
        insert into few select g, repeat('x', 150) from generate_series(1, 30000) g;
        insert into many select g, g from generate_series(1, 30000) g;
        insert into twins select 1 from generate_series(1, 30000)""")
    assert pair.source.value("select pg_relation_size('few') / 8192") > 1.5 * 4096, "it should take two ranges"
    pair.publish()
    pair.walbeam.sync("--no-copy-data")
    pair.target.sql("""
        update few set v = 'y' where id = 1; delete from few where id = 30000;
        update many set v = 0;
        insert into twins values (1)""")
    found = findings(pair.walbeam("verify", "--runner", runner, "--max-keys", "3", expect=4).stdout)
    assert found["public.few"] == [
        "differs: 30,000 rows on the publisher, 29,999 on the target.",
        "changed (id)=(1)",
        "missing (id)=(30000)",
    ]
    assert [line.split()[0] for line in found["public.many"][1:]] == ["changed"] * 3 + ["and"]
    assert found["public.twins"][1:] == ["extra (1)"]


def test_tables_that_cannot_be_compared_are_never_equal(pair):
    pair.create("create table good (id int); create table again (id int); create table gone (id int, v int)")
    pair.walbeam.sync()
    pair.walbeam("resync", "again")
    pair.both("create table late (id int)")
    result = pair.walbeam("verify", expect=2)
    assert "2 equal (0 rows), 2 not compared" in result.stdout
    assert {table: "not ready" in lines[0] for table, lines in findings(result.stdout).items()} == {
        "public.again": True,
        "public.late": True,
    }

    pair.target.sql("alter table gone drop column v; drop table good")
    found = findings(pair.walbeam("verify", expect=4).stdout)
    assert found["public.gone"] == ["differs: the target lacks the column v."]
    assert found["public.good"] == ["differs: the target has no table public.good."]

    pair.source.sql("insert into good values (1)")
    assert "copies no table" in pair.walbeam("verify", expect=2).stderr


def test_partitions_and_names_that_the_target_has_not_followed_are_differences(pair):
    tree = """create table {0} (id int primary key) partition by list (id);
        create table {0}_a partition of {0} for values in (1); create table {0}_b partition of {0} for values in (2)"""
    roots = ("dropped", "detached", "grown", "whole")
    pair.create(";".join(map(tree.format, roots)) + "; create table old (id int primary key)")
    pair.source.sql(";".join(f"insert into {name} values (1), (2)" for name in (*roots, "old")))
    pair.source.sql("create table grown_c partition of grown default; insert into grown values (3)")
    pair.target.sql("create table grown_c (id int primary key)")
    pair.walbeam.sync()
    pair.source.sql("drop table dropped_a; alter table detached detach partition detached_a")
    pair.source.sql("alter table old rename to new")

    assert "2 equal (2 rows)." in pair.walbeam("verify", "whole").stdout
    assert list(findings(pair.walbeam("verify", "dropped", expect=4).stdout)) == ["public.dropped"]
    found = findings(pair.walbeam("verify", expect=4).stdout)
    assert list(found) == ["public.detached", "public.dropped", "public.grown", "public.new"]
    pair.target.each(*(lines[1].removeprefix("Run on the target: ") for lines in found.values()))
    pair.walbeam("verify")
    pair.assert_equal()


def test_an_unlogged_partition_and_a_users_cast_make_no_difference(pair):
    pair.both("""create table t (id int primary key) partition by list (id); create table kept partition of t default;
        create unlogged table cache partition of t for values in (1, 2)""")
    pair.source.sql("""create table c (j text, n text);
        create function quoted(text) returns jsonb return to_jsonb($1);
        create cast (text as jsonb) with function quoted;
        create function never(text) returns date return date 'infinity'; create cast (text as date) with function never;
        insert into t values (3); insert into c values ('{"a":1}', '2020-01-02')""")
    pair.target.sql(
        """create table c (j jsonb, n date); insert into c values ('{"a":1}', '2020-01-02');
        insert into t values (3)"""
    )
    pair.publish("for table t, c with (publish_via_partition_root)")
    pair.walbeam.sync("--no-copy-data")
    pair.source.sql("insert into t values (1)")
    pair.target.sql("insert into t values (2)")

    assert "2 equal (2 rows)." in pair.walbeam("verify").stdout


def test_entries_that_two_encodings_sort_differently_make_no_difference(make_pair, make_database, publisher):
    pair = make_pair(make_database(publisher, "template template0 encoding 'LATIN1' locale 'C'"))
    pair.create("""create extension hstore; create domain tags as hstore; create domain docs as jsonb[];
        create type bundle as (n int, t tags, j jsonb);
        create table t (id int primary key, h hstore, a tags[], d docs, b bundle, bs bundle[], v tsvector)""")
    # In LATIN1 "é" is shorter than "ab", and in UTF8 it is as long and sorts after it.
    pairs, document = "'é=>1, ab=>NULL'", """'{"é": 1, "ab": 2}'"""
    bundle = f"row(1, {pairs}, {document})::bundle"
    values = f"{pairs}, array[{pairs}::tags, null], array[{document}::jsonb], {bundle}, array[{bundle}], 'é:1A ab'"
    writer = pair.source.connect(autocommit=True, client_encoding="UTF8")
    writer.execute(f"insert into t select id, {values} from generate_series(1, 6) id; insert into t values (7)")
    pair.walbeam.sync()
    pair.walbeam("verify")

    changes = ["h = h || 'ab=>x'", "a = a[:1]", "d = '{}'", "b.j = '{}'", "bs[1].t = ''", "v = strip(v)", "h = ''"]
    pair.target.each(*(f"update t set {change} where id = {number}" for number, change in enumerate(changes, 1)))
    found = findings(pair.walbeam("verify", expect=4).stdout)
    assert found["public.t"][1:] == [f"changed (id)=({number})" for number in range(1, 8)]


@pytest.mark.parametrize(
    ("encoding", "sent", "stored", "shown"),
    [("EUC_JP", "adf0", "a2e2", r"\xad"), ("SQL_ASCII", "e9", "e8", r"\xe9"), ("WIN1252", "81", "8d", r"\x81")],
)
def test_equal_encodings_are_compared_by_their_bytes(
    make_pair, make_database, publisher, target_server, encoding, sent, stored, shown
):
    options = f"template template0 encoding '{encoding}' locale 'C'"
    pair = make_pair(make_database(publisher, options), make_database(target_server, options))
    pair.create("create table t (k text primary key)")
    for database, key in ((pair.source, sent), (pair.target, stored)):
        database.sql(rf"insert into t values (convert_from('\x{key}', '{encoding}'))")
    pair.walbeam.sync("--no-copy-data")

    lines = findings(pair.walbeam("verify", expect=4).stdout)["public.t"][1:]
    assert sorted(line.split()[0] for line in lines) == ["extra", "missing"]
    assert any(line.startswith("missing") and shown in line for line in lines)
