"""Plan: decodes and folds a run into a batch. It is pure."""

from __future__ import annotations

from collections.abc import Iterator

import apache_beam as beam
from apache_beam.pvalue import PCollection

from walbeam.io import spill
from walbeam.protocol.batches import Batch, Footprint
from walbeam.protocol.changes import savepoint_offsets
from walbeam.protocol.runs import Kind, Run
from walbeam.transforms.fold import Folder


def plan(run: Run, footprints: bool = False) -> Batch:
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


def released_parts(run: Run) -> Iterator[Run]:
    """The changes that Dispatch held for a transaction, one piece at a time, without those that were rolled back."""
    for piece in spill.load(run.pieces):
        payload = piece.payload if piece.cut is None else piece.payload[: savepoint_offsets(piece.payload)[piece.cut]]
        yield Run(run.sequence, Kind.FRAGMENT, payload, piece.tables, run.xid, run.finish_lsn, writer=run.writer)


class Plan(beam.PTransform):  # type: ignore[type-arg]
    """One batch for each run. With `footprints`, blocks say what they touch, so that several writers can share them."""

    def __init__(self, footprints: bool = False) -> None:
        super().__init__()
        self._footprints = footprints

    def expand(self, runs: PCollection[Run]) -> PCollection[Batch]:
        batches: PCollection[Batch] = runs | "Fold" >> beam.Map(plan, self._footprints)
        return batches
