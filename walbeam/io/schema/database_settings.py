"""Copies what ALTER DATABASE ... SET and ALTER ROLE ... IN DATABASE ... SET have stored."""

from __future__ import annotations

import logging

import psycopg

from walbeam.io.postgres.connections import Connection, describe, literal, quote
from walbeam.io.state.moved import Kind, Stamps, load_moved, record_moved
from walbeam.io.state.store import Store
from walbeam.options import split_list, unquote

log = logging.getLogger(__name__)
_FENCES = ("default_transaction_read_only", "transaction_read_only")  # they keep the application off the old database
_LIBRARY_LISTS = ("session_preload_libraries", "local_preload_libraries")
_NAME_LISTS = ("search_path", "temp_tablespaces", *_LIBRARY_LISTS)  # as one literal, these would be a single name
_SETTINGS = """
    SELECT coalesce(rolname, ''), split_part(setting, '=', 1), substr(setting, strpos(setting, '=') + 1)
    FROM pg_db_role_setting JOIN pg_database d ON d.oid = setdatabase LEFT JOIN pg_roles r ON r.oid = setrole,
        unnest(setconfig) setting
    WHERE datname = current_database()"""


def _read(connection: Connection) -> dict[tuple[str, str], str]:
    return {(role, name): value for role, name, value in connection.rows(_SETTINGS)}


def move_settings(source: Connection, store: Store) -> int:
    """Give the number of settings made. One that the target has set for itself stays. No value is logged."""
    target, moved = store.connection, load_moved(store, Kind.SETTING)
    present, count = _read(target), 0
    for (role, name), value in _read(source).items():
        label = f"{name} for the role {role}" if role else name
        before, own, stamp = moved.get(label, Stamps()), present.get((role, name)), f"={value}"
        if name in _FENCES or before.source == stamp:
            continue
        if own not in (None, value) and f"={own}" != before.target:
            log.warning("The target keeps its own setting of %s.", label)
            continue
        try:
            with target.transaction():
                _set(target, role, name, value)
                record_moved(store, Kind.SETTING, {label: Stamps(stamp, stamp)})
            count += 1
        except psycopg.Error as error:
            if target.closed:
                raise
            log.warning("The target refuses the setting of %s: %s.", label, describe(error))
    return count


def unfencing_sql(target: Connection) -> str | None:
    """What lets the application write, if the target is read-only by default. walbeam's own sessions override that."""
    query = """
        SELECT format('ALTER DATABASE %I SET %I = off;', current_database(), name) FROM pg_settings
        WHERE name = 'default_transaction_read_only' AND reset_val = 'on'"""
    sql: str | None = target.value(query)
    return sql


def _set(target: Connection, role: str, name: str, value: str) -> None:
    items = [unquote(item) for item in split_list([value])] if name in _NAME_LISTS else [value]
    if name in _LIBRARY_LISTS:  # one that is missing would fail every login
        for library in filter(None, items):
            target.run(f"LOAD {literal(library if name == _LIBRARY_LISTS[0] else f'$libdir/plugins/{library}')}")
    database = f"DATABASE {quote(target.value('SELECT current_database()'))}"
    subject = f"ROLE {quote(role)} IN {database}" if role else database
    target.run(f"ALTER {subject} SET {quote(name)} TO {', '.join(map(literal, items or ['']))}")
