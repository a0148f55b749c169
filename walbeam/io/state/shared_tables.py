"""Finds the target's tables that more than one subscription writes to. No subscription may empty such a table."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from walbeam.io.postgres.catalog import TableName
from walbeam.io.postgres.inheritance import read_inheritance
from walbeam.io.state.store import Store
from walbeam.io.state.stored_settings import StoredSettings

_WALBEAM_FEEDS = """
    SELECT s.name, s.settings, array_agg(ARRAY[t.schema_name, t.table_name])
    FROM walbeam.subscriptions s JOIN walbeam.tables t ON t.subscription = s.name
    WHERE s.name <> $1 AND t.published GROUP BY s.name"""
_NATIVE_FEEDS = """
    SELECT s.subname, n.nspname, c.relname
    FROM pg_subscription_rel r JOIN pg_subscription s ON s.oid = r.srsubid
    JOIN pg_class c ON c.oid = r.srrelid JOIN pg_namespace n ON n.oid = c.relnamespace WHERE s.subenabled"""


def other_subscriptions(store: Store, target_names: Iterable[TableName]) -> dict[TableName, list[str]]:
    """For each of these target tables that another subscription also feeds, those subscriptions' names.

    Rows that go to a partition are in the partitioned tables above it too, and the other way round. The enabled
    subscriptions of PostgreSQL's own subscriber count as well.
    """
    feeds = _feeds(store)
    if not feeds:
        return {}
    inheritance = read_inheritance(store.connection, partitions_only=True)
    feeds_at_or_below: dict[TableName, set[str]] = defaultdict(set)
    for table, subscriptions in feeds.items():
        for member in (table, *inheritance.ancestors(table)):
            feeds_at_or_below[member] |= subscriptions
    found = {
        table: feeds_at_or_below[table].union(*(feeds.get(above, ()) for above in inheritance.ancestors(table)))
        for table in target_names
    }
    return {table: sorted(subscriptions) for table, subscriptions in found.items() if subscriptions}


def _feeds(store: Store) -> dict[TableName, set[str]]:
    """The tables that the other subscriptions write to, by the target's names."""
    feeds: dict[TableName, set[str]] = defaultdict(set)
    for subscription, settings, tables in store.connection.rows(_WALBEAM_FEEDS, store.name):
        rename = StoredSettings.load(settings).rename
        for table in tables:
            feeds[rename(TableName(*table))].add(subscription)
    for subscription, *table in store.connection.rows(_NATIVE_FEEDS):
        feeds[TableName(*table)].add(subscription)
    return feeds
