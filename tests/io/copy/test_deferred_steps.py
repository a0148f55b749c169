"""What is built after a copy: indexes side by side, foreign keys, and statistics."""

import sys

from tests.support.migration import shut, use_pg_dump
from walbeam.io.copy.index_steps import split_index

SCHEMA = """
    create function held(int) returns int immutable language sql
        as 'select pg_catalog.pg_advisory_xact_lock_shared(1); select $1';
    create table "Odd; table" (
        id int, "a ""b" int not null, c int, d text,
        constraint "key; one" primary key (id) include (c) with (fillfactor = 70),
        unique nulls not distinct (c, "a ""b") deferrable initially deferred);
    create unique index identity on "Odd; table" ("a ""b");
    alter table "Odd; table" replica identity using index identity, cluster on "key; one";
    create index on "Odd; table" (d) where d <> ';''';
    comment on constraint "key; one" on "Odd; table" is 'kept';
    create table child (id int primary key, parent int references "Odd; table", other int references child);
    create index on child (parent);
    create index on child (held(id));
    create index on child (held(parent));
    create table root (id int primary key, n int) partition by range (id);
    create table low partition of root for values from (0) to (100);
    create table high partition of root default;
    create index on root (n);
    insert into "Odd; table" select g, g, g, g from generate_series(1, 2000) g;
    insert into child select g, g, 1 from generate_series(1, 2000) g;
    insert into root select g, g from generate_series(1, 200) g"""
DEFINITIONS = """
    select concat(pg_get_indexdef(indexrelid), indisvalid, indisreplident, indisclustered, indimmediate)
    from pg_index join pg_class c on c.oid = indrelid where relnamespace = 'public'::regnamespace
    union all select concat(conname, pg_get_constraintdef(oid), obj_description(oid, 'pg_constraint'), conislocal)
    from pg_constraint where connamespace = 'public'::regnamespace and contype <> 'n' order by 1"""
ALL_TABLES_ARE_LARGE = (
    sys.executable,
    "-c",
    "import walbeam.cli, walbeam.io.copy.validation as v; v.LEAST_PAGES = 1; walbeam.cli.main()",
)


def test_indexes_are_built_side_by_side_and_every_table_gets_statistics(pair):
    use_pg_dump(pair)
    pair.source.sql(SCHEMA)
    pair.publish()

    with shut(pair.target, 1) as waiting:
        run = pair.walbeam.start("--copy-schema", "--until", "now", program=ALL_TABLES_ARE_LARGE)
        run.wait_for(lambda: len(waiting()) == 2, "two indexes of one table to be built at once")
    run.wait()

    pair.assert_equal()
    assert pair.target.column(DEFINITIONS) == pair.source.column(DEFINITIONS)
    analyzed = pair.target.column("select tablename from pg_stats where schemaname = 'public' and attname = 'id'")
    assert sorted(analyzed) == ["Odd; table", "child", "high", "low", "root"]
    assert pair.target.value("select relallvisible > 0 from pg_class where relname = 'child'")


def test_a_key_that_an_ordinary_index_cannot_become_is_left_whole():
    assert not split_index("ALTER TABLE public.root\n    ADD CONSTRAINT k PRIMARY KEY (id);")
    assert not split_index("ALTER TABLE ONLY public.t\n    ADD CONSTRAINT k PRIMARY KEY (id, during WITHOUT OVERLAPS);")
    assert not split_index("ALTER TABLE ONLY public.t\n    ADD CONSTRAINT k EXCLUDE USING gist (during WITH &&);")
