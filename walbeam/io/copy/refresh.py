"""Brings the finished ranges of an interrupted copy to a new snapshot, in one transaction on the target.

It deletes the copied rows whose keys have changed, and copies the rows that have those keys now and lie in a finished
range. The target is then as if those ranges had been copied from the new snapshot. So the other ranges need no special
care, and a later interruption is just like the first.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby

import psycopg

from walbeam.errors import TransientError
from walbeam.io.copy.keys import Key, among_on_source, among_on_target
from walbeam.io.postgres.connections import Connection, describe, literal
from walbeam.io.source.publications import PublishedTable
from walbeam.io.state.copy_progress import CopyProgress

KEYS_IN_A_QUERY = 10_000
_KEY_BYTES_IN_A_QUERY = 8 << 20


class CannotResume(TransientError):
    """The next attempt must start again."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"it cannot resume, and will start again: {cause}")


@dataclass(frozen=True)
class Refresh:
    finished: tuple[int, ...]  # the numbers of those ranges, in order
    key: Key  # empty if no row has changed
    longest_key: int  # in bytes
    new_leaves: tuple[int, ...]  # partitions that have been added, perhaps with rows that no change has announced

    def spans(self) -> Iterator[tuple[int, int]]:
        """The first and the last number of each series of finished ranges."""
        for _, series in groupby(enumerate(self.finished), key=lambda entry: entry[1] - entry[0]):
            numbers = [number for _, number in series]
            yield numbers[0], numbers[-1]


@dataclass(frozen=True)
class Refresher:
    """Both tables are locked, `source` is in the new snapshot, and `target` is in a transaction.

    There must be no savepoint on the target, since the rows are later known by the transaction's own xid.
    """

    table: PublishedTable
    source: Connection
    target: Connection
    target_sql: str  # for a FROM clause
    progress: CopyProgress
    copy_rows: Callable[[str], int]  # copies the rows that pass a condition, and gives their number

    def run(self, refresh: Refresh, row_filter: str, spans: list[str]) -> int:
        """`spans` are conditions for the finished ranges. Give the number of rows that the target has gained."""
        written = self.progress.written()
        if self.target.value(f"SELECT count(*) FROM {self.target_sql} WHERE {written.condition}") != written.rows:
            raise CannotResume("the copied rows have been changed on the target")
        finished = f"{row_filter} AND ({' OR '.join(spans)})"
        gained = 0
        try:
            if refresh.key:
                keys = self.progress.changed_keys_sql(len(refresh.key))
                changed = f"{written.condition} AND {among_on_target(refresh.key, keys)}"
                gained -= self.target.run(f"DELETE FROM {self.target_sql} WHERE {changed}")
                in_old_leaves = "".join(f" AND tableoid <> {leaf:d}" for leaf in refresh.new_leaves)
                gained += self._copy_changed(refresh, keys, finished + in_old_leaves)
            if refresh.new_leaves:
                gained += self.copy_rows(f"{finished} AND tableoid = ANY ({literal(list(refresh.new_leaves))}::oid[])")
        except (psycopg.DataError, psycopg.ProgrammingError) as error:  # such as an enum's former label, or a privilege
            raise CannotResume(describe(error)) from None
        # Counting costs little beside copying, and shows rows that have come, gone or moved with no trace in the log.
        counts = (f"SELECT count(*) FROM {self.table.sql} WHERE {row_filter} AND {span}" for span in spans)
        if sum(map(self.source.value, counts)) != written.rows + gained:
            raise CannotResume("the publisher's log does not account for all its rows")
        return gained

    def _copy_changed(self, refresh: Refresh, keys_sql: str, condition: str) -> int:
        rows, count = 0, max(1, min(KEYS_IN_A_QUERY, _KEY_BYTES_IN_A_QUERY // refresh.longest_key))
        self.target.run(f"DECLARE changed_keys NO SCROLL CURSOR FOR {keys_sql}")
        while keys := self.target.rows(f"FETCH {count:d} FROM changed_keys"):
            rows += self.copy_rows(f"{condition} AND {among_on_source(self.table, refresh.key, keys)}")
        return rows
