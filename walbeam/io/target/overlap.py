"""Tells from their footprints whether a block may be applied beside an earlier one that has not committed."""

from __future__ import annotations

import numpy as np

from walbeam.protocol.batches import Footprint


def meet(first: Footprint | None, second: Footprint | None) -> bool:
    """Whether they may touch the same row."""
    if first is None or second is None or first.everything or second.everything:
        return True
    shared = first.versions.keys() & second.versions.keys()
    is_altered = any(first.versions[relid] != second.versions[relid] for relid in shared)
    if is_altered or shared & (first.whole_tables | second.whole_tables):
        return True
    ours, theirs = (np.frombuffer(footprint.key_hashes, np.uint64) for footprint in (first, second))
    return bool(shared) and np.intersect1d(ours, theirs, assume_unique=True).size > 0
