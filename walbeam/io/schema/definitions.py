"""Creates published tables on the target, from pg_dump's definitions.

A table is created bare, in one transaction with the record of all that is put off until after its copy.
"""

from __future__ import annotations

import logging
import re
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing

import psycopg

from walbeam.errors import PrerequisiteError, TransientError, WalbeamError
from walbeam.io.postgres.catalog import TableName, describe_tables
from walbeam.io.postgres.connections import Connection, connect, describe, is_transient, literal, quote
from walbeam.io.schema.dependencies import RELATION, Dependencies
from walbeam.io.schema.dump import Address, Entry, dump_schema
from walbeam.io.source.publications import PublishedTable
from walbeam.io.state import lock_ids
from walbeam.io.state.store import Store
from walbeam.options import Subscription

log = logging.getLogger(__name__)
_SETTINGS = "SET LOCAL check_function_bodies = off; SET LOCAL lock_timeout = '3s'"
_OBSTACLES = """
    SELECT oid, oid::regclass::text, allowed, quote_ident(current_user)
    FROM pg_class, has_table_privilege(oid, 'SELECT') allowed
    WHERE relkind IN ('r', 'p') AND (NOT allowed OR oid IN (
        SELECT relation FROM pg_locks l JOIN pg_database d ON d.oid = l.database
        WHERE datname = current_database() AND mode = 'AccessExclusiveLock'))"""
_ONLY = re.compile(r'^(ALTER TABLE|CREATE (?:UNIQUE )?INDEX (?:(?:"[^"]*")+|\S+) ON) ONLY ')


def create_all(
    subscription: Subscription, store: Store, published: Sequence[PublishedTable], stop: threading.Event
) -> None:
    """Create the tables that the target lacks, or raise. No copy follows, so the stream needs their keys at once."""
    present = describe_tables(store.connection, [TableName(table.schema, table.name) for table in published])
    missing = [table for table in published if (table.schema, table.name) not in present]
    for error in create_tables(subscription, store, missing, published, stop, with_keys=True).values():
        raise error


def create_tables(
    subscription: Subscription,
    store: Store,
    missing: Sequence[PublishedTable],
    published: Sequence[PublishedTable],
    stop: threading.Event,
    with_keys: bool = False,
) -> dict[int, Exception]:
    """Give the cause for each table that could not be created."""
    if not missing:
        return {}
    target = store.connection
    target.run("SELECT pg_advisory_lock($1::int8)", lock_ids.TABLE_CREATION)
    try:
        with closing(connect(subscription.source, "publisher", "schema", stop=stop)) as source:
            source.run("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
            snapshot, graph = source.value("SELECT pg_export_snapshot()"), Dependencies(source)
            failures = _unreadable(source, graph, missing)
            readable = [table for table in missing if table.oid not in failures]
            needed = graph.needed(oid for table in readable for oid in (table.oid, *table.all_leaves))
            present = graph.present_on(target, needed)
            entries = dump_schema(subscription.source, snapshot, graph.other_tables(needed), stop)
        creator = _Creator(store, graph, entries, present, published, with_keys)
        failures |= {table.oid: error for table in readable if (error := creator.create(table))}
    except WalbeamError as error:
        return dict.fromkeys((table.oid for table in missing), error)
    finally:
        if not target.closed:
            target.run("SELECT pg_advisory_unlock($1::int8)", lock_ids.TABLE_CREATION)
    if created := [table.label for table in missing if table.oid not in failures]:
        log.info("Created %s.", created[0] if len(created) == 1 else f"{len(created)} tables")
    return failures


def _unreadable(source: Connection, graph: Dependencies, tables: Sequence[PublishedTable]) -> dict[int, Exception]:
    """One table that pg_dump cannot lock would fail the dump of them all."""
    obstacles: dict[Address, Exception] = {
        (RELATION, oid): TransientError(f"{name} is locked on the publisher")
        if allowed
        else PrerequisiteError(f"pg_dump may not read {name}. Run on the publisher: GRANT SELECT ON {name} TO {role};")
        for oid, name, allowed, role in source.rows(_OBSTACLES)
    }
    return {
        table.oid: obstacles[address]
        for table in tables
        for address in graph.needed((table.oid, *table.all_leaves)) & obstacles.keys()
    }


class _Creator:
    def __init__(
        self,
        store: Store,
        graph: Dependencies,
        entries: list[Entry],
        present: set[Address],
        published: Sequence[PublishedTable],
        with_keys: bool,
    ) -> None:
        self._store = store
        self._with_keys = with_keys
        self._graph = graph
        self._present_at_first = frozenset(present)
        self._present = present
        self._entries = {entry.number: entry for entry in entries}
        self._places = {entry.number: place for place, entry in enumerate(entries)}
        self._making: dict[Address, list[Entry]] = defaultdict(list)
        self._additions: dict[Address, list[Entry]] = defaultdict(list)  # comments and the like, by what they add to
        for entry in entries:
            if entry.address[0]:
                self._making[entry.address].append(entry)
            elif entry.requires and entry.kind != "INDEX ATTACH":  # an index adopts those of the partitions by itself
                self._note_addition(entry)
        self._holders: dict[int, set[int]] = defaultdict(set)  # the published tables that hold a table's rows
        for table in published:
            for leaf in {table.oid, *table.all_leaves} & graph.relations.keys():
                for oid in graph.lineage(leaf):
                    self._holders[oid].add(table.oid)

    def _note_addition(self, addition: Entry) -> None:
        required = [self._entries[number] for number in addition.requires if number in self._entries]
        namesakes = [entry for entry in required if (entry.schema, entry.name) == (addition.schema, addition.name)]
        for subject in (entry.address for entry in (namesakes or required)[:1]):
            if subject not in self._present:
                owner = self._graph.owners.get(subject) if addition.kind == "SEQUENCE OWNED BY" else None
                self._additions[owner or subject].append(addition)

    def create(self, table: PublishedTable) -> Exception | None:
        target = self._store.connection
        addresses = self._graph.needed((table.oid, *table.all_leaves), self._present)
        entries = [entry for address in addresses for entry in self._making.get(address, ())]
        entries.sort(key=lambda entry: self._places[entry.number])
        now = [entry for entry in entries if not self._can_wait(entry)]
        try:
            with target.transaction():
                target.run(_SETTINGS)
                for entry in now:
                    if entry.access_method:
                        target.run(f"SET LOCAL default_table_access_method = {literal(entry.access_method)}")
                    target.run(entry.sql)
                self._fit_columns(table, now)
                self._check_key_names(entry for entry in entries if self._can_wait(entry))
                # Partitions are attached last, so that the indexes they have are adopted.
                for address in dict.fromkeys(entry.address for entry in now):
                    for addition in self._additions[address]:
                        target.run(addition.sql)
                self._store.defer(step for entry in entries if self._can_wait(entry) for step in self._steps(entry))
        except psycopg.Error as error:
            if is_transient(error):
                return error
            return PrerequisiteError(
                f"The target cannot create {table.label}: {describe(error)}. Mend that, or create the table there."
            )
        self._present |= addresses
        return None

    def _can_wait(self, entry: Entry) -> bool:
        index = self._graph.indexes.get(entry.address)
        # A partition gets the indexes that its parent has as soon as it is attached.
        lineage = [self._graph.relations[oid] for oid in self._graph.lineage(index)] if index else []
        return entry.after_data and not any(
            (member.is_key and self._with_keys) or (RELATION, member.table) in self._present_at_first
            for member in lineage
        )

    def _check_key_names(self, entries: Iterable[Entry]) -> None:
        """An index whose name is taken is left out later, but the stream cannot do without a key."""
        indexes = (self._graph.relations[oid] for entry in entries if (oid := self._graph.indexes.get(entry.address)))
        for key in (index for index in indexes if index.is_key):
            if self._store.connection.value("SELECT to_regclass($1)", quote(key.schema, key.name)):
                raise psycopg.errors.DuplicateTable(f"relation {quote(key.name)} already exists")

    def _fit_columns(self, table: PublishedTable, entries: list[Entry]) -> None:
        """A published column must take the publisher's values, and any other must do without."""
        target, sent = self._store.connection, {column.name for column in table.columns}
        family = {oid for leaf in (table.oid, *table.all_leaves) for oid in self._graph.lineage(leaf)}
        for entry in entries:
            if entry.kind != "TABLE" or entry.address[1] not in family:
                continue
            name = quote(entry.schema, entry.name)
            for column, generated, required in target.rows(
                """SELECT attname, attgenerated <> '', attnotnull AND NOT atthasdef AND attidentity = ''
                   FROM pg_attribute WHERE attrelid = $1::regclass AND attnum > 0 AND NOT attisdropped""",
                name,
            ):
                if generated if column in sent else required:
                    target.run(
                        f"ALTER TABLE {name} ALTER {quote(column)} DROP {'EXPRESSION' if generated else 'NOT NULL'}"
                    )

    def _steps(self, entry: Entry) -> Iterator[dict[str, object]]:
        graph = self._graph
        index, referenced = graph.indexes.get(entry.address), graph.referenced.get(entry.address)
        catalog, owner = graph.owners.get(entry.address, entry.address)
        table = graph.relations.get(owner) if catalog == RELATION else None
        own_name = entry.name.removeprefix(f"{table.name} ") if table and entry.kind != "INDEX" else entry.name
        kind = "foreign key" if referenced else entry.kind.lower()
        step: dict[str, object] = {
            "label": f"{kind} {own_name}" + (f" on {table.schema}.{table.name}" if table else ""),
            "depth": len(graph.lineage(index)) if index else 0,
            "tables": sorted(self._holders[owner] | self._holders[referenced or owner]),
        }
        partitioned = table is not None and table.kind == "p"
        sql = (_ONLY.sub(r"\1 ", entry.sql) if partitioned else entry.sql).strip()
        additions = "".join(f"\n{addition.sql.strip()}" for addition in self._additions[entry.address])
        can_validate_later = not partitioned or self._store.connection.info.server_version >= 180000
        if table and referenced and can_validate_later and not sql.endswith((" NOT VALID;", " NOT ENFORCED;")):
            # Validating on its own takes no lock that would hold the stream up.
            yield step | {"statement": f"{sql.removesuffix(';')} NOT VALID;{additions}"}
            validation = f"ALTER TABLE {quote(table.schema, table.name)} VALIDATE CONSTRAINT {quote(own_name)};"
            yield step | {"label": f"validation of the {step['label']}", "statement": validation}
        else:
            yield step | {"statement": sql + additions}
