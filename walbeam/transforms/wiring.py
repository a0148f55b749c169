"""How the transforms of one stream are joined up."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import apache_beam as beam

from walbeam.io.backlog import Backlog
from walbeam.transforms.apply import Apply, Sequencer
from walbeam.transforms.dispatch import Dispatch
from walbeam.transforms.plan import Plan
from walbeam.transforms.read import CommitSequence, Read
from walbeam.transforms.step import Rewrite


@dataclass(frozen=True)
class Ports:
    """What the transforms need of one stream. Each reconnection and each catch-up has its own."""

    backlog: Backlog
    step: Rewrite
    spill_prefix: str
    footprints: bool
    sequencer: Sequencer


Wiring = Callable[[beam.Pipeline, Ports], object]


def wire(pipeline: beam.Pipeline, ports: Ports) -> None:
    runs = pipeline | "Read" >> Read(ports.backlog)
    commit_sequence = runs | "CommitSequence" >> CommitSequence()
    batches = runs | ports.step | "Dispatch" >> Dispatch(ports.spill_prefix) | "Plan" >> Plan(ports.footprints)
    batches | "Apply" >> Apply(ports.sequencer, commit_sequence)
