"""Apply: releases batches to the writers strictly in the order of the commit sequence."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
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


class Writers(Protocol):
    def submit(self, batch: Batch, done: Callable[[], None] = ...) -> None: ...
    def wait_for_room(self, run: Run) -> None: ...


class Sequencer:
    """Puts batches in the order in which their numbers were announced.

    It outlives bundles, and ignores a number or a batch that a retried task sends again.
    """

    def __init__(self, writers: Writers, finished: Callable[[Run], None] = lambda run: None) -> None:
        self._writers = writers
        self._finished = finished
        self._announced = 0  # all numbers below this have been
        self._due: OrderedDict[int, Batch | None] = OrderedDict()  # with the batch, once it has arrived

    def announce(self, numbers: Iterable[int]) -> None:
        new = dict.fromkeys(number for number in numbers if number >= self._announced)
        if new:
            self.check_complete()
        if new and max(new) != self._announced + len(new) - 1:
            raise WalbeamError(f"The commit sequence has a gap after run {self._announced - 1}.")
        self._due.update(new)
        self._announced += len(new)

    def offer(self, batch: Batch) -> None:
        if batch.run.sequence >= self._announced:
            raise WalbeamError(f"Run {batch.run.sequence} is not in the commit sequence.")
        if batch.run.sequence in self._due:
            self._due[batch.run.sequence] = batch
        while following := next(iter(self._due.values()), None):
            self._due.popitem(last=False)
            self._release(following)

    def check_complete(self) -> None:
        if self._due:
            raise WalbeamError(
                f"Run {next(iter(self._due))} never reached Apply. Each step must emit every run that it gets."
            )

    def _release(self, batch: Batch) -> None:
        for released in batch.released:
            self._writers.wait_for_room(released.run)
            self._writers.submit(released)
        spill.remove_files(batch.run.obsolete)
        self._writers.submit(Batch(batch.run, []) if batch.released else batch, partial(self._finished, batch.run))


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
    """Takes batches in any order, and releases them in that of the side input. Emits the number of each."""

    def __init__(self, sequencer: Sequencer, commit_sequence: PCollection[int]) -> None:
        super().__init__()
        self._sequencer = DriverRef(sequencer)
        self._commit_sequence = commit_sequence

    def expand(self, batches: PCollection[Batch]) -> PCollection[int]:
        release = beam.ParDo(_Release(self._sequencer), beam.pvalue.AsIter(self._commit_sequence))
        taken: PCollection[int] = batches | "Release" >> release
        return taken
