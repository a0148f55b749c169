"""One Parquet file of the change log: changes to one table, under one definition. docs/change-log.md has the format."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from walbeam.io.arrow import values
from walbeam.io.arrow.images import NEW_IMAGE, UNCHANGED_TAG, UPDATE, Images, operation_names
from walbeam.io.changelog.directory import FORMAT, LogDirectory, table_folder
from walbeam.protocol.lsn import POSTGRES_EPOCH
from walbeam.protocol.messages import Relation

_OWN_NAME = re.compile(r"_(op|lsn|order|xid|commit_time|unchanged|verbatim|old|old_verbatim)_*", re.IGNORECASE)
# A dictionary, statistics and a page of version 1 would each take another copy of a value.
_FOR_LARGE_VALUES: dict[str, Any] = {"use_dictionary": False, "write_statistics": False, "data_page_version": "2.0"}
_EPOCH_MICROSECONDS = int(POSTGRES_EPOCH.timestamp()) * 1_000_000


def _offsets(rows: Any, count: int) -> Any:
    """For a list column whose items belong to these rows, in ascending order."""
    return np.searchsorted(rows, np.arange(count + 1)).astype(np.int32)


def _take(column: pa.Array, rows: Any, missing: Any = None) -> pa.Array:
    """The values of these ascending rows, with null where `missing`. It copies only if it must."""
    if column.null_count == len(column) or (missing is not None and missing.all()):
        return pa.nulls(len(rows), column.type)
    if rows[-1] - rows[0] + 1 == len(rows) and (missing is None or not missing.any()):
        return column.slice(rows[0], len(rows))
    return column.take(pa.array(rows, mask=missing))


class _Sink(io.RawIOBase):
    """Has its file open only within `opened`, so that many can be in progress without a descriptor each.

    What comes at other times is dropped: the footer that pyarrow writes when the writer of an abandoned file is freed.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: BinaryIO | None = None

    @contextmanager
    def opened(self) -> Iterator[None]:
        with self._path.open("r+b") as self._file:  # fails if the start has been removed
            try:
                self._file.seek(0, io.SEEK_END)
                yield
            finally:
                self._file = None

    def writable(self) -> bool:
        return True

    def close(self) -> None:
        """It must stay open for that footer, even if it is freed first."""

    def write(self, data: Any) -> int:
        return self._file.write(data) if self._file else len(data)


class LogFile:
    """Writes to the empty file `staged` in the log's staging folder."""

    def __init__(self, directory: LogDirectory, staged: str, relation: Relation, large_values: bool = False) -> None:
        self.column_chunks = 0  # one for each column of each row group
        self._directory = directory
        self._staged = staged
        self._relation = relation
        self._types = [values.arrow_type(column) for column in relation.columns]
        self._names = self._choose_names()
        self._options = _FOR_LARGE_VALUES if large_values else {}
        self._sink = _Sink(directory.staging / staged)
        self._writer: pq.ParquetWriter | None = None

    def write(self, images: Images) -> None:
        """Add one row group."""
        batch = self._batch(images)
        del images  # frees the text of each column that has another type
        with self._sink.opened():
            self._writer = self._writer or self._start(batch.schema)
            self._writer.write_batch(batch)
        self.column_chunks += batch.num_columns + len(self._names)

    def close(self) -> None:
        """Make the file whole and durable. It must have a row group."""
        assert self._writer
        with self._sink.opened():
            self._writer.close()
        self._directory.seal(self._staged)

    def _start(self, schema: pa.Schema) -> pq.ParquetWriter:
        key = [name for name, column in zip(self._names, self._relation.columns, strict=True) if column.in_identity]
        facts = {"format": FORMAT, "schema": self._relation.schema, "table": self._relation.name, "identity": key}
        schema = schema.with_metadata({"walbeam": json.dumps(facts)})
        return pq.ParquetWriter(self._sink, schema, compression="zstd", **self._options)

    def _choose_names(self) -> list[str]:
        """A name has one type in all of a table's files, so that readers can merge their schemas."""
        types = {
            column.name + "_" * bool(_OWN_NAME.fullmatch(column.name)): "_".join(re.findall(r"\w+", str(kind)))
            for column, kind in zip(self._relation.columns, self._types, strict=True)
        }
        first = self._directory.first_types(table_folder(self._relation.schema, self._relation.name), types)
        names = []
        for name, kind in types.items():
            if first[name] != kind:
                name = f"{name}__{kind}"
                while name in first:  # the table has or had a column that is called so
                    name += "_"
            names.append(name)
        return names

    def _batch(self, images: Images) -> pa.RecordBatch:
        """One row for each change: an update's old image joins its new one."""
        is_old = images.facts["image"] != NEW_IMAGE
        is_extra = is_old & (images.facts["operation"] == UPDATE)
        main = np.flatnonzero(~is_extra)
        follows_old = np.roll(is_extra, 1)[main]
        lacks_old = ~(follows_old | is_old[main])
        old = main - follows_old
        facts = {name: images.facts[name][main].astype(np.int64) for name in images.facts.dtype.names}
        is_copied = facts["order"] < 0
        columns = {
            "_op": operation_names(facts["operation"]),
            "_lsn": facts["lsn"],
            "_order": facts["order"],
            "_xid": pa.array(facts["xid"], mask=is_copied),
            "_commit_time": pa.array(facts["time"] + _EPOCH_MICROSECONDS, values.INSTANT, mask=is_copied),
        }
        if self._names:
            typed = [values.parse(texts, kind) for texts, kind in zip(images.texts, self._types, strict=True)]
            rows, places = np.nonzero(images.tags.T[main] == UNCHANGED_TAG)
            verbatim = self._verbatim(images.texts, typed)
            columns |= {
                **{name: _take(column, main) for name, column in zip(self._names, typed, strict=True)},
                "_unchanged": pa.ListArray.from_arrays(_offsets(rows, len(main)), pa.array(self._names).take(places)),
                "_verbatim": verbatim.take(main),
                "_old": _take(pa.StructArray.from_arrays(typed, self._names), old, lacks_old),
                "_old_verbatim": verbatim.take(pa.array(old, mask=lacks_old)),
            }
        return pa.record_batch(columns)

    def _verbatim(self, texts: list[pa.Array], typed: list[pa.Array]) -> pa.Array:
        """The text of each value that its column's type cannot hold."""
        rows, names, found = [np.empty(0, np.int64)], [], [pa.array([], pa.string())]
        for name, text, column in zip(self._names, texts, typed, strict=True):
            if column.null_count != text.null_count:
                rows.append(np.flatnonzero(values.is_present(text) & ~values.is_present(column)))
                names += [name] * len(rows[-1])
                found.append(text.take(rows[-1]))
        owners = np.concatenate(rows)
        order = np.argsort(owners, kind="stable")
        keys, items = pa.array(names, pa.string()).take(order), pa.concat_arrays(found).take(order)
        return pa.MapArray.from_arrays(_offsets(owners[order], len(texts[0])), keys, items)
