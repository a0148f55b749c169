"""Streams that meet a definition that the target has not followed."""

import re
import urllib.request

# For each stall: what causes it on the publisher, and words of its message.
STALLS = [
    ("alter table t alter price type numeric(8, 4); insert into t values (2, 1.2345)", "would round its values"),
    ("alter table t alter at type timestamp(6); update t set at = '2020-01-01 0:0:0.5'", "widened the column at"),
    ("alter table t add phone text not null default '-'; insert into t values (3)", "lacks the published column phone"),
    ("alter table t rename phone to mobile; insert into t values (4)", "renamed to mobile"),
    (
        "create table p2 partition of p for values in (2); insert into p values (2)",
        "has no partition FOR VALUES IN (2)",
    ),
]


def refusal_with(pair, run, words):
    query = "select last_error from walbeam.subscriptions where position(%s in last_error) > 0"
    return run.wait_for(lambda: pair.target.value(query, [words]), words)


def test_a_stalls_message_has_the_sql_that_ends_it(pair):
    pair.both("""create table t (id int primary key, price numeric(4, 2), at timestamp(0));
        create table p (id int primary key) partition by list (id); create table p1 partition of p for values in (1)""")
    pair.source.sql("create table coarse (v numeric(6, 3)); insert into t values (1, 1)")
    pair.target.sql("create table coarse (v numeric(4, 1))")
    pair.publish("for all tables with (publish_via_partition_root)")
    run = pair.walbeam.start("--metrics-port", 0)
    pair.wait_caught_up()
    pair.source.sql("alter table coarse alter v type numeric(8, 4); insert into coarse values (1.2345)")

    for change, words in STALLS:
        pair.source.sql(change)
        message = refusal_with(pair, run, words)
        assert "goes on by itself" in message and not re.search(r"skip|run again|\.\.\.", message)
        pair.target.each(*re.findall(r"Run on the target: (.*)", message))
        pair.wait_confirmed()

    pair.assert_equal("t", "p")
    assert str(pair.target.value("select v from coarse")) == "1.2"
    run.wait_for_log("public.t may differ on the target")
    assert "rewritten as numeric(8,4)" in pair.walbeam.status()["drifted_tables"]["public.t"]
    port = re.search(r"/health on \S+, port (\d+)", run.log)[1]
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as metrics:
        assert re.search(r'walbeam_table_drifted{.*table="public.t"} 1', metrics.read().decode())
    pair.walbeam("verify", "t")
    run.wait_for(lambda: "public.t" not in pair.walbeam.status()["drifted_tables"])


def test_a_backlog_passes_columns_that_were_renamed_or_dropped_on_both_sides(pair):
    pair.create("create table t (id int primary key, v int, gone int)")
    pair.walbeam.sync()
    pair.source.sql("insert into t values (1, 1, 1)")
    pair.both("alter table t rename v to w; alter table t drop gone")
    pair.source.sql("insert into t values (2, 2)")

    message = pair.walbeam.sync(expect=3).stderr
    assert "run again" in message and "skip" not in message
    pair.target.each(*re.findall(r"Run on the target: (.*)", message))
    pair.walbeam.sync()

    pair.assert_equal()
