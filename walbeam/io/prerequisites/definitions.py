"""What the publisher's definitions need of the target: roles, extensions, and checks that the rows can pass."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from walbeam.io.postgres.connections import Connection, literal, quote
from walbeam.io.prerequisites.problem import Problem, role_of
from walbeam.io.schema.checks import checks_against_old_rows, read_checks
from walbeam.io.schema.objects import DatabaseObject, read_objects
from walbeam.io.schema.privileges import Roles
from walbeam.io.schema.scope import Scope, read_scope
from walbeam.io.schema.unsent_rows import unsent_tables
from walbeam.io.source.publications import PublishedTable
from walbeam.io.state.search_path import untrusted_creators
from walbeam.io.state.stored_settings import StoredSettings
from walbeam.options import RunOptions

_ROLES = """
    SELECT rolname, rolcanlogin, rolinherit, ARRAY(
        SELECT pg_get_userbyid(roleid)::text FROM pg_auth_members WHERE member = r.oid GROUP BY roleid ORDER BY 1)
    FROM pg_roles r"""
_NAMED_BY_OBJECTS = """
    SELECT DISTINCT pg_get_userbyid(refobjid), classid, objid FROM pg_shdepend JOIN pg_database d ON d.oid = dbid
    WHERE datname = current_database() AND refclassid = 'pg_authid'::regclass
        AND classid IN ('pg_policy'::regclass, 'pg_default_acl'::regclass)"""
_LARGE_OBJECT_OWNERS = """
    SELECT pg_get_userbyid(lomowner), pg_has_role(lomowner, 'USAGE') OR bool_and(EXISTS (
        SELECT FROM aclexplode(nullif(lomacl, '{}'))
        WHERE privilege_type = 'SELECT' AND (grantee = 0 OR pg_has_role(grantee, 'USAGE'))))
    FROM pg_largeobject_metadata GROUP BY lomowner"""
_OWNERS = "SELECT DISTINCT pg_get_userbyid(relowner)::text FROM pg_class WHERE oid = ANY ($1::oid[])"
_TARGET_OWNERS = """
    SELECT oid FROM pg_roles WHERE rolname = ANY ($1::name[])
    UNION SELECT relowner FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE nspname || '.' || relname = ANY ($2::text[])"""


def definition_problems(
    source: Connection,
    target: Connection,
    tables: Sequence[PublishedTable],
    options: RunOptions,
    settings: StoredSettings,
) -> Iterator[Problem]:
    options = settings.complete(options)
    if not (options.copy_schema or read_checks(source)):
        return
    scope = read_scope(source, tables, settings)
    yield from _search_path_problems(source, target, scope)
    if not options.copy_schema:
        needed = scope.graph.needed(table.oid for table in tables)
        for check in checks_against_old_rows(source, target, needed):
            cause = (
                f"The check {check.name} of the {check.subject.lower()} is NOT VALID on the publisher, but the target "
                "would apply it to old rows. Drop it until the cutover, which names it again."
            )
            yield Problem("target", cause, check.removal, fatal=False)
        return
    on_target = {each.key for each in read_objects(target)}
    missing = [each for each in scope.objects if each.key not in on_target and not each.in_extension]
    brings_all = scope.is_whole and not settings.step
    large_object_owners = dict(source.rows(_LARGE_OBJECT_OWNERS)) if brings_all else {}
    yield from _role_problems(source, target, scope, missing, set(large_object_owners), bool(options.no_owner))
    available = {quote(name) for (name,) in target.rows("SELECT name FROM pg_available_extensions")}
    for each in missing:
        if each.kind == "extension" and not {each.identity, f'"{each.identity}"'} & available:
            cause = f"The target's server lacks the extension {each.identity}. Install its package there."
            yield Problem("target", cause, fatal=False)
    if brings_all:
        yield from _reading_problems(source, scope, [owner for owner, ok in large_object_owners.items() if not ok])


def _role_problems(
    source: Connection,
    target: Connection,
    scope: Scope,
    missing: list[DatabaseObject],
    other_owners: set[str],
    no_owner: bool,
) -> Iterator[Problem]:
    roles = Roles(target)
    owners = set() if no_owner else other_owners | {each.owner for each in missing if each.owner}
    kinds = {each.address: each.kind for each in missing if each.kind == "policy" or not no_owner}
    named = {role for role, *address in source.rows(_NAMED_BY_OBJECTS) if tuple(address) in kinds}
    if not no_owner:
        aligned = scope.objects if scope.is_whole else missing
        named |= {grant.grantee for each in aligned for grant in each.grants or ()}
    facts = {name: rest for name, *rest in source.rows(_ROLES)}
    # A role that has its rights only through one of these, as an application's often does, is needed too.
    wanted = owners | named
    while members := {name for name, (_, _, groups) in facts.items() if wanted.intersection(groups)} - wanted:
        wanted |= members
    absent = sorted(name for name in wanted - roles.existing if not name.startswith("pg_"))
    absent = [name for name in absent if name in owners | named or name != source.info.user]
    for name in absent:
        may_log_in, inherits, _ = facts[name]
        cause = f"The target lacks the role {name}" + (
            ". Create it, or run with --no-owner." if name in owners else "."
        )
        cause += " Give it its password too." * may_log_in
        sql = f"CREATE ROLE {quote(name)}{' LOGIN' * may_log_in}{' NOINHERIT' * (not inherits)};"
        yield Problem("target", cause, sql, fatal=name in owners)
    for name in absent:
        for group in sorted(wanted.intersection(facts[name][2]) - roles.superusers):
            cause = f"The role {name} is a member of {group} on the publisher."
            yield Problem("target", cause, f"GRANT {quote(group)} TO {quote(name)};", fatal=False)
    if roles.own not in roles.superusers:
        for name in sorted(owners - roles.usable):
            cause = f"The role {roles.own} cannot give objects to their owner {name}."
            if name in roles.superusers:
                yield Problem("target", f"{cause} Run with --no-owner, or as a superuser.")
            else:
                yield Problem(
                    "target", f"{cause} Allow it, or run with --no-owner.", f"GRANT {quote(name)} TO {role_of(target)};"
                )


def _reading_problems(source: Connection, scope: Scope, closed_owners: list[str]) -> Iterator[Problem]:
    role = role_of(source)
    for table in unsent_tables(source, scope):
        if not source.value("SELECT has_table_privilege($1::oid, 'SELECT')", table.oid):
            cause = f"The role {role} may not read {table.name}, which the cutover copies."
            yield Problem("publisher", cause, f"GRANT SELECT ON {table.name} TO {role};", fatal=False)
    for owner in closed_owners:
        cause = f"The role {role} may not read the large objects of {owner}, which the cutover copies."
        oids = f"SELECT oid FROM pg_largeobject_metadata WHERE lomowner = {literal(quote(owner))}::regrole"
        grant = f"EXECUTE format('GRANT SELECT ON LARGE OBJECT %s TO %s', o, {literal(role)})"
        sql = f"DO $grant$ DECLARE o oid; BEGIN FOR o IN {oids} LOOP {grant}; END LOOP; END $grant$;"
        yield Problem("publisher", cause, sql, fatal=False)


def _search_path_problems(source: Connection, target: Connection, scope: Scope) -> Iterator[Problem]:
    needed = scope.graph.needed(table.oid for table in scope.published)
    checks = [check for check in read_checks(source) if check.address in needed]
    searched = {schema: check for check in checks for schema in scope.graph.schemas_searched_by(check.address)}
    if not searched:
        return
    names = [name for (name,) in source.rows(_OWNERS, [table.oid for table in scope.published])]
    owners = target.rows(_TARGET_OWNERS, names, [table.label for table in scope.published])
    creators = untrusted_creators(target, [oid for (oid,) in owners])
    for schema, check in searched.items():
        if untrusted := ", ".join(creators.get(schema, ())):
            cause = (
                f"The check {check.name} calls a function that leaves the schema {schema} to the search path. walbeam "
                f"does not search it while {untrusted} can create there."
            )
            yield Problem("target", cause, f"REVOKE CREATE ON SCHEMA {quote(schema)} FROM {untrusted};", fatal=False)
