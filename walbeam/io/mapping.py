"""Pairs a published table with its counterpart on the target, and decides how rows are found there."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from walbeam.errors import PrerequisiteError, RefusedError, RestartNeeded
from walbeam.io.catalog import Index, TableName, TargetColumn, TargetTable, describe_tables, missing_table
from walbeam.io.connections import Connection
from walbeam.io.publications import PublishedTable
from walbeam.io.types import HASHABLE, TEXT, TEXTUAL, streams_in_binary
from walbeam.protocol import messages
from walbeam.protocol.lsn import END_OF_LOG, format_lsn
from walbeam.protocol.messages import FULL_IDENTITY, Relation
from walbeam.protocol.runs import Matching, Table


class Lookup(NamedTuple):
    """One comparison that narrows the search for a row."""

    column: int
    operator: str
    collation: str


@dataclass(frozen=True, eq=False)
class Mapping:
    table: Table
    target: TargetTable
    columns: list[TargetColumn]  # in the publisher's order
    lookups: list[Lookup]
    indexed: bool  # an index serves the lookups
    ordered: bool  # and the key's types can be sorted


class Subscribed(NamedTuple):
    """A table whose changes a stream applies."""

    name: TableName  # on the publisher
    since: int = 0  # transactions that finish below this are in the table already
    published: bool = True


def refusal(cause: str, lsn: int, table: str = "", conflict: str = "") -> RefusedError:
    return RefusedError(
        f"{cause}\nThe stream has stopped at the transaction that finishes at {format_lsn(lsn)}. Mend the target and "
        f"run again, or pass over that whole transaction with: walbeam skip {format_lsn(lsn)}",
        *(conflict, table, lsn),
    )


def map_table(relation: Relation, definition: bytes, target: TargetTable, version: int, binary: bool) -> Mapping:
    columns = target.columns_named(column.name for column in relation.columns)
    identity = {column.name: place for place, column in enumerate(relation.columns) if column.in_identity}
    full = relation.identity == FULL_IDENTITY

    def identifies(index: Index) -> bool:
        covered = all(name in identity and (target.columns[name].not_null or not full) for name in index.columns)
        return index.unique and index.whole and covered

    keys = [index for index in target.indexes if identifies(index)]
    unique = next((index for index in keys if index.immediate), None)
    matching = Matching.KEY if unique else Matching.ANY_EQUAL if full or keys else Matching.NONE
    searchable = (
        index
        for index in target.indexes
        if index.method in ("btree", "hash") and not index.partial and index.columns[0] in identity
    )
    index = None if matching is Matching.NONE else unique or next(searchable, None)
    if index:
        parts = zip(index.columns, index.operators, index.collations, strict=True)
        lookups = [Lookup(identity[name], *comparison) for name, *comparison in parts if name in identity]
    else:
        lookups = [Lookup(place, "=", "") for place in identity.values() if columns[place].form in HASHABLE][:1]

    published = {column.name for column in columns}
    own_defaults = any(c.has_default and not c.generated and c.name not in published for c in target.columns.values())
    # Equal keys of other types, such as 1.0 and 1.00, can have different bytes.
    exact_key = all(columns[lookup.column].type_sql in _EXACT_KEY_TYPES for lookup in lookups)
    independent = target.constraining_indexes == (1 if unique else 0) and (exact_key or not unique) and not full
    table = Table(
        version=version,
        definition=definition,
        element_types=tuple(c.type_oid if binary and c.form not in TEXTUAL else TEXT for c in columns),
        key=tuple(lookup.column for lookup in lookups) if unique else tuple(identity.values()),
        matching=matching,
        binary=binary,
        in_order=target.reacts,
        one_key=own_defaults or not independent,
        alone=target.defers,
    )
    ordered = all(columns[lookup.column].form in HASHABLE for lookup in lookups)
    return Mapping(table, target, columns, lookups, index is not None, ordered)


_EXACT_KEY_TYPES = frozenset({"smallint", "integer", "bigint", "uuid", "bytea", "date", "text", "character varying"})


class Mappings:
    """Resolves Relation messages for one stream. Read adds to it, and the writers look up what Read has added."""

    def __init__(
        self,
        connection: Connection,
        subscribed: dict[int, Subscribed],
        published: list[PublishedTable],
        base_types: dict[int, int],
        rename: Callable[[TableName], TableName],
        allow_binary: bool,
    ) -> None:
        self._connection = connection
        self._subscribed = subscribed
        self._base_types = base_types
        self._rename = rename
        self._targets = describe_tables(connection, [rename(table.name) for table in subscribed.values()])
        self._by_definition: dict[bytes, Table] = {}
        self._by_version: list[Mapping] = []
        self.binary = allow_binary and all(self._fits_binary(table) for table in published if table.oid in subscribed)

    def __getitem__(self, table: Table) -> Mapping:
        return self._by_version[table.version]

    def _fits_binary(self, table: PublishedTable) -> bool:
        target = self._targets.get(self._rename(TableName(table.schema, table.name)))
        known = target.columns if target else {}
        return all(self._agree(type_oid, known[name]) for name, type_oid in table.columns if name in known)

    def _agree(self, source_type: int, column: TargetColumn) -> bool:
        return streams_in_binary(self._base_types.get(source_type, source_type), column.form)

    def resolve(self, definition: bytes, finish_lsn: int) -> Table | int:
        if table := self._by_definition.get(definition):
            return table
        relation = messages.decode(definition)
        assert isinstance(relation, Relation)
        subscribed = self._subscribed.get(relation.relid)
        if subscribed is None or finish_lsn < subscribed.since:
            return subscribed.since if subscribed else END_OF_LOG
        try:
            mapping = self._map(relation, definition, subscribed)
        except PrerequisiteError as problem:
            if not finish_lsn:  # the transaction may yet abort
                raise RestartNeeded(str(problem), streaming=False) from None
            raise refusal(str(problem), finish_lsn, str(subscribed.name)) from None
        if mapping is None:
            return END_OF_LOG
        pairs = zip(relation.columns, mapping.columns, strict=True)
        if self.binary and not all(self._agree(column.type_oid, stored) for column, stored in pairs):
            raise RestartNeeded(f"A column of {subscribed.name} needs the text format.", binary=False)
        self._by_version.append(mapping)
        self._by_definition[definition] = mapping.table
        return mapping.table

    def _map(self, relation: Relation, definition: bytes, subscribed: Subscribed) -> Mapping | None:
        # A backlog can still use a table's old name, and the target may not have followed a renaming yet.
        names = [self._rename(subscribed.name), self._rename(TableName(relation.schema, relation.name))]
        target = self._targets.pop(names[0], None)  # later definitions follow DDL, so they get a fresh look
        if target is None or any(column.name not in target.columns for column in relation.columns):
            found = describe_tables(self._connection, list(set(names)))
            target = found.get(names[0]) or found.get(names[1])
        if target:
            return map_table(relation, definition, target, len(self._by_version), self.binary)
        if subscribed.published:
            raise missing_table(names[0])
        return None  # it is gone on both sides
