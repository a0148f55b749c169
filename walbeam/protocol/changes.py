"""Reads a run's payload one change at a time, as objects. Values stay the bytes that the publisher sent. Compiled."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from enum import Enum
from typing import Final, Literal, NamedTuple

import cython

from walbeam.errors import ProtocolError
from walbeam.protocol import messages
from walbeam.protocol.runs import Table

if not cython.compiled:
    from walbeam.protocol.buffer import read_u32, read_u64
    from walbeam.protocol.tuples import ChangeParser, skip_cell


class _Unchanged(Enum):
    UNCHANGED = "unchanged"


UNCHANGED: Final = _Unchanged.UNCHANGED  # a TOAST value that the UPDATE did not touch; not NULL
Value = bytes | Literal[_Unchanged.UNCHANGED] | None
Row = list[Value]
_NULL_TAG, _UNCHANGED_TAG, _BEGIN, _SAVEPOINT = b"nuBX"
_OPERATIONS = {ord("I"): "insert", ord("U"): "update", ord("D"): "delete"}


class Change(NamedTuple):
    operation: str  # insert, update or delete
    relid: int
    old: Row | None  # only the identity's columns count
    new: Row | None


class Savepoint(NamedTuple):
    """The changes after it belong to another subtransaction."""


Frame = Change | Savepoint | messages.Message


def _frame_end(payload: bytes, start: int) -> int:
    following = start + 4 + read_u32(payload, start) if 0 <= start <= len(payload) - 5 else 0
    if not start + 4 < following <= len(payload):
        raise ProtocolError("a run's payload is truncated")
    return following


def frames(payload: bytes, start: int = 0, end: int | None = None) -> Iterator[tuple[int, int]]:
    """Give the start and end of each frame. Its message starts 4 bytes in."""
    end = len(payload) if end is None else end
    while start < end:
        following = _frame_end(payload, start)
        yield start, following
        start = following


def savepoint_offsets(payload: bytes) -> list[int]:
    return [start for start, _ in frames(payload) if payload[start + 4] == _SAVEPOINT]


def transaction_starts(payload: bytes) -> tuple[list[int], list[int]]:
    """Give the offset of each Begin, and the finish LSN that it names."""
    offsets, lsns = [], []
    at = 0
    while at < len(payload):
        following = _frame_end(payload, at)
        if payload[at + 4] == _BEGIN and at + 13 <= following:
            offsets.append(at)
            lsns.append(read_u64(payload, at + 5))
        at = following
    return offsets, lsns


def read_frames(
    payload: bytes, tables: dict[int, Table], start: int = 0, end: int | None = None
) -> Iterator[tuple[int, Frame]]:
    """Give each frame's offset and content."""
    parsers: dict[int, ChangeParser] = {}
    for at, _ in frames(payload, start, end):
        yield at, _read_frame(payload, tables, parsers, at)


def read_changes(payload: bytes, tables: dict[int, Table], start: int, end: int) -> Iterator[Frame]:
    """Give the row changes and truncates alone, which is quicker."""
    return read_at(payload, tables, (at for at, _ in frames(payload, start, end) if payload[at + 4] not in b"BCX"))


def read_at(payload: bytes, tables: dict[int, Table], offsets: Iterable[int]) -> Iterator[Frame]:
    parsers: dict[int, ChangeParser] = {}
    for at in offsets:
        yield _read_frame(payload, tables, parsers, at)


def _read_frame(payload: bytes, tables: dict[int, Table], parsers: dict[int, ChangeParser], at: int) -> Frame:
    following = _frame_end(payload, at)
    kind = payload[at + 4]
    if kind not in _OPERATIONS:
        return Savepoint() if kind == _SAVEPOINT else messages.decode(payload[at + 4 : following])
    relid = read_u32(payload, at + 5) if at + 9 <= following else 0
    if relid not in parsers:
        if relid not in tables:
            raise ProtocolError("the publisher sent a truncated row change, or one to an unknown table")
        parsers[relid] = ChangeParser(len(tables[relid].element_types), tables[relid].binary)
    parser = parsers[relid]
    parser.parse(payload, at + 4, following)
    old = _row(payload, parser.old_at + 3, parser.width) if parser.old_at else None
    new = _row(payload, parser.new_at + 3, parser.width) if parser.new_at else None
    return tuple.__new__(Change, (_OPERATIONS[kind], relid, old, new))  # the constructor is slow Python


def _row(payload: bytes, at: int, width: int) -> Row:
    row: Row = []
    for _ in range(width):
        tag, following = payload[at], skip_cell(payload, at)
        row.append(None if tag == _NULL_TAG else UNCHANGED if tag == _UNCHANGED_TAG else payload[at + 5 : following])
        at = following
    return row
