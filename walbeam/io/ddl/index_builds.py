"""Builds a new index of a large table beside the stream, as a step that is put off.

A builder runs the step concurrently. If a later schema change may need the index first, its writer ends the builder and
runs the step itself, since a concurrent build would wait for that writer's transaction.
"""

from __future__ import annotations

from walbeam.io.postgres.connections import Connection
from walbeam.io.state import lock_ids
from walbeam.io.state.store import DeferredStep, Store

_LABEL = "new index "
_LEAST_SIZE = 8 << 20
_END_BUILDER = """
    SELECT pg_terminate_backend(pid) FROM pg_locks
    WHERE locktype = 'advisory' AND classid = $1::oid AND objid = $2::oid AND objsubid = 2 AND pid <> pg_backend_pid()
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"""


def is_slow(target: Connection, table: str, calls_functions: bool) -> bool:
    size: int = target.value("SELECT pg_relation_size($1::regclass)", table)
    return size > (0 if calls_functions else _LEAST_SIZE)


def put_off(store: Store, index: str, creation: str, tables: list[int]) -> None:
    """An interrupted build leaves an invalid index, so the step starts by dropping that."""
    statement = f"DROP INDEX IF EXISTS {index}; {creation};"
    store.defer([{"label": _LABEL + index, "statement": statement, "depth": 0, "tables": tables}])


def is_concurrent(step: DeferredStep) -> bool:
    return step.label.startswith(_LABEL)


def build(store: Store, step: DeferredStep) -> None:
    """For a builder, outside any transaction."""
    target, index = store.connection, step.label.removeprefix(_LABEL)
    creation = step.statement.removeprefix(f"DROP INDEX IF EXISTS {index}; ")
    target.run("SELECT pg_advisory_lock($1::int, $2::int)", lock_ids.INDEX_BUILD, step.id)
    if any(each.id == step.id for each in store.deferred_steps()):
        patience = target.value("SHOW lock_timeout")
        target.configure({"lock_timeout": "0"})  # no write queues up behind these waits
        target.run(f"DROP INDEX CONCURRENTLY IF EXISTS {index}")
        target.run(creation.replace(" INDEX ", " INDEX CONCURRENTLY ", 1))
        store.finish_step(step.id)
        target.configure({"lock_timeout": patience})
    target.run("SELECT pg_advisory_unlock($1::int, $2::int)", lock_ids.INDEX_BUILD, step.id)


def take_over(target: Connection, step: DeferredStep) -> None:
    """For a writer. No builder works on the step until its transaction ends."""
    while not target.value("SELECT pg_try_advisory_xact_lock($1::int, $2::int)", lock_ids.INDEX_BUILD, step.id):
        target.run(_END_BUILDER, lock_ids.INDEX_BUILD, step.id)
        target.run("SELECT pg_sleep(0.01)")
