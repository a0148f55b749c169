"""Reads a backlog of small rows through SQL, a chunk of the log at a time.

The walsender makes a system call for each message, which costs twice as much as decoding it. The SQL function does not,
but it collects a whole chunk on the publisher before sending any, and reads the log again from the slot's restart
position each time. So chunks are bounded in log size, messages and time, and the walsender takes over as soon as the
backlog ends or no longer suits. A transaction cannot span chunks, so large ones are read this way only if the whole
rest of the backlog fits in one. While the writers wait for the publisher, a second connection decodes the next chunk,
or a preview of that one.

The chunks are consumed from temporary copies of the slot. The slot itself moves only to what is durable on the target.
"""

from __future__ import annotations

import socket
import struct
import time
from collections import deque
from concurrent.futures import Future
from contextlib import suppress

import psycopg

from walbeam.errors import RestartNeeded, TransientError
from walbeam.io.postgres.connections import Connection
from walbeam.io.source import slots
from walbeam.io.source.chunks import ChunkSource
from walbeam.io.source.dialer import Dialer, abandon, open_aside
from walbeam.io.source.pgoutput_options import PgoutputOptions
from walbeam.io.source.preview import Preview
from walbeam.options import Streaming
from walbeam.protocol.lsn import format_lsn

PURPOSE = "backlog"
LEAST_BACKLOG = 16 << 20
_WORTH_A_RESTART = 64 << 20
_FIRST_CHUNK, _LEAST_CHUNK, _LARGEST_CHUNK = 6 << 20, 16 << 20, 96 << 20
_BORDER = 64 << 10  # chunks end between pages of the log, so that each record starts in exactly one
_SMALLEST_PAGE = 1 << 10
_LONGEST_REREAD = 416 << 20
_PREVIEW_SHARE = 0.3  # applying it should take as long as decoding the rest
_SAMPLE = 1 << 20
_LONGEST_DECODING_S = 10.0
_LONGEST_FLUSH_S = 1.0
_LONGEST_CHUNK_S = 60.0
_MOST_LOG_PER_MESSAGE, _LARGEST_MEAN_MESSAGE = 2000, 600
_CONFIRM_INTERVAL_S = 10.0  # each time reads the log once more
_SPARE_SLOTS = 2  # the second connection leaves these free, for table syncs
# Before these minor versions, advancing a slot could let VACUUM remove catalog rows that it still needs.
_FIXED_VERSIONS = {14: 140018, 15: 150013, 16: 160009, 17: 170005}
# Only the last chunk can be streamed. A publisher that is told to stream early must get its way.
_STREAMS_EARLY = """
    pg_size_bytes(current_setting('logical_decoding_work_mem')) < 32 * 1024 * 1024
        OR current_setting('debug_logical_replication_streaming', true) IS NOT DISTINCT FROM 'immediate'"""
_FREE_SLOTS = "SELECT current_setting('max_replication_slots')::int - count(*) FROM pg_replication_slots"
_RUNNING = "SELECT transactionid::text FROM pg_locks WHERE locktype = 'transactionid' AND granted"


def allows_bulk(replication: Connection, request: PgoutputOptions) -> bool:
    version = request.server_version
    if request.two_phase or version < _FIXED_VERSIONS.get(version // 10000, 0):  # a copied slot is not two-phase
        return False
    return request.streaming is Streaming.OFF or not replication.value(f"SELECT {_STREAMS_EARLY}")


def open_bulk(dialer: Dialer, request: PgoutputOptions, position: int, log_end: int) -> SqlDecoder | None:
    """Give None if the walsender has to do it."""
    source = _open_source(dialer, request)
    return SqlDecoder(dialer, source, request, position, log_end) if source else None


def _open_source(dialer: Dialer, request: PgoutputOptions, spare_slots: int = 0) -> ChunkSource | None:
    with suppress(psycopg.Error, TransientError):  # such as no free slot or connection
        connection = dialer.take(PURPOSE)
        with suppress(psycopg.Error, TransientError):
            slot = slots.find_slot(connection, request.slot)
            has_room = not spare_slots or connection.value(_FREE_SLOTS) > spare_slots
            if slot and has_room and not slot.failover:  # a copy would not wait for synchronized_standby_slots
                return ChunkSource(connection, request)
        connection.close()
    return None


def is_worth_a_restart(connection: Connection, slot_name: str, position: int, halt_lsn: int) -> bool:
    """Whether a stream whose walsender has got to `position` is far enough behind."""
    if min(slots.current_lsn(connection), halt_lsn) - position < _WORTH_A_RESTART:
        return False
    slot = slots.find_slot(connection, slot_name)
    return bool(slot and not slot.failover and position - (slot.restart_lsn or 0) <= _LONGEST_REREAD // 2)


def suits(messages: int, size: int, log_size: int) -> bool:
    """SQL gains on each message, and loses on each byte."""
    return messages * _MOST_LOG_PER_MESSAGE >= log_size and size <= messages * _LARGEST_MEAN_MESSAGE


class SqlDecoder:
    def __init__(
        self, dialer: Dialer, source: ChunkSource, request: PgoutputOptions, position: int, log_end: int
    ) -> None:
        self.position = position  # all transactions below it have been received
        self.backlog = 0  # the log past that, at the last look
        self._log_end = log_end  # asked for again once it is reached
        self._dialer = dialer
        self._request = request
        self._asked: deque[ChunkSource] = deque()  # in the order of their chunks
        self._idle = [source]  # the last one has read furthest
        self._has_tried_second = False
        self._preview: Preview | None = None
        self._opening: Future[ChunkSource | None] | None = None
        self._suited: bool | None = None  # the last chunk that has arrived
        self._reaches_end = self._is_last = False
        self._running = self._running_xids()
        self._heard_at = self._confirmed_at = time.monotonic()

    @property
    def in_chunk(self) -> bool:
        return bool(self._asked)

    @property
    def socket(self) -> socket.socket:
        return self._asked[0].socket

    @property
    def connection(self) -> Connection:
        """One that is not in a chunk."""
        return self._idle[-1].connection

    def next_chunk(self, halt_lsn: int, confirmed: int) -> bool:
        """Ask for another chunk, unless the walsender would now do better. None may be on its way."""
        if self.position >= self._log_end or self._suited is False:
            self._log_end = slots.current_lsn(self.connection)
        self.backlog = backlog = min(self._log_end, halt_lsn) - self.position
        if self._is_last or backlog <= 0 or (self._reaches_end and backlog < LEAST_BACKLOG):
            return False
        self._confirm_if_due(confirmed)
        self._collect_second(wait=False)
        if len(self._idle) > 1 and self.position - self._idle[0].position > 2 * _LARGEST_CHUNK:
            self._idle.pop(0).close()  # its slot would keep the log
            self._has_tried_second = False
        reread = self._reread(self.position)
        if self._suited is None:
            self._ask(self.position, _FIRST_CHUNK, backlog)
        elif self._suited:
            self._ask_next(self.position, backlog)
        elif LEAST_BACKLOG <= backlog <= _LONGEST_REREAD + _LARGEST_CHUNK - reread and self._rest_suits():
            self._ask_rest(min(self._flushed_end(), halt_lsn) - self.position)
        return self.in_chunk

    def look_ahead(self, halt_lsn: int, confirmed: int) -> None:
        """Have the chunk after the present one decoded meanwhile."""
        if len(self._asked) != 1 or not self._suited or self._reaches_end:
            return
        if self._has_idle_source(wait=False):
            self._confirm_if_due(confirmed)
            start = self._asked[0].end
            self._ask_next(start, min(self._log_end, halt_lsn) - start)

    def check_pace(self) -> None:
        """Until a chunk has been read, its statement keeps VACUUM back on the publisher. The walsender does not."""
        if self._asked and time.monotonic() - self._asked[0].asked_at > _LONGEST_CHUNK_S:
            raise RestartNeeded("The target is too slow for reading the backlog through SQL.", bulk=False)

    def receive(self, wire: bytearray) -> None:
        """Append what has arrived, as the walsender would have sent it. A keepalive ends each chunk."""
        source, start = self._asked[0], len(wire)
        if source.receive(wire):
            self._heard_at = time.monotonic()
        elif time.monotonic() - max(self._heard_at, source.asked_at) > _LONGEST_DECODING_S:
            raise RestartNeeded("A chunk of the backlog takes too long to arrive.", bulk=False)
        is_preview = self._preview and len(self._asked) > 1
        if self._preview and is_preview:
            self._preview.note(wire, start)
        elif self._preview:
            self._preview.drop_repetition(wire, start, not source.in_chunk)
        if source.in_chunk:
            return
        self._idle.append(self._asked.popleft())
        if is_preview:
            return
        self.position = max(self.position, source.position)
        self._suited = suits(source.messages, source.size, self.position - source.start)
        wire += struct.pack(">cIcQ9x", b"d", 22, b"k", self.position)
        if self._asked and self.position < source.end:  # it was cut short, so the next would leave a gap
            self._asked.pop().close()

    def close(self) -> None:
        for source in (*self._asked, *self._idle):
            source.close()
        if self._opening:
            abandon(self._opening)

    def _reread(self, start: int) -> int:
        restart_lsn = max(source.restart_lsn for source in (*self._asked, *self._idle))
        return start - restart_lsn if restart_lsn else 0

    def _ask_next(self, start: int, backlog: int) -> None:
        reread = self._reread(start)
        size = min(2 * reread, _LARGEST_CHUNK)
        if self._asked and backlog > 1.1 * (start - self._asked[0].start):  # the two connections share the rest
            size = min(size, backlog // 2)
        if backlog > 0 and reread <= _LONGEST_REREAD:
            self._ask(start, max(size, _LEAST_CHUNK), backlog)

    def _ask(self, start: int, size: int, backlog: int) -> None:
        self._reaches_end = backlog <= size * 1.1
        end = start + backlog if self._reaches_end else (start + size) // _BORDER * _BORDER
        if self._reaches_end and end % _SMALLEST_PAGE == 0:
            # The log is flushed by pages, and the chunk would wait for the rest of a record until the next commit.
            slots.now_lsn(self.connection)
        self._asked.append(self._idle.pop())
        self._asked[-1].ask(start, end, self._request.streaming if self._is_last else Streaming.OFF)

    def _ask_rest(self, backlog: int) -> None:
        self._is_last = True
        self._ask(self.position, backlog, backlog)
        if self._request.streaming is Streaming.PARALLEL and self._has_idle_source(wait=True):
            self._ask(self.position, int(backlog * _PREVIEW_SHARE), backlog)
            self._asked.reverse()
            self._preview = Preview()

    def _flushed_end(self) -> int:
        """An asynchronous commit can have ended its transaction without being readable yet."""
        now, deadline = slots.now_lsn(self.connection), time.monotonic() + _LONGEST_FLUSH_S
        while (flushed := slots.current_lsn(self.connection)) < now and time.monotonic() < deadline:
            time.sleep(0.01)
        return flushed

    def _has_idle_source(self, wait: bool) -> bool:
        if not (self._idle or self._has_tried_second):
            self._has_tried_second = True
            self._opening = open_aside(lambda: _open_source(self._dialer, self._request, _SPARE_SLOTS))
        self._collect_second(wait)
        return bool(self._idle)

    def _collect_second(self, wait: bool) -> None:
        if self._opening and (wait or self._opening.done()):
            opening, self._opening = self._opening, None
            self._idle[:0] = filter(None, [opening.result()])

    def _rest_suits(self) -> bool:
        """Whether the rest is large transactions of small rows that have all ended, and so fits in one chunk."""
        # A chunk does not say which rows share an LSN, which `auto` needs to know.
        if self._request.streaming is Streaming.AUTO or self._running & self._running_xids():
            return False
        messages, size = self._idle[-1].sample(_SAMPLE)
        return suits(messages, 3 * size, _SAMPLE)  # nothing overlaps with decoding it, so its rows must be smaller

    def _running_xids(self) -> set[str]:
        return {xid for (xid,) in self.connection.rows(_RUNNING)}

    def _confirm_if_due(self, lsn: int) -> None:
        if time.monotonic() - self._confirmed_at < _CONFIRM_INTERVAL_S:
            return
        slot = slots.find_slot(self.connection, self._request.slot)
        if slot and slot.confirmed_lsn and slot.confirmed_lsn < lsn:
            self.connection.run("SELECT pg_replication_slot_advance($1, $2)", self._request.slot, format_lsn(lsn))
        self._confirmed_at = time.monotonic()
