"""Creates missing objects as they are at the stream's position.

pg_dump does that best, since its tables can be loaded without their indexes. But it sees the publisher's present
catalog. So if that has moved on, its work is undone, and the objects are created from their stored facts.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Iterable

import psycopg

from walbeam.io.ddl.capture import read_all_facts
from walbeam.io.ddl.changes import Following
from walbeam.io.ddl.convergence import Convergence
from walbeam.io.ddl.delta import rank
from walbeam.io.ddl.execution import Obstacle
from walbeam.io.ddl.facts import Facts
from walbeam.io.ddl.follow import in_ddl_settings
from walbeam.io.ddl.scope import Scope
from walbeam.io.postgres.connections import Connection, describe, is_transient
from walbeam.io.postgres.pipeline_mode import StatementPipeline
from walbeam.io.state.followed_objects import FollowedObjects
from walbeam.io.state.store import Store

log = logging.getLogger(__name__)
_MOST_TABLES = 500  # more would not fit in one transaction's share of the lock table


def create_at_position(
    terms: Following,
    source: Connection,
    store: Store,
    tables: Collection[int],
    everything: bool,
    dump: Callable[[], bool],
) -> None:
    """`dump` creates the tables, or `everything`, through the store's connection, and tells whether it could."""
    target, stored = store.connection, FollowedObjects(store)
    if len(tables) > _MOST_TABLES:
        dump()
        return

    def chosen(objects: Iterable[Facts]) -> list[Facts]:
        return [f for f in objects if everything or (f.table or (f["owned_by"] or f.address)[1]) in tables]

    with target.transaction():
        stored.lock(exclusive=True)
        known = chosen(map(Facts.load, stored.everything()))
        with target.transaction():
            is_done = dump() and _shapes(known) == _shapes(chosen(f for some in read_all_facts(source) for f in some))
            if not is_done:
                raise psycopg.Rollback
        if not is_done:
            _create_from_facts(Scope(terms, StatementPipeline(target)), known, tables)


def _shapes(objects: list[Facts]) -> set[object]:
    """Without the texts of definitions, which also change when something that they name is renamed."""
    return {
        (f.address, f.name, "" if f.whole else f.schema, f["type_id"], repr(f["labels"]), repr(f["parents"]))
        for f in objects
    }


def _create_from_facts(scope: Scope, known: list[Facts], tables: Collection[int]) -> None:
    """What fails is left to a later copy, or to the cutover."""
    for facts in sorted((facts for facts in known if not facts.whole), key=rank):
        is_of_table = (facts["owned_by"] or facts.address)[1] in tables
        if not (is_of_table or scope.terms.is_whole):
            continue
        try:
            with scope.target.transaction(), in_ddl_settings(scope.target):
                Convergence(scope, []).create(facts)
        except (Obstacle, psycopg.Error) as error:
            if is_transient(error):
                raise
            log.warning("Could not create the %s %s yet. %s", facts.kind, facts.name, describe(error))
