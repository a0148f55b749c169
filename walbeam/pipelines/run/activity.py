"""Tells what a running subscription is doing: in the store for `status`, in the log, and as a progress bar."""

from __future__ import annotations

import logging
import os
import socket
import time
from collections import deque
from typing import Any

from rich import progress
from rich.text import Text

from walbeam.io import spill
from walbeam.io.source import slots
from walbeam.io.state.store import StoredTable, TableState, sync_slot_name
from walbeam.pipelines.context import Context
from walbeam.pipelines.follow.follower import Follower
from walbeam.pipelines.sync.drift_watch import DriftWatch
from walbeam.terminal import console

log = logging.getLogger(__name__)
_STORE_INTERVAL_S = 1.0
_LOG_INTERVAL_S = 15.0
_RATE_SAMPLES = 5
_LAG_SAMPLES = 3600


class _Rate(progress.ProgressColumn):
    def render(self, task: progress.Task) -> Text:
        return Text(f"{task.speed or 0:,.0f} rows/s")


class _Pace:
    """How fast the target moves, and how far behind it is.

    The age of the last commit would take a quiet publisher for a lag. So this notes where the publisher's log ends once
    a second, and the target is complete as of the newest note that it has reached.
    """

    def __init__(self, context: Context) -> None:
        self.complete_at: float | None = context.stored.activity.get("complete_at")
        self._context = context
        self._log_ends: deque[tuple[float, int]] = deque(maxlen=_LAG_SAMPLES)
        self._changes: deque[tuple[float, int]] = deque(maxlen=_RATE_SAMPLES)

    def measure(self) -> dict[str, Any]:
        store = self._context.store
        now, applied, caught_up = time.time(), store.progress(), store.progress(sync_slot_name(store.name))
        self._log_ends.append((now, slots.current_lsn(self._context.source)))
        while applied and self._log_ends and self._log_ends[0][1] <= applied.lsn:
            self.complete_at = self._log_ends.popleft()[0]
        self._changes.append((time.monotonic(), sum(row.changes for row in (applied, caught_up) if row)))
        (start, before), (end, after) = self._changes[0], self._changes[-1]
        keeps_up = len(self._log_ends) <= 1 and now - (self.complete_at or 0) < 2 * _STORE_INTERVAL_S
        return {
            "changes_per_second": round(max(0, after - before) / (end - start)) if end > start else 0,
            "keeps_up": keeps_up,
            "complete_at": None if keeps_up else self.complete_at,  # so that an idle run stores nothing
        }


class Activity:
    def __init__(self, context: Context, drift: DriftWatch) -> None:
        self._context = context
        self._pace = _Pace(context)
        self._drift = drift
        self._stored: dict[str, Any] = {}
        self._stored_at = 0.0
        self._logged_at = time.monotonic()
        self._waits: set[str] = set()
        self._bar: progress.Progress | None = None
        self._copies: dict[int, tuple[int, int]] = {}  # rows done and expected

    def report(self, followers: list[Follower], unsettled: list[StoredTable], is_failing: bool) -> None:
        self._show_copies(unsettled)
        waits = [wait for follower in followers for wait in follower.waits]
        for wait in set(waits) - self._waits:
            log.warning("The %s.", wait)
        self._waits = set(waits)
        if time.monotonic() - self._stored_at < _STORE_INTERVAL_S:
            return
        name, streams = self._context.stored.name, [follower.stream for follower in followers]
        open_streams = sum(len(stream.transactions.open_xids()) for stream in streams)
        facts = {
            "process": f"{socket.gethostname()}:{os.getpid()}",
            "streaming": streams[0].plan.streaming if streams else None,
            "writers": [
                {
                    "name": "catch-up " * (stream.plan.slot != name) + writer.purpose,
                    "pid": writer.pid,
                    "xid": writer.xid or None,
                }
                for stream in streams
                for writer in stream.applier.writers()
            ],
            "open_streams": open_streams,
            "spill_bytes": sum(spill.files_matching(f"{self._context.spill_folder}/").values()) if open_streams else 0,
            "waits": waits,
            "failing": is_failing,
            "to_follow": self._drift.to_follow,
            "copied_rows_per_second": round(self._bar.tasks[0].speed or 0) if self._bar else 0,
            **self._pace.measure(),
        }
        self._stored_at = time.monotonic()
        if facts != self._stored:
            self._context.store.update(activity=facts)
            self._stored = facts

    def close(self) -> None:
        self._show_copies([])
        self._context.store.update(activity={"complete_at": self._pace.complete_at, "to_follow": self._drift.to_follow})

    def _show_copies(self, unsettled: list[StoredTable]) -> None:
        copying = {row.source_oid: row for row in unsettled if row.state == TableState.COPYING}
        if not copying:
            if self._bar:
                self._bar.stop()
            self._bar, self._copies, self._logged_at = None, {}, time.monotonic()
            return
        self._copies = {oid: (total, total) for oid, (_, total) in self._copies.items()}
        self._copies |= {
            oid: (row.copied_rows, max(row.copied_rows, row.expected_rows)) for oid, row in copying.items()
        }
        done, total = map(sum, zip(*self._copies.values(), strict=True))
        if self._bar is None:
            rows = progress.TextColumn("{task.completed:,} of about {task.total:,} rows")
            columns = ("Copying", progress.BarColumn(), rows, _Rate(), progress.TimeRemainingColumn())
            self._bar = progress.Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
            self._bar.add_task("", total=total)
            self._bar.start()
        (task,) = self._bar.tasks
        self._bar.update(task.id, completed=min(done, task.completed), total=total)  # a failed copy starts again
        self._bar.advance(task.id, done - task.completed)  # rows come in bursts, and this has the rate see the pauses
        if not console.is_terminal and time.monotonic() - self._logged_at > _LOG_INTERVAL_S:
            self._logged_at = time.monotonic()
            left = f", {task.time_remaining:,.0f} s left" if task.time_remaining else ""
            log.info("%s", f"Copied {done:,} of about {total:,} rows ({task.speed or 0:,.0f} rows/s{left}).")
