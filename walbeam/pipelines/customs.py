"""Settles a run's step, table map and change log against those that the subscription has had so far."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace

from psycopg.types.json import Jsonb

from walbeam.errors import PrerequisiteError
from walbeam.io.catalog import TableName
from walbeam.io.customs import Customs
from walbeam.io.log_directory import LogDirectory
from walbeam.io.store import Store
from walbeam.protocol.lsn import format_lsn

log = logging.getLogger(__name__)


def _completed(wanted: Customs, stored: Customs, name: str) -> Customs:
    """What the run leaves out comes from the store. A step is code, so it cannot."""
    if stored.step and not wanted.step:
        raise PrerequisiteError(
            f"The subscription {name} passes its rows through the step {stored.step}, and this run would let "
            "them through unchanged. Start it from the Python program that has the step."
        )
    return Customs(
        wanted.step, wanted.table_map or stored.table_map, wanted.change_log or stored.change_log, stored.change_log_id
    )


def _with_new_log(customs: Customs, name: str) -> Customs:
    if customs.change_log is None:
        return customs
    return replace(customs, change_log_id=LogDirectory(customs.change_log).create(name))


def for_first_run(wanted: Customs, store: Store) -> Customs:
    """An earlier first run may have been cut off while it waited for its slot, and what it asked for still holds."""
    earlier = store.find()
    return _with_new_log(_completed(wanted, Customs.load(earlier.settings if earlier else {}), store.name), store.name)


def for_later_run(wanted: Customs, store: Store) -> Customs:
    stored = Customs.load(store.subscription().settings)
    customs = _completed(wanted, stored, store.name)
    if customs.table_map != stored.table_map:
        for name in (TableName(row.schema_name, row.table_name) for row in store.tables()):
            if customs.rename(name) != stored.rename(name):
                raise PrerequisiteError(
                    f"The subscription {store.name} has the rows of {name} in {stored.rename(name)}, but this table "
                    f"map says {customs.rename(name)}. Keep the old entry, or make another subscription."
                )
    if customs.change_log and customs.change_log_id:
        LogDirectory(customs.change_log).check(customs.change_log_id)
    elif customs.change_log:
        if store.prepared_xids():
            raise PrerequisiteError(
                "A change log cannot start while prepared transactions are open on the target, as it would lack them. "
                "Run without --change-log until they have ended."
            )
        customs = _with_new_log(customs, store.name)
        position = format_lsn(store.position())
        log.warning("The change log starts at %s. `walbeam resync --all` adds the rows from before.", position)
    if customs.step and not stored.step:
        log.warning("The rows on the target have not been through the step. `walbeam resync --all` replaces them.")
    if customs != stored:
        query = "UPDATE walbeam.subscriptions SET settings = settings || $2 WHERE name = $1"
        store.connection.run(query, store.name, Jsonb(customs.settings()))
    return customs


def without_merging(customs: Customs) -> Callable[[TableName], TableName]:
    """The table map, refusing two tables in one: a TRUNCATE or a resync of either would remove the rows of both."""
    sources: dict[TableName, TableName] = {}

    def rename(table: TableName) -> TableName:
        target = customs.rename(table)
        if sources.setdefault(target, table) != table:
            raise PrerequisiteError(
                f"The table map sends both {sources[target]} and {table} to {target}. Give each a table of its own."
            )
        return target

    return rename
