"""What the target's tables look like. Takes no lock on any of them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from walbeam.errors import PrerequisiteError
from walbeam.io.postgres.connections import Connection, quote
from walbeam.io.postgres.types import BASE_TYPES, ENUM


class TableName(NamedTuple):
    schema: str
    name: str

    def __str__(self) -> str:
        return f"{self.schema}.{self.name}"


class TargetColumn(NamedTuple):
    name: str
    type_oid: int  # below any domain
    form: int  # the same, or ENUM
    array_oid: int
    type_sql: str  # with no modifier: a cast with one would cut a long value off instead of failing
    stored_sql: str  # rounds and pads a value as storing it did
    not_null: bool
    has_default: bool
    always_identity: bool
    generated: bool


class Index(NamedTuple):
    name: str
    columns: list[str]  # its key columns, up to the first expression
    operators: list[str]  # equality for each
    collations: list[str]  # follows the column in a comparison: the index's own COLLATE clause, or a cast
    whole: bool  # it has no expression and no predicate
    partial: bool
    unique: bool
    immediate: bool
    is_identity: bool
    method: str
    nulls_collide: bool = False


@dataclass(frozen=True)
class TargetTable:
    oid: int
    name: TableName
    partitioned: bool
    family: list[int]  # the table and all its partitions
    reacts: bool  # a trigger or rule fires under session_replication_role=replica
    defers: bool  # one of those triggers can wait for the commit
    constraining_indexes: int  # unique and exclusion ones, those that only a partition has included
    stamp: int
    columns: dict[str, TargetColumn]
    indexes: list[Index]

    @property
    def sql(self) -> str:
        return quote(*self.name)

    @property
    def only_sql(self) -> str:
        """Inheritance children are tables of their own; partitions are not."""
        return self.sql if self.partitioned else f"ONLY {self.sql}"

    def columns_named(self, names: Iterable[str]) -> list[TargetColumn]:
        names = list(names)
        if missing := [name for name in names if name not in self.columns]:
            raise PrerequisiteError(
                f"The target's table {self.name} lacks the published column {', '.join(missing)}. "
                f"Add it there: ALTER TABLE {self.sql} ADD COLUMN {quote(missing[0])} ...;"
            )
        if generated := [name for name in names if self.columns[name].generated]:
            raise PrerequisiteError(
                f"The column {generated[0]} of {self.name} is published, but the target generates it. "
                f"Run there: ALTER TABLE {self.sql} ALTER COLUMN {quote(generated[0])} DROP EXPRESSION;"
            )
        return [self.columns[name] for name in names]


def missing_table(name: TableName) -> PrerequisiteError:
    return PrerequisiteError(f"The target has no table {name}. Create it there, or run with --copy-schema.")


def stamp_sql(family: str) -> str:
    """A number that changes with anything that this module reads. The stamps of several tables add up."""
    parts = (
        "sum(xmin::text::int8) FROM pg_attribute WHERE attrelid = member AND attnum > 0",
        "sum(xmin::text::int8) FROM pg_trigger WHERE tgrelid = member AND tgenabled IN ('A', 'R')",
        "sum(xmin::text::int8) FROM pg_rewrite WHERE ev_class = member AND ev_enabled IN ('A', 'R')",
        "sum(indexrelid::int8) FROM pg_index WHERE indrelid = member AND indisvalid",
        "sum(inhrelid::int8) FROM pg_inherits WHERE inhparent = member",
    )
    # A member that is listed twice counts twice: a partition may be subscribed beside its root.
    total = " + ".join(f"coalesce((SELECT {part}), 0)" for part in parts)
    return f"(SELECT coalesce(sum({total}), 0) FROM unnest({family}) member)::int8"


_TABLES = f"""
    SELECT c.oid, w.schema, w.name, c.relkind = 'p', f.oids,
        EXISTS (SELECT FROM pg_trigger WHERE tgrelid = ANY (f.oids) AND tgenabled IN ('A', 'R'))
            OR EXISTS (SELECT FROM pg_rewrite WHERE ev_class = ANY (f.oids) AND ev_enabled IN ('A', 'R')),
        EXISTS (SELECT FROM pg_trigger WHERE tgrelid = ANY (f.oids) AND tgenabled IN ('A', 'R') AND tginitdeferred),
        (SELECT count(*) FROM pg_index i WHERE indrelid = ANY (f.oids) AND (indisunique OR indisexclusion)
            AND (indrelid = c.oid OR NOT EXISTS (SELECT FROM pg_inherits WHERE inhrelid = i.indexrelid))),
        {stamp_sql("f.oids")}
    FROM unnest($1::text[], $2::text[]) w(schema, name)
    JOIN pg_namespace n ON n.nspname = w.schema::name
    JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = w.name::name AND c.relkind IN ('r', 'p'),
    LATERAL (
        WITH RECURSIVE family(oid) AS (
            SELECT c.oid
            UNION ALL SELECT inhrelid FROM pg_inherits, family f WHERE inhparent = f.oid AND c.relkind = 'p'
        ) SELECT array_agg(oid) AS oids FROM family
    ) f"""
_COLUMNS = f"""{BASE_TYPES}
    SELECT attrelid, attname, t.oid, CASE t.typtype WHEN 'e' THEN {ENUM} ELSE t.oid END, t.typarray,
        format_type(t.oid, -1),
        format_type(t.oid, CASE WHEN t.typname IN ('varchar', 'varbit') THEN -1
            ELSE greatest(atttypmod, b.modifier) END),
        attnotnull, atthasdef OR attidentity <> '', attidentity = 'a', attgenerated <> ''
    FROM pg_attribute a LEFT JOIN base_types b ON b.oid = atttypid JOIN pg_type t ON t.oid = coalesce(b.base, atttypid)
    WHERE attrelid = ANY ($1::oid[]) AND attnum > 0 AND NOT attisdropped ORDER BY attrelid, attnum"""
_INDEXES = """
    SELECT i.indrelid, c.relname, k.names, k.operators, k.collations, i.indexprs IS NULL AND i.indpred IS NULL,
        i.indpred IS NOT NULL, i.indisunique, i.indimmediate, i.indisreplident OR i.indisprimary, m.amname,
        coalesce((to_jsonb(i) -> 'indnullsnotdistinct')::bool, false) -- PostgreSQL 14 has no such column
    FROM pg_index i JOIN pg_class c ON c.oid = i.indexrelid JOIN pg_am m ON m.oid = c.relam,
    LATERAL (
        SELECT array_agg(a.attname ORDER BY place) AS names,
            array_agg(coalesce((
                SELECT format('OPERATOR(%s.%s)', o.oprnamespace::regnamespace, o.oprname)
                FROM pg_opclass oc JOIN pg_amop ao ON ao.amopfamily = oc.opcfamily JOIN pg_operator o ON o.oid = amopopr
                WHERE oc.oid = i.indclass[place] AND amoplefttype = opcintype AND amoprighttype = opcintype
                    AND amopstrategy = CASE m.amname WHEN 'btree' THEN 3 WHEN 'hash' THEN 1 END
            ), '=') ORDER BY place) AS operators,
            array_agg(CASE WHEN i.indcollation[place] IN (0, a.attcollation) THEN ''
                ELSE ' COLLATE ' || i.indcollation[place]::regcollation END ORDER BY place) AS collations
        FROM generate_series(0, coalesce(array_position(i.indkey::int2[], 0::int2), i.indnkeyatts) - 1) place
        JOIN pg_attribute a ON a.attrelid = i.indrelid AND a.attnum = i.indkey[place]
    ) k
    WHERE i.indrelid = ANY ($1::oid[]) AND i.indisvalid AND k.names IS NOT NULL
    ORDER BY i.indisreplident DESC, i.indisprimary DESC, i.indisunique DESC, i.indnkeyatts, c.relname"""

_LEAVES = "SELECT oid FROM pg_class WHERE oid = ANY ($1::oid[]) AND relkind <> 'p'"


def _indexes(connection: Connection, oids: list[int]) -> dict[int, list[Index]]:
    indexes: dict[int, list[Index]] = defaultdict(list)
    for oid, *index in connection.rows(_INDEXES, oids):
        indexes[oid].append(Index(*index))
    return indexes


def _indexes_of_all_partitions(connection: Connection, family: list[int]) -> list[Index]:
    """These find a row as the root's own would. Two partitions can hold the same key, so none counts as immediate."""
    leaves = [oid for (oid,) in connection.rows(_LEAVES, family)]
    by_leaf = _indexes(connection, leaves)
    shapes = [[index._replace(name="", immediate=False, is_identity=False) for index in by_leaf[oid]] for oid in leaves]
    return [index for index in shapes[0] if all(index in others for others in shapes)] if shapes else []


def _with_enum_casts(index: Index, columns: dict[str, TargetColumn]) -> Index:
    """A domain over an enum has no operators until it is cast to the enum."""
    casts = [f"::{columns[name].type_sql}" if columns[name].form == ENUM else "" for name in index.columns]
    return index._replace(collations=[cast or own for cast, own in zip(casts, index.collations, strict=True)])


def describe_tables(connection: Connection, names: Sequence[TableName]) -> dict[TableName, TargetTable]:
    """Leaves out the tables that the target does not have."""
    # The stamp is read first, so a change that comes in between makes it stale and is noticed.
    tables = connection.rows(_TABLES, [name.schema for name in names], [name.name for name in names])
    oids = [table[0] for table in tables]
    columns: dict[int, dict[str, TargetColumn]] = defaultdict(dict)
    for oid, *column in connection.rows(_COLUMNS, oids):
        columns[oid][column[0]] = TargetColumn(*column)
    indexes = _indexes(connection, oids)
    described = {}
    for oid, schema, bare_name, partitioned, family, reacts, defers, count, stamp in tables:
        name, own = TableName(schema, bare_name), indexes[oid]
        if partitioned and not any(index.is_identity for index in own):
            own = own + _indexes_of_all_partitions(connection, family)
        own = [_with_enum_casts(index, columns[oid]) for index in own]
        described[name] = TargetTable(oid, name, partitioned, family, reacts, defers, count, stamp, columns[oid], own)
    return described
