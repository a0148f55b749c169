"""Compares tables between two snapshots. The servers do the hashing, and send back only sums and a few keys.

A table's digest is its count of rows and the sum of their hashes. Sums need no order, so each side can be cut into
ranges of its own pages, and duplicate rows count. Where the digests differ, rows are put into buckets by the hash of
their key, and a few unequal buckets are split again until they are small enough to list.
"""

from __future__ import annotations

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import psycopg

from walbeam.io.copy.ranges import enter_snapshot, in_range
from walbeam.io.postgres.connections import Connection, Side, connect, describe, is_transient, literal
from walbeam.io.source.publications import PublishedTable, row_filter
from walbeam.options import Subscription

SIDES: tuple[Side, Side] = ("publisher", "target")
_BUCKET_BITS = 12
_LISTED_ROWS = 20_000
_KEY_LENGTH = 200
# Locks are given back after each query, since the stream's next TRUNCATE would wait for them.
_SETTINGS = "SET LOCAL lock_timeout = '10s'; SET LOCAL max_parallel_workers_per_gather = 0; SAVEPOINT unlocked"


class Scan(NamedTuple):
    """How to read a table on one side."""

    relation: str
    row_hash: str
    key_hash: str
    key_text: str
    pages: int  # of its largest partition
    ranges: int


@dataclass(frozen=True)
class TablePair:
    table: PublishedTable
    key: tuple[str, ...]  # without one, the whole row serves
    zone: str
    scans: dict[Side, Scan]


@dataclass(frozen=True)
class CompareJob:
    subscription: Subscription = field(repr=False)
    snapshots: dict[Side, str]
    pairs: list[TablePair]
    max_keys: int


class Range(NamedTuple):
    pair: int
    side: Side
    number: int


class Digest(NamedTuple):
    side: Side
    rows: int = 0
    total: int = 0
    failure: Failure | None = None


class Failure(NamedTuple):
    cause: str
    transient: bool


@dataclass(frozen=True)
class Outcome:
    """What was found for one table."""

    label: str
    differs: bool = False
    problem: str = ""  # why its rows were not compared
    transient: bool = False  # another try may work
    source_rows: int = 0
    target_rows: int = 0
    keys: tuple[tuple[str, str], ...] = ()  # missing, extra or changed, with the key
    more_keys: bool = False


class Reader:
    """One side's snapshot. Connects when it is first needed."""

    def __init__(self, job: CompareJob, side: Side, stop: threading.Event | None) -> None:
        self._job = job
        self._side = side
        self._stop = stop
        self._connection: Connection | None = None

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    def digest(self, part: Range) -> Digest:
        pair = self._job.pairs[part.pair]
        scan = pair.scans[self._side]
        condition = in_range(part.number, scan.ranges, scan.pages)
        try:
            ((rows, total),) = self._select(pair, f"count(*), sum({scan.row_hash})", condition)
        except psycopg.Error as error:
            return Digest(self._side, failure=self.explain(error))
        return Digest(self._side, rows, int(total or 0))

    def buckets(self, pair: TablePair, bits: int, among: list[int]) -> dict[int, tuple[int, int]]:
        """Split the buckets that the low `bits` of a key's hash stand for. Give each new one's count and sum."""
        scan = pair.scans[self._side]
        columns = f"{_bucket(scan, bits + _BUCKET_BITS)}, count(*), sum({scan.row_hash})"
        rows = self._select(pair, columns, _within(scan, bits, among), "GROUP BY 1")
        return {bucket: (count, total) for bucket, count, total in rows}

    def listing(self, pair: TablePair, bits: int, among: list[int]) -> list[tuple[int, int, str, int]]:
        """Each distinct row's two hashes, its key and its count."""
        scan = pair.scans[self._side]
        columns = f"{scan.key_hash}, {scan.row_hash}, left({scan.key_text}, {_KEY_LENGTH}), count(*)"
        return self._select(pair, columns, _within(scan, bits, among), f"GROUP BY 1, 2, 3 LIMIT {10 * _LISTED_ROWS}")

    def explain(self, error: psycopg.Error) -> Failure:
        return Failure(f"the {self._side} says: {describe(error)}", is_transient(error))

    def _select(self, pair: TablePair, columns: str, condition: str, ending: str = "") -> list[Any]:
        if self._connection is None:
            dsn = self._job.subscription.source if self._side == "publisher" else self._job.subscription.target
            self._connection = connect(dsn, self._side, "verify", stop=self._stop)
            self._connection.prepare_threshold = None
            enter_snapshot(self._connection, self._job.snapshots[self._side])
            self._connection.run(_SETTINGS)
        connection = self._connection
        try:
            if self._side == "publisher":
                condition += f" AND {row_filter(connection, pair.table)}"
            query = f"SELECT {columns} FROM {pair.scans[self._side].relation} t WHERE {condition} {ending}"
            cursor = connection.execute(f"SET LOCAL TimeZone = {literal(pair.zone)}; {query}; ROLLBACK TO unlocked")
        except psycopg.Error:
            if not connection.closed:
                connection.run("ROLLBACK TO unlocked")
            raise
        cursor.nextset()
        return cursor.fetchall()


def _bucket(scan: Scan, bits: int) -> str:
    return f"({scan.key_hash} & {(1 << bits) - 1})"


def _within(scan: Scan, bits: int, among: list[int]) -> str:
    return f"{_bucket(scan, bits)} = ANY ({literal(among)}::int8[])" if bits else "true"


@contextmanager
def open_readers(job: CompareJob, stop: threading.Event | None) -> Iterator[dict[Side, Reader]]:
    with ExitStack() as resources:
        yield {side: resources.enter_context(closing(Reader(job, side, stop))) for side in SIDES}


def judge(job: CompareJob, number: int, digests: list[Digest], readers: dict[Side, Reader]) -> Outcome:
    """Add up a table's ranges, and look for the keys if the sides differ."""
    pair = job.pairs[number]
    label = pair.table.label
    if failure := next((digest.failure for digest in digests if digest.failure), None):
        return Outcome(label, problem=failure.cause, transient=failure.transient)
    (source_rows, source_total), (target_rows, target_total) = (
        (sum(d.rows for d in digests if d.side == side), sum(d.total for d in digests if d.side == side))
        for side in SIDES
    )
    if (source_rows, source_total) == (target_rows, target_total):
        return Outcome(label, source_rows=source_rows, target_rows=target_rows)
    try:
        keys, more = _narrow(pair, max(source_rows, target_rows), job.max_keys, readers)
    except psycopg.Error as error:
        return Outcome(label, True, f"its keys could not be listed: {describe(error)}", is_transient(error))
    return Outcome(label, True, "", False, source_rows, target_rows, tuple(keys), more)


def _narrow(pair: TablePair, rows: int, limit: int, readers: dict[Side, Reader]) -> tuple[list[tuple[str, str]], bool]:
    """Each pass reads the table once and leaves 4,096 times fewer rows in a bucket."""
    if limit == 0:
        return [], False
    bits, among, more = 0, [0], False
    with ThreadPoolExecutor(len(SIDES)) as pool:

        def on_both(read: Callable[[Reader, TablePair, int, list[int]], Any]) -> list[Any]:
            return list(pool.map(lambda side: read(readers[side], pair, bits, among), SIDES))

        while rows > _LISTED_ROWS and bits + _BUCKET_BITS < 64:
            sent, stored = on_both(Reader.buckets)
            unequal = sorted(bucket for bucket in sent.keys() | stored.keys() if sent.get(bucket) != stored.get(bucket))
            bits, among, more = bits + _BUCKET_BITS, unequal[:limit], more or len(unequal) > limit
            before, rows = rows, max(sum(side[b][0] for b in among if b in side) for side in (sent, stored))
            if rows == before:  # duplicates, which no bucket can part
                break
        keys = _unequal_keys(*on_both(Reader.listing))
    named = f"({', '.join(pair.key)})=" if pair.key else ""
    return [(kind, named + key) for kind, key in keys[:limit]], more or len(keys) > limit


def _unequal_keys(*listings: list[tuple[int, int, str, int]]) -> list[tuple[str, str]]:
    surplus: dict[tuple[int, str], Counter[int]] = defaultdict(Counter)
    for sign, listing in zip((1, -1), listings, strict=True):
        for key_hash, row_hash, key, count in listing:
            surplus[key_hash, key][row_hash] += sign * count
    found = []
    for (_, key), counts in surplus.items():
        lacking, spare = (+counts).total(), (-counts).total()
        if lacking or spare:
            kind = "changed" if lacking and spare else "missing" if lacking else "extra"
            times = f", {lacking + spare:,} times" if kind != "changed" and lacking + spare > 1 else ""
            found.append((kind, key + "..." * (len(key) == _KEY_LENGTH) + times))
    return sorted(found, key=lambda entry: (len(entry[1]), entry[1]))  # numbers come out in their order
