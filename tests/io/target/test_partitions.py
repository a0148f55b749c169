"""A statement locks only the partitions that it changes."""

import pytest

RANGES = """partition by range (id);
    create table {0}_low partition of {0} for values from (0) to (700);
    create table {0}_locked partition of {0} for values from (700) to (800);
    create table {0}_high partition of {0} for values from (800) to (9000)"""
LISTS = """partition by list (region);
    create table {0}_locked partition of {0} for values in ('far');
    create table {0}_near partition of {0} for values in ('a"\\', 'b', null) partition by hash (id);
    create table {0}_0 partition of {0}_near for values with (modulus 2, remainder 0);
    create table {0}_1 partition of {0}_near for values with (modulus 2, remainder 1)"""
DAYS = """partition by range (day);
    create table {0}_locked partition of {0} for values from (minvalue) to ('2020-01-01');
    create table {0}_new partition of {0} for values from ('2020-01-01') to (maxvalue)"""
FULL = "alter table {0} replica identity full"
# The target's layout, the identity, and what else the target has.
SHAPES = {
    "ranged": (RANGES, "alter table {0} add primary key (id)", ""),
    "listed": (LISTS, "alter table {0} add primary key (region, id)", "create index on {0} (region)"),
    "dated": (DAYS, "alter table {0} add primary key (id, day)", ""),
    "whole": (LISTS, FULL, "create index on {0} (id)"),
    "bare": (RANGES, FULL, ""),
}


@pytest.mark.parametrize("array", ["", ", a int[]"], ids=["binary", "text"])
def test_changes_arrive_while_another_partition_is_locked(pair, array):
    for table, (layout, identity, extra) in SHAPES.items():
        create = f"create table {table} (id int, region varchar(9), day timestamptz(3), v int{array})"
        pair.source.sql(f"{create}; {identity}".format(table))
        pair.target.sql(f"{create} {layout}; {identity}; {extra}".format(table))
    pair.publish()
    run = pair.walbeam.start("--no-copy-data", "--disable-on-error", "--streaming=off")
    pair.wait_streaming()
    errors_before = pair.target.server.log().count("ERROR:")
    other = pair.target.connect()
    other.execute("lock " + ", ".join(f"{table}_locked" for table in SHAPES))
    steps = (
        """insert into {0} select n, (array['a"\\', 'b'])[n % 2 + 1], timestamptz '2021-01-01' + n * interval '1 h', 0
           from generate_series(1, 1500) n where n not between 700 and 799""",
        "update whole set region = null where id < 20",
        "update {0} set v = 1",
        "update {0} set id = id + 2000 where id between 690 and 810",
        "delete from {0} where id % 3 = 0",
    )
    for step in steps:
        pair.source.sql(";".join(step.format(table) for table in SHAPES))
        pair.wait_confirmed()
    for table in SHAPES:
        pair.source.sql(f"update {table} set v = 2 where id = 1; delete from {table} where id = 2")
        pair.wait_confirmed()
    other.rollback()
    assert pair.target.server.log().count("ERROR:") == errors_before, pair.target.server.log()[-2000:]
    pair.target.sql("delete from ranged where id < 100; delete from whole where id < 100")
    other.execute("lock ranged_locked, whole_locked")
    pair.source.sql("delete from ranged where id < 200; delete from whole where id < 200")
    pair.wait_confirmed()
    other.rollback()
    run.stop()
    pair.assert_equal()
