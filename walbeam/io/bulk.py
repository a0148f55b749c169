"""Reads a backlog of small rows through SQL, a chunk of the log at a time.

The walsender makes a system call for each message, which costs twice as much as decoding it. The SQL function does not,
but it collects a whole chunk on the publisher before sending any, and reads the log again from the slot's restart
position each time. So chunks are bounded in log size, messages and time, and the walsender takes over as soon as the
backlog ends or no longer suits. A transaction cannot span chunks, so large ones are read this way only if the whole
rest of the backlog fits in one.

The chunks are consumed from a temporary copy of the slot. The slot itself moves only to what is durable on the target.
"""

from __future__ import annotations

import secrets
import struct
import time
from contextlib import suppress
from dataclasses import replace

import psycopg

from walbeam.errors import RestartNeeded, TransientError
from walbeam.io import slots
from walbeam.io.connections import SILENCE_LIMIT_S, Connection, connect, literal
from walbeam.io.request import Request
from walbeam.io.transport import open_transport, take_notice
from walbeam.options import Streaming
from walbeam.protocol.lsn import format_lsn
from walbeam.protocol.wire import as_log_data

LEAST_BACKLOG = 16 << 20
_FIRST_CHUNK, _LEAST_CHUNK, _LARGEST_CHUNK = 6 << 20, 16 << 20, 96 << 20
_LONGEST_REREAD = 416 << 20
_SAMPLE = 1 << 20
_MOST_MESSAGES = 5_000_000
_LONGEST_DECODING_S = 10.0
_LONGEST_CHUNK_S = 60.0
_MOST_LOG_PER_MESSAGE, _LARGEST_MEAN_MESSAGE = 2000, 600
_CONFIRM_INTERVAL_S = 10.0  # each time reads the log once more
# Before these minor versions, advancing a slot could let VACUUM remove catalog rows that it still needs.
_FIXED_VERSIONS = {14: 140018, 15: 150013, 16: 160009, 17: 170005}
# Only the last chunk can be streamed. A publisher that is told to stream early must get its way.
_STREAMS_EARLY = """
    SELECT pg_size_bytes(current_setting('logical_decoding_work_mem')) < 32 * 1024 * 1024
        OR current_setting('debug_logical_replication_streaming', true) = 'immediate'"""
_LIMIT_FILES = "SELECT set_config('temp_file_limit', '1GB', false) WHERE current_setting('is_superuser')::bool"


def open_bulk(dsn: str, replication: Connection, request: Request, position: int) -> BulkDecoder | None:
    """Give None if the walsender should have the stream from the start."""
    version = request.server_version
    if request.two_phase or version < _FIXED_VERSIONS.get(version // 10000, 0):  # a copied slot is not two-phase
        return None
    if slots.current_lsn(replication) - position < LEAST_BACKLOG:
        return None
    if request.streaming is not Streaming.OFF and replication.value(_STREAMS_EARLY):
        return None
    with suppress(psycopg.Error, TransientError):  # such as no free slot or connection
        connection = connect(dsn, "publisher", "backlog", patience_s=SILENCE_LIMIT_S)
        with suppress(psycopg.Error, TransientError):
            slot = slots.find_slot(connection, request.slot)
            if slot and not slot.failover:  # a copy would not wait for the standbys in synchronized_standby_slots
                return BulkDecoder(connection, request, position)
        connection.close()
    return None


def _suits(messages: int, size: int, log_size: int) -> bool:
    """SQL gains on each message, and loses on each byte."""
    return messages * _MOST_LOG_PER_MESSAGE >= log_size and size <= messages * _LARGEST_MEAN_MESSAGE


class BulkDecoder:
    def __init__(self, connection: Connection, request: Request, position: int) -> None:
        self.connection = connection
        self.position = position  # all transactions below it have been received
        self.in_chunk = False
        self._request = request
        self._slot = f"walbeam_backlog_{secrets.token_hex(8)}"
        connection.configure({"work_mem": "64MB"})
        connection.run(f"{_LIMIT_FILES} AND current_setting('temp_file_limit') = '-1'")
        query = "SELECT lsn FROM pg_copy_logical_replication_slot($1, $2, true)"
        if connection.value(query, request.slot, self._slot) < position:
            self._advance(self._slot, position)
        self._transport = open_transport(connection)
        self.socket = self._transport.socket
        self._rows = bytearray()
        self._restart_lsn = self._slot_now().restart_lsn or 0
        self._chunk_start: int | None = None
        self._reaches_end = self._is_last = False
        self._running = self._running_xids()
        self._messages = self._bytes = 0
        self._asked_at = self._heard_at = self._confirmed_at = time.monotonic()

    def next_chunk(self, halt_lsn: int, confirmed: int) -> bool:
        """Ask for another chunk, unless the walsender would now do better."""
        reread = self.position - self._restart_lsn
        backlog = min(slots.current_lsn(self.connection), halt_lsn) - self.position
        if self._is_last or backlog <= 0 or reread > _LONGEST_REREAD or (self._reaches_end and backlog < LEAST_BACKLOG):
            return False
        if time.monotonic() - self._confirmed_at > _CONFIRM_INTERVAL_S:
            self._confirm(confirmed)
        if self._chunk_start is None:
            self._ask(_FIRST_CHUNK, backlog)
        elif _suits(self._messages, self._bytes, self.position - self._chunk_start):
            self._ask(min(max(_LEAST_CHUNK, 2 * reread), _LARGEST_CHUNK), backlog)
        elif LEAST_BACKLOG <= backlog <= _LONGEST_REREAD + _LARGEST_CHUNK - reread and self._rest_suits():
            self._is_last = True
            self._ask(backlog, backlog)
        return self.in_chunk

    def check_pace(self) -> None:
        """Until a chunk has been read, its statement keeps VACUUM back on the publisher. The walsender does not."""
        if time.monotonic() - self._asked_at > _LONGEST_CHUNK_S:
            raise RestartNeeded("The target is too slow for reading the backlog through SQL.", bulk=False)

    def _ask(self, size: int, backlog: int) -> None:
        self._reaches_end = backlog <= size * 1.1
        request = self._request if self._is_last else replace(self._request, streaming=Streaming.OFF)
        changes = self._changes("get", backlog if self._reaches_end else size, request)
        self._transport.start(f"COPY (SELECT data FROM {changes}) TO STDOUT (FORMAT binary)")
        self.in_chunk, self._chunk_start = True, self.position
        self._asked_at = self._heard_at = time.monotonic()
        self._messages = self._bytes = 0

    def _changes(self, verb: str, size: int, request: Request) -> str:
        bounds = f"{literal(format_lsn(self.position + size))}, {_MOST_MESSAGES}"
        return f"pg_logical_slot_{verb}_binary_changes({literal(self._slot)}, {bounds}, {request.function_arguments()})"

    def _rest_suits(self) -> bool:
        """Whether the rest is large transactions of small rows that have all ended, and so fits in one chunk."""
        # A chunk does not say which rows share an LSN, which `auto` needs to know.
        if self._request.streaming is Streaming.AUTO or self._running & self._running_xids():
            return False
        with self.connection.transaction():
            self.connection.run("SET LOCAL logical_decoding_work_mem = '64kB'")
            sample = self._changes("peek", _SAMPLE, replace(self._request, streaming=Streaming.ON))
            messages, size = self.connection.rows(f"SELECT count(*), coalesce(sum(length(data)), 0) FROM {sample}")[0]
        return _suits(messages, 3 * size, _SAMPLE)  # nothing overlaps with decoding it, so its rows must be smaller

    def _running_xids(self) -> set[str]:
        query = "SELECT transactionid::text FROM pg_locks WHERE locktype = 'transactionid' AND granted"
        return {xid for (xid,) in self.connection.rows(query)}

    def receive(self, wire: bytearray) -> None:
        """Append what has arrived, as the walsender would have sent it. A keepalive ends each chunk."""
        before, unread = len(wire), len(self._rows)
        self._transport.receive(self._rows)
        if len(self._rows) > unread:
            self._heard_at = time.monotonic()
        elif time.monotonic() - self._heard_at > _LONGEST_DECODING_S:
            raise RestartNeeded("A chunk of the backlog takes too long to arrive.", bulk=False)
        while self.in_chunk:
            self._messages += as_log_data(self._rows, wire)
            kind = take_notice(self._rows)
            if kind is None:
                break
            if kind == b"Z":
                slot = self._slot_now()
                self.position, self._restart_lsn = max(self.position, slot.confirmed_lsn or 0), slot.restart_lsn or 0
                wire += struct.pack(">cIcQ9x", b"d", 22, b"k", self.position)
                self.in_chunk = False
        self._bytes += len(wire) - before

    def _confirm(self, lsn: int) -> None:
        slot = slots.find_slot(self.connection, self._request.slot)
        if slot and slot.confirmed_lsn and slot.confirmed_lsn < lsn:
            self._advance(self._request.slot, lsn)
        self._confirmed_at = time.monotonic()

    def close(self) -> None:
        """The temporary slot goes with the connection."""
        if self.in_chunk:
            with suppress(psycopg.Error):
                self.connection.cancel_safe(timeout=1)
        self.socket.close()
        self.connection.close()

    def _slot_now(self) -> slots.Slot:
        slot = slots.find_slot(self.connection, self._slot)
        assert slot, "a temporary slot lasts as long as its connection"
        return slot

    def _advance(self, slot: str, lsn: int) -> None:
        self.connection.run("SELECT pg_replication_slot_advance($1, $2)", slot, format_lsn(lsn))
