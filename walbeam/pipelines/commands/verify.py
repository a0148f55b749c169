"""Compares the published tables with the target's, both at one LSN."""

from __future__ import annotations

import logging
import threading
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import psycopg

from walbeam.errors import PrerequisiteError, WalbeamError
from walbeam.io.postgres.catalog import TableName
from walbeam.io.postgres.connections import Connection, describe, is_transient
from walbeam.io.postgres.inheritance import read_inheritance
from walbeam.io.postgres.table_names import table_names
from walbeam.io.source.publications import PublishedTable, published_tables
from walbeam.io.state.store import Store
from walbeam.io.state.stored_settings import StoredSettings
from walbeam.io.state.table_definitions import load_definitions
from walbeam.io.verify.compare import SIDES, CompareJob, Outcome
from walbeam.io.verify.drift import start_afresh
from walbeam.io.verify.layout import LayoutDifference, layout_differences
from walbeam.io.verify.table_pairs import TablePairs, why_not_ready
from walbeam.options import Subscription
from walbeam.pipelines.commands.admin import find_name, open_publisher, open_store
from walbeam.pipelines.commands.matched_snapshots import MatchedSnapshots, SnapshotMatcher
from walbeam.pipelines.graphs import new_pipeline
from walbeam.protocol.lsn import format_lsn
from walbeam.runners import Engine, open_engine
from walbeam.transforms.compare import CompareTables, Report

__all__ = ["Verdict", "open_engine", "verify"]

log = logging.getLogger(__name__)
_ROUNDS = 4


@dataclass(frozen=True)
class Verdict:
    lsn: int  # of the last round. There is more than one only if a table was altered or locked meanwhile.
    outcomes: list[Outcome]


def verify(subscription: Subscription, engine: Engine, names: Sequence[str], workers: int, max_keys: int) -> Verdict:
    """Without names, all published tables are compared."""
    with open_store(subscription) as store, open_publisher(subscription, store.subscription()) as source:
        stored = store.subscription()
        step = StoredSettings.load(stored.settings).step
        if step and not names:
            raise PrerequisiteError(
                f"The subscription passes its rows through the step {step}, so they may differ on purpose. Name the "
                "tables that the step leaves alone: walbeam verify TABLE..."
            )
        wanted, layout = _choose(source, store, names)
        matcher, lsn = SnapshotMatcher(subscription, engine, source, store), 0
        outcomes: dict[str, Outcome] = {}
        for rounds_left in reversed(range(_ROUNDS)):
            try:
                with matcher.match({table.oid for table in wanted}) as snapshots:
                    found = _compare(matcher, snapshots, wanted, workers, max_keys)
                    _note_equal(snapshots, store, wanted, found)
            except (WalbeamError, psycopg.Error) as error:
                if not (rounds_left and is_transient(error)) or source.closed or store.connection.closed:
                    raise
                log.info("%s. Starting again.", describe(error).rstrip("."))
                continue
            lsn = snapshots.lsn
            outcomes |= {outcome.label: outcome for outcome in found}
            wanted = [table for table in wanted if outcomes[table.label].transient]
            if not (wanted and rounds_left):
                break
            log.info("Comparing %s again: %s.", wanted[0].label, outcomes[wanted[0].label].problem)
    outcomes |= _layout_outcomes(layout)
    return Verdict(lsn, [outcomes[label] for label in sorted(outcomes)])


def _choose(
    source: Connection, store: Store, names: Sequence[str]
) -> tuple[list[PublishedTable], list[LayoutDifference]]:
    """A partitioned table's name stands for all its published partitions."""
    published = published_tables(source, store.subscription().publications)
    layout = layout_differences(source, store, load_definitions(store))
    if not names:
        return published, layout
    partitions = read_inheritance(source, partitions_only=True)
    members: dict[TableName, set[int]] = defaultdict(set)
    for table in published:
        name = TableName(table.schema, table.name)
        for holder in (name, *partitions.ancestors(name)):
            members[holder].add(table.oid)
    for difference in layout:
        for holder in (difference.table, *partitions.ancestors(difference.table)):
            members[holder].add(difference.source_oid)
    for row in sorted(store.tables(), key=lambda row: not row.published):  # its name before a renaming
        members.setdefault(TableName(row.schema_name, row.table_name), {row.source_oid})
    comparable = {table.oid for table in published} | {difference.source_oid for difference in layout}
    chosen: set[int] = set()
    for found in (find_name(members, name) for name in names):
        if members[found].isdisjoint(comparable):
            raise PrerequisiteError(f"{found} is no longer published, so it cannot be compared.")
        chosen |= members[found]
    return [table for table in published if table.oid in chosen], [each for each in layout if each.source_oid in chosen]


def _layout_outcomes(layout: list[LayoutDifference]) -> dict[str, Outcome]:
    by_label: dict[str, list[LayoutDifference]] = defaultdict(list)
    for difference in layout:
        by_label[str(difference.table)].append(difference)
    return {
        label: Outcome(
            label, True, "; ".join(each.cause for each in own), sql=" ".join(dict.fromkeys(each.sql for each in own))
        )
        for label, own in by_label.items()
    }


def _note_equal(snapshots: MatchedSnapshots, store: Store, wanted: list[PublishedTable], found: list[Outcome]) -> None:
    """Whatever has changed these tables without sending rows has left no difference."""
    equal = {outcome.label for outcome in found if not (outcome.differs or outcome.problem)}
    try:
        start_afresh(snapshots.source, store, {table.oid for table in wanted if table.label in equal}, verified=True)
    except (psycopg.errors.InsufficientPrivilege, psycopg.errors.ReadOnlySqlTransaction) as error:
        log.warning("The target cannot store which tables are equal: %s.", describe(error))


def _compare(
    matcher: SnapshotMatcher, snapshots: MatchedSnapshots, wanted: list[PublishedTable], workers: int, max_keys: int
) -> list[Outcome]:
    seen = Store(snapshots.target, matcher.store.name)
    stored, rows = seen.subscription(), {row.source_oid: row for row in seen.tables()}
    rename = StoredSettings.load(stored.settings).rename
    published = {table.oid: table for table in published_tables(snapshots.source, stored.publications)}
    on_target = set(table_names(snapshots.target).values())
    outcomes, names = [], {}
    for earlier in wanted:
        table, row = published.get(earlier.oid), rows.get(earlier.oid)
        if table is None or table.label != earlier.label:
            outcomes.append(Outcome(earlier.label, problem="it has just been renamed or unpublished"))
        elif (reason := why_not_ready(table, row)) or row is None:
            outcomes.append(Outcome(table.label, problem=f"it is not ready, since {reason}"))
        else:
            # The stored name follows a renaming only once `walbeam run` has seen the target follow it.
            stored_name = rename(TableName(row.schema_name, row.table_name))
            names[table] = stored_name if stored_name in on_target else rename(TableName(table.schema, table.name))
    pairing = TablePairs(snapshots.source, seen, names)
    job = CompareJob(matcher.subscription, snapshots.names, pairing.pairs, max_keys)
    log.info("Comparing at %s. Tables: %d.", format_lsn(snapshots.lsn), len(job.pairs))
    compared = _run(job, matcher.engine, workers) if job.pairs else []
    altered = pairing.altered(matcher.source, matcher.store.connection)
    moved = Outcome("", problem="it was truncated or altered during the comparison", transient=True)
    compared = [replace(moved, label=found.label) if found.label in altered else found for found in compared]
    return outcomes + pairing.misfits + compared


def _run(job: CompareJob, engine: Engine, workers: int) -> list[Outcome]:
    outcomes: list[Outcome] = []
    stop = threading.Event()

    def receive(outcome: Outcome) -> None:
        outcomes.append(outcome)

    def run() -> None:
        with new_pipeline(engine, f"walbeam {job.subscription.name}: verify", workers * len(SIDES)) as pipeline:
            pipeline | "Compare" >> CompareTables(job, workers, stop) | "Report" >> Report(receive)

    # On another thread, so that Ctrl-C need not wait for the queries.
    with ThreadPoolExecutor(1) as pool:
        try:
            pool.submit(run).result()
        except KeyboardInterrupt:
            stop.set()
            engine.interrupt()
            raise
    return outcomes
