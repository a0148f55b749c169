"""What a table copy does with its rows on their way, if there is a user's step or a change log."""

from __future__ import annotations

import threading
import uuid
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property

from walbeam.io.arrow.images import COPY, SNAPSHOT, Images
from walbeam.io.changelog.directory import LogDirectory
from walbeam.io.changelog.parquet_file import ROW_GROUP_SIZE, LogFile
from walbeam.io.copy.ranges import CopyJob, RangeCopier, TableCopy
from walbeam.io.postgres.connections import Connection
from walbeam.io.source.publications import PublishedTable, base_types
from walbeam.protocol.cells import Cells, Place
from walbeam.protocol.cutter import RUN_SIZE
from walbeam.protocol.lsn import format_lsn
from walbeam.protocol.messages import Column, Relation
from walbeam.transforms.step import Step, rewrite_copy

# A transaction that commits at the snapshot's own LSN is not in the copy, and its changes count from 0.
_SNAPSHOT_ORDER, _COPY_ORDER = -2, -1
_RECORD_FILE = "INSERT INTO walbeam.outbox_files VALUES ($1, $2::oid, $3, $4, $5, $6, $7)"


@dataclass(frozen=True)
class RowWork:
    step: Step | None
    change_log: LogDirectory | None


def _gather(chunks: Iterable[bytes]) -> Iterator[bytes]:
    gathered = bytearray()
    for chunk in chunks:
        gathered += chunk
        if len(gathered) >= RUN_SIZE:
            yield bytes(gathered)
            gathered.clear()
    if gathered:
        yield bytes(gathered)


class RowCopier(RangeCopier):
    """Copies in the text format. A range's log file is durable before the range commits, with a record of that file."""

    def __init__(self, job: CopyJob, stop: threading.Event | None, work: RowWork) -> None:
        super().__init__(job, stop)
        self._work = work

    def _copy_range(self, copy: TableCopy, number: int, condition: str, target: Connection) -> int:
        relation, directory, lsn = self._describe(copy.table), self._work.change_log, self._job.snapshot.lsn
        file = LogFile(directory, relation) if directory else None
        self._rewrite = lambda _, chunks: self._pass_on(relation, chunks, file)
        if file and number == 0:
            file.cells.add_empty(SNAPSHOT, Place(lsn, order=_SNAPSHOT_ORDER % 2**64))
        try:
            count = super()._copy_range(copy, number, condition, target)
            if file:
                with self._writing():
                    staged = file.finish()
                path = f"{file.folder}/{lsn:016X}-copy-{copy.table.oid}-{number}.parquet" if staged else ""
                attempt = (self._name, copy.table.oid, copy.attempt, format_lsn(lsn), copy.ranges)
                target.run(_RECORD_FILE, *attempt, staged or uuid.uuid4().hex, path)
        except BaseException:
            if file:
                file.discard()
            raise
        return count

    def _pass_on(self, relation: Relation, chunks: Iterable[bytes], file: LogFile | None) -> Iterator[bytes]:
        place, pending = Place(self._job.snapshot.lsn, order=_COPY_ORDER % 2**64), 0
        for lines in _gather(chunks):
            if self._work.step:
                cells = Cells(len(relation.columns))
                cells.add_copy(lines, COPY, place)
                lines = rewrite_copy(self._work.step, Images(relation, cells), lines)
            yield lines
            if file:
                file.cells.add_copy(lines, COPY, place)
                pending += len(lines) + 32 * lines.count(b"\n")  # the facts of a narrow row outweigh its values
                if pending >= ROW_GROUP_SIZE:
                    pending = 0
                    with self._writing():
                        file.flush()

    def _writing(self) -> AbstractContextManager[None]:
        return self._work.change_log.writing() if self._work.change_log else nullcontext()

    @cached_property
    def _base_types(self) -> dict[int, int]:
        return base_types(self._enter_source())

    def _describe(self, table: PublishedTable) -> Relation:
        """As the stream would."""
        query = "SELECT attname, atttypmod FROM pg_attribute WHERE attrelid = $1::oid"
        modifiers = dict(self._enter_source().rows(query, table.oid))
        columns = (
            Column(column.name, self._base_types.get(column.type_oid, column.type_oid), modifiers[column.name], False)
            for column in table.columns
        )
        return Relation(table.oid, table.schema, table.name, "", tuple(columns))
