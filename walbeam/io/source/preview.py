"""A large transaction's start, decoded a second time so that the target has work while the whole is being decoded."""

from __future__ import annotations

import zlib

from walbeam.errors import RestartNeeded


class Preview:
    """The whole chunk should repeat the preview's bytes, which are then dropped. That is checked, not assumed."""

    def __init__(self) -> None:
        self._unrepeated = 0
        self._checksum = self._repeated_checksum = 0

    def note(self, wire: bytearray, start: int) -> None:
        """The wire has got more of the preview from `start` on."""
        self._checksum = zlib.crc32(memoryview(wire)[start:], self._checksum)
        self._unrepeated += len(wire) - start

    def drop_repetition(self, wire: bytearray, start: int, is_complete: bool) -> None:
        """The wire has got more of the whole chunk from `start` on."""
        end = min(len(wire), start + self._unrepeated)
        self._repeated_checksum = zlib.crc32(memoryview(wire)[start:end], self._repeated_checksum)
        self._unrepeated -= end - start
        del wire[start:end]
        if is_complete if self._unrepeated else self._repeated_checksum != self._checksum:
            del wire[start:]
            raise RestartNeeded("The publisher has decoded the backlog in two different ways.", bulk=False)
