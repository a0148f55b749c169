"""Removes rows from the target before a table is copied again. Foreign keys do not fire for a writer."""

from __future__ import annotations

from walbeam.errors import RefusedError
from walbeam.io.copy.locks import LOCK_TIMEOUT
from walbeam.io.postgres.catalog import TargetTable
from walbeam.io.postgres.connections import Connection
from walbeam.io.state.copy_progress import CopyProgress


def empty_table(writer: Connection, target: TargetTable, progress: CopyProgress) -> None:
    """Remove all rows, in the caller's transaction."""
    # This also waits for prepared transactions, whose rows would otherwise appear later.
    writer.run(f"{LOCK_TIMEOUT}; LOCK TABLE {target.only_sql} IN SHARE ROW EXCLUSIVE MODE")
    referenced = writer.rows("SELECT FROM pg_constraint WHERE confrelid = ANY ($1::oid[])", target.family)
    writer.run(f"{'DELETE FROM' if referenced else 'TRUNCATE'} {target.only_sql}")
    progress.forget()


def remove_unfinished_copy(writer: Connection, target: TargetTable, progress: CopyProgress) -> None:
    """Remove the rows that earlier attempts wrote, and no others, in the caller's transaction."""
    writer.run(LOCK_TIMEOUT)
    written = progress.written()
    removed = writer.run(f"DELETE FROM {target.only_sql} WHERE {written.condition}")
    if removed > written.rows or (removed < written.rows and writer.rows(f"SELECT FROM {target.only_sql} LIMIT 1")):
        raise RefusedError(
            f"The rows of an unfinished copy of {target.name} have been changed on the target, so they cannot "
            f"be told from others. Run `walbeam resync {target.name}`, which empties the table."
        )
    progress.forget()
