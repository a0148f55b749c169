"""Removes rows from the target before a table is copied again, in the caller's transaction.

The store's connection must be a writer, for which foreign keys do not fire.
"""

from __future__ import annotations

from walbeam.errors import RefusedError
from walbeam.io.copy.locks import LOCK_TIMEOUT
from walbeam.io.postgres.catalog import TargetTable
from walbeam.io.state.copy_progress import CopyProgress
from walbeam.io.state.shared_tables import other_subscriptions
from walbeam.io.state.store import Store


def empty_table(store: Store, target: TargetTable, progress: CopyProgress) -> None:
    """Remove all rows, unless some may be another subscription's."""
    writer = store.connection
    # This also waits for prepared transactions, whose rows would otherwise appear later.
    writer.run(f"{LOCK_TIMEOUT}; LOCK TABLE {target.only_sql} IN SHARE ROW EXCLUSIVE MODE")
    if not (others := _others(store, target)):
        referenced = writer.rows("SELECT FROM pg_constraint WHERE confrelid = ANY ($1::oid[])", target.family)
        writer.run(f"{'DELETE FROM' if referenced else 'TRUNCATE'} {target.only_sql}")
    elif _has_rows(store, target):
        raise RefusedError(
            f"{target.name} is to be emptied, but it also holds the rows of the subscription {others}. Drop that "
            "subscription, or empty the table yourself."
        )
    progress.forget()


def remove_unfinished_copy(store: Store, target: TargetTable, progress: CopyProgress) -> None:
    """Remove the rows that earlier attempts wrote, and no others."""
    writer, written = store.connection, progress.written()
    writer.run(LOCK_TIMEOUT)
    removed = writer.run(f"DELETE FROM {target.only_sql} WHERE {written.condition}")
    if removed > written.rows or (removed < written.rows and _has_rows(store, target)):
        way_out = f"Run `walbeam resync {target.name}`, which empties the table."
        if others := _others(store, target):
            way_out = f"Drop the subscription {others}, which also writes to it. Then r{way_out[1:]}"
        raise RefusedError(
            f"The rows of an unfinished copy of {target.name} have been changed on the target, so they cannot "
            f"be told from others. {way_out}"
        )
    progress.forget()


def _others(store: Store, target: TargetTable) -> str:
    return " and ".join(other_subscriptions(store, [target.name]).get(target.name, ()))


def _has_rows(store: Store, target: TargetTable) -> bool:
    return bool(store.connection.rows(f"SELECT FROM {target.only_sql} LIMIT 1"))
