"""A check that is NOT VALID holds only for new rows, so it must not see the rows of a table's copy."""

from __future__ import annotations

from walbeam.io.postgres.catalog import TargetTable
from walbeam.io.postgres.connections import literal, quote
from walbeam.io.state.store import Store

_CHECKS = """
    SELECT conrelid::regclass::text, conname, pg_get_constraintdef(oid), obj_description(oid, 'pg_constraint')
    FROM pg_constraint WHERE conrelid = ANY ($1::oid[]) AND contype = 'c' AND NOT convalidated AND coninhcount = 0"""


def put_off_unchecked(store: Store, target: TargetTable, source_oid: int) -> None:
    """Drop the table's checks of that kind until it is ready."""
    with store.connection.transaction():
        for table, name, definition, comment in store.connection.rows(_CHECKS, target.family):
            check = f"CONSTRAINT {quote(name)}"
            store.connection.run(f"ALTER TABLE {table} DROP {check}")
            sql = f"ALTER TABLE {table} ADD {check} {definition}; COMMENT ON {check} ON {table} IS {literal(comment)};"
            store.defer([{"label": f"check {name} on {table}", "statement": sql, "depth": 0, "tables": [source_oid]}])
