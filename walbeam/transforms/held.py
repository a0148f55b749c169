"""What Dispatch does with the runs of one streamed transaction. Knows nothing of Beam but the shape of its bags."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Generic, Protocol, TypeVar

from walbeam.io import spill
from walbeam.protocol.cutter import RUN_SIZE
from walbeam.protocol.runs import HeldSegment, Kind, Run, SavepointId

Item = TypeVar("Item", "Savepoints", HeldSegment)
_DRAINING_STEPS = 256


class Action(Enum):
    PASS = auto()  # ordinary transactions touch no state
    FORWARD = auto()  # send the segment to its writer now
    HOLD = auto()  # buffer it, and spill past the memory limit
    DRAIN = auto()  # hold it, and send on the oldest pieces
    CUT = auto()  # undo a subtransaction
    DISCARD = auto()  # undo the whole transaction
    RELEASE = auto()  # send on all that is held, then the commit


def choose_action(run: Run) -> Action:
    match run.kind:
        case Kind.SEGMENT:
            return Action.DRAIN if run.drains else Action.HOLD if run.hold else Action.FORWARD
        case Kind.ABORT:
            return Action.CUT if run.subxids else Action.DISCARD
        case Kind.FINISH:
            return Action.RELEASE
    return Action.PASS


class Bag(Protocol[Item]):
    def read(self) -> Iterable[Item]: ...
    def add(self, value: Item) -> None: ...
    def clear(self) -> None: ...


class Stack(Generic[Item]):
    """A list in a bag. Appending does not read the bag, so a long transaction does not make each segment slower."""

    def __init__(self, bag: Bag[Item]) -> None:
        self._bag: Bag[Item] = bag
        self._items: list[Item] = []
        self._loaded = False

    def append(self, item: Item) -> None:
        self._items.append(item)

    def load(self) -> list[Item]:
        """The list itself, to change at will. It is sorted here, since a bag keeps no order."""
        if not self._loaded:
            self._items[:0] = sorted(self._bag.read(), key=lambda item: item.sequence)
            self._loaded = True
        return self._items

    def take(self) -> list[Item]:
        items, self._items = self.load(), []
        return items

    def save(self) -> None:
        if self._loaded:
            self._bag.clear()
        for item in self._items:
            self._bag.add(item)


@dataclass(frozen=True)
class Savepoints:
    """The subtransactions that one segment enters, four bytes each."""

    sequence: int
    subxids: bytes


@dataclass
class Route:
    following: int = 0  # the ordinal of the next run
    buffered: int = 0
    held_from: int | None = None  # the first run that did not go to the writer


class HeldTransaction:
    def __init__(
        self, route: Route, marks: Bag[Savepoints], buffer: Bag[HeldSegment], files: Bag[HeldSegment], spill_prefix: str
    ) -> None:
        self.route = route
        self._marks, self._buffer, self._files = Stack(marks), Stack(buffer), Stack(files)
        self._spill_prefix = spill_prefix
        self._first_marks: dict[bytes, SavepointId] | None = None  # built at the first abort

    def take(self, run: Run) -> Run:
        """Give what goes on under the run's number."""
        self.route.following += 1
        placeholder = Run(run.sequence, Kind.PLACEHOLDER, xid=run.xid, counts=run.counts)
        match choose_action(run):
            case Action.FORWARD:
                self._note_marks(run)
                return run
            case Action.HOLD:
                self._note_marks(run)
                self._hold(run)
                return placeholder
            case Action.DRAIN:
                self._hold(run)
                pieces = self._take_oldest()
                return replace(run, payload=b"", tables={}, pieces=tuple(pieces), obsolete=_paths(pieces))
            case Action.CUT:
                mark = self._cut_marks(run.subxids)
                if mark is None:  # its changes were filtered out, or are undone already
                    return placeholder
                obsolete = self._cut_pieces(mark)
                if self.route.held_from is not None and mark.sequence >= self.route.held_from:
                    return replace(placeholder, obsolete=obsolete)
                return replace(run, rollback_to=mark, obsolete=obsolete)
            case Action.DISCARD:
                return replace(placeholder if run.writer is None else run, obsolete=_paths(self._release()))
        pieces = self._release()
        return replace(run, pieces=() if run.skipped else tuple(pieces), obsolete=_paths(pieces))

    def save(self, last: Run) -> None:
        self._spill_past(last.memory_limit, last.xid)
        for stack in (self._marks, self._buffer, self._files):
            stack.save()

    def _note_marks(self, run: Run) -> None:
        if run.subxids:
            self._marks.append(Savepoints(run.sequence, run.subxids))
            self._index(Savepoints(run.sequence, run.subxids))

    def _index(self, marks: Savepoints) -> None:
        if self._first_marks is not None:
            for at in range(0, len(marks.subxids), 4):
                self._first_marks.setdefault(marks.subxids[at : at + 4], SavepointId(marks.sequence, at // 4))

    def _hold(self, run: Run) -> None:
        if self.route.held_from is None:
            self.route.held_from = run.sequence
        self._buffer.append(HeldSegment(run.sequence, run.tables, run.payload))
        self.route.buffered += len(run.payload)
        self._spill_past(max(run.memory_limit, RUN_SIZE), run.xid)  # small segments of one epoch share a file

    def _spill_past(self, limit: int, xid: int) -> None:
        if self.route.buffered > limit:
            pieces = self._buffer.take()
            for piece in spill.write(self._spill_prefix, xid, pieces) if pieces else []:
                self._files.append(piece)
            self.route.buffered = 0

    def _cut_marks(self, subxid: bytes) -> SavepointId | None:
        """Find where a subtransaction starts, and forget all marks from there on."""
        all_marks = self._marks.load()
        if self._first_marks is None:
            self._first_marks = {}
            for marks in all_marks:
                self._index(marks)
        first_marks = self._first_marks
        mark = first_marks.get(subxid)
        if mark:
            while first_marks and next(reversed(first_marks.values())) >= mark:
                first_marks.popitem()
            while all_marks[-1].sequence > mark.sequence:
                all_marks.pop()
            all_marks[-1] = Savepoints(mark.sequence, all_marks[-1].subxids[: 4 * mark.ordinal])
        return mark

    def _cut_pieces(self, mark: SavepointId) -> tuple[str, ...]:
        """Files never change: a cut only changes the references. Give the files that none refers to any more."""
        dropped = []
        for pieces in (self._buffer.load(), self._files.load()):
            while pieces and pieces[-1].sequence > mark.sequence:
                dropped.append(pieces.pop())
            if pieces and pieces[-1].sequence == mark.sequence:
                pieces[-1] = replace(pieces[-1], cut=mark.ordinal)
        self.route.buffered -= sum(len(piece.payload) for piece in dropped)
        in_use = _paths(self._files.load()[-1:])
        return tuple(path for path in _paths(dropped) if path not in in_use)

    def _take_oldest(self) -> list[HeldSegment]:
        """Whole files, and more of a long list, since each time reads all of it."""
        files = self._files.load()
        if not files:
            self.route.buffered = 0
            return self._buffer.take()
        paths = set(_paths(files[: 1 + len(files) // _DRAINING_STEPS]))
        oldest = [piece for piece in files if piece.path in paths]
        del files[: len(oldest)]
        return oldest

    def _release(self) -> list[HeldSegment]:
        self.route = Route()
        self._marks.take()
        self._first_marks = None
        return self._files.take() + self._buffer.take()


def _paths(pieces: Iterable[HeldSegment]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(piece.path for piece in pieces if piece.path))
