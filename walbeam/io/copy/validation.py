"""Has a foreign key between large tables validated by reading two indexes in step.

The planner prefers a hash join, whose probes miss the processor's caches and which spills to disk. Merging the indexes
takes a third of the time, but only if it need not visit the tables, which VACUUM makes possible.
"""

from __future__ import annotations

import re

from walbeam.io.copy.index_steps import NAME
from walbeam.io.postgres.connections import Connection
from walbeam.options import unquote

LEAST_PAGES = 1000
_PATIENT = "SET LOCAL lock_timeout = '10min';"  # no INSERT, UPDATE or DELETE queues up behind its lock
_MERGING = "SET LOCAL enable_hashjoin = off; SET LOCAL enable_nestloop = off;"
_VALIDATION = re.compile(rf"ALTER TABLE ({NAME}\.{NAME}) VALIDATE CONSTRAINT ({NAME});")
# Both tables, if they are large and the referencing columns lead an index. Each with whether it needs a VACUUM.
_TABLES = """
    SELECT c.oid::regclass::text, c.relallvisible < 0.9 * c.relpages
    FROM pg_constraint k JOIN pg_class c ON c.oid IN (conrelid, confrelid)
    WHERE conrelid = to_regclass($1) AND conname = $2 AND contype = 'f'
        AND NOT EXISTS (SELECT FROM pg_class WHERE oid IN (conrelid, confrelid) AND relpages < $3)
        AND EXISTS (
            SELECT FROM pg_index JOIN pg_class i ON i.oid = indexrelid JOIN pg_am m ON m.oid = i.relam
            WHERE indrelid = conrelid AND indisvalid AND indpred IS NULL AND amname = 'btree'
                AND (indkey::int2[])[0 : cardinality(conkey) - 1] @> conkey)
    ORDER BY c.oid <> conrelid"""


def is_validation(statement: str) -> bool:
    """Validations can run side by side, except that those of one referencing table wait for each other."""
    return bool(_VALIDATION.fullmatch(statement))


def prepare_validation(target: Connection, statement: str) -> str:
    """Give the statement with the settings that suit it. One that is no validation stays as it is.

    Call it outside a transaction, and run the result inside one.
    """
    validation = _VALIDATION.fullmatch(statement)
    if not validation:
        return statement
    constraint = (validation[1], unquote(validation[2]), LEAST_PAGES)
    for table, needs_vacuum in target.rows(_TABLES, *constraint):
        if needs_vacuum:
            target.run(f"VACUUM (SKIP_LOCKED, INDEX_CLEANUP off, PROCESS_TOAST off, TRUNCATE off) {table}")
    tables = target.rows(_TABLES, *constraint)
    merges = tables and not any(needs_vacuum for _, needs_vacuum in tables)
    return f"{_PATIENT} {_MERGING if merges else ''} {statement}"
