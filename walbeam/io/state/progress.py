"""The statements that a writer adds to its transactions, so that the stored position moves together with the data."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass

from walbeam.io.postgres.pipeline_mode import BoundStatement, command
from walbeam.io.state.store import ADD_COUNTS
from walbeam.protocol.lsn import format_lsn
from walbeam.protocol.runs import Marking

# The COMMIT follows in the same round trip, so a row that is not as expected has to raise an error.
_ADVANCE = """
    WITH moved AS (
        UPDATE walbeam.progress SET lsn = $5, commit_time = coalesce($6, commit_time),
            transactions = transactions + $7, changes = changes + $8
        WHERE subscription = $1 AND slot = $2 AND owner = $3 AND lsn = $4 RETURNING 1)
    SELECT 1 / count(*) FROM moved"""
_MARK = "INSERT INTO walbeam.prepared SELECT $1, unnest($2::int8[]) ON CONFLICT DO NOTHING"
_UNMARK = "DELETE FROM walbeam.prepared WHERE subscription = $1 AND xid = ANY ($2::int8[])"
_IS_MARKED = "SELECT FROM walbeam.prepared WHERE subscription = $1 AND xid = $2"


@dataclass(frozen=True)
class ProgressRow:
    """One slot's row of `walbeam.progress`, and the process that may move it."""

    subscription: str
    slot: str
    owner: int

    def advance(
        self, position: int, to: Marking, time: str | None, transactions: int, changes: int, counts: Mapping[str, int]
    ) -> list[BoundStatement]:
        """The first of these divides by zero if the row is no longer at `position`, or has another owner."""
        move = (format_lsn(position), format_lsn(to.position), time, transactions, changes)
        statements = [command(_ADVANCE, self.subscription, self.slot, self.owner, *move)]
        statements += [
            self._for_xids(text, xids) for text, xids in ((_MARK, to.marked), (_UNMARK, to.unmarked)) if xids
        ]
        return statements + [command(ADD_COUNTS, self.subscription, json.dumps(counts))] * bool(counts)

    def mark(self, xid: int) -> BoundStatement:
        return self._for_xids(_MARK, (xid,))

    def is_marked(self, xid: int) -> BoundStatement:
        """Gives a row if so."""
        return command(_IS_MARKED, self.subscription, xid)

    def _for_xids(self, text: str, xids: tuple[int, ...]) -> BoundStatement:
        return command(text, self.subscription, f"{{{','.join(map(str, xids))}}}")
