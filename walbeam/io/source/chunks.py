"""A connection that decodes ranges of the log through SQL, from its own temporary copy of a slot."""

from __future__ import annotations

import secrets
import time
from contextlib import suppress
from dataclasses import replace

import psycopg

from walbeam.io.postgres.connections import Connection, literal
from walbeam.io.postgres.transport import CopyStream
from walbeam.io.source import slots
from walbeam.io.source.pgoutput_options import PgoutputOptions
from walbeam.options import Streaming
from walbeam.protocol.lsn import format_lsn
from walbeam.protocol.wire import as_log_data

TEMPORARY_FILE_CAP = "1GB"
MOST_MESSAGES = 5_000_000
# The publisher sends nothing while it collects a chunk, so it would not notice otherwise that walbeam has gone.
_SETTINGS = {"work_mem": "64MB", "client_connection_check_interval": "1s"}
_IS_CAPPED = f"""
    SELECT pg_size_bytes(current_setting('temp_file_limit')) BETWEEN 0 AND pg_size_bytes('{TEMPORARY_FILE_CAP}')"""
_MAY_CAP = "SELECT has_parameter_privilege('temp_file_limit', 'SET')"
_COPY_SLOT = "SELECT lsn FROM pg_copy_logical_replication_slot($1, $2, true)"


def cap_temporary_files(connection: Connection) -> bool:
    """Tell whether the server now enforces the cap on this session. A small log can decode to any size."""
    if connection.value(_IS_CAPPED):
        return True
    is_superuser = connection.info.parameter_status("is_superuser") == "on"
    may_cap = is_superuser or (connection.info.server_version >= 150000 and connection.value(_MAY_CAP))
    if may_cap:
        connection.configure({"temp_file_limit": TEMPORARY_FILE_CAP})
    return bool(may_cap)


class ChunkSource:
    """Each chunk holds the transactions whose commit records start in its range."""

    def __init__(self, connection: Connection, options: PgoutputOptions) -> None:
        self.connection = connection
        self.start = 0  # of the last chunk
        self.messages = self.size = 0
        self.asked_at = 0.0
        self.in_chunk = False
        self._options = options
        self._slot = f"walbeam_backlog_{secrets.token_hex(8)}"
        connection.configure(_SETTINGS)
        connection.use_encoding(options.encoding)
        self.position: int = connection.value(_COPY_SLOT, options.slot, self._slot)
        self.restart_lsn = 0  # where the next chunk will start to read; known after the first
        self._rows = CopyStream(connection)
        self.socket = self._rows.socket

    def ask(self, start: int, end: int, streaming: Streaming) -> None:
        changes = self._changes("get", start, end, streaming)
        self._rows.start(f"COPY (SELECT data FROM {changes}) TO STDOUT (FORMAT binary)")
        self.start, self.in_chunk, self.asked_at = start, True, time.monotonic()
        self.messages = self.size = 0

    def sample(self, size: int) -> tuple[int, int]:
        """The number and the bytes of the messages in the next `size` of log, those of open transactions included."""
        with self.connection.transaction():
            self.connection.run("SET LOCAL logical_decoding_work_mem = '64kB'")
            changes = self._changes("peek", self.position, self.position + size, Streaming.ON)
            messages, total = self.connection.rows(f"SELECT count(*), coalesce(sum(length(data)), 0) FROM {changes}")[0]
        return messages, total

    def receive(self, wire: bytearray) -> bool:
        """Append what has arrived, as the walsender would have sent it. Tell whether anything has."""
        before, arrived = len(wire), self._rows.receive()
        self.messages += sum(self._rows.take(lambda rows: as_log_data(rows, wire)))
        self.size += len(wire) - before
        if self._rows.has_ended:
            slot = slots.find_slot(self.connection, self._slot)
            assert slot and slot.confirmed_lsn and slot.restart_lsn, "a temporary slot outlasts its chunks"
            self.position, self.restart_lsn, self.in_chunk = slot.confirmed_lsn, slot.restart_lsn, False
        return arrived > 0

    def close(self) -> None:
        """The temporary slot goes with the connection."""
        if self.in_chunk:
            with suppress(psycopg.Error):
                self.connection.cancel_safe(timeout=1)
        self._rows.close()

    def _changes(self, verb: str, start: int, end: int, streaming: Streaming) -> str:
        """A FROM clause. It fails if the slot is past `start`."""
        slot, advance = literal(self._slot), ""
        if start != self.position:
            slot, advance = "a.slot_name", f"pg_replication_slot_advance({slot}, {literal(format_lsn(start))}) a, "
        options = replace(self._options, streaming=streaming).function_arguments()
        bounds = f"{literal(format_lsn(end))}, {MOST_MESSAGES}"
        return f"{advance}pg_logical_slot_{verb}_binary_changes({slot}, {bounds}, {options})"
