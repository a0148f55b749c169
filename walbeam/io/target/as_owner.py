"""Runs statements as an object's owner, so that the publisher's roles gain no rights through what they define.

A default, a check or an index expression is code that its owner has chosen. Such code could undo a SET ROLE, and even
in a SECURITY DEFINER function it could leave settings, cursors or temporary objects for the session to trip over. It
can do none of that during REFRESH MATERIALIZED VIEW, which PostgreSQL runs as the view's owner. So that is the vehicle.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from walbeam.io.postgres.catalog import TargetTable
from walbeam.io.postgres.connections import Connection, literal, quote

_IS_TRUSTED = "(rolsuper OR pg_has_role(r.oid, current_user, 'MEMBER'))"
_UNTRUSTED = f"""
    SELECT FROM pg_class c JOIN pg_roles r ON r.oid = relowner WHERE c.oid = ANY ($1::oid[]) AND NOT {_IS_TRUSTED}"""
_LACKING = """
    SELECT privilege FROM pg_namespace, unnest('{USAGE, CREATE}'::text[]) privilege
    WHERE nspname = $2::name AND NOT has_schema_privilege($1::name, oid, privilege)"""
_RUNNER = """
    DECLARE affected bigint;
    BEGIN
        FOR place IN 1..cardinality($1) LOOP
            EXECUTE $1[place];
            GET DIAGNOSTICS affected = ROW_COUNT;
            IF affected <> $2[place] THEN RAISE 'an UPDATE or DELETE does not find its row'; END IF;
        END LOOP;
        RETURN true;
    END"""
# What a write evaluates: checks, indexes, partition keys, defaults, and the checks of its columns' domains.
# Compiled functions are harmless, except those that have effects, run queries or read the server's state.
_CODE_OWNER = rf"""
    WITH RECURSIVE types(oid) AS (
        SELECT atttypid FROM pg_attribute WHERE attrelid = ANY ($1::oid[]) AND attnum > 0 AND atttypid >= 16384
        UNION SELECT part FROM types JOIN pg_type t USING (oid), LATERAL (
            VALUES (typbasetype), (typelem) UNION ALL SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid
            UNION ALL SELECT rngsubtype FROM pg_range WHERE t.oid IN (rngtypid, rngmultitypid)
        ) p(part) WHERE part >= 16384
    ), trees(tree) AS (
        SELECT conbin::text FROM pg_constraint WHERE conrelid = ANY ($1)
        UNION ALL SELECT conbin::text FROM pg_constraint WHERE contypid = ANY (ARRAY(TABLE types))
        UNION ALL SELECT concat(indexprs, indpred) FROM pg_index WHERE indrelid = ANY ($1)
        UNION ALL SELECT partexprs::text FROM pg_partitioned_table
        WHERE partrelid = ANY ($1 || ARRAY(SELECT pg_partition_ancestors($1[1])::oid))
        UNION ALL SELECT coalesce(adbin, typdefaultbin)::text FROM pg_attribute JOIN pg_type t ON t.oid = atttypid
        LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
        WHERE attrelid = ANY ($1) AND attnum > 0 AND attname <> ALL ($2::name[])
        UNION ALL SELECT ':funcid ' || rngsubdiff::oid FROM pg_range WHERE rngtypid = ANY (ARRAY(TABLE types))
    )
    SELECT rolname FROM pg_class c JOIN pg_roles r ON r.oid = relowner WHERE c.oid = ANY ($1) AND NOT {_IS_TRUSTED}
        AND EXISTS (SELECT FROM trees WHERE tree ~ 'COERCETODOMAIN ' OR EXISTS (
            SELECT FROM regexp_matches(tree, ':(?:op)?funcid (\d+)', 'g') m
            JOIN pg_proc p ON p.oid = m[1]::oid JOIN pg_language l ON l.oid = prolang
            WHERE (p.oid >= 16384 AND lanname NOT IN ('c', 'internal')) OR proname ~ '_to_xml|^pg_|^current_setting$'
                OR (provolatile = 'v' AND proname !~ '^(clock_timestamp|random|gen_random_uuid|uuid.*)$')))
    ORDER BY c.oid <> $1[1] LIMIT 1"""


def is_trusted(target: Connection, role: str) -> bool | None:
    """Whether the role has all the rights of walbeam's own anyway. None if there is no such role."""
    trusted: bool | None = target.value(f"SELECT {_IS_TRUSTED} FROM pg_roles r WHERE rolname = $1::name", role)
    return trusted


def code_owner(target: Connection, table: TargetTable, columns: Sequence[str]) -> str:
    """The role that must write these columns of the table, if that runs code of its choice."""
    if not target.rows(_UNTRUSTED, table.family):  # which is much quicker to plan
        return ""
    return target.value(_CODE_OWNER, table.family, list(columns)) or ""


def run_as(target: Connection, owner: str, schema: str, statements: Sequence[tuple[str, int | None]]) -> None:
    """Each statement comes with the number of rows that it must affect, if any. Call it in a transaction."""
    role, name = quote(owner), f"walbeam.as_owner_{target.info.backend_pid:d}"
    # A superuser can give a role a table in a schema where that role could not have made it.
    lent = [f"{right} ON SCHEMA {quote(schema)}" for (right,) in target.rows(_LACKING, owner, schema)]
    # Only a superuser can give an object to a role that may not create in its schema.
    handed = [] if target.info.parameter_status("is_superuser") == "on" else ["CREATE ON SCHEMA walbeam"]
    texts, counts = (", ".join(map(literal, column)) for column in zip(*statements, strict=True))
    script = [
        f"""CREATE FUNCTION {name}(text[], int[]) RETURNS boolean LANGUAGE plpgsql SET search_path FROM CURRENT
            AS {literal(_RUNNER)}""",
        f"GRANT EXECUTE ON FUNCTION {name} TO {role}",
        f"CREATE MATERIALIZED VIEW {name} AS SELECT {name}(ARRAY[{texts}], ARRAY[{counts}]::int[]) WITH NO DATA",
        *(f"GRANT {right} TO {role}" for right in (*lent, *handed)),
        f"ALTER MATERIALIZED VIEW {name} OWNER TO {role}",
        *(f"REVOKE {right} FROM {role}" for right in handed),
        f"REFRESH MATERIALIZED VIEW {name}",
        *(f"REVOKE {right} FROM {role}" for right in lent),
        f"DROP MATERIALIZED VIEW {name}",
        f"DROP FUNCTION {name}",
    ]
    target.run("; ".join(script))


@contextmanager
def staging(target: Connection, owner: str, table: TargetTable, columns: Sequence[str]) -> Iterator[str]:
    """Give a table of text columns to COPY into. Afterwards the owner inserts its rows into the real one."""
    names = [quote(column) for column in columns]
    target.run(f"CREATE TEMPORARY TABLE staging ({', '.join(f'{name} text' for name in names)})")
    target.run(f"GRANT SELECT ON pg_temp.staging TO {quote(owner)}")
    yield "pg_temp.staging"
    values = ", ".join(f"{quote(column.name)}::{column.type_sql}" for column in table.columns_named(columns))
    insertion = (
        f"INSERT INTO {table.sql} ({', '.join(names)}) OVERRIDING SYSTEM VALUE SELECT {values} FROM pg_temp.staging"
    )
    run_as(target, owner, table.name.schema, [(insertion, None)])
    target.run("DROP TABLE pg_temp.staging")
