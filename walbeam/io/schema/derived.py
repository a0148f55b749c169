"""Computes on the target what follows from its rows: materialized views, and the planner's statistics."""

from __future__ import annotations

from collections.abc import Collection
from graphlib import TopologicalSorter

import psycopg

from walbeam.io.postgres.catalog import TableName
from walbeam.io.postgres.connections import Connection, describe, quote
from walbeam.io.schema.dependencies import RELATION
from walbeam.io.schema.scope import Scope
from walbeam.io.state.moved import Kind, Stamps, load_moved, record_moved
from walbeam.io.state.store import Store
from walbeam.io.state.stored_settings import StoredSettings

_IS_POPULATED = "SELECT relispopulated FROM pg_class WHERE oid = to_regclass($1) AND relkind = 'm'"
_VIEWS_READ = """
    SELECT DISTINCT ev_class, refobjid FROM pg_rewrite r JOIN pg_depend ON (classid, objid) = (r.tableoid, r.oid)
    WHERE refclassid = 'pg_class'::regclass AND refobjid <> ev_class AND ev_type = '1' AND ev_class >= 16384"""
# Autovacuum never analyzes a partitioned table, and extended statistics may be newer than the last ANALYZE.
_UNANALYZED = """
    SELECT c.oid::regclass::text FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE c.oid::regclass::text = ANY ($1) AND pg_has_role(relowner, 'USAGE') AND CASE relkind
        WHEN 'p' THEN EXISTS (SELECT FROM pg_partition_tree(c.oid) WHERE pg_relation_size(relid) > 0)
        ELSE relkind IN ('r', 'm') AND pg_relation_size(c.oid) > 0 END
    AND (reltuples <= 0 OR (nspname, relname) NOT IN (SELECT DISTINCT schemaname, tablename FROM pg_stats) OR c.oid IN (
        SELECT stxrelid FROM pg_statistic_ext
        WHERE (stxnamespace::regnamespace::text, stxname) NOT IN (
            SELECT quote_ident(statistics_schemaname), statistics_name FROM pg_stats_ext)))"""


def refresh_views(source: Connection, store: Store, scope: Scope, stamp: str) -> tuple[int, list[str]]:
    """Refresh those that the publisher has populated. Give their number, and what could not be done.

    `stamp` stands for the rows that have arrived. With nothing new, a repeated cutover leaves the views alone.
    """
    target, moved = store.connection, load_moved(store, Kind.REFRESH)
    views = {each.address: each.identity for each in scope.objects if each.kind == "materialized view"}
    order: TopologicalSorter[int] = TopologicalSorter({oid: [] for _, oid in views})
    for view, read in source.rows(_VIEWS_READ) if views else ():
        order.add(view, read)
    pending = [
        name
        for oid in order.static_order()
        if (name := views.get((RELATION, oid))) and source.value(_IS_POPULATED, name)
        if (own := target.value(_IS_POPULATED, name)) is not None and not (own and moved.get(name) == Stamps(stamp))
    ]
    total = len(pending)
    while True:  # a view may read another through a function, which the order does not show
        failures = {name: error for name in pending if (error := _refresh(store, name, stamp))}
        if len(failures) in (0, len(pending)):
            return total - len(failures), [f"the rows of {name}: {cause}" for name, cause in failures.items()]
        pending = list(failures)


def _refresh(store: Store, name: str, stamp: str) -> str | None:
    target = store.connection
    try:
        with target.transaction():
            # It runs as the view's owner, and should see what that role does.
            target.run(f"SET LOCAL row_security = on; SET LOCAL TimeZone TO DEFAULT; REFRESH MATERIALIZED VIEW {name}")
            record_moved(store, Kind.REFRESH, {name: Stamps(stamp)})
    except (psycopg.errors.UndefinedTable, psycopg.errors.UndefinedFunction) as error:
        return f"{describe(error)}. Give the function that names it a path: ALTER FUNCTION ... SET search_path = ..."
    except psycopg.Error as error:
        if target.closed:
            raise
        return describe(error)
    return None


def analyze(target: Connection, tables: Collection[str]) -> int:
    """Analyze those of the tables, named as SQL, that have rows and no statistics. Give their number."""
    spelling = "SELECT to_regclass(name)::text FROM unnest($1::text[]) name"
    due = [name for (name,) in target.rows(_UNANALYZED, [name for (name,) in target.rows(spelling, list(tables))])]
    for name in due:
        target.run(f"ANALYZE {name}")
    return len(due)


def tables_in(scope: Scope, settings: StoredSettings) -> set[str]:
    """The target's tables and materialized views that hold the publisher's rows, named as SQL."""
    published = (quote(*settings.rename(TableName(table.schema, table.name))) for table in scope.published)
    return {*published, *(each.identity for each in scope.objects if each.kind in ("table", "materialized view"))}
