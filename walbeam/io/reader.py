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

from walbeam.errors import ProtocolError, TransientError
from walbeam.io.backlog import Backlog
from walbeam.io.connections import Connection, Interrupted
from walbeam.io.transport import open_transport, stream_ended, take_notice
from walbeam.protocol.cutter import RunCutter
from walbeam.protocol.lsn import END_OF_LOG, POSTGRES_EPOCH

# The walsender makes one `send` for each message, and a reader that wakes for each makes it three times slower. So once
# data comes faster than this, the socket is told to wake the reader only for whole gulps.
_BUSY_BYTES, _BUSY_WINDOW_S = 48 << 10, 0.01
_GULP, _GULP_WAIT_S = 256 << 10, 0.02
_LONGEST_HOLD_S = 0.1  # a small run waits this long for more while the target is busy
_POSITION_INTERVAL_S = 1.0  # each idle position costs the target a commit
_FEEDBACK_INTERVAL_S, _LEAST_FEEDBACK_INTERVAL_S = 0.5, 0.1
_PING_AFTER_S, _SILENCE_LIMIT_S = 5.0, 45.0
_PARTING_S = 1.0


class Reader:
    """`start`, `read` and `close` belong to one thread at a time. Others may set the halt."""

    def __init__(
        self, connection: Connection, cutter: RunCutter, backlog: Backlog, confirmed: Callable[[], int]
    ) -> None:
        self.halt_lsn = END_OF_LOG
        self.halt_is_final = True  # otherwise the reader waits at the halt for it to move
        self.halt_when_clear = False
        self.stop = threading.Event()
        self._waker, self._woken = socket.socketpair()
        self._connection = connection
        self._transport = open_transport(connection)
        self._cutter = cutter
        self._backlog = backlog
        self._confirmed = confirmed
        self._wire = bytearray()
        self._started = False
        self._lazy = False
        self._reported = 0
        self._window_bytes = 0
        self._window_at = self._heard_at = self._reported_at = self._flushed_at = self._position_at = time.monotonic()

    def start(self, command: str) -> None:
        """Returns once the slot is this connection's."""
        self._transport.start(command)
        while not self._started:
            if self.stop.is_set():
                raise Interrupted("stopped")
            self._receive(0.1)
            self._take_notices(0)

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
        if now or due or self._cutter.reply_requested:
            clock = int((time.time() - POSTGRES_EPOCH.timestamp()) * 1e6)
            ping = time.monotonic() - self._heard_at > _PING_AFTER_S or self.halt_lsn != END_OF_LOG
            self._transport.send(struct.pack(">cQQQq?", b"r", confirmed, confirmed, confirmed, clock, ping))
            self._reported, self._reported_at = confirmed, time.monotonic()
            self._cutter.reply_requested = False

    def close(self) -> None:
        """Report the last position, and give the publisher a moment to take it and free the slot."""
        deadline = time.monotonic() + _PARTING_S
        with contextlib.suppress(TransientError, psycopg.Error):
            if self._started:
                self._set_lazy(False)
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
            self._listen(0.05, to_publisher=False)
        elif self._backlog.wait_for_room(0.1):
            self._flush_if_due()
            self._receive(_GULP_WAIT_S if self._lazy else 0.002 if cutter.holds_changes else _FEEDBACK_INTERVAL_S / 2)
            return True
        self._heard_at = time.monotonic()  # it was not listening
        return True

    def _feed(self) -> None:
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
        now = time.monotonic()
        holding = self._cutter.holds_changes
        if not holding:
            self._flushed_at = now
        if self._cutter.reply_requested or (now - self._position_at > _POSITION_INTERVAL_S and not holding):
            self._flush(position=True)
        elif holding and (now - self._flushed_at > _LONGEST_HOLD_S or (self._backlog.idle and not self._lazy)):
            self._flush(position=False)

    def _flush(self, position: bool) -> None:
        self._cutter.flush(position)
        self._pass_on()

    def _pass_on(self) -> None:
        runs = self._cutter.runs
        if runs:
            self._flushed_at = time.monotonic()
            if any(run.ending for run in runs):
                self._position_at = self._flushed_at
            self._backlog.put(runs)
            runs.clear()

    def _listen(self, timeout: float, to_publisher: bool = True) -> None:
        watched = select.poll()
        for source in (self._woken, *[self._transport.socket] * to_publisher):
            watched.register(source, select.POLLIN)
        if any(descriptor == self._woken.fileno() for descriptor, _ in watched.poll(timeout * 1000)):
            self._woken.recv(1024)

    def _receive(self, timeout: float) -> None:
        self._listen(timeout)
        before = len(self._wire)
        self._transport.receive(self._wire)
        count, now = len(self._wire) - before, time.monotonic()
        if count:
            self._heard_at = now
        elif now - self._heard_at > _SILENCE_LIMIT_S:
            raise TransientError(f"The publisher has sent nothing for {_SILENCE_LIMIT_S:.0f} s.")
        self._window_bytes += count
        if self._window_bytes >= _BUSY_BYTES or now - self._window_at > _BUSY_WINDOW_S:
            self._set_lazy(self._window_bytes >= _BUSY_BYTES)
            self._window_at, self._window_bytes = now, 0

    def _set_lazy(self, lazy: bool) -> None:
        if lazy != self._lazy:
            self._transport.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, _GULP if lazy else 1)
            self._lazy = lazy
