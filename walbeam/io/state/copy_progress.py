"""How far each table's copy has got.

A range's record is written in the transaction that writes its rows, and holds that transaction's xid. So the rows of an
unfinished copy can be told from all others by their `xmin`. Nothing is recorded for an attempt that has been voided.

When a copy resumes, one transaction *refreshes* the finished ranges to the new snapshot. It is recorded as a range with
a negative number, and with the difference that it made to the number of rows.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from psycopg.types.json import Jsonb

from walbeam.io.postgres.connections import Connection, literal
from walbeam.io.state import lock_ids
from walbeam.protocol.lsn import format_lsn

REFRESH = -1  # the number of an attempt's own refresh
_REFRESH_LOCK = (1 << 24) - 1  # above every range's number
_OF_TABLE = "subscription = $1 AND source_oid = $2::oid"
_IS_OPEN = f"""
    SELECT FROM walbeam.tables WHERE {_OF_TABLE} AND attempt = $3 AND state = 'copying'
        AND NOT EXISTS (SELECT FROM walbeam.ranges WHERE {_OF_TABLE} AND attempt = $3 AND number = $4::int)"""
_RECORD = f"""
    WITH counted AS (
        UPDATE walbeam.tables SET copied_rows = copied_rows + $5::int8
        WHERE {_OF_TABLE} AND attempt = $3 AND state = 'copying' RETURNING 1)
    INSERT INTO walbeam.ranges SELECT $1, $2::oid, $3, $4::int, pg_current_xact_id(), $5::int8 FROM counted"""
_COMPLETE = f"""
    WITH complete AS (
        UPDATE walbeam.tables SET state = 'copied', error = NULL, error_status = NULL
        WHERE {_OF_TABLE} AND $3 = (SELECT count(*) FROM walbeam.ranges WHERE {_OF_TABLE} AND number >= 0) RETURNING 1
    ), layout AS (DELETE FROM walbeam.copy_layouts WHERE {_OF_TABLE} AND EXISTS (SELECT FROM complete))
    DELETE FROM walbeam.ranges WHERE {_OF_TABLE} AND EXISTS (SELECT FROM complete)"""
_ADOPT = f"""
    WITH layout AS (UPDATE walbeam.copy_layouts SET lsn = $4, shape = $5 WHERE {_OF_TABLE}),
        used AS (DELETE FROM walbeam.changed_keys WHERE {_OF_TABLE})
    UPDATE walbeam.ranges SET attempt = $3, number = number - (number < 0)::int WHERE {_OF_TABLE} AND attempt < $3"""
_START = """
    WITH started AS (
        UPDATE walbeam.tables t SET state = 'copying', start_lsn = $2, expected_rows = c.expected_rows, copied_rows = (
            SELECT coalesce(sum(row_count), 0) FROM walbeam.ranges WHERE subscription = $1 AND source_oid = c.oid)
        FROM jsonb_to_recordset($3) c (oid oid, attempt int8, expected_rows int8, pages int8, ranges int, shape jsonb)
        WHERE t.subscription = $1 AND t.source_oid = c.oid AND t.attempt = c.attempt RETURNING c.*
    ), stale AS (
        DELETE FROM walbeam.copy_layouts
        WHERE subscription = $1 AND source_oid IN (SELECT oid FROM started WHERE shape IS NULL))
    INSERT INTO walbeam.copy_layouts AS l SELECT $1, oid, $2, pages, ranges, shape FROM started WHERE shape IS NOT NULL
    ON CONFLICT (subscription, source_oid) DO UPDATE
        SET (lsn, pages, ranges, shape) = (excluded.lsn, excluded.pages, excluded.ranges, excluded.shape)
        WHERE NOT EXISTS (SELECT FROM walbeam.ranges WHERE subscription = $1 AND source_oid = l.source_oid)"""
_LAYOUTS = """
    SELECT source_oid, lsn, pages, ranges, shape, array_agg(number ORDER BY number)
    FROM walbeam.copy_layouts JOIN walbeam.ranges USING (subscription, source_oid)
    WHERE subscription = $1 AND number >= 0 GROUP BY copy_layouts.subscription, copy_layouts.source_oid"""
_STANDINGS = """
    SELECT source_oid, min(lsn), count(*) FROM walbeam.copy_layouts JOIN walbeam.ranges USING (subscription, source_oid)
    WHERE subscription = $1 AND number >= 0 GROUP BY source_oid"""

Shape = dict[str, Any]


class Start(NamedTuple):
    """An attempt that is about to begin."""

    oid: int
    attempt: int
    expected_rows: int
    pages: int
    ranges: int
    shape: Shape | None  # None if it could not resume


class Layout(NamedTuple):
    """An unfinished copy that may be able to resume."""

    lsn: int
    pages: int
    ranges: int
    shape: Shape
    finished: list[int]  # the numbers of those ranges, in order


class Standing(NamedTuple):
    lsn: int  # resuming takes the publisher's log from here on
    finished_ranges: int


class Written(NamedTuple):
    """What the unfinished attempts at a table have put on the target."""

    xids: list[str]
    rows: int

    @property
    def condition(self) -> str:
        """Selects those rows. In this form it is a lookup in a hash table, and no join for the planner to misjudge."""
        return f"(xmin IN (SELECT unnest({literal(self.xids)}::xid[]))) IS TRUE"


def unfinished_copies(connection: Connection, subscription: str) -> set[int]:
    """The tables of which some ranges, but not all, are on the target."""
    query = "SELECT DISTINCT source_oid FROM walbeam.ranges WHERE subscription = $1"
    return {oid for (oid,) in connection.rows(query, subscription)}


def layouts(connection: Connection, subscription: str) -> dict[int, Layout]:
    return {oid: Layout(*layout) for oid, *layout in connection.rows(_LAYOUTS, subscription)}


def standings(connection: Connection, subscription: str) -> dict[int, Standing]:
    """For the same tables as `layouts`, but cheap enough to ask often."""
    return {oid: Standing(*standing) for oid, *standing in connection.rows(_STANDINGS, subscription)}


def start_copies(connection: Connection, subscription: str, lsn: int, starts: Iterable[Start]) -> None:
    """An attempt that is void stays so. One that resumes keeps the stored layout until its refresh commits."""
    connection.run(_START, subscription, format_lsn(lsn), Jsonb([start._asdict() for start in starts]))


class CopyProgress:
    """One attempt at one table. Each method runs in the caller's transaction."""

    def __init__(self, connection: Connection, subscription: str, table_oid: int, attempt: int) -> None:
        self._connection = connection
        self._table = (subscription, table_oid)
        self._attempt = (subscription, table_oid, attempt)

    def claim(self, number: int) -> bool:
        """Take a range until the transaction ends, unless another worker has it, it is done or the attempt is void.

        No range may be written before the refresh, so that one is waited for.
        """
        lock = lock_ids.for_range(*self._attempt, _REFRESH_LOCK if number == REFRESH else number)
        if number == REFRESH:
            self._connection.run("SELECT pg_advisory_xact_lock($1::int8)", lock)
        elif not self._connection.value("SELECT pg_try_advisory_xact_lock($1::int8)", lock):
            return False
        return bool(self._connection.rows(_IS_OPEN, *self._attempt, number))

    def record(self, number: int, rows: int, ranges: int) -> bool:
        """Note a range as done, and the table as copied once all its `ranges` are. False if the attempt is void."""
        if not self._connection.run(_RECORD, *self._attempt, number, rows):
            return False
        self._connection.run(_COMPLETE, *self._table, ranges)  # on its own, to see the ranges that it has waited for
        return True

    def adopt_ranges(self, lsn: int, shape: Shape | None) -> None:
        """Count the ranges of earlier attempts as this one's, since they are now as in the snapshot at `lsn`."""
        self._connection.run(_ADOPT, *self._attempt, format_lsn(lsn), Jsonb(shape))

    def written(self) -> Written:
        query = f"SELECT xid::xid::text, row_count FROM walbeam.ranges WHERE {_OF_TABLE}"
        records = self._connection.rows(query, *self._table)
        return Written([xid for xid, _ in records], sum(rows for _, rows in records))

    def forget(self) -> None:
        """For when the written rows have been removed."""
        self._connection.run(f"DELETE FROM walbeam.ranges WHERE {_OF_TABLE}", *self._table)
        self.forget_layout()

    def forget_layout(self) -> None:
        """Have the next attempt start again."""
        self._connection.run(f"DELETE FROM walbeam.copy_layouts WHERE {_OF_TABLE}", *self._table)
        self.forget_earlier_keys()

    def forget_earlier_keys(self) -> None:
        self._connection.run(f"DELETE FROM walbeam.changed_keys WHERE {_OF_TABLE} AND attempt < $3", *self._attempt)

    def add_changed_keys(self, keys: Iterable[tuple[str, ...]]) -> None:
        query = (
            "INSERT INTO walbeam.changed_keys (subscription, source_oid, attempt, keys) VALUES ($1, $2::oid, $3, $4)"
        )
        self._connection.run(query, *self._attempt, Jsonb(list(keys)))

    def changed_keys_sql(self, width: int) -> str:
        """A query that gives each changed key once, as the text columns k0, k1 and so on."""
        subscription, table_oid, attempt = self._attempt
        columns = ", ".join(f'(key ->> {place}) COLLATE "C" AS k{place}' for place in range(width))
        return f"""
            SELECT DISTINCT {columns} FROM walbeam.changed_keys, jsonb_array_elements(keys) key
            WHERE subscription = {literal(subscription)} AND source_oid = {table_oid:d} AND attempt = {attempt:d}"""
