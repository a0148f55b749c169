"""Which of the publisher's objects a table needs, by pg_depend and by the names in functions' bodies."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple, TypeVar

from walbeam.io.postgres.catalog import TableName
from walbeam.io.postgres.connections import Connection
from walbeam.io.schema.dump import Address

# The OIDs of the catalogs are the same in every version.
RELATION, _FUNCTION, CONSTRAINT, _DEFAULT = 1259, 1255, 2606, 2604
_TRIGGER, _RULE, _POLICY, _STATISTICS = 2620, 2618, 3256, 3381
_TYPE, _CAST = 1247, 2605
_PART_CATALOGS = (CONSTRAINT, _DEFAULT, _TRIGGER, _RULE, _POLICY, _STATISTICS)
_FIRST_USER_OID = 16384
_NAME = r'(?:"?(\w+)"?\.)?"?(\w+)"?'
_CALL = re.compile(rf"\b{_NAME}\s*\(")
_READ = re.compile(rf"\b(?:from|join|table)\s+(?:only\s+)?{_NAME}", re.IGNORECASE)
_DRAW = re.compile(rf"\bnextval\s*\(\s*'{_NAME}", re.IGNORECASE)
# Other kinds that a body can name: how it does so, and the query for their addresses, schemas and names.
_OTHER_NAMES = {
    re.compile(rf"::\s*{_NAME}"): "SELECT tableoid, oid, typnamespace, typname FROM pg_type WHERE typrelid = 0",
    re.compile(rf"(?i)\bcollate\s+{_NAME}"): "SELECT tableoid, oid, collnamespace, collname FROM pg_collation",
    re.compile(rf"'{_NAME}'"): """SELECT tableoid, oid, dictnamespace, dictname FROM pg_ts_dict
        UNION ALL SELECT tableoid, oid, cfgnamespace, cfgname FROM pg_ts_config""",
}
_USERS_OWN = f"""
    SELECT catalog, o.oid, nspname, name FROM ({{}}) o(catalog, oid, namespace, name)
    JOIN pg_namespace n ON n.oid = namespace WHERE o.oid >= {_FIRST_USER_OID}"""
_FUNCTIONS = f"""
    SELECT p.oid, nspname, proname, prosrc, coalesce(array_to_string(proconfig, ' ') ~ '(^| )search_path=', false)
    FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace WHERE p.oid >= {_FIRST_USER_OID}"""
_CASTS = f"SELECT oid, castsource, casttarget FROM pg_cast WHERE oid >= {_FIRST_USER_OID}"
_RELATIONS = f"""
    SELECT c.oid, nspname, relname, relkind::text, h.inhparent, i.indrelid, i.indisprimary OR i.indisreplident
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace LEFT JOIN pg_index i ON indexrelid = c.oid
    LEFT JOIN pg_inherits h ON inhrelid = c.oid AND relispartition
    WHERE c.oid >= {_FIRST_USER_OID} AND relkind <> 't' AND nspname <> 'pg_toast'"""


Found = TypeVar("Found")


class Relation(NamedTuple):
    schema: str
    name: str
    kind: str
    parent: int | None  # of a partition, or of its index
    table: int | None  # of an index
    is_key: bool | None  # the index of a primary key or a replica identity


def _named(
    pattern: re.Pattern[str], body: str, known: Mapping[str, list[tuple[Found, str]]]
) -> Iterator[tuple[Found, str | None]]:
    """Give each object that the body names, with its schema if the body leaves that out."""
    for qualifier, word in set(pattern.findall(body)):
        for name in {word, word.lower()}:
            for found, schema in known.get(name, ()):
                if qualifier.lower() in ("", schema.lower()):
                    yield found, None if qualifier else schema


class Dependencies:
    def __init__(self, source: Connection) -> None:
        self.relations = {oid: Relation(*facts) for oid, *facts in source.rows(_RELATIONS)}
        self.owners: dict[Address, Address] = {}  # of indexes, constraints, defaults, sequences and the like
        self.indexes = {(RELATION, oid): oid for oid, relation in self.relations.items() if relation.table}
        query = "SELECT oid, conindid FROM pg_constraint WHERE contype IN ('p', 'u', 'x')"
        self.indexes |= {(CONSTRAINT, oid): index for oid, index in source.rows(query) if index in self.relations}
        query = "SELECT oid, confrelid FROM pg_constraint WHERE contype = 'f'"
        self.referenced = {(CONSTRAINT, oid): table for oid, table in source.rows(query)}
        self._needs: dict[Address, set[Address]] = defaultdict(set)
        self._extensions: dict[Address, Address] = {}
        for catalog, oid, other_catalog, other_oid, kind in source.rows(
            """SELECT DISTINCT classid, objid, refclassid, refobjid, deptype::text FROM pg_depend
               WHERE objid >= $1::oid AND refobjid >= $1::oid AND deptype IN ('n', 'a', 'i', 'e')""",
            _FIRST_USER_OID,
        ):
            self._note((catalog, oid), (other_catalog, other_oid), kind)
        self._reads: dict[Address, set[int]] = defaultdict(set)  # the tables and views that a function names
        self._unqualified: dict[Address, set[str]] = defaultdict(set)  # the schemas that it leaves to the search path
        self._note_bodies(source)
        self._casts = {
            (_CAST, oid): {(_TYPE, each) for each in types if each >= _FIRST_USER_OID}
            for oid, *types in source.rows(_CASTS)
            if (_CAST, oid) not in self._extensions
        }
        for part, owner in self.owners.items():
            # A foreign key, a policy or a rule is no reason to create another table.
            if part[0] in (CONSTRAINT, _TRIGGER, _RULE, _POLICY):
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

    def _note_bodies(self, source: Connection) -> None:
        """pg_depend knows nothing of a body that is a string, so its words are matched with the objects' names."""
        functions, relations = defaultdict(list), defaultdict(list)
        rows = source.rows(_FUNCTIONS)
        for oid, schema, name, _, _ in rows:
            functions[name].append((oid, schema))
        for oid, relation in self.relations.items():
            relations[relation.name].append((oid, relation.schema))
        others: dict[re.Pattern[str], dict[str, list[tuple[Address, str]]]] = {}
        for pattern, query in _OTHER_NAMES.items():
            others[pattern] = defaultdict(list)
            for catalog, oid, schema, name in source.rows(_USERS_OWN.format(query)):
                others[pattern][name].append(((catalog, oid), schema))
        for oid, _, _, body, has_own_path in rows:
            caller = (_FUNCTION, oid)
            if caller in self._extensions:
                continue
            called, read, drawn = (
                list(_named(pattern, body, known))
                for pattern, known in ((_CALL, functions), (_READ, relations), (_DRAW, relations))
            )
            self._needs[caller] |= {(_FUNCTION, named) for named, _ in called}
            self._needs[caller] |= {(RELATION, named) for named, _ in drawn if self.relations[named].kind == "S"}
            for pattern, known in others.items():
                self._needs[caller] |= {named for named, _ in _named(pattern, body, known)}
            self._reads[caller] = {named for named, _ in read}
            if not has_own_path:
                self._unqualified[caller] = {schema for _, schema in (*called, *read) if schema}

    def _is_foreign(self, need: Address, part: Address) -> bool:
        relation = self.relations.get(need[1]) if need[0] == RELATION else None
        return relation is not None and relation.kind != "S" and need[1] != self.indexes.get(part)

    def needed(self, tables: Iterable[int], present: Collection[Address] = ()) -> set[Address]:
        """The tables, their parts and all that these need. The search ends at objects that are `present`."""
        return self.with_needs(((RELATION, oid) for oid in tables), present)

    def with_needs(self, objects: Iterable[Address], present: Collection[Address] = ()) -> set[Address]:
        found: set[Address] = set()
        pending = list(objects)
        while pending:
            address = pending.pop()
            address = self._extensions.get(address, address)
            if address not in found and address not in present:
                found.add(address)
                pending += self._needs.get(address, ())
            if not pending:  # an expression that uses a cast leaves no trace of it, so a cast comes with its types
                pending = [
                    cast
                    for cast, types in self._casts.items()
                    if cast not in found
                    and cast not in present
                    and all((owner := self._extensions.get(each, each)) in found or owner in present for each in types)
                ]
        return found

    def table_of(self, part: Address) -> int | None:
        catalog, oid = self.owners.get(part, part)
        return oid if catalog == RELATION and oid in self.relations else None

    def rules_of(self, address: Address) -> set[Address]:
        """The rule that holds a view's query."""
        return {need for need in self._needs.get(address, ()) if need[0] == _RULE and need not in self.owners}

    def tables_read_by(self, address: Address) -> set[int]:
        """The tables and views that the functions which an object calls may read."""
        functions = self._functions_called_by(address)
        declared = {oid for each in functions for catalog, oid in self._needs[each] if catalog == RELATION}
        named = declared.union(*(self._reads[each] for each in functions))
        return {oid for oid in named if oid in self.relations and self.relations[oid].kind in "rpvmf"}

    def schemas_searched_by(self, address: Address) -> set[str]:
        """The schemas that those functions expect on the search path."""
        return {schema for each in self._functions_called_by(address) for schema in self._unqualified[each]}

    def _functions_called_by(self, address: Address) -> set[Address]:
        found: set[Address] = set()
        pending = [address]
        while pending:
            called = {need for need in self._needs.get(pending.pop(), ()) if need[0] == _FUNCTION} - found
            found |= called
            pending += called
        return found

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
