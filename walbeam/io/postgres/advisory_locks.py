"""Advisory locks that last longer than a transaction."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from walbeam.io.postgres.connections import Connection


@contextmanager
def holding_lock(connection: Connection, lock_id: int) -> Iterator[None]:
    connection.run("SELECT pg_advisory_lock($1::int8)", lock_id)
    try:
        yield
    finally:
        if not connection.closed:
            connection.run("SELECT pg_advisory_unlock($1::int8)", lock_id)
