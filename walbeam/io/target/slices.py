"""Cuts a block that goes row by row into smaller transactions.

Until a transaction ends, the target keeps every version of a row or unique value that it has written, and each later
change walks past them all. So in one large transaction, changes to a hot row would take quadratic time.
"""

from __future__ import annotations

from dataclasses import replace

from walbeam.protocol import messages
from walbeam.protocol.batches import Batch, InOrder, Section
from walbeam.protocol.cells import count_changes
from walbeam.protocol.changes import frames
from walbeam.protocol.runs import Run

SLICE_SIZE = 64 << 10
_CHANGES_PER_STATEMENT = 3  # a set of fewer is no quicker than its changes one by one


def gains_from_sets(batch: Batch) -> bool:
    """Whether a block is better applied as planned than in slices."""
    payload = batch.run.payload
    if len(payload) <= SLICE_SIZE or batch.run.reordered:
        return True
    statements = sum(
        count_changes(payload[operation.start : operation.end]) if isinstance(operation, InOrder) else 1
        for operation in batch.sections[0].operations
    )
    return statements * _CHANGES_PER_STATEMENT < batch.changes


def in_order(run: Run) -> Batch:
    size = len(run.payload)
    return Batch(run, [Section(0, size, [InOrder(0, size)])], count_changes(run.payload))


def cut(run: Run, start: int, size: int) -> Run:
    """The block's transactions from `start` on, up to the first that ends after `size` bytes."""
    payload, transactions = run.payload, 0
    for at, end in frames(payload, start):
        if payload[at + 4] == ord("C"):
            transactions += 1
            if start + size <= end < len(payload):
                ending = messages.decode(payload[at + 4 : end])
                assert isinstance(ending, messages.Commit)
                return replace(run, payload=payload[start:end], ending=ending, transactions=transactions, marking=None)
    return replace(run, payload=payload[start:], transactions=transactions)


def size_before(run: Run, lsn: int) -> int:
    """The size of the block's transactions that finish below `lsn`."""
    begins = (at for at, _ in frames(run.payload) if run.payload[at + 4] == ord("B"))
    return next((at for at in begins if int.from_bytes(run.payload[at + 5 : at + 13]) >= lsn), 0)


def half(run: Run) -> int:
    """A size that takes about half of the transactions, and never all of several."""
    ends = [end for at, end in frames(run.payload) if run.payload[at + 4] == ord("C")]
    return ends[len(ends) // 2 - 1]
