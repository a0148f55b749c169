"""One connection's worth of replication: the reader, the writers, and what lies between them.

A stream never repairs itself. Recovery has one form: close it, which rolls back every writer and drops all that was
read, and open a new one from the stored position.
"""

from __future__ import annotations

import secrets
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

import psycopg

from walbeam.errors import PrerequisiteError, RestartNeeded, TransientError
from walbeam.io.backlog import Backlog
from walbeam.io.postgres.catalog import TableName
from walbeam.io.postgres.connections import SILENCE_LIMIT_S, Connection, Interrupted, connect, describe, is_transient
from walbeam.io.source import slots
from walbeam.io.source.dialer import Dialer
from walbeam.io.source.pgoutput_options import PgoutputOptions
from walbeam.io.source.publications import PublishedTable, base_types
from walbeam.io.source.reader import Reader
from walbeam.io.source.sql_decoding import LEAST_BACKLOG, allows_bulk, is_worth_a_restart, open_bulk
from walbeam.io.state.store import StoredSubscription
from walbeam.io.target.applier import Applier
from walbeam.io.target.relations import Mappings, Subscribed
from walbeam.io.target.writer import Destination
from walbeam.options import Origin, RunOptions, Streaming, Subscription
from walbeam.protocol.cutter import RunCutter
from walbeam.protocol.lsn import END_OF_LOG
from walbeam.protocol.routing import Router

_BULK_INTERVAL_S = 60.0


@dataclass(frozen=True)
class Restrictions:
    """What earlier streams have found that this one must do without."""

    spill_xids: frozenset[int] = frozenset()
    binary: bool = True
    streaming: bool = True
    several_writers: bool = True
    bulk: bool = True
    merging: bool = True  # of prepared transactions with their decisions

    def after(self, restart: RestartNeeded) -> Restrictions:
        return Restrictions(
            self.spill_xids | restart.spill_xids,
            self.binary and restart.binary,
            self.streaming and restart.streaming,
            self.several_writers and restart.several_writers,
            self.bulk and restart.bulk,
            self.merging and restart.merging,
        )

    def relaxed(self) -> Restrictions:
        """Without those whose cause passes."""
        return Restrictions(self.spill_xids, self.binary)


@dataclass(frozen=True)
class StreamPlan:
    subscription: Subscription
    options: RunOptions
    stored: StoredSubscription
    owner: int
    slot: str
    position: int
    subscribed: dict[int, Subscribed]
    published: list[PublishedTable]
    rename: Callable[[TableName], TableName]
    spill_folder: str
    streaming: Streaming = Streaming.OFF
    allow_binary: bool = True
    two_phase: bool = False
    prepared: frozenset[int] = frozenset()
    marked: frozenset[int] = frozenset()
    restrictions: Restrictions = field(default_factory=Restrictions)
    way_out: str = slots.START_OVER  # if the slot cannot be trusted


class Stream:
    def __init__(self, plan: StreamPlan, dialer: Dialer) -> None:
        self.plan = plan
        self.spill_prefix = f"{plan.spill_folder}/{secrets.token_hex(6)}"
        self.confirm_limit = END_OF_LOG
        self.writers = (plan.options.writers or 1) if plan.restrictions.several_writers else 1
        self.backlog = Backlog(self.writers)
        self.backends: list[int] = []  # on the target; known once the stream is closed
        self._failure: BaseException | None = None
        self._read_error: BaseException | None = None  # later in the stream than any failure
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._read, name=f"reader of {plan.slot}", daemon=True)
        with ExitStack() as resources:
            self._open(resources, dialer)
            self._resources = resources.pop_all()

    def _open(self, resources: ExitStack, dialer: Dialer) -> None:
        plan, subscription, options = self.plan, self.plan.subscription, self.plan.options
        source = dialer.take(plan.slot, replication=True)
        resources.callback(source.close)
        catalog = connect(subscription.target, "target", "catalog", patience_s=SILENCE_LIMIT_S)
        resources.callback(catalog.close)
        binary = plan.allow_binary and plan.restrictions.binary
        mappings = Mappings(catalog, plan.subscribed, plan.published, base_types(source), plan.rename, binary)
        self.binary = mappings.binary
        destination = Destination(
            subscription.target, subscription.name, plan.slot, plan.owner, mappings, options.action_for
        )
        workers = options.max_parallel_workers
        prepared = {*plan.prepared, *plan.marked}
        self.applier = Applier(destination, plan.position, self.writers, workers, prepared, self.fail)
        free_writers = list(reversed(range(workers)))
        self.router = Router(plan.streaming, free_writers, options.spill_after, plan.restrictions.spill_xids)
        self.router.is_lagging = self.backlog.is_lagging
        log_end = slots.current_lsn(source)
        self.cutter = RunCutter(
            *(mappings.resolve, self.router, plan.position, plan.stored.skip_lsn or 0, plan.prepared),
            marked=dict.fromkeys(plan.marked, log_end),
            merging=plan.restrictions.merging,
        )
        request = PgoutputOptions(
            *(source.info.server_version, plan.slot, plan.stored.publications),
            binary=mappings.binary,
            streaming=plan.streaming,
            two_phase=plan.two_phase,
            origin=Origin(plan.stored.origin),
        )
        self.reader = Reader(source, request, self.cutter, self.backlog, lambda: min(self.position, self.confirm_limit))
        resources.callback(self.reader.close)
        try:
            self._allows_bulk = plan.restrictions.bulk and allows_bulk(source, request)
            is_behind = self._allows_bulk and log_end - plan.position >= LEAST_BACKLOG
            self._next_bulk_at = time.monotonic() + _BULK_INTERVAL_S * is_behind
            self.reader.start(open_bulk(dialer, request, plan.position, log_end) if is_behind else None)
        except psycopg.Error as error:
            raise error if is_transient(error) else self._explain(error) from None

    def _explain(self, error: psycopg.Error) -> PrerequisiteError:
        return PrerequisiteError(
            f"The publisher cannot send from {self.plan.slot}: {describe(error)}. {self.plan.way_out}"
        )

    @property
    def position(self) -> int:
        """Durable on the target."""
        return self.applier.position

    def is_outrun(self, source: Connection) -> bool:
        """Whether the walsender holds the target back, so that a new stream would gain by reading through SQL."""
        if not (self._allows_bulk and time.monotonic() >= self._next_bulk_at and self.reader.waits_for_small_rows):
            return False
        return is_worth_a_restart(source, self.plan.slot, self.cutter.position, self.reader.halt_lsn)

    def start(self) -> None:
        self.applier.start()
        self._thread.start()

    def halt_at(self, lsn: int, final: bool = True) -> None:
        """Apply all transactions that finish below `lsn`, and none after. If `final`, the stream ends there."""
        reader = self.reader
        if (reader.halt_lsn, reader.halt_is_final) != (lsn, final):
            reader.halt_is_final = False
            reader.halt_lsn = lsn
            reader.halt_is_final = final
            reader.nudge()

    def halt_when_clear(self) -> None:
        """End the stream at the first position that no prepared transaction spans."""
        self.reader.halt_when_clear = True
        self.reader.nudge()

    def fail(self, error: BaseException) -> None:
        """End the stream now. Any thread may call this, and the first cause counts."""
        self._failure = self._failure or error
        self.applier.stop()
        self.reader.stop.set()
        self.reader.nudge()
        self.backlog.close(discard=True)

    def finish(self) -> None:
        """Wait for the writers to apply what they have been given, then raise what ended the stream, if anything."""
        with suppress(Interrupted):
            self.applier.drain()
        if error := self._failure or self._read_error:
            raise error

    def close(self) -> None:
        self.fail(Interrupted("stopped"))
        self.backends = self.applier.close()
        self._closing.set()
        if self._thread.ident:
            self._thread.join()
        self._resources.close()

    def _read(self) -> None:
        try:
            self.reader.read()
        except BaseException as error:
            if is_transient(error) or isinstance(error, RestartNeeded):
                self.fail(error)
            elif isinstance(error, psycopg.Error):
                self._read_error = self._explain(error)
            else:  # all that came before it is still applied
                self._read_error = error
        self.backlog.close()
        with suppress(TransientError, psycopg.Error):  # the writers may need longer than the sender's timeout
            while not self._closing.wait(0.2):
                self.reader.send_feedback()
