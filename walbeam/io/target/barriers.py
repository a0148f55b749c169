"""The places in a run at which the target's tables may change: after each change that fires a replica trigger."""

from __future__ import annotations

import struct
from collections.abc import Collection, Iterator
from dataclasses import replace

from walbeam.protocol import messages
from walbeam.protocol.changes import frames
from walbeam.protocol.runs import Kind, Run


def excerpt(run: Run, start: int, end: int) -> Run:
    """A range of the payload as a run of its own."""
    finish_lsn = run.finish_lsn
    for at, _ in frames(run.payload, 0, start) if run.kind is Kind.BLOCK else ():
        if run.payload[at + 4] == ord("B"):
            finish_lsn = int.from_bytes(run.payload[at + 5 : at + 13])
    return replace(run, payload=run.payload[start:end], finish_lsn=finish_lsn)


def first_change_to(run: Run, relids: Collection[int]) -> tuple[int, int] | None:
    """The offset and the table of the run's first change to one of these tables, if it has any."""
    changes = _changes(run) if relids else ()
    return next(((at, relid) for at, changed in changes for relid in changed if relid in relids), None)


def without_tables(run: Run, relids: Collection[int]) -> Run:
    """The run without its changes to these tables."""
    payload, kept = run.payload, []
    for at, following in frames(payload):
        frame = payload[at:following]
        if frame[4] == ord("T"):
            truncate = messages.decode(frame[4:])
            assert isinstance(truncate, messages.Truncate)
            rest = [relid for relid in truncate.relids if relid not in relids]
            options = frame[9] | messages.PARTIAL_TRUNCATE * (len(rest) < len(truncate.relids))
            if rest:
                kept.append(struct.pack(f">IcIB{len(rest)}I", 6 + 4 * len(rest), b"T", len(rest), options, *rest))
        elif frame[4] not in b"IUD" or int.from_bytes(frame[5:9]) not in relids:
            kept.append(frame)
    tables = {relid: table for relid, table in run.tables.items() if relid not in relids}
    return replace(run, payload=b"".join(kept), tables=tables)


def middle_barrier(run: Run) -> int | None:
    """The offset of a change that comes right after one that fires a trigger."""
    offsets, follows_trigger = [], False
    for at, changed in _changes(run) if any(table.in_order for table in run.tables.values()) else ():
        offsets += [at] * follows_trigger
        follows_trigger = any(run.tables[relid].in_order for relid in changed)
    return offsets[len(offsets) // 2] if offsets else None


def _changes(run: Run) -> Iterator[tuple[int, tuple[int, ...]]]:
    """The offset of each change, with its tables."""
    payload = run.payload
    for at, following in frames(payload):
        if payload[at + 4] in b"IUD":
            yield at, (int.from_bytes(payload[at + 5 : at + 9]),)
        elif payload[at + 4] == ord("T"):
            truncate = messages.decode(payload[at + 4 : following])
            assert isinstance(truncate, messages.Truncate)
            yield at, truncate.relids
