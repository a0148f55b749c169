"""One Parquet file of the change log: changes to one table, under one definition. docs/change-log.md has the format."""

from __future__ import annotations

import io
import json
import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from walbeam.io.arrow import values
from walbeam.io.arrow.images import NEW_IMAGE, UNCHANGED_TAG, UPDATE, Images, operation_names
from walbeam.io.changelog.directory import FORMAT, LogDirectory, table_folder
from walbeam.protocol.cells import Cells
from walbeam.protocol.lsn import POSTGRES_EPOCH
from walbeam.protocol.messages import Relation

ROW_GROUP_SIZE = 16 << 20  # of the rows as text
_OWN_NAME = re.compile(r"_(op|lsn|order|xid|commit_time|unchanged|verbatim|old|old_verbatim)_*", re.IGNORECASE)
_EPOCH_MICROSECONDS = int(POSTGRES_EPOCH.timestamp()) * 1_000_000


def _offsets(rows: Any, count: int) -> Any:
    """For a list column whose items belong to these rows, in ascending order."""
    return np.searchsorted(rows, np.arange(count + 1)).astype(np.int32)


class LogFile:
    """Add rows to `cells`, and `flush` them now and then. No descriptor stays open, so many can be in progress."""

    def __init__(self, directory: LogDirectory, relation: Relation) -> None:
        self.cells = Cells(len(relation.columns))
        self.folder = table_folder(relation.schema, relation.name)
        self._directory = directory
        self._relation = relation
        self._types = [values.arrow_type(column) for column in relation.columns]
        self._names: list[str] = []
        self._staged: str | None = None
        self._written = io.BytesIO()
        self._writer: pq.ParquetWriter | None = None

    def flush(self) -> None:
        if not self.cells.rows:
            return
        self._names = self._names or self._choose_names()
        batch = self._batch(Images(self._relation, self.cells))
        self.cells = Cells(len(self._types))
        if self._writer is None:
            key = [name for name, column in zip(self._names, self._relation.columns, strict=True) if column.in_identity]
            facts = {"format": FORMAT, "schema": self._relation.schema, "table": self._relation.name, "identity": key}
            schema = batch.schema.with_metadata({"walbeam": json.dumps(facts)})
            self._writer = pq.ParquetWriter(self._written, schema, compression="zstd")
        self._writer.write_batch(batch)
        self._append()

    def finish(self) -> str | None:
        """Give the name under which the file is staged, or None if it has no rows."""
        self.flush()
        if self._writer:
            self._writer.close()
            self._directory.seal(self._append())
        return self._staged

    def discard(self) -> None:
        if self._staged:
            self._directory.discard(self._staged)

    def _append(self) -> str:
        self._staged = self._staged or self._directory.new_file()
        with (self._directory.staging / self._staged).open("r+b") as file:  # fails if the start has been removed
            file.seek(0, io.SEEK_END)
            file.write(self._written.getvalue())
        self._written.seek(0)
        self._written.truncate()
        return self._staged

    def _choose_names(self) -> list[str]:
        """A name has one type in all of a table's files, so that readers can merge their schemas."""
        types = {
            column.name + "_" * bool(_OWN_NAME.fullmatch(column.name)): "_".join(re.findall(r"\w+", str(kind)))
            for column, kind in zip(self._relation.columns, self._types, strict=True)
        }
        first = self._directory.first_types(self.folder, types)
        return [name if first[name] == kind else f"{name}__{kind}" for name, kind in types.items()]

    def _batch(self, images: Images) -> pa.RecordBatch:
        """One row for each change: an update's old image joins its new one."""
        is_old = images.facts["image"] != NEW_IMAGE
        is_extra = is_old & (images.facts["operation"] == UPDATE)
        main = np.flatnonzero(~is_extra)
        follows_old = np.roll(is_extra, 1)[main]
        lacks_old = ~(follows_old | is_old[main])
        old = pa.array(main - follows_old, mask=lacks_old)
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
                **{name: column.take(main) for name, column in zip(self._names, typed, strict=True)},
                "_unchanged": pa.ListArray.from_arrays(_offsets(rows, len(main)), pa.array(self._names).take(places)),
                "_verbatim": verbatim.take(main),
                "_old": pa.StructArray.from_arrays(typed, self._names).take(old),
                "_old_verbatim": verbatim.take(old),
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
