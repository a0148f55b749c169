"""One connection's worth of replication: the reader, the writers, and what lies between them.

A stream never repairs itself. Recovery has one form: close it, which rolls back every writer and drops all that was
read, and open a new one from the stored position. To end it without losing applied work, give it a final halt.
"""

from __future__ import annotations

import secrets
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial

import psycopg

from walbeam.errors import Feature, PrerequisiteError, RestartNeeded, TransientError
from walbeam.io.backlog import Backlog
from walbeam.io.ddl.changes import Following
from walbeam.io.ddl.follow import SchemaFollower
from walbeam.io.ddl.writing import FollowingMappings, FollowingWriter
from walbeam.io.postgres.catalog import TableName
from walbeam.io.postgres.connections import SILENCE_LIMIT_S, Connection, Interrupted, connect, describe, is_transient
from walbeam.io.postgres.declared_types import DeclaredType, declared_type
from walbeam.io.source import slots, sql_decoding
from walbeam.io.source.pgoutput_options import PgoutputOptions
from walbeam.io.source.publications import PublishedTable, base_types
from walbeam.io.source.reader import Halt, Reader
from walbeam.io.state.progress import ProgressRow
from walbeam.io.state.store import StoredSubscription
from walbeam.io.target.applier import Applier
from walbeam.io.target.relations import Mappings, Subscribed
from walbeam.io.target.writer import Destination
from walbeam.options import Origin, RunOptions, Streaming, Subscription
from walbeam.protocol.batches import Batch
from walbeam.protocol.cutter import RunCutter
from walbeam.protocol.lsn import END_OF_LOG
from walbeam.protocol.runs import Run
from walbeam.protocol.streamed import StreamedTransactions

_SQL_DECODING_INTERVAL_S = 60.0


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
    replan: Callable[[Run], Batch]
    encoding: str
    streaming: Streaming = Streaming.OFF
    two_phase: bool = False
    prepared: frozenset[int] = frozenset()
    marked: frozenset[int] = frozenset()
    without: frozenset[Feature | int] = frozenset()  # as in `RestartNeeded`
    following: Following | None = None  # of schema changes
    way_out: str = slots.START_OVER  # if the slot cannot be trusted


class Stream:
    def __init__(self, plan: StreamPlan) -> None:
        self.plan = plan
        self.spill_prefix = f"{plan.spill_folder}/{secrets.token_hex(6)}"
        self.confirm_limit = END_OF_LOG
        self.writers = (plan.options.writers or 1) if Feature.SEVERAL_WRITERS not in plan.without else 1
        self.backlog = Backlog(self.writers)
        self._failure: BaseException | None = None
        self._read_error: BaseException | None = None  # later in the stream than any failure
        self._closing = threading.Event()
        self._closer = threading.Lock()
        self._thread = threading.Thread(target=self._read, name=f"reader of {plan.slot}", daemon=True)
        with ExitStack() as resources:
            self._open(resources)
            self._resources = resources.pop_all()

    def _open(self, resources: ExitStack) -> None:
        plan, subscription, options = self.plan, self.plan.subscription, self.plan.options
        connect_source = partial(connect, subscription.source, "publisher", patience_s=SILENCE_LIMIT_S)
        source = resources.enter_context(closing(connect_source(plan.slot, replication=True)))
        source.use_encoding(plan.encoding)
        self.application_name = source.info.parameter_status("application_name") or ""
        catalog = connect(subscription.target, "target", "catalog", patience_s=SILENCE_LIMIT_S)
        resources.callback(catalog.close)
        binary = Feature.BINARY not in plan.without

        def publishers_type(oid: int, modifier: int) -> DeclaredType | None:
            with closing(connect_source("catalog")) as connection:
                return declared_type(connection, oid, modifier)

        tables = (plan.subscribed, plan.published, base_types(source), plan.rename)
        arguments = (catalog, *tables, binary, subscription.name, publishers_type)
        is_main = plan.slot == subscription.name
        following = plan.following and FollowingMappings(SchemaFollower(plan.following, is_main), *arguments)
        mappings = following or Mappings(*arguments)
        self.binary = mappings.binary

        progress = ProgressRow(subscription.name, plan.slot, plan.owner)
        destination = Destination(
            subscription.target, progress, mappings, options.action_for, plan.replan, plan.encoding
        )
        workers, prepared = options.max_parallel_workers, {*plan.prepared, *plan.marked}
        self.applier = Applier(destination, plan.position, self.writers, workers, prepared, self.fail)
        refused_xids = frozenset(xid for xid in plan.without if isinstance(xid, int))
        self.transactions = StreamedTransactions(
            plan.streaming, workers, options.spill_after, refused_xids, self.backlog.is_lagging
        )
        log_end = slots.current_lsn(source)
        self.cutter = RunCutter(
            *(mappings.resolve, self.transactions, plan.position, plan.stored.skip_lsn or 0, plan.prepared),
            marked=dict.fromkeys(plan.marked, log_end),
            encoding=plan.encoding,
            merging=Feature.MERGED_PREPARES not in plan.without,
        )
        if following:
            self.applier.make_writer = partial(FollowingWriter, following)
        if following and plan.following and is_main:
            self.cutter.schema_key, self.cutter.announce = plan.following.key, following.announce
        pgoutput = PgoutputOptions(
            *(source.info.server_version, plan.slot, plan.stored.publications),
            binary=mappings.binary,
            streaming=plan.streaming,
            two_phase=plan.two_phase,
            origin=Origin(plan.stored.origin),
            messages=self.cutter.schema_key is not None,
            encoding=plan.encoding,
        )
        self.reader = Reader(
            source, pgoutput, self.cutter, self.backlog, lambda: min(self.position, self.confirm_limit)
        )
        resources.callback(self.reader.close)
        try:
            self._may_use_sql = Feature.SQL_DECODING not in plan.without and sql_decoding.is_possible(source, pgoutput)
            self._next_sql_at, decoder = 0.0, None
            if self._may_use_sql and log_end - plan.position >= sql_decoding.LEAST_BACKLOG:
                self._next_sql_at = time.monotonic() + _SQL_DECODING_INTERVAL_S
                folder = None if "://" in plan.spill_folder else plan.spill_folder
                decoder = sql_decoding.open_decoder(partial(connect_source, "backlog"), pgoutput, plan.position, folder)
            self.reader.start(decoder)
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
        if not (self._may_use_sql and time.monotonic() >= self._next_sql_at and self.reader.waits_for_small_rows):
            return False
        return sql_decoding.is_worth_a_restart(source, self.plan.slot, self.cutter.position, self.reader.halt.lsn)

    def start(self) -> None:
        self.applier.start()
        self._thread.start()

    def halt_at(self, halt: Halt) -> None:
        if self.reader.halt != halt:
            self.reader.halt = halt
            self.reader.nudge()

    def note_applied(self, run: Run) -> None:
        self.transactions.note_applied(run)
        self.backlog.finish(run)
        if self.reader.is_awaited.is_set():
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

    def close(self) -> list[int]:
        """Give the writers' backends on the target. Any thread may call this, any number of times."""
        self.fail(Interrupted("stopped"))
        with self._closer:
            backends = self.applier.close()
            self._closing.set()
            if self._thread.ident:
                self._thread.join()
            self._resources.close()
        return backends

    def _read(self) -> None:
        try:
            self.reader.read()
        except BaseException as error:
            if is_transient(error):
                self.fail(error)
            elif isinstance(error, psycopg.errors.InternalError_) and self.plan.streaming is not Streaming.OFF:
                # Such as at DDL in a streamed subtransaction that is rolled back. Once committed, it decodes well.
                self._read_error = RestartNeeded(f"The publisher says: {describe(error)}.", {Feature.STREAMING})
            elif isinstance(error, psycopg.Error):
                self._read_error = self._explain(error)
            else:  # all that came before it is still applied
                self._read_error = error
        self.backlog.close()
        with suppress(TransientError, psycopg.Error):  # the writers may need longer than the sender's timeout
            while not self._closing.wait(0.005 if self.reader.is_awaited.is_set() else 0.2):
                self.reader.send_feedback()
