"""Applies a batch's operations where some rows have conflicts, and judges and records those as sets.

An operation first changes the rows that it can. The changes of each other row are then taken unfolded, in rounds: the
first change of every such row, then the second, and so on. Whatever would stop the stream, or depends on the order
between rows, is left to the row-by-row replay.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray
from psycopg.pq.abc import PGresult

from walbeam.io.postgres.pipeline_mode import BoundStatement, Statement, command
from walbeam.io.postgres.types import TEXT
from walbeam.io.state.conflicts import SET_FINISH_LSN
from walbeam.io.target import conflict_log
from walbeam.io.target.bind import for_set, labels_for
from walbeam.io.target.conflicts import RELEASE, SAVEPOINT, UNDO, ConflictContext, result_text
from walbeam.io.target.statements import SetForm, Statements
from walbeam.options import Action, Conflict
from walbeam.protocol.arrays import binary_array, elements
from walbeam.protocol.batches import Copy, Delete, InOrder, Insert, Operation, ProbeAbsent, Update
from walbeam.protocol.changes import UNCHANGED, Change, read_at, transaction_starts
from walbeam.protocol.lsn import format_lsn
from walbeam.protocol.runs import Matching, Run

_LEAST_ROWS = 32  # fewer are as quick in the replay
_CHANGES_AT_ONCE = 20_000  # they take memory as objects
Mask = NDArray[np.bool_]


class _NeedsReplay(Exception):
    pass


class _Rows(NamedTuple):
    """Changes of one kind to different rows of one table, column by column."""

    statements: Statements
    keys: list[Sequence[bytes | None]]
    values: dict[int, Sequence[bytes | None]]  # of the columns that were sent
    offsets: Sequence[int]  # in the payload

    def where(self, mask: Mask) -> _Rows:
        if mask.all():
            return self
        chosen = np.flatnonzero(mask).tolist()
        keys: list[Sequence[bytes | None]] = [[column[row] for row in chosen] for column in self.keys]
        values = {place: [column[row] for row in chosen] for place, column in self.values.items()}
        return _Rows(self.statements, keys, dict(values), [self.offsets[row] for row in chosen])

    def arrays(self, keys: bool, columns: Iterable[int]) -> list[bytes]:
        types = self.statements.mapping.table.element_types
        lists = [*zip(self.statements.key, self.keys, strict=True)] * keys + [(at, self.values[at]) for at in columns]
        return [binary_array(types[place], list(values)) for place, values in lists]


def is_worth_judging(operations: Sequence[Operation]) -> bool:
    sets = (operation for operation in operations if not isinstance(operation, InOrder | ProbeAbsent))
    return sum(operation.rows for operation in sets if operation.sources) >= _LEAST_ROWS


def finish_conflicts(context: ConflictContext, lsn: int) -> None:
    """Before a streamed transaction ends, give its conflicts their LSN, and count and log those not rolled back."""
    if not context.unfinished:
        return
    result = context.pipeline.run(command(SET_FINISH_LSN, context.unfinished[0], format_lsn(lsn)))
    context.unfinished.clear()
    for row in range(result.ntuples):
        table, conflict, action, count, key, local, remote = (result_text(context, result, at, row) for at in range(7))
        context.counts[conflict] += int(count)
        example = conflict_log.report(conflict, table, key, [local] * bool(local), remote), format_lsn(lsn)
        conflict_log.add(conflict_log.Topic(table, conflict, action), int(count), [example])


class SetResolver:
    """For one section of a run. `as_planned` applies an operation, and tells whether all went as expected."""

    def __init__(self, context: ConflictContext, run: Run, as_planned: Callable[[Operation], bool]) -> None:
        self._context = context
        self._run = run
        self._as_planned = as_planned
        self._counts: Counter[conflict_log.Topic] = Counter()
        self._examples: dict[conflict_log.Topic, list[tuple[str, str]]] = defaultdict(list)
        self._knows_lsn = True  # a streamed transaction has none until it ends
        self._starts: tuple[NDArray[np.int64], list[int]] | None = None

    def apply(self, operations: Sequence[Operation]) -> bool:
        """After False, the caller must roll back."""
        try:
            for operation in operations:
                self._apply(operation)
        except _NeedsReplay:
            return False
        return True

    def report(self) -> bool:
        """Count and log the conflicts, once they will stay. Tell whether there were any."""
        for topic, count in self._counts.items() if self._knows_lsn else ():
            self._context.counts[topic.conflict] += count
            conflict_log.add(topic, count, self._examples[topic])
        return bool(self._counts)

    def _apply(self, operation: Operation) -> None:
        if isinstance(operation, InOrder | ProbeAbsent) or not self._can_judge(operation):
            if not self._as_planned(operation):
                raise _NeedsReplay
        elif isinstance(operation, Insert | Copy):
            self._context.pipeline.run(SAVEPOINT)
            if not self._as_planned(operation):
                self._context.pipeline.run(UNDO)
                self._unfold(operation, np.ones(operation.rows, bool))
            self._context.pipeline.run(RELEASE)
        else:
            (done,) = self._labelled(self._context.binder.for_keyed(self._run, operation, True), operation.rows, 1)
            if done.all():
                return
            if isinstance(operation, Delete) and len(operation.sources) == 8 * operation.rows:  # nothing was folded
                statements = self._context.binder.statements(self._run.tables[operation.relid])
                offsets = np.frombuffer(operation.sources, ">u4")[1::2].tolist()
                rows = _Rows(statements, [elements(keys) for keys in operation.keys], {}, offsets)
                self._change("delete", rows.where(~done), is_first=True)
            else:
                self._unfold(operation, ~done)

    def _can_judge(self, operation: Delete | Update | Insert | Copy) -> bool:
        mapping = self._context.binder.statements(self._run.tables[operation.relid]).mapping
        if isinstance(operation, Update) and not set(operation.columns).isdisjoint(mapping.table.key):
            return False  # a row may have moved to the key of one that is missing
        if mapping.table.matching is Matching.KEY:
            return bool(operation.sources)
        return isinstance(operation, Delete) and mapping.identity.full

    def _unfold(self, operation: Delete | Update | Insert | Copy, left: Mask) -> None:
        """Settle all changes that were folded into these rows."""
        sources = np.frombuffer(operation.sources, ">u4").reshape(-1, 2).astype(np.int64)
        rows, offsets = sources[left[sources[:, 0]]].T
        # The sources come row by row, each with its newest change first.
        rounds = np.searchsorted(rows, rows, "right") - 1 - np.arange(len(rows))
        order = np.lexsort((offsets, rounds))
        statements = self._context.binder.statements(self._run.tables[operation.relid])
        for number, members in enumerate(np.split(offsets[order], np.flatnonzero(np.diff(rounds[order])) + 1)):
            for start in range(0, len(members), _CHANGES_AT_ONCE):
                for kind, group in self._grouped(statements, members[start : start + _CHANGES_AT_ONCE].tolist()):
                    self._insert(group) if kind == "insert" else self._change(kind, group, is_first=not number)

    def _grouped(self, statements: Statements, offsets: list[int]) -> Iterable[tuple[str, _Rows]]:
        changes = cast(Iterable[Change], read_at(self._run.payload, self._run.tables, offsets))
        groups = defaultdict(list)
        for offset, (kind, _, old, new) in zip(offsets, changes, strict=True):
            unchanged = tuple(value is UNCHANGED for value in new) if new and UNCHANGED in new else ()
            groups[kind, unchanged].append((offset, old or new, new or ()))
        for (kind, _), members in groups.items():
            own_offsets, identities, new_rows = zip(*members, strict=True)
            keys: list[Sequence[bytes | None]] = [tuple([row[at] for row in identities]) for at in statements.key]
            values = {at: new for at, new in enumerate(zip(*new_rows, strict=True)) if new[0] is not UNCHANGED}
            for place, key in zip(statements.key, keys, strict=True):
                if values.get(place, key) != key or UNCHANGED in cast(Sequence[object], key):
                    raise _NeedsReplay
            if kind != "delete" and statements.mapping.table.matching is not Matching.KEY:
                raise _NeedsReplay
            yield kind, _Rows(statements, keys, dict(values), own_offsets)

    def _insert(self, rows: _Rows) -> None:
        statements = rows.statements
        holders = partial(statements.holders_set, indexes=_other_unique_indexes(statements))
        taken, several, elsewhere = self._inspect(rows, holders, statements.everything, 3)
        if elsewhere.any():
            raise _NeedsReplay
        for conflict, mask in (
            (Conflict.INSERT_EXISTS, taken & ~several),
            (Conflict.MULTIPLE_UNIQUE_CONFLICTS, several),
        ):
            if self._judge(conflict, own := rows.where(mask), has_local=True) is Action.APPLY:
                self._change_all(own, statements.update_set, statements.everything)
        self._insert_all(rows.where(~taken))

    def _change(self, kind: str, rows: _Rows, is_first: bool) -> None:
        statements = rows.statements
        if is_first and kind == "delete" and statements.deletes_any_row:  # so those that are left are missing
            present, foreign = np.zeros((2, len(rows.offsets)), bool)
        else:
            present, foreign = self._inspect(rows, statements.inspect_set, (), 2)
        if is_first and (present & ~foreign).any():  # the operation has passed over it for another reason
            raise _NeedsReplay
        missing = rows.where(~present)
        if self._judge(Conflict(f"{kind}_missing"), missing, has_local=False) is Action.APPLY and kind == "update":
            self._insert_all(missing)
        if self._judge(Conflict(f"{kind}_origin_differs"), rows.where(foreign), has_local=True) is Action.SKIP:
            if kind == "delete":  # the row stays, in the way of inserts that folding may have cancelled
                raise _NeedsReplay
            present &= ~foreign
        columns = tuple(place for place in rows.values if place not in statements.key)
        self._change_all(rows.where(present), statements.update_set if rows.values else statements.delete_set, columns)

    def _judge(self, conflict: Conflict, rows: _Rows, has_local: bool) -> Action | None:
        """Record a conflict for each row, and say what to do about them."""
        if not rows.offsets:
            return None
        action, statements = self._context.action_for(conflict), rows.statements
        if action is Action.STOP:
            raise _NeedsReplay
        topic = conflict_log.Topic(str(statements.mapping.target.name), conflict, action)
        facts = (self._context.subscription, conflict.value, action.value)
        record = partial(statements.record_set, facts=facts, has_local=has_local, has_remote=bool(rows.values))
        arrays = [*rows.arrays(True, rows.values), self._finish_lsns(rows.offsets)]
        form, examples = SetForm(tuple(rows.values), labelled=True), self._examples[topic]
        for result in self._execute(for_set(statements, record, form, arrays, len(rows.offsets))):
            if result.ntuples and not (self._knows_lsn or self._context.unfinished):
                self._context.unfinished.append(int(result_text(self._context, result, 4)))
            for row in range(min(result.ntuples, conflict_log.SHOWN_IN_FULL - len(examples))):
                lsn, key, local, remote = (result_text(self._context, result, column, row) for column in range(4))
                examples.append((conflict_log.report(conflict, topic.table, key, [local] * bool(local), remote), lsn))
        self._counts[topic] += len(rows.offsets)
        return action

    def _finish_lsns(self, offsets: Sequence[int]) -> bytes:
        if self._starts is None:
            starts, lsns = transaction_starts(self._run.payload)
            self._starts = np.array(starts, np.int64), [self._run.finish_lsn, *lsns]
        transactions = np.searchsorted(self._starts[0], offsets).tolist()
        lsns = self._starts[1]
        self._knows_lsn = bool(lsns[transactions[0]])
        texts = {number: format_lsn(lsns[number]).encode() for number in set(transactions)}
        return binary_array(TEXT, [texts[number] for number in transactions])

    def _insert_all(self, rows: _Rows) -> None:
        statements = rows.statements
        if rows.offsets:
            if len(rows.values) < len(statements.everything):
                raise _NeedsReplay
            arrays = rows.arrays(False, statements.everything)
            self._execute([BoundStatement(statements.insert_set(), arrays, True, len(rows.offsets))])

    def _change_all(self, rows: _Rows, make: Callable[[SetForm], Statement], columns: tuple[int, ...]) -> None:
        if rows.offsets:
            form = SetForm(columns, guarded=False)
            self._execute(for_set(rows.statements, make, form, rows.arrays(True, columns), len(rows.offsets), 1))

    def _inspect(
        self, rows: _Rows, make: Callable[[SetForm], Statement], columns: tuple[int, ...], lists: int
    ) -> NDArray[np.bool_]:
        count = len(rows.offsets)
        arrays = [*rows.arrays(True, columns), labels_for(count)]
        calls = for_set(rows.statements, make, SetForm(columns, labelled=True), arrays, count)
        return self._labelled(calls, count, lists)

    def _labelled(self, calls: Iterable[BoundStatement], rows: int, lists: int) -> NDArray[np.bool_]:
        """Give a mask for each list of row numbers that the calls return."""
        masks = np.zeros((lists, rows), bool)
        for result in self._execute(calls):
            for column in range(result.nfields):
                if labels := result_text(self._context, result, column):
                    masks[column, np.fromstring(labels, np.int64, sep=",")] = True
        return masks

    def _execute(self, calls: Iterable[BoundStatement]) -> list[PGresult]:
        outcome = self._context.pipeline.attempt(calls)
        if not outcome.complete:
            raise _NeedsReplay
        return outcome.results


def _other_unique_indexes(statements: Statements) -> list[list[tuple[int, str]]]:
    """Give the comparisons of each unique index that a new row is checked against, besides the key's."""
    mapping = statements.mapping
    places = {column.name: place for place, column in enumerate(mapping.columns)}
    unique = [index for index in mapping.target.indexes if index.unique]
    partitions_have_more = mapping.target.partitioned and mapping.target.constraining_indexes > len(unique)
    if partitions_have_more or any(index.nulls_collide for index in unique):
        raise _NeedsReplay
    comparisons = [
        [
            (places[name], f"{collation} {operator}")
            for name, operator, collation in zip(index.columns, index.operators, index.collations, strict=True)
        ]
        for index in unique
        if index.immediate and index.whole and all(name in places for name in index.columns)
    ]
    comparisons.remove([(lookup.column, f"{lookup.collation} {lookup.operator}") for lookup in mapping.lookups])
    return comparisons
