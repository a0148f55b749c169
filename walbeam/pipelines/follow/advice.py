"""Says how to mend a subscribed table: for `walbeam check`, and when the target has stopped a stream."""

from __future__ import annotations

from collections.abc import Sequence

from walbeam.io.postgres.catalog import TableName
from walbeam.io.postgres.connections import Connection
from walbeam.io.prerequisites import Problem, table_problems
from walbeam.io.prerequisites.columns import CopiedTable
from walbeam.io.source.publications import PublishedTable
from walbeam.io.state.store import Store
from walbeam.io.state.stored_settings import StoredSettings
from walbeam.io.verify.drift import Drift
from walbeam.options import RunOptions


def subscribed_table_problems(
    source: Connection,
    store: Store,
    options: RunOptions,
    tables: Sequence[PublishedTable],
    publications: Sequence[str],
    drift: Drift,
) -> list[Problem]:
    """Like `table_problems`, with advice that is right for the rows that the target has already."""
    rename = StoredSettings.load(store.subscription().settings).rename
    copied = {
        row.source_oid: CopiedTable(row.label, rename(TableName(row.schema_name, row.table_name)), definition)
        for row in store.tables()
        if (definition := drift.definitions.get(row.source_oid))
    }
    return list(dict.fromkeys(table_problems(store.connection, tables, options, rename, source, publications, copied)))
