"""Reads a backlog of small rows through SQL, a chunk of the log at a time.

The walsender makes a system call for each message, which costs twice as much as decoding it. The SQL function does not,
but it collects a whole chunk on the publisher before sending any, and reads the log again from the slot's restart
position each time. So chunks are bounded in log size, messages, temporary files and time, and the walsender takes over
as soon as the backlog ends or no longer suits. A transaction cannot span chunks, so large ones are read this way only
if the whole rest of the backlog fits in one.

The chunks are consumed from a temporary copy of the slot. The slot itself moves only to what is durable on the target.
"""

from __future__ import annotations

import os
import struct
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from typing import IO

import psycopg

from walbeam.errors import Feature, RestartNeeded, TransientError
from walbeam.io.postgres.connections import Connection
from walbeam.io.source import slots
from walbeam.io.source.chunks import ChunkSource, cap_temporary_files
from walbeam.io.source.pgoutput_options import PgoutputOptions
from walbeam.options import Streaming

LEAST_BACKLOG = 16 << 20
WORTH_A_RESTART = 64 << 20
LONGEST_CHUNK_S = 10.0  # until a chunk has been read, its statement keeps VACUUM back on the publisher
FIRST_CHUNK, LEAST_CHUNK, LARGEST_CHUNK = 6 << 20, 16 << 20, 96 << 20
_BORDER = 64 << 10  # chunks end between pages of the log, so that each record starts in exactly one
_SMALLEST_PAGE = 1 << 10
_LONGEST_REREAD = 416 << 20
_SAMPLE = _READ_SIZE = 1 << 20
_LONGEST_DECODING_S = 10.0
_LONGEST_FLUSH_S = 1.0
_MOST_LOG_PER_MESSAGE, _LARGEST_MEAN_MESSAGE = 2000, 600
_CONFIRM_INTERVAL_S = 10.0  # not more often, since advancing the slot has the publisher read its log again

# Before these minor versions, advancing a slot could let VACUUM remove catalog rows that it still needs.
_FIXED_VERSIONS = {14: 140018, 15: 150013, 16: 160009, 17: 170005}
# Only the last chunk can be streamed. So a publisher whose settings ask for early streaming gets no chunks.
_STREAMS_EARLY = """
    pg_size_bytes(current_setting('logical_decoding_work_mem')) < 32 * 1024 * 1024
        OR current_setting('debug_logical_replication_streaming', true) IS NOT DISTINCT FROM 'immediate'"""
_RUNNING = "SELECT transactionid::text FROM pg_locks WHERE locktype = 'transactionid' AND granted"


def give_up(reason: str) -> RestartNeeded:
    return RestartNeeded(reason, {Feature.SQL_DECODING})


def is_possible(replication: Connection, options: PgoutputOptions) -> bool:
    version = options.server_version
    if options.two_phase or version < _FIXED_VERSIONS.get(version // 10000, 0):  # a copied slot is not two-phase
        return False
    streams_early = options.streaming is not Streaming.OFF and replication.value(f"SELECT {_STREAMS_EARLY}")
    return not streams_early and cap_temporary_files(replication)


def is_worth_a_restart(connection: Connection, slot_name: str, position: int, halt_lsn: int) -> bool:
    """Whether a stream whose walsender has got to `position` is far enough behind."""
    if min(slots.current_lsn(connection), halt_lsn) - position < WORTH_A_RESTART:
        return False
    slot = slots.find_slot(connection, slot_name)
    return bool(slot and not slot.failover and position - (slot.restart_lsn or 0) <= _LONGEST_REREAD // 2)


def suits(messages: int, size: int, log_size: int) -> bool:
    """SQL gains on each message, and loses on each byte."""
    return messages * _MOST_LOG_PER_MESSAGE >= log_size and size <= messages * _LARGEST_MEAN_MESSAGE


def open_decoder(
    connect: Callable[[], Connection], options: PgoutputOptions, position: int, folder: str | None
) -> SqlDecoder | None:
    """Give None if the walsender has to do it, as when there is no free slot or connection."""
    with suppress(psycopg.Error, TransientError), ExitStack() as unless_used:
        connection = unless_used.enter_context(closing(connect()))
        slot = slots.find_slot(connection, options.slot)
        if slot and not slot.failover:  # a copy would not wait for synchronized_standby_slots
            decoder = SqlDecoder(ChunkSource(connection, options), options, position, folder)
            unless_used.pop_all()
            return decoder
    return None


class SqlDecoder:
    def __init__(self, source: ChunkSource, options: PgoutputOptions, position: int, folder: str | None) -> None:
        """The rest of a chunk that the target is slow to take waits in an unnamed file in `folder`."""
        self.position = position  # all transactions below it have been received
        self.backlog = 0  # the log past that, at the last look
        self.connection = source.connection
        self.socket = source.socket
        self._source = source
        self._options = options
        self._folder = folder
        self._log_end = 0  # asked for again once it is reached
        self._suited: bool | None = None  # the last chunk that has arrived
        self._reaches_end = self._is_last = False
        self._running = self._running_xids()
        self._heard_at = self._confirmed_at = time.monotonic()
        self._overflow: IO[bytes] | None = None
        self._overflow_read = 0

    @property
    def in_chunk(self) -> bool:
        return self._source.in_chunk or self.has_overflow

    @property
    def has_overflow(self) -> bool:
        return self._overflow is not None

    def next_chunk(self, halt_lsn: int, confirmed: int) -> bool:
        """Ask for another chunk, unless the walsender would now do better."""
        if self.position >= self._log_end or self._suited is False:
            self._log_end = slots.current_lsn(self.connection)
        self.backlog = backlog = min(self._log_end, halt_lsn) - self.position
        if self._is_last or backlog <= 0 or (self._reaches_end and backlog < LEAST_BACKLOG):
            return False
        if not cap_temporary_files(self.connection):  # a reload has lifted the server's own
            return False
        if time.monotonic() - self._confirmed_at > _CONFIRM_INTERVAL_S:
            slots.advance(self.connection, self._options.slot, confirmed)
            self._confirmed_at = time.monotonic()
        reread = self.position - (self._source.restart_lsn or self.position)
        if self._suited is None:
            self._ask(FIRST_CHUNK, backlog)
        elif self._suited:
            if reread <= _LONGEST_REREAD:
                self._ask(max(min(2 * reread, LARGEST_CHUNK), LEAST_CHUNK), backlog)
        elif LEAST_BACKLOG <= backlog <= _LONGEST_REREAD + LARGEST_CHUNK - reread and self._rest_suits():
            self._is_last, rest = True, min(self._flushed_end(), halt_lsn) - self.position
            self._ask(rest, rest)
        return self.in_chunk

    def receive(self, wire: bytearray) -> None:
        """Append what has arrived, as the walsender would have sent it. A keepalive ends each chunk."""
        if self._overflow is None:
            self._receive(wire)
            return
        self.set_rest_aside()
        data = os.pread(self._overflow.fileno(), _READ_SIZE, self._overflow_read)
        self._overflow_read += len(data)
        wire += data
        if not data:
            self._overflow.close()
            self._overflow, self._overflow_read = None, 0

    def set_rest_aside(self) -> None:
        """Free the publisher of a chunk that has waited long. Giving it up could undo a half-applied transaction."""
        has_arrived, arrived = True, bytearray()
        while has_arrived and self._source.in_chunk and time.monotonic() - self._source.asked_at > LONGEST_CHUNK_S:
            has_arrived = self._receive(arrived)
            try:
                self._overflow = self._overflow or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
                self._overflow.write(arrived)
                self._overflow.flush()
            except OSError as error:
                raise give_up(f"Cannot keep a chunk of the backlog in a file: {error.strerror}.") from None
            arrived.clear()

    def close(self) -> None:
        self._source.close()
        if self._overflow:
            with suppress(OSError):
                self._overflow.close()

    def _receive(self, wire: bytearray) -> bool:
        source = self._source
        if has_arrived := source.receive(wire):
            self._heard_at = time.monotonic()
        elif time.monotonic() - max(self._heard_at, source.asked_at) > _LONGEST_DECODING_S:
            raise give_up("A chunk of the backlog takes too long to arrive.")
        if not source.in_chunk:
            self.position = max(self.position, source.position)
            self._suited = suits(source.messages, source.size, self.position - source.start)
            wire += struct.pack(">cIcQ9x", b"d", 22, b"k", self.position)
        return has_arrived

    def _ask(self, size: int, backlog: int) -> None:
        self._reaches_end = backlog <= size * 1.1
        end = self.position + backlog if self._reaches_end else (self.position + size) // _BORDER * _BORDER
        if self._reaches_end and end % _SMALLEST_PAGE == 0:
            # The log is flushed by pages, and the chunk would wait for the rest of a record until the next commit.
            slots.now_lsn(self.connection)
        self._source.ask(self.position, end, self._options.streaming if self._is_last else Streaming.OFF)

    def _flushed_end(self) -> int:
        """An asynchronous commit can have ended its transaction without being readable yet."""
        now, deadline = slots.now_lsn(self.connection), time.monotonic() + _LONGEST_FLUSH_S
        while (flushed := slots.current_lsn(self.connection)) < now and time.monotonic() < deadline:
            time.sleep(0.01)
        return flushed

    def _rest_suits(self) -> bool:
        """Whether the rest is large transactions of small rows that have all ended, and so fits in one chunk."""
        # A chunk does not say which rows share an LSN, which `auto` needs to know.
        if self._options.streaming is Streaming.AUTO or self._running & self._running_xids():
            return False
        messages, size = self._source.sample(_SAMPLE)
        return suits(messages, 3 * size, _SAMPLE)  # nothing overlaps with decoding it, so its rows must be smaller

    def _running_xids(self) -> set[str]:
        return {xid for (xid,) in self.connection.rows(_RUNNING)}
