"""What the target's tables look like. Takes no lock on any of them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from walbeam.errors import PrerequisiteError
from walbeam.io.connections import Connection, quote
from walbeam.io.types import BASE_TYPES, ENUM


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
    collations: list[str]  # a COLLATE clause, where the index has another than its column
    whole: bool  # it has no expression and no predicate
    partial: bool
    unique: bool
    immediate: bool
    is_identity: bool
    method: str


@dataclass(frozen=True)
class TargetTable:
    oid: int
    name: TableName
    partitioned: bool
    family: list[int]  # the table and all its partitions
    reacts: bool  # a trigger or rule fires under session_replication_role=replica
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
        f"sum(xmin::text::int8) FROM pg_attribute WHERE attrelid = ANY ({family}) AND attnum > 0",
        f"sum(xmin::text::int8) FROM pg_trigger WHERE tgrelid = ANY ({family}) AND tgenabled IN ('A', 'R')",
        f"sum(xmin::text::int8) FROM pg_rewrite WHERE ev_class = ANY ({family}) AND ev_enabled IN ('A', 'R')",
        f"sum(indexrelid::int8) FROM pg_index WHERE indrelid = ANY ({family}) AND indisvalid",
    )
    return "(" + " + ".join(f"coalesce((SELECT {part}), 0)" for part in parts) + ")::int8"


_TABLES = f"""
    SELECT c.oid, w.schema, w.name, c.relkind = 'p', f.oids,
        EXISTS (SELECT FROM pg_trigger WHERE tgrelid = ANY (f.oids) AND tgenabled IN ('A', 'R'))
            OR EXISTS (SELECT FROM pg_rewrite WHERE ev_class = ANY (f.oids) AND ev_enabled IN ('A', 'R')),
        (SELECT count(*) FROM pg_index i WHERE indrelid = ANY (f.oids) AND (indisunique OR indisexclusion)
            AND (indrelid = c.oid OR NOT EXISTS (SELECT FROM pg_inherits WHERE inhrelid = i.indexrelid))),
        {stamp_sql("f.oids")}
    FROM unnest($1::text[], $2::text[]) w(schema, name)
    JOIN pg_namespace n ON n.nspname = w.schema::name
    JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = w.name::name AND c.relkind IN ('r', 'p'),
    LATERAL (
        WITH RECURSIVE family(oid) AS (
            SELECT c.oid UNION ALL SELECT inhrelid FROM pg_inherits, family f WHERE inhparent = f.oid AND c.relkind = 'p'
        ) SELECT array_agg(oid) AS oids FROM family
    ) f"""
_COLUMNS = f"""{BASE_TYPES}
    SELECT attrelid, attname, t.oid, CASE t.typtype WHEN 'e' THEN {ENUM} ELSE t.oid END, t.typarray,
        format_type(t.oid, -1),
        format_type(t.oid, CASE WHEN t.typname IN ('varchar', 'varbit') THEN -1 ELSE greatest(atttypmod, b.modifier) END),
        attnotnull, atthasdef OR attidentity <> '', attidentity = 'a', attgenerated <> ''
    FROM pg_attribute a LEFT JOIN base_types b ON b.oid = atttypid JOIN pg_type t ON t.oid = coalesce(b.base, atttypid)
    WHERE attrelid = ANY ($1::oid[]) AND attnum > 0 AND NOT attisdropped ORDER BY attrelid, attnum"""
_INDEXES = """
    SELECT i.indrelid, c.relname, k.names, k.operators, k.collations, i.indexprs IS NULL AND i.indpred IS NULL,
        i.indpred IS NOT NULL, i.indisunique, i.indimmediate, i.indisreplident OR i.indisprimary, m.amname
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


def describe_tables(connection: Connection, names: Sequence[TableName]) -> dict[TableName, TargetTable]:
    """Leaves out the tables that the target does not have."""
    # The stamp is read first, so a change that comes in between makes it stale and is noticed.
    tables = connection.rows(_TABLES, [name.schema for name in names], [name.name for name in names])
    oids = [table[0] for table in tables]
    columns: dict[int, dict[str, TargetColumn]] = defaultdict(dict)
    for oid, *column in connection.rows(_COLUMNS, oids):
        columns[oid][column[0]] = TargetColumn(*column)
    indexes: dict[int, list[Index]] = defaultdict(list)
    for oid, *index in connection.rows(_INDEXES, oids):
        indexes[oid].append(Index(*index))
    described = (
        TargetTable(oid, TableName(schema, name), partitioned, family, reacts, count, stamp, columns[oid], indexes[oid])
        for oid, schema, name, partitioned, family, reacts, count, stamp in tables
    )
    return {table.name: table for table in described}
