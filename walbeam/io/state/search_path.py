"""Lets a writer run functions that name tables or other functions without a schema, as a CHECK constraint's may.

Whoever can create in a searched schema can have code run with the writer's rights. So a schema is searched only if all
such roles could do that anyway: superusers, the database's owner, the writer's role and the subscribed tables' owners.
"""

from __future__ import annotations

from walbeam.io.postgres.connections import Connection

_IS_NEEDED = """
    SELECT FROM pg_proc p JOIN pg_language l ON l.oid = prolang
    WHERE p.oid >= 16384 AND lanname NOT IN ('c', 'internal') AND prosqlbody IS NULL
        AND prorettype NOT IN ('trigger'::regtype, 'event_trigger'::regtype)
        AND NOT EXISTS (SELECT FROM unnest(proconfig) setting WHERE starts_with(setting, 'search_path='))
        AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = (p.tableoid, p.oid, 'e'))
    LIMIT 1"""
_TABLE_OWNERS = """
    SELECT DISTINCT relowner FROM walbeam.tables JOIN pg_namespace n ON nspname = schema_name::name
    JOIN pg_class ON relnamespace = n.oid AND relname = table_name::name WHERE subscription = $1"""
# The schemas of the session's usual path come first.
_SCHEMAS = """
    SELECT nspname, ARRAY(
        SELECT DISTINCT coalesce(quote_ident(rolname), 'PUBLIC')
        FROM (SELECT nspowner UNION SELECT grantee FROM aclexplode(nullif(nspacl, '{}'))
              WHERE privilege_type = 'CREATE') creators(oid) LEFT JOIN pg_roles r USING (oid)
        WHERE r.oid IS NULL OR NOT (rolsuper OR pg_has_role(r.oid, 'pg_database_owner', 'MEMBER')
            OR pg_has_role(r.oid, current_user, 'MEMBER')
            OR EXISTS (SELECT FROM unnest($1::oid[]) owner WHERE pg_has_role(r.oid, owner, 'MEMBER'))))
    FROM pg_namespace n, pg_settings
    WHERE name = 'search_path' AND NOT starts_with(nspname, 'pg_') AND nspname NOT IN ('information_schema', 'walbeam')
    ORDER BY array_position(string_to_array(translate(reset_val, '" ', ''), ','), nspname::text), n.oid"""


def untrusted_creators(target: Connection, table_owners: list[int]) -> dict[str, list[str]]:
    """For each schema, the quoted roles that keep it from being searched."""
    return dict(target.rows(_SCHEMAS, table_owners))


def set_search_path(writer: Connection, subscription: str) -> None:
    """The path stays empty in a database that has no function to need one."""
    if not writer.rows(_IS_NEEDED):
        return
    is_installed = writer.value("SELECT to_regclass('walbeam.tables')")
    owners = [owner for (owner,) in writer.rows(_TABLE_OWNERS, subscription)] if is_installed else []
    schemas = [schema for schema, creators in untrusted_creators(writer, owners).items() if not creators]
    path = "SELECT string_agg(quote_ident(name), ', ') FROM unnest($1::text[]) name"
    writer.run(f"SELECT set_config('search_path', ({path}), false)", ["pg_catalog", *schemas, "pg_temp"])
