"""Byte handling for the compiled loops. The .pxd beside this file turns the indexing into pointer access.

Nothing here checks a bound on reading: callers validate lengths first.
"""

from __future__ import annotations


def read_u32(data: bytes | bytearray, at: int) -> int:
    first = data[at]
    return first << 24 | data[at + 1] << 16 | data[at + 2] << 8 | data[at + 3]


def read_u64(data: bytes | bytearray, at: int) -> int:
    high = read_u32(data, at)
    return high << 32 | read_u32(data, at + 4)


class Buffer:
    """Bytes that grow at the end."""

    def __init__(self, capacity: int) -> None:
        self.size = 0
        self.capacity = capacity
        self.store = bytearray(capacity)
        self.data = self.store

    def grow(self, needed: int) -> int:
        self.capacity = max(needed + 64, self.capacity * 2)
        larger = bytearray(self.capacity)
        memoryview(larger)[: self.size] = memoryview(self.store)[: self.size]
        self.store = larger
        self.data = self.store
        return 0

    def put_byte(self, value: int) -> int:
        if self.size == self.capacity:
            self.grow(self.size + 1)
        self.data[self.size] = value
        self.size += 1
        return 0

    def put_u32(self, value: int) -> int:
        at = self.size
        if at + 4 > self.capacity:
            self.grow(at + 4)
        data = self.data
        data[at] = value >> 24 & 0xFF
        data[at + 1] = value >> 16 & 0xFF
        data[at + 2] = value >> 8 & 0xFF
        data[at + 3] = value & 0xFF
        self.size = at + 4
        return 0

    def put(self, source: bytes | bytearray, start: int, length: int) -> int:
        at = self.size
        if at + length > self.capacity:
            self.grow(at + length)
        data = self.data
        for offset in range(length):
            data[at + offset] = source[start + offset]
        self.size = at + length
        return 0

    def copy(self, start: int, end: int) -> bytes:
        return bytes(memoryview(self.store)[start:end])
