"""Lets `verify` keep the running main stream below an LSN, so that both sides can be seen at one position.

The request is a session on the target, and nothing else: an advisory lock, with the LSN in the session's name. So it
ends with a process that is killed, and the server ends it for one that is frozen or cut off. The supervisor answers
with a lock of its own once its main stream obeys.
"""

from __future__ import annotations

import time
from contextlib import ExitStack

from walbeam.errors import WalbeamError
from walbeam.io.postgres.connections import SILENCE_LIMIT_S, Connection, connect
from walbeam.io.state import lock_ids
from walbeam.io.state.lease import is_running
from walbeam.options import Subscription
from walbeam.protocol.lsn import format_lsn, parse_lsn

POLL_S = 0.02
LAPSES_AFTER_S = 5
_NAME = "walbeam holds at "
_IS_FREE = "SELECT pg_try_advisory_xact_lock_shared($1::int, $2::int)"  # cheaper than a look at pg_locks
_REQUESTED = """
    SELECT substr(application_name, length($3) + 1) FROM pg_locks JOIN pg_stat_activity a USING (pid)
    WHERE (locktype, classid, objid, objsubid) = ('advisory', $1::int::oid, $2::int::oid, 2) AND granted
        AND a.datname = current_database() AND starts_with(application_name, $3)"""


class PauseRequest:
    """One at a time for a subscription. It lapses unless `renew` is called often, and the next call then fails."""

    def __init__(self, subscription: Subscription, lsn: int) -> None:
        self.lsn = lsn
        self._name = subscription.name
        self._connection = connect(subscription.target, "target", "pause", patience_s=SILENCE_LIMIT_S)
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._connection.configure({"idle_session_timeout": f"{LAPSES_AFTER_S}s"})
            self.renew()
            while not self._connection.value(
                "SELECT pg_try_advisory_lock($1::int, $2::int)", lock_ids.PAUSE_REQUEST, lock_ids.for_name(self._name)
            ):
                time.sleep(POLL_S)
            self._await_answer()
            on_failure.pop_all()

    def renew(self, lsn: int | None = None) -> None:
        self.lsn = lsn or self.lsn
        self._connection.run("SELECT set_config('application_name', $1, false)", _NAME + format_lsn(self.lsn))

    def close(self) -> None:
        self._connection.close()

    def _await_answer(self) -> None:
        """A `walbeam run` that starts later sees the request before it applies anything."""
        deadline = time.monotonic() + SILENCE_LIMIT_S
        while is_running(self._connection, self._name) and self._connection.value(
            _IS_FREE, lock_ids.PAUSE_ANSWER, lock_ids.for_name(self._name)
        ):
            if time.monotonic() > deadline:
                raise WalbeamError(
                    f"The running `walbeam run` has not responded for {SILENCE_LIMIT_S:.0f} s. Look at its log, or "
                    "restart it."
                )
            time.sleep(POLL_S)


class PauseWatch:
    """How `walbeam run` sees a pause request, and answers that its main stream obeys."""

    def __init__(self, connection: Connection, name: str) -> None:
        self.answered = False
        self._connection = connection
        self._key = lock_ids.for_name(name)

    def requested(self) -> int | None:
        """The LSN that the main stream must stay below."""
        if self._connection.value(_IS_FREE, lock_ids.PAUSE_REQUEST, self._key):
            return None
        lsn = self._connection.value(_REQUESTED, lock_ids.PAUSE_REQUEST, self._key, _NAME)
        return parse_lsn(lsn) if lsn else None

    def answer(self, obeying: bool) -> None:
        if obeying != self.answered:
            verb = "lock" if obeying else "unlock"
            self._connection.run(f"SELECT pg_advisory_{verb}($1::int, $2::int)", lock_ids.PAUSE_ANSWER, self._key)
            self.answered = obeying
