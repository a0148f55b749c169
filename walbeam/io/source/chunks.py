"""A connection that decodes ranges of the log through SQL, from its own temporary copy of a slot."""

from __future__ import annotations

import secrets
import time
from contextlib import suppress
from dataclasses import replace

import psycopg

from walbeam.io.postgres.connections import Connection, literal
from walbeam.io.postgres.transport import open_transport, take_notice
from walbeam.io.source import slots
from walbeam.io.source.pgoutput_options import PgoutputOptions
from walbeam.options import Streaming
from walbeam.protocol.lsn import format_lsn
from walbeam.protocol.wire import as_log_data

_MOST_MESSAGES = 5_000_000
_SETTINGS = {"work_mem": "64MB"}
_LIMIT_FILES = """
    SELECT set_config('temp_file_limit', '1GB', false)
    WHERE current_setting('is_superuser')::bool AND current_setting('temp_file_limit') = '-1'"""
_COPY_SLOT = "SELECT lsn FROM pg_copy_logical_replication_slot($1, $2, true)"


class ChunkSource:
    """Each chunk holds the transactions whose commit records start in its range."""

    def __init__(self, connection: Connection, request: PgoutputOptions) -> None:
        self.connection = connection
        self.start = self.end = 0  # of the last chunk, as it was asked for
        self.messages = self.size = 0
        self.asked_at = 0.0
        self.in_chunk = False
        self._request = request
        self._slot = f"walbeam_backlog_{secrets.token_hex(8)}"
        connection.configure(_SETTINGS, f"({_LIMIT_FILES})")
        self.position: int = connection.value(_COPY_SLOT, request.slot, self._slot)
        self.restart_lsn = 0  # where the next chunk will start to read; known after the first
        self._transport = open_transport(connection)
        self.socket = self._transport.socket
        self._rows = bytearray()

    def ask(self, start: int, end: int, streaming: Streaming) -> None:
        if streaming is Streaming.PARALLEL:  # a chunk that ends in mid-transaction leaves out up to this much
            self.connection.configure({"logical_decoding_work_mem": "8MB"})
        changes = self._changes("get", start, end, streaming)
        self._transport.start(f"COPY (SELECT data FROM {changes}) TO STDOUT (FORMAT binary)")
        self.start, self.end, self.in_chunk, self.asked_at = start, end, True, time.monotonic()
        self.messages = self.size = 0

    def sample(self, size: int) -> tuple[int, int]:
        """The number and the bytes of the messages in the next piece of log, those of open transactions included."""
        with self.connection.transaction():
            self.connection.run("SET LOCAL logical_decoding_work_mem = '64kB'")
            changes = self._changes("peek", self.position, self.position + size, Streaming.ON)
            messages, total = self.connection.rows(f"SELECT count(*), coalesce(sum(length(data)), 0) FROM {changes}")[0]
        return messages, total

    def receive(self, wire: bytearray) -> bool:
        """Append what has arrived, as the walsender would have sent it. Tell whether anything has."""
        before, unread = len(wire), len(self._rows)
        self._transport.receive(self._rows)
        arrived = len(self._rows) > unread
        while self.in_chunk:
            self.messages += as_log_data(self._rows, wire)
            kind = take_notice(self._rows)
            if kind is None:
                break
            if kind == b"Z":
                slot = slots.find_slot(self.connection, self._slot)
                assert slot and slot.confirmed_lsn and slot.restart_lsn, "it lasts as long as its connection"
                self.position, self.restart_lsn, self.in_chunk = slot.confirmed_lsn, slot.restart_lsn, False
        self.size += len(wire) - before
        return arrived

    def close(self) -> None:
        """The temporary slot goes with the connection."""
        if self.in_chunk:
            with suppress(psycopg.Error):
                self.connection.cancel_safe(timeout=1)
        self.socket.close()
        self.connection.close()

    def _changes(self, verb: str, start: int, end: int, streaming: Streaming) -> str:
        """A FROM clause. It fails if the slot is past `start`."""
        slot, advance = literal(self._slot), ""
        if start != self.position:
            slot, advance = "a.slot_name", f"pg_replication_slot_advance({slot}, {literal(format_lsn(start))}) a, "
        options = replace(self._request, streaming=streaming).function_arguments()
        bounds = f"{literal(format_lsn(end))}, {_MOST_MESSAGES}"
        return f"{advance}pg_logical_slot_{verb}_binary_changes({slot}, {bounds}, {options})"
