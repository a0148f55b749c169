"""Whether each published table can be read on the publisher, and has a counterpart that can take its changes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import psycopg

from walbeam.io.postgres.catalog import TableName, TargetTable, describe_tables
from walbeam.io.postgres.connections import Connection, literal, quote
from walbeam.io.postgres.declared_types import DeclaredColumn, declared_columns
from walbeam.io.prerequisites.problem import Problem, role_of
from walbeam.io.source.publications import PublishedTable, published_tables, row_filter
from walbeam.io.target.mapping import map_table
from walbeam.options import RunOptions
from walbeam.protocol.messages import FULL_IDENTITY, Column, Relation
from walbeam.protocol.runs import Matching

# The copy reads big tables by ranges of ctid. A copy that is done again deletes or truncates first.
_READING, _WRITING = ["SELECT"], ["SELECT", "INSERT", "UPDATE", "DELETE", "TRUNCATE"]
_ACCESS = """
    SELECT c.oid, nspname, relname, has_schema_privilege(n.oid, 'USAGE'), row_security_active(c.oid),
        ARRAY(SELECT p FROM unnest($2::text[]) p WHERE NOT has_table_privilege(c.oid, p)),
        ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = c.oid AND NOT attisdropped
            AND (attnum > 0 OR attname = 'ctid') AND NOT has_column_privilege(c.oid, attnum, $3))
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = ANY ($1::oid[])"""
_IDENTITIES = """
    SELECT c.oid, nspname, relname, relreplident::text, ARRAY(
        SELECT attname::text FROM pg_index, unnest(indkey::int2[]) WITH ORDINALITY k(number, place), pg_attribute
        WHERE indrelid = c.oid AND indisvalid AND indimmediate AND place <= indnkeyatts
            AND CASE relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END
            AND (attrelid, attnum) = (c.oid, number) ORDER BY place)
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = ANY ($1::oid[])"""
_CHANGING_PUBLICATIONS = "SELECT pubname FROM pg_publication WHERE pubname = ANY ($1) AND (pubupdate OR pubdelete)"


class _Access(NamedTuple):
    name: TableName
    in_schema: bool
    row_security: bool
    lacking: list[str]  # privileges on the whole table
    closed_columns: list[str]  # to what the copy does


class _Identity(NamedTuple):
    name: TableName
    kind: str
    key: list[str]


def table_problems(
    target: Connection | None,
    tables: Sequence[PublishedTable],
    options: RunOptions,
    rename: Callable[[TableName], TableName],
    source: Connection,
    publications: Sequence[str],
) -> Iterator[Problem]:
    """Without a target, only the publisher's side is checked."""
    sent = _Sent(source, tables, publications)
    yield from sent.problems(options)
    if target is None:
        return
    names = [rename(TableName(table.schema, table.name)) for table in tables]
    described = describe_tables(target, names)
    oids = [table.oid for table in described.values()]
    access, declared, role = _access(target, oids, _WRITING, "INSERT"), declared_columns(target, oids), role_of(target)
    for table, name in zip(tables, names, strict=True):
        if (stored := described.get(name)) is None:
            creatable = name == (table.schema, table.name)  # pg_dump knows a table only by its own name
            if not (options.copy_schema and creatable):
                yield _missing_table(table, name, sent, creatable)
            continue
        own = access[stored.oid]
        yield from _access_problems(target, role, own, table, options.copy_data, bool(own.lacking))
        mismatches = list(_missing_columns(table, stored, sent.columns[table.oid]))
        yield from mismatches or _key_problems(table, stored, sent)
        yield from _column_problems(table, stored, declared[stored.oid], sent, options)


class _Sent:
    """What the publisher says of its tables."""

    def __init__(self, source: Connection, tables: Sequence[PublishedTable], publications: Sequence[str]) -> None:
        self._source, self._tables = source, tables
        self.columns = declared_columns(source, (table.oid for table in tables))
        rows = source.rows(_IDENTITIES, [oid for table in tables for oid in (table.oid, *table.leaves)])
        self.identities = {oid: _Identity(TableName(schema, name), kind, key) for oid, schema, name, kind, key in rows}
        changing = [name for (name,) in source.rows(_CHANGING_PUBLICATIONS, list(publications))]
        chosen = tables if len(changing) == len(publications) else published_tables(source, changing)
        # The leaves whose updates or deletes are published.
        self.changing = {leaf for table in chosen for leaf in table.leaves if leaf in self.identities}

    def problems(self, options: RunOptions) -> Iterator[Problem]:
        source = self._source
        access, role = _access(source, [table.oid for table in self._tables], _READING, "SELECT"), role_of(source)
        for table in self._tables:
            published = {column.name for column in table.columns}
            if options.copy_data and (own := access.get(table.oid)):
                lacks_grant = bool({"ctid", *published} & {*own.closed_columns})
                yield from _access_problems(source, role, own, table, True, lacks_grant)
            for name, kind, key in (self.identities[leaf] for leaf in table.leaves if leaf in self.changing):
                refused = "so the publisher refuses its updates and deletes"
                if kind != FULL_IDENTITY and not key:
                    cause = f"{name} has no replica identity, {refused}. Give it a primary key, or send whole rows."
                    yield Problem("publisher", cause, f"ALTER TABLE {quote(*name)} REPLICA IDENTITY FULL;", False)
                elif left_out := [column for column in key if column not in published]:
                    cause = f"The column list of {name} lacks its key column {left_out[0]}, {refused}. Add it."
                    yield Problem("publisher", cause, fatal=False)

    def has_rows(self, table: PublishedTable) -> bool:
        """False also if that cannot be told at once."""
        try:
            with self._source.transaction():
                self._source.run("SET LOCAL statement_timeout = '1s'")
                condition = row_filter(self._source, table)
                return bool(self._source.rows(f"SELECT FROM {table.sql} WHERE {condition} LIMIT 1"))
        except (psycopg.errors.QueryCanceled, psycopg.errors.InsufficientPrivilege):
            return False


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(quote, names))


def _access(connection: Connection, oids: list[int], privileges: list[str], of_copy: str) -> dict[int, _Access]:
    rows = connection.rows(_ACCESS, oids, privileges, of_copy)
    return {oid: _Access(TableName(schema, name), *facts) for oid, schema, name, *facts in rows}


def _access_problems(
    connection: Connection, role: str, access: _Access, table: PublishedTable, copies: bool, lacks_grant: bool
) -> Iterator[Problem]:
    side, name = connection.side, access.name
    if not access.in_schema:
        grant = f"GRANT USAGE ON SCHEMA {quote(name.schema)} TO {role};"
        yield Problem(side, f"The role {role} may not use the schema {name.schema}.", grant, copies)
    if lacks_grant:
        privileges = ", ".join(access.lacking)
        blocks_copy = copies and any(column.name in access.closed_columns for column in table.columns)
        grant = f"GRANT {privileges} ON {quote(*name)} TO {role};"
        yield Problem(side, f"The role {role} lacks {privileges} on {name}.", grant, blocks_copy)
    if access.row_security:
        cause = f"Row security on {name} applies to the role {role}, and walbeam does not work on part of a table."
        yield Problem(side, cause, f"ALTER ROLE {role} BYPASSRLS;", copies)


def _definition(name: str, columns: dict[str, DeclaredColumn]) -> str:
    return f"{quote(name)} {columns[name].type.sql if name in columns else 'text'}"  # it has just been dropped


def _missing_table(table: PublishedTable, name: TableName, sent: _Sent, creatable: bool) -> Problem:
    published = [column.name for column in table.columns]
    parts = [_definition(column, sent.columns[table.oid]) for column in published]
    if (identity := sent.identities.get(table.oid)) and identity.key and set(identity.key) <= set(published):
        parts.append(f"PRIMARY KEY ({_listed(identity.key)})")
    schema = "" if name.schema == "public" else f"CREATE SCHEMA IF NOT EXISTS {quote(name.schema)}; "
    cause = f"The target has no table {name}. Create it{', or run with --copy-schema' if creatable else ''}."
    return Problem("target", cause, f"{schema}CREATE TABLE {quote(*name)} ({', '.join(parts)});")


def _missing_columns(table: PublishedTable, stored: TargetTable, sent: dict[str, DeclaredColumn]) -> Iterator[Problem]:
    for name in (column.name for column in table.columns):
        if name not in stored.columns:
            cause = f"The target's table {stored.name} lacks the published column {name}."
            yield Problem("target", cause, f"ALTER TABLE {stored.sql} ADD COLUMN {_definition(name, sent)};")
        elif stored.columns[name].generated:
            cause = f"The column {name} of {stored.name} is published, but the target generates it."
            yield Problem("target", cause, f"ALTER TABLE {stored.sql} ALTER COLUMN {quote(name)} DROP EXPRESSION;")


def _key_problems(table: PublishedTable, stored: TargetTable, sent: _Sent) -> Iterator[Problem]:
    identity = sent.identities.get(table.oid)
    if identity is None or not identity.key or sent.changing.isdisjoint(table.leaves):
        return
    columns = tuple(Column(name, type_oid, -1, name in identity.key) for name, type_oid in table.columns)
    relation = Relation(table.oid, table.schema, table.name, identity.kind, columns)
    has_key_columns = sum(column.in_identity for column in columns) == len(identity.key)
    if has_key_columns and map_table(relation, b"", stored, 0, False).table.matching is Matching.NONE:
        cause = f"The target's table {stored.name} has no key by which updates and deletes could find their rows."
        yield Problem("target", cause, f"CREATE UNIQUE INDEX ON {stored.sql} ({_listed(identity.key)});", False)


def _column_problems(
    table: PublishedTable, stored: TargetTable, declared: dict[str, DeclaredColumn], sent: _Sent, options: RunOptions
) -> Iterator[Problem]:
    published, originals = {column.name for column in table.columns}, sent.columns[table.oid]
    for name, own in declared.items():
        subject, alter = f"The column {name} of {stored.name}", f"ALTER TABLE {stored.sql} ALTER COLUMN {quote(name)}"
        if name not in published:
            if own.not_null and not own.has_default:
                sure = options.copy_data and not stored.reacts and sent.has_rows(table)  # a trigger may fill it
                cause = f"{subject} is NOT NULL, has no default and is not published. Give it a default, or allow NULL."
                yield Problem("target", cause, f"{alter} DROP NOT NULL;", sure)
            continue
        original = originals.get(name, own)
        if (
            own.type.labels
            and original.type.labels
            and (lacking := [x for x in original.type.labels if x not in own.type.labels])
        ):
            additions = (f"ALTER TYPE {own.type.base_sql} ADD VALUE {literal(label)};" for label in lacking)
            cause = f"The target's type {own.type.base_sql} lacks the value {', '.join(lacking)}."
            yield Problem("target", cause, " ".join(additions), False)
        elif not original.type.fits(own.type):
            wide = original.type.sql
            cause = f"{subject} is {own.type.sql}, which cannot hold every value of the publisher's {wide}."
            yield Problem("target", cause, f"{alter} TYPE {wide} USING {quote(name)}::{wide};", False)
        if own.not_null and not original.not_null:
            yield Problem("target", f"{subject} is NOT NULL only on the target.", f"{alter} DROP NOT NULL;", False)
