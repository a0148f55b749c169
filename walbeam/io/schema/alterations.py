"""Repeats on the target what the publisher has altered or dropped since walbeam created an object there.

The record of each created object holds the options that the publisher's had then. Only those that have changed since
are brought, so what the user has changed on the target stays.
"""

from __future__ import annotations

import json
import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from importlib import resources
from typing import NamedTuple

import psycopg

from walbeam.io.postgres.connections import Connection, describe, is_transient
from walbeam.io.schema.dependencies import RELATION
from walbeam.io.schema.dump import Address
from walbeam.io.schema.objects import DatabaseObject, plain_spelling, read_objects
from walbeam.io.state.moved import Kind, Stamps, load_moved, record_moved
from walbeam.io.state.store import Store

log = logging.getLogger(__name__)
_QUERY = resources.files(__package__).joinpath("alterations.sql").read_text()
_NEVER_DROPPED = ("table", "extension", "default acl", "default value")  # these hold rows, or have no DROP
_CONSTRAINT = re.compile(r'((?:"[^"]*")+|\S+) on (.*)', re.DOTALL)


class Option(NamedTuple):
    setting: str | None  # as SQL
    reset: str | None  # as SQL
    fires_in_replication: bool

    @property
    def value(self) -> str:
        return plain_spelling(self.setting or "")


class Options:
    """The options of all of one server's objects."""

    def __init__(self, connection: Connection) -> None:
        self._options: dict[Address, dict[str, Option]] = defaultdict(dict)
        with connection.transaction():
            connection.run("SET LOCAL jit = off")
            for catalog, oid, name, *facts in connection.rows(_QUERY):
                self._options[catalog, oid][plain_spelling(name)] = Option(*facts)

    def of(self, each: DatabaseObject) -> dict[str, Option]:
        comments = {f"comment {name}": Option(None, each.commenting(name, None), False) for name in each.comments}
        return self._options.get(each.address, {}) | comments

    def firing_in_replication(self, objects: Iterable[DatabaseObject]) -> list[DatabaseObject]:
        return [each for each in objects if any(option.fires_in_replication for option in self.of(each).values())]

    def as_created(self, objects: Iterable[DatabaseObject]) -> dict[str, Stamps]:
        """The records for these objects of the publisher. No trigger or rule fires for replicated rows at first."""
        return {
            each.key: _record(each, {name: o.value for name, o in self.of(each).items() if not o.fires_in_replication})
            for each in objects
        }


def _record(each: DatabaseObject, values: Mapping[str, str]) -> Stamps:
    return Stamps(json.dumps({"oid": each.address[1], "options": values}))


def _records(store: Store) -> dict[str, tuple[int, dict[str, str]]]:
    """For each created object's key: its OID on the publisher, and the values of its options there."""
    loaded = {
        key: json.loads(stamps.source) for key, stamps in load_moved(store, Kind.CREATED).items() if stamps.source
    }
    return {key: (record["oid"], record["options"]) for key, record in loaded.items()}


def follow_options(store: Store, objects: Iterable[DatabaseObject], options: Options, firing: bool) -> list[str]:
    """`objects` and `options` are the publisher's. Give what could not be done.

    Only with `firing` does a trigger or rule begin to fire for replicated rows.
    """
    target, records = store.connection, _records(store)
    present, own_options = {each.key: each for each in read_objects(target)}, Options(target)
    changed: dict[str, Stamps] = {}
    statements: dict[str, str] = {}  # each with its object's key
    redefined = []
    for each in (each for each in objects if each.key in records and each.key in present):
        (oid, before), now, own = records[each.key], options.of(each), own_options.of(present[each.key])
        if not firing:
            now = {name: o for name, o in now.items() if not o.fires_in_replication or before.get(name) == o.value}
        values = {name: option.value for name, option in now.items()}
        for name in (name for name in before | values if before.get(name) != values.get(name)):
            changed[each.key] = _record(each._replace(address=(each.address[0], oid)), values)
            if name in now:
                sql = None if name in own and own[name].value == values[name] else now[name].setting
            else:
                sql = own[name].reset if name in own else None
            if sql and name == "definition":
                redefined.append(each.key)
            elif sql:
                statements[sql] = each.key
    failures = _run_all(target, list(statements))
    unfinished = {*redefined, *(statements[sql] for sql in failures)}
    record_moved(store, Kind.CREATED, {key: record for key, record in changed.items() if key not in unfinished})
    return [f"the {key}, as the publisher defines it" for key in redefined] + [
        f"a change of the {statements[sql]}, which fails ({cause}): {sql};" for sql, cause in failures.items()
    ]


def follow_drops(store: Store, on_publisher: Iterable[DatabaseObject]) -> int:
    """Drop what walbeam has created and the publisher no longer has, but for tables. Give the number dropped."""
    target, records = store.connection, _records(store)
    oids = {each.key: each.address[1] for each in on_publisher}
    present = read_objects(target)
    relations = {each.address[1]: each.key for each in present if each.address[0] == RELATION}
    foreign_keys = {oid for (oid,) in target.rows("SELECT oid FROM pg_constraint WHERE contype = 'f'")}
    living = set(oids.values())

    def is_gone(each: DatabaseObject) -> bool:
        if each.key not in records or each.key in oids or each.kind in _NEVER_DROPPED:
            return False
        if each.relation in (0, each.address[1]):
            return True
        # A table that the publisher has dropped or renamed keeps its indexes and the like. But the foreign keys of a
        # dropped one would refuse the application's deletes.
        table = relations.get(each.relation, "")
        if table in records and table not in oids and records[table][0] not in living:
            return each.kind == "table constraint" and each.address[1] in foreign_keys
        return table in oids and (table not in records or records[table][0] == oids[table])

    statements = {_removal(each): each.key for each in reversed(present) if is_gone(each)}
    if load_moved(store, Kind.SETTLED):
        left = dict.fromkeys(statements, "the application may be using it")
    else:
        left = _run_all(target, list(statements))
    for sql, cause in left.items():
        log.warning("The publisher has dropped the %s. It stays on the target, as %s: %s;", statements[sql], cause, sql)
    return len(statements) - len(left)


def stop_firing_in_replication(store: Store, published: Iterable[DatabaseObject], options: Options) -> None:
    """For the way back, whose target has the triggers and rules already. A cutover has them fire as before."""
    firing = {each.key: each for each in options.firing_in_replication(published)}
    if firing:
        own_options = Options(store.connection)
        for each in (each for each in read_objects(store.connection) if each.key in firing):
            for option in own_options.of(each).values():
                if option.fires_in_replication and option.reset:
                    store.connection.run(option.reset)
        record_moved(store, Kind.CREATED, options.as_created(firing.values()))


def _removal(each: DatabaseObject) -> str:
    if each.kind.endswith(" constraint") and (parts := _CONSTRAINT.fullmatch(each.identity)):
        return f"ALTER {each.kind.split()[0].upper()} {parts[2]} DROP CONSTRAINT IF EXISTS {parts[1]}"
    return f"DROP {each.sql.removesuffix(each.identity)}IF EXISTS {each.identity}"


def _run_all(target: Connection, statements: list[str]) -> dict[str, str]:
    """Give the cause for each that fails. One may need another first, so they are tried while any succeeds."""
    while True:
        failures = {}
        for sql in statements:
            try:
                with target.transaction():
                    target.run(f"SET LOCAL lock_timeout = '10s'; {sql}")
            except psycopg.Error as error:
                if is_transient(error):
                    raise
                failures[sql] = describe(error).rstrip(".")
        if len(failures) in (0, len(statements)):
            return failures
        statements = list(failures)
