"""Makes a subscription at its first run, and checks at each later one that both servers are still the same."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

import psycopg
from psycopg.types.json import Jsonb

from walbeam.errors import PrerequisiteError, TransientError, WalbeamError
from walbeam.io.ddl import capture
from walbeam.io.postgres.catalog import TableName
from walbeam.io.postgres.connections import Connection, connect
from walbeam.io.prerequisites import definition_problems, require, server_problems, table_problems
from walbeam.io.prerequisites.schema_changes import schema_change_problems
from walbeam.io.prerequisites.servers import reversal_problems
from walbeam.io.schema.checks import lift_checks_against_old_rows
from walbeam.io.schema.definitions import create_all
from walbeam.io.source import slots
from walbeam.io.source.publications import find_publications, published_tables
from walbeam.io.source.slots import START_OVER, Export
from walbeam.io.state.lease import connect_writer, drop_origins, end_backends, enlist
from walbeam.io.state.store import UNCOPIED, Store, StoredSubscription, TableState, sync_slot_name
from walbeam.io.state.stored_settings import StoredSettings
from walbeam.options import Origin, RunOptions, Subscription
from walbeam.pipelines.sync.membership import new_row, resync_command
from walbeam.protocol.lsn import format_lsn

log = logging.getLogger(__name__)


def subscribe(
    subscription: Subscription,
    options: RunOptions,
    source: Connection,
    store: Store,
    rename: Callable[[TableName], TableName],
    stop: threading.Event,
    settings: dict[str, Any] | None = None,
) -> Export:
    """Everything is checked before the slot is made, and a failure leaves no slot behind."""
    name = subscription.name
    enlist(store.connection, name)
    require(server_problems(source, store.connection, options))
    if not subscription.publications:
        raise PrerequisiteError("A first run needs --publication: the name of a publication on the publisher.")
    publications = find_publications(source, subscription.publications)
    tables = published_tables(source, publications)
    require(
        table_problems(store.connection, tables, options, rename, source, publications),
        definition_problems(source, store.connection, tables, options, StoredSettings.load(settings or {})),
        reversal_problems(source, store.connection, name),
        schema_change_problems(source, options),
    )
    # With no time limit, since making a slot waits for open transactions.
    replication = connect(subscription.source, "publisher", name, replication=True, stop=stop)
    owns_slot = False
    try:
        identity = slots.identify(replication)
        earlier = store.find()  # left by a process that was killed while it subscribed
        if earlier and (earlier.system_id, earlier.database_oid) == identity[:2]:
            slots.drop_slot(source, name)
        if slots.find_slot(source, name):
            raise PrerequisiteError(
                f"The publisher already has a replication slot named {name}, which this target knows nothing of. "
                f"Choose another --name, or if it is left over, run there: SELECT pg_drop_replication_slot('{name}');"
            )
        with closing(connect_writer(subscription.target, name, "trial")) as trial:  # fails if a grant is missing
            trial_pid = trial.info.backend_pid
        end_backends(store.connection, [trial_pid])
        store.create(
            **identity._asdict(),
            publications=publications,
            origin=str(options.origin or Origin.ANY),
            two_phase=bool(options.two_phase),
            failover=bool(options.failover),
            settings=Jsonb(settings or {}),
        )
        owns_slot = True
        if options.follow_ddl:
            capture.install(source, name)
        log.info("Creating the slot %s. This waits for the publisher's open transactions.", name)
        snapshot = slots.create_slot(replication, name, bool(options.failover))
        with store.connection.transaction():
            state = TableState.INIT if options.copy_data else TableState.READY
            store.add_tables(new_row(table, state) for table in tables)
            if options.copy_schema:
                lift_checks_against_old_rows(source, store.connection, tables)
            if options.copy_schema and not options.copy_data:
                unmapped = [t for t in tables if rename(TableName(t.schema, t.name)) == (t.schema, t.name)]
                create_all(subscription, store, unmapped, stop)
            store.start_progress(name, snapshot.lsn, 0)
    except BaseException as error:
        replication.close()
        with suppress(WalbeamError, psycopg.Error):
            if owns_slot and not store.progress():
                if not isinstance(error, psycopg.errors.DuplicateObject):
                    slots.drop_slot(source, name)
                    capture.uninstall(source, name)
                store.remove()
            if not store.find():
                drop_origins(store.connection, name)
        raise
    log.info("Subscribed to %s at %s. Tables: %d.", ", ".join(publications), format_lsn(snapshot.lsn), len(tables))
    if options.failover:
        _warn_of_unguarded_failover(source)
    return Export(replication, snapshot)


def _warn_of_unguarded_failover(source: Connection) -> None:
    if not source.value("SHOW synchronized_standby_slots"):
        log.warning(
            "The publisher's synchronized_standby_slots is empty, so the target can get ahead of a standby, and then "
            "cannot follow it. Name the standby's slot there."
        )


def check_publisher(replication: Connection, stored: StoredSubscription) -> slots.Identity:
    identity = slots.identify(replication)
    if (identity.system_id, identity.database_oid) != (stored.system_id, stored.database_oid):
        part = "system id" if identity.system_id != stored.system_id else "database"
        raise PrerequisiteError(
            f"The source has another {part} than the publisher of the subscription {stored.name}. Point --source at "
            "that publisher, or start over: `walbeam drop --force`, empty the target's tables, and `walbeam run`."
        )
    return identity


def resume(
    subscription: Subscription, options: RunOptions, source: Connection, replication: Connection, store: Store
) -> None:
    enlist(store.connection, subscription.name)
    stored, position = store.subscription(), store.position()
    require(server_problems(source, store.connection, options))
    identity = check_publisher(replication, stored)
    if stored.failover and source.value("SELECT pg_is_in_recovery()"):
        raise TransientError("The source is a standby, which can send the slot's changes only once it is promoted.")
    slot = slots.check_slot(source, stored.name, position)
    same_timeline = identity.timeline == stored.timeline
    shared = (
        slots.current_lsn(source)
        if same_timeline
        else slots.timeline_end(replication, identity.timeline, stored.timeline)
    )
    if shared is None or shared < position:
        raise PrerequisiteError(
            f"The target is at {format_lsn(position)}, which is not in the publisher's history. The publisher was "
            f"restored from a backup, or is a standby that was promoted before it had everything. {START_OVER}"
        )
    copied = (row for row in store.unsettled_tables() if row.state not in UNCOPIED and not row.resync)
    if ahead := [row.label for row in copied if (row.start_lsn or 0) > shared]:
        raise PrerequisiteError(
            f"The table {ahead[0]} was copied at a position that is not in the publisher's history, so it may have "
            f"rows that the publisher has lost. To empty and copy again, run: {resync_command(ahead)}"
        )
    _check_choices(subscription, options, source, stored)
    store.upgrade()
    if options.failover and not slot.failover:
        slots.free_slot(source, stored.name)
        slots.enable_failover(replication, stored.name)
        _warn_of_unguarded_failover(source)
    two_phase, failover = stored.two_phase or bool(options.two_phase), stored.failover or bool(options.failover)
    store.update(timeline=identity.timeline, two_phase=two_phase, failover=failover)
    store.end_catch_up()
    slots.free_slot(source, sync_slot_name(stored.name))


def _check_choices(
    subscription: Subscription, options: RunOptions, source: Connection, stored: StoredSubscription
) -> None:
    publications = stored.next_publications or stored.publications
    if subscription.publications and (given := find_publications(source, subscription.publications)) != publications:
        raise PrerequisiteError(
            f"The subscription {stored.name} follows {', '.join(publications)}. Leave --publication out, or change the "
            f"list with: walbeam set publication={','.join(given)}"
        )
    if options.origin and options.origin != stored.origin:
        raise PrerequisiteError(
            f"The subscription {stored.name} was made with --origin {stored.origin}, which decides what data it has. "
            "Leave --origin out, or make another subscription."
        )
    if stored.two_phase and options.two_phase is False:
        raise PrerequisiteError(f"The subscription {stored.name} uses two-phase commit, which its slot cannot undo.")
