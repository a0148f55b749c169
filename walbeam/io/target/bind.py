"""Turns operations and single changes into calls."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from walbeam.io.postgres.catalog import stamp_sql
from walbeam.io.postgres.pipeline_mode import BoundStatement, Statement, command
from walbeam.io.postgres.types import TEXT
from walbeam.io.target.partitions import portions
from walbeam.io.target.planner import Exceptions, with_settings
from walbeam.io.target.relations import Mappings
from walbeam.io.target.statements import SetForm, Statements
from walbeam.protocol.arrays import binary_array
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


def labels_for(rows: int) -> bytes:
    """Each row's number, for a statement whose form is labelled."""
    return binary_array(TEXT, [b"%d" % row for row in range(rows)])


def for_set(
    statements: Statements,
    make: Callable[[SetForm], Statement],
    form: SetForm,
    arrays: list[bytes],
    rows: int,
    affected: int | None = None,
) -> Iterator[BoundStatement]:
    """`affected` is how many rows the calls must affect for each one of the set."""

    def calls() -> Iterator[tuple[Exceptions, BoundStatement]]:
        for own, parameters, binary, count in portions(statements.mapping, form, arrays, rows):
            expected = None if affected is None else affected * count
            yield statements.set_settings(own), BoundStatement(make(own), parameters, binary, expected)

    return with_settings(calls())


def for_row(statements: Statements, change: Change, guarded: bool = True) -> BoundStatement:
    """An UPDATE or DELETE must run with the `row_settings` of `statements`."""
    table = statements.mapping.table
    key, nulls, columns, values = values_of(change, statements)
    if change.operation == "insert":
        complete = columns is statements.everything
        return BoundStatement(statements.insert_row(), values, table.binary) if complete else _IMPOSSIBLE
    if table.matching is Matching.NONE or len(key) != len(table.key):
        return _IMPOSSIBLE
    if change.operation == "delete":
        return BoundStatement(statements.delete_row(nulls, guarded), key, table.binary, 1)
    return BoundStatement(statements.update_row(nulls, columns, guarded), key + values, table.binary, 1)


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
            changes = read_changes(run.payload, run.tables, operation.start, operation.end)
            return self.for_changes(run, (change for change in changes if isinstance(change, Change | Truncate)))
        statements, rows = self.statements(run.tables[operation.relid]), operation.rows
        if isinstance(operation, Insert):
            return iter([BoundStatement(statements.insert_set(), operation.values, True, rows)])
        if isinstance(operation, ProbeAbsent):
            return for_set(statements, statements.probe_set, SetForm(), operation.keys, rows, 0)
        return self.for_keyed(run, operation)

    def for_keyed(self, run: Run, operation: Delete | Update, labelled: bool = False) -> Iterator[BoundStatement]:
        """`labelled` calls need not find every row, and give the numbers of those that they have changed."""
        statements, rows = self.statements(run.tables[operation.relid]), operation.rows
        form, make, arrays = SetForm(), statements.delete_set, operation.keys
        if isinstance(operation, Update):
            form, make = SetForm(operation.columns, operation.partial), statements.update_set
            arrays = arrays + operation.values + operation.unchanged
        sort = run.kind is Kind.BLOCK  # a large transaction usually goes through its table in order already
        sweep = rows >= LEAST_SWEEP and statements.can_sweep(form.columns)
        form = form._replace(sort=sort, sweep=sweep, labelled=labelled)
        if labelled:
            return for_set(statements, make, form, [*arrays, labels_for(rows)], rows)
        return for_set(statements, make, form, arrays, rows, 1)

    def for_changes(self, run: Run, changes: Iterable[Change | Truncate]) -> Iterator[BoundStatement]:
        """One call for each change, and between them those that switch the planner's settings."""
        return with_settings(self._for_change(run, change) for change in changes)

    def for_truncate(self, run: Run, truncate: Truncate) -> BoundStatement:
        if refusing := self._mappings.instead_of_truncate([run.tables[relid] for relid in truncate.relids]):
            return command(refusing)
        tables = ", ".join(self._truncated(run, truncate))
        return command(f"TRUNCATE {tables}{' RESTART IDENTITY' * truncate.restart_identity}")

    def instead_of(self, run: Run, truncate: Truncate) -> list[BoundStatement]:
        """DELETE statements for a TRUNCATE that a foreign key forbids, as its other table is in another stream."""
        return [command(f"DELETE FROM {table}") for table in self._truncated(run, truncate)]

    def _truncated(self, run: Run, truncate: Truncate) -> list[str]:
        return [self._mappings[run.tables[relid]].target.only_sql for relid in truncate.relids]

    def _for_change(self, run: Run, change: Change | Truncate) -> tuple[Exceptions | None, BoundStatement]:
        if isinstance(change, Truncate):
            return None, self.for_truncate(run, change)
        statements = self.statements(run.tables[change.relid])
        if change.operation == "insert":
            return None, for_row(statements, change)
        if statements.mapping.by_leaf:  # with several keys to choose from, the table's own statements fail
            choices = statements.for_leaves(change)
            statements = choices[0] if len(choices) == 1 or (choices and change.old) else statements
        return statements.row_settings, for_row(statements, change)
