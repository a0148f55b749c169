"""How each kind of workload is prepared and timed."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress

from psycopg.errors import UndefinedTable

from benchmarks.bench import KEPT_SLOT, NAME, PATIENCE, Bench, FirstConnection, digest
from benchmarks.dump import dump_and_restore
from benchmarks.floors import measure_floors
from benchmarks.model import CHANGE_LOG, DUMP, FLOORS, NATIVE, WALBEAM, Figures, Method, Variant
from benchmarks.subscribers import Process, Subscriber, subscriber_for
from tests.support import Database, wait_for

POLL = 0.01
FINE_POLL = 0.0005
IDLE_SECONDS = 5


def prepare(bench: Bench, variants: list[Variant]) -> None:
    """Do what all runs of a workload share."""
    method = bench.workload.method
    copies = method in (Method.COPY, Method.WHOLE_DATABASE)
    sentinel = not copies and method is not Method.VERIFY
    bench.create(rows_on_target=not copies, sentinel=sentinel, tables_on_target=method is not Method.WHOLE_DATABASE)
    if method in (Method.BACKLOG, Method.VERIFY):
        if set(variants) <= {NATIVE, FLOORS}:
            bench.source.sql("select pg_create_logical_replication_slot(%s, 'pgoutput')", [NAME])
        else:
            with closing(Process(bench, bench.template, WALBEAM)) as first_run:
                first_run.subscribe_without_copy()
    if method is Method.BACKLOG:
        bench.source.sql("select pg_copy_logical_replication_slot(%s, %s)", [NAME, KEPT_SLOT])
        bench.drop_slots()
        # A loop plans its statements once, while a table may still be empty enough to be scanned.
        bench.source.each("set synchronous_commit = off; set enable_seqscan = off", *bench.workload.load, "reset all")
        bench.source.sql("insert into sentinel values (1)")
    bench.settle()


def measure(bench: Bench, variant: Variant) -> Figures:
    """One run on a new target, which must end up equal to the source."""
    method = bench.workload.method
    if method is Method.VERIFY:
        return _verify(bench, Process(bench, bench.template, variant))
    with ExitStack() as run:
        target = bench.new_target(run)
        if variant == FLOORS:
            return measure_floors(bench, target)
        if method is Method.WHOLE_DATABASE:
            return _whole_database(bench, variant, target)
        subscriber = run.enter_context(closing(subscriber_for(variant, bench, target)))
        if method is Method.BACKLOG:
            bench.rewind()
            subscriber.attach()
            done = _asks(target, "select max(id) = 1 from sentinel")
            figures = _catch_up(bench, subscriber, _logged(subscriber, target, done) if variant == CHANGE_LOG else done)
        elif method is Method.COPY:
            figures = _catch_up(bench, subscriber, _asks(target, subscriber.COPIED))
        else:
            figures = _live(bench, subscriber, target)
        bench.compare(target)
        return figures


def _asks(database: Database, query: str) -> Callable[[], object]:
    connection = database.connect(autocommit=True)
    connection.prepare_threshold = 0

    def ask() -> object:
        with suppress(UndefinedTable):  # walbeam makes its tables on the first run
            return connection.execute(query).fetchone()[0]

    return ask


def _logged(process: Process, target: Database, applied: Callable[[], object]) -> Callable[[], object]:
    """The Parquet files count too. SIGTERM has them written at once, instead of within a minute."""
    written = _asks(target, "select not exists (select from walbeam.outbox)")
    stopped = False

    def done() -> object:
        nonlocal stopped
        if not stopped and applied():
            process.running.process.terminate()
            stopped = True
        return stopped and written()

    return done


def _wait(subscriber: Subscriber, condition: Callable[[], object]) -> object:
    return wait_for(lambda: condition() or subscriber.check(), "the subscriber", PATIENCE, POLL)


def _spent(before: Figures, after: Figures) -> Figures:
    return {name: value - before[name] if name.endswith("cpu") else value for name, value in after.items()}


def _catch_up(
    bench: Bench, subscriber: Subscriber, done: Callable[[], object], start: Callable[[], None] | None = None
) -> Figures:
    first_connection = FirstConnection(bench.publisher)
    launched = time.time()
    (start or subscriber.start)()
    connected = _wait(subscriber, first_connection.time)
    before = subscriber.usage()
    _wait(subscriber, done)
    finished = time.time()
    if subscriber.counts_start_up:
        connected = launched
    return {"seconds": finished - connected, "startup": connected - launched, **_spent(before, subscriber.usage())}


def _whole_database(bench: Bench, variant: Variant, target: Database) -> Figures:
    """From an empty database to all rows, indexes and foreign keys."""
    if variant == DUMP:
        figures = dump_and_restore(bench, target)
    else:
        with closing(Process(bench, target, variant)) as process:
            figures = _catch_up(bench, process, _asks(target, process.BUILT))
    bench.compare(target)
    bench.compare_indexes_and_constraints(target)
    return figures


def _verify(bench: Bench, process: Process) -> Figures:
    sampled = 0.0

    def done() -> bool:
        nonlocal sampled
        if time.monotonic() - sampled > 0.1:  # a process that has ended can no longer be asked
            process.usage()
            sampled = time.monotonic()
        return process.running.process.poll() == 0

    with closing(process):
        return _catch_up(bench, process, done, lambda: process.start("verify"))


def _live(bench: Bench, subscriber: Subscriber, target: Database) -> Figures:
    """Measure a subscriber that has caught up."""
    source = bench.source
    source.each("truncate events, sentinel", "checkpoint")
    subscriber.start()
    _wait(subscriber, _asks(target, subscriber.COPIED))
    for number in (1, 2, 3):  # until then, native may not count every table as ready, and would not apply in parallel
        source.sql("insert into sentinel values (%s)", [number])
        _wait(subscriber, _asks(target, f"select max(id) = {number} from sentinel"))
    timed = {Method.LARGE_COMMIT: _large_commit, Method.SMALL_COMMITS: _small_commits, Method.IDLE: _idle}
    before = subscriber.usage()
    figures = timed[bench.workload.method](bench, subscriber, target)
    usage = _spent(before, subscriber.usage())
    bench.expected = digest(source)
    return usage | figures


def _large_commit(bench: Bench, subscriber: Subscriber, target: Database) -> Figures:
    visible = _asks(target, "select min(id) = 0 from sentinel")
    bench.source.sql(";".join([*bench.workload.load, "insert into sentinel values (0)"]))
    committed = time.perf_counter()
    _wait(subscriber, visible)
    return {"seconds": time.perf_counter() - committed}


def _small_commits(bench: Bench, subscriber: Subscriber, target: Database) -> Figures:
    """Commit at random moments, whether or not the last commit has arrived."""
    newest = _asks(target, "select coalesce(max(id), 0) from events")
    moments = random.Random(1)
    load = bench.workload.load
    commits: list[float] = []
    delays: list[float] = []
    due = time.perf_counter()

    def step() -> bool:
        nonlocal due
        subscriber.check()
        if len(commits) < len(load) and time.perf_counter() >= due:
            bench.source.sql(load[len(commits)])
            commits.append(time.perf_counter())
            due += moments.uniform(0.005, 0.035)
        if len(delays) < len(commits):
            arrived = commits[len(delays) : newest()]
            delays.extend(time.perf_counter() - commit for commit in arrived)
        return len(delays) == len(load)

    wait_for(step, "the small commits", PATIENCE, FINE_POLL)
    return {"median": statistics.median(delays), "p99": statistics.quantiles(delays, n=100, method="inclusive")[98]}


def _idle(bench: Bench, subscriber: Subscriber, target: Database) -> Figures:
    time.sleep(1)
    before = subscriber.usage()
    time.sleep(IDLE_SECONDS)
    subscriber.check()
    return {"core_share": _spent(before, subscriber.usage())["cpu"] / IDLE_SECONDS}
