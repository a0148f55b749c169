"""What a table copy does with its rows on their way, if there is a user's step or a change log."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from walbeam.io.arrow.images import COPY, SNAPSHOT
from walbeam.io.arrow.slices import BATCH_SIZE, size_of
from walbeam.io.changelog.directory import LogDirectory
from walbeam.io.changelog.table_files import TableFiles, with_paths
from walbeam.io.copy.ranges import CopyJob, RangeCopier, TableCopy
from walbeam.io.postgres.connections import Connection
from walbeam.io.source.publications import PublishedTable
from walbeam.io.state.outbox import Outbox
from walbeam.protocol.cells import Place
from walbeam.protocol.messages import Column, Relation
from walbeam.protocol.runs import RUN_SIZE
from walbeam.transforms.step import Step, rewrite_copy

# A transaction that commits at the snapshot's own LSN is not in the copy, and its changes count from 0.
_SNAPSHOT_ORDER, _COPY_ORDER = -2, -1


@dataclass(frozen=True)
class RowWork:
    step: Step | None
    change_log: LogDirectory | None


def _gather(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Join small chunks, since each costs a call of the step."""
    gathered, size = [], 0
    for chunk in chunks:
        gathered.append(chunk)
        if (size := size + len(chunk)) >= RUN_SIZE:
            gathered, size = [b"".join(gathered)], 0
            yield gathered.pop()
    if gathered:
        yield b"".join(gathered)


class RowCopier(RangeCopier):
    """Copies in the text format. A range's log files are durable before the range commits, with a record of them."""

    def __init__(self, job: CopyJob, stop: threading.Event | None, work: RowWork) -> None:
        super().__init__(job, stop)
        self._work = work

    def _copy_range(self, copy: TableCopy, number: int, condition: str, target: Connection) -> int:
        relation, directory, lsn = self._describe(copy.table), self._work.change_log, self._job.snapshot.lsn
        files = TableFiles(directory, relation) if directory else None
        self._rewrite = lambda _, chunks: self._pass_on(relation, chunks, files)
        if files and number == 0:
            files.cells.add_empty(SNAPSHOT, Place(lsn, order=_SNAPSHOT_ORDER % 2**64))
        try:
            count = super()._copy_range(copy, number, condition, target)
            if files:
                with self._writing():
                    staged = files.finish()
                table = copy.table
                named = with_paths(staged, table.schema, table.name, f"{lsn:016X}-copy-{table.oid}-{number}")
                Outbox(target, self._name).add_range(table.oid, copy.attempt, lsn, copy.ranges, named)
        except BaseException:
            if files:
                files.discard()
            raise
        return count

    def _pass_on(self, relation: Relation, chunks: Iterable[bytes], files: TableFiles | None) -> Iterator[bytes]:
        place = Place(self._job.snapshot.lsn, order=_COPY_ORDER % 2**64)
        for lines in _gather(chunks):
            if self._work.step:
                lines = rewrite_copy(self._work.step, relation, lines)
            for start in range(0, len(lines), 2 * RUN_SIZE):  # libpq keeps a copy of whatever it is given at once
                yield lines[start : start + 2 * RUN_SIZE]
            if files:
                files.cells.add_copy(lines, COPY, place)
                del lines
                if size_of(files.cells) >= BATCH_SIZE:
                    with self._writing():
                        files.flush()

    def _writing(self) -> AbstractContextManager[None]:
        return self._work.change_log.writing() if self._work.change_log else nullcontext()

    def _describe(self, table: PublishedTable) -> Relation:
        """The table as the stream's Relation message describes it, though with no replica identity."""
        query = "SELECT attname, atttypmod FROM pg_attribute WHERE attrelid = $1::oid"
        modifiers = dict(self._enter_source().rows(query, table.oid))
        columns = (
            Column(
                column.name, self._job.base_types.get(column.type_oid, column.type_oid), modifiers[column.name], False
            )
            for column in table.columns
        )
        return Relation(table.oid, table.schema, table.name, "", tuple(columns), self._job.encoding)
