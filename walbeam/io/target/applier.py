"""Hands batches to writers, each on a thread of its own, and keeps their commits in the publisher's order.

Who waits for whom, and why each wait ends:

- Every commit, prepare and abort gets a *commit number*, in the order of submission, and is done only once all lower
  ones are.
- A batch starts after the earlier commits whose rows it may touch: all of them, unless it is a block whose footprint
  shows otherwise. Each writer takes its batches in order. So these waits point only backwards, and form no cycle.
- A row lock on the target can point forwards: a writer may wait for a streamed transaction whose end comes later, or
  for a later block. The server cannot see that cycle. `Watchdog` does, and the stream restarts without the overlap.
"""

from __future__ import annotations

import threading
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from psycopg.errors import OutOfMemory

from walbeam.errors import Feature, PrerequisiteError, RefusedError, RestartNeeded, TransientError, WalbeamError
from walbeam.io.backlog import WRITER_LIMIT, weight
from walbeam.io.postgres.connections import Interrupted, UnreachableError, describe
from walbeam.io.target import slices
from walbeam.io.target.overlap import meet
from walbeam.io.target.writer import AfterSection, Destination, Writer
from walbeam.protocol.batches import Batch, Footprint
from walbeam.protocol.cells import count_changes
from walbeam.protocol.messages import CommitPrepared, Ending, Prepare
from walbeam.protocol.runs import Kind, Marking, Run

# Called just before each commit that moves the position, in their order. It may add to the open transaction.
BeforeCommit = Callable[[Writer, Run, Ending], None]


@dataclass(frozen=True)
class _Job:
    batch: Batch
    after: int  # starts once this many commits are done
    weight: int
    commit_number: int | None
    done: Callable[[], None]


@dataclass
class _WriterThread:
    purpose: str
    jobs: deque[_Job] = field(default_factory=deque)
    load: int = 0
    writer: Writer | None = None
    thread: threading.Thread | None = None
    xid: int = 0  # of the streamed transaction that it has open


class WriterState(NamedTuple):
    purpose: str
    pid: int
    xid: int  # of the streamed transaction that it has open, or 0
    waiting_since: float | None  # for an answer of the target


def _require_order(run: Run) -> None:
    if run.reordered:
        raise RestartNeeded(
            "The target does not take a block with prepared transactions as a whole.", {Feature.MERGED_PREPARES}
        )


class Applier:
    def __init__(
        self,
        destination: Destination,
        position: int,
        ordinary_writers: int,
        streaming_writers: int,
        prepared: set[int],
        fail: Callable[[BaseException], None],
    ) -> None:
        self.position = position  # durable on the target
        self.before_commit: BeforeCommit | None = None
        self.after_section: AfterSection | None = None
        self.make_writer: Callable[[Destination, str, threading.Event], Writer] = Writer
        self._workers = [_WriterThread(f"writer {number}") for number in range(ordinary_writers)]
        self._workers += [_WriterThread(f"stream writer {number}") for number in range(streaming_writers)]
        self._ordinary = self._workers[:ordinary_writers]
        self._destination = destination
        self._prepared = prepared
        self._fail = fail
        self._stop = threading.Event()
        self._changed = threading.Condition()
        self._sequence = 0
        self._numbered = 0
        self._committed = 0
        self._uncommitted: deque[tuple[int, Footprint | None]] = deque()
        self._counts: Counter[str] = Counter()  # stored with the next commit

    def start(self) -> None:
        """The first writer connects while the first run is being read. The others connect when they are needed."""
        self._open(self._workers[0])

    def submit(self, batch: Batch, done: Callable[[], None] = lambda: None) -> None:
        """Queue a batch. Calls must come in the order of the commit sequence."""
        run = batch.run
        if run.sequence < self._sequence:
            raise WalbeamError(f"The commit sequence puts run {run.sequence} after a later one, unlike the publisher.")
        self._sequence = run.sequence
        if run.kind is Kind.PLACEHOLDER:
            with self._changed:
                self._counts.update(run.counts)
            done()
            return
        after = self._depends_on(batch)
        with self._changed:
            commit_number = None
            if run.ending or run.kind is Kind.ABORT:
                commit_number = self._numbered
                self._numbered += 1
                self._uncommitted.append((commit_number, batch.footprint))
            follows_last = self._numbered - 1 <= max(after, self._committed)
            worker = self._worker_for(run, follows_last)
            worker.jobs.append(_Job(batch, after, weight(run), commit_number, done))
            worker.load += worker.jobs[-1].weight
            self._open(worker)
            self._changed.notify_all()

    def wait_for_room(self, run: Run) -> None:
        """For batches that the backlog does not hold back: those from spill files."""
        self._wait(lambda: self._worker_for(run, True).load < WRITER_LIMIT // 2)

    def writers(self) -> list[WriterState]:
        """Those that are connected."""
        with self._changed:
            connected = [(worker, worker.writer) for worker in self._workers if worker.writer]
            return [
                WriterState(w.purpose, writer.pid, w.xid, writer.connection.waiting_since) for w, writer in connected
            ]

    def drain(self) -> None:
        self._wait(lambda: self._committed == self._numbered)

    def stop(self) -> None:
        self._stop.set()
        with self._changed:
            self._changed.notify_all()

    def close(self) -> list[int]:
        """Give the writers' backends. One that was busy or blocked has not noticed that it is cut off."""
        self.stop()
        for worker in self._workers:
            if worker.thread:
                worker.thread.join()
        return [writer.pid for writer in self.writers()]

    def _open(self, worker: _WriterThread) -> None:
        if worker.thread is None:
            worker.thread = threading.Thread(target=self._work, args=(worker,), name=worker.purpose, daemon=True)
            worker.thread.start()

    def _depends_on(self, batch: Batch) -> int:
        if batch.run.kind is Kind.ABORT:  # at once, since an earlier writer may be waiting for its locks
            return 0
        with self._changed:
            earlier = list(self._uncommitted)
        return next(
            (commit_number + 1 for commit_number, footprint in reversed(earlier) if meet(footprint, batch.footprint)), 0
        )

    def _worker_for(self, run: Run, follows_last: bool) -> _WriterThread:
        if run.writer is not None:
            return self._workers[len(self._ordinary) + run.writer]
        if run.kind is not Kind.BLOCK or follows_last:
            return self._ordinary[0]
        return min(self._ordinary, key=lambda worker: len(worker.jobs))

    def _wait(self, condition: Callable[[], object]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._stop.is_set() or condition())
        if self._stop.is_set():
            raise Interrupted("stopped")

    def _connect(self, worker: _WriterThread) -> Writer:
        try:
            return self.make_writer(self._destination, worker.purpose, self._stop)
        except (PrerequisiteError, UnreachableError) as error:  # such as no free origin or connection
            run = worker.jobs[0].batch.run if worker.jobs else None
            if run and run.kind is Kind.FRAGMENT and run.writer is not None:  # a held transaction's early start
                raise RestartNeeded(f"{error} Going on without that writer.", {run.xid}) from None
            if not any(other.thread for other in self._ordinary[1:]):
                raise
            raise RestartNeeded(f"{error} Going on with one writer.", {Feature.SEVERAL_WRITERS}) from None

    def _work(self, worker: _WriterThread) -> None:
        try:
            worker.writer = self._connect(worker)
            while True:
                self._wait(lambda: worker.jobs and self._committed >= worker.jobs[0].after)
                self._take_next(worker, worker.writer)
        except Interrupted:
            pass
        except BaseException as error:
            if isinstance(error, RefusedError) and not error.lsn:  # it may yet abort, and has no LSN to report
                error = RestartNeeded(f"The target refuses the streamed transaction {worker.xid}.", {worker.xid})
            elif isinstance(error, RefusedError):
                error.xid = worker.jobs[0].batch.run.xid
            elif isinstance(error, OutOfMemory) and worker.xid:  # once spilled, it takes no locks for its savepoints
                error = RestartNeeded(f"The target says: {describe(error)}.", {worker.xid})
            elif isinstance(error, OutOfMemory):
                error = TransientError(f"The target says: {describe(error)}. {error.diag.message_hint or ''}".strip())
            self._fail(error)
        finally:
            if worker.writer:
                worker.writer.connection.close()

    def _take_next(self, worker: _WriterThread, writer: Writer) -> None:
        job = worker.jobs[0]
        run = job.batch.run
        with self._changed:
            worker.xid = run.xid if run.writer is not None else 0
            self._counts.update(() if run.ending else run.counts)
        if run.kind is Kind.BLOCK:
            self._commit_block(writer, job)
        else:
            self._carry_out(writer, job)
        with self._changed:
            worker.jobs.popleft()
            worker.load -= job.weight
            if job.commit_number is not None:
                worker.xid = worker.xid if run.rollback_to else 0
                self._committed += 1
                self._uncommitted.popleft()
            self._changed.notify_all()
        job.done()

    def _carry_out(self, writer: Writer, job: _Job) -> None:
        run = job.batch.run
        if run.kind is Kind.ABORT:
            writer.rollback_to(run.rollback_to) if run.rollback_to else writer.rollback()
        elif run.payload:
            writer.apply(job.batch, self.after_section)
        if job.commit_number is not None:
            self._await_earlier_commits(job)
        if run.ending:
            self._end(writer, run, run.ending)

    def _await_earlier_commits(self, job: _Job) -> None:
        self._wait(lambda: self._committed == job.commit_number)

    def _commit_block(self, writer: Writer, job: _Job) -> None:
        run = job.batch.run
        is_next = self._committed == job.commit_number
        if self._try_as_planned(writer, job.batch, job):
            return
        self._await_earlier_commits(job)
        current = writer.refreshed(run)
        one_by_one = run.transactions > 1 and any(table.alone for table in current.tables.values())
        batch = job.batch if current is run else self._destination.plan(current)
        # What was in its way may have gone with the earlier commits.
        if not one_by_one and not (is_next and current is run) and self._try_as_planned(writer, batch, job):
            return
        if one_by_one:
            _require_order(run)
        size = 1 if one_by_one else len(run.payload) if run.reordered else slices.SLICE_SIZE
        self._commit_in_slices(writer, current, size)

    def _try_as_planned(self, writer: Writer, batch: Batch, job: _Job) -> bool:
        run = batch.run
        assert run.ending
        try:
            if not (slices.gains_from_sets(batch) and writer.try_block(batch)):
                return False
            self._await_earlier_commits(job)
            self._commit(writer, run, run.ending, run.transactions)
        except OutOfMemory:
            writer.rollback()
            if not run.payload:
                raise
            return False
        return True

    def _commit_in_slices(self, writer: Writer, run: Run, size: int) -> None:
        done = 0
        while done < len(run.payload):
            done += self._commit_slice(writer, slices.cut(run, done, size))

    def _commit_slice(self, writer: Writer, run: Run) -> int:
        """Give the size of what it has committed: all, or the transactions before one that the target refuses."""
        assert run.ending
        try:
            if not writer.try_block(slices.in_order(run)):
                writer.replay(run, 0, len(run.payload))
                writer.changes = count_changes(run.payload)
            self._commit(writer, run, run.ending, run.transactions)
        except RefusedError as refused:
            writer.rollback()
            _require_order(run)
            # It may only need those to have committed, as for an enum value that a trigger has added.
            if earlier := slices.size_before(run, refused.lsn):
                return self._commit_slice(writer, slices.cut(run, 0, earlier))
            raise
        except OutOfMemory:  # transactions that each fit in the target's lock table can overflow it together
            writer.rollback()
            if run.transactions <= 1:
                raise
            _require_order(run)
            self._commit_in_slices(writer, run, slices.half(run))
        return len(run.payload)

    def _end(self, writer: Writer, run: Run, ending: Ending) -> None:
        if isinstance(ending, Prepare) and ending.xid not in self._prepared:
            writer.prepare(ending)
        if run.kind is Kind.RESOLVE:
            writer.resolve(ending, isinstance(ending, CommitPrepared), run.skipped)
            self._prepared.discard(ending.xid)
        self._commit(writer, run, ending, run.transactions)

    def _commit(self, writer: Writer, run: Run, ending: Ending, transactions: int) -> None:
        with self._changed:
            counts, self._counts = self._counts, Counter()
        if self.before_commit:
            self.before_commit(writer, run, ending)
        marking = run.marking or Marking(ending.end_lsn, (), ())
        marking = marking._replace(position=max(self.position, marking.position))
        writer.commit(self.position, marking, ending, transactions, counts + Counter(run.counts))
        self.position = marking.position
