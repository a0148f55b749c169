"""Gathers changes table by table, and decides when they are written, so that memory stays bounded."""

from __future__ import annotations

import pyarrow as pa

from walbeam.io.arrow.images import Images
from walbeam.io.arrow.slices import BATCH_SIZE, size_of
from walbeam.io.changelog.directory import LogDirectory, table_folder
from walbeam.io.changelog.parquet_file import LogFile
from walbeam.io.state.outbox import StagedFile
from walbeam.protocol.cells import Cells, Place, split
from walbeam.protocol.messages import Relation

# Until a file ends, its writer keeps about a kilobyte for each column of each row group. This many may be kept at once.
MOST_COLUMN_CHUNKS = 20_000
MOST_WAITING = 64 << 20  # in all tables of a part
LARGE_VALUES = 32 << 20  # more than a batch and a block together, so only a very large row gets there
_WRITER_CHUNKS = 200  # what a writer itself takes, in that unit
_EMPTY_COLUMN_SIZE = 256


class TableFiles:
    """The changes to one table under one definition. Add them to `cells`, and `flush` once that is large."""

    def __init__(self, directory: LogDirectory, relation: Relation) -> None:
        self.cells = Cells(len(relation.columns))
        self._directory = directory
        self._relation = relation
        self._file: LogFile | None = None
        self._staged: list[str] = []

    @property
    def column_chunks(self) -> int:
        return _WRITER_CHUNKS + self._file.column_chunks if self._file else 0

    def flush(self) -> None:
        """Write the waiting rows as a row group. Very large values get a file of their own."""
        if not self.cells.rows:
            return
        large_values = sum(values.size for values in self.cells.values) > LARGE_VALUES
        cells, self.cells = self.cells, Cells(self.cells.width)
        if large_values:
            self.end_file()
        if self._file is None:
            self._staged.append(self._directory.new_file())
            self._file = LogFile(self._directory, self._staged[-1], self._relation, large_values)
        self._file.write(Images(self._relation, cells))
        if large_values or self.column_chunks > MOST_COLUMN_CHUNKS:
            self.end_file()
        if large_values:
            pa.default_memory_pool().release_unused()

    def end_file(self) -> None:
        """Any further rows start another file."""
        if self._file:
            self._file.close()
            self._file = None

    def finish(self) -> list[str]:
        """Make all rows durable, and give the names under which their files are staged."""
        self.flush()
        self.end_file()
        return self._staged

    def discard(self) -> None:
        for name in self._staged:
            self._directory.discard(name)


def with_paths(staged: list[str], schema: str, table: str, stem: str) -> list[StagedFile]:
    """The first file is called `stem`, and any others have their number after it."""
    start = f"{table_folder(schema, table)}/{stem}"
    return [StagedFile(name, f"{start}{f'-{n}' if n else ''}.parquet") for n, name in enumerate(staged)]


class PartFiles:
    """The files of one part of the outbox. The same changes always give the same files."""

    def __init__(self, directory: LogDirectory) -> None:
        self._directory = directory
        self._staged: dict[Relation, list[str]] = {}  # of every table, in the order in which they came
        self._open: dict[Relation, TableFiles] = {}
        self._sizes: dict[Relation, int] = {}  # of the rows that wait in each open table
        self._waiting = 0  # their sum
        self._full: list[Relation] = []  # those that have enough for a row group
        self._column_chunks = 0

    def add(self, frames: bytes, relations: list[Relation], place: Place) -> None:
        """`place` is that of the first change, and moves along."""
        for relation in relations:
            if relation not in self._open:
                self._staged.setdefault(relation, [])
                self._open[relation] = TableFiles(self._directory, relation)
        split(frames, {relation.relid: self._open[relation].cells for relation in relations}, place)
        for relation in relations:
            if self._weigh(relation) >= BATCH_SIZE:
                self._full.append(relation)

    def make_room(self) -> None:
        """Write what is due. Of very many tables, those with the most rows are ended early, and get several files."""
        while self._full:
            table = self._open[relation := self._full.pop()]
            self._column_chunks -= table.column_chunks
            table.flush()
            self._column_chunks += table.column_chunks
            self._weigh(relation)
            if self._column_chunks > MOST_COLUMN_CHUNKS:
                self._end(relation)
        if self._waiting > MOST_WAITING:
            by_size = sorted(self._sizes, key=self._sizes.__getitem__)
            while self._waiting > MOST_WAITING * 3 // 4:
                self._end(by_size.pop())

    def finish(self, stem: str) -> list[StagedFile]:
        for relation in list(self._open):
            self._end(relation)
        return [
            file
            for number, (relation, staged) in enumerate(self._staged.items())
            for file in with_paths(staged, relation.schema, relation.name, f"{stem}-{number}")
        ]

    def _weigh(self, relation: Relation) -> int:
        size = size_of(self._open[relation].cells) + _EMPTY_COLUMN_SIZE * (len(relation.columns) + 4)
        self._waiting += size - self._sizes.get(relation, 0)
        self._sizes[relation] = size
        return size

    def _end(self, relation: Relation) -> None:
        table = self._open.pop(relation)
        self._waiting -= self._sizes.pop(relation)
        self._column_chunks -= table.column_chunks
        self._staged[relation] += table.finish()
