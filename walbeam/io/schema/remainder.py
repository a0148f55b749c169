"""Creates what does not come with a published table's copy: views, functions, unlogged tables, later additions.

An object that cannot be created is logged and passed over, since the cutover's comparison then finds it missing.
"""

from __future__ import annotations

import hashlib
import logging
import threading
from collections.abc import Callable, Collection, Iterable

import psycopg

from walbeam.errors import PrerequisiteError, RefusedError
from walbeam.io.postgres.advisory_locks import holding_lock
from walbeam.io.postgres.connections import connect, describe, is_transient, quote
from walbeam.io.schema.alterations import Options, follow_drops, follow_options
from walbeam.io.schema.checks import read_checks
from walbeam.io.schema.dependencies import RELATION
from walbeam.io.schema.dump import Address, Entry, dump_schema
from walbeam.io.schema.objects import DatabaseObject, read_objects
from walbeam.io.schema.privileges import Privileges
from walbeam.io.schema.scope import Scope, read_scope
from walbeam.io.schema.script import Script, export_snapshot, undumpable_tables
from walbeam.io.source.publications import PublishedTable
from walbeam.io.state import lock_ids
from walbeam.io.state.moved import Kind, Stamps, load_moved, record_moved
from walbeam.io.state.store import Store
from walbeam.io.state.stored_settings import read_settings

log = logging.getLogger(__name__)
_LAST_KINDS = ("event trigger", "default acl")  # they would act on what walbeam itself creates


class Remainder:
    """Works from one view of the publisher's catalogs, which lasts until `close`."""

    def __init__(self, dsn: str, store: Store, published: list[PublishedTable], stop: threading.Event) -> None:
        self._dsn, self._store, self._stop = dsn, store, stop
        self._target = store.connection
        settings = read_settings(store)
        self._no_owner = bool(settings.no_owner)
        self._source = connect(dsn, "publisher", "schema", stop=stop)
        self._snapshot = export_snapshot(self._source)
        self.scope: Scope = read_scope(self._source, published, settings)
        self.privileges = Privileges(self._source, self._target, self._no_owner)
        self._options = Options(self._source)
        self._entries: list[Entry] | None = None
        # What the publisher still has as at an earlier cutover is the application's to change or drop by now.
        settled = load_moved(store, Kind.SETTLED)
        self._unsettled = [each for each in self.scope.objects if settled.get(each.key) != _stamps(each)]
        old_row_checks = {check.address for check in read_checks(self._source) if check.rejects_old_rows}
        self._last = old_row_checks | {each.address for each in self._unsettled if each.kind in _LAST_KINDS}

    def close(self) -> None:
        self._source.close()

    @property
    def last_keys(self) -> set[str]:
        """Of the objects that only `create_last` creates."""
        return {each.key for each in self._unsettled if each.address in self._last}

    def create(self, on_existing_tables: bool) -> int:
        """Give the number of objects made. Only a cutover adds an index or the like to a table that is there."""
        wanted = [each for each in self._unsettled if each.address not in self._last]
        return self._create(wanted, on_existing_tables)

    def create_last(self) -> int:
        """Create what would be in the way of the stream, or of walbeam's own DDL."""
        last = [each for each in self._unsettled if each.address in self._last]
        return self._create([each for each in last if not (self._no_owner and each.kind == "default acl")], True)

    def alter(self, sequences: bool) -> list[str]:
        """Bring the changed options of the sequences, or of all else. Give what could not be done."""
        objects = [each for each in self.scope.objects if (each.kind == "sequence") == sequences]
        return follow_options(self._store, objects, self._options, firing=False)

    def drop(self) -> int:
        """Give the number of objects dropped."""
        return follow_drops(self._store, self.scope.all_objects)

    def align(self) -> list[str]:
        """Bring owners, grants and comments up to date. Give what could not be done."""
        present = {each.key: each for each in read_objects(self._target)}
        created = load_moved(self._store, Kind.CREATED)
        source_roles = {"public", *(name for (name,) in self._source.rows("SELECT rolname FROM pg_roles"))}
        failures, grantees = [], set()
        for wanted in self._unsettled:
            own = present.get(wanted.key)
            is_created = wanted.key in created
            if own is None or not (is_created or self.scope.is_whole):
                continue
            grantees |= {grant.grantee for grant in wanted.grants or ()}
            # Under another owner, a grant on a function that was there before could give away that owner's rights.
            if is_created or not self._no_owner or wanted.kind not in ("function", "procedure"):
                error = self._attempt(self.privileges.align, wanted, own, source_roles)
                if error and is_created:
                    failures.append(f"the owner and grants of the {wanted.key}: {describe(error)}")
                elif error:
                    log.warning("The %s keeps its owner and grants: %s.", wanted.key, describe(error).rstrip("."))
            if not wanted.in_extension and (error := self._attempt(self._comment, wanted, own)):
                log.warning("The %s keeps its comment: %s.", wanted.key, describe(error))
        absent = set() if self._no_owner else grantees - self.privileges.roles.existing
        return failures + [f"the role {role}, which has grants: CREATE ROLE {quote(role)};" for role in sorted(absent)]

    def settle(self) -> None:
        """Note that the cutover has succeeded. After one that has not, the stream may bring rows again."""
        firing = self._options.firing_in_replication(self.scope.objects)
        if firing and (failures := follow_options(self._store, firing, self._options, firing=True)):
            raise RefusedError(f"The target lacks {failures[0]}")
        record_moved(self._store, Kind.SETTLED, {each.key: _stamps(each) for each in self._unsettled})

    def _comment(self, wanted: DatabaseObject, own: DatabaseObject) -> None:
        for column, comment in wanted.comments.items() - own.comments.items():
            self._target.run(wanted.commenting(column, comment))

    def _create(self, wanted: list[DatabaseObject], on_existing_tables: bool) -> int:
        with holding_lock(self._target, lock_ids.TABLE_CREATION):
            on_target = {each.key for each in read_objects(self._target)}
            present = frozenset(each.address for each in self.scope.objects if each.key in on_target)
            unavailable = self._left_to_the_copy() - present
            if not on_existing_tables:
                unavailable |= {address for address in present if address[0] == RELATION}
            missing = {
                each.address: each
                for each in wanted
                if each.address not in present
                and not each.in_extension
                and (RELATION, each.relation) not in unavailable
            }
            if not missing:
                return 0
            graph, objects = self.scope.graph, self.scope.objects
            script = Script(self._store, self._dump(), graph, objects, self.privileges, self._options)
            units = self._units(script, missing)
            failures = self._run_all(script, units, present)
        for unit, error in failures:
            log.warning(
                "Could not create the %s %s: %s.", unit[0].kind.lower(), unit[0].name, describe(error).rstrip(".")
            )
        return len(units) - len(failures)

    def _left_to_the_copy(self) -> set[Address]:
        """An empty table must not stand in for one whose rows are elsewhere, as after a renaming."""
        return {(RELATION, table.oid) for table in self.scope.published}

    def _dump(self) -> list[Entry]:
        if self._entries is None:
            obstacles = undumpable_tables(self._source)
            addresses = {each.address for each in self.scope.objects}
            for address in addresses & obstacles.keys():
                log.warning("%s", obstacles[address])
            without = self.scope.graph.other_tables(addresses - obstacles.keys())
            self._entries = dump_schema(self._dsn, self._snapshot, without, self._stop)
        return self._entries

    def _units(self, script: Script, missing: Collection[Address]) -> list[list[Entry]]:
        """Each unit is one transaction. A partition has its indexes in its own, so that attaching it adopts them."""
        graph = self.scope.graph
        # A view that is part of a cycle is first created as a placeholder, which its rule replaces.
        rules = {address for view in missing for address in graph.rules_of(view)}
        units: dict[object, list[Entry]] = {}
        entries = script.entries_for({*missing, *rules})
        # A partitioned table's index adopts those of its partitions, so theirs come first.
        depths = {address: len(graph.lineage(index)) for address, index in graph.indexes.items()}
        for entry in sorted(entries, key=lambda entry: (entry.after_data, -depths.get(entry.address, 0))):
            index = graph.indexes.get(entry.address)
            table = (RELATION, graph.relations[index].table or 0) if index else entry.address
            is_of_partition = table in missing and table[0] == RELATION and graph.relations[table[1]].parent
            units.setdefault(table if is_of_partition else entry.number, []).append(entry)
        return list(units.values())

    def _run_all(
        self, script: Script, units: list[list[Entry]], present: frozenset[Address]
    ) -> list[tuple[list[Entry], Exception]]:
        """What fails is tried again for as long as others succeed, since pg_dump's order knows no function's body."""

        def run(unit: Iterable[Entry]) -> None:
            with script.creating([script.for_all_partitions(entry) for entry in unit], present):
                pass

        while True:
            failures = [(unit, error) for unit in units if (error := self._attempt(run, unit))]
            if len(failures) in (0, len(units)):
                return failures
            units = [unit for unit, _ in failures]

    @staticmethod
    def _attempt(action: Callable[..., None], *arguments: object) -> Exception | None:
        try:
            action(*arguments)
        except (psycopg.errors.DuplicateObject, psycopg.errors.DuplicateTable):
            pass  # it has come with its parent's, or the comparison will show that its name is taken
        except (psycopg.Error, PrerequisiteError) as error:
            if is_transient(error) and not isinstance(error, psycopg.errors.UndefinedFile):
                raise
            return error
        return None


def _stamps(each: DatabaseObject) -> Stamps:
    return Stamps(hashlib.sha256(repr((each.owner, each.grants, each.comments)).encode()).hexdigest()[:16])
