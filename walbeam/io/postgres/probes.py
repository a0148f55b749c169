"""Asks a question about a table's rows without waiting for whoever has locked the table."""

from __future__ import annotations

import psycopg
from psycopg import errors

from walbeam.io.postgres.connections import Connection

_LIMITS = "SET LOCAL lock_timeout = '100ms'; SET LOCAL statement_timeout = '1s'; SET LOCAL synchronize_seqscans = off"


def probe(connection: Connection, question: str, *parameters: object) -> bool | None:
    """None if the table is locked, gone or closed to the role, or the answer would take long."""
    answer = None
    try:
        with connection.transaction():
            connection.run(_LIMITS)
            answer = bool(connection.value(question, *parameters))
            raise psycopg.Rollback  # gives the lock and the limits back, also inside a longer transaction
    except (errors.QueryCanceled, errors.LockNotAvailable, errors.InsufficientPrivilege, errors.UndefinedTable):
        return None
    return answer
