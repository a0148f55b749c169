"""Gives each distinct key a number, with no Python object for any. Compiled; see the .pxd."""

from __future__ import annotations

from array import array

import cython

if not cython.compiled:
    from walbeam.protocol.buffer import Buffer

_BITS, _PRIME, _BASIS = 0xFFFFFFFFFFFFFFFF, 0x100000001B3, 0xCBF29CE484222325  # FNV-1a


def numbers(count: int) -> array[int]:
    return array("q", [-1]) * (count + 1)


class KeyIndex:
    """A hash table with open addressing. Write a key's bytes to `store`, then call `intern`."""

    def __init__(self, capacity: int) -> None:
        self.mask = (1 << (2 * capacity).bit_length()) - 1
        self.slots = numbers(self.mask)
        self.starts = numbers(capacity + 1)
        self.hashes = array("Q", [0]) * (capacity + 1)
        self.store = Buffer(64 + 8 * capacity)
        self.starts[0] = 0
        self.count = 0
        self.first = 0

    def intern(self) -> int:
        """Return the number of the key that was just written. A new key gets `count`, which then grows."""
        data = self.store.data
        start = self.starts[self.count]
        length = self.store.size - start
        digest = _BASIS
        for at in range(start, start + length):
            digest = (digest ^ data[at]) * _PRIME & _BITS
        slot = (digest ^ digest >> 32) & self.mask
        while self.slots[slot] >= self.first:
            key = self.slots[slot]
            if self.hashes[key] == digest and self.is_at(key, start, length):
                self.store.size = start
                return key
            slot = (slot + 1) & self.mask
        key = self.count
        self.slots[slot] = key
        self.hashes[key] = digest
        self.count += 1
        self.starts[self.count] = self.store.size
        return key

    def is_at(self, key: int, start: int, length: int) -> bool:
        data = self.store.data
        other = self.starts[key]
        if self.starts[key + 1] - other != length:
            return False
        offset = 0
        while offset < length and data[other + offset] == data[start + offset]:
            offset += 1
        return offset == length

    def forget(self) -> int:
        """Treat all keys as new from here on. Takes no time, as slots with lower numbers count as empty."""
        self.first = self.count
        return 0

    def all_hashes(self) -> bytes:
        return bytes(self.hashes[: self.count])
