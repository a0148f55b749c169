"""Keeps the main slot's stream running, and starts it again when it fails or its circumstances change.

Only a failure rolls anything back. For a routine change the stream is *ended*: it reads up to a commit, and applies all
that it has read.
"""

from __future__ import annotations

import logging
import time
from typing import NamedTuple

from walbeam.errors import Feature, RefusedError, RestartNeeded
from walbeam.io.source import slots
from walbeam.io.source.reader import Halt
from walbeam.io.state.store import IN_MAIN_STREAM, StoredTable, TableState
from walbeam.options import Streaming, parse_streaming
from walbeam.pipelines.context import Context
from walbeam.pipelines.follow.advice import with_advice
from walbeam.pipelines.follow.follower import Follower, Restarts
from walbeam.pipelines.retries import Retries
from walbeam.protocol.lsn import format_lsn

log = logging.getLogger(__name__)
_RESTRICTION_S = 600.0  # then these get another try
_PASSING = {Feature.STREAMING, Feature.SEVERAL_WRITERS, Feature.SQL_DECODING, Feature.MERGED_PREPARES}


class _Circumstances(NamedTuple):
    """What a stream cannot change once it has started."""

    streaming: Streaming
    two_phase: bool
    without: frozenset[Feature | int]


class MainStream:
    def __init__(self, context: Context) -> None:
        self.follower: Follower | None = None
        self.two_phase = slots.check_slot(context.source, context.stored.name, context.store.position()).two_phase
        self._context = context
        self._restarts = Restarts()
        self._restricted_at = 0.0
        self._ending: Halt | None = None  # asked for, but it waits for the streamed transactions that have a writer
        self._end = Halt()
        self._circumstances: _Circumstances | None = None
        self._rolled_back: set[int] = set()  # prepared transactions that the next stream passes over
        self._retries = Retries()
        self._tried_skip: int | None = None
        self._failed_at: int | None = context.store.position() if context.stored.last_error else None

    @property
    def position(self) -> int:
        return self.follower.stream.position if self.follower else self._context.store.position()

    @property
    def is_failing(self) -> bool:
        """Whether it has failed, or restarted twice, and has not moved on since."""
        return self._retries.failures(self) > 0

    def end_at(self, lsn: int = 0, when_clear: bool = False) -> None:
        """Have the stream end at the first commit boundary from `lsn` on, or one that no prepared transaction spans."""
        if self.follower:
            asked = self._ending or Halt()
            self._ending = asked._replace(clear_from=lsn) if when_clear else asked._replace(lsn=min(lsn, asked.lsn))

    def stop(self) -> None:
        """End the stream now, and roll back what it has not committed."""
        follower, self.follower, self._ending, self._end = self.follower, None, None, Halt()
        if follower:
            follower.close()

    def attend(self, unsettled: list[StoredTable]) -> bool:
        """Look after a running stream. Tell whether it has reached its halt."""
        follower = self.follower
        if follower is None:
            return False
        stream, stored = follower.stream, self._context.stored
        ended = follower.ended
        self._note_progress(follower, unsettled)
        if ended:
            self.stop()
            if follower.error:
                self._recover(follower.error)
            return follower.error is None
        moving = stream.position > stream.plan.position and stream.backlog.idle
        if moving and time.monotonic() - self._restricted_at > _RESTRICTION_S:
            self._restarts.without -= _PASSING
        earlier = stream.plan.stored
        if stored.skip_lsn not in (None, earlier.skip_lsn) or stored.publications != earlier.publications:
            self.stop()  # what it has read ahead may already be wrong
            return False
        if self._wanted(unsettled) != self._circumstances or stream.is_outrun(self._context.source):
            self.end_at()
        stream.transactions.wait_for_commits(bool(unsettled or stored.skip_lsn or self._ending))
        follower.watch()
        return False

    def is_due(self) -> bool:
        stored = self._context.stored
        skips_refusal = stored.skip_lsn is not None and stored.skip_lsn != self._tried_skip
        return self.follower is None and (skips_refusal or self._retries.is_due(self))

    def start(self, unsettled: list[StoredTable], until: int, pause_lsn: int) -> None:
        context, store = self._context, self._context.store
        circumstances, position = self._wanted(unsettled), store.position()
        plan = context.stream_plan(
            context.stored.name,
            position,
            (table for table in store.tables() if table.state in IN_MAIN_STREAM),
            streaming=circumstances.streaming,
            two_phase=circumstances.two_phase,
            prepared=frozenset(store.prepared_gids().keys() | self._rolled_back),
            marked=frozenset(store.marked_xids()),
            without=circumstances.without,
        )
        self.follower = Follower(context, plan, f"walbeam {context.stored.name}")
        self._rolled_back = set()
        stream = self.follower.stream
        stream.transactions.wait_for_commits(bool(unsettled or context.stored.skip_lsn))
        self.halt_at(until, pause_lsn)
        self.follower.watch()
        self.follower.start()
        level = logging.DEBUG if self._circumstances and self._circumstances[:2] == circumstances[:2] else logging.INFO
        form = "binary" if stream.binary else "text"
        log.log(level, "Following from %s (streaming %s, %s format).", format_lsn(position), plan.streaming, form)
        self._circumstances, self.two_phase, self._tried_skip = circumstances, plan.two_phase, context.stored.skip_lsn

    def halt_at(self, until: int, pause_lsn: int) -> None:
        """The stream ends at `until`, and waits at `pause_lsn` for as long as that is asked for."""
        if self.follower:
            stream = self.follower.stream
            if self._ending and not stream.transactions.any_has_writer():
                self._end = self._ending
            end = min(until, self._end.lsn)
            stream.halt_at(Halt(min(end, pause_lsn), end <= pause_lsn, self._end.clear_from))

    def _wanted(self, unsettled: list[StoredTable]) -> _Circumstances:
        stored, options = self._context.stored, self._context.options
        mode = options.streaming.or_more_cautious(
            None if stored.streaming == "default" else parse_streaming(stored.streaming)
        )
        # A table that is ahead of the stream takes only some transactions, and a streamed one has no position yet.
        if Feature.STREAMING in self._restarts.without or any(table.state == TableState.SYNCED for table in unsettled):
            mode = Streaming.OFF
        return _Circumstances(mode, self.two_phase or (stored.two_phase and not unsettled), self._restarts.without)

    def _note_progress(self, follower: Follower, unsettled: list[StoredTable]) -> None:
        store, stored, stream = self._context.store, self._context.stored, follower.stream
        if self._failed_at is not None and stream.position > self._failed_at:
            self._failed_at = None
            self._retries.forget(self)
            store.update(last_error=None, last_error_at=None, refused_lsn=None)
        skip_lsn = stored.skip_lsn
        if skip_lsn is None or skip_lsn != stream.plan.stored.skip_lsn:
            return
        if stream.position <= max(skip_lsn, stream.plan.position):
            return
        if stream.cutter.scanner.has_skipped:
            log.warning("Skipped the transaction that finishes at %s.", format_lsn(skip_lsn))
        elif any(table.start_lsn and table.start_lsn <= skip_lsn for table in unsettled):
            return  # it may be meant for a catch-up
        elif skip_lsn >= stream.plan.position:
            log.warning("No transaction finishes at %s, so none was skipped.", format_lsn(skip_lsn))
        else:
            log.warning("The stream had already passed %s, so the skip is dropped.", format_lsn(skip_lsn))
        store.clear_skip(skip_lsn)

    def _recover(self, error: BaseException) -> None:
        context = self._context
        if isinstance(error, RestartNeeded):
            self._restricted_at = time.monotonic()
            if failure := self._restarts.note(error, self.position):
                self._note_failure(failure)
            return
        # Of a prepared transaction that it has since rolled back, the publisher may send only a part.
        if isinstance(error, RefusedError) and error.xid and slots.fate_of(context.source, error.xid) == "aborted":
            log.info("Passing over the prepared transaction %d, which the publisher has rolled back.", error.xid)
            self._rolled_back.add(error.xid)
            return
        self._restarts.without -= {Feature.STREAMING}
        if isinstance(error, RefusedError):
            context.store.count(error.conflict or "apply_error")
            context.store.update(refused_lsn=error.lsn or None)
        error = with_advice(context, error)
        if not context.may_retry(error):
            raise error
        self._note_failure(error)

    def _note_failure(self, error: BaseException) -> None:
        self._failed_at = self.position
        self._context.store.note_error(error)
        self._retries.note_failure(error, self)
