"""Publishes on the target what the publisher's publications send, so that the old server can follow the new one."""

from __future__ import annotations

from collections.abc import Sequence

import psycopg

from walbeam.errors import PrerequisiteError
from walbeam.io.postgres.connections import Connection, describe, literal, quote
from walbeam.io.source.publications import published_tables

_OPTIONS = """
    SELECT puballtables, pubviaroot, concat_ws(', ', CASE WHEN pubinsert THEN 'insert' END,
        CASE WHEN pubupdate THEN 'update' END, CASE WHEN pubdelete THEN 'delete' END,
        CASE WHEN pubtruncate THEN 'truncate' END)
    FROM pg_publication WHERE pubname = $1"""
_TABLES = """
    SELECT oid::regclass::text, relreplident = 'f' OR EXISTS (
        SELECT FROM pg_index WHERE indrelid = c.oid AND indisvalid AND indimmediate
            AND CASE relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END)
    FROM pg_class c WHERE relkind = 'r' AND relpersistence = 'p' AND oid >= 16384
        AND relnamespace::regnamespace::text <> 'walbeam' AND (oid = ANY ($1::oid[]) OR $1 IS NULL)"""


def create_publications(source: Connection, target: Connection, names: Sequence[str]) -> list[str]:
    """Give the names of those that were not there yet."""
    tables = published_tables(source, names)
    identities = dict(source.rows(_TABLES, [leaf for table in tables for leaf in table.leaves]))
    own_identities = dict(target.rows(_TABLES, None))
    # A table that only the target has must stay unpublished: the old server could not take its rows.
    may_publish_all = own_identities.keys() <= identities.keys() and target.value("SHOW is_superuser") == "on"
    created = [name for name in names if not target.rows(_OPTIONS, name)]
    try:
        with target.transaction():
            target.run("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SET LOCAL lock_timeout = '10s'")
            for table, has_identity in identities.items():
                if has_identity and own_identities.get(table) is False:  # or the application's updates would fail
                    target.run(f"ALTER TABLE {table} REPLICA IDENTITY FULL")
            for name in created:
                ((all_tables, via_root, actions),) = source.rows(_OPTIONS, name)
                listed = ", ".join(table.sql for table in published_tables(source, [name]))
                what = "FOR ALL TABLES" if all_tables and may_publish_all else listed and f"FOR TABLE {listed}"
                options = f"publish = {literal(actions)}, publish_via_partition_root = {via_root}"
                target.run(f"CREATE PUBLICATION {quote(name)} {what} WITH ({options})")
            sent_back = {table.label for table in published_tables(target, names)}
            if left_out := [table.label for table in tables if table.label not in sent_back]:
                raise PrerequisiteError(
                    f"The target has a publication of its own, {', '.join(set(names) - set(created))}, which leaves "
                    f"out {left_out[0]}. Drop or rename it there."
                )
    except psycopg.errors.InsufficientPrivilege as error:
        raise PrerequisiteError(
            f"The target says: {describe(error)}. To publish for the way back, its role must own the tables, and have "
            "CREATE on the database."
        ) from None
    return created


def drop_publications(target: Connection, names: Sequence[str]) -> None:
    if names:
        target.run(f"DROP PUBLICATION {', '.join(map(quote, names))}")
