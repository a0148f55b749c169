"""Gathers how a subscription stands: from the target's store, and from the publisher if it is to be had."""

from __future__ import annotations

import time
from contextlib import closing, suppress
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

import psycopg

from walbeam.errors import PrerequisiteError, WalbeamError
from walbeam.io.postgres.connections import connect, describe
from walbeam.io.source import slots
from walbeam.io.state.lease import is_running
from walbeam.io.state.presence import is_waiting
from walbeam.io.state.store import (
    DeferredStep,
    Progress,
    Store,
    StoredSubscription,
    StoredTable,
    TableState,
    sync_slot_name,
)
from walbeam.io.verify.drift import drifted_tables, merge_texts, recorded_drift
from walbeam.options import Conflict, Subscription
from walbeam.protocol.lsn import format_lsn

STREAM_COUNTERS = tuple(f"nstream_{name}" for name in ("writer", "file", "start", "stop", "commit", "abort"))
ERROR_COUNTERS = ("apply_error", "sync_error")
_PATIENCE_S = 3.0  # for the publisher, without which there is still much to show
_TARGET_PATIENCE_S = 10.0
_IDENTITY = """SELECT system_identifier::text, oid FROM pg_control_system(), pg_database
    WHERE datname = current_database()"""


class State(StrEnum):
    FOLLOWING = "following"
    SYNCING = "syncing"
    RETRYING = "retrying"
    STOPPED = "stopped"


@dataclass(frozen=True)
class Status:
    """The fields are the keys of `status --json`. None stands for what is not known."""

    name: str
    publications: list[str]
    state: State
    running: bool
    process: str | None
    streaming: str | None
    applied_lsn: str
    confirmed_lsn: str | None
    lag_bytes: int | None
    lag_seconds: float | None
    retained_wal_bytes: int | None
    transactions: int
    changes: int
    changes_per_second: int
    copied_rows_per_second: int
    tables: dict[str, str]
    copies: dict[str, dict[str, int]]
    table_errors: dict[str, str]
    drifted_tables: dict[str, str]
    deferred: list[str]
    deferred_errors: dict[str, str]
    writers: list[dict[str, object]]
    lock_waits: list[str]
    open_streams: int
    spill_bytes: int
    stats: dict[str, int]
    skip_lsn: str | None
    last_error: str | None
    last_error_at: str | None
    publisher_error: str | None

    @property
    def healthy(self) -> bool:
        return self.state in (State.FOLLOWING, State.SYNCING)


class _Publisher(NamedTuple):
    current_lsn: int | None = None
    confirmed_lsn: int | None = None
    retained_bytes: int | None = None
    error: str | None = None


def try_status(subscription: Subscription) -> Status | str:
    """The status, or the reason why there is none."""
    try:
        return read_status(subscription)
    except (WalbeamError, psycopg.Error) as error:
        return describe(error)


def read_status(subscription: Subscription) -> Status:
    with closing(connect(subscription.target, "target", "status", patience_s=_TARGET_PATIENCE_S)) as target:
        store = Store(target, subscription.name)
        stored = store.subscription()
        # First, so that the slot never seems to be ahead of the target.
        publisher = _read_publisher(subscription.source, stored)
        running = is_running(target, stored.name)
        idle_state = State.RETRYING if is_waiting(target, stored.name) else State.STOPPED
        tables = [row for row in store.tables() if row.published]
        drifted = _read_drift(None if running or publisher.error else subscription.source, store)
        counters, steps = store.counters(), store.deferred_steps()
        progress = store.progress() or Progress(stored.name, stored.name, 0, 0, None, 0, 0)  # the slot is being made
    activity = stored.activity if running else {}  # a crash leaves its last report behind
    lag = max(0, publisher.current_lsn - progress.lsn) if publisher.current_lsn and progress.lsn else None
    return Status(
        name=stored.name,
        publications=stored.publications,
        state=_state(stored, tables, steps, progress) if running else idle_state,
        running=running,
        process=activity.get("process"),
        streaming=activity.get("streaming"),
        applied_lsn=format_lsn(progress.lsn),
        confirmed_lsn=format_lsn(publisher.confirmed_lsn) if publisher.confirmed_lsn else None,
        lag_bytes=lag,
        lag_seconds=_lag_seconds(lag, progress, stored.activity, running),
        retained_wal_bytes=publisher.retained_bytes,
        transactions=progress.transactions,
        changes=progress.changes,
        changes_per_second=activity.get("changes_per_second", 0),
        copied_rows_per_second=activity.get("copied_rows_per_second", 0),
        tables={row.label: str(TableState.INIT if row.resync else row.state) for row in tables},
        copies={
            row.label: {"copied_rows": row.copied_rows, "expected_rows": max(row.copied_rows, row.expected_rows)}
            for row in tables
            if row.state == TableState.COPYING and running
        },
        table_errors={row.label: row.error for row in tables if row.error},
        drifted_tables=drifted,
        deferred=[step.label for step in steps],
        deferred_errors={step.label: step.error for step in steps if step.error},
        writers=activity.get("writers", []),
        lock_waits=activity.get("waits", []),
        open_streams=activity.get("open_streams", 0),
        spill_bytes=activity.get("spill_bytes", 0),
        stats=dict.fromkeys([*STREAM_COUNTERS, *map(str, Conflict), *ERROR_COUNTERS], 0) | counters,
        skip_lsn=format_lsn(stored.skip_lsn) if stored.skip_lsn else None,
        last_error=stored.last_error,
        last_error_at=stored.last_error_at.isoformat() if stored.last_error_at else None,
        publisher_error=publisher.error,
    )


def _state(
    stored: StoredSubscription, tables: list[StoredTable], steps: list[DeferredStep], progress: Progress
) -> State:
    """An error stays on record until the position moves, so it counts only if no stream is open or it will recur."""
    settled = bool(progress.lsn) and all(row.state == TableState.READY and not row.resync for row in tables)
    refused = stored.refused_lsn is not None
    streamless = settled and not stored.activity.get("streaming")
    failing = any(row.error for row in tables) or any(step.error for step in steps)
    if failing or (stored.last_error and (refused or streamless or stored.activity.get("failing"))):
        return State.RETRYING
    return State.FOLLOWING if settled and not steps else State.SYNCING


def _lag_seconds(lag_bytes: int | None, progress: Progress, activity: dict[str, Any], running: bool) -> float | None:
    """The time since the target is last known to have had everything: see `Activity`."""
    if lag_bytes is None:
        return None
    if lag_bytes == 0 or (running and activity.get("keeps_up")):
        return 0.0
    moment = max(activity.get("complete_at") or 0, progress.commit_time.timestamp() if progress.commit_time else 0)
    return round(max(0.0, time.time() - moment), 1) if moment else None


def _read_drift(dsn: str | None, store: Store) -> dict[str, str]:
    """Without the publisher, it is what `walbeam run` has seen last."""
    if dsn:
        with (
            suppress(WalbeamError, psycopg.Error),
            closing(connect(dsn, "publisher", "status", patience_s=_PATIENCE_S)) as source,
        ):
            return drifted_tables(source, store)
    return merge_texts(store.subscription().activity.get("to_follow", {}).items(), recorded_drift(store).items())


def _read_publisher(dsn: str, stored: StoredSubscription) -> _Publisher:
    if not dsn:
        return _Publisher(error="Give --source to see the lag and the retained WAL.")
    try:
        with closing(connect(dsn, "publisher", "status", patience_s=_PATIENCE_S)) as source:
            if source.rows(_IDENTITY) != [(stored.system_id, stored.database_oid)]:
                raise PrerequisiteError("--source is not the publisher of this subscription.")
            main, sync = (slots.find_slot(source, name) for name in (stored.name, sync_slot_name(stored.name)))
            current = slots.current_lsn(source)
    except (WalbeamError, psycopg.Error) as error:
        return _Publisher(error=describe(error))
    if main is None or main.invalidated:
        return _Publisher(current, error=f"The slot {stored.name} is gone or invalid. `walbeam check` says more.")
    oldest = min((slot.restart_lsn for slot in (main, sync) if slot and slot.restart_lsn), default=current)
    return _Publisher(current, main.confirmed_lsn, max(0, current - oldest))
