"""Definitions that change while the stream runs, or that do not fit between the sides."""

from tests.support.replication import rows_from, skip_next_refusal
from tests.support.roles import act_as


def test_identities_columns_and_types_change_under_a_backlog(each_pair):
    pair = each_pair
    pair.source.sql("create table t (id int primary key, v text, code int not null default 0, old text)")
    pair.target.sql("create table t (id int primary key, v text, code int unique, old text, added text)")
    pair.source.sql("create sequence codes; alter table t alter code set default nextval('codes'), add unique (code)")
    pair.publish()
    run = pair.walbeam.start("--no-copy-data", "--disable-on-error")
    pair.wait_streaming()
    definitions = [
        "replica identity using index t_code_key",
        "replica identity full",
        "drop old",
        "add added text",
        "replica identity default",
        "alter id type bigint",
    ]
    holder = pair.target.connect()
    holder.execute("lock t")
    for number, definition in enumerate(definitions):
        first = 10 * number
        pair.source.each(
            f"{rows_from(first, count=9)}; alter table t {definition}; update t set v = v || id where id >= {first}",
            f"update t set id = -id - 1, code = -code where id = {first}; delete from t where id = {first + 1}",
        )
    holder.close()
    pair.wait_confirmed()
    pair.assert_equal()
    assert "needs the text format" in run.stop().stderr


def test_rows_move_between_partitions_of_different_layouts(pair):
    layout = """
        create table {0} (id int primary key, v text) partition by range (id);
        create table {0}_low (v text, id int not null);
        alter table {0} attach partition {0}_low for values from (minvalue) to ({1});
        create table {0}_high partition of {0} default"""
    pair.source.each(layout.format("by_root", 10), layout.format("by_leaf", 10))
    pair.target.each(layout.format("by_root", 105), layout.format("by_leaf", 10))
    pair.publish("for table by_root with (publish_via_partition_root)")
    pair.publish("for table by_leaf", "leaves")
    pair.walbeam.start("--no-copy-data", "--disable-on-error", "--publication", "pub,leaves")
    pair.wait_streaming()
    for step in (
        rows_from(1, "{}", 20),
        "update {} set id = id + 95 where id > 4",
        "update {} set id = 0 where id = 115",
    ):
        pair.source.each(step.format("by_root"), step.format("by_leaf"))
        pair.wait_confirmed()
        pair.assert_equal()


def test_what_does_not_fit_is_refused_with_the_fix_and_applied_once_mended(pair):
    pair.create("create table t (id int primary key, v text); create table loose (id int primary key, v text)")
    run = pair.walbeam.start("--no-copy-data")
    pair.wait_streaming()
    pair.target.sql("alter table loose drop constraint loose_pkey, add primary key (id, v)")
    steps = [
        (
            f"{rows_from(1, 'loose', 5)}; delete from loose where id < 5",
            "Add such an index",
            "create unique index on loose (id)",
        ),
        ("alter table t add a int; insert into t values (1, '', 1)", "ADD COLUMN", "alter table t add a int"),
    ]
    for change, advice, mend in steps:
        pair.source.sql(change)
        run.wait_for_log(advice)
        pair.target.sql(mend)
        pair.wait_confirmed()
        pair.assert_equal()
    pair.target.sql("create table own (id int references t)")
    pair.source.sql("truncate t")
    assert "refuses a TRUNCATE" in skip_next_refusal(pair, run)
    assert pair.target.count("t") == 1


def test_a_missing_grant_or_row_security_stops_the_stream(pair):
    pair.create("create table t (id int primary key, v text)")
    act_as(pair, "mover")
    pair.source.sql("alter role mover superuser")
    pair.target.sql(
        f"""grant create on database {pair.target.name} to mover; grant all on t to mover;
            grant set on parameter session_replication_role to mover;
            grant execute on all functions in schema pg_catalog to mover"""
    )
    run = pair.walbeam.start("--no-copy-data")
    pair.wait_streaming()
    steps = [
        ("revoke insert on t from mover", rows_from(1, count=9), "permission denied", "grant insert on t to mover"),
        (
            "alter table t enable row level security",
            "delete from t",
            "row-level security",
            "alter role mover bypassrls",
        ),
    ]
    for hindrance, change, cause, mend in steps:
        pair.target.sql(hindrance)
        pair.source.sql(change)
        run.wait_for_log(cause)
        pair.target.sql(mend)
        pair.wait_equal()
    assert "Conflict" not in run.stop().stderr
