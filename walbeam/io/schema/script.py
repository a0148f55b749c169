"""Runs chosen entries of a dump on the target, each object with its owner, its grants and its comments."""

from __future__ import annotations

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import psycopg

from walbeam.errors import PrerequisiteError, TransientError
from walbeam.io.postgres.connections import Connection, describe, literal
from walbeam.io.schema.alterations import Options
from walbeam.io.schema.dependencies import CONSTRAINT, RELATION, Dependencies
from walbeam.io.schema.dump import Address, Entry
from walbeam.io.schema.objects import DatabaseObject
from walbeam.io.schema.privileges import Privileges
from walbeam.io.state.moved import Kind, record_moved
from walbeam.io.state.store import Store

log = logging.getLogger(__name__)
_SETTINGS = "SET LOCAL check_function_bodies = off; SET LOCAL lock_timeout = '3s'"
_OBSTACLES = """
    SELECT oid, oid::regclass::text, allowed, quote_ident(current_user)
    FROM pg_class, has_table_privilege(oid, 'SELECT') allowed
    WHERE relkind IN ('r', 'p') AND (NOT allowed OR oid IN (
        SELECT relation FROM pg_locks l JOIN pg_database d ON d.oid = l.database
        WHERE datname = current_database() AND mode = 'AccessExclusiveLock'))"""
_ONLY = re.compile(r'^(ALTER TABLE|CREATE (?:UNIQUE )?INDEX (?:"[^"]*")+ ON) ONLY ')
_FIRING = re.compile(
    r'^(ALTER TABLE (?:"[^"]*"|\.)+ ENABLE) (?:ALWAYS|REPLICA)(?= \w+ (?:"[^"]*")+;\s*\Z)', re.MULTILINE
)
_TABLESPACES = "SELECT spcname FROM pg_tablespace WHERE has_tablespace_privilege(oid, 'CREATE')"


def export_snapshot(source: Connection) -> str:
    """Open a transaction whose view of the catalogs pg_dump can share."""
    source.run("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
    return str(source.value("SELECT pg_export_snapshot()"))


def undumpable_tables(source: Connection) -> dict[Address, Exception]:
    """One table that pg_dump cannot lock would fail the dump of them all."""
    return {
        (RELATION, oid): TransientError(f"{name} is locked on the publisher")
        if allowed
        else PrerequisiteError(f"pg_dump may not read {name}. Run on the publisher: GRANT SELECT ON {name} TO {role};")
        for oid, name, allowed, role in source.rows(_OBSTACLES)
    }


def _not_firing_in_replication(entry: Entry) -> Entry:
    """The stream brings the rows that the publisher's trigger or rule has written, and these would come twice."""
    return entry._replace(sql=_FIRING.sub(r"\1", entry.sql)) if entry.kind in ("TRIGGER", "RULE") else entry


class Script:
    def __init__(
        self,
        store: Store,
        entries: Sequence[Entry],
        graph: Dependencies,
        objects: Iterable[DatabaseObject],
        privileges: Privileges,
        options: Options,
    ) -> None:
        entries = [_not_firing_in_replication(entry) for entry in entries]
        self._options = options
        self._store = store
        self._graph = graph
        self._privileges = privileges
        self._objects = {each.address: each for each in objects}
        self._tablespaces = {name for (name,) in store.connection.rows(_TABLESPACES)}
        self._entries = {entry.number: entry for entry in entries}
        self._places = {entry.number: place for place, entry in enumerate(entries)}
        self._making: dict[Address, list[Entry]] = defaultdict(list)
        self._additions: dict[Address, list[tuple[Address, Entry]]] = defaultdict(list)
        types = {(entry.schema, entry.name): entry.address for entry in entries if entry.kind == "TYPE"}
        server = (0, 0)
        for entry in entries:
            server = entry.address if entry.kind == "SERVER" else server
            if entry.kind == "USER MAPPING":  # it follows its server, and names no entry that it requires
                self._additions[server].append((server, entry))
            elif entry.kind == "SHELL TYPE":
                self._making[types.get((entry.schema, entry.name), entry.address)].append(entry)
            elif entry.address[0]:
                self._making[entry.address].append(entry)
            # `Privileges` does the grants, and an index adopts those of the partitions by itself.
            elif entry.requires and entry.kind not in ("ACL", "INDEX ATTACH"):
                self._note_addition(entry)
        self._inline_checks: dict[Address, list[Address]] = defaultdict(list)  # part of their table's or domain's entry
        for part, owner in graph.owners.items():
            if part[0] == CONSTRAINT and part not in self._making:
                self._inline_checks[owner].append(part)

    def _note_addition(self, addition: Entry) -> None:
        required = [self._entries[number] for number in addition.requires if number in self._entries]
        namesakes = [entry for entry in required if (entry.schema, entry.name) == (addition.schema, addition.name)]
        for subject in (entry.address for entry in (namesakes or required)[:1]):
            owner = self._graph.owners.get(subject) if addition.kind == "SEQUENCE OWNED BY" else None
            self._additions[owner or subject].append((subject, addition))

    def entries_for(self, addresses: Iterable[Address]) -> list[Entry]:
        """In an order that works."""
        entries = (entry for address in addresses for entry in self._making.get(address, ()))
        return sorted(entries, key=lambda entry: self._places[entry.number])

    def additions(self, address: Address, untouched: frozenset[Address] = frozenset()) -> list[Entry]:
        """The statements that make no object, such as an object's comments, but for those on an `untouched` one."""
        return [addition for subject, addition in self._additions[address] if subject not in untouched]

    def tablespace_of(self, entry: Entry) -> str:
        """Empty for the default one, which also stands in for one that the target lacks."""
        return entry.tablespace if entry.tablespace in self._tablespaces else ""

    def for_all_partitions(self, entry: Entry) -> Entry:
        """pg_dump indexes a partitioned table with ONLY. Without that word, the index adopts the partitions'."""
        table = self._graph.table_of(entry.address)
        is_partitioned = entry.after_data and table is not None and self._graph.relations[table].kind == "p"
        return entry._replace(sql=_ONLY.sub(r"\1 ", entry.sql)) if is_partitioned else entry

    @contextmanager
    def creating(self, entries: Sequence[Entry], untouched: frozenset[Address] = frozenset()) -> Iterator[None]:
        """Run the entries, and then the caller's statements, in one transaction."""
        target = self._store.connection
        addresses = dict.fromkeys(entry.address for entry in entries)
        made = [self._objects[address] for address in addresses if address in self._objects]
        with target.transaction():
            target.run(_SETTINGS)
            for entry in entries:
                method = (
                    entry.access_method and f"SET LOCAL default_table_access_method = {literal(entry.access_method)};"
                )
                target.run(f"{method} SET LOCAL default_tablespace = {literal(self.tablespace_of(entry))}; {entry.sql}")
            # The sequence of an identity column changes its owner only with its table.
            for each in sorted(made, key=lambda each: each.kind == "sequence"):
                self._privileges.give_new(each)
            # Partitions are attached last, so that the indexes they have are adopted.
            for address in addresses:
                for addition in self.additions(address, untouched):
                    self._add(addition)
            self.record(entries)
            yield

    def record(self, entries: Iterable[Entry]) -> None:
        """Note that the objects of these entries are walbeam's work."""
        addresses = (address for entry in entries for address in (entry.address, *self._inline_checks[entry.address]))
        made = (self._objects[address] for address in addresses if address in self._objects)
        record_moved(self._store, Kind.CREATED, self._options.as_created(made))

    def _add(self, addition: Entry) -> None:
        target = self._store.connection
        if addition.kind != "SECURITY LABEL":
            target.run(addition.sql)
            return
        try:
            with target.transaction():
                target.run(addition.sql)
        except (psycopg.errors.InvalidParameterValue, psycopg.errors.InsufficientPrivilege) as error:
            log.warning("Left out the security label of %s: %s.", addition.name, describe(error))
