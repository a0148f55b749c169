"""One connection to the target, and the transaction that is open on it."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, groupby

import psycopg
from psycopg.pq import TransactionStatus

from walbeam.errors import RefusedError, TransientError
from walbeam.io.postgres.connections import describe, is_transient, literal
from walbeam.io.postgres.pipeline_mode import BoundStatement, StatementPipeline, command
from walbeam.io.state.lease import connect_writer
from walbeam.io.state.progress import ProgressRow
from walbeam.io.state.store import tag_prefix
from walbeam.io.target import barriers
from walbeam.io.target.bind import Binder
from walbeam.io.target.conflict_sets import SetResolver, finish_conflicts, is_worth_judging
from walbeam.io.target.conflicts import ConflictContext
from walbeam.io.target.mapping import refusal
from walbeam.io.target.planner import PLANNER_SETTINGS
from walbeam.io.target.relations import Mappings
from walbeam.io.target.replay import replay
from walbeam.options import Action, Conflict
from walbeam.protocol.batches import Batch, Copy, Operation, Section
from walbeam.protocol.encodings import UTF8
from walbeam.protocol.lsn import format_lsn, to_datetime
from walbeam.protocol.messages import Ending
from walbeam.protocol.runs import Marking, Run, SavepointId

_TAG = "SELECT pg_replication_origin_xact_setup($1, coalesce($2, now()))"
# Called once a section of a fragment or a segment is applied. It may add to the open transaction.
AfterSection = Callable[["Writer", Run, Section], None]


@dataclass(frozen=True)
class Destination:
    """What all writers of a stream share."""

    dsn: str
    progress: ProgressRow
    mappings: Mappings
    action_for: Callable[[Conflict], Action]
    plan: Callable[[Run], Batch]  # for changes whose tables have been altered since Plan saw them
    encoding: str = UTF8


def _savepoint_name(savepoint: SavepointId) -> str:
    return f"s{savepoint.sequence}_{savepoint.ordinal}"


def _time(ending: Ending) -> str | None:
    return to_datetime(ending.time).isoformat() if ending.time else None


class Writer:
    def __init__(self, destination: Destination, purpose: str, stop: threading.Event) -> None:
        self._destination = destination
        self._mappings = destination.mappings
        self.connection = connection = connect_writer(destination.dsn, destination.progress.subscription, purpose, stop)
        connection.use_encoding(destination.encoding)
        self.pid = connection.info.backend_pid
        connection.configure(PLANNER_SETTINGS)
        self._prefix = tag_prefix(connection, destination.progress.subscription)
        knows_origins = connection.value("SELECT current_setting('track_commit_timestamp')::bool")
        self._pipeline = StatementPipeline(connection)
        self._binder = Binder(destination.mappings, self._prefix if knows_origins else None)
        self._counts: Counter[str] = Counter()
        self._has_fired_triggers = False  # since the last commit
        self._context = ConflictContext(
            self._pipeline, self._binder, destination.progress.subscription, destination.action_for, self._counts
        )
        self._deferred: list[BoundStatement] = []  # these go out with the next round trip
        self._open = False
        self._expects_conflicts = False  # the last large sets had some
        self.changes = 0

    def try_block(self, batch: Batch) -> bool:
        """Apply a block as planned. If anything is not as expected, roll back and say so."""
        if batch.changes:
            self._begin()
            if not self._try(batch.run, batch.sections[0].operations):
                self.rollback()
                return False
        self.changes += batch.changes
        return True

    def apply(self, batch: Batch, after: AfterSection | None = None) -> None:
        """Add a fragment or a segment to the open transaction."""
        run = batch.run
        for ordinal, section in enumerate(batch.sections):
            self._begin()
            if ordinal:
                self._deferred.append(command(f"SAVEPOINT {_savepoint_name(SavepointId(run.sequence, ordinal - 1))}"))
            if section.operations:
                self._deferred.append(command("SAVEPOINT section"))
                if not self._try(run, section.operations):
                    self._pipeline.run(*self._due(), command("ROLLBACK TO section"))
                    self.replay(run, section.start, section.end)
                self._deferred.append(command("RELEASE section"))
                if after:
                    after(self, run, section)
        self.changes += batch.changes

    def refreshed(self, run: Run) -> Run:
        """The run with its tables as they are on the target now: itself, if they are as it has them."""
        newest = self._mappings.with_newest(run)
        if self._attempt([]) and not self._mappings.misfits(newest) and self._has_same_tables(newest):
            return newest
        return self._mappings.reread(self.connection, run)

    def replay(self, run: Run, start: int, end: int) -> None:
        """Add changes that have not gone as planned to the open transaction, or raise RefusedError."""
        self._begin()
        self._apply_with_care(barriers.excerpt(run, start, end), has_failed=True)

    def rollback_to(self, savepoint: SavepointId) -> None:
        self._pipeline.run(
            *self._due(),
            command(f"ROLLBACK TO {_savepoint_name(savepoint)}"),
            command(f"RELEASE {_savepoint_name(savepoint)}"),
        )

    def rollback(self) -> None:
        if self.connection.pgconn.transaction_status != TransactionStatus.IDLE:
            self._pipeline.run(command("ROLLBACK"))
        self._reset()

    def commit(self, position: int, marking: Marking, ending: Ending, transactions: int, counts: Counter[str]) -> None:
        """Commit the open transaction together with the move from `position` to the marking's."""
        self._begin()
        self._finish(ending)
        totals = (transactions, self.changes, counts + self._counts)
        calls = [*self._due(), *self._destination.progress.advance(position, marking, _time(ending), *totals)]
        self._end(calls, "COMMIT", ending)

    def prepare(self, ending: Ending) -> None:
        """The progress row is left alone: a prepared transaction would keep it locked."""
        self._begin()
        self._finish(ending)
        counts, changes = self._counts.copy(), self.changes
        marker = self._destination.progress.mark(ending.xid)
        self._end([*self._due(), marker], f"PREPARE TRANSACTION {self._gid(ending.xid)}", ending)
        self._counts.update(counts)
        self.changes = changes

    def resolve(self, ending: Ending, commit: bool, skipped: bool) -> None:
        """End a prepared transaction, unless a crash came just after that."""
        verb = "COMMIT" if commit else "ROLLBACK"
        self._pipeline.run(self._tag(ending))
        outcome = self._pipeline.attempt([command(f"{verb} PREPARED {self._gid(ending.xid)}")])
        is_marked = self._destination.progress.is_marked(ending.xid)
        if outcome.error and not isinstance(outcome.error, psycopg.errors.UndefinedObject):
            raise refusal(f"The target refuses a {verb} PREPARED: {describe(outcome.error)}.", ending.lsn)
        if outcome.error and commit and not skipped and not self._pipeline.run(is_marked).ntuples:
            raise refusal(
                f"The publisher has committed the prepared transaction {ending.xid}, but it was rolled back on the "
                "target. Its tables need `walbeam resync`.",
                ending.lsn,
            )

    def add(self, call: BoundStatement) -> None:
        """Make a statement part of the open transaction."""
        self._begin()
        self._deferred.append(call)

    def _apply_with_care(self, run: Run, has_failed: bool) -> None:
        """A replica trigger can alter a table for the changes after it. If one may have, the run goes in halves."""
        current = self.refreshed(run)
        self._has_fired_triggers |= any(table.in_order for table in current.tables.values())
        misfits = self._mappings.misfits(current)
        if unfit := barriers.first_change_to(current, misfits):
            barrier, relid = unfit
            if barriers.first_change_to(barriers.excerpt(current, 0, barrier), current.tables) is None:
                lsn = barriers.excerpt(current, barrier, barrier).finish_lsn
                raise refusal(misfits[relid].cause, lsn, str(misfits[relid].table))
        else:
            has_failed &= current is run
            if misfits:
                current = replace(current, tables={k: v for k, v in current.tables.items() if k not in misfits})
            found = self._apply_unless_altered(current, has_failed)
            if found is None:
                return
            barrier = found
        for start, end in ((0, barrier), (barrier, len(run.payload))):
            if start < end:
                self._apply_with_care(barriers.excerpt(current, start, end), has_failed=False)

    def _apply_unless_altered(self, run: Run, has_failed: bool) -> int | None:
        """If a table may have been altered meanwhile, undo the changes, and give the offset at which to halve them."""
        undo, counts, refused = command("ROLLBACK TO changes"), self._counts.copy(), None
        self._deferred.append(command("SAVEPOINT changes"))
        if has_failed or not self._try(run, self._plan(run)):
            self._pipeline.run(*self._due(), undo)
            try:
                replay(self._context, run, 0, len(run.payload))
            except RefusedError as error:
                refused = error
            barrier = barriers.middle_barrier(run) if refused or not self._has_same_tables(run) else None
            if refused or barrier:
                self._pipeline.run(undo, command("RELEASE changes"))
                self._counts &= counts
                if refused and not barrier and self._mappings.reread(self.connection, run) is run:
                    raise refused
                return barrier or 0
        self._deferred.append(command("RELEASE changes"))
        return None

    def _plan(self, run: Run) -> list[Operation]:
        return [operation for section in self._destination.plan(run).sections for operation in section.operations]

    def _has_same_tables(self, run: Run) -> bool:
        return self._attempt([self._binder.same_tables(run)])

    def _finish(self, ending: Ending) -> None:
        """What must come between a transaction's last change and walbeam's own statements."""
        if self._has_fired_triggers:  # they may have set another role, or turned synchronous_commit off
            self._deferred[:0] = [command("RESET ROLE"), command(self.connection.restoring_sql())]
            self._has_fired_triggers = False
        if self._context.unfinished:
            self._send_due()
            finish_conflicts(self._context, ending.lsn)

    def _gid(self, xid: int) -> str:
        return literal(f"{self._prefix}{xid}")

    def _tag(self, ending: Ending) -> BoundStatement:
        return command(_TAG, format_lsn(ending.end_lsn), _time(ending))

    def _end(self, calls: list[BoundStatement], how: str, ending: Ending) -> None:
        outcome = self._pipeline.attempt([*calls, self._tag(ending), command(how)])
        if outcome.error is None:
            self._reset()
            return
        self.rollback()
        if isinstance(outcome.error, psycopg.errors.DivisionByZero) and len(outcome.results) < len(calls):
            raise TransientError(
                "The stored position has been moved by another process, or the target has lost commits."
            )
        raise refusal(f"The target refuses to {how.split()[0].lower()}: {describe(outcome.error)}.", ending.lsn)

    def _begin(self) -> None:
        if not self._open:
            self._deferred.append(command("BEGIN"))
            self._open = True

    def _reset(self) -> None:
        self._open = False
        self._deferred = []
        self._counts.clear()
        self.changes = 0

    def _due(self) -> list[BoundStatement]:
        due, self._deferred = self._deferred, []
        return due

    def _send_due(self) -> None:
        if self._deferred:
            self._pipeline.run(*self._due())

    def _attempt(self, calls: Iterable[BoundStatement]) -> bool:
        return self._pipeline.attempt(chain(self._due(), calls)).complete

    def _try(self, run: Run, operations: list[Operation]) -> bool:
        """Apply the operations, with those conflicts that can be judged as sets. After False, the caller rolls back."""
        if not self._mappings.is_current(run):
            return False
        self._has_fired_triggers |= any(table.in_order for table in run.tables.values())
        if not is_worth_judging(operations):
            return self._try_as_planned(run, operations)
        self._deferred.append(command("SAVEPOINT sets"))
        if self._expects_conflicts or not self._try_as_planned(run, operations):
            self._pipeline.run(*self._due(), command("ROLLBACK TO sets"))
            resolver = SetResolver(self._context, run, lambda operation: self._try_one(run, operation))
            if not (resolver.apply(operations) and self._has_same_tables(run)):
                return False
            self._expects_conflicts = resolver.report()
        self._deferred.append(command("RELEASE sets"))
        return True

    def _try_as_planned(self, run: Run, operations: list[Operation]) -> bool:
        for copies, group in groupby(operations, lambda operation: isinstance(operation, Copy)):
            if not copies:
                last = (members := list(group))[-1] is operations[-1]
                # The check comes last: by then this transaction's locks keep the tables as they are.
                if not self._attempt(chain(self._calls_for(run, members), [self._binder.same_tables(run)] * last)):
                    return False
            elif not all(self._copy(run, copy) for copy in group if isinstance(copy, Copy)):
                return False
        is_checked = operations and not isinstance(operations[-1], Copy)
        return bool(is_checked) or self._has_same_tables(run)

    def _try_one(self, run: Run, operation: Operation) -> bool:
        if isinstance(operation, Copy):
            return self._copy(run, operation)
        return self._attempt(self._binder.for_operation(run, operation))

    def _calls_for(self, run: Run, operations: list[Operation]) -> Iterator[BoundStatement]:
        for operation in operations:
            if not isinstance(operation, Copy):
                yield from self._binder.for_operation(run, operation)

    def _copy(self, run: Run, operation: Copy) -> bool:
        self._send_due()
        cursor = self.connection.cursor()
        try:
            with cursor.copy(
                self.connection.encode(self._binder.statements(run.tables[operation.relid]).copy())
            ) as copy:
                copy.write(memoryview(operation.data))
        except psycopg.Error as error:
            if is_transient(error):
                raise
            return False
        return cursor.rowcount == operation.rows
