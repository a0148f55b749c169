"""Which of the publisher's objects the target follows, and who may change them there."""

from __future__ import annotations

from walbeam.io.ddl.changes import Following
from walbeam.io.ddl.execution import Executor, Obstacle
from walbeam.io.ddl.facts import Facts, Grant
from walbeam.io.ddl.names import Names
from walbeam.io.ddl.statements import Sql, label
from walbeam.io.ddl.tables import Tables
from walbeam.io.postgres.connections import quote
from walbeam.io.postgres.pipeline_mode import StatementPipeline
from walbeam.io.state.followed_objects import FollowedObjects
from walbeam.io.state.store import Store


class Scope:
    """The tools and the rules that one schema change is applied with."""

    def __init__(self, terms: Following, pipeline: StatementPipeline) -> None:
        self.terms = terms
        self.target = pipeline.connection
        self.store = Store(self.target, terms.subscription)
        self.stored = FollowedObjects(self.store)
        self.names = Names(pipeline, self.stored, terms.rename)
        self.executor = Executor(self.target)
        self.tables = Tables(terms, self.store, self.names, self.executor)
        self.published: set[int] = set()  # tables that the change in hand shows to be published

    def follows(self, facts: Facts) -> bool:
        """With a narrower publication, the target's other tables and views are its own, whatever their names."""
        if facts.whole:
            whole = self.names.get(facts.whole)
            return bool(whole and self.follows(whole))
        if self.terms.is_whole:
            return True
        if facts.kind == "table":
            is_parent = bool(facts["partition_key"])
            return is_parent or facts.oid in self.published or any(row.published for row in self.tables.rows_for(facts))
        return facts.kind not in ("view", "materialized view", "foreign table", "default privileges")

    def owner(self, facts: Facts) -> str:
        return self.names.whole_or_self(facts).owner

    def require_same_owner(self, facts: Facts, on_target: Facts, *owners: str) -> None:
        """Or a role could take over, change or drop one of the target's own objects by using its name."""
        if not on_target.owner or on_target.owner in owners or self.executor.is_trusted(owners[0]):
            return
        if not self.target.value("SELECT pg_has_role($1::name, $2::name, 'USAGE')", owners[0], on_target.owner):
            raise Obstacle(
                f"The {label(facts)} belongs to {owners[0]} on the publisher, but to {on_target.owner} on the target. "
                "If it is the same object, give it the same owner there. Otherwise rename the target's."
            )

    def usual_privileges(self, defaults: Facts) -> frozenset[Grant]:
        """What new objects get where no ALTER DEFAULT PRIVILEGES says otherwise."""
        query = """
            SELECT CASE grantee WHEN 0 THEN 'public' ELSE pg_get_userbyid(grantee) END, privilege_type, is_grantable
            FROM aclexplode(acldefault(translate($1, 'S', 's')::"char", to_regrole($2)))"""
        rows = [] if defaults.schema else self.target.rows(query, defaults.name, quote(defaults.owner))
        return frozenset(map(Grant._make, rows))

    def run(self, sql: Sql, facts: Facts) -> None:
        """Run a statement that concerns this object."""
        owner = self.owner(facts) if sql.has_code else ""
        schema = self.names.place(self.names.whole_or_self(facts)).schema
        if not sql.otherwise:
            self.executor.run(sql.text, owner, schema)
        elif (obstacle := self.executor.attempt(sql.text, owner, schema)) and self.executor.attempt(
            sql.otherwise, owner, schema
        ):
            raise obstacle
