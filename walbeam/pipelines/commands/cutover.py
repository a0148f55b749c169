"""Makes the target ready to take the application's writes: all rows and definitions there, all sequences past them."""

from __future__ import annotations

import logging
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

import psycopg

from walbeam.errors import PrerequisiteError, RefusedError
from walbeam.io.postgres.catalog import TableName
from walbeam.io.postgres.connections import Connection, describe
from walbeam.io.schema import sequences
from walbeam.io.schema.database_settings import unfencing_sql
from walbeam.io.schema.derived import analyze, tables_in
from walbeam.io.schema.differences import find_differences
from walbeam.io.schema.scope import Scope, read_scope
from walbeam.io.schema.sequences import Move
from walbeam.io.source import slots
from walbeam.io.source.pending_changes import PendingChanges, open_writes
from walbeam.io.source.publications import PublishedTable, published_tables
from walbeam.io.state.pause_request import PauseRequest
from walbeam.io.state.store import UNCOPIED, Store, TableState
from walbeam.io.state.stored_settings import RETIRED, read_settings
from walbeam.io.verify.drift import drifted_tables
from walbeam.io.verify.table_pairs import why_not_ready
from walbeam.options import Subscription
from walbeam.pipelines.commands.admin import open_publisher, open_store
from walbeam.pipelines.commands.reverse import check_way_back, set_up_way_back
from walbeam.pipelines.commands.waiting import RunWatch, irreproducible, stand_in
from walbeam.pipelines.commands.whole_database import WholeDatabase
from walbeam.pipelines.sync.membership import some_of
from walbeam.protocol.lsn import END_OF_LOG, format_lsn
from walbeam.runners import Engine, open_engine

__all__ = ["Cutover", "cut_over", "open_engine"]

log = logging.getLogger(__name__)
_POLL_S = 0.1
_LEAST_WATCH_S = 1.0  # a quicker cutover could fall between two writes


@dataclass
class Cutover:
    lsn: int
    moves: list[Move] = field(default_factory=list)
    brought: dict[str, int] = field(default_factory=dict)  # how many of each kind, beside the sequences
    writes: list[str] = field(default_factory=list)  # the signs that the publisher is still in use
    lacking: list[str] = field(default_factory=list)  # the definitions that the target does not have
    unequal: list[str] = field(default_factory=list)  # a sentence for each table or object whose contents may differ
    unfencing_sql: str | None = None  # if the target is read-only by default
    seconds: float = 0.0

    @property
    def used_up(self) -> list[TableName]:
        return [move.name for move in self.moves if move.after is None]

    @property
    def is_ready(self) -> bool:
        return not (self.writes or self.lacking or self.unequal or self.used_up)


def cut_over(subscription: Subscription, engine: Engine, ignore_schema: bool = False, reverse: bool = False) -> Cutover:
    began = time.monotonic()
    with open_store(subscription) as store, open_publisher(subscription, store.subscription()) as source:
        if store.subscription().settings.get(RETIRED):  # by a `--reverse` that was cut off
            store.update_settings({RETIRED: None})
        if reverse:
            check_way_back(source, store)
        with closing(PendingChanges(subscription, store.subscription())) as pending:
            lsn, watched_since = slots.now_lsn(source), time.monotonic()
            if not _await_run(subscription, source, store, lsn) and not _can_do_without_run(
                subscription, source, store, lsn
            ):
                stand_in(subscription, store.subscription(), engine, lsn)
            store.connection.patience_s = (
                None  # a column without an index is read in full, and so is a new index's table
            )
            result = Cutover(lsn, unfencing_sql=unfencing_sql(store.connection))
            _complete(subscription, source, store, result, pending, watched_since, ignore_schema)
        if reverse and result.is_ready:
            set_up_way_back(subscription, source, store, engine, lsn)
    result.seconds = time.monotonic() - began
    return result


def _complete(
    subscription: Subscription,
    source: Connection,
    store: Store,
    result: Cutover,
    pending: PendingChanges,
    watched_since: float,
    ignore_schema: bool,
) -> None:
    """Bring what the stream does not send, watch the publisher for writes meanwhile, and compare the two sides."""
    settings, rows = read_settings(store), {row.source_oid: row for row in store.tables()}
    tables = published_tables(source, store.subscription().publications)
    known = [(table, rows[table.oid]) for table in tables if table.oid in rows]
    names = {table: settings.rename(TableName(row.schema_name, row.table_name)) for table, row in known}
    with ExitStack() as resources:
        whole = None
        if settings.copy_schema:
            whole = resources.enter_context(closing(WholeDatabase(subscription, source, store, tables)))
            whole.bring()
        scope = whole.remainder.scope if whole else read_scope(source, tables, settings)
        result.moves, read = _move_sequences(source, store, names, scope)
        analyzed = analyze(store.connection, tables_in(scope, settings))
        result.unequal = [f"{label}: {text}" for label, text in drifted_tables(source, store).items()]

        time.sleep(max(0.0, watched_since + _LEAST_WATCH_S - time.monotonic()))
        result.writes = [f"{table.label} has just been published" for table in tables if table.oid not in rows]
        result.writes += _signs_of_writes(source, pending, result.lsn, tables, whole.table_oids if whole else [])
        drawn = [name for name, state in read.items() if sequences.read_state(source, name) != state]
        result.writes += [f"the sequence {name} has moved on" for name in drawn[:3]]
        result.writes += whole.signs_of_writes() if whole else []

        if whole and not result.writes:
            whole.finish()
        if not ignore_schema:
            later = whole.remainder.last_keys if whole and result.writes else set()
            result.lacking = [each.text for each in find_differences(source, store, tables) if each.key not in later]
        result.brought = {**(whole.brought if whole else {}), "tables analyzed": analyzed}
        if whole:
            result.unequal += whole.clashes
            for text in whole.lacking:
                if ignore_schema:
                    log.warning("The target lacks %s", text)
                else:
                    result.lacking.append(text)
            if result.is_ready:
                whole.remainder.settle()


def _unfinished(source: Connection, store: Store) -> str | None:
    """What `walbeam run` has yet to do, other than to apply changes."""
    stored, rows = store.subscription(), {row.source_oid: row for row in store.tables()}
    for table in published_tables(source, stored.publications):
        if why_not_ready(table, rows.get(table.oid)):
            return f"get {table.label} ready"
    if steps := store.deferred_steps():
        return f"build the {steps[0].label}"
    return "change its publications" if stored.next_publications else None


def _await_run(subscription: Subscription, source: Connection, store: Store, lsn: int) -> bool:
    """Tell whether a running `walbeam run` has done it all."""
    watch = RunWatch(store)
    attempts = {row.source_oid: row.attempt for row in store.unsettled_tables()}
    PauseRequest(subscription, END_OF_LOG).close()  # has a main stream that is backing off try again now
    while True:
        started = time.monotonic()
        goal = f"reach {format_lsn(lsn)}" if store.position() < lsn else _unfinished(source, store)
        if goal is None:
            return True
        if not watch.is_up(goal):
            return False
        for row in store.unsettled_tables():
            copy_failed = row.error_status and row.attempt > attempts.setdefault(row.source_oid, row.attempt)
            if row.error and (copy_failed if row.state in UNCOPIED else row.state == TableState.COPIED):
                raise RefusedError(f"`walbeam run` cannot get {row.label} ready: {row.error}")
        if step := next((step for step in store.deferred_steps() if step.error), None):
            raise RefusedError(f"`walbeam run` has failed to build the {step.label}: {step.error}")
        time.sleep(max(_POLL_S, 4 * (time.monotonic() - started)))


def _can_do_without_run(subscription: Subscription, source: Connection, store: Store, lsn: int) -> bool:
    """Whether a subscription that cannot be run from here has nothing pending anyway."""
    stored, position = store.subscription(), store.position()
    if not irreproducible(stored) or _unfinished(source, store) or store.prepared_xids():
        return False
    with closing(PendingChanges(subscription, stored)) as pending:
        slots.check_slot(source, stored.name, position)
        return pending.first_change(position, lsn, {row.source_oid for row in store.tables()}) is None


def _move_sequences(
    source: Connection, store: Store, names: dict[PublishedTable, TableName], scope: Scope
) -> tuple[list[Move], dict[TableName, sequences.State]]:
    """Also gives the publisher's sequences as they were read."""
    target, relations = store.connection, scope.graph.relations
    found, unmatched = sequences.find_sequences(source, target, names)
    if unmatched:
        log.warning("These columns have a sequence on the publisher, but none on the target: %s.", some_of(unmatched))
    in_scope = {TableName(*relations[each.relation][:2]) for each in scope.objects if each.kind == "sequence"}
    found += sequences.match_by_name(source, target, found, read_settings(store), in_scope)
    counterparts = {name for sequence in found for name in sequence.counterparts}
    side, needed = source.side, "SELECT"
    try:
        read = {name: sequences.read_state(source, name) for name in sorted(counterparts)}
        side, needed = target.side, "SELECT, UPDATE"
        return [sequences.advance(target, each, map(read.__getitem__, each.counterparts)) for each in found], read
    except psycopg.errors.InsufficientPrivilege as error:
        raise PrerequisiteError(
            f"The {side} says: {describe(error)}. Run there, for each schema: "
            f"GRANT {needed} ON ALL SEQUENCES IN SCHEMA ... TO ...;"
        ) from None


def _signs_of_writes(
    source: Connection, pending: PendingChanges, since: int, tables: list[PublishedTable], unpublished: list[int]
) -> list[str]:
    """Open transactions come first, so that one that commits in between is not missed."""
    signs = [
        f"the prepared transaction {write.gid!r} has not ended" if write.gid else f"pid {write.pid} has an open write"
        for write in open_writes(source, [*unpublished, *(leaf for table in tables for leaf in table.leaves)])[:5]
    ]
    labels = {table.oid: table.label for table in tables}
    if changed := pending.first_change(since, slots.now_lsn(source), labels):
        signs.insert(0, f"{labels[changed]} was changed after {format_lsn(since)}")
    return signs
