"""Tells from their footprints how far a block may run beside earlier ones that have not committed."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from walbeam.protocol.batches import Batch, Copy, Footprint


def _are_comparable(first: Footprint, second: Footprint) -> bool:
    shared = first.versions.keys() & second.versions.keys()
    same_tables = all(first.versions[relid] == second.versions[relid] for relid in shared)
    return same_tables and not (first.everything or second.everything)


def meet(first: Footprint | None, second: Footprint | None) -> bool:
    """Whether they may touch the same row."""
    if first is None or second is None or not _are_comparable(first, second):
        return True
    shared = first.versions.keys() & second.versions.keys()
    if shared & (first.whole_tables | second.whole_tables):
        return True
    ours, theirs = (np.frombuffer(footprint.key_hashes, np.uint64) for footprint in (first, second))
    return bool(shared) and np.intersect1d(ours, theirs, assume_unique=True).size > 0


def head_start(batch: Batch, earlier: Sequence[Footprint | None]) -> list[Copy]:
    """The inserts that need not wait, if they are much of the block: no key of their table is freed meanwhile."""
    own = batch.footprint
    if own is None or not all(other and _are_comparable(own, other) for other in (own, *earlier)):
        return []
    barred = own.whole_tables.union(*(other.freeing_tables for other in (own, *earlier) if other))
    operations = batch.sections[0].operations
    copies = [copy for copy in operations if isinstance(copy, Copy) and copy.relid not in barred]
    return copies if 2 * sum(len(copy.data) for copy in copies) > len(batch.run.payload) else []
