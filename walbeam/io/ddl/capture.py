"""Installs, checks and removes the publisher's event triggers, and reads the definitions that they start from."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from importlib import resources

from walbeam.errors import PrerequisiteError
from walbeam.io.ddl.facts import FACTS_QUERY, Facts
from walbeam.io.postgres.connections import Connection, quote
from walbeam.io.source.slots import START_OVER

_INSTALLATION_LOCK = 0x77616C64646C
_READ_AT_ONCE = 2000
_PARTS = resources.files(__package__).joinpath("parts.sql").read_text()
_IN_SCHEMA = "OR EXISTS (SELECT FROM pg_publication_namespace WHERE pnnspid = c.relnamespace AND pnpubid = p.oid)"
# A schema of that name that any other role has made must not be taken for walbeam's.
_TRIGGERS = """
    SELECT count(*) FROM pg_event_trigger JOIN pg_proc p ON p.oid = evtfoid
    WHERE pronamespace = to_regnamespace('walbeam_ddl')"""
_IS_INSTALLED = f"SELECT ({_TRIGGERS} AND evtenabled = 'A') = 4"
_MAY_USE = """
    SELECT bool_and(has_schema_privilege(pronamespace, 'USAGE') AND has_function_privilege(oid, 'EXECUTE'))
    FROM pg_proc WHERE pronamespace = to_regnamespace('walbeam_ddl') AND proname IN ('enlist', 'leave')"""
_VERSIONS = """
    SELECT string_agg(concat(oid, ':', xmin), ' ' ORDER BY oid) FROM pg_event_trigger
    WHERE starts_with(evtname, 'walbeam_ddl_') AND evtenabled = 'A'"""
_OBJECTS = f"""
    WITH spaces AS (
        SELECT tableoid, oid FROM pg_namespace WHERE nspname !~ '^(pg_|information_schema$|walbeam(_ddl)?$)')
    SELECT array_agg(catalog), array_agg(id), array_agg(number) FROM (
        SELECT DISTINCT p.catalog, p.id, p.number FROM (
            TABLE spaces
            UNION SELECT classid, objid FROM pg_depend WHERE (refclassid, refobjid) IN (TABLE spaces) AND objid >= 16384
                AND classid::regclass::text !~ '^pg_publication'
            UNION SELECT tableoid, oid FROM pg_class WHERE relkind = 'c' AND relnamespace IN (SELECT oid FROM spaces)
            UNION SELECT tableoid, oid FROM pg_extension UNION SELECT tableoid, oid FROM pg_default_acl
            UNION SELECT tableoid, oid FROM pg_cast WHERE oid >= 16384
            UNION SELECT tableoid, oid FROM pg_language WHERE oid >= 16384
            UNION SELECT tableoid, oid FROM pg_foreign_server UNION SELECT tableoid, oid FROM pg_foreign_data_wrapper
            EXCEPT SELECT classid, objid FROM pg_depend WHERE deptype = 'e'
        ) w(catalog, id), LATERAL ({_PARTS}) p(catalog, id, number)) found"""


def installation_sql(source: Connection) -> str:
    """What a superuser must run on the publisher before this connection's role can follow schema changes."""
    script = ""
    if not source.value(_IS_INSTALLED):
        script = resources.files(__package__).joinpath("capture.sql").read_text()
        in_schema = _IN_SCHEMA if source.info.server_version >= 150000 else ""
        for name, text in (("facts", FACTS_QUERY), ("parts", _PARTS), ("schemas", in_schema)):
            script = script.replace(f"/* {name} */", text)
    elif source.value(_MAY_USE):
        return ""
    role = quote(source.value("SELECT current_user"))
    return (
        f"{script}GRANT USAGE ON SCHEMA walbeam_ddl TO {role};\n"
        f"GRANT EXECUTE ON FUNCTION walbeam_ddl.enlist, walbeam_ddl.leave TO {role};"
    )


def may_install(source: Connection) -> bool:
    """Hosted services let a role that is no superuser create event triggers."""
    query = """
        SELECT NOT pg_is_in_recovery() AND bool_or(pg_has_role(oid, 'USAGE')) FROM pg_roles
        WHERE rolname = current_user AND rolsuper
            OR rolname IN ('rds_superuser', 'cloudsqlsuperuser', 'azure_pg_admin')"""
    return bool(source.value(query))


def install(source: Connection, slot: str) -> None:
    with source.transaction():
        source.run("SELECT pg_advisory_xact_lock($1)", _INSTALLATION_LOCK)
        if script := installation_sql(source):
            if not may_install(source):
                raise PrerequisiteError(
                    "--follow-ddl needs event triggers on the publisher, which this role may not install. "
                    "`walbeam check --follow-ddl` prints the SQL for an administrator."
                )
            source.run(script)
        signing_key(source, slot)


def signing_key(source: Connection, slot: str) -> bytes:
    return bytes(source.value("SELECT walbeam_ddl.enlist($1)", slot))


def publication_terms(source: Connection, publications: list[str]) -> tuple[bool, bool]:
    """Whether one of them has all tables, and whether one sends generated columns."""
    query = """
        SELECT bool_or(puballtables), bool_or(to_jsonb(p) ->> 'pubgencols' = 's')
        FROM pg_publication p WHERE pubname = ANY ($1::name[])"""
    has_all_tables, sends_generated = source.rows(query, publications)[0]
    return bool(has_all_tables), bool(sends_generated)


def trigger_stamp(source: Connection) -> str:
    """Changes if the triggers are dropped or disabled, however briefly."""
    return hashlib.sha256((source.value(_VERSIONS) or "").encode()).hexdigest()[:16]


def require_same_triggers(source: Connection, stamp: str) -> None:
    if trigger_stamp(source) != stamp:
        raise PrerequisiteError(
            "The publisher's event triggers walbeam_ddl_* have been dropped or disabled, so schema changes may have "
            f"been missed. {START_OVER}"
        )


def uninstall(source: Connection, slot: str) -> None:
    """The triggers stay for as long as another subscription uses them."""
    with source.transaction():
        source.run("SELECT pg_advisory_xact_lock($1)", _INSTALLATION_LOCK)
        if source.value(_TRIGGERS) and source.value(_MAY_USE):
            source.run("SELECT walbeam_ddl.leave($1)", slot)


def read_all_facts(source: Connection) -> Iterator[list[Facts]]:
    source.configure({"TimeZone": "UTC"})
    addresses = source.rows(_OBJECTS)[0]
    for start in range(0, len(addresses[0]), _READ_AT_ONCE):
        rows = source.rows(FACTS_QUERY, *(column[start : start + _READ_AT_ONCE] for column in addresses))
        yield [Facts.load(facts) for (facts,) in rows]
