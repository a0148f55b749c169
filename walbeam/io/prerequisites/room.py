"""Whether the servers have enough slots, senders, origins and connections for the most that walbeam needs at once.

That is when a new table is copied while the others are being followed. What the subscription holds already counts as
free. It may never need that much, so none of these problems stops it in advance.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from walbeam.io.postgres.connections import Connection
from walbeam.io.prerequisites.problem import Problem, role_of, setting_problem
from walbeam.io.state.store import sync_slot_name, tag_prefix
from walbeam.options import RunOptions, Streaming

_STREAMS = 2  # the main one and a catch-up
_OTHERS_SLOTS = "SELECT count(*) FROM pg_replication_slots WHERE slot_name <> ALL ($1::name[])"
_OTHERS_SENDERS = """
    SELECT count(*) FROM pg_stat_replication WHERE NOT EXISTS (
        SELECT FROM pg_replication_slots WHERE active_pid = pid AND slot_name = ANY ($1::name[]))"""
_OTHERS_ORIGINS = "SELECT count(*) FROM pg_replication_origin WHERE NOT starts_with(roname, $1)"


def publisher_room_problems(source: Connection, name: str, options: RunOptions) -> Iterator[Problem]:
    """Each stream has a slot and a sender, and so has the snapshot of each table that is being copied."""
    own, needed = [name, sync_slot_name(name)], _STREAMS + options.max_sync_workers
    yield from _shortage(source, "max_replication_slots", "replication slots", needed, source.value(_OTHERS_SLOTS, own))
    yield from _shortage(source, "max_wal_senders", "WAL senders", needed, source.value(_OTHERS_SENDERS, own))
    yield from _role_limit(source, 1 + options.max_sync_workers)


def target_room_problems(target: Connection, name: str, options: RunOptions) -> Iterator[Problem]:
    """Each connection that writes has an origin. Besides, each stream reads the catalog, and two connections steer."""
    writers = _STREAMS * (options.writers or 1) + _needed_stream_writers(options) + options.max_sync_workers
    setting = "max_active_replication_origins" if target.info.server_version >= 180000 else "max_replication_slots"
    taken = target.value(_OTHERS_ORIGINS, tag_prefix(target, name))
    yield from _shortage(target, setting, "replication origins", writers, taken)
    connections = writers + _STREAMS + 2
    others = "SELECT count(*) FROM pg_stat_activity WHERE datid IS NOT NULL AND application_name NOT LIKE 'walbeam %'"
    reserved = int(target.value("SHOW superuser_reserved_connections"))
    yield from _shortage(target, "max_connections", "connections", connections, target.value(others) + reserved)
    yield from _role_limit(target, connections)


def fit_to_room(target: Connection, name: str, options: RunOptions) -> RunOptions:
    """Allow the writers that only add speed if they take no room from a table sync."""
    generous = replace(options, writers=options.writers or 2)
    if not any(target_room_problems(target, name, replace(generous, streaming=Streaming.PARALLEL))):
        return generous
    return replace(options, writers=options.writers or 1, max_parallel_workers=_needed_stream_writers(options))


def _needed_stream_writers(options: RunOptions) -> int:
    return options.max_parallel_workers if options.streaming in (Streaming.PARALLEL, Streaming.AUTO) else 0


def _shortage(connection: Connection, setting: str, what: str, needed: int, taken: int) -> Iterator[Problem]:
    limit = int(connection.value("SELECT current_setting($1)", setting))
    if taken + needed > limit:
        free = max(0, limit - taken)
        cause = f"These options take up to {needed} {what}, and the {connection.side} has {free} free."
        yield setting_problem(connection, cause, setting, taken + needed, fatal=False)


def _role_limit(connection: Connection, needed: int) -> Iterator[Problem]:
    limit = connection.value("SELECT rolconnlimit FROM pg_roles WHERE rolname = session_user AND NOT rolsuper")
    if limit is not None and 0 <= limit < needed:
        role = role_of(connection)
        cause = f"These options take up to {needed} connections, and the role {role} may have {limit}."
        yield Problem(connection.side, cause, f"ALTER ROLE {role} CONNECTION LIMIT {needed};", fatal=False)
