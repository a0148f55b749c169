"""Apply: releases batches to the writers strictly in the order of the commit sequence."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Protocol

import apache_beam as beam
from apache_beam.pvalue import PCollection

from walbeam.errors import WalbeamError
from walbeam.io import spill
from walbeam.placement import OnDriver
from walbeam.protocol.batches import Batch
from walbeam.protocol.runs import Run
from walbeam.transforms.driver_ref import DriverRef
from walbeam.transforms.plan import plan, released_parts


class Writers(Protocol):
    def submit(self, batch: Batch, done: Callable[[], None] = ...) -> None: ...
    def wait_for_room(self, run: Run) -> None: ...


class Sequencer:
    """Puts batches back in order. It outlives bundles, and ignores a batch that a retried task sends again."""

    def __init__(self, writers: Writers, finished: Callable[[int], None] = lambda sequence: None) -> None:
        self._writers = writers
        self._finished = finished
        self._following = 0
        self._announced = 0
        self._early: dict[int, Batch] = {}

    def announce(self, numbers: Iterable[int]) -> None:
        new = sorted({number for number in numbers if number >= self._announced})  # a runner may repeat some
        if new:
            self.check_complete()
        if new != list(range(self._announced, self._announced + len(new))):
            raise WalbeamError(f"The commit sequence has a gap after run {self._announced - 1}.")
        self._announced += len(new)

    def offer(self, batch: Batch) -> None:
        if batch.run.sequence >= self._announced:
            raise WalbeamError(f"Run {batch.run.sequence} is not in the commit sequence.")
        if batch.run.sequence >= self._following:
            self._early[batch.run.sequence] = batch
        while self._following in self._early:
            self._release(self._early.pop(self._following))
            self._following += 1

    def check_complete(self) -> None:
        if self._following < self._announced:
            raise WalbeamError(
                f"Run {self._following} never reached Apply. Each step must emit every run that it gets."
            )

    def _release(self, batch: Batch) -> None:
        run = batch.run
        for part in released_parts(run):
            planned = plan(part)
            self._writers.wait_for_room(part)
            self._writers.submit(planned)
        spill.remove_files(run.obsolete)
        self._writers.submit(
            replace(batch, run=replace(run, pieces=())) if run.pieces else batch, partial(self._finished, run.sequence)
        )


class _Release(beam.DoFn):
    def __init__(self, sequencer: DriverRef[Sequencer]) -> None:
        self._sequencer = sequencer
        self._announced = False

    def start_bundle(self) -> None:
        self._announced = False

    def process(self, batch: Batch, commit_sequence: Iterable[int]) -> Iterator[int]:
        sequencer = self._sequencer.get()
        if not self._announced:
            sequencer.announce(commit_sequence)
            self._announced = True
        sequencer.offer(batch)
        yield batch.run.sequence


class Apply(OnDriver):
    """Takes batches in any order, and refuses a gap. Emits the number of each batch that it has taken."""

    def __init__(self, sequencer: Sequencer, commit_sequence: PCollection[int]) -> None:
        super().__init__()
        self._sequencer = DriverRef(sequencer)
        self._commit_sequence = commit_sequence

    def expand(self, batches: PCollection[Batch]) -> PCollection[int]:
        release = beam.ParDo(_Release(self._sequencer), beam.pvalue.AsIter(self._commit_sequence))
        taken: PCollection[int] = batches | "Release" >> release
        return taken
