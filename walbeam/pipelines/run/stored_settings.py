"""Settles the given step, table map, change log and `--copy-schema` against those that the subscription stores."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace

from walbeam.errors import PrerequisiteError
from walbeam.io.changelog.directory import LogDirectory
from walbeam.io.postgres.catalog import TableName
from walbeam.io.state.store import Store
from walbeam.io.state.stored_settings import StoredSettings
from walbeam.protocol.lsn import format_lsn

log = logging.getLogger(__name__)


def _completed(wanted: StoredSettings, stored: StoredSettings, name: str) -> StoredSettings:
    """Settings that were not given come from the store. A step is code, so it has to be given each time."""
    if stored.step and not wanted.step:
        raise PrerequisiteError(
            f"The subscription {name} passes its rows through the step {stored.step}, and this run would let "
            "them through unchanged. Start it from the Python program that has the step."
        )
    return StoredSettings.load(stored.as_json() | wanted.as_json())


def _with_new_log(settings: StoredSettings, name: str) -> StoredSettings:
    if settings.change_log is None:
        return settings
    return replace(settings, change_log_id=LogDirectory(settings.change_log).create(name))


def for_first_run(wanted: StoredSettings, store: Store) -> StoredSettings:
    """An earlier process may have been killed while it waited for its slot, and what it asked for still holds."""
    earlier = store.find()
    return _with_new_log(
        _completed(wanted, StoredSettings.load(earlier.settings if earlier else {}), store.name), store.name
    )


def for_later_run(wanted: StoredSettings, store: Store) -> StoredSettings:
    stored = StoredSettings.load(store.subscription().settings)
    settings = _completed(wanted, stored, store.name)
    if settings.table_map != stored.table_map:
        for name in (TableName(row.schema_name, row.table_name) for row in store.tables()):
            if settings.rename(name) != stored.rename(name):
                raise PrerequisiteError(
                    f"The subscription {store.name} has the rows of {name} in {stored.rename(name)}, but this table "
                    f"map says {settings.rename(name)}. Keep the old entry, or make another subscription."
                )
    if settings.change_log and settings.change_log_id:
        LogDirectory(settings.change_log).check(settings.change_log_id)
    elif settings.change_log:
        if store.prepared_xids():
            raise PrerequisiteError(
                "A change log cannot start while prepared transactions are open on the target, as it would lack them. "
                "Run without --change-log until they have ended."
            )
        settings = _with_new_log(settings, store.name)
        position = format_lsn(store.position())
        log.warning("The change log starts at %s. `walbeam resync --all` adds the rows from before.", position)
    if settings.step and not stored.step:
        log.warning("The rows on the target have not been through the step. `walbeam resync --all` replaces them.")
    if settings != stored:
        store.update_settings(settings.as_json())
    return settings


def without_merging(settings: StoredSettings) -> Callable[[TableName], TableName]:
    """The table map, refusing two tables in one: a TRUNCATE or a resync of either would remove the rows of both."""
    sources: dict[TableName, TableName] = {}

    def rename(table: TableName) -> TableName:
        target = settings.rename(table)
        if sources.setdefault(target, table) != table:
            raise PrerequisiteError(
                f"The table map sends both {sources[target]} and {table} to {target}. Give each a table of its own."
            )
        return target

    return rename
