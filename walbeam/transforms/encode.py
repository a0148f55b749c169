"""Writes cells as PostgreSQL arrays and as COPY data. Compiled; see the .pxd.

The cells have been checked by `walbeam.protocol.tuples`.
"""

from __future__ import annotations

from array import array
from collections.abc import Sequence

import cython

if not cython.compiled:
    from walbeam.protocol.arrays import start_array
    from walbeam.protocol.buffer import Buffer, read_u32
    from walbeam.protocol.tuples import skip_cell

_NULL, _UNCHANGED = b"nu"
_NULL_LENGTH = 0xFFFFFFFF
_COPY_HEADER = b"PGCOPY\n\xff\r\n\0" + bytes(8)
_ESCAPES = bytes(dict(zip(b"\\\n\r\t", b"\\nrt", strict=True)).get(code, 0) for code in range(256))


def put_binary(out: Buffer, data: bytes | bytearray, cell: int) -> int:
    if data[cell] in (_NULL, _UNCHANGED):
        return out.put_u32(_NULL_LENGTH)
    length = read_u32(data, cell + 1)
    return out.put(data, cell + 1, 4 + length)


def likely_size(cells: int, payload_size: int) -> int:
    """Room to start with: a cell takes 4 bytes and a value, and the values all come out of the payload."""
    return 4 * cells + min(12 * cells, max(payload_size - cells, 0))


class ArrayWriter:
    """One array for each column, in binary form."""

    def __init__(self, element_types: Sequence[int], rows: int, payload_size: int) -> None:
        capacity = likely_size(rows, payload_size // max(len(element_types), 1))
        self.columns: list[Buffer] = []
        for element_type in element_types:
            self.columns.append(start_array(element_type, rows, capacity))

    def add(self, column: int, data: bytes | bytearray, cell: int) -> int:
        out = self.columns[column]
        return put_binary(out, data, cell)

    def array(self, column: int) -> bytes:
        """Give a column's array, once: its buffer is freed."""
        out = self.columns[column]
        self.columns[column] = Buffer(0)
        return out.copy(0, out.size)


class CopyWriter:
    def __init__(self, binary: bool, capacity: int) -> None:
        self.binary = binary
        self.out = Buffer(capacity + len(_COPY_HEADER) + 2)
        if binary:
            self.out.put(_COPY_HEADER, 0, len(_COPY_HEADER))

    def add(self, data: bytes, cells: array[int], width: int) -> int:
        if self.binary:
            self.out.put_byte(width >> 8)
            self.out.put_byte(width & 0xFF)
            for column in range(width):
                put_binary(self.out, data, cells[column])
        else:
            for column in range(width):
                self.put_text(data, cells[column])
                self.out.put_byte(ord("\t") if column + 1 < width else ord("\n"))
        return 0

    def put_text(self, data: bytes, cell: int) -> int:
        out = self.out
        if data[cell] == _NULL:
            out.put_byte(ord("\\"))
            return out.put_byte(ord("N"))
        escapes = _ESCAPES
        start = cell + 5
        end = skip_cell(data, cell)
        for at in range(cell + 5, end):
            escape = escapes[data[at]]
            if escape:
                out.put(data, start, at - start)
                out.put_byte(ord("\\"))
                out.put_byte(escape)
                start = at + 1
        return out.put(data, start, end - start)

    def finish(self) -> bytes:
        if self.binary:
            self.out.put_byte(0xFF)
            self.out.put_byte(0xFF)
        return self.out.copy(0, self.out.size)
