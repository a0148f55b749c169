"""Which of the publisher's objects a table needs, by pg_depend, and which of those the target has already."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from walbeam.io.postgres.catalog import TableName
from walbeam.io.postgres.connections import Connection
from walbeam.io.schema.dump import Address

# The OIDs of the catalogs are the same in every version.
RELATION, _FUNCTION, _CONSTRAINT, _DEFAULT = 1259, 1255, 2606, 2604
_TRIGGER, _RULE, _POLICY, _STATISTICS = 2620, 2618, 3256, 3381
_PART_CATALOGS = (_CONSTRAINT, _DEFAULT, _TRIGGER, _RULE, _POLICY, _STATISTICS)
_FIRST_USER_OID = 16384
# pg_depend knows nothing of a body that is a string, so a word there before a parenthesis is taken for a call.
_CALLS = rf"""
    SELECT DISTINCT caller.oid, called.oid
    FROM pg_proc caller, regexp_matches(prosrc, '(\w+)"?\s*\(', 'g') word, pg_proc called
    WHERE caller.oid >= {_FIRST_USER_OID} AND called.oid >= {_FIRST_USER_OID}
        AND called.proname::text = ANY (ARRAY[word[1], lower(word[1])])"""
_RELATIONS = f"""
    SELECT c.oid, nspname, relname, relkind::text, h.inhparent, i.indrelid, i.indisprimary OR i.indisreplident
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace LEFT JOIN pg_index i ON indexrelid = c.oid
    LEFT JOIN pg_inherits h ON inhrelid = c.oid AND relispartition
    WHERE c.oid >= {_FIRST_USER_OID} AND relkind <> 't' AND nspname <> 'pg_toast'"""


class Relation(NamedTuple):
    schema: str
    name: str
    kind: str
    parent: int | None  # of a partition, or of its index
    table: int | None  # of an index
    is_key: bool | None  # the index of a primary key or a replica identity


class Dependencies:
    def __init__(self, source: Connection) -> None:
        self.relations = {oid: Relation(*facts) for oid, *facts in source.rows(_RELATIONS)}
        self.owners: dict[Address, Address] = {}  # of indexes, constraints, defaults, sequences and the like
        self.indexes = {(RELATION, oid): oid for oid, relation in self.relations.items() if relation.table}
        query = "SELECT oid, conindid FROM pg_constraint WHERE contype IN ('p', 'u', 'x')"
        self.indexes |= {(_CONSTRAINT, oid): index for oid, index in source.rows(query) if index in self.relations}
        query = "SELECT oid, confrelid FROM pg_constraint WHERE contype = 'f'"
        self.referenced = {(_CONSTRAINT, oid): table for oid, table in source.rows(query)}
        self._source = source
        self._needs: dict[Address, set[Address]] = defaultdict(set)
        self._extensions: dict[Address, Address] = {}
        for catalog, oid, other_catalog, other_oid, kind in source.rows(
            """SELECT DISTINCT classid, objid, refclassid, refobjid, deptype::text FROM pg_depend
               WHERE objid >= $1::oid AND refobjid >= $1::oid AND deptype IN ('n', 'a', 'i', 'e')""",
            _FIRST_USER_OID,
        ):
            self._note((catalog, oid), (other_catalog, other_oid), kind)
        for caller, called in source.rows(_CALLS):
            self._needs[_FUNCTION, caller].add((_FUNCTION, called))
        for part, owner in self.owners.items():
            # A foreign key, a policy or a rule is no reason to create another table.
            if part[0] in (_CONSTRAINT, _TRIGGER, _RULE, _POLICY):
                self._needs[part] = {need for need in self._needs[part] if not self._is_foreign(need, part)}
            self._needs[owner].add(part)

    def _note(self, address: Address, other: Address, kind: str) -> None:
        relation = self.relations.get(address[1]) if address[0] == RELATION else None
        if kind == "e":
            self._extensions[address] = other
        elif kind == "a" and (address[0] in _PART_CATALOGS or (relation and relation.kind in "iIS")):
            self.owners[address] = other
        else:
            self._needs[address].add(other)
            if kind == "i" and address[0] != _TRIGGER:  # the two are made together
                self._needs[other].add(address)

    def _is_foreign(self, need: Address, part: Address) -> bool:
        relation = self.relations.get(need[1]) if need[0] == RELATION else None
        return relation is not None and relation.kind != "S" and need[1] != self.indexes.get(part)

    def needed(self, tables: Iterable[int], present: Collection[Address] = ()) -> set[Address]:
        """The tables, their parts and all that these need. The search ends at objects that are `present`."""
        found: set[Address] = set()
        pending = [(RELATION, oid) for oid in tables]
        while pending:
            address = pending.pop()
            address = self._extensions.get(address, address)
            if address not in found and address not in present:
                found.add(address)
                pending += self._needs.get(address, ())
        return found

    def present_on(self, target: Connection, addresses: Iterable[Address]) -> set[Address]:
        """Objects count as the same if their names do. Parts come with their owner, so they are not looked for."""
        by_catalog = defaultdict(list)
        for catalog, oid in addresses:
            if catalog not in _PART_CATALOGS and (catalog, oid) not in self.indexes:
                by_catalog[catalog].append(oid)
        present = set()
        for catalog, oids in by_catalog.items():
            table = target.value("SELECT $1::oid::regclass::text", catalog)  # quoted by the server
            identities = f"SELECT oid, (pg_identify_object(tableoid, oid, 0)).identity FROM {table}"
            existing = {name for _, name in target.rows(f"{identities} WHERE oid >= {_FIRST_USER_OID}")}
            wanted = self._source.rows(f"{identities} WHERE oid = ANY ($1::oid[])", oids)
            present |= {(catalog, oid) for oid, name in wanted if name in existing}
        return present

    def other_tables(self, addresses: Collection[Address]) -> list[TableName]:
        return [
            TableName(relation.schema, relation.name)
            for oid, relation in self.relations.items()
            if relation.kind in "rpvmf" and (RELATION, oid) not in addresses
        ]

    def lineage(self, oid: int) -> list[int]:
        """A table or an index, then the partitioned ones above it."""
        parent = self.relations[oid].parent
        return [oid, *(self.lineage(parent) if parent else ())]
