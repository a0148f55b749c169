"""Turns rows in the text format into columns, and puts changed columns back. Compiled; see the .pxd.

An *image* is the new row of a change, or its old row or key. An UPDATE can have both, the old one first.
"""

from __future__ import annotations

from collections.abc import Sequence

import cython

from walbeam.errors import ProtocolError

if not cython.compiled:
    from walbeam.protocol.buffer import Buffer, read_u32, read_u64
    from walbeam.protocol.tuples import ChangeParser, skip_cell

_BEGIN, _INSERT, _UPDATE, _DELETE, _TRUNCATE, _NEW, _NULL, _TEXT = b"BIUDTNnt"
_TAB, _NEWLINE, _BACKSLASH = b"\t\n\\"
_UNESCAPED = bytes.maketrans(b"bfnrtv", b"\b\f\n\r\t\v")
# What `Cells.facts` holds for each image, as a NumPy type.
FACTS = [("operation", "u1"), ("image", "u1"), ("xid", ">u4"), ("lsn", ">i8"), ("time", ">i8"), ("order", ">i8")]


def count_changes(payload: bytes) -> int:
    data = payload
    end = len(payload)
    at = count = 0
    while at + 5 <= end:
        kind = data[at + 4]
        count += kind in (_INSERT, _UPDATE, _DELETE, _TRUNCATE)
        at += 4 + read_u32(data, at)
    return count


def _put_u64(out: Buffer, value: int) -> int:
    out.put_u32(value >> 32)
    return out.put_u32(value & 0xFFFFFFFF)


class Place:
    """Where a change stands: its transaction's commit, and the number of changes before it in that transaction."""

    def __init__(self, lsn: int = 0, time: int = 0, xid: int = 0, order: int = 0) -> None:
        self.lsn = lsn
        self.time = time
        self.xid = xid
        self.order = order


class Cells:
    """The images of one table. `tags` and `ends` have an entry for each cell, row by row."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.parser = ChangeParser(width, False)
        self.rows = 0
        self.facts = Buffer(64)
        self.tags = Buffer(64)
        self.ends = Buffer(64)  # where the cell's value ends in its column
        self.values = [Buffer(64) for _ in range(width)]

    def start_row(self, operation: int, image: int, place: Place) -> int:
        self.rows += 1
        self.facts.put_byte(operation)
        self.facts.put_byte(image)
        self.facts.put_u32(place.xid)
        _put_u64(self.facts, place.lsn)
        _put_u64(self.facts, place.time)
        return _put_u64(self.facts, place.order)

    def add_change(self, data: bytes, at: int, end: int, place: Place) -> int:
        self.parser.parse(data, at, end)
        if self.parser.old_at:
            self.add_tuple(data, data[at], self.parser.old_at, place)
        if self.parser.new_at:
            self.add_tuple(data, data[at], self.parser.new_at, place)
        return 0

    def add_tuple(self, data: bytes, operation: int, at: int, place: Place) -> int:
        self.start_row(operation, data[at], place)
        at += 3
        for out in self.values:
            following = skip_cell(data, at)
            if data[at] == _TEXT:
                out.put(data, at + 5, following - at - 5)
            self.tags.put_byte(data[at])
            self.ends.put_u32(out.size)
            at = following
        return 0

    def add_empty(self, operation: int, place: Place) -> int:
        self.start_row(operation, _NEW, place)
        for out in self.values:
            self.tags.put_byte(_NULL)
            self.ends.put_u32(out.size)
        return 0

    def add_copy(self, lines: bytes, operation: int, place: Place) -> int:
        """Take whole lines as COPY TO writes them."""
        if not lines.endswith(b"\n"):  # this also ends each scan below
            raise ProtocolError("the publisher sent a truncated row of a table copy")
        data = lines
        unescaped = _UNESCAPED
        end = len(lines)
        at = 0
        while at < end:
            self.start_row(operation, _NEW, place)
            at += self.width == 0
            for column in range(self.width):
                out = self.values[column]
                tag = _TEXT
                start = at
                while data[at] != _TAB and data[at] != _NEWLINE:
                    if data[at] == _BACKSLASH and at + 2 < end:
                        out.put(data, start, at - start)
                        at += 1
                        start = at + 1
                        if data[at] == ord("N"):
                            tag = _NULL
                        else:
                            out.put_byte(unescaped[data[at]])
                    at += 1
                if (data[at] == _NEWLINE) != (column + 1 == self.width):
                    raise ProtocolError("the publisher sent a row with the wrong number of columns")
                out.put(data, start, at - start)
                at += 1
                self.tags.put_byte(tag)
                self.ends.put_u32(out.size)
        return 0


def split(payload: bytes, tables: dict[int, Cells], place: Place) -> int:
    """Add each change to its table's cells. `place` is that of the first one, and moves along."""
    data = payload
    end = len(payload)
    at = 0
    while at + 5 <= end:
        following = at + 4 + read_u32(data, at)
        kind = data[at + 4]
        if following > end:
            raise ProtocolError("a run's payload is truncated")
        if kind in (_INSERT, _UPDATE, _DELETE) and at + 9 <= following:
            cells = tables[read_u32(data, at + 5)]
            cells.add_change(data, at + 4, following, place)
            place.order += 1
        elif kind == _TRUNCATE:
            for number in range((following - at - 10) // 4):
                cells = tables[read_u32(data, at + 10 + 4 * number)]
                cells.add_empty(kind, place)
            place.order += 1
        elif kind == _BEGIN and at + 25 <= following:
            place.lsn = read_u64(data, at + 5)
            place.time = read_u64(data, at + 13)
            place.xid = read_u32(data, at + 21)
            place.order = 0
        at = following
    return 0


class NewColumn:
    """A cell for each image of an insert, update or delete, to take the place of the publisher's."""

    def __init__(self, tags: bytes, offsets: Sequence[int], values: bytes) -> None:
        if len(offsets) != len(tags) + 1 or offsets[len(tags)] > len(values):
            raise ValueError("the offsets do not fit the column")
        self.tags = tags
        self.offsets = offsets
        self.values = values
        self.row = 0

    def put_next(self, out: Buffer) -> int:
        tag = self.tags[self.row]
        out.put_byte(tag)
        if tag == _TEXT:
            start = self.offsets[self.row]
            length = self.offsets[self.row + 1] - start
            out.put_u32(length)
            out.put(self.values, start, length)
        self.row += 1
        return 0


def splice(payload: bytes, replacements: dict[int, list[NewColumn | None]]) -> bytes:
    """Give the payload with some columns replaced, and all else as it is. `split` must have checked it."""
    data = payload
    end = len(payload)
    out = Buffer(end + end // 4)
    at = 0
    while at + 5 <= end:
        following = at + 4 + read_u32(data, at)
        kind = data[at + 4]
        is_row = kind in (_INSERT, _UPDATE, _DELETE) and at + 9 <= following
        columns = replacements.get(read_u32(data, at + 5)) if is_row else None
        if columns is None:
            out.put(data, at, following - at)
            at = following
            continue
        start = out.size
        out.put(data, at, 9)
        at += 9
        while at < following:
            out.put(data, at, 3)
            at += 3
            for column in columns:
                cell = at
                at = skip_cell(data, at)
                if column is None:
                    out.put(data, cell, at - cell)
                else:
                    column.put_next(out)
        size = out.size
        out.size = start
        out.put_u32(size - start - 4)
        out.size = size
    return out.copy(0, out.size)
