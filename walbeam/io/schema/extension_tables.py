"""Tables that belong to an extension, such as PostGIS's spatial_ref_sys. CREATE EXTENSION fills them on both sides."""

from __future__ import annotations

from walbeam.io.postgres.connections import Connection

_MEMBERS = """
    FROM pg_depend d JOIN pg_extension e ON e.oid = refobjid JOIN pg_class c ON c.oid = objid
    WHERE classid = 'pg_class'::regclass AND deptype = 'e' AND relkind IN ('r', 'p')"""
_CONDITION = "extcondition[array_position(extconfig, c.oid)]"


def extension_tables(connection: Connection) -> dict[int, str | None]:
    """For each such table's OID, the WHERE clause by which its extension tells the user's rows from its own.

    That is empty if all rows may be the user's, and None if none may.
    """
    return dict(connection.rows(f"SELECT c.oid, {_CONDITION} {_MEMBERS}"))


def remove_extension_rows(target: Connection, table_sql: str) -> None:
    """Make way for the copy, which brings the publisher's version of these rows. The user's own rows stay.

    Call it in the copy's transaction, since the extension's functions need the rows at all times.
    """
    query = f"SELECT {_CONDITION}, e.xmin::text {_MEMBERS} AND c.oid = $1::regclass"
    for condition, installation in target.rows(query, table_sql):
        delete = f"DELETE FROM ONLY {table_sql}"
        if condition is None:
            target.run(delete)
        elif condition:
            target.run(f"{delete} WHERE ctid NOT IN (SELECT ctid FROM ONLY {table_sql} {condition}\n)")
        else:
            target.run(f"{delete} WHERE xmin = $1::xid", installation)
