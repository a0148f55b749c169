"""Words conflicts for the log. Of each kind in each table, a few a minute are given in full, and the rest counted."""

from __future__ import annotations

import atexit
import json
import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Sequence
from typing import NamedTuple

log = logging.getLogger(__name__)
SHOWN_IN_FULL = 10  # in any `_PERIOD_S`
_PERIOD_S = 60
_SUMMARY_DELAY_S = 10
_SHOWN_CHARACTERS = 64


class Topic(NamedTuple):
    table: str
    conflict: str
    action: str


_lock = threading.Lock()
_shown_at: dict[Topic, deque[float]] = {}
_unshown: Counter[Topic] = Counter()


def shown(row: str) -> str:
    """A row in JSON, for the log: on one line, with long values cut off."""
    cells = []
    for name, value in json.loads(row, parse_float=str, parse_int=str).items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        start = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text[:_SHOWN_CHARACTERS])
        cells.append(f"{name}={start}{'...' * (len(text) > _SHOWN_CHARACTERS)}")
    return f"({', '.join(cells)})"


def report(conflict: str, table: str, key: str, local_rows: Sequence[str], remote: str | None, cause: str = "") -> str:
    text = f"Conflict {conflict} in {table} at key {shown(key)}."
    text += f" The target says: {cause}." if cause and not local_rows else ""
    text += "".join(f" Local row: {shown(row)}." for row in local_rows)
    return text + (f" Remote row: {shown(remote)}." if remote else "")


def add(topic: Topic, count: int, examples: Sequence[tuple[str, str]]) -> None:
    """Take `count` conflicts that were resolved. `examples` has the report and the finish LSN of the first ones."""
    with _lock:
        times, now = _shown_at.setdefault(topic, deque(maxlen=SHOWN_IN_FULL)), time.monotonic()
        for text, lsn in examples:
            if len(times) < SHOWN_IN_FULL or now - times[0] > _PERIOD_S:
                log.warning("%s Finish LSN: %s. Action: %s.", text, lsn, topic.action)
                times.append(now)
                count -= 1
        if count and not _unshown:
            timer = threading.Timer(_SUMMARY_DELAY_S, _summarize)
            timer.daemon = True
            timer.start()
        _unshown.update({topic: count} if count else {})


@atexit.register
def _summarize() -> None:
    with _lock:
        for (table, conflict, action), count in _unshown.items():
            log.warning("%d more %s in %s. Action: %s. See walbeam.conflicts.", count, conflict, table, action)
        _unshown.clear()
