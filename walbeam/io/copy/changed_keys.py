"""Reads from the publisher's log which keys have changed since an unfinished copy's snapshot, and stores them.

They go to the target in batches, so memory does not grow with their number. Nothing is applied or confirmed.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace

from walbeam.io.copy.keys import Key
from walbeam.io.postgres.connections import Connection, Interrupted
from walbeam.io.postgres.types import TEXT
from walbeam.io.source import slots
from walbeam.io.source.pending_changes import PendingChanges
from walbeam.io.source.pgoutput_options import PgoutputOptions
from walbeam.io.source.publications import PublishedTable
from walbeam.io.state.copy_progress import CopyProgress
from walbeam.io.state.store import StoredSubscription, sync_slot_name
from walbeam.options import Subscription
from walbeam.protocol import messages
from walbeam.protocol.changes import UNCHANGED, Change, read_changes
from walbeam.protocol.runs import Matching, Table

BATCH_SIZE = 1 << 20  # bytes of keys, roughly
_COST_OF_A_KEY = 32  # besides its text
_LOG_HEADER = 25
_LOG_IS_GONE = "the publisher no longer keeps the changes since its snapshot"


class ChangedKeys:
    """Those of one table. Once it has an `obstacle`, the copy cannot resume."""

    def __init__(self, table: PublishedTable, key: Key, since: int, progress: CopyProgress, any_text: bool) -> None:
        """`any_text` says that text outside ASCII arrives on both servers unchanged."""
        self.table = table
        self.key = key
        self.since = since
        self.changes = 0
        self.longest_key = 1  # in bytes
        self.obstacle: str | None = None
        self._progress = progress
        self._any_text = any_text
        self._names = {column.name for column in key}
        self._description: Table | None = None
        self._sends_old_key = True
        self._batch: set[tuple[str, ...]] = set()
        self._size = 0

    def note_relation(self, relation: messages.Relation) -> None:
        """A change that is sent through a root has the root's columns, but the old values of its leaf's identity."""
        if relation.relid in self.table.leaves:
            identity = {column.name for column in relation.columns if column.in_identity}
            self._sends_old_key &= self._names <= identity or not identity  # with none, rows are only inserted
        if relation.relid == self.table.oid:
            names = [column.name for column in relation.columns]
            if self._names.issubset(names):
                places = tuple(names.index(column.name) for column in self.key)
                self._description = Table(0, b"", (TEXT,) * len(names), places, Matching.KEY, binary=False)
            else:
                self.obstacle = "its key's columns have been altered"

    def note_change(self, message: bytes) -> None:
        if self.obstacle:
            return
        if not self.key:
            self.obstacle = "it has changed, and has no unique index that finds the same rows on both servers"
            return
        assert self._description  # pgoutput describes a table before its first change
        frame = len(message).to_bytes(4) + message
        (change,) = read_changes(frame, {self.table.oid: self._description}, 0, len(frame))
        assert isinstance(change, Change)
        if change.operation != "insert" and not self._sends_old_key:
            self.obstacle = "its replica identity does not cover its key"
            return
        self.changes += 1
        places, old = self._description.key, change.old
        for row in filter(None, (old, change.new)):
            # A key that is stored out of line is sent with the old row, even if it stays the same.
            self._add([old[place] if old and row[place] is UNCHANGED else row[place] for place in places])

    def flush(self) -> None:
        if self._batch and not self.obstacle:
            self._progress.add_changed_keys(self._batch)
        self._batch, self._size = set(), 0

    def _add(self, values: Sequence[object]) -> None:
        texts = [value for value in values if isinstance(value, bytes) and (self._any_text or value.isascii())]
        if len(texts) < len(values):
            self.obstacle = "a changed key is NULL, or could be altered between the servers' encodings"
        elif (key := tuple(map(bytes.decode, texts))) not in self._batch:
            self._batch.add(key)
            size = sum(map(len, texts))
            self.longest_key = max(self.longest_key, size)
            self._size += _COST_OF_A_KEY + size
            if self._size >= BATCH_SIZE:
                self.flush()


class _LogReader(PendingChanges):
    def confirmed_lsn(self, source: Connection) -> int | None:
        """Asked for anything earlier, the publisher would silently start here."""
        slot = slots.find_slot(source, self._slot)
        return slot.confirmed_lsn if slot else None

    def read(self, start: int, end: int, stop: threading.Event) -> Iterator[tuple[int, bytes]]:
        """Give the messages of the commits from `start` to below `end`, from every origin, each with its commit."""
        options = PgoutputOptions(self._connection.info.server_version, self._slot, self._stored.publications)
        commit_lsn = None
        for data in self._stream(options.start_command(start)):
            if stop.is_set():
                raise Interrupted("stopped")
            if data[:1] == b"k":
                if commit_lsn is None and int.from_bytes(data[1:9]) >= end:
                    return
                continue
            message = data[_LOG_HEADER:]
            if message[:1] == b"B":
                commit_lsn = int.from_bytes(message[1:9])
                if commit_lsn >= end:
                    return
            elif message[:1] == b"C":
                commit_lsn = None
            elif commit_lsn is not None:
                yield commit_lsn, message


def collect_changed_keys(
    subscription: Subscription,
    stored: StoredSubscription,
    source: Connection,
    tables: Sequence[ChangedKeys],
    end: int,
    stop: threading.Event,
) -> None:
    """Read the log up to `end`, once for all the tables, from a copy of the slot that reaches back furthest."""
    found = ((slots.find_slot(source, name), name) for name in (stored.name, sync_slot_name(stored.name)))
    _, oldest = min(
        ((slot.confirmed_lsn, name) for slot, name in found if slot and slot.confirmed_lsn and not slot.invalidated),
        default=(0, stored.name),
    )
    reader = _LogReader(subscription, replace(stored, name=oldest))
    try:
        earliest = reader.confirmed_lsn(source)
        for table in tables:
            if earliest is None or not earliest <= table.since <= end:
                table.obstacle = _LOG_IS_GONE
        if wanted := [table for table in tables if not table.obstacle]:
            _distribute(reader.read(min(table.since for table in wanted), end, stop), wanted)
    finally:
        reader.close()
    for table in tables:
        table.flush()


def _distribute(log: Iterator[tuple[int, bytes]], tables: Sequence[ChangedKeys]) -> None:
    """A TRUNCATE needs no look, since it gives the table a new file."""
    by_oid = {oid: table for table in tables for oid in (table.table.oid, *table.table.leaves)}
    for commit_lsn, message in log:
        table = by_oid.get(int.from_bytes(message[1:5])) if message[0] in b"RIUD" else None
        if table is None:
            continue
        if message[:1] == b"R":
            relation = messages.decode(message)
            assert isinstance(relation, messages.Relation)
            table.note_relation(relation)
        elif commit_lsn < table.since:
            continue
        elif int.from_bytes(message[1:5]) == table.table.oid:
            table.note_change(message)
        else:
            table.obstacle = "its partitions have been published on their own"
        if table.obstacle and all(other.obstacle for other in tables):
            return
