"""Bounds how many rows are turned into columns at once.

Their size on the wire is no measure for that: a NULL is one byte there, and takes a value's whole room in a column.
"""

from __future__ import annotations

from walbeam.protocol.cells import Cells, count_changes

BATCH_SIZE = 8 << 20  # by the measure of `size_of`
_CELL_SIZE, _ROW_SIZE = 8, 32
SLICE_CELLS = 1 << 20


def size_of(cells: Cells) -> int:
    """About what the rows take as Arrow columns."""
    return cells.rows * (_ROW_SIZE + _CELL_SIZE * cells.width) + sum(values.size for values in cells.values)


def slice_frames(payload: bytes, width: int) -> list[bytes]:
    """Cut a payload between its frames, into slices of about a million cells. `width` is that of its widest table.

    A slice has no more cells than bytes, and no more than two images of each change.
    """
    most_changes = SLICE_CELLS // max(1, 2 * width)
    if len(payload) <= SLICE_CELLS or count_changes(payload) <= most_changes:
        return [payload]
    slices, start, at, frames = [], 0, 0, 0
    while at < len(payload):
        at += 4 + int.from_bytes(payload[at : at + 4])
        frames += 1
        if (frames >= most_changes and at - start >= SLICE_CELLS) or at >= len(payload):
            slices.append(payload[start:at])
            start, frames = at, 0
    return slices
