"""What --follow-ddl needs."""

from __future__ import annotations

from collections.abc import Iterator

from walbeam.io.ddl import capture
from walbeam.io.postgres.connections import Connection
from walbeam.io.prerequisites.problem import Problem
from walbeam.options import RunOptions


def schema_change_problems(source: Connection, options: RunOptions) -> Iterator[Problem]:
    if not options.follow_ddl:
        return
    if options.no_owner:
        yield Problem(
            "target",
            "With --no-owner, walbeam's role would own what the publisher's roles define, and lend them its rights. "
            "Leave out either that or --follow-ddl.",
        )
    if not capture.may_install(source) and (sql := capture.installation_sql(source)):
        yield Problem("publisher", "--follow-ddl needs event triggers, which only a superuser can install.", sql)
