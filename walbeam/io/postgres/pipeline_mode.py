"""Sends many statements in one round trip, as prepared statements in libpq's pipeline mode.

This works below psycopg's cursors, since the parameters are already in PostgreSQL's own forms.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import psycopg
from psycopg.abc import PQGen
from psycopg.errors import error_from_result
from psycopg.pq import ExecStatus
from psycopg.pq.abc import PGresult
from psycopg.waiting import Ready, Wait

from walbeam.io.postgres.connections import Connection, is_transient
from walbeam.protocol import encodings

MAX_PREPARED = 4000  # each costs the server some tens of kilobytes
_FAILED = (ExecStatus.FATAL_ERROR, ExecStatus.PIPELINE_ABORTED)


class Statement(NamedTuple):
    sql: str
    types: tuple[int, ...] = ()


class BoundStatement(NamedTuple):
    statement: Statement
    parameters: Sequence[bytes | None] = ()
    binary: bool = False
    rows: int | None = None  # how many it must affect
    in_utf8: bool = False  # the parameters are walbeam's own text, and not yet in the connection's encoding


class Outcome(NamedTuple):
    """The results of the calls that went as expected. If there are fewer than calls, the next one did not."""

    results: list[PGresult]
    complete: bool
    error: psycopg.Error | None = None  # None if that call only affected the wrong number of rows


def command(text: str, *parameters: object) -> BoundStatement:
    return BoundStatement(
        Statement(text), [None if value is None else str(value).encode() for value in parameters], in_utf8=True
    )


class StatementPipeline:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._prepared: dict[Statement, bytes] = {}
        self._names_used = 0

    def attempt(self, calls: Iterable[BoundStatement]) -> Outcome:
        """Raises only errors that say nothing about the data, such as a lost connection."""
        expected, results = self._exchange(calls)
        for number, (rows, result) in enumerate(zip(expected, results, strict=True)):
            if result.status in _FAILED:
                return Outcome(results[:number], False, self._error(result))
            if rows is not None and result.command_tuples != rows:
                for later in results[number:]:
                    if later.status == ExecStatus.FATAL_ERROR:
                        self._error(later)
                return Outcome(results[:number], False)
        return Outcome(results, True)

    def run(self, *calls: BoundStatement) -> PGresult:
        """Give the last call's result, or raise the first error."""
        outcome = self.attempt([call._replace(rows=None) for call in calls])
        if outcome.error:
            raise outcome.error
        return outcome.results[-1]

    def _error(self, result: PGresult) -> psycopg.Error:
        error = error_from_result(result, self.connection.info.encoding)
        if is_transient(error):
            raise error
        return error

    def _exchange(self, calls: Iterable[BoundStatement]) -> tuple[list[int | None], list[PGresult]]:
        """libpq sends as its buffer fills, so the server works while later calls are still being made."""
        pgconn, encoding = self.connection.pgconn, self.connection.encoding
        if len(self._prepared) > MAX_PREPARED and pgconn.transaction_status != psycopg.pq.TransactionStatus.INERROR:
            self.connection.run("DEALLOCATE ALL")
            self._prepared.clear()
        pgconn.enter_pipeline_mode()
        preparing: dict[int, Statement] = {}  # by the number of the result
        expected = []
        for number, (statement, parameters, binary, rows, in_utf8) in enumerate(calls):
            if in_utf8 and encoding != encodings.UTF8:
                parameters = [v and encodings.encode(v.decode(), encoding, "replace") for v in parameters]
            expected.append(rows)
            if not parameters:
                pgconn.send_query_params(self.connection.encode(statement.sql), None)
                continue
            name = self._prepared.get(statement)
            if name is None:
                self._names_used += 1
                name = self._prepared[statement] = b"walbeam%d" % self._names_used
                pgconn.send_prepare(name, self.connection.encode(statement.sql), statement.types or None)
                preparing[number + len(preparing)] = statement
            pgconn.send_query_prepared(name, parameters, [1] * len(parameters) if binary else None)
        pgconn.pipeline_sync()
        results = self.connection.wait(self._collect())
        pgconn.exit_pipeline_mode()
        for number in reversed(preparing):
            preparation = results.pop(number)
            if preparation.status in _FAILED:
                del self._prepared[preparing[number]]
                results[number] = preparation
        return expected, results

    def _collect(self) -> PQGen[list[PGresult]]:
        pgconn = self.connection.pgconn
        results: list[PGresult] = []
        while True:
            unsent = pgconn.flush()
            while not pgconn.is_busy():
                result = pgconn.get_result()
                if result is None:
                    if pgconn.status == psycopg.pq.ConnStatus.BAD:
                        raise psycopg.OperationalError("the connection to the target was lost")
                elif result.status == ExecStatus.PIPELINE_SYNC:
                    return results
                else:
                    results.append(result)
            if (yield Wait.RW if unsent else Wait.R) & Ready.R:
                pgconn.consume_input()
