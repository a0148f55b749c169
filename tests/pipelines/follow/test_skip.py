"""`walbeam skip` passes over exactly one transaction."""

import re

from tests.support.replication import (
    counters,
    prepare,
    prepared_count,
    rows_from,
    skip_next_refusal,
    subscribe,
)

TABLE = "create table t (id int primary key, v text)"


def test_a_running_subscription_skips_each_kind_of_transaction(pair):
    subscribe(pair, TABLE, "--two-phase")
    pair.target.sql("alter table t add check (id % 10000 <> 2)")
    run = pair.walbeam.start()
    for number, (count, prepared) in enumerate([(3, False), (2000, False), (3, True), (2000, True)], 1):
        refused = rows_from(10000 * number, count=count)
        pair.source.sql(f"insert into t values ({-2 * number}, 'before')")
        if prepared:
            prepare(pair.source, refused, "a")
        pair.source.each(
            "commit prepared 'a'" if prepared else refused, f"insert into t values ({-2 * number - 1}, '')"
        )
        assert "check constraint" in skip_next_refusal(pair, run)
    pair.wait_confirmed()
    assert pair.target.column("select id from t order by 1") == list(range(-9, -1))
    assert prepared_count(pair.target) == 0
    assert counters(pair.target)["apply_error"] >= 4
    pair.target.wait_for("select skip_lsn is null and last_error is null from walbeam.subscriptions")


def test_a_stopped_subscription_skips_once_and_keeps_the_tables_definition(each_pair):
    pair = each_pair
    subscribe(pair, TABLE)
    pair.source.each(
        "insert into t values (0, 'before')",
        f"alter table t add extra int; {rows_from(1)}; alter table t drop extra; {rows_from(5000)}",
        "insert into t values (-1, 'after')",
    )
    result = pair.walbeam("run", "--disable-on-error", expect=3)
    assert "lacks the published column extra" in result.stderr
    assert pair.target.column("select v from t") == ["before"]
    (lsn,) = re.findall(r"finishes at (\w+/\w+)", result.stderr)
    pair.walbeam("skip", lsn.lower())
    pair.walbeam.sync()
    assert pair.target.column("select v from t order by id") == ["after", "before"]
    assert "already applied" in pair.walbeam("skip", lsn, expect=2).stderr


def test_a_skip_that_fits_no_transaction_spills_warns_and_clears(pair):
    subscribe(pair, TABLE)
    pair.source.sql(rows_from(1))
    pair.walbeam("skip", pair.source.value("select (pg_current_wal_lsn() - 1)::text"))
    assert "none was skipped" in pair.walbeam.sync().stderr
    pair.assert_equal()
    assert pair.target.value("select skip_lsn from walbeam.subscriptions") is None
    assert (counters(pair.target)["nstream_file"], counters(pair.target).get("nstream_writer", 0)) == (1, 0)


def test_refusals_in_a_row_are_skipped_one_by_one(pair):
    subscribe(pair, TABLE)
    pair.target.sql(rows_from(1, count=2))
    pair.source.each(
        rows_from(1, count=1),
        rows_from(2, count=1),
        "alter table t add extra int; insert into t values (3, '', 0); alter table t drop extra",
        "insert into t values (4, 'after')",
    )
    run = pair.walbeam.start()
    for cause in ("id=1", "id=2", "column extra"):
        assert cause in skip_next_refusal(pair, run)
    pair.wait_confirmed()
    assert pair.target.column("select id from t order by 1") == [1, 2, 4]
