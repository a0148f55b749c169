"""The publisher's replication slots, and what shows that they can still be trusted."""

from __future__ import annotations

import functools
import re
import secrets
import threading
import time
from typing import NamedTuple

import psycopg

from walbeam.errors import PrerequisiteError, TransientError
from walbeam.io.postgres.connections import Connection, describe, quote
from walbeam.protocol.lsn import format_lsn, parse_lsn

START_OVER = "Start over: `walbeam drop`, empty the target's tables, and `walbeam run`."


class Identity(NamedTuple):
    system_id: str
    database_oid: int
    timeline: int


class Slot(NamedTuple):
    confirmed_lsn: int | None
    restart_lsn: int | None
    active_pid: int | None
    two_phase: bool
    failover: bool
    invalidated: bool
    in_this_database: bool


class Snapshot(NamedTuple):
    """It can be imported for as long as the connection that made it runs no other command."""

    name: str
    lsn: int  # it sees exactly the transactions that finish below this


class Export(NamedTuple):
    """A snapshot, and the connection that keeps it alive."""

    connection: Connection
    snapshot: Snapshot


@functools.cache
def acquiring(name: str) -> threading.Lock:
    """A slot serves one session at a time. This process's threads take this lock while they ask for it."""
    return threading.Lock()


def identify(replication: Connection) -> Identity:
    system_id, timeline, *_ = replication.rows("IDENTIFY_SYSTEM")[0]
    database = replication.value("SELECT oid FROM pg_database WHERE datname = current_database()")
    return Identity(system_id, database, int(timeline))


def timeline_end(replication: Connection, current: int, earlier: int) -> int | None:
    """Where the publisher's history left an earlier timeline, if it was ever on it."""
    history = replication.rows(f"TIMELINE_HISTORY {current:d}")[0][1] if current > earlier else ""
    entries = (line.split("\t") for line in (history if isinstance(history, str) else history.decode()).splitlines())
    return next((parse_lsn(entry[1]) for entry in entries if entry[0] == str(earlier)), None)


def current_lsn(connection: Connection) -> int:
    """How far the log can be read."""
    query = "SELECT CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_flush_lsn() END"
    return int(connection.value(query))


def now_lsn(connection: Connection) -> int:
    """A position past every commit so far, which the stream is sure to reach."""
    if connection.value("SELECT pg_is_in_recovery() OR pg_current_wal_insert_lsn() = pg_current_wal_flush_lsn()"):
        return current_lsn(connection)
    # Taking an xid puts a commit record behind the position, so the log is soon flushed past it.
    return int(connection.value("SELECT pg_current_wal_insert_lsn(), pg_current_xact_id()"))


def fate_of(connection: Connection, xid: int) -> str | None:
    """Committed, aborted or in progress."""
    newest = int(connection.value("SELECT pg_snapshot_xmax(pg_current_snapshot())::text"))
    full_xid = newest + (xid - newest + 2**31) % 2**32 - 2**31
    fate: str | None = connection.value("SELECT pg_xact_status($1::text::xid8)", str(full_xid))
    return fate


def find_slot(connection: Connection, name: str) -> Slot | None:
    rows = connection.rows(
        """SELECT confirmed_flush_lsn, restart_lsn, active_pid, two_phase, coalesce((facts->'failover')::bool, false),
               wal_status = 'lost' OR facts->>'invalidation_reason' IS NOT NULL OR facts->>'conflicting' = 'true',
               database = current_database() AND plugin = 'pgoutput'
           FROM pg_replication_slots s, to_jsonb(s) facts WHERE slot_name = $1""",
        name,
    )
    return Slot(*rows[0]) if rows else None


def check_slot(connection: Connection, name: str, position: int, way_out: str = START_OVER) -> Slot:
    """Refuse a slot that can no longer send everything from `position` on."""
    slot = find_slot(connection, name)
    if slot is None or not slot.in_this_database:
        problem = "is gone from the publisher"
    elif slot.invalidated or slot.confirmed_lsn is None:
        problem = "has been invalidated, since the publisher no longer keeps what it needs"
    elif slot.confirmed_lsn > position:
        problem = (
            f"is at {format_lsn(slot.confirmed_lsn)}, ahead of the target's position {format_lsn(position)}. The slot "
            "was recreated or advanced by someone else, or the target was restored from an older backup"
        )
    else:
        return slot
    raise PrerequisiteError(f"The replication slot {name} {problem}. Changes would be missing. {way_out}")


def create_slot(replication: Connection, name: str | None, failover: bool = False) -> Snapshot:
    """Without a name, the slot is temporary and serves only for its snapshot. Waits for open write transactions."""
    kind = quote(name) if name else f"walbeam_snapshot_{secrets.token_hex(8)} TEMPORARY"
    options = "(SNAPSHOT 'export', FAILOVER)" if failover else "EXPORT_SNAPSHOT"
    try:
        _, lsn, snapshot, _ = replication.rows(f"CREATE_REPLICATION_SLOT {kind} LOGICAL pgoutput {options}")[0]
    except psycopg.errors.ConfigurationLimitExceeded as error:
        raise _no_room(error) from None
    return Snapshot(snapshot, parse_lsn(lsn))


def copy_slot(connection: Connection, original: str, name: str) -> None:
    """Unlike a new slot, a copy is there at once, and reaches back to the original's position."""
    try:
        connection.run("SELECT pg_copy_logical_replication_slot($1, $2, false)", original, name)
    except psycopg.errors.ConfigurationLimitExceeded as error:
        raise _no_room(error) from None


def _no_room(error: psycopg.Error) -> PrerequisiteError:
    return PrerequisiteError(
        f"The publisher says: {describe(error)}. Drop an unused slot, or raise max_replication_slots."
    )


def advance(connection: Connection, name: str, lsn: int) -> None:
    query = """
        SELECT pg_replication_slot_advance(slot_name, $2) FROM pg_replication_slots
        WHERE slot_name = $1 AND confirmed_flush_lsn < $2::pg_lsn"""
    with acquiring(name):
        connection.run(query, name, format_lsn(lsn))


def names_synchronous_standby(connection: Connection, application_name: str) -> bool:
    """Whether the publisher's commits may wait for a stream of this name."""
    names = re.findall(r'"((?:[^"]|"")*)"|([^\s,()"]+)', connection.value("SHOW synchronous_standby_names").lower())
    return any((quoted.replace('""', '"') or bare) in ("*", application_name.lower()) for quoted, bare in names)


def enable_failover(replication: Connection, name: str) -> None:
    replication.run(f"ALTER_REPLICATION_SLOT {quote(name)} (FAILOVER true)")


def free_slot(connection: Connection, name: str) -> None:
    """End the sender that a dead or frozen process has left on a slot. Only the holder of the lease may call this."""
    deadline = time.monotonic() + 10
    while (slot := find_slot(connection, name)) and slot.active_pid and slot.in_this_database:
        if time.monotonic() > deadline:
            raise TransientError(
                f"The replication slot {name} is still in use by the publisher's pid {slot.active_pid}."
            )
        try:
            connection.run("SELECT pg_terminate_backend($1::int)", slot.active_pid)
        except psycopg.errors.InsufficientPrivilege:
            raise PrerequisiteError(
                f"The replication slot {name} is in use by another role. Run on the publisher, as that role: "
                f"SELECT pg_terminate_backend({slot.active_pid});"
            ) from None
        time.sleep(0.02)


def drop_slot(connection: Connection, name: str) -> None:
    free_slot(connection, name)
    query = "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name = $1"
    with acquiring(name):
        connection.run(f"{query} AND database = current_database()", name)
