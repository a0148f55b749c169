"""Says how to mend a subscribed table: for `walbeam check`, and when the target has stopped a stream."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import psycopg

from walbeam.errors import RefusedError, WalbeamError
from walbeam.io.postgres.catalog import TableName
from walbeam.io.postgres.connections import Connection, quote
from walbeam.io.postgres.inheritance import read_inheritance
from walbeam.io.prerequisites import Problem, table_problems
from walbeam.io.prerequisites.columns import CopiedTable
from walbeam.io.prerequisites.problem import resync_command
from walbeam.io.source.publications import PublishedTable, published_tables
from walbeam.io.state.store import Store
from walbeam.io.state.stored_settings import StoredSettings
from walbeam.io.state.table_definitions import save_definitions
from walbeam.io.target.column_history import LACKS_COLUMN
from walbeam.io.verify.drift import Drift, find_drift
from walbeam.options import RunOptions
from walbeam.protocol.lsn import format_lsn

if TYPE_CHECKING:  # `check` uses this module too, and starts faster without these
    from walbeam.pipelines.context import Context

_ENDING = "\nThe stream has stopped at"  # of the messages of `refusal`
_NO_PARTITION = "no partition of relation"
_SHOWN_PROBLEMS = 5


def subscribed_table_problems(
    source: Connection,
    store: Store,
    options: RunOptions,
    tables: Sequence[PublishedTable],
    publications: Sequence[str],
    drift: Drift,
) -> list[Problem]:
    """Like `table_problems`, with advice that is right for the rows that the target has already."""
    rename = StoredSettings.load(store.subscription().settings).rename
    copied = {
        row.source_oid: CopiedTable(row.label, rename(TableName(row.schema_name, row.table_name)), definition)
        for row in store.tables()
        if (definition := drift.definitions.get(row.source_oid))
    }
    return list(dict.fromkeys(table_problems(store.connection, tables, options, rename, source, publications, copied)))


def with_advice(context: Context, error: BaseException) -> BaseException:
    """A refused transaction's error, with the SQL that mends its table. Any other error stays as it is.

    `skip` is not offered where the next transactions would be refused too, since it would only lose them one by one.
    """
    cause, is_refusal, _ = str(error).rpartition(_ENDING)
    if not (isinstance(error, RefusedError) and is_refusal):
        return error
    problems: list[Problem] = []
    if error.table and not error.conflict:
        with suppress(WalbeamError, psycopg.Error):  # the refusal matters more than the advice
            problems = _problems_of(context, error.table, cause)
    lines = [] if any(problem.cause.startswith(cause) for problem in problems) else [cause]
    lines += map(str, problems[:_SHOWN_PROBLEMS])
    lines += ["`walbeam check` lists more."] * (len(problems) > _SHOWN_PROBLEMS)
    lsn = format_lsn(error.lsn)
    if context.may_retry(error):
        ending = (
            f"The stream waits at the transaction that finishes at {lsn}. Mend the target, and it goes on by itself"
        )
    else:
        ending = f"The stream has stopped at the transaction that finishes at {lsn}. Mend the target and run again"
    if _NO_PARTITION in cause or LACKS_COLUMN in cause or any(problem.fatal or problem.recurs for problem in problems):
        ending += "."
    else:
        ending += f". Or pass over that whole transaction with: walbeam skip {lsn}"
    error.args = ("\n".join([*lines, ending]),)
    return error


def _problems_of(context: Context, label: str, cause: str) -> list[Problem]:
    """The target's problems with one table, which `label` names as either side does, and with its ancestors."""
    source, store, publications = context.source, context.store, context.stored.publications
    names = {row.source_oid: TableName(row.schema_name, row.table_name) for row in store.tables()}
    oid = next((oid for oid, name in names.items() if label in (str(name), str(context.rename(name)))), None)
    if oid is None:
        return []
    family = {names[oid], *read_inheritance(source).ancestors(names[oid])}
    tables = [table for table in published_tables(source, publications) if names.get(table.oid) in family]
    drift = find_drift(source, store)
    save_definitions(store, drift.updates)  # the next advice must know what this one was based on
    found = subscribed_table_problems(source, store, context.options, tables, publications, drift)
    problems = [problem for problem in found if problem.side == "target"]
    _, lacks_column, column = cause.removesuffix(".").partition(f" {LACKS_COLUMN} ")
    if lacks_column and not any(problem.fatal for problem in problems):
        way_out = (
            f"{cause} The publisher no longer has it, but older changes do. If it was renamed, run "
            f"`{resync_command([str(names[oid])])}`. Otherwise add it until the stream has passed them."
        )
        name = context.rename(names[oid])
        root = [name, *read_inheritance(store.connection, partitions_only=True).ancestors(name)][-1]
        problems.insert(0, Problem("target", way_out, f"ALTER TABLE {quote(*root)} ADD COLUMN {quote(column)} text;"))
    return problems
