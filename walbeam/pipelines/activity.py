"""Tells what a running subscription is doing: in the store for `status`, in the log, and as a progress bar."""

from __future__ import annotations

import logging
import os
import socket
import time
from typing import Any

from rich import progress
from rich.text import Text

from walbeam.io import spill
from walbeam.io.store import StoredTable, TableState
from walbeam.pipelines.context import Context
from walbeam.pipelines.replicate import Follower
from walbeam.terminal import console

log = logging.getLogger(__name__)
_STORE_INTERVAL_S = 1.0
_LOG_INTERVAL_S = 15.0


class _Rate(progress.ProgressColumn):
    def render(self, task: progress.Task) -> Text:
        return Text(f"{task.speed or 0:,.0f} rows/s")


class Activity:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._stored: dict[str, Any] = {}
        self._stored_at = 0.0
        self._logged_at = time.monotonic()
        self._waits: set[str] = set()
        self._bar: progress.Progress | None = None
        self._copies: dict[int, tuple[int, int]] = {}  # rows done and expected

    def report(self, followers: list[Follower], unsettled: list[StoredTable]) -> None:
        self._show_copies(unsettled)
        waits = [wait for follower in followers for wait in follower.waits]
        for wait in set(waits) - self._waits:
            log.warning("The %s.", wait)
        self._waits = set(waits)
        if time.monotonic() - self._stored_at < _STORE_INTERVAL_S:
            return
        streams = [follower.stream for follower in followers]
        open_streams = sum(len(stream.router.open) for stream in streams)
        facts = {
            "process": f"{socket.gethostname()}:{os.getpid()}",
            "streaming": streams[0].plan.streaming if streams else None,
            "binary": streams[0].binary if streams else None,
            "writers": [
                {"name": lane.purpose, "pid": lane.writer.pid, "xid": lane.xid or None}
                for stream in streams
                for lane in stream.applier.lanes
                if lane.writer
            ],
            "open_streams": open_streams,
            "spill_bytes": sum(spill.files_matching(f"{self._context.spill_folder}/").values()) if open_streams else 0,
            "waits": waits,
        }
        self._stored_at = time.monotonic()
        if facts != self._stored:
            self._context.store.update(activity=facts)
            self._stored = facts

    def close(self) -> None:
        self._show_copies([])
        self._context.store.update(activity={})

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
        self._bar.update(task.id, completed=done, total=total)
        if not console.is_terminal and time.monotonic() - self._logged_at > _LOG_INTERVAL_S:
            self._logged_at = time.monotonic()
            left = f", {task.time_remaining:,.0f} s left" if task.time_remaining else ""
            log.info("%s", f"Copied {done:,} of about {total:,} rows ({task.speed or 0:,.0f} rows/s{left}).")
