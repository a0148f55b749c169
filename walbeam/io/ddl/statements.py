"""The SQL that creates an object in its simplest form, and the SQL that takes it from one set of facts to another."""

from __future__ import annotations

import logging
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from walbeam.io.ddl.execution import Obstacle
from walbeam.io.ddl.facts import Address, Facts, Grant
from walbeam.io.ddl.names import Names
from walbeam.io.postgres.connections import literal, quote

log = logging.getLogger(__name__)
_STORAGE = {"p": "PLAIN", "e": "EXTERNAL", "m": "MAIN", "x": "EXTENDED"}
_COMPRESSION = {"p": "pglz", "l": "lz4", None: "DEFAULT"}
_IDENTITY = {"a": "ALWAYS", "d": "BY DEFAULT"}
_REPLICA_IDENTITY = {"d": "DEFAULT", "n": "NOTHING", "f": "FULL"}
_COMMANDS = {"r": "SELECT", "a": "INSERT", "w": "UPDATE", "d": "DELETE", "*": "ALL"}
_DEFAULT_KINDS = {"r": "TABLES", "S": "SEQUENCES", "f": "ROUTINES", "T": "TYPES", "n": "SCHEMAS", "L": "LARGE OBJECTS"}
_OUTSIDE_QUOTES = r"""^((?:[^"']|"[^"]*"|'[^']*')*?)"""


class Sql(NamedTuple):
    text: str
    has_code: bool = False  # it holds or evaluates an expression, so it must run as the object's owner
    otherwise: str = ""  # to try if it fails


def _roles(names: list[str]) -> str:
    return ", ".join(map(quote, names))  # in quotes too, public means everyone


def _clause(start: str, value: object, end: str = "") -> str:
    return f" {start}{value}{end}" if value else ""


def _options(options: list[str] | None) -> dict[str, str]:
    pairs = (option.partition("=") for option in options or ())
    return {quote(*name.split(".")): literal(value) for name, _, value in pairs}


def _listed(options: dict[str, str]) -> str:
    return ", ".join(f"{name} = {value}" for name, value in options.items())


def _option_changes(start: str, old: Facts, new: Facts) -> Iterator[Sql]:
    before, after = _options(old["options"]), _options(new["options"])
    if gone := before.keys() - after.keys():
        yield Sql(f"{start} RESET ({', '.join(sorted(gone))})")
    if changed := dict(sorted(after.items() - before.items())):
        yield Sql(f"{start} SET ({_listed(changed)})")


def _typed(column: Facts) -> str:
    return f"{column['type']}{_clause('COLLATE ', column['collation'])}"


def _column(column: Facts) -> str:
    storage = " STORED" if column["generated"] == "s" else ""
    generation = _clause("GENERATED ALWAYS AS (", column["generated"] and column["default"], f"){storage}")
    return f"{quote(column.name)} {_typed(column)}{generation}"


class Statements:
    def __init__(self, names: Names, target_version: int, publisher_version: int) -> None:
        self._names = names
        # Later versions send the facts of each partition's own trigger.
        self._only = "ONLY " if publisher_version >= 150000 else ""
        self._has_maintain = min(target_version, publisher_version) >= 170000

    def creation(self, new: Facts, columns: list[Facts]) -> Sql:
        names, definition = self._names, new["definition"]
        subject = names.subject(new)
        table = names.sql(names.whole(new)) if new.whole else ""
        match new.kind:
            case "schema" | "sequence":
                return Sql(f"CREATE {subject}")
            case "extension":
                start = f"CREATE {subject} SCHEMA {quote(new.schema)}"
                return Sql(f"{start} VERSION {literal(new['version'])}", otherwise=start)
            case "table":
                return self._table_creation(new, columns)
            case "composite type":
                return Sql(f"CREATE {subject} AS ({', '.join(map(_column, columns))})")
            case "view":
                options = _clause("WITH (", _listed(_options(new["options"])), ")")
                return Sql(f"CREATE OR REPLACE {subject}{options} AS {new['query']}", True)
            case "materialized view":
                return Sql(f"CREATE {subject} AS {new['query']} WITH NO DATA", True)
            case "enum":
                return Sql(f"CREATE {subject} AS ENUM ({', '.join(literal(label) for _, label in new['labels'])})")
            case "domain":
                return Sql(f"CREATE {subject} AS {_typed(new)}")
            case "range type":
                return Sql(f"CREATE {subject} AS RANGE ({definition})")
            case "collation":
                return Sql(f"CREATE {subject} ({definition})")
            case "cast":
                return Sql(f"CREATE {subject} {definition}")
            case "routine":  # only a superuser can have written one in an untrusted language
                return Sql(definition, new["is_trusted"])
            case "column" if names.whole(new).kind == "composite type":
                return Sql(f"ALTER TYPE {table} ADD ATTRIBUTE {_column(new)} CASCADE")
            case "column":
                old_rows = "" if new["missing"] is None else f" DEFAULT {literal(new['missing'])}"
                return Sql(f"ALTER TABLE {table} ADD {_column(new)}{'' if new['generated'] else old_rows}", True)
            case "index":
                return Sql(
                    f"CREATE{' UNIQUE' * new['unique']} INDEX {quote(new.name)} ON ONLY {table} {definition}", True
                )
            case "constraint":
                return self._constraint_creation(new, table)
            case "domain constraint":
                return Sql(f"ALTER DOMAIN {table} ADD CONSTRAINT {quote(new.name)} {definition} NOT VALID", True)
            case "policy":
                kind = "PERMISSIVE" if new["is_permissive"] else "RESTRICTIVE"
                return Sql(f"CREATE {subject} AS {kind} FOR {_COMMANDS[new['command']]}")
            case "trigger" | "rule" | "statistics":
                word = {"trigger": "ON", "rule": "TO", "statistics": "FROM"}[new.kind]
                return Sql(_with_table(definition, word, new["table_sql"], table), True)
        raise Obstacle(f"walbeam cannot create the {label(new)}. Create it on the target.")

    def _table_creation(self, new: Facts, columns: list[Facts]) -> Sql:
        names = self._names
        parents = [names.sql(parent) for oid in new["parents"] if (parent := names.relation(oid))]
        if new["bound"]:
            body = f"PARTITION OF {parents[0]} {new['bound']}"
        elif new["of_type"]:
            body = f"OF {new['of_type']}"
        else:
            own = ", ".join(_column(column) for column in columns if column["is_local"])
            body = f"({own}){_clause('INHERITS (', ', '.join(parents), ')')}"
        rest = _clause("PARTITION BY ", new["partition_key"]) + _clause(
            "USING ", new["method"] and quote(new["method"])
        )
        return Sql(f"CREATE{' UNLOGGED' * new['unlogged']} TABLE {names.sql(new)} {body}{rest}", True)

    def _constraint_creation(self, new: Facts, table: str) -> Sql:
        """Checks and foreign keys are validated afterwards. Each partition's key comes with its own facts."""
        addition, definition = f"ADD CONSTRAINT {quote(new.name)}", new["definition"]
        if new["index"]:
            index = self._names.relation(new["index"])
            if index and self._names.find(index):
                kind = "PRIMARY KEY" if new["type"] == "p" else "UNIQUE"
                return Sql(
                    f"ALTER TABLE {table} {addition} {kind} USING INDEX {quote(index.name)} {new['timing']}", True
                )
            return Sql(f"ALTER TABLE ONLY {table} {addition} {definition}", True)
        if referenced := new["references"] and self._names.relation(new["references"]):
            definition = _with_table(definition, "REFERENCES", new["references_sql"], self._names.sql(referenced))
        whole = f"ALTER TABLE {table} {addition} {definition}"
        # Before PostgreSQL 18, a partitioned table takes no foreign key that is not valid.
        return Sql(f"{whole} NOT VALID", new["type"] != "f", otherwise=whole)

    def renaming(self, old: Facts, new: Facts) -> Iterator[Sql]:
        names = self._names
        if new.kind in ("column", "constraint", "domain constraint"):
            whole = names.whole(new)
            word = "CONSTRAINT" if new.kind != "column" else "ATTRIBUTE" if whole.kind == "composite type" else "COLUMN"
            cascade = " CASCADE" * (word == "ATTRIBUTE")
            yield Sql(f"ALTER {names.subject(whole)} RENAME {word} {quote(old.name)} TO {quote(new.name)}{cascade}")
            return
        before, after = names.place(old), names.place(new)
        if before.name != after.name:
            yield Sql(f"ALTER {names.subject(old)} RENAME TO {quote(after.name)}")
        if before.schema != after.schema:
            subject = names.subject(old).replace(quote(*before), quote(before.schema, after.name), 1)
            yield Sql(f"ALTER {subject} SET SCHEMA {quote(after.schema)}")

    def changes(self, old: Facts, new: Facts) -> Iterator[Sql]:
        """Each statement leaves an object alone that is as it should be already."""
        start = f"ALTER {self._names.subject(new)}" if new.kind != "default privileges" else ""

        def differs(*details: str) -> bool:
            return any(old[detail] != new[detail] for detail in details)

        if new.owner != old.owner and start and not old["owned_by"]:  # a column's sequence changes with its table
            yield Sql(f"{start} OWNER TO {quote(new.owner)}")
        match new.kind:
            case "extension" if differs("version"):
                yield Sql(f"{start} UPDATE TO {literal(new['version'])}")
            case "table":
                yield from self._table_changes(start, old, new)
            case "view" if differs("query", "options"):
                yield self.creation(new, [])
            case "materialized view":
                yield from _option_changes(start, old, new)
            case "sequence" if differs("type", "parameters"):
                change = f"{start} AS {new['type']} {new['parameters']}"
                yield Sql(change, otherwise=f"{change} RESTART")  # its value arrives only with the cutover
            case "column":
                yield from self._column_changes(old, new)
            case "index":
                yield from self._index_changes(start, old, new)
            case "constraint" if new["type"] == "f" and differs("timing", "is_enforced"):
                enforced = f" {'NOT ' * (not new['is_enforced'])}ENFORCED" * differs("is_enforced")
                table = self._names.sql(self._names.whole(new))
                yield Sql(f"ALTER TABLE {table} ALTER CONSTRAINT {quote(new.name)} {new['timing']}{enforced}")
            case "domain":
                yield from _default_and_null_changes(start, old, new)
            case "routine" if differs("definition"):
                yield self.creation(new, [])
            case "trigger" | "rule":
                yield from self._firing_changes(old, new)
            case "policy" if differs("roles", "using", "check"):
                conditions = _clause("USING (", new["using"], ")") + _clause("WITH CHECK (", new["check"], ")")
                yield Sql(f"{start} TO {_roles(new['roles'])}{conditions}", True)
            case "statistics" if differs("statistics"):
                yield Sql(f"{start} SET STATISTICS {new.details.get('statistics', -1)}")
        yield from self._grant_changes(old, new)
        if new.comment != old.comment:
            yield Sql(f"COMMENT ON {self._names.subject(new)} IS {literal(new.comment)}")

    def _table_changes(self, start: str, old: Facts, new: Facts) -> Iterator[Sql]:
        switches = {
            "unlogged": ("SET LOGGED", "SET UNLOGGED"),
            "row_security": ("DISABLE ROW LEVEL SECURITY", "ENABLE ROW LEVEL SECURITY"),
            "forces_security": ("NO FORCE ROW LEVEL SECURITY", "FORCE ROW LEVEL SECURITY"),
        }
        for detail, clauses in switches.items():
            if old[detail] != new[detail]:
                yield Sql(f"{start} {clauses[new[detail]]}", detail == "unlogged")
        if old["method"] != new["method"]:
            yield Sql(f"{start} SET ACCESS METHOD {quote(new['method'] or 'heap')}")
        if bool(old["of_type"]) != bool(new["of_type"]):
            yield Sql(f"{start} OF {new['of_type']}" if new["of_type"] else f"{start} NOT OF")
        if old["replica_identity"] != new["replica_identity"] != "i":
            yield Sql(f"{start} REPLICA IDENTITY {_REPLICA_IDENTITY[new['replica_identity']]}")
        yield from _option_changes(start, old, new)

    def _column_changes(self, old: Facts, new: Facts) -> Iterator[Sql]:
        whole, name = self._names.whole(new), quote(new.name)
        table = self._names.sql(whole)
        # The text of a type also changes when the type is renamed.
        is_retyped = old["type_id"] != new["type_id"] and _typed(old) != _typed(new) and not new["is_inherited"]
        if whole.kind == "composite type":
            if is_retyped:
                yield Sql(f"ALTER TYPE {table} ALTER ATTRIBUTE {name} TYPE {_typed(new)} CASCADE")
            return
        start, only = f"ALTER TABLE {table} ALTER {name}", f"ALTER TABLE ONLY {table} ALTER {name}"
        if old["generated"] and not new["generated"]:
            yield Sql(f"{start} DROP EXPRESSION IF EXISTS")
        if old["identity"] and not new["identity"] and not new["is_inherited"]:
            yield Sql(f"{start} DROP IDENTITY IF EXISTS")
        if is_retyped and whole.kind == "table" and not whole["of_type"]:
            if old["default"] and not new["generated"]:  # it may not fit the new type
                yield Sql(f"{only} DROP DEFAULT")
            retyping = f"{start} TYPE {_typed(new)}"
            yield Sql(retyping, True, otherwise=f"{retyping} USING {name}::text::{new['type']}")
        if new["generated"] and old["default"] != new["default"]:
            yield Sql(f"{start} SET EXPRESSION AS ({new['default']})", True)
        elif not (new["generated"] or new["identity"]) and (is_retyped or old["default"] != new["default"]):
            yield Sql(f"{only} SET DEFAULT {new['default']}" if new["default"] else f"{only} DROP DEFAULT", True)
        elif new["identity"] and old["default"]:
            yield Sql(f"{only} DROP DEFAULT")
        if old["not_null"] != new["not_null"]:
            yield Sql(f"{start} {'SET' if new['not_null'] else 'DROP'} NOT NULL", True)
        if new["identity"] and old["identity"] != new["identity"] and not new["is_inherited"]:
            generated = f"GENERATED {_IDENTITY[new['identity']]}"
            sequence = self._names.relation(new["sequence"])
            options = _clause("(SEQUENCE NAME ", sequence and self._names.sql(sequence), ")")
            addition = f"{start} ADD {generated} AS IDENTITY{options}"
            yield Sql(addition, otherwise=f"{start} SET {generated}")
        if old["statistics"] != new["statistics"]:
            yield Sql(f"{only} SET STATISTICS {new.details.get('statistics', -1)}")
        if old["storage"] != new["storage"]:
            yield Sql(f"{only} SET STORAGE {_STORAGE[new['storage'] or new['usual_storage']]}")
        if old["compression"] != new["compression"]:
            yield Sql(f"{only} SET COMPRESSION {_COMPRESSION[new['compression']]}")
        yield from _option_changes(only, old, new)

    def _index_changes(self, start: str, old: Facts, new: Facts) -> Iterator[Sql]:
        table = f"ALTER TABLE {self._names.sql(self._names.whole(new))}"
        yield from _option_changes(start, old, new)
        if new["is_replica_identity"] and not old["is_replica_identity"]:
            yield Sql(f"{table} REPLICA IDENTITY USING INDEX {quote(new.name)}")
        if old["is_clustered"] != new["is_clustered"]:
            yield Sql(
                f"{table} CLUSTER ON {quote(new.name)}" if new["is_clustered"] else f"{table} SET WITHOUT CLUSTER"
            )

    def _firing_changes(self, old: Facts, new: Facts) -> Iterator[Sql]:
        is_replaceable = not new["is_inherited"] and not new["definition"].startswith("CREATE CONSTRAINT")
        is_replaced = is_replaceable and old["definition"] != new["definition"]
        if is_replaced:
            yield Sql(self.creation(new, []).text.replace("CREATE ", "CREATE OR REPLACE ", 1), True)
        if old["enabled"] != new["enabled"] or (is_replaced and new["enabled"] != "O"):
            table = self._names.sql(self._names.whole(new))
            if new["enabled"] in "AR":
                log.warning(
                    "The %s on %s will not fire for replicated rows, whose effects the publisher sends already. "
                    "After the cutover, run on the target: ALTER TABLE %s ENABLE %s %s %s;",
                    *(label(new), table, table, "ALWAYS" if new["enabled"] == "A" else "REPLICA"),
                    *(new.kind.upper(), quote(new.name)),
                )
            verb = "ENABLE" if new["enabled"] in "OA" else "DISABLE"
            yield Sql(f"ALTER TABLE {self._only}{table} {verb} {new.kind.upper()} {quote(new.name)}")

    def _grant_changes(self, old: Facts, new: Facts) -> Iterator[Sql]:
        if old.grants == new.grants:
            return
        start, columns = "", ""
        if new.kind == "default privileges":
            start = f"ALTER DEFAULT PRIVILEGES FOR ROLE {quote(new.owner)}"
            start, subject = start + _clause("IN SCHEMA ", new.schema and quote(new.schema)), _DEFAULT_KINDS[new.name]
        elif new.kind == "column":
            subject, columns = self._names.sql(self._names.whole(new)), f" ({quote(new.name)})"
        else:
            subject = self._names.sql(new) if "view" in new.kind else self._names.subject(new)
        # A new owner has taken over the old one's privileges.
        before = {grant._replace(grantee=new.owner) if grant.grantee == old.owner else grant for grant in old.grants}
        kept = {grant[:2] for grant in new.grants}
        groups: dict[tuple[bool, str, str], list[str]] = defaultdict(list)
        for grant in sorted(before ^ new.grants):
            if grant.privilege != "MAINTAIN" or self._has_maintain:
                groups[grant in new.grants, *self._grant_form(grant, new, kept)].append(grant.privilege + columns)
        for (_, verb, end), privileges in sorted(groups.items()):
            yield Sql(f"{start} {verb} {', '.join(privileges)} ON {subject} {end}".lstrip())

    @staticmethod
    def _grant_form(grant: Grant, new: Facts, kept: set[tuple[str, str]]) -> tuple[str, str]:
        if grant in new.grants:
            return "GRANT", f"TO {quote(grant.grantee)}{' WITH GRANT OPTION' * grant.grantable}"
        is_option = grant.grantable and grant[:2] in kept
        return "REVOKE" + " GRANT OPTION FOR" * is_option, f"FROM {quote(grant.grantee)}"

    def label_changes(self, old: Facts, new: Facts, on_target: Facts) -> Iterator[Sql]:
        """An enum's labels are matched by their OIDs."""
        start, present = f"ALTER {self._names.subject(new)}", {label for _, label in on_target["labels"]}
        former, labels = dict(old["labels"]), [label for _, label in new["labels"]]
        for place, (oid, name) in enumerate(new["labels"]):
            if name in present:
                continue
            if former.get(oid) in present:
                yield Sql(f"{start} RENAME VALUE {literal(former[oid])} TO {literal(name)}")
            else:
                following = next((later for later in labels[place:] if later in present), None)
                position = "" if following is None else f" BEFORE {literal(following)}"
                yield Sql(f"{start} ADD VALUE {literal(name)}{position}")

    def linking(self, child: Facts, parent: Facts, joins: bool) -> Sql:
        names = self._names
        if child.kind == "table" and not parent["partition_key"]:
            return Sql(f"ALTER {names.subject(child)} {'' if joins else 'NO '}INHERIT {names.sql(parent)}", True)
        action = f"{'ATTACH' if joins else 'DETACH'} PARTITION {names.sql(child)}"
        return Sql(f"ALTER {names.subject(parent)} {action}{_clause('', joins and child['bound'])}", True)

    def ownership(self, sequence: Facts) -> Sql:
        column = self._names.get(Address(*sequence["owned_by"])) if sequence["owned_by"] else None
        return Sql(f"ALTER {self._names.subject(sequence)} OWNED BY {self._names.sql(column) if column else 'NONE'}")


def _default_and_null_changes(start: str, old: Facts, new: Facts) -> Iterator[Sql]:
    if old["default"] != new["default"]:
        yield Sql(f"{start} SET DEFAULT {new['default']}" if new["default"] else f"{start} DROP DEFAULT", True)
    if old["not_null"] != new["not_null"]:
        yield Sql(f"{start} {'SET' if new['not_null'] else 'DROP'} NOT NULL", True)


def _with_table(definition: str, keyword: str, sent: str, own: str) -> str:
    """Put the target's name for a table in place of the publisher's."""
    pattern = f"{_OUTSIDE_QUOTES}\\b{keyword} {re.escape(sent)}"
    return re.sub(pattern, lambda found: f"{found[1]}{keyword} {own}", definition, count=1)


def label(facts: Facts) -> str:
    if facts.kind == "other":
        return facts.name
    return (
        f"{facts.kind} {facts.schema}.{facts.name}"
        if facts.schema and not facts.whole
        else f"{facts.kind} {facts.name}"
    )
