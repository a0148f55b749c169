"""Builds what `--copy-schema` has put off, on threads of their own.

A table's indexes are built between its copy and its catch-up, when no stream writes to it. Foreign keys, triggers and
the rest follow once their tables are ready. A step waits only briefly for a lock, since the stream queues up behind it.
"""

from __future__ import annotations

import logging
import threading
from collections import deque
from contextlib import closing, suppress

import psycopg
from psycopg import errors

from walbeam.errors import RefusedError, WalbeamError
from walbeam.io.postgres.connections import Connection, describe, is_transient
from walbeam.io.state.lease import connect_writer, end_backends
from walbeam.io.state.store import UNCOPIED, DeferredStep, Store, TableState
from walbeam.pipelines.context import Context, log_retry
from walbeam.pipelines.sync.copies import Retries

log = logging.getLogger(__name__)
_LOCK_TIMEOUT = "1500ms"  # autovacuum gives way after a second
_BUILT_ALREADY = (errors.DuplicateObject, errors.DuplicateTable)
# What the publications leave out can make these impossible: a table, the rows that a key points to, or a role.
_IMPOSSIBLE = (
    errors.UndefinedTable,
    errors.InvalidSchemaName,
    errors.UndefinedColumn,
    errors.UndefinedObject,
    errors.InvalidForeignKey,
    errors.ForeignKeyViolation,
)


class Builds:
    def __init__(self, context: Context) -> None:
        self.pending = False
        self.held: set[int] = set()  # tables that must not catch up yet
        self._context = context
        self._retries = Retries()
        self._queue: deque[DeferredStep] = deque()
        self._outcomes: deque[tuple[DeferredStep, Exception | None]] = deque()
        self._started: set[int] = set()
        self._workers: list[threading.Thread] = []
        self._backends: set[int] = set()
        self._stop = threading.Event()

    def attend(self) -> None:
        store = self._context.store
        while self._outcomes:
            self._conclude(*self._outcomes.popleft())
        states = {row.source_oid: row.state for row in store.unsettled_tables()}
        steps = store.deferred_steps()  # read second: a table's steps are stored before its copy starts
        self.pending = bool(steps)
        self.held = {step.tables[0] for step in steps if step.depth and len(step.tables) == 1}
        taken: set[int] = set()
        for step in steps:
            waiting = [states[oid] for oid in step.tables if oid in states]
            due = not any(state in UNCOPIED for state in waiting) if step.depth else not waiting
            if due and taken.isdisjoint(step.tables) and step.id not in self._started and self._retries.is_due(step.id):
                self._started.add(step.id)
                self._queue.append(step)
            if due or step.depth:
                taken.update(step.tables)
        self._workers = [worker for worker in self._workers if worker.is_alive()]
        for _ in range(min(len(self._queue), self._context.options.max_sync_workers - len(self._workers))):
            self._workers.append(threading.Thread(target=self._work, name="build", daemon=True))
            self._workers[-1].start()

    def close(self) -> None:
        backends = list(self._backends)
        self._stop.set()
        for worker in self._workers:
            worker.join(timeout=2)
        end_backends(self._context.store.connection, backends)  # a server goes on building for a client that has left

    def _conclude(self, step: DeferredStep, error: Exception | None) -> None:
        store = self._context.store
        self._started.remove(step.id)
        if error is None:
            log.debug("Built the %s.", step.label)
        elif isinstance(error, _BUILT_ALREADY):
            log.warning("Left out the %s: %s.", step.label, describe(error))
            store.finish_step(step.id)
        elif isinstance(error, _IMPOSSIBLE) and not step.depth:
            # A resync may have emptied a table meanwhile.
            if not any(
                row.source_oid in step.tables and row.state != TableState.READY for row in store.unsettled_tables()
            ):
                log.warning("Left out the %s: %s. To add it, run:\n%s", step.label, describe(error), step.statement)
                store.finish_step(step.id)
        else:
            cause = f"The {step.label} could not be built: {describe(error).rstrip('.')}."
            if not is_transient(error):
                store.fail_step(step.id, error)
                cause += f" To do without it, run on the target: DELETE FROM walbeam.deferred WHERE id = {step.id};"
                if self._context.options.stops_on_error:
                    raise RefusedError(cause)
            log_retry(WalbeamError(cause), self._retries.note_failure(step.id))

    def _work(self) -> None:
        subscription, step = self._context.subscription, None
        with suppress(IndexError):  # the queue is empty
            step = self._queue.popleft()
            try:
                with closing(connect_writer(subscription.target, subscription.name, "build", self._stop)) as target:
                    self._build_all(target, step)
            except (WalbeamError, psycopg.Error) as error:
                self._outcomes.append((step, error))
        self._context.wake.set()

    def _build_all(self, target: Connection, step: DeferredStep) -> None:
        """Go on until the queue is empty or a step fails."""
        target.configure({"lock_timeout": _LOCK_TIMEOUT})
        backend = target.info.backend_pid
        self._backends.add(backend)
        try:
            while True:
                with target.transaction():
                    if Store(target, self._context.subscription.name).finish_step(step.id):
                        target.run(step.statement)
                self._outcomes.append((step, None))
                step = self._queue.popleft()
        except (WalbeamError, psycopg.Error) as error:
            self._outcomes.append((step, error))
        finally:
            self._backends.discard(backend)
