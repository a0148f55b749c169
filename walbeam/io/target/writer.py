"""One connection to the target, and the transaction that is open on it."""

from __future__ import annotations

import json
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby

import psycopg

from walbeam.errors import RestartNeeded, TransientError
from walbeam.io.postgres.connections import describe, is_transient, literal
from walbeam.io.postgres.pipeline_mode import BoundStatement, StatementPipeline, command
from walbeam.io.state.lease import connect_writer
from walbeam.io.state.store import ADD_COUNTS, tag_prefix
from walbeam.io.target.bind import Binder
from walbeam.io.target.conflicts import ConflictContext
from walbeam.io.target.mapping import refusal
from walbeam.io.target.relations import Mappings
from walbeam.io.target.replay import replay
from walbeam.options import Action, Conflict
from walbeam.protocol.batches import Batch, Copy, Operation, Section
from walbeam.protocol.lsn import format_lsn, to_datetime
from walbeam.protocol.messages import Ending
from walbeam.protocol.runs import Marking, Run, SavepointId

_PLANNER_SETTINGS = {
    "enable_seqscan": "off",
    "enable_hashjoin": "on",
    "plan_cache_mode": "force_generic_plan",
    "work_mem": "64MB",
}
# The COMMIT follows in the same round trip, so a row that is not as expected has to raise an error.
_ADVANCE = """
    WITH moved AS (
        UPDATE walbeam.progress SET lsn = $5, commit_time = coalesce($6, commit_time),
            transactions = transactions + $7, changes = changes + $8
        WHERE subscription = $1 AND slot = $2 AND owner = $3 AND lsn = $4 RETURNING 1)
    SELECT 1 / count(*) FROM moved"""
_MARK = "INSERT INTO walbeam.prepared SELECT $1, unnest($2::int8[]) ON CONFLICT DO NOTHING"
_UNMARK = "DELETE FROM walbeam.prepared WHERE subscription = $1 AND xid = ANY ($2::int8[])"
_IS_MARKED = "SELECT FROM walbeam.prepared WHERE subscription = $1 AND xid = $2"
_TAG = "SELECT pg_replication_origin_xact_setup($1, coalesce($2, now()))"
# Called once a section of a part or a segment is applied. It may add to the open transaction.
AfterSection = Callable[["Writer", Run, Section], None]


@dataclass(frozen=True)
class Destination:
    """What all writers of a stream share."""

    dsn: str
    subscription: str
    slot: str
    owner: int
    mappings: Mappings
    action_for: Callable[[Conflict], Action]


def _savepoint_name(mark: SavepointId) -> str:
    return f"s{mark.sequence}_{mark.ordinal}"


def _time(ending: Ending) -> str | None:
    return to_datetime(ending.time).isoformat() if ending.time else None


class Writer:
    def __init__(self, destination: Destination, purpose: str, stop: threading.Event) -> None:
        self._destination = destination
        self.connection = connection = connect_writer(destination.dsn, destination.subscription, purpose, stop)
        self.pid = connection.info.backend_pid
        connection.configure(_PLANNER_SETTINGS)
        # The publisher is told that a position is safe as soon as its commit returns.
        connection.run(
            "SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'"
        )
        self._prefix = tag_prefix(connection, destination.subscription)
        knows_origins = connection.value("SELECT current_setting('track_commit_timestamp')::bool")
        self._pipeline = StatementPipeline(connection)
        self._binder = Binder(destination.mappings, self._prefix if knows_origins else None)
        self._counts: Counter[str] = Counter()
        self._context = ConflictContext(
            self._pipeline, self._binder, destination.subscription, destination.action_for, self._counts
        )
        self._deferred: list[BoundStatement] = []  # these go out with the next round trip
        self._open = False
        self.changes = 0

    def try_block(self, batch: Batch, ahead: Sequence[Copy] = (), pause: Callable[[], None] = lambda: None) -> bool:
        """Apply a block as planned. If anything is not as expected, roll back and say so.

        The operations in `ahead` go first, and the rest after `pause`.
        """
        if batch.changes:
            self._begin()
            early = {id(copy) for copy in ahead}
            rest = [operation for operation in batch.sections[0].operations if id(operation) not in early]
            if copied := all(self._copy(batch.run, copy) for copy in ahead):
                pause()
            if not (copied and self._try(batch.run, rest)):
                self.rollback()
                return False
        self.changes += batch.changes
        return True

    def apply(self, batch: Batch, after: AfterSection | None = None) -> None:
        """Add a part or a segment to the open transaction."""
        run = batch.run
        for ordinal, section in enumerate(batch.sections):
            self._begin()
            if ordinal:
                self._deferred.append(command(f"SAVEPOINT {_savepoint_name(SavepointId(run.sequence, ordinal - 1))}"))
            if section.operations:
                self._deferred.append(command("SAVEPOINT section"))
                if not self._try(run, section.operations):
                    self._pipeline.run(command("ROLLBACK TO section"))
                    self.replay(run, section.start, section.end)
                self._deferred.append(command("RELEASE section"))
                if after:
                    after(self, run, section)
        self.changes += batch.changes

    def replay(self, run: Run, start: int, end: int) -> None:
        self._begin()
        if not self._attempt([self._binder.same_tables(run)]):
            raise RestartNeeded("A table has been altered on the target.")
        replay(self._context, run, start, end)

    def rollback_to(self, mark: SavepointId) -> None:
        self._pipeline.run(
            *self._due(), command(f"ROLLBACK TO {_savepoint_name(mark)}"), command(f"RELEASE {_savepoint_name(mark)}")
        )

    def rollback(self) -> None:
        if self._open:
            self._pipeline.run(command("ROLLBACK"))
        self._reset()

    def commit(self, position: int, marking: Marking, ending: Ending, transactions: int, counts: Counter[str]) -> None:
        """Commit the open transaction together with the move from `position` to the marking's."""
        place = self._destination
        facts = (format_lsn(position), format_lsn(marking.position), _time(ending), transactions, self.changes)
        self._begin()
        calls = [*self._due(), command(_ADVANCE, place.subscription, place.slot, place.owner, *facts)]
        for statement, xids in ((_MARK, marking.marked), (_UNMARK, marking.unmarked)):
            calls += [command(statement, place.subscription, f"{{{','.join(map(str, xids))}}}")] if xids else []
        if totals := counts + self._counts:
            calls.append(command(ADD_COUNTS, place.subscription, json.dumps(totals)))
        self._end(calls, "COMMIT", ending)

    def prepare(self, ending: Ending) -> None:
        """The progress row is left alone: a prepared transaction would keep it locked."""
        self._begin()
        counts, changes = self._counts.copy(), self.changes
        marker = command("INSERT INTO walbeam.prepared VALUES ($1, $2)", self._destination.subscription, ending.xid)
        self._end([*self._due(), marker], f"PREPARE TRANSACTION {self._gid(ending.xid)}", ending)
        self._counts.update(counts)
        self.changes = changes

    def resolve(self, ending: Ending, commit: bool, skipped: bool) -> None:
        """End a prepared transaction, unless a crash came just after that."""
        verb = "COMMIT" if commit else "ROLLBACK"
        self._pipeline.run(self._tag(ending))
        outcome = self._pipeline.attempt([command(f"{verb} PREPARED {self._gid(ending.xid)}")])
        marker = self._destination.subscription, ending.xid
        if outcome.error and not isinstance(outcome.error, psycopg.errors.UndefinedObject):
            raise refusal(f"The target refuses a {verb} PREPARED: {describe(outcome.error)}.", ending.lsn)
        if outcome.error and commit and not skipped and not self.connection.rows(_IS_MARKED, *marker):
            raise refusal(
                f"The publisher has committed the prepared transaction {ending.xid}, but it was rolled back on the "
                "target. Its tables need `walbeam resync`.",
                ending.lsn,
            )

    def add(self, call: BoundStatement) -> None:
        """Make a statement part of the open transaction."""
        self._begin()
        self._deferred.append(call)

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

    def _attempt(self, calls: Iterable[BoundStatement]) -> bool:
        return self._pipeline.attempt(chain(self._due(), calls)).complete

    def _try(self, run: Run, operations: list[Operation]) -> bool:
        for copies, group in groupby(operations, lambda operation: isinstance(operation, Copy)):
            if not copies:
                last = (members := list(group))[-1] is operations[-1]
                # The check comes last: by then this transaction's locks keep the tables as they are.
                if not self._attempt(chain(self._calls_for(run, members), [self._binder.same_tables(run)] * last)):
                    return False
            elif not all(self._copy(run, copy) for copy in group if isinstance(copy, Copy)):
                return False
        is_checked = operations and not isinstance(operations[-1], Copy)
        return bool(is_checked) or self._attempt([self._binder.same_tables(run)])

    def _calls_for(self, run: Run, operations: list[Operation]) -> Iterator[BoundStatement]:
        for operation in operations:
            if not isinstance(operation, Copy):
                yield from self._binder.for_operation(run, operation)

    def _copy(self, run: Run, operation: Copy) -> bool:
        if self._deferred:
            self._pipeline.run(*self._due())
        cursor = self.connection.cursor()
        try:
            with cursor.copy(self._binder.statements(run.tables[operation.relid]).copy()) as copy:
                copy.write(memoryview(operation.data))
        except psycopg.Error as error:
            if is_transient(error):
                raise
            return False
        return cursor.rowcount == operation.rows
