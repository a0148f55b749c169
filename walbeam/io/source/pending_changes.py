"""Finds out whether the publisher has changes to some tables, without applying or consuming any."""

from __future__ import annotations

import secrets
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing
from typing import NamedTuple

import psycopg

from walbeam.errors import PrerequisiteError
from walbeam.io.postgres.connections import Connection, connect, describe, literal
from walbeam.io.postgres.transport import CopyStream, stream_ended
from walbeam.io.source.pgoutput_options import PgoutputOptions
from walbeam.io.state.store import StoredSubscription
from walbeam.options import Origin, Subscription
from walbeam.protocol import messages
from walbeam.protocol.encodings import wire_encoding

_PING_S = 0.2
_LOG_HEADER = 25
# An open transaction that has written to a table holds both a lock on it and one on its own xid. Autovacuum, which has
# no user, takes the same two to shorten a table.
_OPEN_WRITES = """
    WITH locks AS MATERIALIZED (SELECT * FROM pg_locks WHERE granted)
    SELECT DISTINCT t.pid, p.gid FROM locks t JOIN locks x USING (virtualtransaction)
    LEFT JOIN pg_prepared_xacts p ON p.transaction = x.transactionid
    LEFT JOIN pg_stat_activity a ON a.pid = t.pid
    WHERE t.relation = ANY ($1::oid[]) AND t.mode IN ('RowExclusiveLock', 'AccessExclusiveLock')
        AND t.database = (SELECT oid FROM pg_database WHERE datname = current_database())
        AND x.locktype = 'transactionid' AND x.mode = 'ExclusiveLock' AND (a.usesysid IS NOT NULL OR p.gid IS NOT NULL)
    ORDER BY 1, 2"""


class OpenWrite(NamedTuple):
    pid: int | None
    gid: str | None  # of a prepared transaction


def open_writes(source: Connection, tables: Iterable[int]) -> list[OpenWrite]:
    return [OpenWrite(*row) for row in source.rows(_OPEN_WRITES, list(tables))]


class PendingChanges:
    """Reads a temporary copy of the main slot, so it sees all that was not applied when it was made."""

    def __init__(self, subscription: Subscription, stored: StoredSubscription) -> None:
        self._stored = stored
        self._slot = f"walbeam_lookout_{secrets.token_hex(8)}"
        self._connection = connect(subscription.source, "publisher", "lookout", replication=True)
        try:
            names = f"{literal(stored.name)}, {literal(self._slot)}"  # a replication connection takes no parameters
            self._connection.run(f"SELECT pg_copy_logical_replication_slot({names}, true)")
        except psycopg.Error as error:
            self.close()
            full = isinstance(error, psycopg.errors.ConfigurationLimitExceeded)
            fix = "Drop an unused slot, or raise max_replication_slots." if full else "Run `walbeam check`."
            raise PrerequisiteError(
                f"Cannot make a temporary slot on the publisher: {describe(error)}. {fix}"
            ) from None

    def close(self) -> None:
        self._connection.close()

    def first_change(self, start: int, end: int, oids: Collection[int]) -> int | None:
        """Give the first of the tables that is changed by a commit from `start` to below `end`. Works only once."""
        if start >= end or not oids:
            return None
        version, stored = self._connection.info.server_version, self._stored
        command = PgoutputOptions(version, self._slot, stored.publications, origin=Origin(stored.origin)).start_command(
            start
        )
        encoding, needs_text = self._connection.server_encoding, not command.isascii()
        self._connection.use_encoding(wire_encoding(encoding, encoding, needs_text))  # so that no row can fail
        in_transaction = False
        for data in self._stream(command):
            if data[:1] == b"k":
                if not in_transaction and int.from_bytes(data[1:9]) >= end:
                    break
                continue
            body, changed = data[_LOG_HEADER:], []
            if body[0] in b"IUD":
                changed = [int.from_bytes(body[1:5])]
            elif isinstance(message := messages.decode(body, False), messages.Truncate):
                changed = list(message.relids)
            elif isinstance(message, messages.Begin | messages.Commit):
                in_transaction = isinstance(message, messages.Begin)
                if isinstance(message, messages.Begin) and message.finish_lsn >= end:
                    break
            if wanted := [oid for oid in changed if oid in oids]:
                return wanted[0]
        return None

    def _stream(self, command: str) -> Iterator[bytes]:
        """The contents of the publisher's messages."""
        pinged_at = 0.0
        with closing(CopyStream(self._connection)) as walsender:
            for contents in walsender.take_all(command, _split):
                yield from contents
                if walsender.has_started and time.monotonic() - pinged_at > _PING_S:
                    walsender.send(messages.standby_status(0, ping=True))
                    pinged_at = time.monotonic()
        raise stream_ended()


def _split(wire: bytearray) -> list[bytes]:
    contents = []
    while wire[:1] == b"d" and len(wire) >= (end := max(5, 1 + int.from_bytes(wire[1:5]))):
        contents.append(bytes(wire[5:end]))
        del wire[:end]
    return contents
