"""Finds the target's table for each Relation message of a stream."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from walbeam.errors import PrerequisiteError, RestartNeeded
from walbeam.io.postgres.catalog import TableName, TargetColumn, describe_tables, missing_table
from walbeam.io.postgres.connections import Connection
from walbeam.io.postgres.types import streams_in_binary
from walbeam.io.source.publications import PublishedTable
from walbeam.io.target.mapping import Mapping, map_table, refusal
from walbeam.protocol import messages
from walbeam.protocol.lsn import END_OF_LOG
from walbeam.protocol.messages import Relation
from walbeam.protocol.runs import Table


class Subscribed(NamedTuple):
    """A table whose changes a stream applies."""

    name: TableName  # on the publisher
    since: int = 0  # transactions that finish below this are in the table already
    published: bool = True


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
