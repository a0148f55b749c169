"""User state and timers as plain data, which can travel with a task, and their adapters to Beam's operations."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from apache_beam.transforms import userstate
from apache_beam.utils.timestamp import MAX_TIMESTAMP, MIN_TIMESTAMP, Timestamp

# Times are microseconds.
START_OF_TIME: int = MIN_TIMESTAMP.micros
END_OF_TIME: int = MAX_TIMESTAMP.micros


class Key(NamedTuple):
    step: str
    encoded: bytes


class TimerId(NamedTuple):
    family: str
    tag: str
    window: bytes


class Timer(NamedTuple):
    fires_at: int
    holds_at: int
    in_event_time: bool
    pane: Any


class Clock(NamedTuple):
    """The time as a stateful step sees it during one bundle."""

    watermark: int
    wall: int

    def is_due(self, timer: Timer) -> bool:
        """Once the input has ended, no timer has anything to wait for."""
        now = self.watermark if timer.in_event_time else self.wall
        return timer.fires_at < now or self.watermark >= END_OF_TIME


@dataclass
class KeyState:
    """Each cell is a bag of encoded values, under its state's name and its encoded window."""

    cells: dict[tuple[str, bytes], list[bytes]] = field(default_factory=dict)
    timers: dict[TimerId, Timer] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.cells or self.timers)


class StateHandler:
    """Answers the operations' requests for state and side inputs from the current bundle."""

    def __init__(self, side_sources: dict[tuple[str, str], tuple[str, Any]]) -> None:
        """`side_sources` gives the collection and its windowed coder for each step and side input tag."""
        self._side_sources = side_sources
        self.load({}, {})

    def load(self, states: dict[Key, KeyState], side_inputs: dict[str, list[Any]]) -> None:
        self._states = states
        self._side_inputs = side_inputs
        self._side_indexes: dict[tuple[str, bool], dict[tuple[bytes, bytes], list[Any]]] = {}

    def blocking_get(self, state_key: Any, coder: Any) -> Iterable[Any]:
        kind = state_key.WhichOneof("type")
        if kind == "bag_user_state":
            cells, name = self._locate(state_key)
            return [coder.decode(value) for value in cells.get(name, ())]
        request = getattr(state_key, kind)
        by_key = kind == "multimap_side_input"
        index = self._side_index(*self._side_sources[request.transform_id, request.side_input_id], by_key)
        return index.get((request.window, request.key if by_key else b""), ())

    def extend(self, state_key: Any, coder: Any, values: Iterable[Any]) -> None:
        cells, name = self._locate(state_key)
        cells.setdefault(name, []).extend(map(coder.encode, values))

    def clear(self, state_key: Any) -> None:
        cells, name = self._locate(state_key)
        cells.pop(name, None)

    def _locate(self, state_key: Any) -> tuple[dict[tuple[str, bytes], list[bytes]], tuple[str, bytes]]:
        bag = state_key.bag_user_state
        return self._states[Key(bag.transform_id, bag.key)].cells, (bag.user_state_id, bag.window)

    def _side_index(self, collection: str, coder: Any, by_key: bool) -> dict[tuple[bytes, bytes], list[Any]]:
        if (collection, by_key) not in self._side_indexes:
            index = self._side_indexes[collection, by_key] = defaultdict(list)
            encode_window = coder.window_coder.get_impl().encode
            key_coder = coder.key_coder().get_impl() if by_key else None
            for element in self._side_inputs[collection]:
                key, value = b"", element.value
                if key_coder:
                    key, value = key_coder.encode_nested(value[0]), value[1]
                for window in element.windows:
                    index[encode_window(window), key].append(value)
        return self._side_indexes[collection, by_key]


class TimerQueue:
    """The timers of one stateful step during a bundle. Those that are due fire in the order of their times."""

    def __init__(self, step: str, input_coder: Any) -> None:
        self._step = step
        self._key_coder = input_coder.key_coder().get_impl()
        self._window_coder = input_coder.window_coder.get_impl()
        self._due: list[tuple[int, Key, TimerId]] = []

    def load(self, states: dict[Key, KeyState], clock: Clock) -> None:
        self._states = states
        self._clock = clock
        for key, state in states.items():
            if key.step == self._step:
                for timer_id, timer in state.timers.items():
                    self._enqueue(key, timer_id, timer)

    def record(self, family: str, in_event_time: bool, request: Any) -> None:
        """Set or clear a timer, as a DoFn asked."""
        key = Key(self._step, self._key_coder.encode_nested(request.user_key))
        timer_id = TimerId(family, request.dynamic_timer_tag, self._window_coder.encode(request.windows[0]))
        timers = self._states[key].timers
        if request.clear_bit:
            timers.pop(timer_id, None)
        else:
            timer = Timer(request.fire_timestamp.micros, request.hold_timestamp.micros, in_event_time, request.paneinfo)
            timers[timer_id] = timer
            self._enqueue(key, timer_id, timer)

    def fire(self) -> Iterator[tuple[str, Any]]:
        """Remove and yield each due timer with its family, including those that the callbacks set."""
        while self._due:
            fires_at, key, timer_id = heapq.heappop(self._due)
            timers = self._states[key].timers
            if timer_id not in timers or timers[timer_id].fires_at != fires_at:
                continue  # cleared or set again since
            timer = timers.pop(timer_id)
            yield (
                timer_id.family,
                userstate.Timer(
                    user_key=self._key_coder.decode_nested(key.encoded),
                    dynamic_timer_tag=timer_id.tag,
                    windows=(self._window_coder.decode(timer_id.window),),
                    clear_bit=False,
                    fire_timestamp=Timestamp(micros=fires_at),
                    hold_timestamp=Timestamp(micros=timer.holds_at),
                    paneinfo=timer.pane,
                ),
            )

    def _enqueue(self, key: Key, timer_id: TimerId, timer: Timer) -> None:
        if self._clock.is_due(timer):
            heapq.heappush(self._due, (timer.fires_at, key, timer_id))


@dataclass
class TimerChannel:
    """Stands in for both the coder and the stream to which Beam writes one family's timers."""

    queue: TimerQueue
    family: str
    in_event_time: bool

    def encode_to_stream(self, request: Any, stream: object, nested: bool) -> None:
        self.queue.record(self.family, self.in_event_time, request)

    def maybe_flush(self) -> None:
        """Nothing is buffered."""
