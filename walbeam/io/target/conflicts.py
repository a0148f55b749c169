"""Applies one change that did not go as expected, and judges why: one of PostgreSQL 18's conflicts, or a refusal."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import psycopg
from psycopg.pq.abc import PGresult

from walbeam.errors import RefusedError, TransientError
from walbeam.io.postgres.catalog import TableName, TargetTable, describe_tables
from walbeam.io.postgres.connections import describe
from walbeam.io.postgres.pipeline_mode import BoundStatement, Statement, StatementPipeline, command
from walbeam.io.state.conflicts import record_conflicts_sql
from walbeam.io.target import conflict_log, planner
from walbeam.io.target.bind import Binder, for_row, known, values_of
from walbeam.io.target.conflict_log import shown
from walbeam.io.target.leaves import choose_leaf
from walbeam.io.target.mapping import refusal
from walbeam.io.target.statements import Statements
from walbeam.options import Action, Conflict
from walbeam.protocol.changes import UNCHANGED, Change
from walbeam.protocol.lsn import format_lsn
from walbeam.protocol.runs import Matching, Run

SAVEPOINT = command("SAVEPOINT change")
RELEASE = command("RELEASE change")
UNDO = command("ROLLBACK TO change")
_RECORD = record_conflicts_sql("VALUES ($1, $2, $3, $4, $5, $6, $7, $8)", 0)


@dataclass(frozen=True)
class ConflictContext:
    """What judging needs besides the change."""

    pipeline: StatementPipeline
    binder: Binder
    subscription: str
    action_for: Callable[[Conflict], Action]
    counts: Counter[str]  # of the open transaction
    described: dict[tuple[TableName, int], TargetTable | None] = field(default_factory=dict)  # with the root's stamp
    unfinished: list[int] = field(default_factory=list)  # ids from which on stored conflicts lack their finish LSN


class _Holder(NamedTuple):
    row: str
    place: tuple[bytes, bytes]  # its tableoid and ctid
    columns: tuple[int, ...]  # of the index in which it is in the way


def result_text(context: ConflictContext, result: PGresult, column: int = 0, row: int = 0) -> str:
    return context.pipeline.connection.decode(bytes(result.get_value(row, column) or b""))


def settle(context: ConflictContext, run: Run, change: Change, lsn: int) -> None:
    """Apply the change, resolve its conflict as the options say, or raise RefusedError."""
    statements = context.binder.statements(run.tables[change.relid])
    if statements.mapping.by_leaf and change.operation != "insert":
        statements = choose_leaf(context.pipeline, statements, change, lsn)
    if settings := statements.row_settings:
        context.pipeline.run(*planner.switch(planner.USUAL, settings))
    _ChangeResolver(context, statements, change, lsn).settle()
    if settings:
        context.pipeline.run(*planner.switch(settings, planner.USUAL))


class _ChangeResolver:
    def __init__(self, context: ConflictContext, statements: Statements, change: Change, lsn: int) -> None:
        self._context = context
        self._pipeline = context.pipeline
        self._change = change
        self._lsn = lsn
        self._table = statements.mapping.table
        self._statements = statements
        self._label = str(self._statements.mapping.target.name)
        self._key, self._nulls, self._columns, self._values = values_of(change, self._statements)
        # An old row of FULL identity has the values that the new row leaves out.
        new = change.new or []
        pairs = zip(new, change.old or new, strict=False)
        self._whole_row = known([old if value is UNCHANGED and old is not None else value for value, old in pairs])
        self._incomplete = "the publisher did not send the whole row" if len(self._whole_row) < len(new) else ""

    def settle(self) -> None:
        operation = self._change.operation
        if operation == "insert" and self._columns != self._statements.everything:
            raise self._refusal(
                "a row filter turned an UPDATE into this INSERT, and the publisher left out a large value that the "
                "UPDATE did not change. Set REPLICA IDENTITY FULL on the publisher's table, and run "
                f"`walbeam resync {self._label}`"
            )
        if operation != "insert" and (self._table.matching is Matching.NONE or len(self._key) != len(self._table.key)):
            raise self._refusal(
                "no primary key or unique index on the target is covered by the publisher's replica identity, so the "
                "row cannot be found. Add such an index, or set REPLICA IDENTITY FULL on the publisher's table"
            )
        if operation != "insert" and (self._table.matching is Matching.ANY_EQUAL or self._statements.mapping.contested):
            # A statement that waits for another session's update misses the row, since it goes by ctid.
            self._execute(self._call(self._statements.lock_row(self._nulls), self._key))
        if self._execute(for_row(self._statements, self._change)) or operation == "insert":
            return
        local = self._pipeline.run(self._call(self._statements.inspect_row(self._nulls), self._key))
        if not local.ntuples:
            self._missing()
            return
        if result_text(self._context, local, 1) == "t":
            if self._judge(Conflict(f"{operation}_origin_differs"), [result_text(self._context, local)]) is Action.SKIP:
                return
            if self._execute(for_row(self._statements, self._change, guarded=False)):
                return
        if self._sets_identity:
            rewrite = self._statements.rewrite_row(self._nulls, self._columns)
            if self._execute(self._call(rewrite, self._key + self._values)):
                return
        if not self._statements.mapping.target.reacts:  # otherwise a BEFORE trigger has cancelled the change
            raise TransientError(f"The row {shown(self._own_key())} of {self._label} keeps changing on the target.")

    @property
    def _sets_identity(self) -> bool:
        return any(self._statements.mapping.columns[place].always_identity for place in self._columns)

    def _call(self, statement: Statement, parameters: list[bytes | None]) -> BoundStatement:
        return BoundStatement(statement, parameters, self._table.binary)

    def _execute(self, call: BoundStatement, resolving: bool = False) -> bool:
        """Tell whether the change is dealt with: it affected a row, or met a conflict that is now resolved."""
        outcome = self._pipeline.attempt([SAVEPOINT, call._replace(rows=None), RELEASE])
        if outcome.error is None:
            if (outcome.results[1].command_tuples or 0) > 1 and not self._table.in_order:  # a rule can do anything
                raise self._refusal("its key finds several rows")
            return bool(outcome.results[1].command_tuples)
        self._pipeline.run(UNDO, RELEASE)
        if resolving or not isinstance(outcome.error, psycopg.errors.UniqueViolation):
            raise self._refusal(describe(outcome.error))
        self._collision(outcome.error)
        return True

    def _missing(self) -> None:
        shared_key = self._table.matching is Matching.ANY_EQUAL and not self._statements.mapping.identity.full
        if (
            shared_key
            and self._pipeline.run(self._call(self._statements.matching_rows(self._nulls), self._key)).ntuples
        ):
            raise self._refusal("rows that differ have that key")
        conflict = Conflict(f"{self._change.operation}_missing")
        if self._judge(conflict, [], self._incomplete) is Action.APPLY and conflict is Conflict.UPDATE_MISSING:
            self._execute(self._call(self._statements.insert_row(), self._whole_row), resolving=True)

    def _collision(self, error: psycopg.Error) -> None:
        inserting = self._change.operation == "insert"
        table = self._violated_table(error)
        holders = self._holders(table)
        conflict = Conflict.INSERT_EXISTS if inserting else Conflict.UPDATE_EXISTS
        conflict = Conflict.MULTIPLE_UNIQUE_CONFLICTS if len(holders) > 1 else conflict
        rows = list({holder.place: holder.row for holder in holders}.values())
        obstacle = self._incomplete
        if not rows:
            obstacle = "the index has an expression, a predicate or a column that the publisher did not send"
        elif len(rows) > 1:
            obstacle = "several rows are in the way"
        key = holders[0].columns if holders else None
        if self._judge(conflict, rows, obstacle, key, describe(error)) is Action.SKIP:
            return
        if not inserting:  # the row moves into the other one's place
            self._execute(self._call(self._statements.delete_row(self._nulls, False), self._key), resolving=True)
        in_place = Statements(replace(self._statements.mapping, target=table), None)  # which locks no other partition
        update, renumber = in_place.overwrite_row(in_place.everything)
        parameters = [*holders[0].place, *self._whole_row]
        if not self._execute(self._call(update, parameters), resolving=True) and self._sets_identity:
            self._execute(self._call(renumber, parameters), resolving=True)

    def _violated_table(self, error: psycopg.Error) -> TargetTable:
        """The error names the partition, whose indexes may be its own."""
        name = TableName(error.diag.schema_name or "", error.diag.table_name or "")
        mapping, described = self._statements.mapping, self._context.described
        if (name, mapping.target.stamp) not in described:
            described[name, mapping.target.stamp] = describe_tables(self._pipeline.connection, [name]).get(name)
        table = described[name, mapping.target.stamp]
        if table is None or table.oid not in mapping.target.family:  # a trigger wrote elsewhere
            raise self._refusal(describe(error))
        return table

    def _holders(self, table: TargetTable) -> list[_Holder]:
        """Find the rows in the way."""
        places = {self._statements.mapping.columns[place].name: place for place in self._columns}
        row = [None if value is UNCHANGED else value for value in self._change.new or []]
        holders = []
        for index in table.indexes:
            if index.unique and index.immediate and index.whole and all(name in places for name in index.columns):
                columns = tuple(places[name] for name in index.columns)
                comparisons = [
                    (place, "IS NOT DISTINCT FROM" if row[place] is None else f"{collation} {operator}")
                    for place, operator, collation in zip(columns, index.operators, index.collations, strict=True)
                ]
                if not index.nulls_collide and any(row[place] is None for place in columns):
                    continue
                nulls = None if self._change.operation == "insert" else self._nulls
                statement = self._statements.holders(comparisons, table.only_sql, nulls)
                found = self._pipeline.run(self._call(statement, self._key + row))
                if found.ntuples:
                    holders.append(
                        _Holder(
                            result_text(self._context, found),
                            (
                                result_text(self._context, found, 1).encode(),
                                result_text(self._context, found, 2).encode(),
                            ),
                            columns,
                        )
                    )
        return holders

    def _render(self, columns: tuple[int, ...], values: list[bytes | None]) -> str:
        outcome = self._pipeline.attempt([SAVEPOINT, self._call(self._statements.render(columns), values), RELEASE])
        if outcome.error is None:
            return result_text(self._context, outcome.results[1])
        self._pipeline.run(UNDO, RELEASE)  # the target has no such enum label, or its encoding no such character
        names = (self._statements.mapping.columns[place].name for place in columns)
        texts = (None if value is None else value.decode("ascii", "backslashreplace") for value in values)
        return json.dumps(dict(zip(names, texts, strict=True)))

    def _judge(
        self,
        conflict: Conflict,
        local_rows: list[str],
        obstacle: str = "",
        key_columns: tuple[int, ...] | None = None,
        cause: str = "",
    ) -> Action:
        """Stop, or record the conflict and say what to do. An `obstacle` rules out `apply`."""
        new = dict(zip(self._columns, self._values, strict=True))
        key = self._render(key_columns, [new[at] for at in key_columns]) if key_columns else self._own_key()
        remote = self._render(self._columns, self._values) if self._change.new is not None else None
        report = conflict_log.report(conflict, self._label, key, local_rows, remote, cause)
        action = self._context.action_for(conflict)
        if action is Action.APPLY and obstacle:
            raise refusal(f"{report} It cannot be applied: {obstacle}.", self._lsn, self._label, conflict)
        if action is Action.STOP or not self._lsn:
            raise refusal(f"{report} See also --on-conflict.", self._lsn, self._label, conflict)
        stored_local = local_rows[0] if len(local_rows) == 1 else f"[{','.join(local_rows)}]" if local_rows else None
        facts = (conflict, action, self._label, format_lsn(self._lsn), key, stored_local, remote)
        self._pipeline.run(command(_RECORD, self._context.subscription, *facts))
        self._context.counts[conflict] += 1
        conflict_log.add(conflict_log.Topic(self._label, conflict, action), 1, [(report, format_lsn(self._lsn))])
        return action

    def _own_key(self) -> str:
        return self._render(self._table.key, self._key) if len(self._key) == len(self._table.key) else "{}"

    def _refusal(self, cause: str) -> RefusedError:
        what = f"{self._change.operation.upper()} in {self._label} at key {shown(self._own_key())}"
        return refusal(f"The target refuses the {what}: {cause}.", self._lsn, self._label)
