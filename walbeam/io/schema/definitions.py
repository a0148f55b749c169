"""Creates published tables on the target, from pg_dump's definitions.

A table is created bare, in one transaction with the record of all that is put off until after its copy.
"""

from __future__ import annotations

import logging
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress

import psycopg

from walbeam.errors import PrerequisiteError, WalbeamError
from walbeam.io.postgres.advisory_locks import holding_lock
from walbeam.io.postgres.catalog import TableName, describe_tables
from walbeam.io.postgres.connections import Connection, connect, describe, is_transient, literal, quote
from walbeam.io.schema.alterations import Options
from walbeam.io.schema.checks import Check, read_checks
from walbeam.io.schema.dependencies import RELATION, Dependencies
from walbeam.io.schema.dump import Address, Entry, dump_schema
from walbeam.io.schema.objects import read_objects
from walbeam.io.schema.privileges import Privileges
from walbeam.io.schema.scope import read_scope
from walbeam.io.schema.script import Script, export_snapshot, undumpable_tables
from walbeam.io.source.publications import PublishedTable
from walbeam.io.state import lock_ids
from walbeam.io.state.store import Store
from walbeam.io.state.stored_settings import read_settings
from walbeam.options import Subscription

log = logging.getLogger(__name__)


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
    target, settings = store.connection, read_settings(store)
    try:
        with (
            holding_lock(target, lock_ids.TABLE_CREATION),
            closing(connect(subscription.source, "publisher", "schema", stop=stop)) as source,
        ):
            snapshot, scope = export_snapshot(source), read_scope(source, published, settings)
            graph = scope.graph
            failures = _unreadable(source, graph, missing)
            readable = [table for table in missing if table.oid not in failures]
            needed = graph.needed(oid for table in readable for oid in (table.oid, *table.all_leaves))
            objects, on_target = scope.all_objects, {each.key for each in read_objects(target)}
            present = {each.address for each in objects if each.key in on_target}
            entries = dump_schema(subscription.source, snapshot, graph.other_tables(needed), stop)
            privileges = Privileges(source, target, bool(settings.no_owner))
            script = Script(store, entries, graph, objects, privileges, Options(source))
            creator = _Creator(source, store, graph, script, present, published, with_keys)
            for extension in (each for each in objects if each.kind == "extension" and scope.is_whole):
                creator.offer(extension.address)
            failures |= {table.oid: error for table in readable if (error := creator.create(table))}
    except WalbeamError as error:
        return dict.fromkeys((table.oid for table in missing), error)
    if created := [table.label for table in missing if table.oid not in failures]:
        log.info("Created %s.", created[0] if len(created) == 1 else f"{len(created)} tables")
    return failures


def _unreadable(source: Connection, graph: Dependencies, tables: Sequence[PublishedTable]) -> dict[int, Exception]:
    obstacles = undumpable_tables(source)
    return {
        table.oid: obstacles[address]
        for table in tables
        for address in graph.needed((table.oid, *table.all_leaves)) & obstacles.keys()
    }


class _Creator:
    def __init__(
        self,
        source: Connection,
        store: Store,
        graph: Dependencies,
        script: Script,
        present: set[Address],
        published: Sequence[PublishedTable],
        with_keys: bool,
    ) -> None:
        self._source = source
        self._store = store
        self._graph = graph
        self._script = script
        self._present_at_first = frozenset(present)
        self._present = present
        self._with_keys = with_keys
        self._holders: dict[int, set[int]] = defaultdict(set)  # the published tables that hold a table's rows
        for table in published:
            for leaf in {table.oid, *table.all_leaves} & graph.relations.keys():
                for oid in graph.lineage(leaf):
                    self._holders[oid].add(table.oid)
        self._published = sorted(table.oid for table in published)
        checks = read_checks(source)
        self._left_to_cutover = {check.address for check in checks if check.rejects_old_rows}
        self._reading_checks = [check for check in checks if check.is_valid and graph.tables_read_by(check.address)]

    def create(self, table: PublishedTable) -> Exception | None:
        addresses = self._graph.needed((table.oid, *table.all_leaves), self._present)
        entries = self._script.entries_for(addresses - self._left_to_cutover)
        now, later = ([entry for entry in entries if self._can_wait(entry) == waits] for waits in (False, True))
        try:
            with self._script.creating(now, self._present_at_first):
                self._fit_columns(table, now)
                self._check_key_names(later)
                self._store.defer(step for entry in later for step in self._steps(entry))
                self._script.record(later)
                self._put_off([check for check in self._reading_checks if check.address in addresses])
        except PrerequisiteError as error:
            return error
        except psycopg.Error as error:
            if is_transient(error):
                return error
            return PrerequisiteError(
                f"The target cannot create {table.label}: {describe(error)}. Mend that, or create the table there."
            )
        self._present |= addresses
        return None

    def offer(self, extension: Address) -> None:
        """A function's body may use its operators unnoticed. If the target cannot have it, the cutover says so."""
        if addresses := self._graph.with_needs([extension], self._present):
            with suppress(psycopg.Error, PrerequisiteError):
                with self._script.creating(self._script.entries_for(addresses), self._present_at_first):
                    pass
                self._present |= addresses

    def _put_off(self, checks: list[Check]) -> None:
        """A check that reads other tables can hold only once these have their rows."""
        target = self._store.connection
        for check in checks:
            if any(own[1:3] == check[1:3] and not own.is_inherited for own in read_checks(target)):
                target.run(check.removal)
            label = f"check {check.name} on {check.subject.partition(' ')[2]}"
            if not check.is_local:
                continue
            if absent := self._absent_tables(self._graph.tables_read_by(check.address)):
                log.warning("Left out the %s: it reads %s, which is not published.", label, absent[0])
                continue
            steps = {label: check.addition(self._source), f"validation of the {label}": check.validation}
            self._store.defer(
                {"label": name, "statement": sql, "depth": 0, "tables": self._published} for name, sql in steps.items()
            )

    def _absent_tables(self, oids: set[int]) -> list[str]:
        """Those that the target neither has nor gets from the publications. One of each name is enough."""
        relations = self._graph.relations
        coming = {relations[oid].name for oid in oids if self._holders[oid] or (RELATION, oid) in self._present}
        return [relations[oid].name for oid in oids if relations[oid].name not in coming]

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
        sql = self._script.for_all_partitions(entry).sql.strip()
        additions = "".join(f"\n{addition.sql.strip()}" for addition in self._script.additions(entry.address))
        if tablespace := self._script.tablespace_of(entry):
            sql = f"SET LOCAL default_tablespace = {literal(tablespace)}; {sql}"
        can_validate_later = not partitioned or self._store.connection.info.server_version >= 180000
        if table and referenced and can_validate_later and not sql.endswith((" NOT VALID;", " NOT ENFORCED;")):
            # Validating on its own takes no lock that would hold the stream up.
            yield step | {"statement": f"{sql.removesuffix(';')} NOT VALID;{additions}"}
            validation = f"ALTER TABLE {quote(table.schema, table.name)} VALIDATE CONSTRAINT {quote(own_name)};"
            yield step | {"label": f"validation of the {step['label']}", "statement": validation}
        else:
            yield step | {"statement": sql + additions}
