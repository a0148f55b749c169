"""What the target's tables look like. Takes no lock on any of them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from walbeam.errors import PrerequisiteError
from walbeam.io.postgres.connections import Connection, quote
from walbeam.io.postgres.types import BASE_TYPES, ENUM

_FIRST_USER_OID = 16384
_STRING_TYPES = "'{text,varchar,bpchar}'::regtype[]::oid[]"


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
    declared_sql: str = ""  # with its modifier
    deterministic: bool = True  # its collation is
    has_equality: bool = False  # and so has each type that it is made of
    read_from: str | None = "text"  # a string type whose cast to this type is the input function, not a user's own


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
    orders: Sequence[Sequence[str]] = ()  # of a B-tree, for each column: its >=, its <=, and how ORDER BY sorts by it


class IndexReach(NamedTuple):
    """What the planner may use an index for. It may be one that only a partition has."""

    leading: list[str]  # the key columns of a B-tree or hash index with no predicate; "" for an expression
    mentioned: list[str]


class PartitionColumn(NamedTuple):
    """A column in the partition key of a table, or of any partitioned table below it."""

    name: str  # "" for an expression
    operator: str
    collation: str  # as in Index
    hashed: bool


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
    index_reaches: Sequence[IndexReach] = ()
    partition_columns: Sequence[PartitionColumn] = ()  # from the top down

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
                "`walbeam check` gives the SQL that adds it."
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
        # Statements go by name, which may come to mean another table.
        """hashtext(concat(nspname, '.', relname))::int8
            FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = member""",
        "sum(xmin::text::int8) FROM pg_attribute WHERE attrelid = member AND attnum > 0",
        "sum(xmin::text::int8) FROM pg_trigger WHERE tgrelid = member AND tgenabled IN ('A', 'R')",
        "sum(xmin::text::int8) FROM pg_rewrite WHERE ev_class = member AND ev_enabled IN ('A', 'R')",
        "sum(indexrelid::int8) FROM pg_index WHERE indrelid = member AND indisvalid",
        "sum(inhrelid::int8) FROM pg_inherits WHERE inhparent = member",
        f"sum(oid::int8) FROM pg_cast WHERE castsource = ANY ({_STRING_TYPES}) AND oid >= {_FIRST_USER_OID}",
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
_COLUMNS = f"""{BASE_TYPES},
    attributes AS (SELECT * FROM pg_attribute WHERE attrelid = ANY ($1::oid[]) AND attnum > 0 AND NOT attisdropped),
    parts(whole, part) AS (
        SELECT atttypid, atttypid FROM attributes
        UNION SELECT whole, inner_type FROM parts, LATERAL (
            SELECT greatest(typbasetype, typelem) FROM pg_type WHERE oid = part AND (typtype = 'd' OR typlen = -1)
            UNION ALL SELECT atttypid FROM pg_type t JOIN pg_attribute ON attrelid = typrelid
                WHERE t.oid = part AND attnum > 0 AND NOT attisdropped) i(inner_type) WHERE inner_type <> 0),
    incomparable AS (
        SELECT whole FROM parts JOIN pg_type t ON t.oid = part
        WHERE typtype = 'b' AND NOT (typelem <> 0 AND typlen = -1) AND NOT EXISTS (
            SELECT FROM pg_opclass JOIN pg_am m ON m.oid = opcmethod
            WHERE opcdefault AND amname IN ('btree', 'hash') AND opcintype = ANY (part || ARRAY(
                SELECT casttarget FROM pg_cast WHERE castsource = part AND castmethod = 'b' AND castcontext = 'i'))))
    SELECT attrelid, attname, t.oid, CASE t.typtype WHEN 'e' THEN {ENUM} ELSE t.oid END, t.typarray,
        format_type(t.oid, -1),
        format_type(t.oid, CASE WHEN t.typname IN ('varchar', 'varbit') THEN -1
            ELSE greatest(atttypmod, b.modifier) END),
        attnotnull, atthasdef OR attidentity <> '', attidentity = 'a', attgenerated <> '',
        format_type(t.oid, greatest(atttypmod, b.modifier)),
        coalesce((SELECT collisdeterministic FROM pg_collation WHERE oid = attcollation), true),
        atttypid NOT IN (TABLE incomparable),
        (SELECT format_type(string, -1) FROM unnest({_STRING_TYPES}) WITH ORDINALITY s(string, rank) WHERE NOT EXISTS (
            SELECT FROM pg_cast c WHERE castsource = string AND casttarget = t.oid AND castmethod <> 'i'
                AND NOT (castmethod = 'b' AND t.typcategory = 'S')
                AND (c.oid >= {_FIRST_USER_OID} OR t.typname = 'regclass')) ORDER BY rank LIMIT 1)
    FROM attributes LEFT JOIN base_types b ON b.oid = atttypid JOIN pg_type t ON t.oid = coalesce(b.base, atttypid)
    ORDER BY attrelid, attnum"""


def _operator(opclass: str, strategy: str) -> str:
    return f"""(
        SELECT format('OPERATOR(%s.%s)', o.oprnamespace::regnamespace, o.oprname)
        FROM pg_opclass oc JOIN pg_amop ao ON ao.amopfamily = oc.opcfamily JOIN pg_operator o ON o.oid = amopopr
        WHERE oc.oid = {opclass} AND amoplefttype = opcintype AND amoprighttype = opcintype
            AND amopstrategy = {strategy})"""


def _collate(collation: str) -> str:
    return f"CASE WHEN {collation} IN (0, a.attcollation) THEN '' ELSE ' COLLATE ' || {collation}::regcollation END"


_EQUAL = "CASE m.amname WHEN 'btree' THEN 3 WHEN 'hash' THEN 1 END"
_SORTS_FIRST = "CASE i.indoption[place] & 1 WHEN 0 THEN 1 ELSE 5 END"
_INDEXES = f"""
    SELECT i.indrelid, c.relname, k.names, k.operators, k.collations, i.indexprs IS NULL AND i.indpred IS NULL,
        i.indpred IS NOT NULL, i.indisunique, i.indimmediate, i.indisreplident OR i.indisprimary, m.amname,
        coalesce((to_jsonb(i) -> 'indnullsnotdistinct')::bool, false), -- PostgreSQL 14 has no such column
        coalesce(k.orders, '{{}}')
    FROM pg_index i JOIN pg_class c ON c.oid = i.indexrelid JOIN pg_am m ON m.oid = c.relam,
    LATERAL (
        SELECT array_agg(a.attname ORDER BY place) AS names,
            array_agg(coalesce({_operator("i.indclass[place]", _EQUAL)}, '=') ORDER BY place) AS operators,
            array_agg({_collate("i.indcollation[place]")} ORDER BY place) AS collations,
            array_agg(ARRAY[{_operator("i.indclass[place]", "4")}, {_operator("i.indclass[place]", "2")},
                format('USING %s NULLS %s', {_operator("i.indclass[place]", _SORTS_FIRST)},
                    CASE i.indoption[place] & 2 WHEN 0 THEN 'LAST' ELSE 'FIRST' END)
            ] ORDER BY place) FILTER (WHERE m.amname = 'btree') AS orders
        FROM generate_series(0, coalesce(array_position(i.indkey::int2[], 0::int2), i.indnkeyatts) - 1) place
        JOIN pg_attribute a ON a.attrelid = i.indrelid AND a.attnum = i.indkey[place]
    ) k
    WHERE i.indrelid = ANY ($1::oid[]) AND i.indisvalid AND k.names IS NOT NULL
    ORDER BY i.indisreplident DESC, i.indisprimary DESC, i.indisunique DESC, i.indnkeyatts, c.relname"""
_MEMBERS = "unnest($1::oid[], $2::oid[]) WITH ORDINALITY f(root, member, rank)"
_INDEX_REACHES = f"""
    SELECT DISTINCT root,
        ARRAY(SELECT coalesce(attname, '') FROM generate_series(0, indnkeyatts - 1) place
            LEFT JOIN pg_attribute ON attrelid = member AND attnum = indkey[place]
            WHERE indpred IS NULL AND amname IN ('btree', 'hash') ORDER BY place),
        ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = member AND attnum = ANY (indkey::int2[] || ARRAY(
            SELECT refobjsubid::int2 FROM pg_depend WHERE classid = c.tableoid AND objid = c.oid)))
    FROM {_MEMBERS} JOIN pg_index ON indrelid = member
    JOIN pg_class c ON c.oid = indexrelid JOIN pg_am m ON m.oid = c.relam WHERE member = root OR NOT c.relispartition"""
_PARTITION_COLUMNS = f"""
    SELECT root, coalesce(attname, ''),
        {_operator("partclass[place]", "CASE partstrat WHEN 'h' THEN 1 ELSE 3 END")},
        {_collate("partcollation[place]")}, partstrat = 'h'
    FROM {_MEMBERS} JOIN pg_partitioned_table ON partrelid = member CROSS JOIN generate_series(0, partnatts - 1) place
    LEFT JOIN pg_attribute a ON attrelid = member AND attnum = partattrs[place]
    GROUP BY 1, 2, 3, 4, 5 ORDER BY min(rank), min(place)"""
_LEAVES = "SELECT oid FROM pg_class WHERE oid = ANY ($1::oid[]) AND relkind <> 'p'"


def _indexes(connection: Connection, oids: list[int]) -> dict[int, list[Index]]:
    indexes: dict[int, list[Index]] = defaultdict(list)
    for oid, *index in connection.rows(_INDEXES, oids):
        indexes[oid].append(Index(*index))
    return indexes


def _indexes_of_all_partitions(
    connection: Connection, family: list[int], partition_columns: list[PartitionColumn]
) -> list[Index]:
    """These find a row as the root's own would. They are unique across partitions only with all partition columns."""

    def on_root(index: Index) -> Index:
        own = set(zip(index.columns, index.operators, index.collations, strict=True))
        spans = all((column.name, column.operator, column.collation) in own for column in partition_columns)
        return index._replace(name="", immediate=index.immediate and spans, is_identity=False)

    leaves = [oid for (oid,) in connection.rows(_LEAVES, family)]
    by_leaf = _indexes(connection, leaves)
    shapes = [[on_root(index) for index in by_leaf[oid]] for oid in leaves]
    return [index for index in shapes[0] if all(index in others for others in shapes)] if shapes else []


def _enum_cast(column: TargetColumn | None) -> str:
    """A domain over an enum has no operators until it is cast to the enum."""
    return f"::{column.type_sql}" if column and column.form == ENUM else ""


def _with_enum_casts(index: Index, columns: dict[str, TargetColumn]) -> Index:
    pairs = zip(index.columns, index.collations, strict=True)
    return index._replace(collations=[_enum_cast(columns[name]) or own for name, own in pairs])


def _of_families(connection: Connection, query: str, families: dict[int, list[int]]) -> dict[int, list[list[Any]]]:
    roots = [root for root, family in families.items() for _ in family]
    members = [member for family in families.values() for member in family]
    found = defaultdict(list)
    for root, *facts in connection.rows(query, roots, members) if families else ():
        found[root].append(facts)
    return found


def describe_tables(connection: Connection, names: Sequence[TableName]) -> dict[TableName, TargetTable]:
    """Leaves out the tables that the target does not have."""
    # The stamp is read first, so a change that comes in between makes it stale and is noticed.
    tables = connection.rows(_TABLES, [name.schema for name in names], [name.name for name in names])
    families = {table[0]: table[4] for table in tables}
    columns: dict[int, dict[str, TargetColumn]] = defaultdict(dict)
    for oid, *column in connection.rows(_COLUMNS, list(families)):
        columns[oid][column[0]] = TargetColumn(*column)
    indexes = _indexes(connection, list(families))
    reaches = _of_families(connection, _INDEX_REACHES, families)
    keys = _of_families(connection, _PARTITION_COLUMNS, {table[0]: table[4] for table in tables if table[3]})
    described = {}
    for oid, schema, bare_name, partitioned, family, *facts in tables:
        name, own = TableName(schema, bare_name), indexes[oid]
        key = [PartitionColumn(*column) for column in keys[oid]]
        if partitioned and not any(index.is_identity for index in own):
            own = own + _indexes_of_all_partitions(connection, family, key)
        own = [_with_enum_casts(index, columns[oid]) for index in own]
        key = [part._replace(collation=_enum_cast(columns[oid].get(part.name)) or part.collation) for part in key]
        reacts, defers, count, stamp = facts
        reach = [IndexReach(*index) for index in reaches[oid]]
        described[name] = TargetTable(
            oid, name, partitioned, family, reacts, defers, count, stamp, columns[oid], own, reach, key
        )
    return described
