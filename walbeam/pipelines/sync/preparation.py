"""Does ahead of the cutover what `--copy-schema` can, once all tables are ready, so that the downtime stays short.

It runs on a thread of its own, once for a subscription. The cutover repeats each part for what has changed since.
"""

from __future__ import annotations

import logging
import threading
from contextlib import closing

import psycopg

from walbeam.errors import WalbeamError
from walbeam.io.postgres.advisory_locks import holding_lock
from walbeam.io.postgres.connections import connect, describe
from walbeam.io.schema.derived import analyze, tables_in
from walbeam.io.schema.large_objects import large_object_stamps, move_large_objects
from walbeam.io.schema.remainder import Remainder
from walbeam.io.source.publications import published_tables
from walbeam.io.state import lock_ids
from walbeam.io.state.lease import enlist
from walbeam.io.state.moved import Kind, Stamps, load_moved, record_moved
from walbeam.io.state.store import Store
from walbeam.io.state.stored_settings import read_settings
from walbeam.pipelines.context import Context

log = logging.getLogger(__name__)


class Preparation:
    def __init__(self, context: Context) -> None:
        self._is_wanted = bool(context.options.copy_schema) and not load_moved(context.store, Kind.PREPARED)
        self._context = context
        self._thread: threading.Thread | None = None
        self._stop = threading.Event()

    def attend(self, is_due: bool) -> None:
        if self._is_wanted and is_due and not self._thread:
            self._thread = threading.Thread(target=self._run, name="preparation", daemon=True)
            self._thread.start()

    def wait(self, stop: threading.Event) -> None:
        """Until the work that has begun is done, or `stop` is set."""
        while self._thread and self._thread.is_alive() and not stop.is_set():
            self._thread.join(timeout=0.1)

    def close(self) -> None:
        self._stop.set()
        if self._thread:
            self._thread.join(timeout=2)

    def _run(self) -> None:
        """A failure never stops the stream. The next `walbeam run` tries again, and so does the cutover."""
        subscription = self._context.subscription
        try:
            with closing(connect(subscription.target, "target", "schema", stop=self._stop)) as target:
                enlist(target, subscription.name)
                self._prepare(Store(target, subscription.name))
        except (WalbeamError, psycopg.Error) as error:
            if not self._stop.is_set():
                log.warning("Left some work to the cutover: %s.", describe(error).rstrip("."))

    def _prepare(self, store: Store) -> None:
        dsn, settings = self._context.subscription.source, read_settings(store)
        with closing(connect(dsn, "publisher", "schema", stop=self._stop)) as source:
            published = published_tables(source, store.subscription().publications)
            with closing(Remainder(dsn, store, published, self._stop)) as remainder:
                # Where the stream follows schema changes, it must be the one to create what is new.
                if not settings.follow_ddl and (count := remainder.create(on_existing_tables=False)):
                    log.info("Created the objects that no table needs: %d.", count)
            analyze(store.connection, tables_in(remainder.scope, settings))
            if not settings.step:
                with holding_lock(store.connection, lock_ids.CONTENTS_MOVE):
                    stamps = large_object_stamps(source, remainder.scope)
                    if count := move_large_objects(source, store, remainder.privileges, stamps).copied:
                        log.info("Copied large objects: %d.", count)
        record_moved(store, Kind.PREPARED, {"": Stamps()})
