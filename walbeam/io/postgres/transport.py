"""The bytes of a replication stream or a COPY, in and out.

libpq hands over one message at a time, which costs as much as decoding it. So a connection without encryption is read
straight from its socket once libpq has logged in.
"""

from __future__ import annotations

import os
import select
import socket
import struct
from collections.abc import Callable, Iterator
from typing import TypeVar

import psycopg
from psycopg.errors import error_from_result
from psycopg.pq import ExecStatus
from psycopg.pq.abc import PGresult

from walbeam.errors import ProtocolError, TransientError
from walbeam.io.postgres.connections import Connection, Interrupted

_HEADER = struct.Struct(">cI")
_CHUNK = 1 << 20
_WORTH_ANOTHER_READ = 2 << 10
_LAST_WORDS_S = 5.0
_POLL_S = 0.2

Taken = TypeVar("Taken")


def stream_ended() -> TransientError:
    return TransientError("The publisher has closed the stream.")


class CopyStream:
    """What the server sends for a COPY TO or a START_REPLICATION. It owns the connection from here on."""

    def __init__(self, connection: Connection) -> None:
        self.wire = bytearray()  # messages as the server has framed them; the last may be incomplete
        self.has_started = self.has_ended = False
        self._connection = connection
        self._link = _Libpq(connection) if connection.is_encrypted else _Plain(connection)
        self._is_replication = False
        self.socket = self._link.socket
        self.send = self._link.send
        self.finish = self._link.finish  # asks the publisher to end the stream; `receive` raises once it has

    def start(self, command: str) -> None:
        self.has_started = self.has_ended = False
        self._is_replication = command.startswith("START_REPLICATION")
        self._link.start(self._connection.encode(command))

    def receive(self) -> int:
        """Add what has arrived to the wire, and give its size. Does not block."""
        before = len(self.wire)
        self._link.receive(self.wire)
        return len(self.wire) - before

    def take(self, take_data: Callable[[bytearray], Taken]) -> list[Taken]:
        """Go through the wire. `take_data` removes CopyData messages from its start, and this deals with all others."""
        taken = [take_data(self.wire)]
        while len(self.wire) >= (end := max(5, 1 + int.from_bytes(self.wire[1:5]))) and self.wire[0] != ord("d"):
            kind, body = bytes(self.wire[:1]), bytes(self.wire[5:end])
            del self.wire[:end]
            if kind == b"E":
                raise _server_error(body, self._connection)
            if kind not in b"WHcCZNS":
                raise ProtocolError(f"the publisher sent an unexpected message of type {kind!r}")
            self.has_started |= kind in b"WH"
            self.has_ended |= kind in (b"cC" if self._is_replication else b"Z")  # a shutdown sends no more than C
            taken.append(take_data(self.wire))
        return taken

    def take_all(self, command: str, take_data: Callable[[bytearray], Taken]) -> Iterator[Taken]:
        """Run a command to its end. While the server is silent, this still gives something a few times a second."""
        self.start(command)
        while not self.has_ended:
            if self._connection.stop and self._connection.stop.is_set():
                raise Interrupted("stopped")
            if select.select([self.socket], [], [], _POLL_S)[0]:
                self.receive()
            yield from self.take(take_data)

    def close(self) -> None:
        self.socket.close()
        self._connection.close()


def _server_error(fields: bytes, connection: Connection) -> psycopg.Error:
    """Read the body of an ErrorResponse."""
    texts = {field[:1]: connection.decode(field[1:]) for field in fields.split(b"\0") if field}
    message = texts.get(b"M", "") + (f" ({texts[b'D'].rstrip('.')})" if b"D" in texts else "")
    try:
        return psycopg.errors.lookup(texts.get(b"C", ""))(message)
    except KeyError:
        return psycopg.DatabaseError(message)


class _Plain:
    def __init__(self, connection: Connection) -> None:
        self.socket = socket.socket(fileno=os.dup(connection.pgconn.socket))
        self._chunk = memoryview(bytearray(_CHUNK))

    def start(self, command: bytes) -> None:
        self._send(b"Q", command + b"\0")

    def receive(self, wire: bytearray) -> None:
        filled, ended = 0, False
        try:
            while filled < _CHUNK and not ended:  # each read opens the window for more
                count = self.socket.recv_into(self._chunk[filled:], 0, socket.MSG_DONTWAIT)
                filled, ended = filled + count, count == 0
                if count < _WORTH_ANOTHER_READ:
                    break
        except OSError as error:
            ended = not isinstance(error, BlockingIOError)
        if ended and not filled:
            raise stream_ended()
        wire += self._chunk[:filled]

    def send(self, data: bytes) -> None:
        self._send(b"d", data)

    def finish(self) -> None:
        self._send(b"X", b"")

    def _send(self, kind: bytes, body: bytes) -> None:
        try:
            self.socket.sendall(_HEADER.pack(kind, len(body) + 4) + body)
        except OSError:
            raise stream_ended() from None


class _Libpq:
    def __init__(self, connection: Connection) -> None:
        self.socket = socket.socket(fileno=os.dup(connection.pgconn.socket))
        self._pgconn = connection.pgconn
        self._started = False

    def start(self, command: bytes) -> None:
        self._pgconn.send_query(command)

    def receive(self, wire: bytearray) -> None:
        pgconn, pack = self._pgconn, _HEADER.pack
        limit = len(wire) + _CHUNK
        pgconn.consume_input()
        if not self._started:
            if pgconn.is_busy():
                return
            self._check_result(ExecStatus.COPY_BOTH, ExecStatus.COPY_OUT)
            self._started = True
            wire += pack(b"W", 4)
        while True:
            size, data = pgconn.get_copy_data(1)
            if size > 0:
                wire += pack(b"d", size + 4)
                wire += data
            elif size < 0:
                self._check_result(ExecStatus.COMMAND_OK)
                self._started = False
                wire += pack(b"c", 4) + pack(b"Z", 4)
                return
            elif len(wire) < limit and self._has_input():
                pgconn.consume_input()
            else:
                return

    def send(self, data: bytes) -> None:
        self._pgconn.put_copy_data(data)
        self._pgconn.flush()

    def finish(self) -> None:
        self._pgconn.put_copy_end()
        self._pgconn.flush()

    def _has_input(self) -> bool:
        try:
            return bool(self.socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
        except OSError:
            return False

    def _check_result(self, *expected: ExecStatus) -> None:
        """A command's last result is followed by None, which must be taken before the next command."""
        result = self._next_result()
        if result and result.status in (ExecStatus.COMMAND_OK, ExecStatus.FATAL_ERROR):
            self._next_result()
        if result and result.status == ExecStatus.FATAL_ERROR:
            raise error_from_result(result)
        if result is None or result.status not in expected:
            raise stream_ended()

    def _next_result(self) -> PGresult | None:
        while self._pgconn.is_busy():
            if not select.select([self.socket], [], [], _LAST_WORDS_S)[0]:
                raise stream_ended()
            self._pgconn.consume_input()
        return self._pgconn.get_result()
