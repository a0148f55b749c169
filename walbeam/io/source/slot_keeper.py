"""Keeps a subscription's slots from looking abandoned while no stream reads them.

That is so during a first copy, while a backlog is read through SQL, and while the target is away. A publisher with
`idle_replication_slot_timeout` would invalidate them.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager

import psycopg

from walbeam.errors import WalbeamError
from walbeam.io.postgres.connections import SILENCE_LIMIT_S, connect
from walbeam.io.source import slots
from walbeam.io.state.store import sync_slot_name
from walbeam.options import Subscription

log = logging.getLogger(__name__)

_FIRST_INTERVAL_S, _LONGEST_INTERVAL_S = 1.0, 10.0
_TRACKS_IDLE_SLOTS = 170000
_TIMEOUT = "SELECT extract(epoch FROM current_setting('idle_replication_slot_timeout', true)::interval)::float8"
_IDLE = """
    SELECT slot_name FROM pg_replication_slots WHERE slot_name = ANY ($1::name[]) AND database = current_database()
        AND NOT active AND invalidation_reason IS NULL AND inactive_since < now() - make_interval(secs => $2)"""
# This takes the slot, reads one record and leaves it as it was.
_TOUCH = """
    SELECT FROM pg_logical_slot_peek_binary_changes($1, '0/1', 1, 'proto_version', '1', 'publication_names', 'none')"""


@contextmanager
def keep_slots(subscription: Subscription, server_version: int) -> Iterator[None]:
    stop = threading.Event()
    if server_version >= _TRACKS_IDLE_SLOTS:
        threading.Thread(target=_keep, args=(subscription, stop), name="slot keeper", daemon=True).start()
    try:
        yield
    finally:
        stop.set()


def _keep(subscription: Subscription, stop: threading.Event) -> None:
    interval, names = _FIRST_INTERVAL_S, [subscription.name, sync_slot_name(subscription.name)]
    while not stop.wait(interval):
        try:  # each time anew, since a smart shutdown waits for open connections
            source = connect(subscription.source, "publisher", "slot keeper", patience_s=SILENCE_LIMIT_S, stop=stop)
            with closing(source):
                interval = min(_LONGEST_INTERVAL_S, (source.value(_TIMEOUT) or float("inf")) / 4)
                for (name,) in source.rows(_IDLE, names, interval / 2):
                    with slots.acquiring(name):
                        source.run(_TOUCH, name)
        except (WalbeamError, psycopg.Error):  # the supervisor reports a publisher that is away
            log.debug("Could not look at the slots:", exc_info=True)
