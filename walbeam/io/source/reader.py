"""Drains a replication connection into the backlog, and sends feedback whether or not the target keeps up."""

from __future__ import annotations

import contextlib
import select
import socket
import struct
import threading
import time
from collections.abc import Callable

import psycopg

from walbeam.errors import ProtocolError, RestartNeeded, TransientError
from walbeam.io.backlog import Backlog
from walbeam.io.postgres.connections import Connection, Interrupted, describe
from walbeam.io.postgres.transport import open_transport, stream_ended, take_notice
from walbeam.io.source import slots
from walbeam.io.source.pace import Pace
from walbeam.io.source.pgoutput_options import PgoutputOptions
from walbeam.io.source.sql_decoding import SqlDecoder, suits
from walbeam.protocol.cells import count_changes
from walbeam.protocol.cutter import RunCutter
from walbeam.protocol.lsn import END_OF_LOG, POSTGRES_EPOCH

_SHORT_HOLD_S, _LONG_HOLD_S = 0.05, 0.5  # a small run waits for more while the target is busy
_POSITION_INTERVAL_S = 1.0  # each idle position costs the target a commit
_TRICKLE, _TRICKLE_INTERVAL_S = 16 << 10, 10.0
_FEEDBACK_INTERVAL_S, _LEAST_FEEDBACK_INTERVAL_S = 0.5, 0.1
_PING_AFTER_S, _SILENCE_LIMIT_S = 5.0, 45.0
_PARTING_S = 1.0
_BULK_LOOK_S = 0.01
_SENDER_TIMEOUT = "SELECT extract(epoch FROM current_setting('wal_sender_timeout')::interval)::float8"


class Reader:
    """`start`, `read` and `close` belong to one thread at a time. Others may set the halt."""

    def __init__(
        self,
        connection: Connection,
        request: PgoutputOptions,
        cutter: RunCutter,
        backlog: Backlog,
        confirmed: Callable[[], int],
    ) -> None:
        self.halt_lsn = END_OF_LOG
        self.halt_is_final = True  # otherwise the reader waits at the halt for it to move
        self.halt_when_clear = False
        self.stop = threading.Event()
        self._waker, self._woken = socket.socketpair()
        self._connection = connection
        self._silence_limit_s = _SILENCE_LIMIT_S
        self._transport = open_transport(connection)
        self._pace = Pace(self._transport.socket)
        self._request = request
        self._bulk: SqlDecoder | None = None
        self._cutter = cutter
        self._backlog = backlog
        self._confirmed = confirmed
        self._wire = bytearray()
        self._has_asked = self._started = False
        self._first_position = self._passed_on = cutter.position
        self._has_small_rows = False
        self._reported = 0
        self._heard_at = self._reported_at = self._flushed_at = self._position_at = self._changed_at = time.monotonic()

    @property
    def waits_for_small_rows(self) -> bool:
        """Whether the walsender is busy with small transactions, and the writers keep up with it."""
        busy = self._pace.lazy and self._has_small_rows and not self._cutter.has_open_streams
        return busy and self._backlog.running_dry

    def start(self, bulk: SqlDecoder | None) -> None:
        """Returns once the slot, or `bulk`'s copy of it, is this reader's."""
        self._bulk = bulk
        if bulk is None:
            self._follow_walsender(self._cutter.position)

    def _follow_walsender(self, position: int) -> None:
        # While it passes over unpublished changes, the sender looks at pings only after half of its own timeout.
        self._silence_limit_s = max(_SILENCE_LIMIT_S, 0.75 * self._connection.value(_SENDER_TIMEOUT))
        self._start_walsender(position, self.stop.is_set)

    def _start_walsender(self, position: int, gives_up: Callable[[], bool]) -> None:
        self._transport.start(self._request.start_command(position))
        earlier, self._wire = self._wire, bytearray()
        self._heard_at = time.monotonic()
        self._has_asked = True
        while not self._started:
            if gives_up():
                raise Interrupted("stopped")
            self._receive(0.1)
            while self._take_notices(0) and not self._started:
                pass
        self._wire[:0] = earlier

    def read(self) -> None:
        """Go on until the halt or the stop. Whatever was read before an error is still passed on."""
        try:
            while not self.stop.is_set() and self._step():
                self.send_feedback()
        finally:
            self._cutter.flush(position=True)
            self._pass_on()

    def send_feedback(self, now: bool = False) -> None:
        confirmed, since = self._confirmed(), time.monotonic() - self._reported_at
        due = since > (_FEEDBACK_INTERVAL_S if confirmed == self._reported else _LEAST_FEEDBACK_INTERVAL_S)
        if self._started and (now or due or self._cutter.reply_requested):
            clock = int((time.time() - POSTGRES_EPOCH.timestamp()) * 1e6)
            ping = time.monotonic() - self._heard_at > _PING_AFTER_S or self.halt_lsn != END_OF_LOG
            self._transport.send(struct.pack(">cQQQq?", b"r", confirmed, confirmed, confirmed, clock, ping))
            self._reported, self._reported_at = confirmed, time.monotonic()
            self._cutter.reply_requested = False

    def close(self) -> None:
        """Report the last position, and give the publisher a moment to take it and free the slot."""
        if self._bulk:
            self._bulk.close()
        deadline = time.monotonic() + _PARTING_S
        with contextlib.suppress(TransientError, psycopg.Error):
            if self._bulk and not self._has_asked and self._confirmed() > self._first_position:
                self._start_walsender(self._confirmed(), lambda: time.monotonic() > deadline)
            if self._started:
                self._pace.set_lazy(False)
                self.send_feedback(now=True)
                self._transport.finish()
            while self._started and time.monotonic() < deadline:
                self._wire.clear()
                self._receive(0.05)
        for part in (self._transport.socket, self._connection, self._waker, self._woken):
            part.close()

    def nudge(self) -> None:
        """Have the reader look at its halt and its stop now."""
        with contextlib.suppress(OSError):
            self._waker.send(b"!", socket.MSG_DONTWAIT)

    def _step(self) -> bool:
        cutter = self._cutter
        final, halt_lsn = self.halt_is_final, self.halt_lsn  # in this order: the halt is set before it is final
        cutter.halt_at(halt_lsn)
        if self.halt_when_clear:
            cutter.halt_when_clear()
        self._feed()
        if cutter.halted:
            if final or (self.halt_when_clear and not cutter.prepared):
                return False
            self._flush(position=True)
            self._listen(0.05)
        elif self._backlog.wait_for_room(0.1):
            self._flush_if_due()
            if self._bulk:
                self._receive_bulk(self._bulk)
            else:
                self._receive(0.002 if cutter.holds_changes else _FEEDBACK_INTERVAL_S / 2)
            return True
        self._heard_at = time.monotonic()  # it was not listening
        if self._bulk:
            self._bulk.check_pace()
        return True

    def _feed(self) -> None:
        self._cutter.block_limit = self._backlog.block_size
        taken = self._cutter.feed(self._wire, 0, len(self._wire))
        while self._take_notices(taken):
            taken = self._cutter.feed(self._wire, 0, len(self._wire))
        self._pass_on()

    def _take_notices(self, at: int) -> bool:
        """Drop the wire up to `at`, then deal with a message there that is not CopyData. Tell if there was one."""
        del self._wire[:at]
        kind = take_notice(self._wire)
        if kind is None:
            return False
        if kind in b"cC":
            raise stream_ended()
        if kind not in b"WNS":
            raise ProtocolError(f"the publisher sent an unexpected message of type {kind!r}")
        self._started |= kind == b"W"
        return True

    def _flush_if_due(self) -> None:
        now, cutter, backlog = time.monotonic(), self._cutter, self._backlog
        if cutter.reply_requested:
            self._flush(position=True)
        elif cutter.holds_changes:
            at_once = backlog.idle and not self._pace.lazy and not self._bulk
            if at_once or now - self._flushed_at > (_SHORT_HOLD_S if backlog.running_dry else _LONG_HOLD_S):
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
        self._listen(self._pace.wait_s(eager_s), self._transport.socket)
        before = len(self._wire)
        self._transport.receive(self._wire)
        self._pace.note(len(self._wire) - before)
        if len(self._wire) > before:
            self._heard_at = time.monotonic()
        elif time.monotonic() - self._heard_at > self._silence_limit_s:
            raise TransientError(f"The publisher has sent nothing for {self._silence_limit_s:.0f} s.")

    def _receive_bulk(self, bulk: SqlDecoder) -> None:
        try:
            if bulk.in_chunk:
                if self._backlog.empty:
                    bulk.look_ahead(self.halt_lsn, self._confirmed())
                self._listen(_BULK_LOOK_S, bulk.socket)
                bulk.receive(self._wire)
            if bulk.in_chunk or bulk.next_chunk(self.halt_lsn, self._confirmed()):
                return
        except psycopg.Error as error:  # the walsender has other limits, and will report a lasting cause
            raise RestartNeeded(f"The backlog cannot be read through SQL: {describe(error)}.", bulk=False) from None
        self._feed()
        self._flush(position=False)
        if self._cutter.has_open_streams and not (self._cutter.halted and self.halt_is_final):
            raise RestartNeeded("A transaction goes on past the backlog.", bulk=False)  # it will be sent again
        # The walsender starts by reading the log again. With nothing new to send, it would only slow the target down.
        if bulk.backlog <= 0 and (self._cutter.halted or not self._backlog.empty):
            self._listen(0 if self._cutter.halted else 5 * _BULK_LOOK_S)
            return
        self._follow_walsender(bulk.position)
        slots.check_slot(bulk.connection, self._request.slot, bulk.position)  # it has been free for anyone to move
        self._bulk = None
        bulk.close()
