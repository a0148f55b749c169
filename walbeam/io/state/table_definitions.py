"""What the store remembers of each table's definition on the publisher, to tell later what has changed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from psycopg.types.json import Jsonb

from walbeam.io.postgres.declared_types import DeclaredType
from walbeam.io.state.store import Store

_TABLE = "table_definitions"
_SAVE = """
    INSERT INTO walbeam.table_definitions AS old
    SELECT $1, key::oid, value -> 0, ARRAY(SELECT jsonb_array_elements_text(value -> 1)) FROM jsonb_each($2) ORDER BY 2
    ON CONFLICT (subscription, source_oid) DO UPDATE SET definition = excluded.definition, changes = excluded.changes
    WHERE $3 OR old.xmin::text = $2 -> old.source_oid::text ->> 2"""


class ColumnDefinition(NamedTuple):
    number: int  # its attnum, which a renaming keeps
    name: str
    type: DeclaredType
    agreed_type: DeclaredType  # its type at the copy, or a later one that the target's column could hold
    has_value: bool  # it is NOT NULL, or has a default or an identity
    missing_value: str | None  # what the rows from before ADD COLUMN have in it, if that is known and not NULL
    former_names: list[str]
    awaited: bool = False  # it was added after the copy, and the target has not been seen to have it yet
    fill_is_known: bool = True  # `missing_value` is what all rows got when it was added

    def has_outgrown(self, stored: DeclaredType, sent: DeclaredType | None = None) -> bool:
        """Whether the target's type rounds this column's values (or those of the type `sent`), and once did not."""
        return (sent or self.type).is_rounded_by(stored) and not self.agreed_type.is_rounded_by(stored)


class LeafDefinition(NamedTuple):
    """A table that holds rows: the published table itself, or one of its partitions."""

    oid: int
    schema: str
    name: str
    filenode: int
    attached_by: str  # the transactions that linked it to the published table
    column_versions: dict[str, str]  # by attnum: the xmin of the column's catalog row


class TableDefinition(NamedTuple):
    columns: list[ColumnDefinition]  # the published ones
    leaves: list[LeafDefinition]
    had_parent: bool  # it is or was a partition or an inheritance child
    horizon: int  # all transactions below this xid had ended when the definition was read

    @classmethod
    def from_json(cls, fields: list[Any]) -> TableDefinition:
        columns, leaves, *rest = fields
        return cls(
            [
                ColumnDefinition(number, name, DeclaredType(*present), DeclaredType(*agreed), *more)
                for number, name, present, agreed, *more in columns
            ],
            [LeafDefinition(*leaf) for leaf in leaves],
            *rest,
        )


class StoredDefinition(NamedTuple):
    definition: TableDefinition
    changes: list[str]  # what has changed rows without sending them
    revision: str = ""  # of the stored row that this was read from


def load_definitions(
    store: Store, oids: Iterable[int] | None = None, changed_only: bool = False
) -> dict[int, StoredDefinition]:
    """By the publisher's OID. A subscription from before format 3 has none until it runs."""
    if not store.has_table(_TABLE):
        return {}
    query = """
        SELECT source_oid, definition, changes, xmin::text FROM walbeam.table_definitions
        WHERE subscription = $1 AND ($2::oid[] IS NULL OR source_oid = ANY ($2)) AND (changes <> '{}' OR NOT $3)"""
    rows = store.connection.rows(query, store.name, None if oids is None else list(oids), changed_only)
    return {oid: StoredDefinition(TableDefinition.from_json(fields), *rest) for oid, fields, *rest in rows}


def save_definitions(store: Store, definitions: Mapping[int, StoredDefinition], overwrite: bool = False) -> None:
    """Without `overwrite`, a row that someone else has written since it was loaded stays as it is."""
    if definitions and store.has_table(_TABLE):
        store.connection.run(_SAVE, store.name, Jsonb(dict(definitions)), overwrite)


def definitions_stamp(store: Store) -> object:
    """A cheap value that changes with any stored definition, and with the list of copied tables."""
    query = """
        SELECT sum(xmin::text::int8), (
            SELECT sum(hashtext(concat(source_oid, schema_name, table_name))) FROM walbeam.tables
            WHERE subscription = $1 AND state <> 'init' AND published AND NOT resync)
        FROM walbeam.table_definitions WHERE subscription = $1"""
    return store.connection.rows(query, store.name)
