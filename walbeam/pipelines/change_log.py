"""Empties the outbox into the change log, on a thread of its own. Nothing waits for it until the run ends."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from walbeam.errors import RefusedError
from walbeam.io.log_directory import LogDirectory
from walbeam.io.outbox import PART_SIZE, Outbox
from walbeam.pipelines.context import Context, new_pipeline
from walbeam.transforms.change_log import WriteChangeLog, connect_outbox

LONGEST_WAIT_S = 60.0  # for a part to fill
_LOOK_S = 1.0
_LANES = 2


@contextmanager
def export_changes(context: Context, directory: LogDirectory, on_error: Callable[[], None]) -> Iterator[None]:
    """Enter it before any copy starts. If the run ends well or at a refusal, the log has all that the target has."""
    context.engine.check_shared(str(directory.staging))
    exporter, flush = _Exporter(context, directory, on_error), True
    try:
        yield
    except BaseException as error:
        flush = isinstance(error, RefusedError)
        raise
    finally:
        exporter.close(flush)
    if exporter.error:
        raise exporter.error


class _Exporter:
    def __init__(self, context: Context, directory: LogDirectory, on_error: Callable[[], None]) -> None:
        self.error: BaseException | None = None
        self._context = context
        self._directory = directory
        self._on_error = on_error
        self._ending = threading.Event()
        self._flushes = True
        with directory.writing():
            Outbox(context.store.connection, context.store.name, directory).discard_leftovers()
        self._thread = threading.Thread(target=self._run, name="change log", daemon=True)
        self._thread.start()

    def close(self, flush: bool) -> None:
        self._flushes = flush
        self._ending.set()
        self._thread.join()

    def _run(self) -> None:
        subscription = self._context.subscription
        try:
            with closing(connect_outbox(subscription)) as target, self._directory.writing():
                outbox = Outbox(target, subscription.name, self._directory)
                self._write(outbox)
                empty_at = time.monotonic()
                while not self._ending.wait(_LOOK_S):
                    outbox.settle_copies()
                    size = outbox.waiting_size()
                    if size >= PART_SIZE or (size and time.monotonic() - empty_at >= LONGEST_WAIT_S):
                        empty_at = time.monotonic()
                        outbox.claim()
                        self._write(outbox)
                    elif not size:
                        empty_at = time.monotonic()
                if self._flushes:
                    outbox.claim()
                    self._write(outbox)
        except BaseException as error:
            self.error = error
            self._on_error()

    def _write(self, outbox: Outbox) -> None:
        context = self._context
        outbox.settle_copies()
        while self._flushes and (parts := outbox.parts()[:_LANES]):
            with new_pipeline(context.engine, f"walbeam {context.stored.name}: change log", len(parts)) as pipeline:
                pipeline | "ChangeLog" >> WriteChangeLog(context.subscription, self._directory, parts)
