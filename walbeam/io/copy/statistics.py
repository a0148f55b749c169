"""Which tables are analyzed after a copy."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from walbeam.io.postgres.catalog import TargetTable
from walbeam.io.postgres.connections import Connection

# Autovacuum never analyzes a partitioned table. ANALYZE of one covers all its partitions, which is too much for each
# new partition of a table that has statistics.
_SUBJECTS = """
    SELECT member, coalesce(root.oid, member)::regclass::text FROM unnest($1::oid[]) member
    LEFT JOIN pg_class root ON root.oid = pg_partition_root(member) AND root.reltuples <= 0"""


def tables_to_analyze(target: Connection, filled: Mapping[int, TargetTable]) -> dict[str, list[int]]:
    """`filled` has the target's tables by the publisher's OIDs. Give each quoted name with the OIDs that fill it."""
    subjects = dict(target.rows(_SUBJECTS, [table.oid for table in filled.values()]))
    waiting = defaultdict(list)
    for source_oid, table in filled.items():
        waiting[subjects[table.oid]].append(source_oid)
    return waiting
