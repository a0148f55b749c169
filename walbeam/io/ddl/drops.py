"""Drops what the publisher has dropped, one object at a time and never by a cascade."""

from __future__ import annotations

import logging
from dataclasses import replace

from walbeam.io.ddl.changes import Dropped
from walbeam.io.ddl.execution import Obstacle
from walbeam.io.ddl.facts import PG_CLASS, PG_TYPE, Facts
from walbeam.io.ddl.scope import Scope
from walbeam.io.ddl.statements import Statements
from walbeam.io.postgres.connections import quote
from walbeam.io.state.shared_tables import other_subscriptions

log = logging.getLogger(__name__)
_PARTITIONS = "SELECT relid::oid, relid::text FROM pg_partition_tree($1::oid::regclass)"
_PART_KINDS = {"index": "index", "table constraint": "constraint", "statistics object": "statistics"}


def drop(scope: Scope, dropped: list[Dropped]) -> None:
    """Objects without stored facts are internal parts of others, or belong to an extension."""
    stored = {facts.address: facts for facts in map(Facts.load, scope.stored.load([d.address for d in dropped]))}
    scope.names.note(stored.values())
    gone = [(each, facts) for each in dropped if (facts := stored.get(each.address) or _rebuilt(scope, each))]
    followed = [(each, facts) for each, facts in gone if scope.follows(facts)]
    wholes = (scope.names.whole_or_self(facts) for _, facts in followed)
    tables = [whole for whole in wholes if whole.kind == "table"]
    kept = _shared_tables(scope, [facts for _, facts in followed if facts.kind == "table"])
    scope.tables.finish_builds(tables)
    scope.tables.disturb(
        member for table in tables for member in scope.names.lineage(table) if member.address not in stored
    )
    for each in dropped:
        if each.type == "default value" and each.is_cascaded:
            _drop_default(scope, each)
    # A part goes with its table, but a foreign key may be what keeps another table from going first.
    pending = [
        (each, facts)
        for each, facts in followed
        if facts.oid not in kept
        and facts.table not in kept
        and (facts.whole not in stored or facts["references"])
        and not (facts["owned_by"] and facts["owned_by"][1] in kept)
        and not facts["of_constraint"]
    ]
    _spare_own_partitions(scope, [facts for _, facts in pending if facts.kind == "table"])
    while pending:
        failures = [(pair, obstacle) for pair in pending if (obstacle := _attempt(scope, *pair))]
        if len(failures) == len(pending):
            if all(facts.kind == "schema" for (_, facts), _ in failures) and not scope.terms.is_whole:
                break  # the target has tables of its own there
            raise failures[0][1]
        pending = [pair for pair, _ in failures]
    for _, facts in gone:
        scope.stored.remove(facts.address)
    scope.store.remove_tables(facts.oid for _, facts in gone if facts.kind == "table")


def _rebuilt(scope: Scope, dropped: Dropped) -> Facts | None:
    """A change of type and REINDEX CONCURRENTLY give indexes and constraints new OIDs."""
    kind = _PART_KINDS.get(dropped.type)
    for facts in map(Facts.load, scope.stored.named(dropped.names[-1]) if kind else ()):
        table = scope.names.get(facts.whole)
        if table and facts.kind == kind and dropped.names[:-1] in ([table.schema], [table.schema, table.name]):
            return facts
    return None


def _shared_tables(scope: Scope, tables: list[Facts]) -> set[int]:
    """The last subscription that feeds a table drops it."""
    shared = other_subscriptions(scope.store, map(scope.names.place, tables)) if tables else {}
    for name, others in shared.items():
        log.warning("The publisher has dropped %s. It stays, since the subscription %s also feeds it.", name, others[0])
    return {table.oid for table in tables if scope.names.place(table) in shared}


def _spare_own_partitions(scope: Scope, tables: list[Facts]) -> None:
    found = {address.oid: table for table in tables if (address := scope.names.find(table))}
    for oid, table in found.items():
        for member, name in scope.target.rows(_PARTITIONS, oid) if table["partition_key"] else ():
            if member not in found:
                raise Obstacle(f"Dropping {table.name} would drop the target's own partition {name}. Detach it there.")


def _drop_default(scope: Scope, dropped: Dropped) -> None:
    schema, table_name, name = dropped.names
    for column in map(Facts.load, scope.stored.named(name)):
        table = scope.names.get(column.whole) if column.kind == "column" and not column["generated"] else None
        if table and (table.schema, table.name) == (schema, table_name):
            details = {detail: value for detail, value in column.details.items() if detail != "default"}
            scope.stored.save([replace(column, details=details).as_stored()])
            if scope.follows(table) and scope.names.find(column):
                scope.executor.run(f"ALTER TABLE ONLY {scope.names.sql(table)} ALTER {quote(name)} DROP DEFAULT")


def _attempt(scope: Scope, dropped: Dropped, facts: Facts) -> Obstacle | None:
    names = scope.names
    if facts.kind == "routine":  # its arguments' types may have been renamed since its facts were stored
        query = "SELECT oidvectortypes(proargtypes) FROM pg_proc WHERE oid = to_regprocedure($1)"
        try:
            with scope.target.transaction():
                arguments = scope.target.value(query, dropped.identity)
        except scope.target.ProgrammingError:
            return None
        facts = replace(facts, details={"arguments": arguments})
    elif facts.kind == "cast":
        facts = replace(facts, name=dropped.identity, details={"types": dropped.names})
    found = names.find(facts)
    if not found or facts["is_identity"]:
        return None
    whole = names.whole_or_self(facts)
    if whole.owner and (own := names.find(whole)):
        scope.require_same_owner(whole, names.read(own), whole.owner)
    if facts.kind == "default privileges":
        statements = Statements(names, scope.target.info.server_version, scope.terms.publisher_version)
        for sql in statements.changes(facts, replace(facts, grants=scope.usual_privileges(facts))):
            scope.run(sql, facts)
        return None
    return scope.executor.attempt(_statement(scope, dropped, facts, whole))


def _statement(scope: Scope, dropped: Dropped, facts: Facts, whole: Facts) -> str:
    subject, name = scope.names.subject(whole), quote(facts.name)
    if facts.kind == "column" and whole.kind == "composite type":
        return f"ALTER {subject} DROP ATTRIBUTE {name} CASCADE"  # which only reaches the tables of that type
    if facts.kind in ("column", "constraint", "domain constraint"):
        # Each heir that has lost it too is listed itself.
        only = "ONLY " if whole.kind == "table" and not whole["partition_key"] else ""
        start = (
            f"ALTER TABLE {only}{scope.names.sql(whole)}" if whole.address.catalog == PG_CLASS else f"ALTER {subject}"
        )
        return f"{start} DROP {'COLUMN' if facts.kind == 'column' else 'CONSTRAINT'} {name}"
    if facts.kind == "other":
        keyword = "TYPE" if facts.address.catalog == PG_TYPE else dropped.type.upper().replace("-", " ")
        return f"DROP {keyword} {dropped.identity}"
    return f"DROP {scope.names.subject(facts)}"
