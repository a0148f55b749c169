"""A user's own step: changes the values of rows, as typed Arrow batches, before anything stores them."""

from __future__ import annotations

import logging
import traceback
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from apache_beam.pvalue import PCollection

from walbeam.errors import Feature, RestartNeeded, WalbeamError
from walbeam.io.arrow import values
from walbeam.io.arrow.images import COPY, NEW_IMAGE, NULL_TAG, TEXT_TAG, Images, operation_names, relation_of
from walbeam.io.arrow.slices import slice_frames
from walbeam.io.postgres.catalog import TableName
from walbeam.protocol import schema_changes
from walbeam.protocol.cells import Cells, NewColumn, Place, splice, split
from walbeam.protocol.messages import Relation
from walbeam.protocol.runs import Kind, Run

log = logging.getLogger(__name__)
_COPY_ESCAPES = {"\\": "\\\\", "\n": "\\n", "\r": "\\r", "\t": "\\t"}
_SEARCH_SIZE = 1 << 20  # NumPy needs as much memory again as it searches at once


class StepError(WalbeamError):
    """A step has raised an exception, or returned a batch that does not fit.

    The message is stored on the target, so it quotes no value, and not the exception's own text either.
    """


class Changes:
    """Some rows of one table: new rows, and the old rows or keys by which updates and deletes find theirs."""

    def __init__(self, images: Images) -> None:
        self._images = images
        self._names = [column.name for column in images.relation.columns]
        self.table = TableName(images.relation.schema, images.relation.name)
        """The table's schema and name on the publisher."""

    @cached_property
    def rows(self) -> pa.RecordBatch:
        """The published columns, typed."""
        pairs = zip(self._images.relation.columns, self._images.texts, strict=True)
        columns = [values.clamp(values.parse(texts, values.arrow_type(column)), texts) for column, texts in pairs]
        return pa.record_batch(columns, names=self._names)

    @property
    def operations(self) -> pa.Array:
        """For each row: "insert", "update", "delete" or "copy"."""
        return operation_names(self._images.facts["operation"])

    @property
    def is_old(self) -> pa.Array:
        """For each row, whether it is an old row or key."""
        return pa.array(self._images.facts["image"] != NEW_IMAGE)

    def absent(self, column: str) -> pa.Array:
        """Where a null stands for a value that was not sent. It stays unsent, whatever the step puts there."""
        return pa.array(self._images.absent(self._index(column)))

    def replace(self, **columns: Any) -> pa.RecordBatch:
        """`rows`, with these columns replaced by arrays or lists."""
        rows = self.rows
        for name, column in columns.items():
            rows = rows.set_column(self._index(name), name, _as_array(column))
        return rows

    def _index(self, column: str) -> int:
        if column not in self._names:
            raise _failure(f"names the column {column}, which {self.table} does not publish")
        return self._names.index(column)


Step = Callable[[Changes], pa.RecordBatch]


def _as_array(column: Any) -> pa.Array:
    if isinstance(column, pa.ChunkedArray):
        return column.combine_chunks()
    return column if isinstance(column, pa.Array) else pa.array(column)


def _failure(what: str) -> StepError:
    return StepError(f"The step {what}. Nothing is lost: mend the step and run again.")


def _call(step: Step, changes: Changes, count: int) -> pa.RecordBatch | pa.Table:
    try:
        result = step(changes)
    except StepError:
        raise
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__, 2)[-1]
        log.error("The step raised %s: %s", type(error).__name__, error)
        place = f"{frame.filename}, line {frame.lineno}"
        raise _failure(f"raised {type(error).__name__} for {changes.table} ({place})") from error
    if not isinstance(result, pa.RecordBatch | pa.Table):
        raise _failure(f"returned {type(result).__name__} for {changes.table}, not a pyarrow.RecordBatch")
    if sorted(result.schema.names) != sorted(changes.rows.schema.names):
        got, wanted = (", ".join(batch.schema.names) for batch in (result, changes.rows))
        raise _failure(f"returned the columns ({got}) for {changes.table}, not ({wanted})")
    if result.num_rows != count:
        raise _failure(f"returned {result.num_rows} rows of {changes.table} for the {count} that it got")
    return result


def changed_texts(step: Step, images: Images) -> dict[int, pa.Array]:
    """Run the step, and give the text of each column that it has changed. An equal value keeps its bytes."""
    if not len(images) or not images.texts:
        return {}
    changes = Changes(images)
    result = _call(step, changes, len(images))
    changed = {}
    for number, column in enumerate(images.relation.columns):
        before, after = changes.rows.column(number), _as_array(result.column(column.name))
        if after.equals(before) and not pa.types.is_floating(after.type):  # to Arrow, -0 equals 0
            continue
        same = values.are_same(before, after) if after.type == before.type != pa.string() else None
        if same is not None and len(before) - same.true_count == before.null_count == after.null_count:
            continue
        try:
            texts = values.to_text(after)
        except TypeError:
            raise _failure(f"returned {after.type} for {changes.table}.{column.name}, not its text form") from None
        try:
            changed[number] = images.encoded(
                number, texts if same is None else pc.if_else(same, images.texts[number], texts)
            )
        except UnicodeError:
            encoding = images.relation.encoding
            raise _failure(f"returned a character for {changes.table}.{column.name} that {encoding} lacks") from None
    return changed


def rewrite_copy(step: Step, relation: Relation, lines: bytes) -> bytes:
    """Pass whole lines in COPY's text format through the step."""
    cells = Cells(len(relation.columns))
    cells.add_copy(lines, COPY, Place())
    images = Images(relation, cells)
    changed = changed_texts(step, images)
    if not changed:
        return lines
    columns = [changed.get(number, texts) for number, texts in enumerate(images.as_sent)]
    del images, changed  # each stage frees the one before, since a row can be large
    fields: list[pa.Array | str] = []
    while columns:
        fields += [_escaped(columns.pop(0)), "\t" if columns else "\n"]
    rows = pc.binary_join_element_wise(*fields, "", null_handling="replace", null_replacement="\\N")
    del fields
    return values.contents(rows)[1]


def _escaped(texts: pa.Array) -> pa.Array:
    data = np.frombuffer(texts.buffers()[2] or b"", np.uint8)
    for character, escape in _COPY_ESCAPES.items():
        if any(ord(character) in data[at : at + _SEARCH_SIZE] for at in range(0, len(data), _SEARCH_SIZE)):
            texts = pc.replace_substring(texts, character, escape)
    return texts


def _new_column(images: Images, number: int, texts: pa.Array) -> NewColumn:
    tags = np.where(values.is_present(texts), np.uint8(TEXT_TAG), np.uint8(NULL_TAG))
    return NewColumn(np.where(images.absent(number), images.tags[number], tags).tobytes(), *values.contents(texts))


def rewrite_run(run: Run, step: Step, base_types: Mapping[int, int]) -> Run:
    if run.released or run.kind is Kind.PLACEHOLDER:
        raise _failure("comes after Dispatch, which holds rows back from it")
    if not run.payload or schema_changes.RELID in run.tables:
        return run
    relations = {relid: relation_of(table.definition, base_types) for relid, table in run.tables.items()}
    slices = slice_frames(run.payload, max((len(relation.columns) for relation in relations.values()), default=0))
    try:
        for number, frames in enumerate(slices):
            if replacements := _replacements(frames, step, relations):
                slices[number] = splice(frames, replacements)
    except StepError:
        if run.kind is not Kind.SEGMENT:
            raise
        reason = f"The step fails on the streamed transaction {run.xid}, which may yet abort."
        raise RestartNeeded(reason, {Feature.STREAMING}) from None
    return replace(run, payload=b"".join(slices))


def _replacements(frames: bytes, step: Step, relations: dict[int, Relation]) -> dict[int, list[NewColumn | None]]:
    """For each table that the step changes, its changed columns, with None for the others."""
    cells = {relid: Cells(len(relation.columns)) for relid, relation in relations.items()}
    split(frames, cells, Place())
    replacements = {}
    for relid, relation in relations.items():
        images = Images(relation, cells.pop(relid), truncates=False)
        if changed := changed_texts(step, images):
            images.texts.clear()  # a large value is not held beside its replacement
            replacements[relid] = [
                _new_column(images, number, changed.pop(number)) if number in changed else None
                for number in range(len(relation.columns))
            ]
    return replacements


class Rewrite(beam.PTransform):  # type: ignore[type-arg]
    """Passes the rows of runs in the text format through a step. Only values change: order and frames stay.

    It belongs between Read and Dispatch. Without a step it adds nothing to the pipeline.
    """

    def __init__(self, step: Step | None, base_types: Mapping[int, int] | None = None) -> None:
        super().__init__()
        self._step = step
        self._base_types = dict(base_types or {})
        self.is_missing = step is not None  # from the pipeline

    def expand(self, runs: PCollection[Run]) -> PCollection[Run]:
        self.is_missing = False
        if self._step is None:
            return runs
        rewritten: PCollection[Run] = runs | "Step" >> beam.Map(rewrite_run, self._step, self._base_types)
        return rewritten
