"""Batches: what Plan makes of a run, and Apply carries out."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from walbeam.protocol.runs import Run

# In all of these, an array is a PostgreSQL array in binary form with one element for each row.
# `sources` tells which changes were folded into which row: pairs of a row's number and a frame's offset in the payload,
# as big-endian 32-bit integers. It is empty if the rows' conflicts cannot be judged one row at a time.


class Delete(NamedTuple):
    relid: int
    rows: int
    keys: list[bytes]  # an array for each key column
    sources: bytes = b""


class ProbeAbsent(NamedTuple):
    """Keys that were inserted and removed again. They leave no row, but must not have been taken."""

    relid: int
    rows: int
    keys: list[bytes]


class Update(NamedTuple):
    relid: int
    rows: int
    keys: list[bytes]
    columns: tuple[int, ...]
    values: list[bytes]  # an array for each of `columns`
    partial: tuple[int, ...]  # those of `columns` that some rows leave unchanged
    unchanged: list[bytes]  # a boolean array for each of `partial`
    sources: bytes = b""


class Insert(NamedTuple):
    relid: int
    rows: int
    values: list[bytes]
    sources: bytes = b""


class Copy(NamedTuple):
    relid: int
    rows: int
    data: bytes
    sources: bytes = b""


class InOrder(NamedTuple):
    """A range of the payload whose changes go one by one."""

    start: int
    end: int


Operation = Delete | ProbeAbsent | Update | Insert | Copy | InOrder


class Section(NamedTuple):
    """The payload between two savepoint frames. Its operations have the same effect as its changes one by one."""

    start: int
    end: int
    operations: list[Operation]


class Footprint(NamedTuple):
    """What a block touches, to tell whether it may run beside another."""

    versions: dict[int, int]  # relid -> version of the definition
    whole_tables: frozenset[int]
    freeing_tables: frozenset[int]  # in which a row is deleted or leaves its key
    key_hashes: bytes  # 8 bytes each
    everything: bool


@dataclass(frozen=True)
class Batch:
    run: Run
    sections: list[Section]  # each one after the first starts at a savepoint frame
    changes: int = 0
    footprint: Footprint | None = None
    released: tuple[Batch, ...] = ()  # one for each held segment that the run releases; they are applied first
