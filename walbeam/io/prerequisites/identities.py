"""Whether the publisher can send each table's updates and deletes, and the target can find their rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from walbeam.io.postgres.catalog import TargetTable
from walbeam.io.postgres.connections import Connection, quote
from walbeam.io.prerequisites.problem import Problem
from walbeam.io.source.publications import PublishedTable, published_tables
from walbeam.io.source.replica_identity import (
    Identity,
    UniqueIndex,
    publication_sql,
    read_identities,
    tables_without_identity,
)
from walbeam.io.target.mapping import map_table
from walbeam.protocol.messages import Column, Relation
from walbeam.protocol.runs import Matching

_CHANGING_PUBLICATIONS = "SELECT pubname FROM pg_publication WHERE pubname = ANY ($1) AND (pubupdate OR pubdelete)"


def missing_publication_problems(source: Connection, name: str) -> Iterator[Problem]:
    """The publication comes last, since it makes the application's updates fail on a table without an identity."""
    for identity in tables_without_identity(source):
        yield _no_identity(identity, identity.best_index(), "would refuse its updates and deletes once it is published")
    existing = [other for (other,) in source.rows("SELECT pubname FROM pg_publication ORDER BY 1 LIMIT 10")]
    others = f" It has: {', '.join(existing)}." if existing else ""
    cause = f"The database {source.info.dbname} has no publication named {name}.{others}"
    yield Problem("publisher", f"{cause} Check --publication, or create it last.", publication_sql(name))


def _no_identity(identity: Identity, index: UniqueIndex | None, consequence: str) -> Problem:
    way_out = f"Use its index {index.name}." if index else "Give it a primary key, or send whole rows."
    cause = f"{identity.table} has no replica identity, so the publisher {consequence}. {way_out}"
    return Problem("publisher", cause, identity.setting_sql(index), fatal=False)


class Identities:
    """Of the published tables and their partitions."""

    def __init__(self, source: Connection, tables: Sequence[PublishedTable], publications: Sequence[str]) -> None:
        self._identities = read_identities(source, (oid for table in tables for oid in (table.oid, *table.leaves)))
        changing = [name for (name,) in source.rows(_CHANGING_PUBLICATIONS, list(publications))]
        chosen = tables if len(changing) == len(publications) else published_tables(source, changing)
        # The leaves whose updates or deletes are published.
        self._changing = {leaf for table in chosen for leaf in table.leaves if leaf in self._identities}

    def key(self, table: PublishedTable) -> list[str]:
        """The table's published key, or the one that it has once the advice for the publisher is taken."""
        identity = self._identities.get(table.oid)
        if identity is None:
            return []
        index = _advised_index(table, identity) if identity.is_missing else None
        key = index.columns if index else identity.key
        return key if {column.name for column in table.columns}.issuperset(key) else []

    def publisher_problems(self, table: PublishedTable) -> Iterator[Problem]:
        published, refusal = {column.name for column in table.columns}, "refuses its updates and deletes"
        for identity in (self._identities[leaf] for leaf in table.leaves if leaf in self._changing):
            if identity.is_missing:
                yield _no_identity(identity, _advised_index(table, identity), refusal)
            elif left_out := [column for column in identity.key if column not in published]:
                cause = f"The column list of {identity.table} lacks its key column {left_out[0]}"
                yield Problem("publisher", f"{cause}, so the publisher {refusal}. Add it.", fatal=False)

    def target_problems(self, table: PublishedTable, stored: TargetTable) -> Iterator[Problem]:
        key = self.key(table)
        if not key or self._changing.isdisjoint(table.leaves):
            return
        columns = tuple(Column(name, type_oid, -1, name in key) for name, type_oid in table.columns)
        relation = Relation(table.oid, table.schema, table.name, self._identities[table.oid].kind, columns)
        if map_table(relation, b"", stored, 0, False).table.matching is Matching.NONE:
            cause = f"The target's table {stored.name} has no key by which updates and deletes could find their rows."
            sql = f"CREATE UNIQUE INDEX ON {stored.sql} ({', '.join(map(quote, key))});"
            yield Problem("target", cause, sql, fatal=False, recurs=True)


def _advised_index(table: PublishedTable, identity: Identity) -> UniqueIndex | None:
    """A row filter may read only the identity's columns, which only the whole row is sure to cover."""
    return None if table.filters else identity.best_index({column.name for column in table.columns})
