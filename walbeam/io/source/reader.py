"""Drains a replication connection into the backlog, and sends feedback whether or not the target keeps up."""

from __future__ import annotations

import contextlib
import select
import socket
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import psycopg

from walbeam.errors import TransientError
from walbeam.io.backlog import Backlog
from walbeam.io.postgres.connections import Connection, Interrupted, describe
from walbeam.io.postgres.transport import CopyStream, stream_ended
from walbeam.io.source import slots
from walbeam.io.source.pace import Pace
from walbeam.io.source.pgoutput_options import PgoutputOptions
from walbeam.io.source.sql_decoding import SqlDecoder, give_up, suits
from walbeam.protocol.cells import count_changes
from walbeam.protocol.cutter import RunCutter
from walbeam.protocol.lsn import END_OF_LOG
from walbeam.protocol.messages import standby_status

SILENCE_LIMIT_S = 45.0
SHORT_DELAY_S, LONG_DELAY_S = 0.05, 0.5  # a small run waits for more while the target is busy
_POSITION_INTERVAL_S = 1.0  # each idle position costs the target a commit
_TRICKLE, _TRICKLE_INTERVAL_S = 16 << 10, 10.0
_FEEDBACK_INTERVAL_S, _LEAST_FEEDBACK_INTERVAL_S = 0.5, 0.1
_PING_AFTER_S = 5.0
_PARTING_S = 1.0
_CHUNK_POLL_S = 0.01
_SENDER_TIMEOUT = "SELECT extract(epoch FROM current_setting('wal_sender_timeout')::interval)::float8"


class Halt(NamedTuple):
    """Where to stop reading. Every transaction that finishes below `lsn` is read whole, and none after it."""

    lsn: int = END_OF_LOG
    final: bool = True  # otherwise the reader waits there for the halt to move
    clear_from: int = END_OF_LOG  # from here on, also end at the first position that no prepared transaction spans


class Reader:
    """`start`, `read` and `close` belong to one thread at a time. The supervisor sets the halt and the two events."""

    def __init__(
        self,
        connection: Connection,
        options: PgoutputOptions,
        cutter: RunCutter,
        backlog: Backlog,
        confirmed: Callable[[], int],
    ) -> None:
        self.halt = Halt()
        self.stop = threading.Event()
        self.is_awaited = threading.Event()  # the publisher's commits wait for this stream, as a synchronous standby
        self._waker, self._woken = socket.socketpair()
        self._connection = connection
        self._silence_limit_s = SILENCE_LIMIT_S
        self._walsender = CopyStream(connection)
        self._pace = Pace(self._walsender.socket)
        self._options = options
        self._sql: SqlDecoder | None = None
        self._sql_wire = bytearray()
        self._cutter = cutter
        self._backlog = backlog
        self._confirmed = confirmed
        self._has_asked = False
        self._first_position = self._passed_on = cutter.position
        self._has_small_rows = False
        self._reported = 0
        self._heard_at = self._reported_at = self._flushed_at = self._position_at = self._changed_at = time.monotonic()

    @property
    def waits_for_small_rows(self) -> bool:
        """Whether the walsender is busy with small transactions, and the writers keep up with it."""
        busy = self._pace.lazy and self._has_small_rows and not self._cutter.has_open_streamed
        return busy and self._backlog.running_dry and not self.is_awaited.is_set()

    def start(self, sql: SqlDecoder | None) -> None:
        """Returns once the slot, or `sql`'s copy of it, is this reader's."""
        self._sql = sql
        if sql is None:
            self._follow_walsender(self._cutter.position)

    def read(self) -> None:
        """Go on until the halt or the stop. Whatever was read before an error is still passed on."""
        try:
            while not self.stop.is_set() and self._step():
                self.send_feedback()
        except psycopg.Error as error:  # the walsender has other limits, and will report a lasting cause
            raise (
                give_up(f"The backlog cannot be read through SQL: {describe(error)}.") if self._sql else error
            ) from None
        finally:
            self._flush(position=True)

    def send_feedback(self, now: bool = False) -> None:
        confirmed, since = self._confirmed(), time.monotonic() - self._reported_at
        least_interval = 0 if self.is_awaited.is_set() else _LEAST_FEEDBACK_INTERVAL_S
        due = since >= (_FEEDBACK_INTERVAL_S if confirmed == self._reported else least_interval)
        if self._walsender.has_started and (now or due or self._cutter.reply_requested):
            ping = time.monotonic() - self._heard_at > _PING_AFTER_S or self.halt.lsn != END_OF_LOG
            self._walsender.send(standby_status(confirmed, ping))
            self._reported, self._reported_at = confirmed, time.monotonic()
            self._cutter.reply_requested = False

    def close(self) -> None:
        """Report the last position, and give the publisher a moment to take it and free the slot."""
        if self._sql:
            self._sql.close()
        deadline = time.monotonic() + _PARTING_S
        with contextlib.suppress(TransientError, psycopg.Error):
            if self._sql and not self._has_asked and self._confirmed() > self._first_position:
                self._start_walsender(self._confirmed(), lambda: time.monotonic() > deadline)
            if self._walsender.has_started:
                self._pace.set_lazy(False)
                self.send_feedback(now=True)
                self._walsender.finish()
            while self._walsender.has_started and time.monotonic() < deadline:
                self._walsender.wire.clear()
                self._receive(0.05)
        for resource in (self._walsender, self._waker, self._woken):
            resource.close()

    def nudge(self) -> None:
        """Have the reader look now at its halt, its stop and the position to confirm."""
        with contextlib.suppress(OSError):
            self._waker.send(b"!", socket.MSG_DONTWAIT)

    def _follow_walsender(self, position: int) -> None:
        # While it passes over unpublished changes, the sender looks at pings only after half of its own timeout.
        self._silence_limit_s = max(SILENCE_LIMIT_S, 0.75 * self._connection.value(_SENDER_TIMEOUT))
        self._start_walsender(position, self.stop.is_set)

    def _start_walsender(self, position: int, gives_up: Callable[[], bool]) -> None:
        with slots.acquiring(self._options.slot):
            self._walsender.start(self._options.start_command(position))
            self._heard_at, self._has_asked = time.monotonic(), True
            while not self._walsender.has_started:
                if gives_up():
                    raise Interrupted("stopped")
                self._receive(0.1)
                self._take_from_walsender(lambda wire: None)

    def _step(self) -> bool:
        cutter, halt = self._cutter, self.halt
        cutter.halt_at(halt.lsn)
        if ends_when_clear := cutter.position + cutter.unstored >= halt.clear_from:
            cutter.halt_when_clear()
        self._cut(self._sql_wire) if self._sql else self._take_from_walsender(self._cut)
        self._pass_on()
        if cutter.halted:
            if halt.final or (ends_when_clear and not cutter.prepared):
                return False
            self._flush(position=True)
            self._listen(0.05)
        elif self._backlog.wait_for_room(0.1):
            self._flush_if_due()
            if self._sql:
                self._receive_through_sql(self._sql, halt.lsn)
            else:
                self._receive(0.002 if cutter.holds_changes else _FEEDBACK_INTERVAL_S / 2)
            return True
        self._heard_at = time.monotonic()  # time without reading is no silence of the publisher's
        if self._sql:
            self._sql.set_rest_aside()
        return True

    def _cut(self, wire: bytearray) -> None:
        self._cutter.block_limit = self._backlog.block_size
        del wire[: self._cutter.feed(wire, 0, len(wire))]

    def _take_from_walsender(self, take: Callable[[bytearray], None]) -> None:
        self._walsender.take(take)
        if self._walsender.has_ended:
            raise stream_ended()

    def _flush_if_due(self) -> None:
        now, cutter, backlog = time.monotonic(), self._cutter, self._backlog
        if cutter.reply_requested or (self.is_awaited.is_set() and backlog.idle and not self._sql):
            self._flush(position=True)
        elif cutter.holds_changes:
            at_once = backlog.idle and not self._pace.lazy and not self._sql
            if at_once or now - self._flushed_at > (SHORT_DELAY_S if backlog.running_dry else LONG_DELAY_S):
                self._flush(position=False)
        else:
            self._flushed_at = now
            # Storing a position writes to the log, which a subscription in the other direction then stores in turn.
            patience = min((now - self._changed_at) / 10, _TRICKLE_INTERVAL_S) if cutter.unstored < _TRICKLE else 0
            if now - self._position_at > max(_POSITION_INTERVAL_S, patience):
                self._flush(position=True)

    def _flush(self, position: bool) -> None:
        self._cutter.flush(position)
        self._pass_on()

    def _pass_on(self) -> None:
        runs = self._cutter.runs
        if runs:
            self._flushed_at = time.monotonic()
            if any(run.ending for run in runs):
                self._position_at = self._flushed_at
            if any(run.payload for run in runs):
                self._changed_at = self._flushed_at
            if self._pace.lazy:
                messages = sum(count_changes(run.payload) + 2 * run.transactions for run in runs)
                size, log_size = sum(len(run.payload) for run in runs), self._cutter.position - self._passed_on
                self._has_small_rows = log_size > 0 and suits(messages, size, log_size)
            self._passed_on = self._cutter.position
            self._backlog.put(runs)
            runs.clear()

    def _listen(self, timeout: float, *links: socket.socket) -> None:
        watched = select.poll()
        for source in (self._woken, *links):
            watched.register(source, select.POLLIN)
        if any(descriptor == self._woken.fileno() for descriptor, _ in watched.poll(timeout * 1000)):
            self._woken.recv(1024)

    def _receive(self, eager_s: float) -> None:
        self._listen(self._pace.wait_s(eager_s), self._walsender.socket)
        size = self._walsender.receive()
        self._pace.note(size)
        if size:
            self._heard_at = time.monotonic()
        elif time.monotonic() - self._heard_at > self._silence_limit_s:
            raise TransientError(f"The publisher has sent nothing for {self._silence_limit_s:.0f} s.")

    def _receive_through_sql(self, sql: SqlDecoder, halt_lsn: int) -> None:
        if sql.in_chunk or sql.next_chunk(halt_lsn, self._confirmed()):
            self._listen(0 if sql.has_overflow else _CHUNK_POLL_S, sql.socket)
            sql.receive(self._sql_wire)
            return
        self._flush(position=False)
        if self._cutter.has_open_streamed:  # the walsender will send it from its start
            raise give_up("A transaction goes on past the backlog.")
        # The walsender starts by reading the log again. With nothing new to send, it would only slow the target down.
        if sql.backlog <= 0 and not self._backlog.empty:
            self._listen(5 * _CHUNK_POLL_S)
            return
        self._follow_walsender(sql.position)
        slots.check_slot(sql.connection, self._options.slot, sql.position)  # it has been free for anyone to move
        self._sql = None
        sql.close()
