"""The outbox: what is on its way to the change log.

walbeam.outbox has an *entry* for each payload that a writer has applied, stored in the same transaction and under the
same savepoint. So it has a change if and only if the target has committed it. Entries are then assigned to *parts*, for
good. walbeam.outbox_files names the files of copied ranges, which wait until their whole table is copied.
"""

from __future__ import annotations

import uuid
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from walbeam.io.postgres.connections import Connection
from walbeam.io.postgres.pipeline_mode import BoundStatement, Statement, command
from walbeam.io.state import lock_ids
from walbeam.protocol.lsn import format_lsn
from walbeam.protocol.messages import Ending

_STORE = Statement(
    """INSERT INTO walbeam.outbox (subscription, slot, xid, lsn, commit_time, changes, size, content)
       VALUES ($1, $2, $3::text::int8, $4::text::pg_lsn, $5::text::int8, $6::text::int, $7::text::int, $8)"""
)
_STAMP = """
    UPDATE walbeam.outbox SET lsn = $4, commit_time = $5
    WHERE subscription = $1 AND slot = $2 AND xid = $3 AND lsn IS NULL"""
_UNCLAIMED = "FROM walbeam.outbox WHERE subscription = $1 AND lsn IS NOT NULL AND part IS NULL"
_CLAIM = f"""
    WITH due AS (
        SELECT id, sum(changes) OVER (PARTITION BY slot, lsn ORDER BY id) - changes AS before,
            (sum(size) OVER (ORDER BY lsn, id) - size) * greatest(1, sum(size) OVER () / $2::int8)
                / sum(size) OVER () AS share
        {_UNCLAIMED}
    ), shared AS (SELECT id, before, min(id) OVER (PARTITION BY share) AS part FROM due)
    UPDATE walbeam.outbox o SET part = s.part, changes_before = s.before FROM shared s WHERE o.id = s.id"""
_PARTS = """
    SELECT part, max(size) FROM walbeam.outbox WHERE subscription = $1 AND part IS NOT NULL
    GROUP BY part ORDER BY min(lsn), part"""
_READ = """
    SELECT (lsn - '0/0')::int8, commit_time, xid, changes_before, size, content FROM walbeam.outbox
    WHERE subscription = $1 AND part = $2 ORDER BY lsn, id"""
# Each range has one row that gives the table's number of ranges. Any further files of that range have 0 there.
_ADD_FILE = "INSERT INTO walbeam.outbox_files VALUES ($1, $2::oid, $3, $4, $5, $6, $7)"
# An attempt that is void and lacks a range will never have it.
_SETTLED_FILES = """
    SELECT staged, path, complete FROM (
        SELECT *, count(nullif(ranges, 0)) OVER copy = max(ranges) OVER copy AS complete
        FROM walbeam.outbox_files WHERE subscription = $1 WINDOW copy AS (PARTITION BY source_oid, attempt, lsn)) f
    WHERE complete OR NOT EXISTS (
        SELECT FROM walbeam.tables t WHERE (t.subscription, t.source_oid, t.attempt) = ($1, f.source_oid, f.attempt))
    ORDER BY path"""
_CHOSEN_FILES = "subscription = $1 AND staged = ANY ($2::text[])"


class Entry(NamedTuple):
    lsn: int  # of its commit
    commit_time: int
    xid: int
    changes_before: int  # in the same transaction
    size: int  # of the content before compression
    content: bytes


class Part(NamedTuple):
    id: int
    largest_entry: int  # its size before compression


class StagedFile(NamedTuple):
    name: str  # in the log's staging folder
    path: str  # where it is to be published; empty for a range without rows, which has no file


def store_entry(
    subscription: str, slot: str, xid: int, ending: Ending | None, changes: int, size: int, content: bytes
) -> BoundStatement:
    """For a writer. An entry without an ending counts only once `stamp_entries` has given it one."""
    commit = (format_lsn(ending.lsn), ending.time) if ending else (None, None)
    facts = command("", subscription, slot, xid, *commit, changes, size).parameters
    return BoundStatement(_STORE, [*facts, content], binary=True)


def stamp_entries(subscription: str, slot: str, xid: int, ending: Ending) -> BoundStatement:
    return command(_STAMP, subscription, slot, xid, format_lsn(ending.lsn), ending.time)


class Outbox:
    def __init__(self, target: Connection, subscription: str) -> None:
        self._target = target
        self._name = subscription

    def waiting_size(self) -> int:
        return int(self._target.value(f"SELECT coalesce(sum(size), 0) {_UNCLAIMED}", self._name))

    def claim(self, part_size: int) -> None:
        """Assign all that has committed to parts of about equal size, from `part_size` to twice that."""
        with self._target.transaction():
            self._target.run("SELECT pg_advisory_xact_lock($1::int, hashtext($2))", lock_ids.OUTBOX_CLAIM, self._name)
            self._target.run(_CLAIM, self._name, part_size)

    def parts(self) -> list[Part]:
        """The oldest first."""
        return [Part(*row) for row in self._target.rows(_PARTS, self._name)]

    def entries(self, part: int) -> Iterator[Entry]:
        """In commit order. It is one statement, so it sees the whole part or none of it."""
        return map(Entry._make, self._target.cursor(binary=True).stream(_READ, (self._name, part)))

    def delete_part(self, part: int) -> None:
        self._target.run("DELETE FROM walbeam.outbox WHERE subscription = $1 AND part = $2", self._name, part)

    def add_range(self, oid: int, attempt: int, lsn: int, ranges: int, files: Sequence[StagedFile]) -> None:
        """Record the files of one of a table's `ranges`, in the transaction that copies that range."""
        for place, file in enumerate(files or [StagedFile(uuid.uuid4().hex, "")]):
            self._target.run(_ADD_FILE, self._name, oid, attempt, format_lsn(lsn), 0 if place else ranges, *file)

    def settled_files(self) -> dict[StagedFile, bool]:
        """The files of copies that have ended, and whether each one's copy is complete. That is durable on return."""
        rows = self._target.rows(_SETTLED_FILES, self._name)
        if rows:  # ranges commit without waiting for the disk, and a commit that does wait makes them durable too
            names = [name for name, _, _ in rows]
            self._target.run(
                f"UPDATE walbeam.outbox_files SET ranges = ranges WHERE {_CHOSEN_FILES}", self._name, names
            )
        return {StagedFile(name, path): complete for name, path, complete in rows}

    def delete_files(self, names: list[str]) -> None:
        self._target.run(f"DELETE FROM walbeam.outbox_files WHERE {_CHOSEN_FILES}", self._name, names)

    def staged_names(self) -> set[str]:
        query = "SELECT staged FROM walbeam.outbox_files WHERE subscription = $1"
        return {name for (name,) in self._target.rows(query, self._name)}
