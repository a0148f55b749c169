"""How the target names and finds the publisher's objects."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable

import psycopg

from walbeam.io.ddl.facts import FACTS_QUERY, PG_CLASS, Address, Facts
from walbeam.io.postgres.catalog import TableName
from walbeam.io.postgres.connections import is_transient, quote
from walbeam.io.postgres.pipeline_mode import StatementPipeline, command
from walbeam.io.state.followed_objects import FollowedObjects

RELATIONS = ("table", "foreign table", "view", "materialized view", "sequence", "composite type")
TYPES = ("enum", "domain", "range type")
_KEYWORDS = {"enum": "TYPE", "range type": "TYPE", "composite type": "TYPE", "domain constraint": "CONSTRAINT"}
_IN_SCHEMA = "SELECT oid, 0 FROM {0} WHERE {1}name = $1::name AND {1}namespace = to_regnamespace($2)"
_OF_TABLE = "SELECT oid, 0 FROM {} WHERE {} = $1::name AND {} = to_regclass($2)"
# Each takes the object's name, and that of its schema or of what it is a part of.
_FINDERS = {
    "schema": "SELECT oid, 0 FROM pg_namespace WHERE nspname = $1::name AND $2::text IS NOT NULL",
    "extension": "SELECT oid, 0 FROM pg_extension WHERE extname = $1::name AND $2::text IS NOT NULL",
    **dict.fromkeys(RELATIONS, _IN_SCHEMA.format("pg_class", "rel")),
    **dict.fromkeys(TYPES, _IN_SCHEMA.format("pg_type", "typ")),
    "collation": _IN_SCHEMA.format("pg_collation", "coll"),
    "statistics": _IN_SCHEMA.format("pg_statistic_ext", "stx"),
    "column": "SELECT attrelid, attnum FROM pg_attribute WHERE attname = $1::name AND attrelid = to_regclass($2)",
    "index": """SELECT oid, 0 FROM pg_index JOIN pg_class ON oid = indexrelid
        WHERE relname = $1::name AND indrelid = to_regclass($2)""",
    "constraint": _OF_TABLE.format("pg_constraint", "conname", "conrelid"),
    "domain constraint": "SELECT oid, 0 FROM pg_constraint WHERE conname = $1::name AND contypid = to_regtype($2)",
    "trigger": _OF_TABLE.format("pg_trigger", "tgname", "tgrelid"),
    "rule": _OF_TABLE.format("pg_rewrite", "rulename", "ev_class"),
    "policy": _OF_TABLE.format("pg_policy", "polname", "polrelid"),
    "routine": """SELECT oid, 0 FROM pg_proc WHERE proname = $1::name AND pronamespace = to_regnamespace($2)
        AND oidvectortypes(proargtypes) = $3""",
    "cast": "SELECT oid, 0 FROM pg_cast WHERE castsource = to_regtype($1) AND casttarget = to_regtype($2)",
    "default privileges": """SELECT oid, 0 FROM pg_default_acl WHERE defaclobjtype::text = $1
        AND defaclnamespace = CASE $2::text WHEN '' THEN 0 ELSE to_regnamespace($2)::oid END
        AND defaclrole = to_regrole($3)""",
}


class Names:
    """Knows each object as the schema change in hand leaves it."""

    def __init__(
        self, pipeline: StatementPipeline, stored: FollowedObjects, rename: Callable[[TableName], TableName]
    ) -> None:
        self._pipeline = pipeline
        self._target = pipeline.connection
        self._stored = stored
        self._rename = rename
        self._known: dict[Address, Facts | None] = {}

    def note(self, objects: Iterable[Facts]) -> None:
        self._known.update((facts.address, facts) for facts in objects)

    def get(self, address: Address | None) -> Facts | None:
        if address and address not in self._known:
            self._known[address] = next(map(Facts.load, self._stored.load([address])), None)
        return self._known[address] if address else None

    def relation(self, oid: int) -> Facts | None:
        return self.get(Address(PG_CLASS, oid))

    def whole(self, part: Facts) -> Facts:
        whole = self.get(part.whole)
        assert whole, "a part is followed only if its whole is"
        return whole

    def whole_or_self(self, facts: Facts) -> Facts:
        return self.whole(facts) if facts.whole else facts

    def lineage(self, table: Facts) -> list[Facts]:
        """The table, then the partitioned tables above it."""
        parent = self.relation(table["parents"][0]) if table["bound"] and table["parents"] else None
        return [table, *(self.lineage(parent) if parent else ())]

    def place(self, facts: Facts) -> TableName:
        """Its schema and name on the target."""
        if facts.kind == "index":
            return TableName(self.place(self.whole(facts)).schema, facts.name)
        name = TableName(facts.schema, facts.name)
        return self._rename(name) if facts.kind == "table" else name

    def sql(self, facts: Facts) -> str:
        match facts.kind:
            case "schema" | "extension":
                return quote(facts.name)
            case "cast" | "other":
                return facts.name
            case "routine":
                return f"{quote(facts.schema, facts.name)}({facts['arguments']})"
            case "column":
                return f"{self.sql(self.whole(facts))}.{quote(facts.name)}"
            case "constraint" | "trigger" | "rule" | "policy":
                return f"{quote(facts.name)} ON {self.sql(self.whole(facts))}"
            case "domain constraint":
                return f"{quote(facts.name)} ON DOMAIN {self.sql(self.whole(facts))}"
        return quote(*self.place(facts))

    def subject(self, facts: Facts) -> str:
        """As ALTER, DROP and COMMENT ON name it."""
        return f"{_KEYWORDS.get(facts.kind, facts.kind.upper())} {self.sql(facts)}"

    def find(self, facts: Facts) -> Address | None:
        """Its address on the target."""
        if facts.kind == "other":
            return self._find_other(facts)
        if facts.whole and facts.kind != "statistics":
            arguments = [facts.name, self.sql(self.whole(facts))]
        elif facts.kind == "cast":
            arguments = facts["types"]
        else:
            schema, name = self.place(facts)
            third = {"routine": [facts["arguments"]], "default privileges": [quote(facts.owner or "-")]}
            arguments = [name, schema and quote(schema), *third.get(facts.kind, ())]
        found = self._pipeline.run(command(_FINDERS[facts.kind], *arguments))
        if not found.ntuples:
            return None
        return Address(facts.address.catalog, *(int(found.get_value(0, column) or 0) for column in (0, 1)))

    def read(self, address: Address) -> Facts:
        """The facts of one of the target's own objects."""
        found = self._pipeline.run(command(FACTS_QUERY, *(f"{{{part}}}" for part in address)))
        text = found.get_value(0, 0) if found.ntuples else None
        return Facts.load(json.loads(self._target.decode(text))) if text else Facts(address, "", "")

    def _find_other(self, facts: Facts) -> Address | None:
        query = "SELECT classid, objid FROM pg_get_object_address($1, $2::text[], $3::text[])"
        try:
            with self._target.transaction():
                return Address(*self._target.rows(query, facts["type"], facts["object_names"], facts["object_args"])[0])
        except psycopg.Error as error:
            if is_transient(error):
                raise
            return None
