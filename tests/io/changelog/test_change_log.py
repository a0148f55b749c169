import random
import stat
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

import walbeam
from tests.support import wait_for
from tests.support.library import TOASTED, assert_rebuilds, following, log_files, read_log, sync
from tests.support.pair import PUBLICATION
from walbeam.io.arrow import slices
from walbeam.io.changelog import table_files
from walbeam.io.changelog.directory import table_folder
from walbeam.pipelines.run import change_log as exporter
from walbeam.protocol.lsn import format_lsn, parse_lsn
from walbeam.transforms import copy_rows

TABLE = "create table t (id int primary key, n int, body text)"
COLUMNS = ["id", "n", "body"]
# The command, with small copy ranges and an exporter that is always busy, so that a kill can hit any stage.
HASTY = """
import walbeam.cli, walbeam.io.copy.ranges, walbeam.pipelines.run.change_log as exporter
walbeam.io.copy.ranges.RANGE_PAGES, exporter.LONGEST_WAIT_S, exporter.POLL_S = 8, 0, 0.01
walbeam.cli.main()"""


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log"


def insert(first, count):
    return f"insert into t select id, 0, 'row' from generate_series({first}, {first + count - 1}) id"


def test_records_say_what_happened(pair, log):
    pair.create(TABLE)
    pair.source.sql(f"insert into t values (1, 0, {TOASTED})")
    pair.walbeam.sync("--change-log", log)
    before = parse_lsn(pair.source.lsn())
    xid = pair.source.value("""
        insert into t values (2, 0, null); update t set n = 1 where id = 1; update t set id = 3 where id = 2;
        delete from t where id = 3; truncate t; select txid_current()""")
    after = parse_lsn(pair.source.lsn())
    pair.walbeam.sync()  # goes on with the stored directory

    records = read_log(log)
    assert [(r["_op"], r["_order"], r["id"], r["_unchanged"], r["_old"] and r["_old"]["id"]) for r in records] == [
        ("snapshot", -2, None, [], None),
        ("copy", -1, 1, [], None),
        ("insert", 0, 2, [], None),
        ("update", 1, 1, ["body"], None),
        ("update", 2, 3, [], 2),
        ("delete", 3, 3, [], 3),
        ("truncate", 4, None, [], None),
    ]
    assert [record["_xid"] for record in records] == [None] * 2 + [xid] * 5
    for record in records[2:]:
        assert before < record["_lsn"] < after
        assert abs(record["_commit_time"] - datetime.now(UTC)) < timedelta(minutes=5)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (log, *log.rglob("*"))} == {0o700, 0o600}
    assert pair.target.count("walbeam.outbox") == pair.target.count("walbeam.outbox_files") == 0


@pytest.mark.parametrize(
    "choices",
    [{"streaming": "off"}, {"streaming": "on", "spill_after": 0}, {"writers": 3}, {"two_phase": True}],
    ids=["whole", "spilled", "writers", "two-phase"],
)
def test_each_route_logs_committed_changes_once(pair, log, choices):
    pair.create(TABLE)
    sync(pair, change_log=log, **choices)
    with following(pair, **choices):
        pair.wait_streaming()
        big, doomed = pair.source.connect(), pair.source.connect()
        big.execute(f"{insert(1, 2000)}; savepoint a; {insert(3001, 2000)}; savepoint b; {insert(6001, 2000)}")
        doomed.execute(insert(10_001, 3000))
        pair.source.each(*(insert(-number, 1) for number in range(1, 101)))
        wait_for(lambda: pair.target.count("t") == 100)
        big.execute("rollback to b; insert into t select id, 0, repeat('x', 1500) from generate_series(6001, 9000) id")
        big.commit()
        doomed.rollback()
        for gid, first, count in (("a", 20_000, 2000), ("b", 30_000, 2000), ("c", 40_000, 1), ("d", 50_000, 1)):
            pair.source.sql(f"begin; {insert(first, count)}; prepare transaction '{gid}'")
        pair.wait_confirmed()
    prepared = parse_lsn(pair.source.lsn())
    assert len(read_log(log)) == 1 + 100 + 7000
    pair.source.each("commit prepared 'a'", "rollback prepared 'b'", "commit prepared 'c'", "rollback prepared 'd'")
    sync(pair, **choices)

    assert_rebuilds(pair, log, COLUMNS)
    records = read_log(log)[1:]
    assert [record["_order"] for record in records] == [0] * 100 + [*range(7000), *range(2000), 0]
    assert records[-2001]["_lsn"] >= prepared
    assert len(log_files(log)) == 3


def test_a_large_transaction_keeps_its_order_across_files_and_row_groups(pair, log, monkeypatch):
    monkeypatch.setattr(exporter, "PART_SIZE", 4 << 20)
    monkeypatch.setattr(table_files, "BATCH_SIZE", 3 << 19)
    pair.create(TABLE)
    sync(pair, change_log=log)
    pair.source.sql("insert into t select id, 0, repeat('x', 1000) from generate_series(0, 12999) id")
    sync(pair, streaming="off")
    assert [(record["_order"], record["id"]) for record in read_log(log)[1:]] == [(n, n) for n in range(13_000)]
    assert len(log_files(log)) == 1 + 3
    assert max(pq.ParquetFile(path).num_row_groups for path in log_files(log)) > 1


def test_rows_that_are_cut_into_slices_and_files_to_save_memory_are_logged_once(pair, log, monkeypatch):
    """Each bound is made so small that the wide table, the many tables and the large value pass it."""
    monkeypatch.setattr(slices, "SLICE_CELLS", 20_000)
    for module in (table_files, copy_rows):
        monkeypatch.setattr(module, "BATCH_SIZE", 100_000)
    monkeypatch.setattr(table_files, "MOST_COLUMN_CHUNKS", 300)
    monkeypatch.setattr(table_files, "MOST_WAITING", 50_000)
    monkeypatch.setattr(table_files, "LARGE_VALUES", 200_000)
    small = [f"small{number}" for number in range(4)]
    pair.create(f"{TABLE}; " + "".join(f"create table {name} (like t including all);" for name in small))
    pair.both("alter table t " + ", ".join(f"add c{number} int" for number in range(100)))
    pair.source.sql(insert(1, 8000))

    def step(changes):
        return changes.replace(n=changes.rows["n"].cast("int64"))

    sync(pair, change_log=log, step=step)
    copied = len(log_files(log))
    fills = "".join(f"insert into {name} select id, n, repeat('x', 300) from t where id <= 100;" for name in small)
    pair.source.each(
        f"{fills} update t set n = id where id <= 1000",
        "update t set body = repeat('y', 300000) where id = 1; delete from t where id between 900 and 1100",
        "".join(f"update {name} set n = 1;" for name in small),
    )
    sync(pair, step=step, streaming="off")
    pair.assert_equal()
    for table in ("t", *small):
        assert_rebuilds(pair, log, COLUMNS, table)
    assert 1 < copied < len(log_files(log)) - 2
    assert max(len(log_files(log, name)) for name in small) > 2
    assert not list((log / "_staging").iterdir())


def test_a_retyped_column_takes_no_other_columns_name(pair, log):
    pair.create("create table t (id int primary key, a int, a__string text)")
    sync(pair, change_log=log)
    pair.both("alter table t alter a type text")
    pair.source.sql("insert into t values (1, 'retyped', 'own')")
    sync(pair)
    assert [read_log(log)[-1][name] for name in ("a__string_", "a__string")] == ["retyped", "own"]


def test_a_refused_transaction_is_not_logged_and_neither_is_a_skipped_one(pair, log):
    pair.create(TABLE)
    sync(pair, change_log=log)
    pair.target.sql(insert(3, 1))
    pair.source.each(insert(1, 1), insert(2, 2), insert(4, 1))
    with pytest.raises(walbeam.RefusedError) as refused:
        sync(pair)
    assert [record["id"] for record in read_log(log)] == [None, 1]
    pair.walbeam("skip", format_lsn(refused.value.lsn))
    sync(pair)
    assert [record["id"] for record in read_log(log)] == [None, 1, 4]


def test_kills_at_random_points_leave_each_change_once(pair, log):
    chance, loading = random.Random(7), True
    pair.create(f"{TABLE}; create table late (like t including all)", "for table t")
    pair.source.sql(f"{insert(1, 30_000)}; insert into late select * from t")

    def load():
        with pair.source.connect(autocommit=True) as connection:
            for number in range(1, 10**6):
                rows = 1500 if number % 40 == 0 else 1
                connection.execute(f"update t set n = n + 1 where id <= {rows}; update late set n = n + 1 where id = 1")
                time.sleep(0.01)
                if not loading:
                    return

    with ThreadPoolExecutor(1) as pool:
        loader = pool.submit(load)
        try:
            for attempt in range(6):
                if attempt == 3:
                    pair.source.sql(f"alter publication {PUBLICATION} add table late")
                run = pair.walbeam.start("--change-log", log, program=(sys.executable, "-c", HASTY))
                run.wait_for(lambda run=run: "Copying" in run.log or "Following" in run.log)
                time.sleep(chance.uniform(0, 0.6 if attempt % 3 == 0 else 2))
                run.kill()
                if log_files(log):
                    seen = ds.dataset(log / "public/t").to_table(["_lsn", "_order", "id"])
                    assert seen.group_by(seen.column_names).aggregate([]).num_rows == seen.num_rows
        finally:
            loading = False
        loader.result()
    sync(pair)

    pair.assert_equal()
    for table in ("t", "late"):
        assert_rebuilds(pair, log, COLUMNS, table)
        records = read_log(log, table)
        assert [record["_op"] for record in records].count("snapshot") == 1
        counts = [record["n"] for record in records if record["id"] == 1]
        assert counts == list(range(counts[0], counts[-1] + 1))
    assert not list((log / "_staging").iterdir())


def test_a_part_that_is_written_twice_gives_the_same_files(pair, log):
    pair.create(TABLE)
    sync(pair, change_log=log)
    pair.target.sql("""
        create function public.refuse() returns trigger language plpgsql as $$ begin raise 'no'; end $$;
        create trigger keep before delete on walbeam.outbox execute function public.refuse()""")
    pair.source.sql(insert(1, 2))
    with pytest.raises(walbeam.WalbeamError):
        sync(pair)
    first = log_files(log)
    pair.target.sql("drop trigger keep on walbeam.outbox")
    pair.source.sql(insert(3, 1))
    sync(pair)
    assert log_files(log)[:-1] == first
    assert [record["id"] for record in read_log(log)] == [None, 1, 2, 3]


def test_schema_changes_odd_values_and_resync(pair, log):
    pair.create("create table t (id int primary key, price numeric(6, 2), day date, _lsn text, size int)")
    pair.source.sql("insert into t values (1, 'NaN', 'infinity', 'mine', 5)")
    sync(pair, change_log=log)
    pair.source.sql("insert into t values (2, 1.5, '2024-01-01', null, 6)")
    pair.both("alter table t add extra bool, alter size type text")
    pair.source.sql("alter table t drop day")
    pair.source.sql("insert into t values (3, 'NaN', null, 'large', true)")
    sync(pair)
    _, copied, second, third = read_log(log)
    assert (copied["price"], copied["day"], copied["_lsn_"]) == (None, None, "mine")
    assert copied["_verbatim"] == [("price", "NaN"), ("day", "infinity")]
    assert (second["price"], second["size"], second["_verbatim"]) == (Decimal("1.50"), 6, [])
    assert (third["size"], third["size__string"], third["extra"]) == (None, "large", True)

    pair.walbeam("resync", "t")
    sync(pair)
    assert_rebuilds(pair, log, ["id", "extra"])


def test_a_directory_belongs_to_one_subscription(pair, make_pair, log, tmp_path):
    pair.create(TABLE)
    with pytest.raises(walbeam.PrerequisiteError, match="local or mounted"):
        sync(pair, change_log="s3://bucket/log")
    sync(pair, change_log=log)
    other = make_pair()
    other.create(TABLE)
    with pytest.raises(walbeam.PrerequisiteError, match="in use"):
        sync(other, change_log=log)

    moved = log.rename(tmp_path / "moved")
    pair.source.sql(insert(1, 1))
    for choices in ({}, {"change_log": tmp_path / "empty"}):
        with pytest.raises(walbeam.PrerequisiteError, match="leave a gap"):
            sync(pair, **choices)
    sync(pair, change_log=moved)
    assert_rebuilds(pair, moved, COLUMNS)

    marker = moved / "_walbeam.json"
    marker.write_text(marker.read_text().replace('"format": 1', '"format": 2'))
    with pytest.raises(walbeam.PrerequisiteError, match="Upgrade"):
        sync(pair)


def test_folder_names_stay_inside_the_log_and_visible():
    assert table_folder("..", "_a/b=*é.c%") == "%2E./%5Fa%2Fb%3D%2Aé.c%25"
