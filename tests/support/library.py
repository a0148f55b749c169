from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import walbeam
from tests.support.pair import PUBLICATION

ROOT = Path(__file__).parents[2]
# Too big to stay in its row, and too random to be compressed.
TOASTED = "(select string_agg(md5(n::text), '') from generate_series(1, 300) n)"


def subscriber(pair, runner="direct", *, step=None, table_map=None, **options):
    subscription = walbeam.Subscription(pair.source.dsn, pair.target.dsn, PUBLICATION, pair.name)
    return walbeam.Subscriber(subscription, walbeam.RunOptions(**options), runner, step=step, table_map=table_map)


def sync(pair, runner="direct", **choices):
    subscriber(pair, runner, until="now", **choices).run()


@contextmanager
def following(pair, **choices):
    """An endless run on a thread, which is stopped afterwards."""
    running = subscriber(pair, **choices)
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(running.run)
        try:
            yield
        finally:
            running.stop()
            result.result()


def log_files(directory, table="t"):
    return sorted(Path(directory, "public", table).glob("*.parquet"))


def read_log(directory, table="t"):
    """A table's records, in commit order."""
    parts = [pq.ParquetFile(path).read() for path in log_files(directory, table)]
    merged = pa.concat_tables(parts, promote_options="permissive")
    return merged.sort_by([("_lsn", "ascending"), ("_order", "ascending")]).to_pylist()


def rebuild(records, columns):
    """Replays strictly, so that a record that is missing or doubled fails. The first column is the key."""
    rows, key = {}, columns[0]
    for record in records:
        if record["_op"] in ("snapshot", "truncate"):
            rows.clear()
            continue
        before = rows.pop((record["_old"] or record)[key]) if record["_op"] in ("update", "delete") else {}
        if record["_op"] != "delete":
            assert record[key] not in rows, record
            rows[record[key]] = {name: (before if name in record["_unchanged"] else record)[name] for name in columns}
    return sorted(tuple(row.values()) for row in rows.values())


def assert_rebuilds(pair, directory, columns, table="t"):
    expected = pair.source.sql(f"select {', '.join(columns)} from {table} order by 1")
    assert rebuild(read_log(directory, table), columns) == expected
