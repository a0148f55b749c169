"""Which tables of a database are partitions or inheritance children of which. Takes no lock on any of them."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from walbeam.io.postgres.catalog import TableName
from walbeam.io.postgres.connections import Connection, quote

_LINKS = """
    SELECT cn.nspname, c.relname, pn.nspname, p.relname, c.relispartition
    FROM pg_inherits JOIN pg_class c ON c.oid = inhrelid JOIN pg_namespace cn ON cn.oid = c.relnamespace
    JOIN pg_class p ON p.oid = inhparent JOIN pg_namespace pn ON pn.oid = p.relnamespace
    WHERE p.relkind = 'p' OR (p.relkind = 'r' AND NOT $1) ORDER BY inhseqno"""


class Link(NamedTuple):
    child: TableName
    parent: TableName
    is_partition: bool

    @property
    def removal_sql(self) -> str:
        """Both tables keep their own rows."""
        if self.is_partition:
            return f"ALTER TABLE {quote(*self.parent)} DETACH PARTITION {quote(*self.child)};"
        return f"ALTER TABLE {quote(*self.child)} NO INHERIT {quote(*self.parent)};"


class Inheritance:
    def __init__(self, links: list[Link]) -> None:
        self._by_child: dict[TableName, list[Link]] = defaultdict(list)
        for link in links:
            self._by_child[link.child].append(link)

    def links_above(self, table: TableName) -> list[Link]:
        """The links from the table up to its topmost ancestors, the nearest first."""
        own = self._by_child.get(table, [])
        return own + [higher for link in own for higher in self.links_above(link.parent)]

    def ancestors(self, table: TableName) -> list[TableName]:
        return [link.parent for link in self.links_above(table)]


def read_inheritance(connection: Connection, partitions_only: bool = False) -> Inheritance:
    rows = connection.rows(_LINKS, partitions_only)
    return Inheritance([Link(TableName(*row[:2]), TableName(*row[2:4]), row[4]) for row in rows])
