"""Reads a run's payload one change at a time, as objects. Values stay the bytes that the publisher sent. Compiled."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from enum import Enum
from typing import Final, Literal, NamedTuple

from walbeam.errors import ProtocolError
from walbeam.protocol import messages
from walbeam.protocol.runs import Table


class _Unchanged(Enum):
    UNCHANGED = "unchanged"


UNCHANGED: Final = _Unchanged.UNCHANGED  # a TOAST value that the UPDATE did not touch; not NULL
Value = bytes | Literal[_Unchanged.UNCHANGED] | None
Row = list[Value]
_LENGTH = struct.Struct(">I").unpack_from
_NULL_TAG, _UNCHANGED_TAG, _TEXT_TAG, _BINARY_TAG, _NEW_TAG, _SAVEPOINT = b"nutbNX"
_OPERATIONS = {ord("I"): "insert", ord("U"): "update", ord("D"): "delete"}


class Change(NamedTuple):
    operation: str  # insert, update or delete
    relid: int
    old: Row | None  # only the identity's columns count
    new: Row | None


class Savepoint(NamedTuple):
    """A mark: the changes after it belong to another subtransaction."""


Frame = Change | Savepoint | messages.Message


def frames(payload: bytes, start: int = 0, end: int | None = None) -> Iterator[tuple[int, int]]:
    """Give the start and end of each frame. Its message starts 4 bytes in."""
    end = len(payload) if end is None else end
    while start < end:
        following = start + 4 + _LENGTH(payload, start)[0]
        yield start, following
        start = following


def savepoint_offsets(payload: bytes) -> list[int]:
    return [start for start, _ in frames(payload) if payload[start + 4] == _SAVEPOINT]


def read_frames(
    payload: bytes, tables: dict[int, Table], start: int = 0, end: int | None = None
) -> Iterator[tuple[int, Frame]]:
    """Give each frame's offset and content."""
    for at, following in frames(payload, start, end):
        yield at, _read_frame(payload, tables, at, following)


def read_changes(payload: bytes, tables: dict[int, Table], start: int, end: int) -> Iterator[Frame]:
    """Give the row changes and truncates alone, which is quicker."""
    for at, following in frames(payload, start, end):
        if payload[at + 4] not in b"BCX":
            yield _read_frame(payload, tables, at, following)


def _read_frame(payload: bytes, tables: dict[int, Table], at: int, following: int) -> Frame:
    kind = payload[at + 4]
    if kind not in _OPERATIONS:
        return Savepoint() if kind == _SAVEPOINT else messages.decode(payload[at + 4 : following])
    try:
        return _change(payload, at + 4, following, tables)
    except (struct.error, LookupError) as error:
        raise ProtocolError("the publisher sent a truncated or malformed row change") from error


def _change(payload: bytes, at: int, end: int, tables: dict[int, Table]) -> Change:
    operation = _OPERATIONS[payload[at]]
    (relid,) = _LENGTH(payload, at + 1)
    table = tables[relid]
    old = new = None
    at += 5
    if operation != "insert" and payload[at] in b"KO":
        old, at = _row(payload, at + 1, table)
    if operation != "delete" and payload[at] == _NEW_TAG:
        new, at = _row(payload, at + 1, table)
    if at != end or (old if operation == "delete" else new) is None:
        raise LookupError(at)
    return Change(operation, relid, old, new)


def _row(payload: bytes, at: int, table: Table) -> tuple[Row, int]:
    if payload[at] << 8 | payload[at + 1] != len(table.element_types):
        raise LookupError(at)
    at += 2
    value_tag = _BINARY_TAG if table.binary else _TEXT_TAG
    row: Row = []
    for _ in table.element_types:
        tag = payload[at]
        if tag == value_tag:
            start = at + 5
            at = start + _LENGTH(payload, at + 1)[0]
            row.append(payload[start:at])
        elif tag in (_NULL_TAG, _UNCHANGED_TAG):
            at += 1
            row.append(None if tag == _NULL_TAG else UNCHANGED)
        else:
            raise LookupError(at)
    return row, at
