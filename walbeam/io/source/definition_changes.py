"""Tells from two definitions of a table whether its rows have changed in a way that the publisher does not send."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from walbeam.io.postgres.connections import Connection
from walbeam.io.postgres.declared_types import DeclaredColumn
from walbeam.io.source.table_definitions import keeps_old_rows, was_attached_with_rows
from walbeam.io.state.table_definitions import ColumnDefinition, LeafDefinition, TableDefinition

_FILLED = "the column {} was added and filled"


class Comparison(NamedTuple):
    definition: TableDefinition  # the present one, with what must be remembered of the earlier one
    changes: list[str]
    certain: bool  # otherwise a table's rows could not be looked at, and `changes` assumes the worst


def compare_definitions(
    source: Connection, before: TableDefinition, now: TableDefinition, on_target: Mapping[str, DeclaredColumn]
) -> Comparison:
    """`on_target` has the columns of the target's table."""
    findings = list(_leaf_changes(source, before, now))
    changes = [change for change, found in findings if found is not False]
    earlier = {column.number: column for column in before.columns}
    numbers = {column.number for column in now.columns}
    changes += [f"the column {old.name} was dropped" for old in before.columns if old.number not in numbers]
    taken_names = {old.name: old.number for old in before.columns if old.number in numbers}
    columns = []
    for column in now.columns:
        if old := earlier.get(column.number):
            if old.type.oid == column.type.oid and not set(old.type.labels) <= set(column.type.labels):
                changes.append(f"a value of the column {column.name}'s enum was renamed")
            column = _carry_over(old, column, on_target.get(column.name))
        else:
            column = column._replace(awaited=True, fill_is_known=_FILLED.format(column.name) not in changes)
        if taken_names.get(column.name, column.number) != column.number:
            changes.append(f"another column has taken the name {column.name}")
        if column.awaited and (stored := on_target.get(column.name)):
            column = column._replace(awaited=False)
            if column.fill_is_known and not _fills_alike(stored, column.missing_value):
                changes.append(f"the column {column.name} was added, maybe with other values than on the target")
        columns.append(column)
    definition = now._replace(columns=columns, had_parent=before.had_parent or now.had_parent)
    return Comparison(definition, changes, all(found is not None for _, found in findings))


def with_agreed_types(
    before: TableDefinition, now: TableDefinition, on_target: Mapping[str, DeclaredColumn]
) -> TableDefinition:
    """For a table that starts afresh. A column that has outgrown the target's is still known as widened afterwards."""
    earlier = {column.number: column for column in before.columns}
    columns = [_carry_over(earlier.get(new.number, new), new, on_target.get(new.name)) for new in now.columns]
    return now._replace(
        columns=[
            c._replace(awaited=False, former_names=[] if c.name in on_target else c.former_names) for c in columns
        ],
        had_parent=before.had_parent or now.had_parent,
    )


def _carry_over(old: ColumnDefinition, new: ColumnDefinition, stored: DeclaredColumn | None) -> ColumnDefinition:
    return new._replace(
        agreed_type=new.type if stored and not new.type.is_rounded_by(stored.type) else old.agreed_type,
        missing_value=old.missing_value if old.awaited else new.missing_value,
        former_names=[name for name in dict.fromkeys([*old.former_names, old.name]) if name != new.name],
        awaited=old.awaited,
        fill_is_known=old.fill_is_known,
    )


def _fills_alike(stored: DeclaredColumn, value: str | None) -> bool:
    """Rows that were on their way when the target got the column have its default instead of its missing value."""
    return stored.missing_value == value and (value is None or stored.defaults_to(value))


def _leaf_changes(
    source: Connection, before: TableDefinition, now: TableDefinition
) -> Iterator[tuple[str, bool | None]]:
    """Each change that may have happened, and whether it has."""
    earlier, present = ({leaf.oid: leaf for leaf in definition.leaves} for definition in (before, now))
    for old in before.leaves:
        if old.oid not in present:
            yield f"the partition {old.schema}.{old.name} was dropped or detached", True
    for leaf in now.leaves:
        previous = earlier.get(leaf.oid)
        if previous is None or previous.attached_by != leaf.attached_by:
            attachment = f"the partition {leaf.schema}.{leaf.name} was attached with rows in it"
            yield attachment, was_attached_with_rows(source, leaf)
        elif previous.filenode != leaf.filenode:
            yield from _rewrites(source, before, now, previous, leaf)


def _rewrites(
    source: Connection, before: TableDefinition, now: TableDefinition, old: LeafDefinition, new: LeafDefinition
) -> Iterator[tuple[str, bool | None]]:
    """A new file alone comes from VACUUM FULL, CLUSTER or TRUNCATE. ALTER TABLE also changes a column's catalog row."""
    earlier = {column.number: column for column in before.columns}
    touched = [c for c in now.columns if old.column_versions.get(str(c.number)) != new.column_versions[str(c.number)]]
    kept = keeps_old_rows(source, new, before.horizon) if touched else True
    rewritten = None if kept is None else not kept
    for column in touched:
        previous = earlier.get(column.number)
        if previous is None and column.missing_value is None:
            # Any rewrite stores a constant default in the rows, and the catalog then forgets it.
            yield _FILLED.format(column.name), column.has_value or rewritten
        elif previous and previous.type[:2] != column.type[:2]:
            yield f"the column {column.name} was rewritten as {column.type.sql}", rewritten
        elif previous:
            yield f"the column {column.name} was altered, and the table rewritten", rewritten
