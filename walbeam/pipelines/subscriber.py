"""Runs a subscription: connects, subscribes or resumes, supervises, and connects again when a server has been away."""

from __future__ import annotations

import threading
from contextlib import ExitStack, closing, suppress

import psycopg
import tenacity

from walbeam.errors import PrerequisiteError, WalbeamError
from walbeam.io import slots, spill
from walbeam.io.connections import SILENCE_LIMIT_S, Interrupted, connect, describe, is_transient
from walbeam.io.lease import Lease
from walbeam.io.store import Store
from walbeam.options import RunOptions, Subscription
from walbeam.pipelines.context import Context, log_retry
from walbeam.pipelines.subscribe import resume, subscribe
from walbeam.pipelines.supervisor import Supervisor
from walbeam.protocol.lsn import parse_lsn
from walbeam.runners import Engine, open_engine

__all__ = ["Subscriber", "open_engine"]

_ATTEMPTS_WITH_UNTIL = 30  # about two minutes


def _log_attempt(state: tenacity.RetryCallState) -> None:
    if error := state.outcome and state.outcome.exception():
        log_retry(error, state.upcoming_sleep)


class Subscriber:
    def __init__(self, subscription: Subscription, options: RunOptions, engine: Engine) -> None:
        self._subscription = subscription
        self._options = options
        self._engine = engine
        self._stop = threading.Event()
        self._wake = threading.Event()
        self._has_connected = False
        self._until_now = (options.until or "").strip().lower() == "now"
        self._until = None if options.until is None or self._until_now else parse_lsn(options.until)

    def run(self) -> None:
        """Return once `until` is reached or `stop` is called."""
        attempts = tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda error: self._has_connected and is_transient(error)),
            wait=tenacity.wait_exponential(0.25, max=5),
            stop=self._gives_up,
            sleep=tenacity.sleep_using_event(self._stop),
            before_sleep=_log_attempt,
            reraise=True,
        )
        try:
            attempts(self._run_connected)
        except (WalbeamError, psycopg.Error) as error:
            if self._stop.is_set() and is_transient(error):
                return
            if isinstance(error, psycopg.errors.InsufficientPrivilege):
                raise PrerequisiteError(f"{describe(error)}. `walbeam check` lists the grants.") from None
            if isinstance(error, psycopg.Error):
                raise WalbeamError(describe(error)) from error
            raise

    def stop(self) -> None:
        """May be called from any thread, and from a signal handler."""
        self._stop.set()
        self._wake.set()

    def _gives_up(self, state: tenacity.RetryCallState) -> bool:
        return self._stop.is_set() or (self._options.until is not None and state.attempt_number >= _ATTEMPTS_WITH_UNTIL)

    def _run_connected(self) -> None:
        subscription, options = self._subscription, self._options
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
            if self._until_now and self._until is None:
                self._until = slots.now_lsn(source)
            lease = resources.enter_context(closing(Lease(subscription.target, subscription.name, self._stop)))
            root = spill.spill_root(options.spill_dir)
            spill.check_root(root)
            self._engine.check_shared(root)
            export = None
            if store.find() and store.progress():
                resume(subscription, options, source, store)
            else:
                export = subscribe(subscription, options, source, store, lambda name: name, self._stop)
                resources.callback(export.connection.close)
            self._has_connected = True
            store.take_progress(lease.owner)
            folder = self._fresh_spill_folder(store, root)
            resources.callback(spill.remove_folder, folder)
            stored = store.subscription()
            context = Context(
                subscription, options, self._engine, source, store, lease.owner, stored, folder, self._wake
            )
            resources.callback(lambda: context.source.close())
            try:
                Supervisor(context, lease, export, self._until).run(self._stop)
            except Exception as error:
                with suppress(WalbeamError, psycopg.Error):
                    store.note_error(error)
                raise

    @staticmethod
    def _fresh_spill_folder(store: Store, root: str) -> str:
        """Also removes what a crash has left. Each process has a folder of its own, so one that wakes late harms none."""
        if earlier := store.subscription().spill_dir:
            spill.remove_folder(earlier)
        folder = spill.new_folder_name(root, store.name)
        store.update(spill_dir=folder)
        spill.create_folder(folder)
        return folder
