"""Makes the target ready to take the application's writes: all rows there, and all sequences past them."""

from __future__ import annotations

import logging
import time
from contextlib import closing
from dataclasses import dataclass

import psycopg

from walbeam.errors import PrerequisiteError, RefusedError
from walbeam.io.postgres.catalog import TableName
from walbeam.io.postgres.connections import Connection, describe
from walbeam.io.schema import sequences
from walbeam.io.schema.sequences import Move
from walbeam.io.source import slots
from walbeam.io.source.pending_changes import PendingChanges, open_writes
from walbeam.io.source.publications import PublishedTable, published_tables
from walbeam.io.state.pause_request import PauseRequest
from walbeam.io.state.store import UNCOPIED, Store, TableState
from walbeam.io.state.stored_settings import StoredSettings
from walbeam.io.verify.table_pairs import why_not_ready
from walbeam.options import Subscription
from walbeam.pipelines.commands.admin import open_publisher, open_store
from walbeam.pipelines.commands.waiting import RunWatch, irreproducible, stand_in
from walbeam.pipelines.sync.membership import some_of
from walbeam.protocol.lsn import END_OF_LOG, format_lsn
from walbeam.runners import Engine, open_engine

__all__ = ["Cutover", "cut_over", "open_engine"]

log = logging.getLogger(__name__)
_POLL_S = 0.1
_LEAST_WATCH_S = 1.0  # a quicker cutover could fall between two writes


@dataclass(frozen=True)
class Cutover:
    lsn: int
    moves: list[Move]
    writes: list[str]  # the signs that the publisher is still in use


def cut_over(subscription: Subscription, engine: Engine) -> Cutover:
    with (
        open_store(subscription) as store,
        open_publisher(subscription, store.subscription()) as source,
        closing(PendingChanges(subscription, store.subscription())) as pending,
    ):
        lsn, started = slots.now_lsn(source), time.monotonic()
        if not _await_run(subscription, source, store, lsn) and not _can_do_without_run(
            subscription, source, store, lsn
        ):
            stand_in(subscription, store.subscription(), engine, lsn)
        stored, rows = store.subscription(), {row.source_oid: row for row in store.tables()}
        tables = published_tables(source, stored.publications)
        rename = StoredSettings.load(stored.settings).rename
        known = [(table, rows[table.oid]) for table in tables if table.oid in rows]
        names = {table: rename(TableName(row.schema_name, row.table_name)) for table, row in known}
        moves, read = _move_sequences(source, store.connection, names)
        time.sleep(max(0.0, started + _LEAST_WATCH_S - time.monotonic()))
        writes = [f"{table.label} has just been published" for table in tables if table.oid not in rows]
        writes += _signs_of_writes(source, pending, lsn, tables)
        drawn = [name for name, state in read.items() if sequences.read_state(source, name) != state]
        return Cutover(lsn, moves, writes + [f"the sequence {name} has moved on" for name in drawn[:3]])


def _unfinished(source: Connection, store: Store) -> str | None:
    """What a run has yet to do, other than to apply changes."""
    stored, rows = store.subscription(), {row.source_oid: row for row in store.tables()}
    for table in published_tables(source, stored.publications):
        if why_not_ready(table, rows.get(table.oid)):
            return f"get {table.label} ready"
    if steps := store.deferred_steps():
        return f"build the {steps[0].label}"
    return "change its publications" if stored.next_publications else None


def _await_run(subscription: Subscription, source: Connection, store: Store, lsn: int) -> bool:
    """Tell whether a running `walbeam run` has done it all."""
    watch = RunWatch(store)
    attempts = {row.source_oid: row.attempt for row in store.unsettled_tables()}
    PauseRequest(subscription, END_OF_LOG).close()  # has a main stream that is backing off try again now
    while True:
        started = time.monotonic()
        goal = f"reach {format_lsn(lsn)}" if store.position() < lsn else _unfinished(source, store)
        if goal is None:
            return True
        if not watch.is_up(goal):
            return False
        for row in store.unsettled_tables():
            copy_failed = row.error_status and row.attempt > attempts.setdefault(row.source_oid, row.attempt)
            if row.error and (copy_failed if row.state in UNCOPIED else row.state == TableState.COPIED):
                raise RefusedError(f"`walbeam run` cannot get {row.label} ready: {row.error}")
        if step := next((step for step in store.deferred_steps() if step.error), None):
            raise RefusedError(f"`walbeam run` has failed to build the {step.label}: {step.error}")
        time.sleep(max(_POLL_S, 4 * (time.monotonic() - started)))


def _can_do_without_run(subscription: Subscription, source: Connection, store: Store, lsn: int) -> bool:
    """Whether a subscription that cannot be run from here has nothing pending anyway."""
    stored, position = store.subscription(), store.position()
    if not irreproducible(stored) or _unfinished(source, store) or store.prepared_xids():
        return False
    with closing(PendingChanges(subscription, stored)) as pending:
        slots.check_slot(source, stored.name, position)
        return pending.first_change(position, lsn, {row.source_oid for row in store.tables()}) is None


def _move_sequences(
    source: Connection, target: Connection, names: dict[PublishedTable, TableName]
) -> tuple[list[Move], dict[TableName, sequences.State]]:
    """Also gives the publisher's sequences as they were read."""
    found, unmatched = sequences.find_sequences(source, target, names)
    if unmatched:
        log.warning("These columns have a sequence on the publisher, but none on the target: %s.", some_of(unmatched))
    counterparts = {name for sequence in found for name in sequence.counterparts}
    if loose := [str(name) for name in sequences.loose_sequences(source) if name not in counterparts]:
        log.warning("These sequences belong to no column, so set them on the target yourself: %s.", some_of(loose))
    target.patience_s = None  # a column without an index is read in full
    target.configure({"default_transaction_read_only": "off"})
    side, needed = source.side, "SELECT"
    try:
        read = {name: sequences.read_state(source, name) for name in sorted(counterparts)}
        side, needed = target.side, "SELECT, UPDATE"
        return [sequences.advance(target, each, map(read.__getitem__, each.counterparts)) for each in found], read
    except psycopg.errors.InsufficientPrivilege as error:
        raise PrerequisiteError(
            f"The {side} says: {describe(error)}. Run there, for each schema: "
            f"GRANT {needed} ON ALL SEQUENCES IN SCHEMA ... TO ...;"
        ) from None


def _signs_of_writes(
    source: Connection, pending: PendingChanges, since: int, tables: list[PublishedTable]
) -> list[str]:
    """Open transactions come first, so that one that commits in between is not missed."""
    signs = [
        f"the prepared transaction {write.gid!r} has not ended" if write.gid else f"pid {write.pid} has an open write"
        for write in open_writes(source, tables)[:5]
    ]
    labels = {table.oid: table.label for table in tables}
    if changed := pending.first_change(since, slots.now_lsn(source), labels):
        signs.insert(0, f"{labels[changed]} was changed after {format_lsn(since)}")
    return signs
