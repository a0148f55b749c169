"""Runs a subscription: connects, subscribes or resumes, supervises, and connects again when a server has been away."""

from __future__ import annotations

import threading
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from typing import TYPE_CHECKING, Literal, cast

import psycopg
import tenacity

from walbeam.errors import PrerequisiteError, WalbeamError
from walbeam.io import spill
from walbeam.io.changelog.directory import LogDirectory
from walbeam.io.postgres.connections import SILENCE_LIMIT_S, Interrupted, connect, describe, is_transient
from walbeam.io.prerequisites.room import fit_to_room
from walbeam.io.source import slots
from walbeam.io.source.slot_keeper import keep_slots
from walbeam.io.state.lease import Lease
from walbeam.io.state.presence import Presence
from walbeam.io.state.store import Store
from walbeam.io.state.stored_settings import StoredSettings, parse_table_map
from walbeam.options import RunOptions, Subscription
from walbeam.pipelines.context import Context
from walbeam.pipelines.retries import Retries
from walbeam.pipelines.run.stored_settings import for_first_run, for_later_run, without_merging
from walbeam.pipelines.run.subscribe import resume, subscribe
from walbeam.pipelines.run.supervisor import Supervisor
from walbeam.protocol.lsn import parse_lsn
from walbeam.runners import Engine, open_engine

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

    from walbeam.transforms.step import Step
    from walbeam.transforms.wiring import Wiring

__all__ = ["Subscriber", "open_engine"]

_ATTEMPTS_WITH_UNTIL = 30  # about two minutes
_LONGEST_DELAY_S = 5.0
_STEADY_S = 10.0  # a connection that lasts this long ends a series of failures, as progress does


def _checked_name(step: Step) -> str:
    import apache_beam as beam

    name: str = getattr(step, "__name__", type(step).__name__)
    try:
        beam.Map(step)
    except (TypeError, RuntimeError) as error:
        raise PrerequisiteError(
            f"The step {name} must be a function that can be pickled: {describe(error)}. Create connections and locks "
            "inside it."
        ) from None
    return name


def _open(runner: str | SparkSession | Engine) -> AbstractContextManager[Engine]:
    if isinstance(runner, str):
        return open_engine(runner.strip().lower())
    if hasattr(runner, "check_shared"):
        return nullcontext(cast(Engine, runner))
    if hasattr(runner, "createDataFrame"):
        return open_engine("spark", session=runner)
    raise PrerequisiteError(f'The runner must be "direct", "spark" or a SparkSession, not a {type(runner).__name__}.')


class Subscriber:
    """Does what `walbeam run` does.

    `runner` is "direct", "spark", or a SparkSession or an engine, which is left running. `step` changes rows on their
    way. `table_map` gives schemas or tables other names on the target. `wiring` builds each stream's pipeline.
    """

    def __init__(
        self,
        subscription: Subscription,
        options: RunOptions | None = None,
        runner: Literal["direct", "spark"] | SparkSession | Engine = "direct",
        *,
        step: Step | None = None,
        table_map: Mapping[str, str] | None = None,
        wiring: Wiring | None = None,
    ) -> None:
        self._subscription = subscription
        self._options = options = options or RunOptions()
        self._runner = runner
        self._engine: Engine | None = None  # while it runs
        self._step = step
        self._wiring = wiring
        self._wanted = StoredSettings(
            None if step is None else _checked_name(step),
            parse_table_map(table_map or {}),
            None if options.change_log is None else str(LogDirectory(options.change_log).root),
            copy_schema=options.copy_schema,
            no_owner=options.no_owner,
            follow_ddl=options.follow_ddl,
        )
        self._stop = threading.Event()
        self._disconnect = threading.Event()  # ends the present connection's work
        self._wake = threading.Event()
        self._presence = Presence(subscription)
        self._has_connected = False
        self._lasting = ExitStack()  # what outlasts a connection
        self._retries = Retries(_LONGEST_DELAY_S)
        self._position = 0  # at the last connecting
        self._until: int | None = None

    def run(self) -> None:
        """Return once `until` is reached or `stop` is called. Raise WalbeamError at what a retry cannot mend."""
        until = self._options.until
        self._until = None if until is None or until == "now" else parse_lsn(until)
        self._has_connected = False
        self._retries.forget(self)
        attempts = tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda error: self._has_connected and is_transient(error)),
            wait=self._note_failure,
            stop=self._gives_up,
            sleep=tenacity.sleep_using_event(self._stop),
            reraise=True,
        )
        try:
            with _open(self._runner) as self._engine, closing(self._presence), self._lasting:
                attempts(self._run_connected, self._engine)
        except (WalbeamError, psycopg.Error) as error:
            if self._stop.is_set() and is_transient(error):
                return
            if isinstance(error, psycopg.errors.InsufficientPrivilege):
                raise PrerequisiteError(f"{describe(error)}. `walbeam check` lists the grants.") from None
            if isinstance(error, psycopg.Error):
                raise WalbeamError(describe(error)) from error
            raise
        finally:
            self._engine = None

    def stop(self) -> None:
        """Final, and safe from any thread. It takes locks, so a signal handler should start a thread for it."""
        self._stop.set()
        self._end_connection()
        if engine := self._engine:
            engine.interrupt()

    def _end_connection(self) -> None:
        self._disconnect.set()
        self._wake.set()

    def _note_failure(self, state: tenacity.RetryCallState) -> float:
        """Give the delay until the next attempt."""
        error = state.outcome.exception() if state.outcome else None
        if error is None or self._gives_up(state):
            return 0.0
        self._presence.show(error)
        return self._retries.note_failure(error, self)

    def _gives_up(self, _: tenacity.RetryCallState) -> bool:
        is_limited = self._options.until is not None
        return self._stop.is_set() or (is_limited and self._retries.failures(self) >= _ATTEMPTS_WITH_UNTIL)

    def _run_connected(self, engine: Engine) -> None:
        subscription, options = self._subscription, self._options
        self._disconnect.clear()
        if self._stop.is_set():
            raise Interrupted("stopped")
        with ExitStack() as resources:
            source = resources.enter_context(
                closing(connect(subscription.source, "publisher", "control", patience_s=SILENCE_LIMIT_S))
            )
            target = resources.enter_context(
                closing(connect(subscription.target, "target", "control", patience_s=SILENCE_LIMIT_S))
            )
            store = Store(target, subscription.name)
            if options.until == "now" and self._until is None:
                self._until = slots.now_lsn(source)
            lease = resources.enter_context(closing(Lease(subscription.target, subscription.name, self._stop)))
            self._presence.close()
            root = spill.spill_root(options.spill_dir)
            spill.check_root(root)
            engine.check_shared(root)
            export = None
            if store.find() and store.progress():
                settings = for_later_run(self._wanted, store)
                options = settings.complete(options)
                replication = connect(
                    subscription.source, "publisher", store.name, replication=True, patience_s=SILENCE_LIMIT_S
                )
                with closing(replication):
                    resume(subscription, options, source, replication, store)
            elif self._has_connected:
                raise PrerequisiteError(
                    f"The subscription {store.name} has been dropped while this run waited, or --target now leads to "
                    "another database. Run again to subscribe anew."
                )
            else:
                settings = for_first_run(self._wanted, store)
                options = settings.complete(options)
                rename, as_json = without_merging(settings), settings.as_json()
                export = subscribe(subscription, options, source, store, rename, self._stop, as_json)
                resources.callback(export.connection.close)
            if not self._has_connected:
                self._lasting.enter_context(keep_slots(subscription, source.info.server_version))
            self._has_connected = True
            store.take_progress(lease.owner)
            folder = self._fresh_spill_folder(store, root)
            resources.callback(spill.remove_folder, folder)
            stored, options = store.subscription(), fit_to_room(target, store.name, options)
            context = Context(subscription, options, engine, source, store, lease.owner, stored, folder, self._wake)
            resources.callback(lambda: context.source.close())
            context.rename, context.wiring = without_merging(settings), self._wiring
            started, position = time.monotonic(), store.position()
            try:
                with self._row_work(context, settings.change_log):
                    Supervisor(context, lease, export, self._until).run(self._disconnect)
            except Exception as error:
                if position != self._position or time.monotonic() - started > _STEADY_S:
                    self._retries.forget(self)
                    self._position = position
                with suppress(WalbeamError, psycopg.Error):
                    store.note_error(error)
                raise

    def _row_work(self, context: Context, change_log: str | None) -> AbstractContextManager[None]:
        """Set up the step and the change log, and give what writes the log's files while it is entered."""
        if not (self._step or change_log):
            return nullcontext()
        from walbeam.pipelines.run.change_log import export_changes
        from walbeam.transforms.copy_rows import RowWork

        directory = LogDirectory(change_log) if change_log else None
        context.rewrite = RowWork(self._step, directory)
        return export_changes(context, directory, self._stop, self._end_connection) if directory else nullcontext()

    @staticmethod
    def _fresh_spill_folder(store: Store, root: str) -> str:
        """Also removes what a crash has left. Each process has its own folder, so one that wakes late harms none."""
        if earlier := store.subscription().spill_dir:
            spill.remove_folder(earlier)
        folder = spill.new_folder_name(root, store.name)
        store.update(spill_dir=folder)
        spill.create_folder(folder)
        return folder
