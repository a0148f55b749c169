"""Finds the publisher's partitions that a target with the same partitioning lacks. Their rows would have no place."""

from __future__ import annotations

import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from walbeam.io.postgres.catalog import TableName
from walbeam.io.postgres.connections import Connection, quote
from walbeam.io.postgres.declared_types import in_utc
from walbeam.io.postgres.table_names import schema_creation_sql, table_names
from walbeam.io.prerequisites.problem import Problem

# With a table's OID, pg_get_expr and pg_get_partkeydef would lock it.
_KEYS = """
    SELECT partrelid, concat(partstrat, ARRAY(
        SELECT attname FROM unnest(partattrs::int2[]) WITH ORDINALITY k(number, place)
        LEFT JOIN pg_attribute ON (attrelid, attnum) = (partrelid, number) ORDER BY place))
    FROM pg_partitioned_table"""
_PARTITIONS = """
    SELECT oid, inhparent, pg_get_expr(relpartbound, 0) FROM pg_class JOIN pg_inherits ON inhrelid = oid
    WHERE relispartition AND relkind IN ('r', 'p', 'f') ORDER BY oid"""


class _Trees(NamedTuple):
    """One server's partitioned tables, by OID."""

    names: dict[int, TableName]
    keys: dict[int, str]
    partitions: dict[int, dict[str, int]]  # by their bounds

    @classmethod
    def read(cls, connection: Connection) -> _Trees:
        partitions: dict[int, dict[str, int]] = defaultdict(dict)
        with in_utc(connection):
            for oid, parent, bound in connection.rows(_PARTITIONS):
                partitions[parent][bound] = oid
        return cls(table_names(connection), dict(connection.rows(_KEYS)), partitions)


class PartitionAdvice:
    def __init__(self, source: Connection, target: Connection, rename: Callable[[TableName], TableName]) -> None:
        self._source, self._rename = source, rename
        self._sent, self._stored = _Trees.read(source), _Trees.read(target)
        self._target_oids = {name: oid for oid, name in self._stored.names.items()}
        self._places = {
            oid: (parent, bound) for parent, own in self._sent.partitions.items() for bound, oid in own.items()
        }

    def root_problems(self, source_oid: int, target_oid: int) -> Iterator[Problem]:
        """For a table that is published by its root. A target that has chosen other bounds has no problem."""
        if not self._same_key(source_oid, target_oid):
            return
        sent, stored = self._sent.partitions[source_oid], self._stored.partitions[target_oid]
        shared = [sent[bound] for bound in sent if bound in stored]
        for bound, oid in sent.items():
            if bound in stored:
                yield from self.root_problems(oid, stored[bound])
            # A target that also has bounds of its own is taken to follow the publisher only after the last shared one.
            elif "DEFAULT" not in stored and (len(shared) == len(stored) or (shared and oid > max(shared))):
                parent = self._stored.names[target_oid]
                cause = f"The target's table {parent} has no partition {textwrap.shorten(bound, 200)}."
                sql = " ".join(self._creation(member, above) for member, above in self._subtree(oid, parent))
                yield Problem("target", cause, sql, fatal=False, recurs=True)

    def leaf_sql(self, source_oid: int) -> list[str]:
        """The statements that create a partition, and the levels above it, under the target's own root. Or none."""
        if source_oid not in self._places:
            return []
        parent_oid, bound = self._places[source_oid]
        parent = self._rename(self._sent.names[parent_oid])
        if (target_oid := self._target_oids.get(parent)) is None:
            above = self.leaf_sql(parent_oid)
            return [*above, self._creation(source_oid, parent)] if above else []
        is_free = self._same_key(parent_oid, target_oid) and bound not in self._stored.partitions[target_oid]
        return [self._creation(source_oid, parent)] if is_free else []

    def _same_key(self, source_oid: int, target_oid: int) -> bool:
        return source_oid in self._sent.keys and self._sent.keys[source_oid] == self._stored.keys.get(target_oid)

    def _subtree(self, oid: int, parent: TableName) -> Iterator[tuple[int, TableName]]:
        """The partition and all below it, each with its parent's name on the target."""
        if oid in self._sent.names:  # a foreign table's rows are not sent
            yield oid, parent
            name = self._rename(self._sent.names[oid])
            for child in () if name in self._target_oids else self._sent.partitions[oid].values():
                yield from self._subtree(child, name)

    def _creation(self, oid: int, parent: TableName) -> str:
        name, bound = self._rename(self._sent.names[oid]), self._places[oid][1]
        if name in self._target_oids:
            return f"ALTER TABLE {quote(*parent)} ATTACH PARTITION {quote(*name)} {bound};"
        key = self._source.value("SELECT pg_get_partkeydef($1::oid)", oid) if oid in self._sent.keys else None
        schema = "" if name.schema == parent.schema else schema_creation_sql(name.schema)
        levels = f" PARTITION BY {key}" if key else ""
        return f"{schema}CREATE TABLE {quote(*name)} PARTITION OF {quote(*parent)} {bound}{levels};"
