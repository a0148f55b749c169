"""Builds and runs the Beam pipelines of a subscription.

Loading Beam takes longer than connecting. So `walbeam run` imports this module only on a pipeline's own thread, when
the publisher is at work already.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping
from functools import lru_cache

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions

from walbeam.errors import PrerequisiteError
from walbeam.io.copy.ranges import CopyJob
from walbeam.io.stream import Stream
from walbeam.pipelines.context import Context
from walbeam.runners import Engine
from walbeam.transforms.apply import Sequencer
from walbeam.transforms.copy import CopyTables
from walbeam.transforms.step import Rewrite
from walbeam.transforms.wiring import Ports, wire


class _Options(PipelineOptions):
    """Beam asks for a view at each type check, and would build an argument parser every time."""

    view_as = lru_cache(PipelineOptions.view_as)  # type: ignore[assignment]


def new_pipeline(engine: Engine, name: str, parallelism: int = 1) -> beam.Pipeline:
    pipeline = beam.Pipeline(runner=engine.runner(name, parallelism), options=_Options([]))
    os.rmdir(pipeline.local_tempdir)  # only cross-language transforms use it, and a kill would leave it behind
    return pipeline


def follow(context: Context, name: str, stream: Stream, base_types: Mapping[int, int]) -> None:
    """Return once all that the stream has read is with its writers."""
    step = Rewrite(context.rewrite.step if context.rewrite else None, base_types)
    sequencer = Sequencer(stream.applier, stream.note_applied)
    with new_pipeline(context.engine, name) as pipeline:
        ports = Ports(stream.backlog, step, stream.spill_prefix, stream.writers > 1, sequencer)
        (context.wiring or wire)(pipeline, ports)
        if step.is_missing:
            raise PrerequisiteError("The wiring leaves out the step. Put `ports.step` between Read and Dispatch.")
    sequencer.check_complete()


def copy(context: Context, job: CopyJob, workers: int, stop: threading.Event) -> None:
    with new_pipeline(context.engine, f"walbeam {context.subscription.name}: copy", workers) as pipeline:
        pipeline | "Copy" >> CopyTables(job, workers, stop, context.rewrite)
