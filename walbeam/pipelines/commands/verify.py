"""Compares the published tables with the target's, both at one LSN."""

from __future__ import annotations

import logging
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import psycopg

from walbeam.errors import PrerequisiteError, WalbeamError
from walbeam.io.postgres.catalog import TableName
from walbeam.io.postgres.connections import describe, is_transient
from walbeam.io.source.publications import PublishedTable, published_tables
from walbeam.io.state.store import Store, StoredTable
from walbeam.io.state.stored_settings import StoredSettings
from walbeam.io.verify.compare import SIDES, CompareJob, Outcome
from walbeam.io.verify.table_pairs import TablePairs, why_not_ready
from walbeam.options import Subscription
from walbeam.pipelines.commands.admin import find_table, open_publisher, open_store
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
        wanted = _choose(published_tables(source, stored.publications), store.tables(), names)
        matcher, lsn = SnapshotMatcher(subscription, engine, source, store), 0
        outcomes: dict[str, Outcome] = {}
        for rounds_left in reversed(range(_ROUNDS)):
            try:
                with matcher.match({table.oid for table in wanted}) as snapshots:
                    found = _compare(matcher, snapshots, wanted, workers, max_keys)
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
    return Verdict(lsn, [outcomes[label] for label in sorted(outcomes)])


def _choose(published: list[PublishedTable], rows: list[StoredTable], names: Sequence[str]) -> list[PublishedTable]:
    chosen = {row.source_oid: row for row in (find_table(rows, name) for name in names)}
    if departed := chosen.keys() - {table.oid for table in published}:
        raise PrerequisiteError(f"{chosen[min(departed)].label} is no longer published, so it cannot be compared.")
    return [table for table in published if table.oid in chosen or not names]


def _compare(
    matcher: SnapshotMatcher, snapshots: MatchedSnapshots, wanted: list[PublishedTable], workers: int, max_keys: int
) -> list[Outcome]:
    seen = Store(snapshots.target, matcher.store.name)
    stored, rows = seen.subscription(), {row.source_oid: row for row in seen.tables()}
    rename = StoredSettings.load(stored.settings).rename
    published = {table.oid: table for table in published_tables(snapshots.source, stored.publications)}
    outcomes, names = [], {}
    for earlier in wanted:
        table, row = published.get(earlier.oid), rows.get(earlier.oid)
        if table is None or table.label != earlier.label:
            outcomes.append(Outcome(earlier.label, problem="it has just been renamed or unpublished"))
        elif (reason := why_not_ready(table, row)) or row is None:
            outcomes.append(Outcome(table.label, problem=f"it is not ready, since {reason}"))
        else:
            names[table] = rename(TableName(row.schema_name, row.table_name))
    pairing = TablePairs(snapshots.source, snapshots.target, names)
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
