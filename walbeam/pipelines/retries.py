"""When to try again after a failure. The same delays hold for a connection, a stream, a copy and an index build."""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Hashable

from walbeam.io.postgres.connections import describe

log = logging.getLogger("walbeam")

_FIRST_DELAY_S = 0.5


class Retries:
    """Counts the failures in a row of some subjects, such as tables. Each failure doubles the subject's delay."""

    def __init__(self, longest_delay_s: float = 30.0) -> None:
        self._longest_delay_s = longest_delay_s
        self._failures: Counter[Hashable] = Counter()
        self._due: dict[Hashable, float] = {}

    def note_failure(self, error: BaseException, *subjects: Hashable) -> float:
        """Log the error, and give the delay."""
        self._failures.update(subjects)
        failures = max(self._failures[subject] for subject in subjects)
        delay = min(_FIRST_DELAY_S * 2.0 ** min(failures - 1, 10), self._longest_delay_s)
        self._due.update(dict.fromkeys(subjects, time.monotonic() + delay))
        text = describe(error)
        log.error("%s\nTrying again in %.1f s.", text[:1].upper() + text[1:], delay)
        return delay

    def failures(self, subject: Hashable) -> int:
        return self._failures[subject]

    def forget(self, subject: Hashable) -> None:
        self._failures.pop(subject, None)
        self._due.pop(subject, None)

    def is_due(self, subject: Hashable) -> bool:
        return time.monotonic() >= self._due.get(subject, 0.0)
