"""Parses and checks pgoutput's Insert, Update and Delete messages. Compiled; see the .pxd.

A *cell* is one value of a tuple: a tag, then a length and bytes unless the value is NULL or unchanged.
"""

from __future__ import annotations

from array import array

import cython

from walbeam.errors import ProtocolError

if not cython.compiled:
    from walbeam.protocol.buffer import read_u32

_INSERT, _DELETE, _NEW, _KEY, _OLD, _NULL, _UNCHANGED, _TEXT, _BINARY = b"IDNKOnutb"


def skip_cell(data: bytes | bytearray, at: int) -> int:
    """Give the end of a cell that `ChangeParser` has checked."""
    tag = data[at]
    if tag in (_NULL, _UNCHANGED):
        return at + 1
    return at + 5 + read_u32(data, at + 1)


class ChangeParser:
    """For the changes of one table. After `parse`, the attributes say where that change's cells are."""

    def __init__(self, width: int, binary: bool) -> None:
        self.width = width
        self.value_tag = _BINARY if binary else _TEXT
        self.old_at = self.new_at = 0  # of the tuple's tag, which its first cell follows after 3 bytes; 0 if absent
        self.old_cells = array("q", [0]) * (width + 1)
        self.new_cells = array("q", [0]) * (width + 1)

    def parse(self, data: bytes, at: int, end: int) -> int:
        """Take the message `data[at:end]`, or raise ProtocolError."""
        kind = data[at]
        at += 5
        self.old_at = self.new_at = 0
        if kind != _INSERT and at < end and data[at] in (_KEY, _OLD):
            self.old_at = at
            at = self.parse_tuple(data, at + 1, end, True)
        if kind != _DELETE and at < end and data[at] == _NEW:
            self.new_at = at
            at = self.parse_tuple(data, at + 1, end, False)
        if at != end or (self.old_at if kind == _DELETE else self.new_at) == 0:
            raise ProtocolError("the publisher sent a truncated or malformed row change")
        return 0

    def parse_tuple(self, data: bytes, at: int, end: int, old: bool) -> int:
        if at + 2 > end or data[at] << 8 | data[at + 1] != self.width:
            raise ProtocolError("the publisher sent a row with the wrong number of columns")
        at += 2
        for column in range(self.width):
            tag = data[at] if at < end else 0
            if tag not in (_NULL, _UNCHANGED) and (tag != self.value_tag or at + 5 > end):
                raise ProtocolError("the publisher sent a truncated or malformed value")
            if old:
                self.old_cells[column] = at
            else:
                self.new_cells[column] = at
            at = skip_cell(data, at)
        return at
