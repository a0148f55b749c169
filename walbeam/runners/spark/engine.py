"""Turns bundles into Spark jobs: one for each stage that has work, with one task for each bundle.

A pipeline's thread waits for its job. Spark ends that wait, with a result or by giving the job up, and so does
interrupting the engine. Batch jobs leave a slot free, so a stream's job never waits for a long one.
"""

from __future__ import annotations

import gc
import importlib
import os
import threading
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import pairwise
from typing import TYPE_CHECKING, Any, TypeVar

from apache_beam.io.filesystems import FileSystems
from py4j.protocol import Py4JError
from pyspark import RDD, SparkContext

from walbeam.errors import PrerequisiteError, TransientError, WalbeamError
from walbeam.runners.bundle import Bundle, Outcome, StageTypes
from walbeam.runners.engine import Engine
from walbeam.runners.epochs import EpochRunner
from walbeam.runners.spark import task
from walbeam.runners.spark.context import brief, is_local, off_main_thread, own_context
from walbeam.runners.stages import Kind, Stage

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

Answer = TypeVar("Answer")

_EXECUTOR_WAIT_SECONDS = 120
_MOST_BYTES_IN_JVM = 128 << 20
_INSTALL_FIX = (
    "Install the same walbeam on every worker, and set PYSPARK_PYTHON to the Python that has it (see docs/spark.md)"
)


class SparkEngine(Engine):
    """Uses the given session, else the process's running context, else one of its own. It stops only its own."""

    def __init__(self, master: str | None = None, session: SparkSession | None = None) -> None:
        self._job_group = f"walbeam-{uuid.uuid4().hex[:8]}"
        self._check_group = f"{self._job_group}-check"
        self._is_closed = False
        running = session.sparkContext if session else SparkContext._active_spark_context
        if running and master and master != running.master:
            raise PrerequisiteError(
                f"Spark already runs on {running.master}; stop it, or leave out the master {master}"
            )
        with ExitStack() as cleanup:
            self.context = running or cleanup.enter_context(own_context(master))
            self.is_local = is_local(str(self.context.master))
            self._check_installation()
            self._cleanup = cleanup.pop_all()

    def runner(self, name: str, parallelism: int = 1) -> EpochRunner:
        return EpochRunner(parallelism, _Jobs(self, name, parallelism))

    def interrupt(self) -> None:
        groups = [self._job_group, self._check_group]
        threading.Thread(target=self._cancel_jobs, args=groups, daemon=True).start()

    def close(self) -> None:
        self._is_closed = True
        self._cancel_jobs(self._job_group, self._check_group)
        self._cleanup.close()

    def check_shared(self, directory: str) -> None:
        token = uuid.uuid4().hex
        path = FileSystems.join(directory, f"shared-{token}")
        fix = "Give --spill-dir a directory that every machine mounts, or a URL such as s3://bucket/path"
        try:
            FileSystems.create(path).close()
        except (OSError, ValueError) as error:
            raise PrerequisiteError(f"cannot write to {directory}: {error}. {fix}") from None

        def is_visible() -> bool:
            with suppress(OSError, ValueError):
                return bool(FileSystems.exists(path))
            return False

        try:
            if not all(self._ask_executors("check the shared directory", is_visible)):
                raise PrerequisiteError(f"Spark's executors cannot see what is written to {directory}. {fix}")
        finally:
            FileSystems.delete([path])

    def _check_installation(self) -> None:
        # A local function is pickled by value, so it runs where walbeam is missing.
        def installed() -> str:
            try:
                folders, checksum = [importlib.import_module("importlib.resources").files("walbeam")], 0
                beam_version = importlib.import_module("apache_beam").__version__
            except ImportError as error:
                return f"no {error.name}"
            # The sources tell two builds apart, where a version number may not.
            for folder in folders:
                for entry in folder.iterdir():
                    if entry.is_dir():
                        folders.append(entry)
                    elif entry.name.endswith(".py"):
                        checksum ^= zlib.crc32(entry.read_bytes())
            return f"walbeam build {checksum:08x} with Beam {beam_version}"

        try:
            found = set(self._ask_executors("check the executors", installed)) - {installed()}
        except TransientError as error:
            raise PrerequisiteError(f"Spark's executors cannot run Python: {error}. {_INSTALL_FIX}") from None
        if found:
            raise PrerequisiteError(f"Spark's executors have {min(found)}, but need {installed()}. {_INSTALL_FIX}")

    def _ask_executors(self, purpose: str, question: Callable[[], Answer]) -> list[Answer]:
        """Call a function in as many tasks as there are slots, which Spark deals out over the executors."""
        gave_up = threading.Event()

        def give_up() -> None:
            gave_up.set()
            self._cancel_jobs(self._check_group)

        timeout = threading.Timer(_EXECUTOR_WAIT_SECONDS, give_up)
        timeout.daemon = True
        timeout.start()

        def ask() -> list[Answer]:
            answers: list[Answer] = []
            asked = 0
            with self.job(f"walbeam: {purpose}", group=self._check_group):
                # Executors that join meanwhile, as they do at the start, are asked in a further round.
                while (present := self.context._jsc.sc().getExecutorMemoryStatus().size()) > asked:
                    count = 1 if self.is_local else self.context.defaultParallelism
                    answers += self.context.parallelize(range(count), count).map(lambda _: question()).collect()
                    asked = present
            return answers

        try:
            return off_main_thread(ask)
        except WalbeamError as error:
            if isinstance(error, TransientError) and not gave_up.is_set():
                raise
            raise PrerequisiteError(
                f"got no executor from the Spark master {self.context.master}. "
                "Check that it is a Spark master, and that its workers have free cores and memory"
            ) from None
        finally:
            timeout.cancel()

    @contextmanager
    def job(self, description: str, pool: str = "walbeam-batch", group: str | None = None) -> Iterator[None]:
        """Name the jobs that this thread starts, and turn Spark's errors into short ones."""
        properties = {
            "spark.job.description": description,
            "spark.jobGroup.id": group or self._job_group,
            "spark.scheduler.pool": pool,
        }
        with self.short_errors():
            earlier = {name: self.context.getLocalProperty(name) for name in properties}
            try:
                self._set_properties(properties)
                yield
            finally:
                self._set_properties(earlier)

    def _set_properties(self, properties: dict[str, Any]) -> None:
        for name, value in properties.items():
            self.context.setLocalProperty(name, value)

    @contextmanager
    def short_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._is_running():
                raise WalbeamError(
                    "Spark has stopped; start again to go on. If it ran out of memory, raise spark.driver.memory"
                ) from None
            if isinstance(error, Py4JError):
                raise TransientError(f"Spark gave up on a job: {brief(error)}") from None
            raise

    def _is_running(self) -> bool:
        with suppress(Py4JError, OSError):
            return not self._is_closed and self.context._jsc is not None and not self.context._jsc.sc().isStopped()
        return False

    def _cancel_jobs(self, *groups: str) -> None:
        with suppress(WalbeamError), self.short_errors():
            for group in groups:
                self.context.cancelJobGroup(group)


class _Jobs:
    """The executors, as one pipeline sees them."""

    def __init__(self, engine: SparkEngine, name: str, parallelism: int) -> None:
        self._engine = engine
        self._context = engine.context
        self._name = name
        self._parallelism = parallelism
        self._types: dict[str, StageTypes] = {}
        self._bytes_in_jvm = 0

    def slots(self) -> int:
        with self._engine.short_errors():
            slots = self._context.defaultParallelism
        return min(slots, os.cpu_count() or 1) if self._engine.is_local else slots

    def run(self, stage: Stage, bundles: list[Bundle]) -> list[Outcome]:
        chain = [stage]
        while chain[-1].shuffles_to:
            chain.append(chain[-1].shuffles_to)
        description = f"{self._name}: {', '.join(link.label for link in chain)}"
        pool = "walbeam-stream" if stage.streaming else "walbeam-batch"
        with self._engine.job(description, pool), ExitStack() as cleanup:
            reports = self._collect(self._rdd(chain, bundles, cleanup), stage.streaming)
        for report in reports:
            if isinstance(report, task.Failure):
                raise report.error
        decode = task.decoder(self._types_of(chain[-1]))
        return [task.convert_outcome(report, decode) for report in reports]

    def _rdd(self, chain: list[Stage], bundles: list[Bundle], cleanup: ExitStack) -> RDD[Any]:
        encode = task.encoder(self._types_of(chain[0]))
        side_inputs = None
        if bundles[0].side_inputs:
            side_inputs = self._context.broadcast(task.convert_collections(bundles[0].side_inputs, encode))
            cleanup.callback(side_inputs.destroy)
        encoded = [task.convert_bundle(bundle, {}, encode) for bundle in bundles]
        self._release_old_inputs(sum(map(_size, encoded)))
        rdd: RDD[Any] = self._context.parallelize(encoded, len(encoded))
        for stage, reader in pairwise(chain):
            shards = self._parallelism if Kind.GROUP in reader.kinds else self.slots()
            rdd = rdd.mapPartitions(task.Task(stage, side_inputs, shards)).partitionBy(shards, int).values()
            side_inputs = None
        return rdd.mapPartitions(task.Task(chain[-1], side_inputs))

    def _release_old_inputs(self, new_bytes: int) -> None:
        """The JVM keeps an RDD's data while py4j's handle lives, and only a collection frees that handle."""
        self._bytes_in_jvm += new_bytes
        if self._bytes_in_jvm > _MOST_BYTES_IN_JVM:
            gc.collect()
            self._bytes_in_jvm = new_bytes

    def _collect(self, rdd: RDD[Any], streaming: bool) -> list[Any]:
        if streaming:
            return rdd.collect()
        # Spark never takes a slot from a running task, so a batch must leave one to the streams.
        partitions, most = range(rdd.getNumPartitions()), max(self._context.defaultParallelism - 1, 1)
        waves = (partitions[first : first + most] for first in partitions[::most])
        return [report for wave in waves for report in self._context.runJob(rdd, iter, list(wave))]

    def _types_of(self, stage: Stage) -> StageTypes:
        if stage.id not in self._types:
            self._types[stage.id] = StageTypes(stage)
        return self._types[stage.id]


def _size(encoded: Bundle) -> int:
    cells = [cell for state in encoded.states.values() for cell in state.cells.values()]
    return sum(len(value) for values in (*encoded.inputs.values(), *cells) for value in values)
