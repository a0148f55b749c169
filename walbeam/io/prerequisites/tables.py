"""Whether each published table can be read on the publisher, and has a counterpart that can take its changes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from walbeam.io.postgres.catalog import TableName, describe_tables
from walbeam.io.postgres.connections import Connection, quote
from walbeam.io.postgres.declared_types import DeclaredColumn, declared_columns
from walbeam.io.postgres.probes import probe
from walbeam.io.postgres.table_names import schema_creation_sql
from walbeam.io.prerequisites.columns import ColumnPair, CopiedTable, TypeAdvice, column_problems, unpublished_columns
from walbeam.io.prerequisites.identities import Identities
from walbeam.io.prerequisites.partitions import PartitionAdvice
from walbeam.io.prerequisites.problem import Problem, resync_command, role_of
from walbeam.io.source.publications import PublishedTable, row_filter
from walbeam.options import RunOptions

# The copy reads big tables by ranges of ctid. A copy that is done again deletes or truncates first.
_READING, _WRITING = ["SELECT"], ["SELECT", "INSERT", "UPDATE", "DELETE", "TRUNCATE"]
_ACCESS = """
    SELECT c.oid, nspname, relname, has_schema_privilege(n.oid, 'USAGE'), row_security_active(c.oid),
        ARRAY(SELECT p FROM unnest($2::text[]) p WHERE NOT has_table_privilege(c.oid, p)),
        ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = c.oid AND NOT attisdropped
            AND (attnum > 0 OR attname = 'ctid') AND NOT has_column_privilege(c.oid, attnum, $3))
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = ANY ($1::oid[])"""


class _Access(NamedTuple):
    name: TableName
    in_schema: bool
    row_security: bool
    lacking: list[str]  # privileges on the whole table
    closed_columns: list[str]  # to what the copy does


def table_problems(
    target: Connection | None,
    tables: Sequence[PublishedTable],
    options: RunOptions,
    rename: Callable[[TableName], TableName],
    source: Connection,
    publications: Sequence[str],
    copied: Mapping[int, CopiedTable] | None = None,
) -> Iterator[Problem]:
    """In an order in which their SQL works. Without a target, only the publisher's side is checked.

    `copied` has, by the publisher's OID, the tables whose rows the target has been sent already.
    """
    identities = Identities(source, tables, publications)
    access, role = _access(source, [table.oid for table in tables], _READING, "SELECT"), role_of(source)
    for table in tables:
        if options.copy_data and (own := access.get(table.oid)):
            lacks_grant = not {"ctid", *(column.name for column in table.columns)}.isdisjoint(own.closed_columns)
            yield from _access_problems(source, role, own, table, True, lacks_grant)
        yield from identities.publisher_problems(table)
    if target:
        yield from _TargetInspection(source, target, identities, options, rename, copied or {}).problems(tables)


class _TargetInspection:
    def __init__(
        self,
        source: Connection,
        target: Connection,
        identities: Identities,
        options: RunOptions,
        rename: Callable[[TableName], TableName],
        copied: Mapping[int, CopiedTable],
    ) -> None:
        self._source, self._target = source, target
        self._identities, self._options, self._rename, self._copied = identities, options, rename, copied
        self._types = TypeAdvice(source, target)

    @cached_property
    def _partitions(self) -> PartitionAdvice:
        return PartitionAdvice(self._source, self._target, self._rename)

    def problems(self, tables: Sequence[PublishedTable]) -> list[Problem]:
        target, role = self._target, role_of(self._target)
        described = describe_tables(target, list({name for table in tables for name in self._names(table)}))
        oids = [table.oid for table in described.values()]
        access, declared = _access(target, oids, _WRITING, "INSERT"), declared_columns(target, oids)
        on_publisher = declared_columns(self._source, (table.oid for table in tables))
        problems: list[Problem] = []
        pairs = []
        for table in tables:
            present = on_publisher[table.oid]  # a column may just have been dropped
            sent = {name: present[name] for name, _ in table.columns if name in present}
            stored = next((described[name] for name in self._names(table) if name in described), None)
            if stored is None:
                problems += self._missing_table(table, sent)
                continue
            own = access[stored.oid]
            problems += _access_problems(target, role, own, table, self._options.copy_data, bool(own.lacking))
            pairs.append(ColumnPair(sent, stored, declared[stored.oid], self._copied.get(table.oid)))
            if all(name in stored.columns and not stored.columns[name].generated for name, _ in table.columns):
                problems += self._identities.target_problems(table, stored)
            if table.partitioned and stored.partitioned:
                problems += self._partitions.root_problems(table.oid, stored.oid)
            problems += self._unfilled_columns(table, pairs[-1])
        problems += column_problems(target, pairs, self._types)
        return self._types.problems + problems

    def _names(self, table: PublishedTable) -> list[TableName]:
        """A renamed table's rows go to its old name on the target, for as long as that is there."""
        copied, present = self._copied.get(table.oid), self._rename(TableName(table.schema, table.name))
        return [copied.target_name, present] if copied else [present]

    def _missing_table(self, table: PublishedTable, sent: dict[str, DeclaredColumn]) -> Iterator[Problem]:
        name, copied = self._names(table)[-1], self._copied.get(table.oid)
        creatable = name == (table.schema, table.name) and not copied  # pg_dump knows a table only by its own name
        if self._options.copy_schema and creatable:
            return
        *levels_above, sql = self._partitions.leaf_sql(table.oid) or [self._creation_sql(table, name, sent)]
        for level in levels_above:
            yield Problem("target", "The target lacks a partitioned table that holds published partitions.", level)
        way_out = ", or run with --copy-schema" * creatable
        way_out += f", and then run `{resync_command([copied.label])}`" if copied else ""
        yield Problem("target", f"The target has no table {name}. Create it{way_out}.", sql)

    def _creation_sql(self, table: PublishedTable, name: TableName, sent: dict[str, DeclaredColumn]) -> str:
        parts = [f"{quote(column)} {self._types.spell(own.type)}" for column, own in sent.items()]
        if key := self._identities.key(table):
            parts.append(f"PRIMARY KEY ({', '.join(map(quote, key))})")
        return f"{schema_creation_sql(name.schema)}CREATE TABLE {quote(*name)} ({', '.join(parts)});"

    def _unfilled_columns(self, table: PublishedTable, pair: ColumnPair) -> Iterator[Problem]:
        for name, own in unpublished_columns(pair).items():
            if own.not_null and not own.has_default:
                # A trigger may fill it.
                sure = self._options.copy_data and not pair.table.reacts and self._has_rows(table)
                cause = (
                    f"The column {name} of {pair.table.name} is NOT NULL, has no default and is not published. Give it "
                    "a default, or allow NULL."
                )
                sql = f"ALTER TABLE {pair.table.sql} ALTER COLUMN {quote(name)} DROP NOT NULL;"
                yield Problem("target", cause, sql, sure, recurs=not pair.table.reacts)

    def _has_rows(self, table: PublishedTable) -> bool:
        """False also if that cannot be told at once."""
        if not probe(self._source, f"SELECT EXISTS (SELECT FROM {table.sql})"):  # reading the filter waits for a lock
            return False
        rows = f"SELECT FROM {table.sql} WHERE {row_filter(self._source, table)}"
        return bool(probe(self._source, f"SELECT EXISTS ({rows})"))


def _access(connection: Connection, oids: list[int], privileges: list[str], of_copy: str) -> dict[int, _Access]:
    rows = connection.rows(_ACCESS, oids, privileges, of_copy)
    return {oid: _Access(TableName(schema, name), *facts) for oid, schema, name, *facts in rows}


def _access_problems(
    connection: Connection, role: str, access: _Access, table: PublishedTable, copies: bool, lacks_grant: bool
) -> Iterator[Problem]:
    side, name = connection.side, access.name
    if not access.in_schema:
        grant = f"GRANT USAGE ON SCHEMA {quote(name.schema)} TO {role};"
        yield Problem(side, f"The role {role} may not use the schema {name.schema}.", grant, copies, recurs=True)
    if lacks_grant:
        privileges = ", ".join(access.lacking)
        blocks_copy = copies and any(column.name in access.closed_columns for column in table.columns)
        grant = f"GRANT {privileges} ON {quote(*name)} TO {role};"
        yield Problem(side, f"The role {role} lacks {privileges} on {name}.", grant, blocks_copy, recurs=True)
    if access.row_security:
        cause = f"Row security on {name} applies to the role {role}, and walbeam does not work on part of a table."
        yield Problem(side, cause, f"ALTER ROLE {role} BYPASSRLS;", copies, recurs=True)
