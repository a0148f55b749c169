"""Takes apart the CopyData messages of a COPY TO, each of which holds one row. Compiled; see the .pxd."""

from __future__ import annotations

import cython

from walbeam.errors import ProtocolError

if not cython.compiled:
    from walbeam.protocol.buffer import Buffer, read_u32

_COPY_DATA, _LOG_DATA, _SIGNATURE = b"dwP"
_COPY_HEADER, _ROW_HEADER = 19, 6  # of the binary format; a row has a count of columns, and then a length
_NO_POSITIONS = bytes(24)


def _following(data: bytearray, at: int, end: int) -> int:
    """Where the whole CopyData message at `at` ends, or 0 if there is none."""
    if at + 5 > end or data[at] != _COPY_DATA:
        return 0
    following = at + 1 + read_u32(data, at + 1)
    if following < at + 5:
        raise ProtocolError("the publisher sent a message with an impossible length")
    return following if following <= end else 0


def unwrap(wire: bytearray) -> bytes:
    """Remove the whole messages from the start of the wire, and give their contents."""
    data, at, end = wire, 0, len(wire)
    following = _following(data, at, end)
    contents = Buffer(end if following else 0)
    while following:
        contents.put(data, at + 5, following - at - 5)
        at = following
        following = _following(data, at, end)
    del wire[:at]
    return contents.copy(0, contents.size)


def as_log_data(rows: bytearray, wire: bytearray) -> int:
    """Move binary rows that each hold one pgoutput message to the wire, as XLogData. Give their number."""
    data, zeros, at, end, count = rows, _NO_POSITIONS, 0, len(rows), 0
    following = _following(data, at, end)
    out = Buffer(end + end // 2 if following else 0)
    while following:
        start = at + 5 + _ROW_HEADER
        if following > at + 5 and data[at + 5] == _SIGNATURE:
            start += _COPY_HEADER
        if start < following:  # otherwise it is the trailer
            out.put_byte(_COPY_DATA)
            out.put_u32(29 + following - start)
            out.put_byte(_LOG_DATA)
            out.put(zeros, 0, 24)
            out.put(data, start, following - start)
            count += 1
        at = following
        following = _following(data, at, end)
    del rows[:at]
    wire += memoryview(out.store)[: out.size]
    return count
