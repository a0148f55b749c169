"""Finds the target's table for each Relation message of a stream.

Read asks first, since Plan needs a table's key and types. But a change that has not been applied yet may alter the
table, through a replica trigger. So Read only gets the newest mapping that is known, or a stand-in if there is none.
The writer checks it in the transaction that applies the change, and reads the catalog again if it no longer holds.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from walbeam.errors import Feature, PrerequisiteError, RestartNeeded
from walbeam.io.postgres.catalog import TableName, TargetTable, describe_tables
from walbeam.io.postgres.connections import Connection
from walbeam.io.postgres.declared_types import DeclaredType
from walbeam.io.postgres.types import TEXT, streams_in_binary
from walbeam.io.source.publications import PublishedTable
from walbeam.io.state.store import Store
from walbeam.io.target.column_history import ColumnHistory
from walbeam.io.target.mapping import Mapping, map_table
from walbeam.io.target.truncation import refusing_sql
from walbeam.protocol import messages
from walbeam.protocol.lsn import END_OF_LOG
from walbeam.protocol.messages import Relation
from walbeam.protocol.runs import Matching, Run, Table


class Subscribed(NamedTuple):
    """A table whose changes a stream applies."""

    name: TableName  # on the publisher
    since: int = 0  # transactions that finish below this are in the table already
    published: bool = True


class Misfit(NamedTuple):
    """Why the target cannot take a table's changes as things stand."""

    table: TableName
    cause: str


class Mappings:
    """Shared by the reader and the writers of one stream. `connection` is the reader's."""

    def __init__(
        self,
        connection: Connection,
        subscribed: dict[int, Subscribed],
        published: list[PublishedTable],
        base_types: dict[int, int],
        rename: Callable[[TableName], TableName],
        allow_binary: bool,
        subscription: str,
        publishers_type: Callable[[int, int], DeclaredType | None],
    ) -> None:
        self._store = Store(connection, subscription)
        self._history = ColumnHistory(self._store, publishers_type)
        self._connection = connection
        self._subscribed = subscribed
        self._base_types = base_types
        self._rename = rename
        self._at_start = describe_tables(connection, [rename(table.name) for table in subscribed.values()])
        self._target_oids = {  # of the tables that each one's changes last went to
            relid: target.oid
            for relid, table in subscribed.items()
            if (target := self._at_start.get(rename(table.name)))
        }
        self._lock = threading.Lock()
        self._newest: dict[bytes, Table] = {}  # by Relation message
        self._known: dict[tuple[bytes, object], Table] = {}  # by that message and the state of the target's table
        self._by_version: list[Mapping | Misfit] = []
        self.binary = allow_binary and all(self._fits_binary(table) for table in published if table.oid in subscribed)

    def __getitem__(self, table: Table) -> Mapping:
        mapping = self._by_version[table.version]
        assert isinstance(mapping, Mapping), "a writer asks for misfits first"
        return mapping

    def resolve(self, definition: bytes, finish_lsn: int) -> Table | int:
        """For Read. Give the table, or else a later finish LSN below which its changes are to be dropped."""
        if table := self._newest.get(definition):
            return table
        relation = _decode(definition)
        subscribed = self._subscribed.get(relation.relid)
        if subscribed is None or finish_lsn < subscribed.since:
            return subscribed.since if subscribed else END_OF_LOG
        return self._first_mapping(definition, relation)

    def _first_mapping(self, definition: bytes, relation: Relation) -> Table | int:
        subscribed = self._subscribed[relation.relid]
        target = self._at_start.pop(self._rename(subscribed.name), None)  # later definitions follow DDL
        if target is None or any(column.name not in target.columns for column in relation.columns):
            (target,) = self._find_targets(self._connection, [relation])
        if target is None and not subscribed.published:
            return END_OF_LOG  # it is gone on both sides
        return self._note(self._connection, definition, target)

    def misfits(self, run: Run) -> dict[int, Misfit]:
        found = {relid: self._by_version[table.version] for relid, table in run.tables.items()}
        return {relid: misfit for relid, misfit in found.items() if isinstance(misfit, Misfit)}

    def is_current(self, run: Run) -> bool:
        """Whether the run's tables all fit, and nothing newer is known of them."""
        return not self.misfits(run) and self.with_newest(run) is run

    def with_newest(self, run: Run) -> Run:
        """The run with the newest tables that are known: itself, if it has them already."""
        return _with_tables(run, {relid: self._newest[table.definition] for relid, table in run.tables.items()})

    def reread(self, connection: Connection, run: Run) -> Run:
        """The run with its tables as this connection sees them now: itself, if they are as it has them."""
        targets = self._find_targets(connection, [_decode(table.definition) for table in run.tables.values()])
        pairs = zip(run.tables.items(), targets, strict=True)
        return _with_tables(
            run, {relid: self._note(connection, table.definition, target) for (relid, table), target in pairs}
        )

    def instead_of_truncate(self, tables: list[Table]) -> str | None:
        """A statement that fails with the reason, if these tables must not be emptied."""
        return refusing_sql(self._store, [self[table].target.name for table in tables])

    def _find_targets(self, connection: Connection, relations: list[Relation]) -> list[TargetTable | None]:
        # A backlog can still use a table's old name, and the target may not have followed a renaming yet.
        names = [
            (self._rename(self._subscribed[each.relid].name), self._rename(TableName(each.schema, each.name)))
            for each in relations
        ]
        found = describe_tables(connection, list({name for both in names for name in both}))
        targets: list[TargetTable | None] = []
        for relation, both in zip(relations, names, strict=True):
            candidates = [found[name] for name in both if name in found]
            # If both names exist, another table may have taken the old one.
            same = [target for target in candidates if target.oid == self._target_oids.get(relation.relid)]
            targets.append(next(iter(same or candidates), None))
        return targets

    def _note(self, connection: Connection, definition: bytes, target: TargetTable | None) -> Table:
        key = (definition, target and self._state_of(connection, definition, target))
        with self._lock:
            if key not in self._known:
                self._known[key], mapping = self._map(connection, definition, target, len(self._by_version))
                self._by_version.append(mapping)
            table = self._newest[definition] = self._known[key]
            if target:
                self._target_oids[_decode(definition).relid] = target.oid
        return table

    def _map(
        self, connection: Connection, definition: bytes, target: TargetTable | None, version: int
    ) -> tuple[Table, Mapping | Misfit]:
        relation = _decode(definition)
        name = self._subscribed[relation.relid].name
        try:
            if target is None:
                raise PrerequisiteError(f"The target has no table {self._rename(name)}.")
            relation = self._as_applied(connection, relation, target)
            if self.binary and not all(self._agree(each.name, each.type_oid, target) for each in relation.columns):
                raise RestartNeeded(f"A column of {name} needs the text format.", {Feature.BINARY})
            mapping = map_table(relation, definition, target, version, self.binary)
        except PrerequisiteError as problem:
            types = (TEXT,) * len(relation.columns)
            stand_in = Table(version, definition, types, (), Matching.NONE, self.binary, in_order=True)
            return stand_in, Misfit(name, str(problem))
        return mapping.table, mapping

    def _state_of(self, connection: Connection, definition: bytes, target: TargetTable) -> object:
        return target.oid, target.name, target.stamp

    def _as_applied(self, connection: Connection, relation: Relation, target: TargetTable) -> Relation:
        return self._history.fit(connection, relation, target)

    def _fits_binary(self, table: PublishedTable) -> bool:
        target = self._at_start.get(self._rename(TableName(table.schema, table.name)))
        return all(self._agree(column.name, column.type_oid, target) for column in table.columns)

    def _agree(self, column: str, type_oid: int, target: TargetTable | None) -> bool:
        """A column that the target lacks is expected to get the publisher's type."""
        sent = self._base_types.get(type_oid, type_oid)
        return streams_in_binary(sent, target.columns[column].form if target and column in target.columns else sent)


def _decode(definition: bytes) -> Relation:
    relation = messages.decode(definition)
    assert isinstance(relation, Relation)
    return relation


def _with_tables(run: Run, tables: dict[int, Table]) -> Run:
    is_same = all(table.version == run.tables[relid].version for relid, table in tables.items())
    return run if is_same else replace(run, tables=tables)
