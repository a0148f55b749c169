"""A table's rows, from the stream or from a copy, as Arrow columns of text."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from walbeam.io.arrow.values import assemble, contents
from walbeam.protocol import encodings, messages
from walbeam.protocol.buffer import Buffer
from walbeam.protocol.cells import FACTS, Cells
from walbeam.protocol.messages import Relation

# The first four are pgoutput's. A snapshot stands before the rows of each table copy.
OPERATIONS = {"I": "insert", "U": "update", "D": "delete", "T": "truncate", "S": "snapshot", "C": "copy"}
TRUNCATE, SNAPSHOT, COPY, UPDATE = b"TSCU"
NEW_IMAGE, KEY_IMAGE = b"NK"
TEXT_TAG, NULL_TAG, UNCHANGED_TAG = b"tnu"
_OPERATION_NAMES = pa.array([OPERATIONS.get(chr(code)) for code in range(128)])


def relation_of(definition: bytes, base_types: Mapping[int, int]) -> Relation:
    """Decode a Relation message, with each domain replaced by its base type."""
    relation = messages.decode(definition)
    assert isinstance(relation, Relation)
    columns = (c._replace(type_oid=base_types.get(c.type_oid, c.type_oid)) for c in relation.columns)
    return relation._replace(columns=tuple(columns))


def operation_names(codes: Any) -> pa.Array:
    return _OPERATION_NAMES.take(np.ascontiguousarray(codes))


def _bytes(buffer: Buffer) -> bytes:
    return buffer.copy(0, buffer.size)


def _listed(sent: pa.Array) -> Any:
    return sent.view(pa.binary()).to_pylist()


class Images:
    """Old and new images in the order of the stream. `facts` and each of `tags` and `texts` have an entry for each.

    `texts` are in UTF-8, and `as_sent` has the same columns in the rows' own encoding.
    """

    def __init__(self, relation: Relation, cells: Cells, truncates: bool = True) -> None:
        """This takes the values out of `cells`, so that a large one is not held twice."""
        self.relation = relation
        facts = np.frombuffer(_bytes(cells.facts), FACTS)
        shape = (cells.rows, cells.width)
        tags = np.frombuffer(_bytes(cells.tags), np.uint8).reshape(shape)
        ends = np.frombuffer(_bytes(cells.ends), ">u4").reshape(shape)
        if not truncates and not (wanted := facts["operation"] != TRUNCATE).all():
            facts, tags, ends = facts[wanted], tags[wanted], ends[wanted]
        offsets = np.zeros((cells.width, len(facts) + 1), np.int32)
        offsets[:, 1:] = ends.T
        self.facts: Any = facts
        self.tags: Any = np.ascontiguousarray(tags.T)
        self.as_sent = [
            assemble(pa.string(), column_tags == TEXT_TAG, column_offsets, _bytes(cells.values.pop(0)))
            for column_tags, column_offsets in zip(self.tags, offsets, strict=True)
        ]
        self.texts = self.as_sent if relation.encoding == encodings.UTF8 else [*map(self._decoded, self.as_sent)]

    def __len__(self) -> int:
        return len(self.facts)

    def encoded(self, column: int, texts: pa.Array) -> pa.Array:
        """New texts for a column in the rows' own encoding. One that is as it was keeps its bytes."""
        if self.relation.encoding == encodings.UTF8:
            return texts
        rows = zip(texts.to_pylist(), self.texts[column].to_pylist(), _listed(self.as_sent[column]), strict=True)
        encoded = [
            sent if new == old else None if new is None else encodings.encode(new, self.relation.encoding)
            for new, old, sent in rows
        ]
        return pa.array(encoded, pa.binary()).view(pa.string())

    def _decoded(self, sent: pa.Array) -> pa.Array:
        if contents(sent)[1].isascii():
            return sent
        decoded = (
            None if value is None else encodings.decode(value, self.relation.encoding) for value in _listed(sent)
        )
        return pa.array(decoded, pa.string())

    def absent(self, column: int) -> Any:
        """Where the publisher sent no value: an unchanged TOAST value, or a column beside an old key."""
        unchanged = self.tags[column] == UNCHANGED_TAG
        return (
            unchanged if self.relation.columns[column].in_identity else unchanged | (self.facts["image"] == KEY_IMAGE)
        )
