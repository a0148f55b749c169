"""Compares tables between two snapshots. The servers do the hashing, and send back only sums and a few keys.

A table's digest is its count of rows and the sum of their hashes. Sums need no order, so each side can be cut into
ranges of its own pages, and duplicate rows count. Where the digests differ, rows are put into buckets by the hash of
their key, and a few unequal buckets are split again until they are small enough to list.
"""

from __future__ import annotations

import tempfile
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import psycopg

from walbeam.io.copy.ranges import enter_snapshot, in_range
from walbeam.io.postgres.connections import Connection, Side, connect, describe, is_transient, literal
from walbeam.io.source.publications import PublishedTable, row_filter
from walbeam.io.verify import inclusion
from walbeam.options import Subscription
from walbeam.protocol import encodings

SIDES: tuple[Side, Side] = ("publisher", "target")
_BUCKET_BITS = 12
_LISTED_ROWS = 20_000
_KEY_LENGTH = 200
_ALL_BITS = 62  # as many as a mask can have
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
    partitions: str = "true"  # a condition that leaves out those that are not published


@dataclass(frozen=True)
class TablePair:
    table: PublishedTable
    key: tuple[str, ...]  # without one, the whole row serves
    zone: str
    scans: dict[Side, Scan]
    shared_with: tuple[str, ...] = ()  # the other subscriptions that feed the target's table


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
    shared_with: tuple[str, ...] = ()  # rows that only the target has may be theirs, so none was looked for
    sql: str = ""  # mends it on the target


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
        # As bytes, since the server fails on one that the connection's encoding lacks.
        key = f"convert_to(left({scan.key_text}, {_KEY_LENGTH}), getdatabaseencoding())"
        columns = f"{scan.key_hash}, {scan.row_hash}, {key}, count(*)"
        rows = self._select(pair, columns, _within(scan, bits, among), f"GROUP BY 1, 2, 3 LIMIT {10 * _LISTED_ROWS}")
        encoding = self._connect().value("SELECT getdatabaseencoding()")
        return [(key_hash, row_hash, encodings.decode(key, encoding), n) for key_hash, row_hash, key, n in rows]

    def row_hashes(self, pair: TablePair, buckets: int) -> Iterator[tuple[int, bytes]]:
        """All rows' hashes, range by range, each with its bucket."""
        scan = pair.scans[self._side]
        columns = f"abs({scan.row_hash} % {buckets}), string_agg(int8send({scan.row_hash}), '')"
        for number in range(scan.ranges):
            yield from self._select(pair, columns, in_range(number, scan.ranges, scan.pages), "GROUP BY 1")

    def key_buckets(self, pair: TablePair, row_hashes: list[int], bits: int) -> list[int]:
        """The buckets of these rows' keys."""
        scan = pair.scans[self._side]
        condition = f"{scan.row_hash} = ANY ({literal(row_hashes)}::int8[])"
        return [bucket for (bucket,) in self._select(pair, f"DISTINCT {_bucket(scan, bits)}", condition)]

    def explain(self, error: psycopg.Error) -> Failure:
        return Failure(f"the {self._side} says: {describe(error)}", is_transient(error))

    def _connect(self) -> Connection:
        if self._connection is None:
            dsn = self._job.subscription.source if self._side == "publisher" else self._job.subscription.target
            self._connection = connect(dsn, self._side, "verify", stop=self._stop)
            self._connection.prepare_threshold = None
            enter_snapshot(self._connection, self._job.snapshots[self._side])
            self._connection.run(_SETTINGS)
        return self._connection

    def _select(self, pair: TablePair, columns: str, condition: str, ending: str = "") -> list[Any]:
        connection, scan = self._connect(), pair.scans[self._side]
        try:
            if self._side == "publisher":
                condition += f" AND {row_filter(connection, pair.table)}"
            query = f"SELECT {columns} FROM {scan.relation} t WHERE {scan.partitions} AND {condition} {ending}"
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
    equal = Outcome(label, source_rows=source_rows, target_rows=target_rows, shared_with=pair.shared_with)
    if (source_rows, source_total) == (target_rows, target_total):
        return equal
    rows = max(source_rows, target_rows)
    try:
        if not pair.shared_with:
            keys, more = _narrow(pair, rows, job.max_keys, readers)
        elif lacking := _lacking_rows(pair, rows, job.max_keys + 1, readers):
            keys, more = _keys_of(pair, lacking[: job.max_keys], readers), len(lacking) > job.max_keys > 0
        else:
            return equal
    except psycopg.Error as error:
        cause = f"its keys could not be listed: {describe(error)}"
        return Outcome(label, not pair.shared_with, cause, is_transient(error))
    named = f"({', '.join(pair.key)})=" if pair.key else ""
    return replace(equal, differs=True, keys=tuple((kind, named + key) for kind, key in keys), more_keys=more)


def _lacking_rows(pair: TablePair, rows: int, limit: int, readers: dict[Side, Reader]) -> list[int]:
    buckets = inclusion.count_buckets(rows)
    with tempfile.TemporaryDirectory(prefix="walbeam-verify-") as folder, ThreadPoolExecutor(len(SIDES)) as pool:

        def fetch(side: Side) -> None:
            inclusion.store_hashes(Path(folder), side, readers[side].row_hashes(pair, buckets))

        list(pool.map(fetch, SIDES))
        return inclusion.lacking_hashes(Path(folder), buckets, limit)


def _keys_of(pair: TablePair, row_hashes: list[int], readers: dict[Side, Reader]) -> list[tuple[str, str]]:
    if not row_hashes:
        return []
    among = readers["publisher"].key_buckets(pair, row_hashes, _ALL_BITS)
    return _unequal_keys(*(readers[side].listing(pair, _ALL_BITS, among) for side in SIDES))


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
    return keys[:limit], more or len(keys) > limit


def _unequal_keys(*listings: list[tuple[int, int, str, int]]) -> list[tuple[str, str]]:
    surplus: dict[int, Counter[int]] = defaultdict(Counter)
    texts: dict[int, str] = {}
    for sign, listing in zip((1, -1), listings, strict=True):
        for key_hash, row_hash, key, count in listing:
            surplus[key_hash][row_hash] += sign * count
            texts.setdefault(key_hash, key)
    found = []
    for key_hash, counts in surplus.items():
        key = texts[key_hash]
        lacking, spare = (+counts).total(), (-counts).total()
        if lacking or spare:
            kind = "changed" if lacking and spare else "missing" if lacking else "extra"
            times = f", {lacking + spare:,} times" if kind != "changed" and lacking + spare > 1 else ""
            found.append((kind, key + "..." * (len(key) >= _KEY_LENGTH) + times))
    return sorted(found, key=lambda entry: (len(entry[1]), entry[1]))  # numbers come out in their order
