"""The replica identities of the publisher's tables, and the best one for a table that has none.

Once a publication sends a table's updates or deletes, the publisher refuses them unless the table has an identity.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import NamedTuple

from walbeam.io.postgres.catalog import TableName
from walbeam.io.postgres.connections import Connection, quote
from walbeam.protocol.messages import FULL_IDENTITY

_IDENTITIES = """
    SELECT c.oid, nspname, relname, relreplident::text, (
        SELECT coalesce(json_agg(json_build_array(x.relname, indisprimary, indisreplident, k.names)
            ORDER BY indisprimary DESC, indnkeyatts, x.relname), '[]')
        FROM pg_index JOIN pg_class x ON x.oid = indexrelid, LATERAL (
            SELECT array_agg(attname ORDER BY place) AS names, bool_and(attnotnull) AS not_null,
                bool_or(attgenerated <> '') AS generated
            FROM unnest(indkey::int2[]) WITH ORDINALITY k(number, place), pg_attribute
            WHERE place <= indnkeyatts AND (attrelid, attnum) = (c.oid, number)) k
        WHERE indrelid = c.oid AND indisvalid AND indisunique AND indimmediate AND indexprs IS NULL
            AND indpred IS NULL AND k.not_null AND (indisprimary OR indisreplident OR NOT k.generated))
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = ANY ($1::oid[])"""
_ALL_PUBLISHABLE = "SELECT oid FROM pg_class WHERE relkind = 'r' AND relpersistence = 'p' AND oid >= 16384"


class UniqueIndex(NamedTuple):
    """One that can serve as a replica identity."""

    name: str
    is_primary: bool
    is_chosen: bool  # by REPLICA IDENTITY USING INDEX
    columns: list[str]


class Identity(NamedTuple):
    table: TableName
    kind: str  # as in pg_class.relreplident
    indexes: list[UniqueIndex]  # the primary key first, then the narrowest

    @property
    def key(self) -> list[str]:
        """Empty if the identity is the whole row, or there is none."""
        in_use = (i for i in self.indexes if (self.kind == "d" and i.is_primary) or (self.kind == "i" and i.is_chosen))
        return next((index.columns for index in in_use), [])

    @property
    def is_missing(self) -> bool:
        return self.kind != FULL_IDENTITY and not self.key

    def best_index(self, allowed_columns: Collection[str] | None = None) -> UniqueIndex | None:
        usable = (i for i in self.indexes if allowed_columns is None or all(c in allowed_columns for c in i.columns))
        return next(usable, None)

    def setting_sql(self, index: UniqueIndex | None) -> str:
        """Without an index, the publisher logs and sends whole old rows."""
        choice = "FULL" if index is None else "DEFAULT" if index.is_primary else f"USING INDEX {quote(index.name)}"
        return f"ALTER TABLE {quote(*self.table)} REPLICA IDENTITY {choice};"


def read_identities(source: Connection, oids: Iterable[int]) -> dict[int, Identity]:
    return {
        oid: Identity(TableName(schema, name), kind, [UniqueIndex(*index) for index in indexes])
        for oid, schema, name, kind, indexes in source.rows(_IDENTITIES, list(oids))
    }


def tables_without_identity(source: Connection) -> list[Identity]:
    """Among all that a publication FOR ALL TABLES would send."""
    identities = read_identities(source, (oid for (oid,) in source.rows(_ALL_PUBLISHABLE)))
    return sorted(identity for identity in identities.values() if identity.is_missing)


def publication_sql(name: str) -> str:
    """Safe only once `tables_without_identity` is empty."""
    return f"CREATE PUBLICATION {quote(name)} FOR ALL TABLES;"


def missing_publication_advice(source: Connection, name: str) -> str:
    """Ends the sentence "Check --publication, or ..."."""
    if lacking := tables_without_identity(source):
        return (
            f"run `walbeam check` for the SQL that creates it. Tables such as {lacking[0].table} need a replica "
            "identity first, or the publisher would refuse their updates and deletes."
        )
    return f"run there: {publication_sql(name)}"
