"""Finds all that a subscription lacks on both servers, before its first run or after. Changes nothing."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

import psycopg

from walbeam.errors import WalbeamError
from walbeam.io import prerequisites
from walbeam.io.ddl import capture
from walbeam.io.postgres.connections import SILENCE_LIMIT_S, Connection, Side, connect, describe, literal
from walbeam.io.prerequisites import Problem
from walbeam.io.prerequisites.problem import role_of
from walbeam.io.prerequisites.schema_changes import schema_change_problems
from walbeam.io.source import slots
from walbeam.io.source.chunks import TEMPORARY_FILE_CAP, cap_temporary_files
from walbeam.io.source.publications import PublishedTable, find_publications, published_tables
from walbeam.io.state.followed_objects import CAPTURE
from walbeam.io.state.lease import is_running
from walbeam.io.state.pause_request import POLL_S, PauseRequest
from walbeam.io.state.store import Store, StoredSubscription
from walbeam.io.state.stored_settings import StoredSettings
from walbeam.io.verify.drift import find_drift
from walbeam.options import RunOptions, Subscription, unquote
from walbeam.pipelines.follow.advice import subscribed_table_problems
from walbeam.pipelines.run.subscribe import check_publisher
from walbeam.pipelines.sync.membership import describe_gaps
from walbeam.pipelines.sync.schema_watch import has_same_tables
from walbeam.protocol.lsn import END_OF_LOG

_RETRY_PATIENCE_S = 5.0


def find_problems(subscription: Subscription, options: RunOptions) -> list[Problem]:
    inspection = _Inspection(subscription, options)
    with ExitStack() as resources:
        inspection.run(resources)
    return list(dict.fromkeys(inspection.problems))


def _speed_problems(source: Connection) -> Iterator[Problem]:
    if not cap_temporary_files(source):
        role = role_of(source)
        grant = f"GRANT SET ON PARAMETER temp_file_limit TO {role};"
        setting = f"ALTER ROLE {role} SET temp_file_limit = {literal(TEMPORARY_FILE_CAP)};"
        cause = "A backlog is read faster through SQL, which walbeam does only under a cap on temporary files."
        fix = grant if source.info.server_version >= 150000 else setting
        yield Problem("publisher", cause, fix, fatal=False, optional=True)


class _Inspection:
    """A step that fails is one more problem, and the steps that do not depend on it go on."""

    def __init__(self, subscription: Subscription, options: RunOptions) -> None:
        self.problems: list[Problem] = []
        self._subscription = subscription
        self._options = options
        self._stored: StoredSubscription | None = None
        self._position = 0
        self._has_own_publisher = True  # otherwise the stored OIDs mean nothing there
        self._running = False  # then the slot may pass the position that was read

    def run(self, resources: ExitStack) -> None:
        source = self._connect(resources, self._subscription.source, "publisher")
        target = self._connect(resources, self._subscription.target, "target")
        if target:
            self._read_store(target)
        options, name = self._options, self._subscription.name
        if source and target:
            self.problems += prerequisites.server_problems(source, target, options)
        elif source:
            self.problems += prerequisites.publisher_problems(source, options)
        elif target:
            self.problems += prerequisites.target_problems(target, options)
        if target:
            self.problems += prerequisites.target_room_problems(target, name, options)
        if source:
            self.problems += prerequisites.publisher_room_problems(source, name, options)
            self.problems += _speed_problems(source)
            self.problems += schema_change_problems(source, options)
            self._inspect_slot(source, knows_store=target is not None)
            self._inspect_tables(source, target)

    @contextmanager
    def _step(self, side: Side) -> Iterator[None]:
        try:
            yield
        except (WalbeamError, psycopg.Error) as error:
            self.problems.append(Problem(side, describe(error)))

    def _connect(self, resources: ExitStack, dsn: str, side: Side) -> Connection | None:
        with self._step(side):
            return resources.enter_context(closing(connect(dsn, side, "check", patience_s=SILENCE_LIMIT_S)))
        return None

    def _read_store(self, target: Connection) -> None:
        store = Store(target, self._subscription.name)
        with self._step("target"):
            try:
                self._stored = store.find()
            except psycopg.errors.InsufficientPrivilege:
                return  # the target's problems name the grant
            if self._stored:
                self._running, self._position = is_running(target, store.name), store.position()
                self._options = replace(self._options, two_phase=self._options.two_phase or self._stored.two_phase)
                self._options = StoredSettings.load(self._stored.settings).complete(self._options)

    def _inspect_slot(self, source: Connection, knows_store: bool) -> None:
        name = self._subscription.name
        if knows_store and not self._stored and slots.find_slot(source, name):
            cause = f"The target knows nothing of the publisher's slot {name}. Choose another --name, or drop the slot."
            self.problems.append(Problem("publisher", cause, f"SELECT pg_drop_replication_slot({literal(name)});"))
        if any(problem.side == "publisher" and problem.fatal for problem in self.problems):
            return  # the login would only fail for the same cause
        with (
            self._step("publisher"),
            closing(connect(self._subscription.source, "publisher", "check", replication=True)) as replication,
        ):
            if self._stored and self._position:
                self._has_own_publisher = False
                check_publisher(replication, self._stored)
                self._has_own_publisher = True
                slots.check_slot(source, name, END_OF_LOG if self._running else self._position)

    def _inspect_tables(self, source: Connection, target: Connection | None) -> None:
        stored = self._stored
        wanted = self._subscription.publications or (stored and (stored.next_publications or stored.publications))
        if not wanted and target:
            self.problems.append(Problem("publisher", "No publication is named. Give --publication."))
        publications = []
        existing = {name.lower() for (name,) in source.rows("SELECT pubname FROM pg_publication")}
        for name in wanted or ():
            with self._step("publisher"):
                if unquote(name).lower() in existing:
                    publications += find_publications(source, [name])
                else:
                    self.problems += prerequisites.missing_publication_problems(source, unquote(name))
        settings = StoredSettings.load(stored.settings if stored else {})
        rename = settings.rename
        with self._step("publisher"):
            tables = published_tables(source, publications)
            if stored and target and self._has_own_publisher and existing >= set(map(str.lower, stored.publications)):
                self._inspect_subscribed_tables(source, Store(target, stored.name), tables, publications)
            else:
                self.problems += prerequisites.table_problems(
                    target, tables, self._options, rename, source, publications
                )
            if target and tables:
                self.problems += prerequisites.definition_problems(source, target, tables, self._options, settings)

    def _inspect_subscribed_tables(
        self, source: Connection, store: Store, tables: list[PublishedTable], publications: list[str]
    ) -> None:
        stored, drift = store.subscription(), find_drift(source, store)
        rename = StoredSettings.load(stored.settings).rename
        found = subscribed_table_problems(source, store, self._options, tables, publications, drift)
        # The stream brings such a target's tables up to date, and SQL that does it sooner would only be in its way.
        follows = CAPTURE in stored.settings
        self.problems += [problem for problem in found if not follows or problem.side == "publisher"]
        if follows:
            with self._step("publisher"):
                capture.require_same_triggers(source, stored.settings[CAPTURE]["stamp"])
        # These come last, since the SQL above knows the target's tables by their present names.
        self.problems += [Problem("target", each.sentence, each.sql, fatal=False) for each in drift.layout]
        self.problems += [Problem("target", f"{label}: {text}", fatal=False) for label, text in drift.unsent.items()]
        is_lagging = follows and not has_same_tables(store, tables)
        if not is_lagging and (gaps := describe_gaps(store, published_tables(source, stored.publications), rename)):
            self.problems.append(Problem("target", gaps))
        seems_well = all(problem.optional for problem in self.problems)
        if self._running and seems_well and (refusal := self._lasting_refusal(store)):
            self.problems.append(Problem("target", " ".join(refusal.splitlines())))

    def _lasting_refusal(self, store: Store) -> str | None:
        """Why the running stream is stuck, if it is. The cause may just have been mended, so it tries once more."""
        before = now = store.subscription()
        if before.refused_lsn:
            PauseRequest(self._subscription, END_OF_LOG).close()  # ends the stream's pause between two tries
        deadline = time.monotonic() + _RETRY_PATIENCE_S
        while now.refused_lsn and now.last_error_at == before.last_error_at and time.monotonic() < deadline:
            time.sleep(POLL_S)
            now = store.subscription()
        return now.last_error if now.refused_lsn else None
