"""What the target's columns lack, with SQL that leaves the rows that are already there right."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from walbeam.io.postgres.catalog import TableName, TargetTable
from walbeam.io.postgres.connections import Connection, literal, quote
from walbeam.io.postgres.declared_types import DeclaredColumn, DeclaredType
from walbeam.io.postgres.inheritance import read_inheritance
from walbeam.io.prerequisites.problem import Problem, resync_command
from walbeam.io.state.table_definitions import ColumnDefinition, TableDefinition

_EXTENSION = """
    SELECT extname, extnamespace::regnamespace::text FROM pg_depend JOIN pg_extension e ON e.oid = refobjid
    WHERE (classid, objid, deptype) = ('pg_type'::regclass, $1::regtype, 'e')"""
_FIRST_USER_OID = 10000


class CopiedTable(NamedTuple):
    """A table whose rows the target has been sent already."""

    label: str  # as `walbeam resync` takes it
    target_name: TableName
    definition: TableDefinition


class ColumnPair(NamedTuple):
    """A published table and its counterpart on the target, each with its columns."""

    sent: dict[str, DeclaredColumn]  # the published ones
    table: TargetTable
    stored: dict[str, DeclaredColumn]
    copied: CopiedTable | None

    def history(self, name: str) -> ColumnDefinition | None:
        columns = self.copied.definition.columns if self.copied else []
        return next((column for column in columns if column.name == name), None)


class TypeAdvice:
    """Spells the publisher's types for the target, and collects the problems of those that it lacks."""

    def __init__(self, source: Connection, target: Connection) -> None:
        self.problems: list[Problem] = []
        self._source, self._target = source, target
        self._spellings: dict[str, str] = {}

    def spell(self, sent: DeclaredType) -> str:
        if sent.oid >= _FIRST_USER_OID and sent.sql not in self._spellings:
            self._spellings[sent.sql] = sent.sql if self._exists(sent.sql) else self._stand_in(sent)
        return self._spellings.get(sent.sql, sent.sql)

    def _exists(self, type_sql: str) -> bool:
        query = "SELECT FROM pg_type WHERE format_type(oid, NULL) = $1"  # to_regtype needs the schema's USAGE
        return bool(self._target.rows(query, self._source.value("SELECT format_type($1::regtype, NULL)", type_sql)))

    def _stand_in(self, sent: DeclaredType) -> str:
        """For a domain, that is the type below it."""
        if not self._exists(sent.base_sql):
            schema = self._source.value(
                "SELECT typnamespace::regnamespace::text FROM pg_type WHERE oid = $1::regtype", sent.base_sql
            )
            sql = "" if schema == "public" else f"CREATE SCHEMA IF NOT EXISTS {schema}; "
            if extension := self._source.rows(_EXTENSION, sent.base_sql):
                sql += f"CREATE EXTENSION IF NOT EXISTS {quote(extension[0][0])} SCHEMA {extension[0][1]} CASCADE;"
            elif sent.labels:
                sql += f"CREATE TYPE {sent.base_sql} AS ENUM ({', '.join(map(literal, sent.labels))});"
            else:
                return "text"  # it holds any value, and needs no definition that could fail
            self.problems.append(Problem("target", f"The target has no type {sent.base_sql}.", sql, False, recurs=True))
        return sent.base_sql + "[]" * sent.is_array


def column_problems(target: Connection, pairs: Sequence[ColumnPair], types: TypeAdvice) -> list[Problem]:
    """An inherited column can be changed only in the topmost table that has it, so each is listed once, for that."""
    inheritance = read_inheritance(target)
    published = {pair.table.name: pair for pair in pairs}

    def topmost(pair: ColumnPair, name: str) -> TableName:
        def has_column(table: TableName) -> bool:
            return table in published and (name in published[table].sent or name in published[table].stored)

        links = inheritance.links_above(pair.table.name)
        return [pair.table.name, *(link.parent for link in links if link.is_partition or has_column(link.parent))][-1]

    renamings: list[Problem] = []
    additions: dict[tuple[TableName, str], list[ColumnPair]] = {}
    others: list[Problem] = []
    for pair in pairs:
        stored = dict(pair.stored)
        for old, new in _renamings(pair, stored):
            table = topmost(pair, old)
            cause = f"The column {old} of {table} has been renamed to {new} on the publisher."
            sql = f"ALTER TABLE {quote(*table)} RENAME COLUMN {quote(old)} TO {quote(new)};"
            renamings.append(Problem("target", cause, sql))
        for name in pair.sent:
            if name in stored:
                others += _misfits(pair, topmost(pair, name), name, stored[name], types)
            else:
                additions.setdefault((topmost(pair, name), name), []).append(pair)
    return renamings + [_addition(*column, lacking, types) for column, lacking in additions.items()] + others


def unpublished_columns(pair: ColumnPair) -> Mapping[str, DeclaredColumn]:
    """The target's columns that the publisher fills under no name."""
    stored = dict(pair.stored)
    _renamings(pair, stored)
    return {name: column for name, column in stored.items() if name not in pair.sent}


def _renamings(pair: ColumnPair, stored: dict[str, DeclaredColumn]) -> list[tuple[str, str]]:
    """Makes them in `stored`, in an order that works where one column has taken another's name."""
    renamings: list[tuple[str, str]] = []
    waiting = {
        c.name: c.former_names for c in (pair.copied.definition.columns if pair.copied else ()) if c.former_names
    }
    while True:
        done = {new for _, new in renamings}
        possible = (
            (old, new)
            for new, former_names in waiting.items()
            for old in reversed(former_names)
            if new not in stored and old in stored and old not in done
        )
        if (step := next(possible, None)) is None:
            return renamings
        stored[step[1]] = stored.pop(step[0])
        renamings.append(step)


def _addition(table: TableName, name: str, lacking: list[ColumnPair], types: TypeAdvice) -> Problem:
    """ADD COLUMN gives the publisher's old rows a value without sending them, so the target's must get the same."""
    column, alter = lacking[0].sent[name], f"ALTER TABLE {quote(*table)}"
    cause = f"The target's table {table} lacks the published column {name}."
    sql = f"{alter} ADD COLUMN {quote(name)} {types.spell(column.type)}"
    copied = [(pair.copied.label, pair.history(name)) for pair in lacking if pair.copied]
    unknown = [label for label, history in copied if not (history and history.awaited and history.fill_is_known)]
    values = {history.missing_value for _, history in copied if history and history.missing_value is not None}
    if unknown or len(values) > 1:
        command = resync_command(unknown or [label for label, _ in copied])
        cause += f" Its values in the old rows were not sent, so add it and then run `{command}`."
    elif values:
        (value,) = values
        sql += f"{' NOT NULL' * column.not_null} DEFAULT {literal(value).strip()}"
        if not column.defaults_to(value):
            default = f"SET DEFAULT {column.default_sql}" if column.default_sql else "DROP DEFAULT"
            sql += f"; {alter} ALTER COLUMN {quote(name)} {default}"
            cause += (
                " The first default is the old rows' value. Older rows that have yet to arrive would miss it: "
                f"if `walbeam verify` finds any, run `{resync_command([label for label, _ in copied])}`."
            )
    return Problem("target", cause, f"{sql};")


def _misfits(
    pair: ColumnPair, table: TableName, name: str, own: DeclaredColumn, types: TypeAdvice
) -> Iterator[Problem]:
    original, history = pair.sent[name], pair.history(name)
    subject, alter = f"The column {name} of {table}", f"ALTER TABLE {quote(*table)} ALTER COLUMN {quote(name)}"
    if name in pair.table.columns and pair.table.columns[name].generated:
        yield Problem("target", f"{subject} is published, but the target generates it.", f"{alter} DROP EXPRESSION;")
    if own.type.labels and (lacking := [label for label in original.type.labels if label not in own.type.labels]):
        cause = f"The target's type {own.type.base_sql} lacks the value {', '.join(lacking)}."
        yield Problem("target", cause, _enum_sql(original.type.labels, own.type, bool(pair.copied)), fatal=False)
    elif not original.type.fits(own.type):
        wide = types.spell(original.type)
        cause = f"{subject} is {own.type.sql}, which cannot hold every value of the publisher's {original.type.sql}."
        # The stream reads each value from its text, and many pairs of types have no cast.
        value = quote(name) + "::text" * (not own.type.has_cast_to(original.type))
        recurs = bool(history and history.has_outgrown(own.type))
        yield Problem("target", cause, f"{alter} TYPE {wide} USING {value}::{wide};", False, recurs=recurs)
    if own.not_null and not original.not_null:
        yield Problem("target", f"{subject} is NOT NULL only on the target.", f"{alter} DROP NOT NULL;", False)


def _enum_sql(labels: list[str], own: DeclaredType, is_copied: bool) -> str:
    """Each new value goes in its place in the order. After the copy, one in the place of a lost one was renamed."""
    alter = f"ALTER TYPE {own.base_sql}"
    if is_copied and len(labels) == len(own.labels):
        changed = [(old, new) for old, new in zip(own.labels, labels, strict=True) if old != new]
        if all(old not in labels and new not in own.labels for old, new in changed):
            return " ".join(f"{alter} RENAME VALUE {literal(old)} TO {literal(new)};" for old, new in changed)
    steps = []
    for place, label in enumerate(labels):
        if label not in own.labels:
            following = next((later for later in labels[place:] if later in own.labels), None)
            steps.append(f"{alter} ADD VALUE {literal(label)}{f' BEFORE {literal(following)}' if following else ''};")
    return " ".join(steps)
