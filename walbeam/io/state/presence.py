"""Shows on the target that `walbeam run` is alive between two attempts to connect, when it holds no lease."""

from __future__ import annotations

from contextlib import ExitStack, closing, suppress

import psycopg

from walbeam.errors import WalbeamError
from walbeam.io.postgres.connections import Connection, connect, describe
from walbeam.io.state import lock_ids
from walbeam.io.state.store import Store
from walbeam.options import Subscription

_PATIENCE_S = 2.0
_HOLDERS = """
    SELECT FROM pg_locks JOIN pg_database d ON d.oid = database AND datname = current_database()
    WHERE (locktype, classid, objid, objsubid) = ('advisory', $1::int::oid, hashtext($2)::oid, 2)"""


def is_waiting(connection: Connection, name: str) -> bool:
    return bool(connection.rows(_HOLDERS, lock_ids.RECONNECTING, name))


class Presence:
    def __init__(self, subscription: Subscription) -> None:
        self._subscription = subscription
        self._held = ExitStack()

    def show(self, cause: BaseException) -> None:
        """Does nothing if the target is away too. Each call connects anew, so a smart shutdown need not wait long."""
        name = self._subscription.name
        with self._held.pop_all(), suppress(WalbeamError, psycopg.Error):
            target = connect(self._subscription.target, "target", "waiting", patience_s=_PATIENCE_S)
            self._held.enter_context(closing(target))
            target.run("SELECT pg_advisory_lock_shared($1::int, hashtext($2))", lock_ids.RECONNECTING, name)
            store = Store(target, name)
            if store.subscription().last_error != describe(cause):
                store.note_error(cause)

    def close(self) -> None:
        self._held.close()
