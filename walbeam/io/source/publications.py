"""Which tables, rows and columns the publications send.

This reads the catalogs itself. `pg_publication_tables` locks each table from PostgreSQL 16 on, so it would wait behind
any open transaction that has truncated or altered one, and it does not say why a table is published.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from walbeam.errors import PrerequisiteError
from walbeam.io.postgres.connections import Connection, quote
from walbeam.io.postgres.types import BASE_TYPES, ENUM
from walbeam.io.source.replica_identity import missing_publication_advice
from walbeam.io.source.slots import START_OVER
from walbeam.io.state.store import SCHEMA, StoredTable
from walbeam.options import unquote

# The tables that can be published, and whatever else can stand in a tree of partitions.
_TABLES = """c.relkind IN ('r', 'p', 'f') AND c.relpersistence <> 't' AND c.oid >= 16384
    AND (c.relkind = 'r' AND c.relpersistence = 'p' OR c.relkind = 'p' OR c.relispartition)"""
# The catalog rows that tie a table to its schema and to its parent. Their xmin shows if it has left and come back.
_TIED_CLASSES = """pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    LEFT JOIN pg_depend d ON (d.classid, d.objid, d.refclassid) = (c.tableoid, c.oid, n.tableoid)
    LEFT JOIN pg_inherits i ON i.inhrelid = c.oid AND c.relispartition AND NOT i.inhdetachpending"""


class SourceColumn(NamedTuple):
    name: str
    type_oid: int


@dataclass(frozen=True)
class PublishedTable:
    oid: int
    schema: str
    name: str
    leaves: tuple[int, ...]  # the tables whose changes are sent: itself, unless it is partitioned
    partitioned: bool
    columns: tuple[SourceColumn, ...]
    filters: tuple[int, ...]  # rows of pg_publication_rel; a row is sent if it passes any of them
    membership: tuple[str, ...]  # as long as one of these catalog rows stays, no change has been missed
    selection: str  # changes when its filters or its column list do
    relatives: frozenset[int] = frozenset()  # the partitioned tables above it and the partitions below
    # A query on the table reads these partitions too, but the publisher sends none of their changes.
    unlogged_leaves: tuple[int, ...] = ()
    foreign_leaves: tuple[int, ...] = ()
    sends_all_changes: bool = False  # each publication that has it publishes inserts, updates and deletes
    publication_versions: tuple[str, ...] = ()  # changes when one of those publications' options does

    @property
    def all_leaves(self) -> tuple[int, ...]:
        return (*self.leaves, *self.unlogged_leaves, *self.foreign_leaves)

    @property
    def label(self) -> str:
        return f"{self.schema}.{self.name}"

    @property
    def partitions(self) -> tuple[int, ...]:
        return self.leaves if self.partitioned else ()

    @property
    def sql(self) -> str:
        """For a FROM clause. Inheritance children are tables of their own."""
        return ("" if self.partitioned else "ONLY ") + quote(self.schema, self.name)

    def gap_since(self, row: StoredTable, switching: bool = False) -> str | None:
        """Why changes may have been missed. `switching` to other publications leaves no gap in itself."""
        if row.published and not row.membership:  # a followed schema change has brought it in, with nothing missed
            return None
        if not row.published or not (switching or set(row.membership) & set(self.membership)):
            return "has been out of the publication, or its row filter or column list was changed"
        return "has another row filter or column list now" if row.selection != self.selection else None


class _Class(NamedTuple):
    schema: str
    name: str
    namespace: int
    partitioned: bool
    foreign: bool
    logged: bool
    parent: int | None
    in_schema_since: str | None
    attached_since: str | None


class _Offer(NamedTuple):
    """How one publication sends one table."""

    membership: list[str]
    filter: int | None
    column_numbers: list[int] | None
    generated: bool
    all_changes: bool
    publication_version: str


def find_publications(connection: Connection, wanted: Iterable[str]) -> list[str]:
    """Give the exact names. Letter case counts only where it tells two publications apart."""
    existing = [name for (name,) in connection.rows("SELECT pubname FROM pg_publication ORDER BY 1")]
    found = set()
    for name in map(unquote, wanted):
        matches = [name] if name in existing else [other for other in existing if other.lower() == name.lower()]
        if len(matches) > 1:
            raise PrerequisiteError(f"{name!r} could mean the publications {' or '.join(matches)}. Spell it exactly.")
        if not matches:
            others = f" It has: {', '.join(existing[:10])}." if existing else ""
            raise PrerequisiteError(
                f"The publisher's database {connection.info.dbname} has no publication named {name}.{others} "
                f"Check --publication, or {missing_publication_advice(connection, name)}"
            )
        found.add(matches[0])
    return sorted(found)


def fingerprint(connection: Connection) -> tuple[object, ...]:
    """A cheap value that changes whenever the published tables may have."""
    catalogs = ["pg_publication", "pg_publication_rel"]
    catalogs += ["pg_publication_namespace"] if connection.info.server_version >= 150000 else []
    sums = "".join(f", (SELECT sum(oid::int8 + xmin::text::int8) FROM {catalog})" for catalog in catalogs)
    (row,) = connection.rows(
        f"""SELECT sum(hashtext(concat(c.oid, relname, nspname, d.xmin, i.xmin))){sums}
            FROM {_TIED_CLASSES} WHERE {_TABLES}"""
    )
    return tuple(row)


def published_tables(connection: Connection, publications: Sequence[str]) -> list[PublishedTable]:
    with connection.transaction():
        connection.run("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        classes = _classes(connection)
        offers: dict[int, list[_Offer]] = defaultdict(list)
        for publication in publications:
            for oid, offer in _offers(connection, publication, classes):
                offers[oid].append(offer)
        attributes: dict[int, list[tuple[int, str, int, str]]] = defaultdict(list)
        for oid, *attribute in connection.rows(
            """SELECT attrelid, attnum, attname, atttypid, attgenerated::text FROM pg_attribute
               WHERE attrelid = ANY ($1::oid[]) AND attnum > 0 AND NOT attisdropped ORDER BY attrelid, attnum""",
            list(offers),
        ):
            attributes[oid].append(tuple(attribute))
    leaves: dict[int, list[int]] = defaultdict(list)
    relatives: dict[int, set[int]] = defaultdict(set)
    for oid, relation in classes.items():
        for ancestor in _lineage(oid, classes):
            leaves[ancestor] += [] if relation.partitioned else [oid]
            relatives[ancestor].add(oid)
            relatives[oid].add(ancestor)
    tables = [
        _combine(oid, classes, offered, attributes[oid], leaves[oid], relatives[oid] - {oid})
        for oid, offered in offers.items()
        if not any(ancestor in offers for ancestor in _lineage(oid, classes)[1:])
        # Before PostgreSQL 18 a root can be unlogged. The changes of its logged partitions are still sent in its name.
        and any(classes[member].logged for member in (oid, *leaves[oid]))
    ]
    return sorted(tables, key=lambda table: (table.schema, table.name))


def row_filter(connection: Connection, table: PublishedTable) -> str:
    """An SQL condition for the published rows, as the publisher prints it. Locks the table if it has a filter."""
    if not table.filters:
        return "true"
    query = "SELECT pg_get_expr(prqual, prrelid) FROM pg_publication_rel WHERE oid = ANY ($1::oid[])"
    conditions = [f"({condition})" for (condition,) in connection.rows(query, list(table.filters))]
    if len(conditions) != len(table.filters):
        raise PrerequisiteError(f"The row filter of {table.label} has just changed. Try again.")
    return f"({' OR '.join(conditions)})"


def base_types(connection: Connection) -> dict[int, int]:
    """For each domain the type whose binary form it shares, and `ENUM` for each enum."""
    query = f"{BASE_TYPES} SELECT oid, CASE kind WHEN 'e' THEN {ENUM} ELSE base END FROM base_types"
    return dict(connection.rows(query))


def _classes(connection: Connection) -> dict[int, _Class]:
    rows = connection.rows(
        f"""SELECT c.oid, n.nspname, c.relname, n.oid, c.relkind = 'p', c.relkind = 'f',
                c.relkind <> 'f' AND c.relpersistence = 'p', i.inhparent, d.xmin::text, i.xmin::text
            FROM {_TIED_CLASSES} WHERE {_TABLES} AND n.nspname NOT IN ($1, 'walbeam_ddl', 'information_schema')""",
        SCHEMA,
    )
    return {oid: _Class(*facts) for oid, *facts in rows}


def _lineage(oid: int | None, classes: dict[int, _Class]) -> list[int]:
    """The table, then the partitioned tables above it."""
    lineage = []
    while oid is not None and oid in classes:
        lineage.append(oid)
        oid = classes[oid].parent
    return lineage


def _offers(connection: Connection, name: str, classes: dict[int, _Class]) -> Iterator[tuple[int, _Offer]]:
    version = connection.info.server_version
    generated = "pubgencols = 's'" if version >= 180000 else "false"
    details = "prqual IS NOT NULL, prattrs::int2[]" if version >= 150000 else "false, NULL"
    namespaces = "ARRAY(SELECT ARRAY[pnnspid, oid] FROM pg_publication_namespace WHERE pnpubid = p.oid)"
    found = connection.rows(
        f"""SELECT oid, puballtables, pubviaroot, {generated}, {namespaces if version >= 150000 else "NULL"}, ARRAY(
                SELECT json_build_array(prrelid::int8, oid::int8, {details}) FROM pg_publication_rel
                WHERE prpubid = p.oid), pubinsert AND pubupdate AND pubdelete, concat(oid, ':', xmin)
            FROM pg_publication p WHERE pubname = $1""",
        name,
    )
    if not found:
        raise PrerequisiteError(
            f"The publication {name} has been dropped, and its changes are no longer sent. {START_OVER}"
        )
    publication, all_tables, via_root, sends_generated, schema_entries, table_entries, *terms = found[0]
    listed = {relid: entry for relid, *entry in table_entries}
    schemas = dict(schema_entries or ())

    def broad_reasons(oid: int) -> list[str]:
        entry = schemas.get(classes[oid].namespace)
        return [f"all:{publication}"] * all_tables + (
            [f"schema:{entry}:{classes[oid].in_schema_since}"] if entry else []
        )

    def reasons(oid: int) -> list[str]:
        return broad_reasons(oid) + ([f"table:{listed[oid][0]}"] if oid in listed else [])

    for oid, relation in classes.items():
        lineage = _lineage(oid, classes)
        ties = [f"/{classes[member].attached_since}" for member in lineage]
        own, *inherited = (
            [reason + "".join(ties[:height]) for reason in reasons(member)] for height, member in enumerate(lineage)
        )
        if via_root and (not own or any(inherited)):
            continue
        membership = sorted({*own, *(reason for reasons_above in inherited for reason in reasons_above)})
        if membership and (via_root or not relation.partitioned):
            entry, filtered, numbers = (oid in listed and not broad_reasons(oid) and listed[oid]) or (0, False, None)
            yield oid, _Offer(membership, entry if filtered else None, numbers, sends_generated, *terms)


def _combine(
    oid: int,
    classes: dict[int, _Class],
    offers: list[_Offer],
    attributes: list[tuple[int, str, int, str]],
    leaves: list[int],
    relatives: set[int],
) -> PublishedTable:
    relation = classes[oid]

    def columns_of(offer: _Offer) -> tuple[SourceColumn, ...]:
        kinds = ("", "s") if offer.generated else ("",)
        return tuple(
            SourceColumn(name, type_oid)
            for number, name, type_oid, generated in attributes
            if (number in offer.column_numbers if offer.column_numbers else generated in kinds)
        )

    column_lists = {columns_of(offer) for offer in offers}
    if len(column_lists) > 1:
        raise PrerequisiteError(
            f"The publications send different columns of {relation.schema}.{relation.name}, which PostgreSQL does not "
            "support. Give the table the same column list in each."
        )
    filters = sorted(offer.filter or 0 for offer in offers)
    filters = filters if all(filters) else []  # one publication with no filter lifts all others
    listed_columns = offers[0].column_numbers if all(offer.column_numbers for offer in offers) else None
    return PublishedTable(
        oid=oid,
        schema=relation.schema,
        name=relation.name,
        leaves=tuple(leaf for leaf in leaves if classes[leaf].logged),
        partitioned=relation.partitioned,
        columns=column_lists.pop(),
        filters=tuple(filters),
        membership=tuple(sorted({reason for offer in offers for reason in offer.membership})),
        selection=json.dumps({"filters": filters, "columns": listed_columns}),
        relatives=frozenset(relatives),
        unlogged_leaves=tuple(leaf for leaf in leaves if not (classes[leaf].logged or classes[leaf].foreign)),
        foreign_leaves=tuple(leaf for leaf in leaves if classes[leaf].foreign),
        sends_all_changes=all(offer.all_changes for offer in offers),
        publication_versions=tuple(sorted(offer.publication_version for offer in offers)),
    )
