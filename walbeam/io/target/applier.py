"""Hands batches to writers, each on a thread of its own, and keeps their commits in the publisher's order.

Who waits for whom, and why each wait ends:

- Every commit, prepare and abort gets a *turn*, in the order of submission, and is done only in its turn.
- A batch starts after the earlier turns whose rows it may touch: all of them, unless it is a block whose footprint
  shows otherwise. A block's inserts of new keys may have a head start. Each writer takes its batches in order. So these
  waits point only backwards, and form no cycle.
- A row lock on the target can point forwards: a writer may wait for a streamed transaction whose end comes later, or
  for a later block. The server cannot see that cycle. `Watchdog` does, and the stream restarts without the overlap.
"""

from __future__ import annotations

import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field

from psycopg.errors import OutOfMemory

from walbeam.errors import PrerequisiteError, RefusedError, RestartNeeded, TransientError
from walbeam.io.backlog import WRITER_LIMIT, weight
from walbeam.io.postgres.connections import Interrupted, UnreachableError, describe
from walbeam.io.target import slices
from walbeam.io.target.overlap import head_start, meet
from walbeam.io.target.writer import AfterSection, Destination, Writer
from walbeam.protocol.batches import Batch, Copy, Footprint
from walbeam.protocol.cells import count_changes
from walbeam.protocol.changes import read_frames
from walbeam.protocol.messages import Commit, CommitPrepared, Ending, Prepare
from walbeam.protocol.runs import Kind, Marking, Run

# Called in its turn, just before each commit that moves the position. It may add to the open transaction.
BeforeCommit = Callable[[Writer, Run, Ending], None]


@dataclass(frozen=True)
class _Job:
    batch: Batch
    after: int  # starts once this many turns are done
    ahead: list[Copy]  # but these start at once
    turn: int | None
    done: Callable[[], None]


@dataclass
class Lane:
    purpose: str
    jobs: deque[_Job] = field(default_factory=deque)
    load: int = 0
    writer: Writer | None = None
    thread: threading.Thread | None = None
    xid: int = 0  # of the streamed transaction that it holds


def _require_order(run: Run) -> None:
    if run.reordered:
        raise RestartNeeded("The target does not take a block with prepared transactions as a whole.", merging=False)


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
        self.lanes = [Lane(f"writer {number}") for number in range(ordinary_writers)]
        self.lanes += [Lane(f"stream writer {number}") for number in range(streaming_writers)]
        self._ordinary = self.lanes[:ordinary_writers]
        self._destination = destination
        self._prepared = prepared
        self._fail = fail
        self._stop = threading.Event()
        self._changed = threading.Condition()
        self._slice = slices.SliceSize()  # used only in a turn
        self._turns = 0
        self._turns_done = 0
        self._open_turns: deque[tuple[int, Footprint | None]] = deque()
        self._counts: Counter[str] = Counter()  # stored with the next commit

    def start(self) -> None:
        """The first writer connects while the first run is being read. The others connect when they are needed."""
        self._open(self.lanes[0])

    def submit(self, batch: Batch, done: Callable[[], None] = lambda: None) -> None:
        """Queue a batch. Binder must come in the order of the commit sequence."""
        run = batch.run
        if run.kind is Kind.PLACEHOLDER:
            with self._changed:
                self._counts.update(run.counts)
            done()
            return
        after, ahead = self._depends_on(batch)
        with self._changed:
            turn = None
            if run.ending or run.kind is Kind.ABORT:
                turn = self._turns
                self._turns += 1
                self._open_turns.append((turn, batch.footprint))
            follows_last = self._turns - 1 <= (self._turns_done if ahead else max(after, self._turns_done))
            lane = self._lane_for(run, follows_last)
            lane.jobs.append(_Job(batch, after, ahead, turn, done))
            lane.load += weight(run)
            self._open(lane)
            self._changed.notify_all()

    def wait_for_room(self, run: Run) -> None:
        """For batches that the backlog does not count: those read from spill files."""
        self._wait(lambda: self._lane_for(run, True).load < WRITER_LIMIT // 2)

    def drain(self) -> None:
        self._wait(lambda: self._turns_done == self._turns)

    def stop(self) -> None:
        self._stop.set()
        with self._changed:
            self._changed.notify_all()

    def close(self) -> list[int]:
        """Give the writers' backends. One that was busy or blocked has not noticed that it is cut off."""
        self.stop()
        for lane in self.lanes:
            if lane.thread:
                lane.thread.join()
        return [lane.writer.pid for lane in self.lanes if lane.writer]

    def _open(self, lane: Lane) -> None:
        if lane.thread is None:
            lane.thread = threading.Thread(target=self._work, args=(lane,), name=lane.purpose, daemon=True)
            lane.thread.start()

    def _depends_on(self, batch: Batch) -> tuple[int, list[Copy]]:
        if batch.run.kind is Kind.ABORT:  # at once, since an earlier writer may be waiting for its locks
            return 0, []
        with self._changed:
            earlier = list(self._open_turns)
        after = next((turn + 1 for turn, footprint in reversed(earlier) if meet(footprint, batch.footprint)), 0)
        return after, head_start(batch, [footprint for _, footprint in earlier]) if after else []

    def _lane_for(self, run: Run, follows_last: bool) -> Lane:
        if run.writer is not None:
            return self.lanes[len(self._ordinary) + run.writer]
        if run.kind is not Kind.BLOCK or follows_last:
            return self._ordinary[0]
        return min(self._ordinary, key=lambda lane: len(lane.jobs))

    def _wait(self, condition: Callable[[], object]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._stop.is_set() or condition())
        if self._stop.is_set():
            raise Interrupted("stopped")

    def _connect(self, lane: Lane) -> Writer:
        try:
            return Writer(self._destination, lane.purpose, self._stop)
        except (PrerequisiteError, UnreachableError) as error:  # such as no free origin or connection
            run = lane.jobs[0].batch.run if lane.jobs else None
            if run and run.kind is Kind.FRAGMENT and run.writer is not None:  # a held transaction's early start
                raise RestartNeeded(f"{error} Going on without that writer.", frozenset({run.xid})) from None
            if not any(other.thread for other in self._ordinary[1:]):
                raise
            raise RestartNeeded(f"{error} Going on with one writer.", several_writers=False) from None

    def _work(self, lane: Lane) -> None:
        try:
            lane.writer = self._connect(lane)
            while True:
                self._wait(lambda: lane.jobs and (lane.jobs[0].ahead or self._turns_done >= lane.jobs[0].after))
                self._take_next(lane, lane.writer)
        except Interrupted:
            pass
        except BaseException as error:
            if isinstance(error, RefusedError) and not error.lsn:  # it may yet abort, and has no LSN to report
                error = RestartNeeded(f"The target refuses the streamed transaction {lane.xid}.", frozenset({lane.xid}))
            elif isinstance(error, RefusedError):
                error.xid = lane.jobs[0].batch.run.xid
            elif isinstance(error, OutOfMemory) and lane.xid:  # once spilled, it takes no locks for its savepoints
                error = RestartNeeded(f"The target says: {describe(error)}.", frozenset({lane.xid}))
            elif isinstance(error, OutOfMemory):
                error = TransientError(f"The target says: {describe(error)}. {error.diag.message_hint or ''}".strip())
            self._fail(error)
        finally:
            if lane.writer:
                lane.writer.connection.close()

    def _take_next(self, lane: Lane, writer: Writer) -> None:
        job = lane.jobs[0]
        run = job.batch.run
        lane.xid = run.xid if run.writer is not None else 0
        with self._changed:
            self._counts.update(() if run.ending else run.counts)
        if run.kind is Kind.BLOCK:
            self._commit_block(writer, job)
        else:
            self._carry_out(writer, job)
        with self._changed:
            lane.jobs.popleft()
            lane.load -= weight(run)
            if job.turn is not None:
                self._turns_done += 1
                self._open_turns.popleft()
            self._changed.notify_all()
        job.done()

    def _carry_out(self, writer: Writer, job: _Job) -> None:
        run = job.batch.run
        if run.kind is Kind.ABORT:
            writer.rollback_to(run.rollback_to) if run.rollback_to else writer.rollback()
        elif run.payload:
            writer.apply(job.batch, self.after_section)
        if job.turn is not None:
            self._await_turn(job)
        if run.ending:
            self._end(writer, run, run.ending)

    def _await_turn(self, job: _Job) -> None:
        self._wait(lambda: self._turns_done == job.turn)

    def _commit_block(self, writer: Writer, job: _Job) -> None:
        run = job.batch.run
        assert run.ending
        try:
            if slices.gains_from_sets(job.batch) and self._try_block(writer, job):
                self._await_turn(job)
                self._commit(writer, run, run.ending, run.transactions)
                return
        except OutOfMemory:
            writer.rollback()
            if not run.payload:
                raise
        self._await_turn(job)
        self._commit_in_slices(writer, run, lambda: len(run.payload) if run.reordered else self._slice.size)

    def _try_block(self, writer: Writer, job: _Job) -> bool:
        alone = self._turns_done == job.turn
        if writer.try_block(job.batch, job.ahead, lambda: self._wait(lambda: self._turns_done >= job.after)):
            return True
        self._await_turn(job)
        return not alone and writer.try_block(job.batch)

    def _commit_in_slices(self, writer: Writer, run: Run, size: Callable[[], int]) -> None:
        done = 0
        while done < len(run.payload):
            started, part = time.monotonic(), slices.cut(run, done, size())
            self._commit_slice(writer, part)
            self._slice.note(len(part.payload), time.monotonic() - started)
            done += len(part.payload)

    def _commit_slice(self, writer: Writer, run: Run) -> None:
        assert run.ending
        try:
            if not writer.try_block(slices.in_order(run)):
                self._replay_block(writer, run)
            self._commit(writer, run, run.ending, run.transactions)
        except OutOfMemory:  # transactions that each fit in the target's lock table can overflow it together
            writer.rollback()
            if run.transactions <= 1:
                raise
            _require_order(run)
            self._commit_in_slices(writer, run, lambda: slices.half(run))

    def _replay_block(self, writer: Writer, run: Run) -> None:
        try:
            writer.replay(run, 0, len(run.payload))
        except RefusedError as refused:
            writer.rollback()
            _require_order(run)
            self._commit_before(writer, run, refused.lsn)
            raise
        writer.changes = count_changes(run.payload)

    def _commit_before(self, writer: Writer, run: Run, lsn: int) -> None:
        """Commit the block's transactions that come before the refused one."""
        last, end, transactions = None, 0, 0
        for at, frame in read_frames(run.payload, run.tables):
            if isinstance(frame, Commit) and frame.lsn < lsn:
                last, end, transactions = frame, at, transactions + 1
        if last:
            writer.replay(run, 0, end)
            writer.changes = count_changes(run.payload[:end])
            self._commit(writer, run, last, transactions)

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
        marking = run.marking if run.marking and ending == run.ending else Marking(ending.end_lsn, (), ())
        marking = marking._replace(position=max(self.position, marking.position))
        writer.commit(self.position, marking, ending, transactions, counts + Counter(run.counts))
        self.position = marking.position
