"""The objects that one command has touched, before and after it, and what that means for the copies under way."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from walbeam.io.ddl.changes import Touched
from walbeam.io.ddl.execution import Obstacle
from walbeam.io.ddl.facts import Address, Facts
from walbeam.io.ddl.names import RELATIONS, TYPES
from walbeam.io.ddl.scope import Scope

_ORDER = ("schema", "extension", "collation", *TYPES, "routine", *RELATIONS)
_ORDER_OF_PARTS = ("column", "not null", "constraint", "index")


def rank(facts: Facts) -> tuple[int, bool, Address]:
    """An order in which objects can be created: parents before their heirs, and foreign keys after all indexes."""
    kind = facts.kind
    if kind == "constraint":
        kind = {"n": "not null", "f": "foreign key"}.get(facts["type"], kind)
    order = (*_ORDER, *_ORDER_OF_PARTS, kind)
    return order.index(kind), bool(facts["is_inherited"]), facts.address


def _merge(old: Facts | None, sent: Touched) -> Facts:
    """Another transaction may have changed what this one had no lock on, and may have committed first."""
    if old is None or sent.is_locked:
        return sent.facts
    if sent.command == "COMMENT":
        return replace(old, comment=sent.facts.comment)
    return replace(sent.facts, grants=old.grants)


class Delta:
    def __init__(self, scope: Scope, objects: list[Touched]) -> None:
        self._scope = scope
        self.sent = {each.facts.address: each for each in objects}
        self.old = {facts.address: facts for facts in map(Facts.load, scope.stored.load(list(self.sent)))}
        for each in objects:
            self._recognize_if_rebuilt(each)
        merged = (self._pinned(_merge(self.old.get(address), each)) for address, each in self.sent.items())
        self.new = {facts.address: facts for facts in sorted(merged, key=rank)}
        self.columns: dict[int, list[Facts]] = defaultdict(list)  # by table
        for facts in self.new.values():
            if facts.kind == "column":
                self.columns[facts.table].append(facts)

    def is_new(self, facts: Facts) -> bool:
        """Whether the command has created it."""
        sent = self.sent.get(facts.address)
        return bool(sent and sent.is_created and facts.address not in self.old)

    def make_way(self, followed: list[Facts]) -> None:
        """Finish the builds and void the copies that were planned for the definitions before the command."""
        names, tables = self._scope.names, self._scope.tables
        altered = [facts for facts in followed if self._is_altered(facts)]
        concerns_all = any(map(self._concerns_all_tables, altered))
        tables.disturb(None if concerns_all else self._tables_of(altered))
        if not all(facts.kind == "index" and self.is_new(facts) for facts in followed):
            referenced = (names.relation(facts["references"]) for facts in altered if facts["references"])
            parts = [facts for facts in followed if facts.whole and facts.kind != "column"]
            needed = [*self._tables_of(altered + parts), *filter(None, referenced)]
            tables.finish_builds(None if concerns_all else needed)
        for column in (facts for facts in altered if facts.kind == "column"):
            old, table = self.old.get(column.address), names.whole(column)
            if old and old["type_id"] != column["type_id"]:
                tables.suspend_foreign_keys(table)
            elif not old and column["missing"] is not None and self._scope.terms.has_step:
                for row in tables.rows_for(table):
                    tables.copy_again(row, f"the step has to see the new column {column.name}")

    def _tables_of(self, objects: list[Facts]) -> list[Facts]:
        """Each as it was and as it is, since it may have had other parents."""
        wholes = {whole.address: whole for whole in map(self._scope.names.whole_or_self, objects)}
        both = (each for address, whole in wholes.items() for each in (self.old.get(address, whole), whole))
        return [table for table in both if table.kind == "table"]

    def _is_altered(self, new: Facts) -> bool:
        old = self.old.get(new.address)
        return old is None or (old.schema, old.name, old.details) != (new.schema, new.name, new.as_json()["details"])

    def _concerns_all_tables(self, new: Facts) -> bool:
        """Whether the older values of any table may no longer fit, or the names in its put-off statements."""
        old, whole = self.old.get(new.address), self._scope.names.whole_or_self(new)
        if new.whole:
            return whole.kind in ("domain", "composite type") and not self.is_new(whole)
        if old is None or new.kind in ("table", "view", "materialized view", "sequence"):
            return False
        has_lost_label = any(label not in new["labels"] for label in old["labels"] or ())
        return has_lost_label or (old.schema, old.name) != (new.schema, new.name)

    def _pinned(self, new: Facts) -> Facts:
        """A table that the table map names keeps its name on the target, whatever the publisher calls it."""
        old, mapped = self.old.get(new.address), self._scope.terms.mapped
        if old and old.kind == "table" and (old.schema, old.name) in mapped:
            return replace(new, schema=old.schema, name=old.name)
        if old and old.kind == "schema" and old.name != new.name and old.name in {name[0] for name in mapped}:
            raise Obstacle(f"The table map names the schema {old.name}, which has been renamed. Subscribe anew.")
        return new

    def _recognize_if_rebuilt(self, sent: Touched) -> None:
        """A change of type and REINDEX CONCURRENTLY give indexes and constraints new OIDs."""
        new, stored = sent.facts, self._scope.stored
        is_of_new_table = new.whole in self.sent and new.whole not in self.old
        if new.address in self.old or not new.table or new.kind == "column" or sent.is_created or is_of_new_table:
            return
        parts = [part for part in map(Facts.load, stored.parts_of(new.table)) if part.kind == new.kind]
        same = [part for part in parts if part.name == new.name]
        if not same and sent.command == "ALTER INDEX":
            same = [part for part in parts if part["definition"] == new["definition"]]
        if len(same) == 1 and same[0].address not in self.sent:
            self.old[new.address] = same[0]
            stored.remove(same[0].address)
