"""Repeats the publisher's grants and revocations on PostgreSQL's own functions, tables and languages."""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

import psycopg

from walbeam.io.postgres.connections import Connection, quote
from walbeam.io.schema.privileges import Roles
from walbeam.io.state.moved import Kind, Stamps, load_moved, record_moved
from walbeam.io.state.store import Store

# Each right that is held now, or was after initdb. $1 asks for the objects whose rights have not changed as well.
_RIGHTS = """
    WITH builtin(catalog, oid, subject, acl, standard) AS (
        SELECT tableoid, oid, 'ROUTINE ' || oid::regprocedure, proacl, acldefault('f', proowner) FROM pg_proc
        WHERE pronamespace = 'pg_catalog'::regnamespace AND ($1 OR proacl IS NOT NULL)
        UNION ALL SELECT tableoid, oid, 'TABLE ' || oid::regclass, relacl, acldefault('r', relowner) FROM pg_class
        WHERE relnamespace = 'pg_catalog'::regnamespace AND relkind IN ('r', 'v')
        UNION ALL SELECT tableoid, oid, format('LANGUAGE %I', lanname), lanacl, acldefault('l', lanowner)
        FROM pg_language WHERE lanpltrusted)
    SELECT subject, privilege_type, CASE grantee WHEN 0 THEN 'public' ELSE pg_get_userbyid(grantee) END, bool_or(is_now)
    FROM builtin b LEFT JOIN pg_init_privs ON (classoid, objoid, objsubid) = (catalog, b.oid, 0),
        LATERAL (VALUES (true, coalesce(acl, standard)), (false, coalesce(initprivs, standard))) v(is_now, items),
        aclexplode(nullif(items, '{}'))
    WHERE b.oid < 16384 AND grantee <> 10 GROUP BY 1, 2, 3 HAVING $1 OR count(DISTINCT is_now) = 1 ORDER BY 1, 2, 3"""


class _Right(NamedTuple):
    subject: str
    privilege: str
    grantee: str

    def sql(self, is_held: bool) -> str:
        verb, preposition = ("GRANT", "TO") if is_held else ("REVOKE", "FROM")
        return f"{verb} {self.privilege} ON {self.subject} {preposition} {quote(self.grantee)};"


def _read(connection: Connection, unchanged: bool) -> dict[_Right, bool]:
    return {_Right(*right): is_held for *right, is_held in connection.rows(_RIGHTS, unchanged)}


def move_builtin_grants(source: Connection, store: Store, roles: Roles) -> list[str]:
    """Each is made once. Give the revocations that the target still lacks, since these leave rights open there."""
    target, moved = store.connection, load_moved(store, Kind.SETTING)
    changes = {
        right: is_held
        for right, is_held in _read(source, False).items()
        if right.grantee in roles.existing and right.sql(is_held) not in moved
    }
    if not changes:
        return []
    for right, is_held in changes.items():
        # Another version may lack the object. A role that may not do it gets an error or only a warning.
        with suppress(psycopg.ProgrammingError), target.transaction():
            target.run(right.sql(is_held))
    own = _read(target, True)
    done = {right for right, is_held in changes.items() if own.get(right, False) == is_held}
    record_moved(store, Kind.SETTING, {right.sql(changes[right]): Stamps() for right in done})
    open_rights = [right for right, is_held in changes.items() if not is_held and right not in done]
    return [f"a revocation that takes a superuser: {right.sql(False)}" for right in open_rights]
