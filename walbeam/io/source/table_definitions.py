"""Reads the published tables' definitions from the publisher's catalog. Only a look at their rows takes a lock."""

from __future__ import annotations

from collections.abc import Sequence

from walbeam.io.postgres.connections import Connection, quote
from walbeam.io.postgres.declared_types import declared_columns, in_utc
from walbeam.io.postgres.probes import probe
from walbeam.io.source.publications import PublishedTable
from walbeam.io.state.table_definitions import ColumnDefinition, LeafDefinition, TableDefinition

_LEAVES = """
    SELECT c.oid, n.nspname, c.relname, c.relfilenode,
        (WITH RECURSIVE above(oid, link) AS (
            SELECT c.oid, NULL::text UNION ALL
            SELECT inhparent, xmin::text FROM pg_inherits, above WHERE inhrelid = above.oid AND above.oid <> w.root
        ) SELECT coalesce(string_agg(link, ' '), '') FROM above),
        (SELECT coalesce(json_agg(json_build_array(attname, a.xmin::text,
                CASE WHEN atthasmissing THEN array_to_string(attmissingval, '') END)), '[]')
            FROM pg_attribute a WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped)
    FROM unnest($1::oid[], $2::oid[]) w(root, leaf) JOIN pg_class c ON c.oid = w.leaf
    JOIN pg_namespace n ON n.oid = c.relnamespace"""
_CHILDREN = """
    SELECT pg_snapshot_xmin(pg_current_snapshot())::text::int8,
        ARRAY(SELECT inhrelid FROM pg_inherits WHERE inhrelid = ANY ($1::oid[]))"""
_STAMP = """
    SELECT sum(hashtext(concat(c.oid, ' ', c.xmin, ' ', a.xmin))), (SELECT sum(xmin::text::int8) FROM pg_enum),
        (SELECT sum(xmin::text::int8) FROM pg_inherits)
    FROM pg_class c LEFT JOIN pg_attribute a ON attrelid = c.oid AND attnum > 0
    WHERE c.relkind IN ('r', 'p') AND c.relpersistence = 'p' AND c.oid >= 16384"""
_FIRST_ROWS = "(SELECT xmin, cmin FROM ONLY {} LIMIT 1000) first_rows"
_OLD_ROWS = f"""
    SELECT count(*) = 0 OR bool_or(mod(mod(xmin::text::int8 - $1::int8, 1::int8 << 32) + (1::int8 << 32), 1::int8 << 32)
        > pg_snapshot_xmax(pg_current_snapshot())::text::int8 - $1::int8) FROM {_FIRST_ROWS}"""
# A table that was created by the transaction that linked it cannot have rows of an earlier one.
_ROWS_BEFORE_LINK = f"""
    SELECT EXISTS (
        SELECT FROM {_FIRST_ROWS}, pg_inherits i, pg_class c, pg_type t
        WHERE i.inhrelid IN (SELECT relid FROM pg_partition_ancestors($1::oid)) AND i.xmin::text = ANY ($2::text[])
            AND c.oid = $1::oid AND t.oid = c.reltype AND CASE WHEN first_rows.xmin = i.xmin
                THEN first_rows.cmin::text::int8 < i.cmin::text::int8
                ELSE age(t.xmin) > age(i.xmin) AND age(first_rows.xmin) > age(i.xmin) END)"""


def catalog_stamp(source: Connection) -> object:
    """A cheap value that changes with any table's definition or file."""
    return source.rows(_STAMP)


def read_definitions(source: Connection, tables: Sequence[PublishedTable]) -> dict[int, TableDefinition]:
    """Call it in a snapshot of the publisher: the one that `tables` were read in."""
    oids = [table.oid for table in tables]
    ((horizon, children),) = source.rows(_CHILDREN, oids)
    declared, with_parent = declared_columns(source, oids), set(children)
    pairs = [(table.oid, leaf) for table in tables for leaf in table.leaves]
    with in_utc(source):
        rows = source.rows(_LEAVES, [root for root, _ in pairs], [leaf for _, leaf in pairs])
    leaf_rows = {row[0]: row for row in rows}
    definitions = {}
    for table in tables:
        columns = {name: declared[table.oid][name] for name, _ in table.columns}
        leaves, missing_values = [], {}
        for oid, schema, name, filenode, attached_by, attributes in map(leaf_rows.__getitem__, table.leaves):
            leaf = LeafDefinition(oid, schema, name, filenode, attached_by, {})
            for column_name, version, missing_value in attributes:
                if column := columns.get(column_name):
                    leaf.column_versions[str(column.number)] = version
                    if missing_value is not None:  # only tables that hold rows have one
                        missing_values[column_name] = missing_value
            leaves.append(leaf)
        definitions[table.oid] = TableDefinition(
            [
                ColumnDefinition(
                    own.number, name, own.type, own.type, own.not_null or own.has_default, missing_values.get(name), []
                )
                for name, own in columns.items()
            ],
            sorted(leaves),
            table.oid in with_parent,
            horizon,
        )
    return definitions


def keeps_old_rows(source: Connection, leaf: LeafDefinition, horizon: int) -> bool | None:
    """Whether the table is empty, or has a row that was written before `horizon`. None if that cannot be told now.

    ALTER TABLE gives every row that it rewrites its own xid, while VACUUM FULL and CLUSTER keep each row's.
    """
    return probe(source, _OLD_ROWS.format(quote(leaf.schema, leaf.name)), horizon)


def was_attached_with_rows(source: Connection, leaf: LeafDefinition) -> bool | None:
    """Whether a partition has rows from before it became one. None if that cannot be told now."""
    return probe(source, _ROWS_BEFORE_LINK.format(quote(leaf.schema, leaf.name)), leaf.oid, leaf.attached_by.split())
