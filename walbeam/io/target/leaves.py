"""Finds the row that a change means where the publisher's partitions have replica identities of their own.

The change does not say which partition it comes from, and two partitions may use one key for different rows.
"""

from __future__ import annotations

from typing import NamedTuple

from walbeam.io.postgres.pipeline_mode import BoundStatement, StatementPipeline, command
from walbeam.io.target.bind import values_of
from walbeam.io.target.mapping import refusal
from walbeam.io.target.planner import with_settings
from walbeam.io.target.statements import Statements
from walbeam.protocol.changes import Change

_PARTITION = """
    SELECT coalesce(pg_get_partition_constraintdef(oid), 'true'), ARRAY(
        SELECT attname FROM pg_attribute WHERE attrelid = c.oid AND relreplident <> 'f' AND attnum = ANY ((
            SELECT (indkey::int2[])[:indnkeyatts - 1] FROM pg_index
            WHERE indrelid = c.oid AND (indisreplident OR indisprimary) ORDER BY indisreplident DESC LIMIT 1)::int2[]))
    FROM pg_class c WHERE oid = $1"""


class _Match(NamedTuple):
    statements: Statements
    partition: int
    digest: bytes  # of the row


def choose_leaf(pipeline: StatementPipeline, root: Statements, change: Change, lsn: int) -> Statements:
    """Give statements that find the row, if the target has it. Raises RefusedError instead of guessing."""
    choices = [own for own in root.for_leaves(change) if len(values_of(change, own).key) == len(own.key)]
    matches = [match for own in choices for match in _matches(pipeline, own, change)]
    if not matches:
        return choices[0] if choices else root
    if len({match.digest for match in matches}) > 1 and root.mapping.target.partitioned:
        matches = [match for match in matches if _fits_partition(pipeline, match, change)]
    if len({match.digest for match in matches}) != 1:
        name = str(root.mapping.target.name)
        raise refusal(
            f"This {change.operation.upper()} could mean several rows of {name}: it names its row by the replica "
            "identity of one of the publisher's partitions, but not the partition. Set REPLICA IDENTITY FULL on each "
            f"of them, and run `walbeam resync {name}`.",
            *(lsn, name),
        )
    return matches[0].statements.within(matches[0].partition)


def _matches(pipeline: StatementPipeline, statements: Statements, change: Change) -> list[_Match]:
    key, nulls, _, _ = values_of(change, statements)
    query = BoundStatement(statements.matching_rows(nulls), key, statements.mapping.table.binary)
    calls = [command("SAVEPOINT leaf"), *with_settings([(statements.row_settings, query)]), command("RELEASE leaf")]
    outcome = pipeline.attempt(calls)
    if outcome.error:  # the target cannot read the key, which the change's own statement will report
        pipeline.run(command("ROLLBACK TO leaf"), command("RELEASE leaf"))
        return []
    found = outcome.results[calls.index(query)]
    rows = ([bytes(found.get_value(row, column) or b"") for column in (0, 1)] for row in range(found.ntuples))
    return [_Match(statements, int(partition), digest) for partition, digest in rows]


def _fits_partition(pipeline: StatementPipeline, match: _Match, change: Change) -> bool:
    """As PostgreSQL's own subscriber does, go by the identity and the bounds of the target's partition."""
    mapping = match.statements.mapping
    ((bounds, key),) = pipeline.connection.rows(_PARTITION, match.partition)
    names = set() if mapping.identity.full else {mapping.columns[place].name for place in mapping.identity.columns}
    if set(key) != names:
        return False
    _, _, columns, values = values_of(change, match.statements)
    sent = {mapping.columns[place].name for place in columns}
    if change.old or not all(part.name in sent for part in mapping.target.partition_columns):
        return True
    test = match.statements.satisfies(bounds, columns)
    return bool(pipeline.run(BoundStatement(test, values, mapping.table.binary)).ntuples)
