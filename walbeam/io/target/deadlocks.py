"""Finds out what a writer is waiting for, and breaks the waits that would never end.

A writer that waits for a lock of another writer, directly or through other sessions, is in a cycle that the server
cannot see: the holder waits for its next batch or for earlier commits, and so for the waiter. The stream restarts with
the overlap ruled out.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from walbeam.errors import Feature, RefusedError, RestartNeeded, TransientError
from walbeam.io.postgres.connections import SILENCE_LIMIT_S, Connection, literal
from walbeam.io.state.store import Store
from walbeam.io.target.applier import WriterState

SUSPICIOUS_AFTER_S = 0.5
# Writers that fill one table side by side take turns at its other locks, such as the one to extend it. Those pass.
_BLOCKERS = """
    WITH RECURSIVE blockers(pid) AS (
        SELECT unnest(pg_blocking_pids(pid)) FROM pg_locks
        WHERE pid = $1::int AND NOT granted AND locktype NOT IN ('extend', 'page', 'spectoken')
        UNION SELECT unnest(pg_blocking_pids(pid)) FROM blockers WHERE pid <> 0)
    SELECT pid, coalesce(application_name, '') FROM blockers LEFT JOIN pg_stat_activity USING (pid)"""
_PREPARED_BLOCKERS = """
    WITH locks AS MATERIALIZED (SELECT * FROM pg_locks)
    SELECT gid, bool_or(wanted.pid = $1::int) FROM pg_prepared_xacts p, locks own, locks held, locks wanted
    WHERE own.transactionid = p.transaction AND own.pid IS NULL AND held.virtualtransaction = own.virtualtransaction
        AND held.pid IS NULL AND wanted.pid = ANY ($2::int[]) AND NOT wanted.granted
        AND (held.transactionid = wanted.transactionid
            OR (held.database, held.relation, 'relation') = (wanted.database, wanted.relation, wanted.locktype))
    GROUP BY gid"""
_IS_WORKING = """
    SELECT state = 'active' AND coalesce(wait_event, '') NOT IN ('ClientRead', 'ClientWrite')
    FROM pg_stat_activity WHERE pid = $1::int"""


class Watchdog:
    def __init__(self, store: Store, fate_of: Callable[[int], str | None]) -> None:
        """`fate_of` asks the publisher what has become of a transaction."""
        self._store = store
        self._connection: Connection = store.connection
        self._fate_of = fate_of
        self._last_working: dict[int, float] = {}

    def inspect(self, writers: Sequence[WriterState]) -> list[str]:
        """Describe the waits for other people's locks. Raise if a wait needs a restart."""
        ours = {writer.pid: writer for writer in writers}
        self._last_working = {pid: seen for pid, seen in self._last_working.items() if pid in ours}
        waits = []
        for pid, writer in ours.items():
            since = writer.waiting_since
            if since is None or time.monotonic() - since < SUSPICIOUS_AFTER_S:
                continue
            blockers = dict(self._connection.rows(_BLOCKERS, pid))
            if involved := [ours[blocker] for blocker in blockers if blocker in ours and blocker != pid]:
                without = {other.xid or Feature.SEVERAL_WRITERS for other in involved} | {writer.xid} - {0}
                reason = f"Deadlock: {writer.purpose} waits for a lock that {involved[0].purpose} holds."
                raise RestartNeeded(reason, without)
            if 0 in blockers:
                self._end_prepared_blockers(pid, [*blockers])
            if blockers:
                names = (
                    f"pid {other} ({name})" if other else "a prepared transaction" for other, name in blockers.items()
                )
                waits.append(f"{writer.purpose} waits for a lock held by {', '.join(names).replace(' ()', '')}")
            self._check_link(pid, since)
        return waits

    def _end_prepared_blockers(self, pid: int, between: list[int]) -> None:
        """The end of a prepared transaction comes later in the stream than the writer that waits for it."""
        blocking = dict(self._connection.rows(_PREPARED_BLOCKERS, pid, [pid, *between]))  # whether directly
        for xid, gid in self._store.prepared_gids().items():
            fate = self._fate_of(xid) if gid in blocking else None
            if fate == "aborted":
                self._connection.run(f"ROLLBACK PREPARED {literal(gid)}")
            elif fate == "committed" and blocking[gid]:
                raise RefusedError(
                    "A transaction collides on the target with an earlier prepared one, which the publisher has since "
                    f"committed. To go on to the conflict, run on the target: COMMIT PREPARED {literal(gid)};"
                )

    def _check_link(self, pid: int, since: float) -> None:
        now = time.monotonic()
        if self._connection.value(_IS_WORKING, pid):
            self._last_working[pid] = now
        elif now - max(since, self._last_working.get(pid, since)) > SILENCE_LIMIT_S:
            raise TransientError(f"A connection to the target has been silent for {SILENCE_LIMIT_S:.0f} s.")
