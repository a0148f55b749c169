"""Brings the target's objects to the facts that the publisher has sent.

Only what differs from the stored facts is changed, so what the target has of its own stays. An object without stored
facts is created, unless the target has it already, and is then compared with what the target's catalog says of it.
"""

from __future__ import annotations

import logging
from dataclasses import replace

from psycopg.errors import ForeignKeyViolation

from walbeam.io.ddl import index_builds
from walbeam.io.ddl.changes import Touched
from walbeam.io.ddl.delta import Delta, rank
from walbeam.io.ddl.execution import Obstacle
from walbeam.io.ddl.facts import PG_CLASS, Address, Facts
from walbeam.io.ddl.scope import Scope
from walbeam.io.ddl.statements import Sql, Statements, label
from walbeam.io.ddl.tables import is_current
from walbeam.io.postgres.connections import literal, quote
from walbeam.io.state.shared_tables import other_subscriptions

log = logging.getLogger(__name__)
_FIXED = ("index", "constraint", "domain constraint")  # their definitions never change
_PARENTS = "SELECT inhparent FROM pg_inherits WHERE inhrelid = $1::oid"
_ATTACHED_INDEX = """
    SELECT relname FROM pg_inherits JOIN pg_index ON indexrelid = inhrelid JOIN pg_class c ON c.oid = inhrelid
    WHERE inhparent = to_regclass($1) AND indrelid = to_regclass($2)"""
# Where only the target names its NOT NULL constraints, they keep the names that a new table's would get.
_NOT_NULL_RENAMINGS = """
    SELECT format('ALTER TABLE %s RENAME CONSTRAINT %I TO %I', conrelid::regclass, conname, usual)
    FROM pg_constraint JOIN pg_attribute ON attrelid = conrelid AND attnum = conkey[1]
    JOIN pg_class c ON c.oid = conrelid, concat(relname, '_', attname, '_not_null') usual
    WHERE conrelid = to_regclass($1) AND contype = 'n' AND coninhcount = 0
        AND conname <> usual AND length(usual) < 64"""
_NOT_NULL = """
    SELECT conname FROM pg_constraint JOIN pg_attribute ON attrelid = conrelid AND attnum = conkey[1]
    WHERE conrelid = to_regclass($1) AND contype = 'n' AND attname = $2"""


class Convergence:
    def __init__(self, scope: Scope, objects: list[Touched]) -> None:
        self._scope = scope
        self._names = scope.names
        self._statements = Statements(scope.names, scope.target.info.server_version, scope.terms.publisher_version)
        self._delta = Delta(scope, objects)
        self._old, self._new = self._delta.old, self._delta.new
        self._found: dict[Address, Address | None] = {}  # on the target, for each object that has been seen to
        self._created: set[Address] = set()
        self._settled: list[Facts] = []
        self._checked: set[Address] = set()  # for having the same owner on the target

    def apply(self) -> None:
        scope, new = self._scope, self._new
        scope.published |= {each.facts.oid for each in self._delta.sent.values() if scope.terms.publishes(each)}
        scope.names.note(new.values())
        followed = [facts for facts in new.values() if scope.follows(facts)]
        self._delta.make_way(followed)
        for facts in followed:
            self._rename(facts)
        for facts in followed:
            if facts.kind == "table":
                self._link(facts, joins=False)
        for facts in followed:
            self._settle(facts, is_needed=False)
        self._tie_up()
        scope.stored.save(facts.as_stored() for facts in new.values())
        for facts in followed:
            if facts.kind == "table":
                sent = self._delta.sent[facts.address]._replace(facts=facts)
                scope.tables.note(sent, self._old.get(facts.address), self._delta.is_new(facts))

    def create(self, facts: Facts) -> None:
        """From stored facts, with its parts and what it needs, unless the target has it."""
        self._settle(facts, is_needed=True)
        if facts.kind == "sequence" and (found := self._found[facts.address]):  # it may have come with its table
            self._alter(self._names.read(found), facts)
            self._settled.append(facts)
        self._tie_up()

    def _tie_up(self) -> None:
        for facts in sorted(self._settled, key=rank):
            if facts.kind == "sequence":
                self._own(facts)
            else:
                self._link(facts, joins=True)
        tables = {facts.table or facts.oid: self._names.whole_or_self(facts) for facts in self._settled}
        if self._scope.terms.publisher_version < 180000 <= self._scope.target.info.server_version:
            for table in (table for table in tables.values() if table.kind == "table"):
                for (renaming,) in self._scope.target.rows(_NOT_NULL_RENAMINGS, self._names.sql(table)):
                    self._scope.executor.attempt(renaming)

    def _rename(self, new: Facts) -> None:
        old = self._old.get(new.address)
        if old is None or new.kind in ("other", "cast", "default privileges"):
            return
        moves_with_table = new.whole and new.kind != "statistics"
        before = replace(new, name=old.name, schema=new.schema if moves_with_table else old.schema)
        if (before.schema, before.name) == (new.schema, new.name):
            return
        if new.kind == "schema":
            self._scope.stored.rename_schema(old.name, new.name)
        if self._names.find(before) and not (new["is_inherited"] and self._names.find(new)):
            self._require_same_owner(new)
            self._provide_schema(new)
            for sql in self._statements.renaming(before, new):
                self._scope.run(sql, new)

    def _require_same_owner(self, facts: Facts) -> None:
        whole = self._names.whole_or_self(facts)
        if whole.owner and whole.address not in self._checked and whole.address not in self._created:
            old = self._old.get(whole.address, whole)
            if found := self._names.find(whole) or self._names.find(replace(whole, schema=old.schema, name=old.name)):
                self._scope.require_same_owner(whole, self._names.read(found), old.owner, whole.owner)
            self._checked.add(whole.address)

    def _provide_schema(self, facts: Facts) -> None:
        name = "" if facts.whole else self._names.place(facts).schema
        if not name or self._scope.target.value("SELECT to_regnamespace($1)", quote(name)):
            return
        known = (*self._new.values(), *map(Facts.load, self._scope.stored.named(name)))
        if schema := next((each for each in known if (each.kind, each.name) == ("schema", name)), None):
            self._settle(schema, is_needed=True)
        else:  # the table map names it
            self._scope.executor.run(f"CREATE SCHEMA {quote(name)}")

    def _provide(self, addresses: list[Address]) -> None:
        """Create those that the target lacks. An unpublished table is never among them."""
        for facts in filter(None, map(self._names.get, addresses)):
            if facts.kind != "table" or self._scope.follows(facts):
                self._settle(facts, is_needed=True)

    def _settle(self, new: Facts, is_needed: bool) -> None:
        address, names = new.address, self._names
        if self._found.get(address) or (address in self._found and not is_needed):
            return
        if new.whole:
            self._settle(names.whole(new), is_needed=False)
            if not self._found[names.whole(new).address]:
                return
        if new["is_identity"]:  # its column creates it
            self._provide([Address(*new["owned_by"])])
            is_needed = False
        if new.kind == "column":
            new = self._scope.tables.as_published(new)
        old, found = self._old.get(address), names.find(new) or self._find_under_another_name(new)
        self._found[address] = found
        if found and address not in self._new and new.whole not in self._created:
            return
        if not found and not (is_needed or self._is_wanted(new)):
            return
        self._found[address] = found or address  # so that a cycle of needs ends
        self._provide([need for need in new.needs if not (new["references"] and need.catalog == PG_CLASS)])
        if not found and self._puts_off(new):
            return
        if found:
            self._require_same_owner(new)
        if found and old and new.whole not in self._created:
            before = self._scope.tables.as_published(old) if new.kind == "column" else old
        elif found:
            before = self._adopt(new, found)
        else:
            before = self._create(new)
        self._alter(before, new)
        self._settled.append(new)
        if address in self._created and not self._delta.is_new(new) and not new.whole:
            parts = sorted(map(Facts.load, self._scope.stored.parts_of(new.oid)), key=rank)
            names.note(part for part in parts if part.address not in self._new)
            for part in parts:
                self._settle(self._new.get(part.address, part), is_needed=False)

    def _is_wanted(self, new: Facts) -> bool:
        """For an object that the target lacks. If it has lacked it before, that is the target's choice."""
        scope = self._scope
        old = self._old.get(new.address)
        # These two are kept from the first copy of the schema, since they would be in its way.
        is_due = new.kind == "default privileges" or (old and new["is_valid"] and not old["is_valid"])
        if old and new.whole not in self._created and not is_due:
            return False
        if new["references"]:
            referenced = self._names.relation(new["references"])
            self._provide([Address(PG_CLASS, new["references"])])
            if not (referenced and scope.follows(referenced) and self._names.find(referenced)):
                log.warning("Left out the foreign key %s, since %s is not published.", new.name, new["references_sql"])
                return False
        if new.kind == "constraint" and new["type"] == "n":  # the column's own facts tell whether it may be null
            return not new["is_valid"] and scope.target.info.server_version >= 180000
        if new.whole:
            is_of_view = new.kind == "column" and self._names.whole(new).kind in ("view", "materialized view")
            return not (new["of_constraint"] or is_of_view or (new.kind == "trigger" and new["is_inherited"]))
        if new.address not in self._new or new["is_identity"]:
            return False
        if new.kind == "table":  # an older one, which a skip has kept from the target, is left to its copy
            return self._delta.is_new(new) and (scope.terms.is_whole or new.oid in scope.published)
        return scope.terms.is_whole

    def _find_under_another_name(self, new: Facts) -> Address | None:
        """The target has chosen a name itself for a partition's index, or for a NOT NULL constraint."""
        names, name = self._names, None
        if new.kind == "index" and new["parents"] and (parent := names.relation(new["parents"][0])):
            name = self._scope.target.value(_ATTACHED_INDEX, names.sql(parent), names.sql(names.whole(new)))
        elif new.kind == "constraint" and new["index"] and (index := names.relation(new["index"])):
            return self._find_under_another_name(index) and names.find(new)
        elif new.kind == "constraint" and new["type"] == "n":
            name = self._scope.target.value(_NOT_NULL, names.sql(names.whole(new)), new["column"])
        if name is None:
            return None
        for sql in self._statements.renaming(replace(new, name=name), new):
            self._scope.executor.attempt(sql.text)  # an inherited constraint keeps its parent's name
        return names.find(new)

    def _create(self, new: Facts) -> Facts:
        """Give its facts as the target has made it."""
        scope, names = self._scope, self._names
        if new.kind == "default privileges":
            return replace(new, grants=scope.usual_privileges(new))
        self._provide_schema(new)
        columns = self._prepare_columns(new) if new.kind in ("table", "composite type") else []
        scope.run(self._statements.creation(new, columns), new)
        self._created.add(new.address)
        found = self._found[new.address] = names.find(new)
        assert found, f"the {label(new)} has just been created"
        made = names.read(found)
        as_sent = {detail: new[detail] for detail in ("definition", "query", "version") if detail in new.details}
        return made.with_details(**as_sent)

    def _prepare_columns(self, table: Facts) -> list[Facts]:
        """Create what its columns need, and give them in their order."""
        scope, delta = self._scope, self._delta
        stored = [] if delta.is_new(table) else map(Facts.load, scope.stored.parts_of(table.oid))
        columns = {part.address: part for part in (*stored, *delta.columns[table.oid]) if part.kind == "column"}
        for column in columns.values():  # a sequence comes later, with the default
            needs = filter(None, map(self._names.get, column.needs))
            self._provide([need.address for need in needs if need.kind != "sequence" and need.oid != table.oid])
        for parent in table["parents"] or ():
            self._provide([Address(PG_CLASS, parent)])
            for column in delta.columns[parent]:  # one command can create both
                self._settle(column, is_needed=False)
        ordered = [columns[address] for address in sorted(columns)]
        if scope.terms.sends_generated and table.oid in scope.published:
            return [column.with_details(generated=None) if column["generated"] == "s" else column for column in ordered]
        return ordered

    def _puts_off(self, new: Facts) -> bool:
        """Leave a slow index build to a builder, if the command has done nothing else."""
        scope, names = self._scope, self._names
        if new.kind != "index" or len(self._new) > 1 or not self._delta.is_new(new):
            return False
        table = names.whole(new)
        rows = [row.source_oid for row in scope.tables.rows_for(table) if is_current(row)]
        # Even reading the statement can run the check of a domain that it names.
        is_safe = not new.needs or scope.executor.is_trusted(table.owner)
        if not (rows and is_safe and index_builds.is_slow(scope.target, names.sql(table), bool(new.needs))):
            return False
        creation = self._statements.creation(new, []).text
        index_builds.put_off(scope.store, names.sql(new), creation, rows)
        scope.executor.statements.append(creation)
        return True

    def _adopt(self, new: Facts, found: Address) -> Facts:
        """Another subscription, a parent table or the first copy of the schema may have made it already."""
        scope, own = self._scope, self._names.read(found)
        is_own_work = new.whole in self._created or new["is_inherited"] or new["parents"] or new["of_constraint"]
        is_comparable = new.kind in _FIXED and not is_own_work and not new["references"] and new["type"] != "n"
        if own.kind != new.kind or (is_comparable and own["definition"] != new["definition"]):
            raise Obstacle(
                f"The target has an object of its own in place of the {label(new)}. Rename or drop it there."
            )
        if new.kind == "table" and self._delta.is_new(new):
            name = self._names.place(new)
            is_shared = name in other_subscriptions(scope.store, [name])
            if not is_shared and scope.target.rows(f"SELECT FROM {quote(*name)} LIMIT 1"):
                raise Obstacle(f"The target has a table {name} with rows already. Empty, rename or drop it there.")
        if new.kind == "column" and not is_own_work and own["type"] != new["type"]:
            raise Obstacle(f"The target has a column {self._names.sql(new)} of its own. Rename or drop it there.")
        return own

    def _alter(self, before: Facts, new: Facts) -> None:
        scope, found = self._scope, self._found[new.address]
        assert found
        if new.kind == "other":
            if new.comment != before.comment and new["type"]:
                subject = new.name.replace(new["type"], new["type"].upper().replace("-", " "), 1)
                scope.executor.run(f"COMMENT ON {subject} IS {literal(new.comment)}")
            elif new.address in self._old:
                raise Obstacle(f"walbeam cannot follow changes to the {new.name}. Make the change on the target too.")
            return
        for sql in self._statements.changes(before, new):
            scope.run(sql, new)
        if new.kind == "enum":
            for sql in self._statements.label_changes(before, new, self._names.read(found)):
                scope.run(sql, new)
        if new.kind in ("constraint", "domain constraint") and new["is_valid"]:
            self._validate(new, found)

    def _validate(self, new: Facts, found: Address) -> None:
        scope, whole = self._scope, self._names.whole(new)
        if scope.target.value("SELECT convalidated FROM pg_constraint WHERE oid = $1::oid", found.oid):
            return
        validation = f"ALTER {self._names.subject(whole)} VALIDATE CONSTRAINT {quote(new.name)}"
        if not new["references"]:
            scope.run(Sql(validation, True), new)
        elif scope.executor.attempt(validation, whole.owner, self._names.place(whole).schema):
            # The rows that it points to await their copy, or are not published.
            scope.tables.validate_later(self._names.sql(whole), new.name)

    def _own(self, sequence: Facts) -> None:
        """Tie a sequence to its column, which may have been created after it."""
        scope, old = self._scope, self._old.get(sequence.address)
        if sequence["is_identity"] or sequence["owned_by"] == (old and old["owned_by"]):
            return
        column = self._names.get(Address(*sequence["owned_by"])) if sequence["owned_by"] else None
        if column is None or (scope.follows(column) and self._names.find(column)):
            scope.run(self._statements.ownership(sequence), sequence)

    def _link(self, new: Facts, joins: bool) -> None:
        """Attach a table or an index to its new parents, or detach it from its former ones."""
        scope, names, old = self._scope, self._names, self._old.get(new.address)
        before, after = (set(facts["parents"] or ()) if facts else set() for facts in (old, new))
        if before == after or not (found := names.find(new)):
            return
        present = {oid for (oid,) in scope.target.rows(_PARENTS, found.oid)}
        for oid in after - before if joins else before - after:
            if joins and new.kind == "table":
                self._provide([Address(new.address.catalog, oid)])
            parent = names.relation(oid)
            own = names.find(parent) if parent and scope.follows(parent) else None
            if parent and own and (own.oid in present) != joins:
                self._run_linking(self._statements.linking(new, parent, joins), new)

    def _run_linking(self, sql: Sql, child: Facts) -> None:
        """A new partition's rows are checked against its parent's foreign keys, whose tables may await their copies."""
        scope = self._scope
        obstacle = scope.executor.attempt(sql.text, scope.owner(child), self._names.place(child).schema)
        if obstacle and not isinstance(obstacle.__cause__, ForeignKeyViolation):
            raise obstacle
        if obstacle:
            below = (table for table in self._new.values() if child in self._names.lineage(table))
            for row in scope.stored.tables(table.oid for table in below).values():
                scope.tables.copy_again(row, "its new foreign key points to a table that awaits its copy")
            scope.run(sql, child)
