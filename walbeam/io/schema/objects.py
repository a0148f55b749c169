"""Lists a database's objects from its catalogs, with their owners, grants and comments."""

from __future__ import annotations

import re
from importlib import resources
from typing import NamedTuple

from walbeam.io.postgres.connections import Connection, literal, quote
from walbeam.io.schema.dump import Address

PUBLIC = "public"  # no role can have this name, and GRANT takes it in quotes as well
_QUERY = resources.files(__package__).joinpath("objects.sql").read_text()
_KEYWORDS = {
    "statistics object": "STATISTICS",
    "foreign-data wrapper": "FOREIGN DATA WRAPPER",
    "table constraint": "CONSTRAINT",
    "function": "ROUTINE",
    "procedure": "ROUTINE",
    "aggregate": "ROUTINE",
}
# Versions differ in which names are keywords, and so in how they print them.
_SPELLING = re.compile(r'"([a-z_][a-z0-9_]*)"|("[^"]*")|\bpg_catalog\.')


class Grant(NamedTuple):
    grantee: str
    privilege: str
    grantable: bool
    column: str  # empty for the whole object
    grantor: str


class DatabaseObject(NamedTuple):
    address: Address
    kind: str  # as pg_identify_object calls it
    identity: str  # its full name, as SQL
    relation: int  # the table, view or sequence that it is or belongs to; else 0
    owner: str | None
    in_extension: bool
    definition: str | None  # only if asked for, and only of the kinds that are compared
    comments: dict[str, str]  # by column, and its own under ""
    grants: list[Grant] | None  # None if its kind has no privileges
    has_changed_grants: bool  # since it was created

    @property
    def key(self) -> str:
        """The same on each server that has an object of this kind and name."""
        return plain_spelling(f"{self.kind} {self.identity}")

    @property
    def sql(self) -> str:
        """As ALTER and COMMENT ON name it."""
        if self.kind == "domain constraint":
            return re.sub(r'^((?:"[^"]*")+|\S+) on ', r"CONSTRAINT \1 ON DOMAIN ", self.identity)
        return f"{_KEYWORDS.get(self.kind, self.kind.upper())} {self.identity}"

    def commenting(self, column: str, comment: str | None) -> str:
        subject = f"COLUMN {self.identity}.{quote(column)}" if column else self.sql
        return f"COMMENT ON {subject} IS {'NULL' if comment is None else literal(comment)}"


def plain_spelling(sql: str) -> str:
    """For comparing only: without needless quotes, and without the schema of built-in names."""
    return _SPELLING.sub(r"\1\2", sql)


def read_objects(connection: Connection, definitions: bool = False) -> list[DatabaseObject]:
    """Schemas come first and sequences last, which is an order in which owners can be changed."""
    return _read(connection, definitions, None)


def read_large_objects(connection: Connection, oids: list[int]) -> list[DatabaseObject]:
    return _read(connection, False, oids)


def _read(connection: Connection, definitions: bool, large_objects: list[int] | None) -> list[DatabaseObject]:
    objects = []
    for catalog, oid, *facts, comments, grants, changed in connection.rows(_QUERY, definitions, large_objects):
        grants = grants and [Grant(*grant) for grant in grants]
        objects.append(DatabaseObject._make([(catalog, oid), *facts, comments or {}, grants, changed]))
    return objects
