"""How far each table's copy has got.

A range's record is written in the transaction that writes its rows, and holds that transaction's xid. So the rows of an
unfinished copy can be told from all others by their `xmin`. Nothing is recorded for an attempt that has been voided.
"""

from __future__ import annotations

from typing import NamedTuple

from walbeam.io.postgres.connections import Connection, literal
from walbeam.io.state import lock_ids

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
        WHERE {_OF_TABLE} AND $3 = (SELECT count(*) FROM walbeam.ranges WHERE {_OF_TABLE}) RETURNING 1)
    DELETE FROM walbeam.ranges WHERE {_OF_TABLE} AND EXISTS (SELECT FROM complete)"""


class Written(NamedTuple):
    """What the unfinished attempts at a table have put on the target."""

    xids: list[str]
    rows: int

    @property
    def condition(self) -> str:
        """Selects those rows. A subquery is hashed, however many the xids are."""
        return f"xmin IN (SELECT unnest({literal(self.xids)}::xid[]))"


def unfinished_copies(connection: Connection, subscription: str) -> set[int]:
    """The tables of which some ranges, but not all, are on the target."""
    query = "SELECT DISTINCT source_oid FROM walbeam.ranges WHERE subscription = $1"
    return {oid for (oid,) in connection.rows(query, subscription)}


class CopyProgress:
    """One attempt at one table. Each method runs in the caller's transaction."""

    def __init__(self, connection: Connection, subscription: str, table_oid: int, attempt: int) -> None:
        self._connection = connection
        self._table = (subscription, table_oid)
        self._attempt = (subscription, table_oid, attempt)

    def claim(self, number: int) -> bool:
        """Take a range until the transaction ends, unless another worker has it, it is done or the attempt is void."""
        lock = lock_ids.for_range(*self._attempt, number)
        if not self._connection.value("SELECT pg_try_advisory_xact_lock($1::int8)", lock):
            return False
        return bool(self._connection.rows(_IS_OPEN, *self._attempt, number))

    def record(self, number: int, rows: int, ranges: int) -> bool:
        """Note a range as done, and the table as copied once all its `ranges` are. False if the attempt is void."""
        if not self._connection.run(_RECORD, *self._attempt, number, rows):
            return False
        self._connection.run(_COMPLETE, *self._table, ranges)  # on its own, to see the ranges that it has waited for
        return True

    def written(self) -> Written:
        query = f"SELECT xid::xid::text, row_count FROM walbeam.ranges WHERE {_OF_TABLE}"
        records = self._connection.rows(query, *self._table)
        return Written([xid for xid, _ in records], sum(rows for _, rows in records))

    def forget(self) -> None:
        """For when the written rows have been removed."""
        self._connection.run(f"DELETE FROM walbeam.ranges WHERE {_OF_TABLE}", *self._table)
