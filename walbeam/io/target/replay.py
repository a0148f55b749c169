"""Row-by-row replay. This is the reference: a batch must give the same result, and only this stops the stream."""

from __future__ import annotations

from psycopg.errors import FeatureNotSupported

from walbeam.io.postgres.connections import describe
from walbeam.io.target.conflicts import RELEASE, SAVEPOINT, UNDO, ConflictContext, settle
from walbeam.io.target.mapping import refusal
from walbeam.io.target.planner import is_switch
from walbeam.protocol.changes import Change, read_frames
from walbeam.protocol.messages import Begin, Truncate
from walbeam.protocol.runs import Run

_LONGEST_STRIDE = 1024


def replay(context: ConflictContext, run: Run, start: int, end: int) -> None:
    """Apply a range of the payload inside the open transaction, or raise RefusedError.

    Changes go out in strides of one round trip each. A stride that does not go as expected is undone, and taken again
    up to the change at fault, which is then settled alone.
    """
    changes: list[tuple[Change | Truncate, int]] = []
    lsn = run.finish_lsn
    for _, frame in read_frames(run.payload, run.tables, start, end):
        if isinstance(frame, Begin):
            lsn = frame.finish_lsn
        elif isinstance(frame, Change | Truncate):
            changes.append((frame, lsn))

    done, stride, at_fault = 0, 32, -1
    while done < len(changes):
        if done == at_fault:
            conflicts = context.counts.total()
            _settle(context, run, *changes[done])
            done, stride = done + 1, 1
            at_fault += context.counts.total() > conflicts  # conflicts come in series, so the next is settled at once
            continue
        taken = changes[done : min(done + stride, at_fault) if at_fault > done else done + stride]
        calls = list(context.binder.for_changes(run, (change for change, _ in taken)))
        outcome = context.pipeline.attempt([SAVEPOINT, *calls])
        if outcome.complete:
            context.pipeline.run(RELEASE)
            done, stride = done + len(taken), min(2 * stride, _LONGEST_STRIDE)
        else:
            context.pipeline.run(UNDO, RELEASE)
            at_fault = done + sum(not is_switch(call) for call in calls[: len(outcome.results) - 1])


def _settle(context: ConflictContext, run: Run, change: Change | Truncate, lsn: int) -> None:
    if isinstance(change, Change):
        settle(context, run, change, lsn)
        return
    error = context.pipeline.attempt([SAVEPOINT, context.binder.for_truncate(run, change), RELEASE]).error
    if change.partial and isinstance(error, FeatureNotSupported):
        error = context.pipeline.attempt([UNDO, *context.binder.instead_of(run, change), RELEASE]).error
    if error:
        raise refusal(f"The target refuses a TRUNCATE: {describe(error)}.", lsn)
