"""Changes of definition that send no rows."""

from contextlib import closing

from walbeam.io.postgres.connections import connect
from walbeam.io.state.store import Store
from walbeam.io.verify.drift import drifted_tables

PLAIN = "create table {0} (id int primary key, v int, w int)"
PARTITIONED = """create table {0} (id int primary key, v int, w int) partition by range (id);
    create table {0}_low partition of {0} for values from (0) to (3);
    create table {0}_high partition of {0} for values from (3) to (10)"""
# For each table: what is done to it on the publisher, and the words that must report it, if any.
PLAIN_CASES = {
    "doubled": (["alter table doubled alter v type int using v * 2"], "column v was altered, and the table rewritten"),
    "hidden": (
        [
            "alter table hidden alter v type int using 0",
            "alter table hidden alter v set not null",
            "vacuum full hidden",
        ],
        "table rewritten",
    ),
    "retyped": (["alter table retyped alter v type bigint"], "column v was rewritten as bigint"),
    "slimmer": (["alter table slimmer drop w"], "column w was dropped"),
    "replaced": (["alter table replaced drop w", "alter table replaced add w int"], "column w was dropped"),
    "swapped": (
        ["alter table swapped rename v to x; alter table swapped rename w to v; alter table swapped rename x to w"],
        "another column has taken the name",
    ),
    "filled": (["alter table filled add r float8 default random()"], "column r was added and filled"),
    "vacuumed": (["vacuum full vacuumed"], None),
    "clustered": (["alter table clustered alter v set not null", "cluster clustered using clustered_pkey"], None),
    "truncated": (["truncate truncated", "insert into truncated values (1, 1, 1)"], None),
    "indexed": (["create index on indexed (v)", "alter table indexed alter v set default 3"], None),
}
ROOT_CASES = {
    "dropped": (["drop table dropped_low"], "partition public.dropped_low was dropped or detached"),
    "attached": (
        [
            "create table full_one (like attached); insert into full_one values (11, 1, 1)",
            "alter table attached attach partition full_one default",
        ],
        "partition public.full_one was attached with rows",
    ),
    "grown": (["create table grown_more partition of grown default; insert into grown values (11, 1, 1)"], None),
    "prepared": (
        [
            "create table empty_one (like prepared)",
            "alter table prepared attach partition empty_one default",
            "insert into prepared values (11, 1, 1)",
        ],
        None,
    ),
}


def drift(pair):
    with (
        closing(connect(pair.source.dsn, "publisher", "test")) as source,
        closing(connect(pair.target.dsn, "target", "test")) as target,
    ):
        return drifted_tables(source, Store(target, pair.name))


def test_changes_that_send_no_rows_are_told_from_those_that_change_none(each_pair):
    pair, cases = each_pair, PLAIN_CASES | ROOT_CASES
    pair.both(";".join([*map(PLAIN.format, PLAIN_CASES), *map(PARTITIONED.format, ROOT_CASES)]))
    pair.target.sql("create table g partition of grown default; create table p partition of prepared default")
    pair.publish(f"for table {', '.join(cases)} with (publish_via_partition_root)")
    pair.source.sql(";".join(f"insert into {t} select n, n, -n from generate_series(1, 5) n" for t in cases))
    pair.walbeam.sync()
    assert drift(pair) == {}

    pair.source.each(*(statement for statements, _ in cases.values() for statement in statements))
    found = drift(pair)
    expected = {f"public.{table}": words for table, (_, words) in cases.items() if words}
    assert found.keys() == expected.keys()
    assert all(words in found[label] for label, words in expected.items()), found

    log = pair.walbeam.sync().stderr
    assert all(f"{label} may differ on the target" in log for label in expected)
    assert drift(pair) == found
