"""PostgreSQL's arrays of one dimension, as parameters of statements. Compiled; see the .pxd."""

from __future__ import annotations

from collections.abc import Iterable

import cython

if not cython.compiled:
    from walbeam.protocol.buffer import Buffer, read_u32

_HEADER_SIZE = 20
_NULL_LENGTH = 0xFFFFFFFF


def start_array(element_type: int, length: int, capacity: int) -> Buffer:
    """The header of an array in binary form, with room for `capacity` bytes of elements."""
    out = Buffer(_HEADER_SIZE + capacity)
    out.put_u32(1)  # dimensions
    out.put_u32(1)  # may hold NULL
    out.put_u32(element_type)
    out.put_u32(length)
    out.put_u32(1)  # lower bound
    return out


def binary_array(element_type: int, values: list[bytes | None]) -> bytes:
    out = start_array(element_type, len(values), 4 * len(values))
    for value in values:
        if value is None:
            out.put_u32(_NULL_LENGTH)
        else:
            out.put_u32(len(value))
            out.put(value, 0, len(value))
    return out.copy(0, out.size)


def text_array(values: Iterable[bytes | None]) -> bytes:
    """The text form, which the server reads with the input function of whatever element type the parameter has."""
    return b"{%b}" % b",".join(
        [
            b"NULL" if value is None else b'"%b"' % value.replace(b"\\", b"\\\\").replace(b'"', b'\\"')
            for value in values
        ]
    )


def elements(array: bytes) -> list[bytes | None]:
    """The values of an array that walbeam has written in binary form."""
    data = array
    values: list[bytes | None] = []
    at = _HEADER_SIZE
    while at + 4 <= len(array):
        length = read_u32(data, at)
        at += 4
        if length == _NULL_LENGTH:
            values.append(None)
        else:
            values.append(array[at : at + length])
            at += length
    return values
