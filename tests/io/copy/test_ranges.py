"""Tables that are unusual, or that change while their copy waits."""

from contextlib import closing

import psycopg
import pytest

from tests.support.migration import GATE, SMALL_RANGES, shut, wait_ready
from walbeam.io.copy import ranges
from walbeam.io.postgres.catalog import TableName, describe_tables
from walbeam.io.postgres.connections import connect
from walbeam.io.source.publications import published_tables


def test_columns_that_are_altered_while_their_copy_waits_keep_their_values(pair):
    pair.source.sql("create table ahead (id int); insert into ahead values (1)")
    pair.target.sql(f"{GATE}; create table ahead (id int check (gate(1)))")
    names = ["on_target", "replaced", "swapped", "dropped"]
    for name in names:
        pair.both(f"create table {name} (id int, n bigint, m bigint)")
        pair.source.sql(f"insert into {name} select g, 5, 6 from generate_series(1, 500) g")
    pair.publish()

    with shut(pair.target, 1) as waiting:
        run = pair.walbeam.start("--max-sync-workers", "1", "--disable-on-error")
        run.wait_for(waiting)
        pair.target.sql("alter table on_target alter n type float8")
        pair.source.sql("""
            alter table replaced drop n, add n float8 default 7;
            alter table swapped rename n to other; alter table swapped rename m to n;
            alter table swapped rename other to m;
            alter table dropped drop m""")
    wait_ready(pair, run, *names)

    found = [pair.target.sql(f"select distinct n, m from {name}") for name in names]
    assert found == [[(5, 6)], [(7, 6)], [(6, 5)], [(5, None)]]
    assert run.log.count("altered on the publisher since the snapshot") == 3


def test_a_root_is_copied_with_partitions_whose_changes_are_not_sent(old_pair):
    pair = old_pair
    for name in ("scratch", "fetched", "linked", "leaving"):
        pair.both(f"""
            create table {name} (id int) partition by range (id);
            create table {name}_low partition of {name} for values from (0) to (10)""")
    pair.both("""
        create extension file_fdw; create server files foreign data wrapper file_fdw;
        create foreign table linked_high partition of linked default server files options (program 'seq 10 12');
        create unlogged table scratch_high partition of scratch default;
        create table leaving_high partition of leaving for values from (10) to (20)""")
    pair.target.sql("create table fetched_high partition of fetched default")
    pair.source.sql("""
        create foreign table fetched_high partition of fetched default server files options (program 'seq 10 12');
        create unlogged table loose (id int primary key) partition by range (id);
        create table loose_all partition of loose default;
        insert into scratch select generate_series(1, 3000);
        insert into fetched values (1); insert into linked values (1); insert into leaving values (1), (11)""")
    pair.target.sql("create table loose (id int primary key)")
    with pair.source.connect() as reader:  # the detaching waits for it, and is left half done
        reader.execute("select from leaving")
        detaching = pair.source.connect(autocommit=True, options="-c lock_timeout=50")
        with pytest.raises(psycopg.errors.LockNotAvailable):
            detaching.execute("alter table leaving detach partition leaving_high concurrently")
    pair.publish("for all tables with (publish_via_partition_root)")
    pair.target.sql("alter table leaving detach partition leaving_high")

    assert "unlogged or foreign partitions" in pair.walbeam.sync(program=SMALL_RANGES).stderr
    pair.source.sql("insert into scratch values (2); insert into loose values (1)")
    pair.walbeam.sync()

    pair.assert_equal("scratch", "fetched", "linked", "leaving", "leaving_high", "loose")
    pair.walbeam("verify", "scratch", "fetched", "linked", "loose")


def test_a_table_that_needs_the_rows_of_a_later_one_is_tried_again(pair):
    pair.both("create table needy (id int); create table known (id int)")
    pair.source.sql("insert into known select generate_series(1, 1000); insert into needy values (5)")
    pair.target.sql("""
        create function is_known(int) returns bool language sql as 'select $1 in (table public.known)';
        alter table needy add check (is_known(id))""")
    pair.publish()

    assert "now that other tables have been copied" in pair.walbeam.sync("--max-sync-workers", "1").stderr

    pair.assert_equal()


def test_values_that_are_stored_out_of_line_count_towards_the_number_of_ranges(database, monkeypatch):
    monkeypatch.setattr(ranges, "RANGE_PAGES", 100)
    database.sql("""
        create table documents (body text); alter table documents alter body set storage external;
        insert into documents select repeat('x', 4000) from generate_series(1, 500);
        create publication pub for table documents""")

    with closing(connect(database.dsn, "publisher", "test")) as source:
        (table,) = published_tables(source, ["pub"])
        (target,) = describe_tables(source, [TableName("public", "documents")]).values()
        sizes = ranges.measure(source, [table])
        copy = ranges.plan_copy(table, 1, target, sizes, ranges.measure_toast(source, sizes), to_foreign=False)

    assert (copy.pages, copy.ranges) == (4, 3)
