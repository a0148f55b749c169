"""What a subscription needs of both servers. Each check yields its problems, with the cause and the fix."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Iterator, Sequence

from walbeam.errors import PrerequisiteError
from walbeam.io.catalog import TableName, describe_tables, missing_table
from walbeam.io.connections import Connection
from walbeam.io.publications import PublishedTable
from walbeam.options import Origin, RunOptions

_SHOWN_PROBLEMS = 10


def require(*groups: Iterator[str]) -> None:
    problems = [problem for group in groups for problem in group]
    if problems:
        more = len(problems) - _SHOWN_PROBLEMS
        rest = [f"And {more} more, which `walbeam check` lists."] if more > 0 else []
        raise PrerequisiteError("\n".join(problems[:_SHOWN_PROBLEMS] + rest))


def server_problems(source: Connection, target: Connection, options: RunOptions) -> Iterator[str]:
    # Copies of one cluster share their system id, so this asks the servers themselves.
    probe = secrets.randbits(62)
    with target.transaction():
        target.run("SELECT pg_advisory_xact_lock($1::int8)", probe)
        distinct = source.value("SELECT pg_try_advisory_xact_lock($1::int8)", probe)
    if not distinct:
        yield "The source and the target are the same database. Point --target at another one."
    if (level := source.value("SHOW wal_level")) != "logical":
        yield f"The publisher has wal_level = {level}. Run there, then restart it: ALTER SYSTEM SET wal_level = logical;"
    wanted = (
        ("--two-phase", options.two_phase, 15),
        ("--origin none", options.origin is Origin.NONE, 16),
        ("--failover", options.failover, 17),
    )
    for flag, chosen, major in wanted:
        if chosen and source.info.server_version < major * 10000:
            yield f"{flag} needs PostgreSQL {major} or later on the publisher. Leave it out."
    if options.two_phase and target.value("SHOW max_prepared_transactions") == "0":
        yield (
            "--two-phase needs prepared transactions on the target. Run there, then restart it: "
            "ALTER SYSTEM SET max_prepared_transactions = 100;"
        )


def table_problems(
    target: Connection, tables: Sequence[PublishedTable], options: RunOptions, rename: Callable[[TableName], TableName]
) -> Iterator[str]:
    names = [rename(TableName(table.schema, table.name)) for table in tables]
    described = describe_tables(target, names)
    for table, name in zip(tables, names, strict=True):
        try:
            if name in described:
                described[name].columns_named(column.name for column in table.columns)
            elif not options.copy_schema:
                raise missing_table(name)
        except PrerequisiteError as problem:
            yield str(problem)
