"""With --follow-ddl: the publisher's definitions as of the stored position, and the rows of the tables they concern.

A writer changes both in the transaction that repeats a schema change, so they are never ahead of the target or behind.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from psycopg.rows import class_row
from psycopg.types.json import Jsonb

from walbeam.io.state import lock_ids
from walbeam.io.state.store import Store, StoredTable

CAPTURE = "ddl_capture"  # in the stored settings: since when schema changes are followed, and by which triggers
Key = tuple[int, int, int]  # the OIDs of a catalog and of a row in it, and a column's number
_OWN = "walbeam.followed_objects WHERE subscription = $1"


class FollowedObjects:
    def __init__(self, store: Store) -> None:
        self._connection = store.connection
        self._name = store.name

    def lock(self, exclusive: bool = False, wait: bool = True) -> bool:
        """A transaction that repeats a schema change shares this lock. Whoever must keep those out takes it alone."""
        function = f"pg_{'' if wait else 'try_'}advisory_xact_lock{'' if exclusive else '_shared'}"
        ids = (lock_ids.SCHEMA_CHANGE, lock_ids.for_name(self._name))
        return self._connection.value(f"SELECT {function}($1::int, $2::int)", *ids) is not False

    def load(self, keys: Sequence[Key]) -> list[dict[str, Any]]:
        query = """
            SELECT found.facts FROM unnest($2::oid[], $3::oid[], $4::int[]) w(c, o, n), LATERAL (
                SELECT facts FROM walbeam.followed_objects
                WHERE subscription = $1 AND oid = o AND catalog = c AND number = n OFFSET 0) found"""
        return self._facts(query, *map(list, zip(*keys, strict=True))) if keys else []

    def everything(self) -> list[dict[str, Any]]:
        return self._facts(f"SELECT facts FROM {_OWN}")

    def parts_of(self, oid: int) -> list[dict[str, Any]]:
        return self._facts(f"SELECT facts FROM {_OWN} AND relation = $2::oid ORDER BY oid, number", oid)

    def named(self, name: str) -> list[dict[str, Any]]:
        return self._facts(f"SELECT facts FROM {_OWN} AND name = $2", name)

    def save(self, objects: Iterable[tuple[int, Mapping[str, Any]]]) -> None:
        """Each comes with the OID of what it is a part of."""
        self._connection.run(
            """INSERT INTO walbeam.followed_objects
               SELECT $1, (f #>> '{1, address, 0}')::oid, (f #>> '{1, address, 1}')::oid,
                   (f #>> '{1, address, 2}')::int, (f ->> 0)::oid, f #>> '{1, name}', f -> 1
               FROM jsonb_array_elements($2) f
               ON CONFLICT (subscription, oid, catalog, number)
               DO UPDATE SET name = excluded.name, facts = excluded.facts""",
            *(self._name, Jsonb(list(objects))),
        )

    def remove(self, key: Key) -> None:
        """Its parts go with it."""
        catalog, oid, number = key
        query = f"DELETE FROM {_OWN} AND oid = $3::oid AND catalog = $2::oid AND number = $4"
        self._connection.run(query, self._name, catalog, oid, number)
        if not number:
            self._connection.run(f"DELETE FROM {_OWN} AND relation = $2::oid", self._name, oid)

    def clear(self) -> None:
        self._connection.run(f"DELETE FROM {_OWN}", self._name)

    def rename_schema(self, old: str, new: str) -> None:
        self._connection.run(
            """UPDATE walbeam.followed_objects SET facts = facts || jsonb_build_object('schema', $3::text)
               WHERE subscription = $1 AND facts ->> 'schema' = $2""",
            *(self._name, old, new),
        )
        query = "UPDATE walbeam.tables SET schema_name = $3 WHERE subscription = $1 AND schema_name = $2"
        self._connection.run(query, self._name, old, new)

    def tables(self, oids: Iterable[int]) -> dict[int, StoredTable]:
        query = "SELECT * FROM walbeam.tables WHERE subscription = $1 AND source_oid = ANY ($2::oid[])"
        with self._connection.cursor(row_factory=class_row(StoredTable)) as cursor:
            return {row.source_oid: row for row in cursor.execute(query, (self._name, list(oids)))}

    def _facts(self, query: str, *parameters: Any) -> list[dict[str, Any]]:
        return [facts for (facts,) in self._connection.rows(query, self._name, *parameters)]
