"""Applies changes to a table whose checks, indexes or defaults are code that must run with its owner's rights."""

from __future__ import annotations

import re

import psycopg

from walbeam.io.postgres.connections import Connection, describe, is_transient, literal
from walbeam.io.postgres.pipeline_mode import BoundStatement
from walbeam.io.target import barriers
from walbeam.io.target.as_owner import run_as
from walbeam.io.target.bind import Binder
from walbeam.io.target.mapping import refusal
from walbeam.protocol.changes import Change, read_changes, transaction_starts
from walbeam.protocol.runs import Run

_PARAMETER = re.compile(r"""("[^"]*"|'[^']*')|\$(\d+)""")


def write_as_owner(target: Connection, binder: Binder, run: Run, owner: str) -> None:
    """The run has one table, in the text format. Any conflict stops the stream, since judging it would run the code."""
    (table,) = run.tables.values()
    mapping = binder.statements(table).mapping
    types = {column.type_oid: column.type_sql for column in mapping.columns}
    changes = (
        change for change in read_changes(run.payload, run.tables, 0, len(run.payload)) if isinstance(change, Change)
    )
    statements = [(_with_values(target, call, types), call.rows) for call in binder.for_changes(run, changes)]
    if not statements:
        return
    try:
        with target.transaction():
            run_as(target, owner, mapping.target.name.schema, statements)
    except psycopg.Error as error:
        if is_transient(error):
            raise
        starts, lsns = transaction_starts(run.payload)
        if len(starts) < 2:
            cause = (
                f"The target refuses a change to {mapping.target.name}, made as its owner {owner}: {describe(error)}."
            )
            raise refusal(cause, lsns[0] if lsns else run.finish_lsn) from None
        middle = starts[len(starts) // 2]
        for start, end in ((0, middle), (middle, len(run.payload))):  # to find the transaction at fault
            write_as_owner(target, binder, barriers.excerpt(run, start, end), owner)


def _with_values(target: Connection, call: BoundStatement, types: dict[int, str]) -> str:
    def value(found: re.Match[str]) -> str:
        if found[1]:
            return found[1]
        place = int(found[2]) - 1
        sent = call.parameters[place]
        return f"({literal(None if sent is None else target.decode(sent))}::{types[call.statement.types[place]]})"

    return _PARAMETER.sub(value, call.statement.sql)
