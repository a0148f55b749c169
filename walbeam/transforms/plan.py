"""Plan: decodes and folds a run into a batch. It reads spill files, and changes nothing."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import apache_beam as beam
import numpy as np
from apache_beam.pvalue import PCollection

from walbeam.io import spill
from walbeam.protocol.batches import Batch, Footprint
from walbeam.protocol.changes import savepoint_offsets
from walbeam.protocol.runs import Kind, Run
from walbeam.transforms.fold import Folder


def plan(run: Run, footprints: bool = False) -> Batch:
    if run.released:
        released = tuple(map(plan, _fragments(run)))
        references = tuple(segment._replace(payload=b"", ages=b"") for segment in run.released)
        return Batch(replace(run, released=references), [], sum(batch.changes for batch in released), released=released)
    if not run.payload:
        return Batch(run, [])
    footprints = footprints and run.kind is Kind.BLOCK
    folder = Folder(run.payload, run.tables, footprints)
    sections = folder.fold(run.kind is Kind.SEGMENT)
    footprint = None
    if footprints:
        versions = {relid: table.version for relid, table in run.tables.items()}
        whole = frozenset(relid for relid, table in run.tables.items() if table.one_key)
        footprint = Footprint(versions, whole, frozenset(folder.freeing_tables), folder.key_hashes(), folder.unfolded)
    return Batch(run, sections, folder.changes, footprint)


def _fragments(run: Run) -> Iterator[Run]:
    """Read the segments that Dispatch has released with a run, without the changes that were rolled back."""
    for segment in spill.load(run.released):
        payload = segment.payload
        if segment.void_from is not None:
            void = np.flatnonzero(np.frombuffer(segment.ages, np.uint32) >= segment.void_from)
            payload = payload[: savepoint_offsets(payload)[void[0]]] if len(void) else payload
        yield Run(run.sequence, Kind.FRAGMENT, payload, segment.tables, run.xid, run.finish_lsn, writer=run.writer)


class Plan(beam.PTransform):  # type: ignore[type-arg]
    """One batch for each run. With `footprints`, blocks say what they touch, so that several writers can share them."""

    def __init__(self, footprints: bool = False) -> None:
        super().__init__()
        self._footprints = footprints

    def expand(self, runs: PCollection[Run]) -> PCollection[Batch]:
        batches: PCollection[Batch] = runs | "Fold" >> beam.Map(plan, self._footprints)
        return batches
