"""Carries out the routes of one streamed transaction's runs. Knows nothing of Beam but the shape of its bags."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import replace
from typing import Protocol

import numpy as np

from walbeam.io import spill
from walbeam.protocol.runs import RELEASE_SIZE, RUN_SIZE, HeldSegment, Kind, Run, SavepointId
from walbeam.transforms.routing import Action, Progress, choose_route, memory_limit


def ages(subxids: bytes, xid: int) -> np.ndarray:
    """How many xids after its top transaction each subtransaction began, which also holds across a wraparound.

    When a subtransaction aborts, every change is void from the first one of that age or more: those were all made
    within the savepoint that is being rolled back. So one number for each segment tells where an abort cuts.
    """
    return np.frombuffer(subxids, ">u4").astype(np.uint32) - np.uint32(xid)


class Bag(Protocol):
    def read(self) -> Iterable[list[HeldSegment]]: ...

    def add(self, value: list[HeldSegment]) -> None: ...

    def clear(self) -> None: ...


class SegmentList:
    """A list in a bag. Appending does not read the bag, so a long transaction does not make each segment slower."""

    def __init__(self, bag: Bag) -> None:
        self._bag = bag
        self._segments: list[HeldSegment] = []
        self._loaded = False

    def extend(self, segments: Iterable[HeldSegment]) -> None:
        self._segments += segments

    def load(self) -> list[HeldSegment]:
        """The list itself, to change at will. It is sorted here, since a bag keeps no order."""
        if not self._loaded:
            stored = (segment for saved in self._bag.read() for segment in saved)
            self._segments[:0] = sorted(stored, key=lambda segment: segment.sequence)
            self._loaded = True
        return self._segments

    def take(self, size: float = float("inf")) -> list[HeldSegment]:
        """Remove the oldest segments, until they have this size and end with a whole file."""
        segments, count = self.load(), 0
        while count < len(segments) and (size > 0 or "" != segments[count].path == segments[count - 1].path):
            size -= segments[count].size
            count += 1
        self._segments = segments[count:]
        return segments[:count]

    def save(self) -> None:
        if self._loaded:
            self._bag.clear()
        if self._segments:
            self._bag.add(self._segments)


class HeldTransaction:
    def __init__(self, progress: Progress, buffer: Bag, files: Bag, spill_prefix: str) -> None:
        self.progress = progress
        self._buffer, self._files = SegmentList(buffer), SegmentList(files)
        self._spill_prefix = spill_prefix

    def take(self, run: Run) -> Run:
        """Give what goes on under the run's number."""
        progress = self.progress
        action, progress.writer = choose_route(run, progress)
        route_counter = "nstream_file" if progress.writer is None else "nstream_writer"
        counts = run.counts if progress.runs else (*run.counts, route_counter)
        progress.runs += 1
        progress.savepoints += len(run.subxids) // 4 if run.kind is Kind.SEGMENT else 0
        run = replace(run, writer=progress.writer, counts=counts)
        placeholder = Run(
            run.sequence, Kind.PLACEHOLDER, xid=run.xid, counts=counts, facts=run.facts, writer=run.writer
        )
        match action:
            case Action.FORWARD:
                for ordinal, age in enumerate(ages(run.subxids, run.xid).tolist()):
                    progress.forwarded.append((age, SavepointId(run.sequence, ordinal)))
                return run
            case Action.HOLD:
                self._hold(run)
                return placeholder
            case Action.DRAIN | Action.RELEASE:
                self._hold(run)
                oldest = self._take_oldest(RELEASE_SIZE)
                sent = replace(run, kind=Kind.RELEASE, payload=b"", tables={}, released=oldest, obsolete=_paths(oldest))
                return sent if oldest else placeholder
            case Action.ROLL_BACK:
                savepoint, obsolete = self._roll_back(int(ages(run.subxids, run.xid)[0]))
                return replace(run if savepoint else placeholder, rollback_to=savepoint, obsolete=obsolete)
        rest = self._take_oldest()
        self.progress = Progress()
        if action is Action.DISCARD:
            return replace(placeholder if run.writer is None else run, obsolete=_paths(rest))
        return replace(run, released=() if run.skipped else rest, obsolete=_paths(rest))

    def save(self) -> None:
        self._buffer.save()
        self._files.save()

    def spill_past(self, limit: int, xid: int) -> None:
        """Files are about as large as a run, so that they can be released a few at a time."""
        if self.progress.buffered > limit:
            while segments := self._buffer.take(RUN_SIZE):
                self._files.extend(spill.write(self._spill_prefix, xid, segments))
            self.progress.buffered = 0

    def _hold(self, run: Run) -> None:
        self.progress.has_held = True
        if run.payload:
            entered = ages(run.subxids, run.xid)
            self.progress.greatest_age = int(entered.max(initial=self.progress.greatest_age))
            facts = (len(run.payload), self.progress.greatest_age, run.payload, entered.tobytes())
            self._buffer.extend([HeldSegment(run.sequence, run.tables, *facts)])
            self.progress.buffered += len(run.payload)
            self.spill_past(max(memory_limit(run.facts), RUN_SIZE), run.xid)  # small segments of an epoch share a file

    def _take_oldest(self, size: float = float("inf")) -> tuple[HeldSegment, ...]:
        spilled = self._files.take(size)
        buffered = self._buffer.take(size - sum(segment.size for segment in spilled))
        self.progress.buffered -= sum(segment.size for segment in buffered)
        return (*spilled, *buffered)

    def _roll_back(self, age: int) -> tuple[SavepointId | None, tuple[str, ...]]:
        """Give the savepoint that the writer must go back to, if any, and the files that are no longer needed."""
        self.progress.greatest_age = min(self.progress.greatest_age, age - 1)
        forwarded = self.progress.forwarded
        if first := next((entry for entry in forwarded if entry[0] >= age), None):
            del forwarded[forwarded.index(first) :]
            return first[1], _paths(self._take_oldest())
        files, buffer = self._files.load(), self._buffer.load()
        dropped = _cut(files, age)
        dropped_from_memory = _cut(buffer, age) if dropped is None else self._buffer.take()
        self.progress.buffered -= sum(segment.size for segment in dropped_from_memory or ())
        return None, tuple(path for path in _paths(dropped or ()) if path != files[-1].path)


def _cut(segments: list[HeldSegment], age: int) -> list[HeldSegment] | None:
    """End the list where a subtransaction of this age or more begins. Give the segments after that, if it does.

    Files never change: only the references do.
    """
    place = bisect_left(segments, age, key=lambda segment: segment.greatest_age)
    if place == len(segments):
        return None
    dropped = segments[place + 1 :]
    segments[place:] = [segments[place]._replace(greatest_age=age - 1, void_from=age)]
    return dropped


def _paths(segments: Iterable[HeldSegment]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(segment.path for segment in segments if segment.path))
