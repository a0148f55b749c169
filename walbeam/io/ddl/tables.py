"""Keeps the subscription's list of tables in step with schema changes, and has tables copied again where needed."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterable

from walbeam.io.ddl import index_builds
from walbeam.io.ddl.changes import Following, Touched
from walbeam.io.ddl.execution import Executor, Obstacle
from walbeam.io.ddl.facts import Facts
from walbeam.io.ddl.names import Names
from walbeam.io.postgres.catalog import TableName, TargetTable, describe_tables
from walbeam.io.postgres.connections import literal, quote
from walbeam.io.state.followed_objects import FollowedObjects
from walbeam.io.state.shared_tables import other_subscriptions
from walbeam.io.state.store import IN_MAIN_STREAM, Store, StoredTable, TableState
from walbeam.io.target.as_owner import code_owner

log = logging.getLogger(__name__)
_EVERYTHING = json.dumps({"filters": [], "columns": None})
_INCOMING_KEYS = """
    SELECT conrelid::regclass::text, conname, pg_get_constraintdef(oid), obj_description(oid, 'pg_constraint')
    FROM pg_constraint WHERE confrelid = ANY ($1::oid[]) AND conparentid = 0 AND convalidated"""


def is_current(row: StoredTable) -> bool:
    """Whether the main stream applies its changes."""
    return row.state in IN_MAIN_STREAM and not row.resync


class Tables:
    def __init__(self, terms: Following, store: Store, names: Names, executor: Executor) -> None:
        self._terms = terms
        self._store = store
        self._stored = FollowedObjects(store)
        self._names = names
        self._executor = executor
        self._target = store.connection

    def rows_for(self, table: Facts) -> list[StoredTable]:
        """The subscribed tables that hold its rows: itself, or a partitioned table above it."""
        return list(self._stored.tables(member.oid for member in self._names.lineage(table)).values())

    def as_published(self, column: Facts) -> Facts:
        """A published column must take the publisher's values, and any other must do without."""
        rows = self.rows_for(self._names.whole(column))
        if not rows:
            return column
        listed = json.loads(rows[0].selection)["columns"]
        if listed and rows[0].source_oid != column.table:  # a partition's columns have numbers of their own
            columns = map(Facts.load, self._stored.parts_of(rows[0].source_oid))
            is_listed = any(
                c.kind == "column" and c.name == column.name and c.address.number in listed for c in columns
            )
        else:
            is_listed = bool(listed) and column.address.number in listed
        changed: dict[str, object] = {}
        if column["generated"] == "s" and (is_listed or (not listed and self._terms.sends_generated)):
            changed = {"generated": None, "default": None}
        elif listed and not is_listed:
            changed = {"missing": None, "not_null": column["not_null"] and bool(column["identity"])}
        elif self._terms.has_step:
            changed = {"missing": None}
        return column.with_details(**changed)

    def disturb(self, tables: Iterable[Facts] | None) -> None:
        """Start the copies of these tables again, or of all: their snapshots and their catch-up predate the change."""
        if unsettled := {row.source_oid: row for row in self._store.unsettled_tables() if not is_current(row)}:
            members = unsettled if tables is None else {m.oid for t in tables for m in self._names.lineage(t)}
            for oid in unsettled.keys() & members:
                self.copy_again(unsettled[oid], "its definition has changed during its copy")

    def copy_again(self, row: StoredTable, reason: str) -> None:
        """The table is emptied at once, so that its old rows stand in the way of no later change."""
        if row.resync or row.state == TableState.INIT:  # its copy may just have begun, but cannot go on after this
            self._store.void_copies([row.source_oid])
            row = self._stored.tables([row.source_oid])[row.source_oid]
        target = self._describe(row)
        if target and not row.resync and row.state != TableState.INIT:
            if others := other_subscriptions(self._store, [target.name]).get(target.name):
                raise Obstacle(
                    f"{row.label} needs a new copy, since {reason}, but the subscription {others[0]} also has rows in "
                    "it. Start this subscription over: `walbeam drop`, delete its rows there, and `walbeam run`."
                )
            log.info("%s will be copied again, since %s.", row.label, reason)
            # A copy locks its table before its row, so this must too.
            self._target.run(f"LOCK TABLE {target.only_sql}")
            is_referenced = self._target.rows(
                "SELECT FROM pg_constraint WHERE confrelid = ANY ($1::oid[])", target.family
            )
            owner = code_owner(self._target, target, list(target.columns)) if is_referenced else ""
            self._executor.run(
                f"{'DELETE FROM' if is_referenced else 'TRUNCATE'} {target.only_sql}", owner, target.name.schema
            )
            self._store.update_tables([row.source_oid], resync=True)
        self._store.void_copies([row.source_oid])
        self._store.update_tables([row.source_oid], error=None, error_status=None)

    def suspend_foreign_keys(self, table: Facts) -> None:
        """A change of type checks the keys that point to a table, which fails while the table awaits its copy."""
        for row in (row for row in self.rows_for(table) if not is_current(row)):
            target = self._describe(row)
            for own, name, definition, comment in self._target.rows(_INCOMING_KEYS, target.family if target else []):
                key = f"CONSTRAINT {quote(name)}"
                self._target.run(f"ALTER TABLE {own} DROP {key}, ADD {key} {definition} NOT VALID")
                self._target.run(f"COMMENT ON {key} ON {own} IS {literal(comment)}")
                self.validate_later(own, name)

    def validate_later(self, table: str, name: str) -> None:
        """Once all tables that await a copy have it. The table may have another name by then, so its OID is used."""
        oid = self._target.value("SELECT $1::regclass::oid", table)
        waits_for = [row.source_oid for row in self._store.unsettled_tables()]
        body = f"""DECLARE statement text; BEGIN
            FOR statement IN SELECT format('ALTER TABLE %s VALIDATE CONSTRAINT %I', conrelid::regclass, conname)
                FROM pg_constraint WHERE conrelid = {oid:d} AND conname = {literal(name)}
            LOOP EXECUTE statement; END LOOP; END"""
        step = {"label": f"validation of the foreign key {name}", "statement": f"DO {literal(body)};"}
        self._store.defer([step | {"depth": 0, "tables": waits_for}])

    def finish_builds(self, tables: Iterable[Facts] | None) -> None:
        """Build now what was put off for these tables, or for all. Its SQL is for the definitions before the change."""
        steps = [step for step in self._store.deferred_steps() if step.depth >= 0]
        steps = [step for step in steps if not step.label.startswith("validation of")]
        if steps and tables is not None:
            oids = {member.oid for table in tables for member in self._names.lineage(table)}
            linked = oids.union(*(step.tables for step in steps if oids.intersection(step.tables)))
            steps = [step for step in steps if (linked if step.is_index else oids).intersection(step.tables)]
        for step in steps:
            if index_builds.is_concurrent(step):
                index_builds.take_over(self._target, step)
            if self._store.finish_step(step.id) and self._executor.attempt(step.statement):
                self._store.defer([vars(step)])  # its builder reports why
            self._target.run("SET LOCAL default_tablespace TO DEFAULT")

    def note(self, table: Touched, old: Facts | None, is_new: bool) -> None:
        """Call it once the target's table is as the facts say. `is_new` is for one that the command has created."""
        new, holder = table.facts, self._terms.holder(table)
        row = self._stored.tables([new.oid]).get(new.oid)
        has_moved = old is not None and any(old[detail] != new[detail] for detail in ("bound", "parents", "unlogged"))
        former = self.rows_for(old) if old and has_moved else []
        was_current = any(is_current(each) and each.published for each in former)
        if row and (row.schema_name, row.table_name) != (new.schema, new.name):
            self._store.update_tables([new.oid], schema_name=new.schema, table_name=new.name)
        if holder == new.oid and not row and (is_new or former):
            self._add(new, not table.has_rows if is_new else was_current and self._is_unfiltered(former))
        elif holder == new.oid and row and old and (has_moved or old.schema != new.schema):
            self._store.update_tables([new.oid], membership=[], published=True)
            if not row.published:
                self.copy_again(row, "it is published again")
        elif holder and holder != new.oid and has_moved:
            self._store.remove_tables([new.oid])
            root = self._stored.tables([holder]).get(holder)
            # The partitions of a partitioned table may have been subscribed one by one.
            if (
                root
                and (new["partition_key"] or table.has_rows or row)
                and not (was_current and self._is_unfiltered([root, *former]))
            ):
                self.copy_again(root, f"{new.schema}.{new.name} has become its partition")
        elif holder is None and row and row.published and old and (has_moved or old.schema != new.schema):
            self._store.update_tables([new.oid], published=False)

    @staticmethod
    def _is_unfiltered(rows: list[StoredTable]) -> bool:
        return all(row.selection == _EVERYTHING for row in rows)

    def _add(self, table: Facts, is_complete: bool) -> None:
        """Its membership stays empty until the stream has caught up with the publisher's catalog."""
        state = TableState.READY if is_complete else TableState.INIT
        name = {"schema_name": table.schema, "table_name": table.name}
        terms = {"membership": [], "selection": _EVERYTHING, "partitions": []}
        self._store.add_tables([{"source_oid": table.oid, "state": state, **name, **terms}])
        if not is_complete:
            self._store.update_tables([table.oid], resync=True)

    def _describe(self, row: StoredTable) -> TargetTable | None:
        name = self._terms.rename(TableName(row.schema_name, row.table_name))
        return describe_tables(self._target, [name]).get(name)
