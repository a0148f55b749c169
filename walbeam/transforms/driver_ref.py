"""Lets the steps that run on the driver reach objects that cannot be pickled, such as connections."""

from __future__ import annotations

import uuid
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

Value = TypeVar("Value")
_LIVE: WeakValueDictionary[str, Any] = WeakValueDictionary()


class DriverRef(Generic[Value]):
    """A picklable reference. It keeps nothing alive, and finds nothing in another process."""

    def __init__(self, value: Value) -> None:
        self._token = uuid.uuid4().hex
        _LIVE[self._token] = value

    def find(self) -> Value | None:
        return _LIVE.get(self._token)

    def get(self) -> Value:
        value = self.find()
        if value is None:
            raise RuntimeError("this step must run in the process that built the pipeline")
        return value
