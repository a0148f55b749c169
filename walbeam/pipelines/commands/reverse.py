"""`cutover --reverse`: ends the subscription, and makes one in the other direction, under the same names.

Both at once would send each change back and forth, since PostgreSQL 14 and 15 cannot filter by origin.
"""

from __future__ import annotations

import json
import time
from collections.abc import Iterable
from contextlib import closing

from walbeam.errors import PrerequisiteError, WalbeamError
from walbeam.io import prerequisites
from walbeam.io.postgres.connections import Connection, quote
from walbeam.io.prerequisites import Problem
from walbeam.io.schema.alterations import Options, stop_firing_in_replication
from walbeam.io.schema.checks import lift_checks_against_old_rows
from walbeam.io.schema.reverse_publications import create_publications, drop_publications
from walbeam.io.schema.scope import read_scope
from walbeam.io.source import slots
from walbeam.io.source.pending_changes import PendingChanges
from walbeam.io.source.publications import published_tables
from walbeam.io.state.lease import is_running
from walbeam.io.state.moved import Kind, Stamps, load_moved, record_moved
from walbeam.io.state.store import Store
from walbeam.io.state.stored_settings import RETIRED, WAY_BACK, read_settings
from walbeam.options import RunOptions, Subscription
from walbeam.pipelines.commands import admin
from walbeam.pipelines.run.subscriber import Subscriber
from walbeam.runners import Engine

_RETIRES_WITHIN_S = 30.0


def check_way_back(source: Connection, store: Store) -> None:
    """Raise before anything is changed. In these problems, the servers have their new parts."""
    settings, stored, target = read_settings(store), store.subscription(), store.connection
    if settings.step or settings.table_map:
        raise PrerequisiteError("--reverse cannot undo a step or a table map. Leave it out.")
    for table in published_tables(source, stored.publications):
        if json.loads(table.selection)["columns"] or table.filters:
            raise PrerequisiteError(
                f"--reverse could overwrite the rows or columns of {table.label} that are not published. Leave it out."
            )
    if Store(source, store.name).find():
        raise PrerequisiteError(f"The old server has a subscription named {store.name} already. Drop that one first.")
    options = RunOptions(copy_data=False, copy_schema=settings.copy_schema)
    _require(prerequisites.publisher_problems(target, options), prerequisites.target_problems(source, options))


def set_up_way_back(subscription: Subscription, source: Connection, store: Store, engine: Engine, lsn: int) -> None:
    """`lsn` is where the cutover found the publisher's writes to have ended."""
    settings, target, publications = read_settings(store), store.connection, store.subscription().publications
    backward = Subscription(subscription.target, subscription.source, tuple(map(quote, publications)), store.name)
    options = RunOptions(copy_data=False, until="now")
    moved = {kind: load_moved(store, kind) for kind in (Kind.ROWS, Kind.LARGE_OBJECT, Kind.SETTING)}
    created = create_publications(source, target, publications)
    try:
        tables = published_tables(target, publications)
        _require(prerequisites.table_problems(source, tables, options, lambda name: name, target, publications))
        _retire(subscription, source, store, lsn)
    except BaseException:
        store.update_settings({RETIRED: None})
        drop_publications(target, created)
        raise
    admin.drop(subscription)
    try:
        Subscriber(backward, options, engine).run()
    except WalbeamError as error:
        raise WalbeamError(
            f"The target is ready and the subscription is dropped, but the way back failed: {error}\nBefore the first "
            f"write, swap --source and --target and run: walbeam run --publication {','.join(publications)} "
            "--no-copy-data --until now"
        ) from None
    old = Store(source, store.name)
    with source.transaction():
        old.update_settings({WAY_BACK: True, "copy_schema": settings.copy_schema, "no_owner": settings.no_owner})
        record_moved(old, Kind.PREPARED, {"": Stamps()})
        for kind, records in moved.items():
            record_moved(old, kind, {name: Stamps(*reversed(stamps)) for name, stamps in records.items()})
        if settings.copy_schema:
            lift_checks_against_old_rows(target, source, tables)
            stop_firing_in_replication(old, read_scope(target, tables, settings).objects, Options(target))


def _require(*groups: Iterable[Problem]) -> None:
    servers = {"publisher": "new server", "target": "old server"}
    if fatal := [problem for group in groups for problem in group if problem.fatal]:
        lines = [p.cause + (f" Run on the {servers[p.side]}: {p.sql}" if p.sql else "") for p in fatal]
        heading = "For the way back, the new server is the publisher and the old one the target."
        raise PrerequisiteError("\n".join([heading, *lines]))


def _retire(subscription: Subscription, source: Connection, store: Store, lsn: int) -> None:
    """Have `walbeam run` exit, and make sure that nothing is left for it."""
    store.update_settings({RETIRED: True})
    deadline = time.monotonic() + _RETIRES_WITHIN_S
    while is_running(store.connection, store.name):
        if time.monotonic() > deadline:
            raise PrerequisiteError("`walbeam run` does not exit. Stop it, and run `walbeam cutover --reverse` again.")
        time.sleep(0.05)
    if store.has_unlogged_changes():
        raise PrerequisiteError("The change log lacks the last changes. Run `walbeam run --until now`, and try again.")
    with closing(PendingChanges(subscription, store.subscription())) as pending:
        oids = {row.source_oid for row in store.tables()}
        if pending.first_change(max(lsn, store.position()), slots.now_lsn(source), oids):
            raise PrerequisiteError("The publisher is still being written to. Stop its writers, and try again.")
