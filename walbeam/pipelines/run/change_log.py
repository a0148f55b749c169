"""Empties the outbox into the change log, on a thread of its own. Nothing waits for it until `walbeam run` ends."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from walbeam.errors import RefusedError, TransientError
from walbeam.io.changelog.directory import LogDirectory
from walbeam.io.changelog.outbox import discard_leftovers, settle_copies
from walbeam.io.state.outbox import Outbox
from walbeam.pipelines.context import Context
from walbeam.pipelines.graphs import new_pipeline
from walbeam.runners import open_engine
from walbeam.transforms.change_log import WriteChangeLog, connect_outbox

PART_SIZE = 128 << 20  # before compression
LONGEST_WAIT_S = 60.0  # for a part to fill
POLL_S = 1.0
_SHARDS = 2
_LARGE_ENTRY = 32 << 20  # only a very large row makes one so large


@contextmanager
def export_changes(
    context: Context, directory: LogDirectory, stop: threading.Event, on_error: Callable[[], None]
) -> Iterator[None]:
    """Enter it before any copy starts. After a normal end or a refusal, the log has all that the target has."""
    context.engine.check_shared(str(directory.staging))
    with directory.writing():
        discard_leftovers(Outbox(context.store.connection, context.store.name), directory)
    exporter = _Exporter(context, directory, stop, on_error)
    exporter.start()
    try:
        yield
    except BaseException as error:
        if not (isinstance(error, RefusedError) or stop.is_set()):
            exporter.abandoned.set()
        raise
    finally:
        exporter.ending.set()
        exporter.join()
    if exporter.error:
        raise exporter.error


def _next_parts(outbox: Outbox) -> list[int]:
    """Those to write side by side. A part with a very large row goes alone, so that only one such is in memory."""
    parts = outbox.parts()[:_SHARDS]
    alone = any(part.largest_entry >= _LARGE_ENTRY for part in parts)
    return [part.id for part in (parts[:1] if alone else parts)]


class _Exporter(threading.Thread):
    def __init__(
        self, context: Context, directory: LogDirectory, stop: threading.Event, on_error: Callable[[], None]
    ) -> None:
        super().__init__(name="change log", daemon=True)
        self.error: BaseException | None = None
        self.ending = threading.Event()
        self.abandoned = threading.Event()  # what waits is left to the next `walbeam run`
        self._subscription = context.subscription
        self._engine = context.engine
        self._directory = directory
        self._run_stops = stop
        self._on_error = on_error

    def run(self) -> None:
        try:
            with closing(connect_outbox(self._subscription, self.abandoned)) as target, self._directory.writing():
                outbox = Outbox(target, self._subscription.name)
                self._write(outbox)
                self._write_when_due(outbox)
                if not self.abandoned.is_set():
                    outbox.claim(PART_SIZE)
                    self._write(outbox)
        except BaseException as error:
            self.error = error
            self._on_error()

    def _write_when_due(self, outbox: Outbox) -> None:
        empty_at = time.monotonic()
        while not self.ending.wait(POLL_S):
            settle_copies(outbox, self._directory)
            size, now = outbox.waiting_size(), time.monotonic()
            if not size:
                empty_at = now
            elif size >= PART_SIZE or now - empty_at >= LONGEST_WAIT_S:
                empty_at = now
                outbox.claim(PART_SIZE)
                self._write(outbox)

    def _write(self, outbox: Outbox) -> None:
        """A stop cancels Spark's jobs and must not wait for executors, so the driver writes what is left then."""
        settle_copies(outbox, self._directory)
        name = f"walbeam {self._subscription.name}: change log"
        while parts := _next_parts(outbox):
            stopping = self._run_stops.is_set()
            try:
                with new_pipeline(open_engine("direct") if stopping else self._engine, name, len(parts)) as pipeline:
                    pipeline | "ChangeLog" >> WriteChangeLog(self._subscription, self._directory, parts)
            except TransientError:
                if stopping or not self._run_stops.is_set():
                    raise
