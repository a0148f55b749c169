"""Runs the steps that are put off until after the copy, on threads of their own.

A table's indexes are built side by side between its copy and its catch-up, when no stream writes to it. Foreign keys,
triggers and the rest follow once their tables are ready, and ANALYZE comes last. A step waits only briefly for a lock,
since the stream queues up behind it. The supervisor's thread picks the steps, and a worker that runs out wakes it.
"""

from __future__ import annotations

import logging
import threading
from collections import Counter, defaultdict, deque
from contextlib import ExitStack
from functools import cache, partial
from queue import Empty, PriorityQueue
from typing import NamedTuple

import psycopg
from psycopg import errors

from walbeam.errors import RefusedError, WalbeamError
from walbeam.io.copy.index_steps import split_index
from walbeam.io.copy.validation import is_validation, prepare_validation
from walbeam.io.ddl import index_builds
from walbeam.io.postgres.connections import Connection, connect, describe, is_transient
from walbeam.io.state.lease import connect_writer, end_backends
from walbeam.io.state.store import UNCOPIED, DeferredStep, Store, TableState
from walbeam.pipelines.context import Context
from walbeam.pipelines.retries import Retries

log = logging.getLogger(__name__)
_LOCK_TIMEOUT = "1500ms"  # autovacuum gives way after a second
_STATISTICS_RETRIES = 2
_VALIDATION_LEVEL = 0.5  # after all foreign keys have been added, and before ANALYZE
_LINGER_S = 0.5  # a worker keeps its connection for the next step
# Sorting in memory is faster. effective_cache_size is the only hint of how much the machine has.
_RAISE_SORT_MEMORY = """
    SELECT set_config('maintenance_work_mem', (greatest(own, least(cache / 4 / $1::int, 1 << 30)) >> 10)::text, false)
    FROM pg_size_bytes(current_setting('maintenance_work_mem')) own,
        pg_size_bytes(current_setting('effective_cache_size')) cache"""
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


class _Task(NamedTuple):
    """Sorts in the order in which the steps must run."""

    level: float  # the step's depth, negated
    alone: bool  # no other step may run on its tables meanwhile
    id: int
    step: DeferredStep
    statement: str
    rest: str = ""  # what is left of the step afterwards


_NO_TASK = _Task(0, True, 0, DeferredStep("", 0, "", "", 0, [], None), "")  # wakes a worker at the stop


def _tasks(steps: list[DeferredStep]) -> list[_Task]:
    """An index is built apart from the rest of its step if its table has other indexes to build."""
    indexes = Counter(oid for step in steps if step.is_index for oid in step.tables)
    tasks = []
    for step in steps:
        if step.is_index and any(indexes[oid] > 1 for oid in step.tables) and (parts := split_index(step.statement)):
            tasks.append(_Task(-step.depth, False, step.id, step, *parts))
        elif is_validation(step.statement):
            tasks.append(_Task(_VALIDATION_LEVEL, False, step.id, step, step.statement))
        else:
            tasks.append(_Task(-step.depth, True, step.id, step, step.statement))
    return sorted(tasks)


class Builds:
    def __init__(self, context: Context) -> None:
        self.pending = False
        self.unbuilt: set[int] = set()  # tables that must not catch up yet
        self._context = context
        self._retries = Retries()
        self._queue: PriorityQueue[_Task] = PriorityQueue()
        self._outcomes: deque[tuple[DeferredStep, Exception | None]] = deque()
        self._started: dict[int, _Task] = {}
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
        self.unbuilt = {step.tables[0] for step in steps if step.is_index and len(step.tables) == 1}
        self._start_due(_tasks(steps), states)
        self._workers = [worker for worker in self._workers if worker.is_alive()]
        for _ in range(min(len(self._started), self._context.options.max_sync_workers) - len(self._workers)):
            self._workers.append(threading.Thread(target=self._work, name="build", daemon=True))
            self._workers[-1].start()

    def _start_due(self, tasks: list[_Task], states: dict[int, str]) -> None:
        """`states` are those of the tables that are not ready."""
        ahead: dict[int, set[tuple[float, bool]]] = defaultdict(
            set
        )  # for each table, the kinds of task that come first

        def note(task: _Task) -> None:
            for oid in task.step.tables:
                ahead[oid].add((task.level, task.alone))

        for task in self._started.values():
            note(task)
        for task in (task for task in tasks if task.id not in self._started):
            step = task.step
            waiting = [states[oid] for oid in step.tables if oid in states]
            due = not any(state in UNCOPIED for state in waiting) if step.is_index else not waiting
            company = set() if task.alone else {(task.level, False)}
            if due and all(ahead[oid] <= company for oid in step.tables) and self._retries.is_due(step.id):
                self._started[step.id] = task
                self._queue.put(task)
            if due or step.is_index:
                note(task)

    def close(self) -> None:
        backends = list(self._backends)
        self._stop.set()
        for _ in self._workers:
            self._queue.put(_NO_TASK)
        for worker in self._workers:
            worker.join(timeout=2)
        end_backends(self._context.store.connection, backends)  # a server goes on building for a client that has left

    def _conclude(self, step: DeferredStep, error: Exception | None) -> None:
        store = self._context.store
        del self._started[step.id]
        if error is None:
            log.debug("Built the %s.", step.label)
        elif step.is_statistics and (not is_transient(error) or self._retries.failures(step.id) >= _STATISTICS_RETRIES):
            log.warning("Left out the %s: %s. To add them, run:\n%s", step.label, describe(error), step.statement)
            store.finish_step(step.id)  # the rows are right without them
        elif isinstance(error, _BUILT_ALREADY):
            log.warning("Left out the %s: %s.", step.label, describe(error))
            store.finish_step(step.id)
        elif isinstance(error, _IMPOSSIBLE) and not step.is_index:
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
            self._retries.note_failure(WalbeamError(cause), step.id)

    def _work(self) -> None:
        """Go on until there is nothing to do, or a step fails."""
        with ExitStack() as ending:
            connection = cache(partial(self._connect, ending))
            while task := self._next_task():
                try:
                    self._build(connection(as_writer=not task.step.is_statistics), task)
                except (WalbeamError, psycopg.Error) as error:
                    self._outcomes.append((task.step, error))
                    break
                self._outcomes.append((task.step, None))
        self._context.wake.set()

    def _next_task(self) -> _Task | None:
        if self._queue.empty():
            self._context.wake.set()
        try:
            task = self._queue.get(timeout=_LINGER_S)
        except Empty:
            return None
        return None if self._stop.is_set() else task

    def _connect(self, ending: ExitStack, as_writer: bool) -> Connection:
        """A writer takes one of the target's few replication origins, which ANALYZE does not need."""
        dsn, name = self._context.subscription.target, self._context.subscription.name
        if as_writer:
            target = connect_writer(dsn, name, "build", self._stop)
        else:
            target = connect(dsn, "target", "statistics", stop=self._stop)
        ending.callback(target.close)
        self._backends.add(target.info.backend_pid)
        ending.callback(self._backends.discard, target.info.backend_pid)
        target.configure({"lock_timeout": _LOCK_TIMEOUT})
        target.run(_RAISE_SORT_MEMORY, self._context.options.max_sync_workers)
        return target

    def _build(self, target: Connection, task: _Task) -> None:
        store = Store(target, self._context.subscription.name)
        if task.step.is_statistics:  # outside a transaction, it releases each partition's locks as it goes
            target.run(task.statement)
            store.finish_step(task.id)
            return
        if index_builds.is_concurrent(task.step):
            index_builds.build(store, task.step)
            return
        statement = prepare_validation(target, task.statement)
        with target.transaction():
            if store.shorten_step(task.id, task.rest) if task.rest else store.finish_step(task.id):
                target.run(statement)
