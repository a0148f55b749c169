"""Turns operations and single changes into calls."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from walbeam.io.postgres.catalog import stamp_sql
from walbeam.io.postgres.pipeline_mode import BoundStatement, Statement, command
from walbeam.io.target.relations import Mappings
from walbeam.io.target.statements import Statements
from walbeam.protocol.batches import Delete, InOrder, Insert, ProbeAbsent, Update
from walbeam.protocol.changes import UNCHANGED, Change, Row, read_changes
from walbeam.protocol.messages import Truncate
from walbeam.protocol.runs import Kind, Matching, Run, Table

LEAST_SWEEP = 1000  # rows
_IMPOSSIBLE = BoundStatement(Statement("SELECT WHERE false"), rows=1)  # sends a change to the replay, which says why
_SAME_STAMP = f"SELECT WHERE {stamp_sql('$1::oid[]')} = $2::int8"


class Values(NamedTuple):
    """A change in the form that the single-row statements take."""

    key: list[bytes | None]
    nulls: tuple[int, ...]  # the key's columns that are NULL
    columns: tuple[int, ...]  # the new row's columns that have a value
    values: list[bytes | None]


def known(row: Row) -> list[bytes | None]:
    return [value for value in row if value is not UNCHANGED]


def values_of(change: Change, statements: Statements) -> Values:
    identity = change.old or change.new or []
    key = known([identity[place] for place in statements.key])
    nulls = tuple(place for place in statements.key if identity[place] is None) if None in key else ()
    new = change.new or []
    values = known(new)
    if len(values) == len(statements.everything):
        return Values(key, nulls, statements.everything, values)
    return Values(key, nulls, tuple(place for place, value in enumerate(new) if value is not UNCHANGED), values)


def _planned(call: BoundStatement, sweep: bool) -> list[BoundStatement]:
    """The server may plan a prepared statement anew at any execution."""
    if not sweep:
        return [call]
    return [command("SET LOCAL enable_nestloop = off"), call, command("SET LOCAL enable_nestloop = on")]


class Binder:
    def __init__(self, mappings: Mappings, origin_prefix: str | None) -> None:
        self._mappings = mappings
        self._origin_prefix = origin_prefix
        self._statements: dict[int, Statements] = {}

    def statements(self, table: Table) -> Statements:
        if table.version not in self._statements:
            self._statements[table.version] = Statements(self._mappings[table], self._origin_prefix)
        return self._statements[table.version]

    def same_tables(self, run: Run) -> BoundStatement:
        """Finds its row if no DDL has changed the run's tables on the target since they were looked at."""
        targets = {target.oid: target for target in (self._mappings[table].target for table in run.tables.values())}
        family = ",".join(str(oid) for target in targets.values() for oid in target.family)
        return command(_SAME_STAMP, f"{{{family}}}", sum(target.stamp for target in targets.values()))._replace(rows=1)

    def for_operation(
        self, run: Run, operation: Delete | ProbeAbsent | Update | Insert | InOrder
    ) -> Iterator[BoundStatement]:
        if isinstance(operation, InOrder):
            for frame in read_changes(run.payload, run.tables, operation.start, operation.end):
                if isinstance(frame, Change | Truncate):
                    yield self.for_change(run, frame)
            return
        statements = self.statements(run.tables[operation.relid])
        sort = run.kind is Kind.BLOCK  # a large transaction usually goes through its table in order already
        match operation:
            case Delete(_, rows, keys):
                sweep = rows >= LEAST_SWEEP and statements.can_sweep(())
                yield from _planned(BoundStatement(statements.delete_set(sort, sweep), keys, True, rows), sweep)
            case ProbeAbsent(_, _, keys):
                yield BoundStatement(statements.probe_set(), keys, True, 0)
            case Update(_, rows, keys, columns, values, partial, unchanged):
                sweep = rows >= LEAST_SWEEP and statements.can_sweep(columns)
                statement = statements.update_set(columns, partial, sort, sweep)
                yield from _planned(BoundStatement(statement, keys + values + unchanged, True, rows), sweep)
            case Insert(_, rows, values):
                yield BoundStatement(statements.insert_set(), values, True, rows)

    def instead_of(self, run: Run, truncate: Truncate) -> list[BoundStatement]:
        """A foreign key forbids a TRUNCATE without the other table, which another stream empties. It allows this."""
        return [command(f"DELETE FROM {table}") for table in self._truncated(run, truncate)]

    def _truncated(self, run: Run, truncate: Truncate) -> list[str]:
        return [self._mappings[run.tables[relid]].target.only_sql for relid in truncate.relids]

    def for_change(self, run: Run, change: Change | Truncate, guarded: bool = True) -> BoundStatement:
        if isinstance(change, Truncate):
            tables = ", ".join(self._truncated(run, change))
            return command(f"TRUNCATE {tables}{' RESTART IDENTITY' * change.restart_identity}")
        table = run.tables[change.relid]
        statements = self.statements(table)
        key, nulls, columns, values = values_of(change, statements)
        if change.operation == "insert":
            complete = columns is statements.everything
            return BoundStatement(statements.insert_row(), values, table.binary) if complete else _IMPOSSIBLE
        if table.matching is Matching.NONE or len(key) != len(table.key):
            return _IMPOSSIBLE
        if change.operation == "delete":
            return BoundStatement(statements.delete_row(nulls, guarded), key, table.binary, 1)
        return BoundStatement(statements.update_row(nulls, columns, guarded), key + values, table.binary, 1)
