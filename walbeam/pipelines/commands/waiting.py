"""How `verify` and `cutover` get the target to an LSN: by waiting for `walbeam run`, or by standing in for it."""

from __future__ import annotations

import logging
import time
from datetime import UTC, datetime

from walbeam.errors import PrerequisiteError, RefusedError, WalbeamError
from walbeam.io.state.lease import is_running
from walbeam.io.state.store import Store, StoredSubscription
from walbeam.io.state.stored_settings import StoredSettings
from walbeam.options import RunOptions, Subscription
from walbeam.pipelines.run.subscriber import Subscriber
from walbeam.protocol.lsn import format_lsn
from walbeam.runners import Engine

log = logging.getLogger(__name__)
_LOG_INTERVAL_S = 10.0
_RECONNECTS_WITHIN_S = 7.0
_MOST_FAILURES = 5


class RunWatch:
    """Watches a `walbeam run` that is being waited for, so that the wait is neither silent nor endless."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._failed_at = store.subscription().last_error_at
        self._failures = 0
        self._logged_at = time.monotonic() - _LOG_INTERVAL_S + 2

    def is_up(self, goal: str) -> bool:
        """Raises if that process fails anew and cannot get on."""
        stored = self._store.subscription()
        if stored.last_error_at != self._failed_at:
            self._failed_at = stored.last_error_at
            self._failures = self._failures + 1 if stored.last_error else 0
            if stored.last_error and (stored.refused_lsn or self._failures >= _MOST_FAILURES):
                kind = RefusedError if stored.refused_lsn else WalbeamError
                raise kind(f"`walbeam run` cannot catch up. {stored.last_error}")
        if time.monotonic() - self._logged_at > _LOG_INTERVAL_S:
            self._logged_at = time.monotonic()
            waits = "".join(f" The {wait}." for wait in stored.activity.get("waits", []))
            position = format_lsn(self._store.position())
            log.info("Waiting for `walbeam run`, which is at %s, to %s.%s", position, goal, waits)
        return is_running(self._store.connection, self._store.name) or self._may_be_reconnecting(stored)

    @staticmethod
    def _may_be_reconnecting(stored: StoredSubscription) -> bool:
        """It would exit if it came back and found its place taken."""
        if stored.refused_lsn or not stored.last_error_at:
            return False
        return abs((datetime.now(UTC) - stored.last_error_at).total_seconds()) < _RECONNECTS_WITHIN_S


def irreproducible(stored: StoredSubscription) -> str | None:
    """What the last `walbeam run` did that one with the default options would leave out."""
    settings = StoredSettings.load(stored.settings)
    if settings.step:
        return f"the step {settings.step}"
    if settings.change_log:
        return "a change log"
    if stored.settings.get("own_wiring"):
        return "a pipeline of its own"
    rules = stored.settings.get("on_conflict")
    return f"--on-conflict {','.join(map('='.join, rules.items()))}" if rules else None


def stand_in(subscription: Subscription, stored: StoredSubscription, engine: Engine, lsn: int) -> None:
    """Run the subscription up to `lsn`, pending copies included."""
    if particular := irreproducible(stored):
        raise PrerequisiteError(
            f"The target is behind the publisher, and `walbeam run` is not up. It last ran with {particular}, so this "
            "command does not catch up in its place. Start it as before, then try again."
        )
    log.info("`walbeam run` is not up. Catching up to %s first.", format_lsn(lsn))
    Subscriber(subscription, RunOptions(until=format_lsn(lsn)), engine).run()
