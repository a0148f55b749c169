"""Settings, versions and the roles' rights."""

from __future__ import annotations

import secrets
from collections.abc import Iterator
from contextlib import suppress

import psycopg

from walbeam.io.postgres.connections import Connection, quote
from walbeam.io.prerequisites.problem import Problem, role_of, setting_problem
from walbeam.io.schema.dump import pg_dump_problems
from walbeam.io.source.slots import find_slot
from walbeam.io.state.store import SCHEMA, Store
from walbeam.io.state.stored_settings import WAY_BACK
from walbeam.options import Origin, RunOptions

_ORIGIN_FUNCTIONS = ("create", "oid", "session_setup", "xact_setup", "drop")
# Amazon RDS gives the right by a role instead of the attribute.
_MAY_REPLICATE = """
    SELECT FROM pg_roles WHERE (rolname = session_user AND (rolsuper OR rolreplication))
        OR (rolname = 'rds_replication' AND pg_has_role(oid, 'MEMBER'))"""
_FORBIDDEN_FUNCTIONS = """
    SELECT proname FROM pg_proc WHERE pronamespace = 'pg_catalog'::regnamespace AND proname = ANY ($1::name[])
        AND NOT has_function_privilege(oid, 'EXECUTE') ORDER BY 1"""
_STORE_ACCESS = """
    SELECT has_schema_privilege(n.oid, 'USAGE'), has_schema_privilege(n.oid, 'CREATE'), count(c.oid),
        bool_and(has_table_privilege(c.oid, privilege))
    FROM pg_namespace n LEFT JOIN pg_class c ON c.relnamespace = n.oid AND c.relkind = 'r',
        unnest('{SELECT,INSERT,UPDATE,DELETE}'::text[]) privilege
    WHERE nspname = $1 GROUP BY n.oid"""


def server_problems(source: Connection, target: Connection, options: RunOptions) -> Iterator[Problem]:
    # Copies of one cluster share their system id, so this asks the servers themselves.
    probe = secrets.randbits(62)
    with target.transaction():
        target.run("SELECT pg_advisory_xact_lock($1::int8)", probe)
        distinct = source.value("SELECT pg_try_advisory_xact_lock($1::int8)", probe)
    if not distinct:
        yield Problem("target", "The source and the target are the same database. Point --target at another one.")
    yield from publisher_problems(source, options)
    yield from target_problems(target, options)


def reversal_problems(source: Connection, target: Connection, name: str) -> Iterator[Problem]:
    """A service manager may start the old `walbeam run` again after `cutover --reverse`. It must not subscribe anew."""
    if not find_slot(target, name):
        return
    with suppress(psycopg.errors.InsufficientPrivilege):
        if (opposite := Store(source, name).find()) and opposite.settings.get(WAY_BACK):
            cause = f"`walbeam cutover --reverse` has turned the subscription {name} round. Swap --source and --target."
            yield Problem("target", cause)


def publisher_problems(source: Connection, options: RunOptions) -> Iterator[Problem]:
    ((level, is_standby, may_replicate),) = source.rows(
        f"SELECT current_setting('wal_level'), pg_is_in_recovery(), EXISTS ({_MAY_REPLICATE})"
    )
    if level != "logical":
        yield setting_problem(source, f"The publisher has wal_level = {level}.", "wal_level", "logical")
    wanted = (
        ("--two-phase", options.two_phase, 15, "Leave it out."),
        ("--origin none", options.origin is Origin.NONE, 16, "Leave it out."),
        ("--failover", options.failover, 17, "Leave it out."),
        ("Reading from a standby", is_standby, 16, "Point --source at the primary."),
    )
    for feature, chosen, major, way_out in wanted:
        if chosen and source.info.server_version < major * 10000:
            yield Problem("publisher", f"{feature} needs PostgreSQL {major} or later on the publisher. {way_out}")
    if options.copy_schema:
        yield from (Problem("publisher", cause) for cause in pg_dump_problems(source))
    if not may_replicate:
        role = role_of(source)
        yield Problem("publisher", f"The role {role} may not replicate.", f"ALTER ROLE {role} REPLICATION;")


def target_problems(target: Connection, options: RunOptions) -> Iterator[Problem]:
    if options.two_phase and target.value("SHOW max_prepared_transactions") == "0":
        cause = "--two-phase needs prepared transactions on the target."
        yield setting_problem(target, cause, "max_prepared_transactions", 100)
    role = role_of(target)
    if not _may_act_as_replica(target):
        cause = f"The role {role} may not set session_replication_role"
        if target.info.server_version >= 150000:
            yield Problem("target", f"{cause}.", f"GRANT SET ON PARAMETER session_replication_role TO {role};")
        else:
            yield Problem("target", f"{cause}, which PostgreSQL 14 cannot grant.", f"ALTER ROLE {role} SUPERUSER;")
    functions = [f"pg_replication_origin_{name}" for name in _ORIGIN_FUNCTIONS]
    if forbidden := [name for (name,) in target.rows(_FORBIDDEN_FUNCTIONS, functions)]:
        grant = f"GRANT EXECUTE ON FUNCTION {', '.join(forbidden)} TO {role};"
        only_drop = forbidden == functions[-1:]
        yield Problem("target", f"The role {role} may not use replication origins.", grant, fatal=not only_drop)
    if fix := _store_grant(target, role):
        yield Problem("target", f"The role {role} cannot keep the subscription's state in the schema {SCHEMA}.", fix)


def _may_act_as_replica(target: Connection) -> bool:
    """Hosted services have their own ways to allow it, so only a trial tells."""
    try:
        target.run("SELECT set_config('session_replication_role', 'replica', true)")
    except psycopg.errors.InsufficientPrivilege:
        return False
    return True


def _store_grant(target: Connection, role: str) -> str | None:
    access = target.rows(_STORE_ACCESS, SCHEMA)
    if not access:
        may_create = target.value("SELECT has_database_privilege(current_database(), 'CREATE')")
        return None if may_create else f"CREATE SCHEMA {quote(SCHEMA)} AUTHORIZATION {role};"
    may_use, may_create, is_installed, may_write = access[0]
    if may_use and (may_write if is_installed else may_create):
        return None
    return " ".join(f"GRANT ALL ON {what} {quote(SCHEMA)} TO {role};" for what in ("SCHEMA", "ALL TABLES IN SCHEMA"))
