from datetime import date
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc
import pytest

import walbeam
from tests.support import wait_for
from tests.support.library import TOASTED, following, read_log, subscriber, sync

ODD_TABLE = """
    create domain cents as int;
    create table t (id int primary key, n numeric, m numeric(12, 2), f float8, r real, d date, s timestamp,
        z timestamptz, b bytea, ok bool, c cents, a text[], i interval, note text)"""
ODD_ROWS = r"""
    insert into t values
        ({0} + 1, 1e80, 1.5, 0.1, 0.1, '2024-02-29', '2024-01-01 1:2:3.456789', '2024-06-01 12:00+02', '\x00ff', true,
            7, '{{"a b",NULL}}', '1 mon', E'tab\there\nback\\slash \\N é'),
        ({0} + 2, 'NaN', 'NaN', 'NaN', '-Infinity', 'infinity', '-infinity', '0044-03-15 BC', '', false, 0, '{{}}',
            '0', ''),
        ({0} + 3, 1.000, -0.01, '-0', 1e-45, '12345-01-01', '0001-01-01', '1900-01-01', null, null, null, null, null,
            null)"""


def mask(changes):
    if "secret" not in changes.rows.schema.names:
        return changes.rows
    return changes.replace(secret=pc.utf8_reverse(changes.rows["secret"]))


def assert_masked(pair, *tables):
    for table in tables:
        expected = pair.source.sql(f"select reverse(secret), n from {table} order by 1, 2")
        assert pair.target.sql(f"select secret, n from {table} order by 1, 2") == expected


def test_masked_keys_full_identity_and_toast_find_their_rows(each_pair):
    pair = each_pair
    pair.create("""
        create table keyed (secret text primary key, n int);
        create table whole (secret text, n int);
        create table big (n int primary key, secret text, other int)""")
    pair.source.sql(f"""
        alter table whole replica identity full;
        insert into keyed select 'abc' || n, n from generate_series(1, 20) n;
        insert into whole values ('abc', 1), ('abc', 1), (null, 2);
        insert into big values (1, {TOASTED}), (2, {TOASTED})""")
    sync(pair, step=mask)
    assert_masked(pair, "keyed", "whole", "big")
    pair.source.each(
        "update keyed set n = n + 100 where n < 5",
        "update keyed set secret = secret || 'x' where n = 7; delete from keyed where n = 8",
        "delete from whole where ctid = '(0,1)'; update whole set secret = 'xyz' where n = 2",
        "update big set other = 1 where n = 1; update big set secret = null where n = 2",
        "insert into big values (3, 'abc'); truncate whole; insert into whole values ('def', 3)",
    )
    sync(pair, step=mask, on_conflict={"delete_missing": "stop"})
    assert_masked(pair, "keyed", "whole", "big")


def test_no_route_stores_an_unmasked_value(pair, tmp_path):
    spill, log = tmp_path / "spill", tmp_path / "log"
    spill.mkdir()
    pair.create("create table t (n int primary key, secret text)")
    pair.source.sql("insert into t values (0, 'plain')")
    choices = {"spill_dir": str(spill), "change_log": str(log), "on_conflict": {"insert_exists": "apply"}}
    with following(pair, step=mask, streaming="on", spill_after=0, **choices):
        wait_for(lambda: pair.target.count("t"))
        pair.wait_streaming()
        pair.target.sql("insert into t values (1, 'local')")
        with pair.source.connect() as big:
            big.execute("insert into t select n, 'plain' from generate_series(1, 5000) n")
            pair.source.sql("select pg_logical_emit_message(true, '', '')")  # flushes the log
            spilled = wait_for(lambda: list(spill.rglob("*.arrow")))[0].read_bytes()
        wait_for(lambda: pair.target.count("t") == 5001)
        pair.target.sql("update t set secret = 'stale'")
        pair.walbeam("resync", "t")
        pair.target.wait_for("select count(*) = 5001 from t where secret = 'nialp'")
    assert b"nialp" in spilled
    assert b"plain" not in spilled
    assert pair.target.column("select remote_row->>'secret' from walbeam.conflicts") == ["nialp"]
    assert {record["secret"] for record in read_log(log)} == {"nialp", None}


def test_values_arrive_typed_and_keep_their_bytes(pair):
    def change_last_row(changes):
        rows = changes.rows
        assert [str(kind) for kind in rows.schema.types] == [
            *("int32", "string", "decimal128(12, 2)", "double", "float", "date32[day]", "timestamp[us]"),
            *("timestamp[us, tz=UTC]", "binary", "bool", "int32", "string", "string", "string"),
        ]
        assert rows["d"].to_pylist() == [date(2024, 2, 29), date.max, date.max, None]
        assert rows["m"][0].as_py() == Decimal("1.50")
        # The empty row becomes the first one's twin, so every column is encoded again.
        return rows.take([0, 1, 2, 0]).set_column(0, "id", rows["id"])

    pair.source.sql(f"alter database {pair.source.name} set timezone = 'Europe/Amsterdam'")
    pair.create(ODD_TABLE)
    for first in (0, 10):  # in the copy, then in the stream
        pair.source.sql(ODD_ROWS.format(first) + f"; insert into t (id) values ({first + 4})")
        sync(pair, step=change_last_row)
    query = "select (to_jsonb(t) - 'id' - 'z')::text, f::text, extract(epoch from z) from t where id = %s"
    for first in (0, 10):
        for source_id, target_id in ((1, 1), (2, 2), (3, 3), (1, 4)):
            assert pair.target.sql(query, [first + target_id]) == pair.source.sql(query, [first + source_id])


def test_a_step_can_tell_absent_values_from_nulls(pair):
    def describe(changes):
        facts = zip(changes.operations.to_pylist(), changes.absent("body").to_pylist(), strict=True)
        return changes.replace(note=[f"{changes.table} {operation} {absent}" for operation, absent in facts])

    pair.create("create table t (id int primary key, body text, note text)")
    pair.source.sql(f"insert into t values (1, null), (2, {TOASTED}), (3, {TOASTED})")
    sync(pair, step=describe)
    pair.source.sql("update t set note = '' where id = 2; update t set body = null where id = 3")
    sync(pair, step=describe)
    assert pair.target.sql("select note, length(body) from t order by id") == [
        ("public.t copy False", None),
        ("public.t update True", 9600),
        ("public.t update False", None),
    ]


def test_a_faulty_step_stops_the_stream_and_loses_nothing(pair):
    def raises(changes):
        raise ValueError(changes.rows["secret"][0].as_py())

    pair.create("create table t (n int primary key, secret text)")
    pair.source.sql("insert into t values (0, 'plain')")
    with pytest.raises(walbeam.WalbeamError, match=r"copy of public\.t failed: The step raised ValueError"):
        sync(pair, step=raises)
    sync(pair, step=mask)
    pair.source.sql("insert into t values (1, 'plain'), (2, 'plain')")
    faults = {
        r"raised ValueError for public\.t \(.*test_step\.py, line": raises,
        "returned NoneType": lambda changes: None,
        "returned 1 rows of public.t for the 2": lambda changes: changes.rows[:1],
        r"returned the columns \(n\)": lambda changes: changes.rows.select(["n"]),
        "returned list<item: int64> for public.t.secret": lambda changes: changes.replace(secret=[[1], [2]]),
        "names the column secert": lambda changes: changes.replace(secert=pa.nulls(2)),
    }
    for message, step in faults.items():
        with pytest.raises(walbeam.StepError, match=message):
            sync(pair, step=step)
        assert "plain" not in pair.target.value("select last_error from walbeam.subscriptions")
    assert pair.target.count("t") == 1

    assert "through the step" in pair.walbeam.sync(expect=2).stderr
    sync(pair, step=mask)
    assert_masked(pair, "t")


def test_a_fault_in_a_transaction_that_aborts_does_not_stop_the_stream(pair):
    def picky(changes):
        assert "doomed" not in changes.rows["secret"].to_pylist()
        return mask(changes)

    pair.create("create table t (n int primary key, secret text)")
    sync(pair, step=picky)
    with pair.source.connect() as big, following(pair, step=picky):
        big.execute("insert into t select n, 'doomed' from generate_series(1, 5000) n")
        pair.source.sql("insert into t values (0, 'plain')")
        wait_for(lambda: pair.target.count("t"))
        big.rollback()
    assert_masked(pair, "t")


def test_a_step_that_cannot_travel_is_refused_at_once(pair):
    unpicklable = (number for number in range(3))
    with pytest.raises(walbeam.PrerequisiteError, match="can be pickled"):
        subscriber(pair, step=(lambda changes, rows=unpicklable: rows))
