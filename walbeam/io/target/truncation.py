"""Keeps a TRUNCATE from the publisher away from a table that also has other subscriptions' rows."""

from __future__ import annotations

from collections.abc import Iterable

from walbeam.io.postgres.catalog import TableName
from walbeam.io.postgres.connections import literal
from walbeam.io.state.shared_tables import other_subscriptions
from walbeam.io.state.store import Store


def refusing_sql(store: Store, tables: Iterable[TableName]) -> str | None:
    """A statement to run in place of their TRUNCATE, if one of them is shared. It fails, and gives the reason."""
    for table, others in other_subscriptions(store, tables).items():
        reason = (
            f"{table} is also fed by the subscription {', '.join(others)}, whose rows it would delete. Delete this "
            "subscription's rows there yourself, skip the transaction, and let `walbeam verify` name what else it held"
        )
        return f"DO {literal(f'BEGIN RAISE EXCEPTION USING MESSAGE = {literal(reason)}; END')}"
    return None
