"""The planner settings of a writer's connection, and the exceptions that some statements need."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from walbeam.io.postgres.pipeline_mode import BoundStatement, command

PLANNER_SETTINGS = {
    "enable_seqscan": "off",
    "enable_incremental_sort": "off",  # it would let an index on a part of the key give the key's order
    "constraint_exclusion": "off",
    "plan_cache_mode": "force_generic_plan",
    "work_mem": "64MB",
} | {
    f"enable_{method}": "on"
    for method in ("indexscan", "bitmapscan", "tidscan", "hashjoin", "nestloop", "sort", "partition_pruning")
}

Exceptions = frozenset[tuple[str, str]]
USUAL: Exceptions = frozenset()
HASH_JOIN = frozenset({("enable_nestloop", "off")})
OWN_INDEX = frozenset({("enable_sort", "off")})
NO_BITMAPS = frozenset({("enable_bitmapscan", "off")})
# A generic plan locks every partition with all its indexes. A custom one locks those that the parameters leave.
CUSTOM_PLAN = frozenset({("plan_cache_mode", "force_custom_plan")})


def switch(before: Exceptions, after: Exceptions) -> list[BoundStatement]:
    values = {name: PLANNER_SETTINGS[name] for name, _ in before - after} | dict(after - before)
    return [command(f"SET LOCAL {name} = {value}") for name, value in values.items()]


def is_switch(call: BoundStatement) -> bool:
    return call.statement.sql.startswith("SET LOCAL ")


def with_settings(calls: Iterable[tuple[Exceptions | None, BoundStatement]]) -> Iterator[BoundStatement]:
    """Put the planner settings that each statement needs before it. A statement with None needs no particular ones.

    They are set for each execution, since the server may plan a prepared statement anew at any of them.
    """
    current = USUAL
    for wanted, call in calls:
        if wanted is not None and wanted is not current:
            yield from switch(current, wanted)
            current = wanted
        yield call
    yield from switch(current, USUAL)
