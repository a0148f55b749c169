"""Lets one process at a time write for a subscription.

One connection of the process holds an advisory lock, and shows that it is alive by running queries. A second process
takes over from one that has gone quiet. It ends that one's sessions, which frees their row locks, and stores a new
owner with the progress, which makes any commit that still gets through fail.
"""

from __future__ import annotations

import itertools
import logging
import secrets
import threading
import time

import psycopg

from walbeam.errors import PrerequisiteError, TransientError
from walbeam.io.postgres.connections import SILENCE_LIMIT_S, Connection, Interrupted, connect, describe
from walbeam.io.state import lock_ids
from walbeam.io.state.search_path import set_search_path
from walbeam.io.state.store import tag_prefix

log = logging.getLogger(__name__)
FROZEN_AFTER_S = 12.0
_HEARTBEAT_S = 0.5
_HOLDERS = """
    FROM pg_locks l JOIN pg_stat_activity a USING (pid)
    WHERE locktype = 'advisory' AND granted AND classid = $1::int::oid AND objid = $2::int::oid AND objsubid = 2
        AND a.datname = current_database() AND pid <> pg_backend_pid()"""


class AlreadyRunning(PrerequisiteError):
    pass


def is_running(connection: Connection, name: str) -> bool:
    return bool(connection.rows(f"SELECT {_HOLDERS}", lock_ids.LEASE, lock_ids.for_name(name)))


class Lease:
    def __init__(self, dsn: str, name: str, stop: threading.Event) -> None:
        self.owner = secrets.randbits(62)
        self._error: BaseException | None = None
        self._released = threading.Event()
        self._connection = connect(dsn, "target", "lease", patience_s=SILENCE_LIMIT_S)
        try:
            _acquire(self._connection, name, stop)
        except BaseException:
            self._connection.close()
            raise
        self._connection.stop = self._released
        self._heartbeat = threading.Thread(target=self._beat, name="lease", daemon=True)
        self._heartbeat.start()

    def check(self) -> None:
        if self._error:
            raise TransientError(f"Lost the connection to the target: {describe(self._error)}.")

    def close(self) -> None:
        self._released.set()
        self._heartbeat.join()
        self._connection.close()

    def _beat(self) -> None:
        try:
            while not self._released.wait(_HEARTBEAT_S):
                self._connection.run("SELECT")
        except (psycopg.Error, TransientError) as error:
            self._error = error


def _acquire(connection: Connection, name: str, stop: threading.Event) -> None:
    signs_of_life = set()
    while not connection.value(
        "SELECT pg_try_advisory_lock($1::int, $2::int)", lock_ids.LEASE, lock_ids.for_name(name)
    ):
        quiet = "state = 'idle' AND state_change < clock_timestamp() - make_interval(secs => $3)"
        query = f"SELECT pid, state_change, {quiet} {_HOLDERS}"
        for pid, last_seen, frozen in connection.rows(query, lock_ids.LEASE, lock_ids.for_name(name), FROZEN_AFTER_S):
            signs_of_life.add((pid, last_seen) if last_seen else (pid, int(time.monotonic())))
            if frozen:
                log.warning("Taking over from a walbeam process that has stopped responding.")
                connection.run("SELECT pg_terminate_backend($1::int, 5000)", pid)
            elif len(signs_of_life) > 3:
                raise AlreadyRunning(
                    f"Another walbeam process is running the subscription {name}. Stop that one first."
                )
        if stop.wait(0.2):
            raise Interrupted("stopped")
    end_sessions(connection, name)


def enlist(connection: Connection, name: str) -> None:
    """For a connection that writes under the lease, so that the next holder ends it."""
    connection.run(
        "SELECT pg_advisory_lock_shared($1::int, $2::int)", lock_ids.WRITING_SESSION, lock_ids.for_name(name)
    )


def end_sessions(connection: Connection, name: str) -> None:
    """End the subscription's other enlisted connections, and wait until they have rolled back."""
    end_backends(
        connection,
        [
            pid
            for (pid,) in connection.rows(f"SELECT pid {_HOLDERS}", lock_ids.WRITING_SESSION, lock_ids.for_name(name))
        ],
    )


def end_backends(connection: Connection, pids: list[int]) -> None:
    query = "SELECT pid, pg_terminate_backend(pid) FROM pg_stat_activity WHERE pid = ANY ($1::int[])"
    deadline = time.monotonic() + SILENCE_LIMIT_S
    while left := connection.rows(query, pids):
        if time.monotonic() > deadline:
            raise TransientError(f"The target's backend with pid {left[0][0]} does not end.")
        time.sleep(0.005)


def connect_writer(dsn: str, name: str, purpose: str, stop: threading.Event | None = None) -> Connection:
    """A connection whose writes fire only replica triggers, and carry one of the subscription's origins."""
    connection = connect(dsn, "target", purpose, stop=stop)
    try:
        connection.prepare_threshold = None  # psycopg would deallocate the statements that `StatementPipeline` prepares
        enlist(connection, name)
        connection.configure({"session_replication_role": "replica"})
        _take_origin(connection, tag_prefix(connection, name))
        set_search_path(connection, name)
    except psycopg.errors.InsufficientPrivilege as error:
        connection.close()
        raise PrerequisiteError(f"The target says: {describe(error)}. `walbeam check` lists the grants.") from None
    except BaseException:
        connection.close()
        raise
    return connection


def _take_origin(connection: Connection, prefix: str) -> None:
    """An origin serves one session at a time, so take the first that is free. There are never more than needed."""
    for number in itertools.count():
        origin = f"{prefix}{number}"
        # Just trying one that is taken would put an error in the target's log.
        if not connection.value(
            "SELECT pg_try_advisory_lock($1::int, $2::int)", lock_ids.ORIGIN, lock_ids.for_name(origin)
        ):
            continue
        try:
            connection.run(
                "SELECT pg_replication_origin_create($1) WHERE pg_replication_origin_oid($1) IS NULL", origin
            )
            connection.run("SELECT pg_replication_origin_session_setup($1)", origin)
            return
        except (psycopg.errors.ObjectInUse, psycopg.errors.UniqueViolation, psycopg.errors.DuplicateObject):
            connection.run("SELECT pg_advisory_unlock($1::int, $2::int)", lock_ids.ORIGIN, lock_ids.for_name(origin))
        except psycopg.errors.ConfigurationLimitExceeded:
            setting = (
                "max_active_replication_origins"
                if connection.info.server_version >= 180000
                else "max_replication_slots"
            )
            raise PrerequisiteError(
                f"The target has no free replication origin, and each writer needs one. Raise {setting} there, or "
                "lower --writers, --max-parallel-workers and --max-sync-workers."
            ) from None


def drop_origins(connection: Connection, name: str) -> None:
    query = "SELECT pg_replication_origin_drop(roname) FROM pg_replication_origin WHERE starts_with(roname, $1)"
    connection.run(query, tag_prefix(connection, name))
