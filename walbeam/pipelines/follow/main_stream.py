"""Keeps the main slot's stream running, and restarts it when it fails or its circumstances change."""

from __future__ import annotations

import logging
import time
from dataclasses import replace
from typing import NamedTuple

from walbeam.errors import RefusedError, RestartNeeded
from walbeam.io.source import slots
from walbeam.io.state.store import WITH_LEADER, StoredTable, TableState
from walbeam.io.stream import Restrictions
from walbeam.options import Streaming, parse_streaming
from walbeam.pipelines.context import Context, log_retry, retry_delay
from walbeam.pipelines.follow.follower import Follower
from walbeam.protocol.lsn import END_OF_LOG, format_lsn

log = logging.getLogger(__name__)
_CAUTION_S = 600.0  # then what a restart has ruled out gets another try


class _Circumstances(NamedTuple):
    """What a stream cannot change once it has started."""

    streaming: Streaming
    two_phase: bool
    publications: list[str]


class MainStream:
    def __init__(self, context: Context) -> None:
        self.follower: Follower | None = None
        self.two_phase = slots.check_slot(context.source, context.stored.name, context.store.position()).two_phase
        self._context = context
        self._restrictions = Restrictions()
        self._cautious_since = 0.0
        self._circumstances: _Circumstances | None = None
        self._rolled_back: set[int] = set()  # prepared transactions that the next stream passes over
        self._failures = 0
        self._retry_at = 0.0
        self._tried_skip: int | None = None
        self._failed_at: int | None = context.store.position() if context.stored.last_error else None

    @property
    def position(self) -> int:
        return self.follower.stream.position if self.follower else self._context.store.position()

    def stop(self) -> None:
        follower, self.follower = self.follower, None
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
        if moving and time.monotonic() - self._cautious_since > _CAUTION_S:
            self._restrictions = self._restrictions.relaxed()
        new_skip = stored.skip_lsn not in (None, stream.plan.stored.skip_lsn)
        if new_skip or self._wanted(unsettled) != self._circumstances or self._restrictions != stream.plan.restrictions:
            self.stop()
        elif stream.is_outrun(self._context.source):
            log.debug("The walsender has fallen behind. Restarting the stream.")
            self.stop()
        else:
            stream.router.must_spill = bool(unsettled or stored.skip_lsn)
            follower.watch()
        return False

    def is_due(self) -> bool:
        stored = self._context.stored
        skips_refusal = stored.skip_lsn is not None and stored.skip_lsn != self._tried_skip
        return self.follower is None and (skips_refusal or time.monotonic() >= self._retry_at)

    def start(self, unsettled: list[StoredTable], halt_lsn: int) -> None:
        context, store = self._context, self._context.store
        circumstances, position = self._wanted(unsettled), store.position()
        plan = context.stream_plan(
            context.stored.name,
            position,
            (table for table in store.tables() if table.state in WITH_LEADER),
            streaming=circumstances.streaming,
            two_phase=circumstances.two_phase,
            prepared=frozenset(store.prepared_gids().keys() | self._rolled_back),
            marked=frozenset(store.marked_xids()),
            restrictions=self._restrictions,
        )
        self.follower = Follower(context, plan, f"walbeam {context.stored.name}")
        self._rolled_back = set()
        stream = self.follower.stream
        stream.router.must_spill = bool(unsettled or context.stored.skip_lsn)
        stream.halt_at(halt_lsn)
        self.follower.start()
        level = logging.DEBUG if self._circumstances == circumstances else logging.INFO
        form = "binary" if stream.binary else "text"
        log.log(level, "Following from %s (streaming %s, %s format).", format_lsn(position), plan.streaming, form)
        self._circumstances, self.two_phase, self._tried_skip = circumstances, plan.two_phase, context.stored.skip_lsn

    def halt_at(self, lsn: int = END_OF_LOG) -> None:
        if self.follower:
            self.follower.stream.halt_at(lsn)

    def _wanted(self, unsettled: list[StoredTable]) -> _Circumstances:
        stored, options = self._context.stored, self._context.options
        mode = options.streaming.or_more_cautious(
            None if stored.streaming == "default" else parse_streaming(stored.streaming)
        )
        # A table that is ahead of the stream takes only some transactions, and a streamed one has no position yet.
        if not self._restrictions.streaming or any(table.state == TableState.SYNCED for table in unsettled):
            mode = Streaming.OFF
        return _Circumstances(mode, self.two_phase or (stored.two_phase and not unsettled), stored.publications)

    def _note_progress(self, follower: Follower, unsettled: list[StoredTable]) -> None:
        store, stored, stream = self._context.store, self._context.stored, follower.stream
        if self._failed_at is not None and stream.position > self._failed_at:
            self._failed_at, self._failures = None, 0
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
            log.info("%s Restarting the stream.", error)
            self._restrictions, self._cautious_since = self._restrictions.after(error), time.monotonic()
            return
        # Of a prepared transaction that it has since rolled back, the publisher may send only a part.
        if isinstance(error, RefusedError) and error.xid and slots.fate_of(context.source, error.xid) == "aborted":
            log.info("Passing over the prepared transaction %d, which the publisher has rolled back.", error.xid)
            self._rolled_back.add(error.xid)
            return
        self._restrictions = replace(self._restrictions, streaming=True)
        self._failed_at = self.position
        if isinstance(error, RefusedError):
            context.store.count(error.conflict or "apply_error")
            context.store.update(refused_lsn=error.lsn or None)
        if not context.may_retry(error):
            raise error
        self._failures += 1
        self._retry_at = time.monotonic() + retry_delay(self._failures)
        context.store.note_error(error)
        log_retry(error, retry_delay(self._failures))
