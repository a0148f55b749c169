"""When to read from the walsender.

It makes one `send` for each message, and if each one reaches and wakes the reader, that makes it three times slower. So
while data comes fast, the reader takes it in gulps. Otherwise it reads at once.
"""

from __future__ import annotations

import socket
import time

_BUSY_BYTES, BUSY_WINDOW_S = 48 << 10, 0.01
_GULP, _LONGEST_WAIT_S = 512 << 10, 0.015
_LOCAL_WINDOW = 256 << 10


class Pace:
    def __init__(self, link: socket.socket) -> None:
        self.lazy = False
        self._link = link
        self._is_tcp = link.family != socket.AF_UNIX
        # On one machine, the sender also pays for receiving each packet. With a small window that is kept closed, its
        # messages pile up into large packets instead. Over a network, that window would limit the rate.
        self._is_local = self._is_tcp and link.getsockname()[0] == link.getpeername()[0]
        if self._is_local:
            link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _LOCAL_WINDOW)
        self._nap_s = 0.002
        self._window_at = self._gulped_at = time.monotonic()
        self._window_bytes = 0

    def wait_s(self, eager_s: float) -> float:
        """Nap if that helps, and give the time to wait for the socket after that."""
        if not self.lazy:
            return eager_s
        if self._is_local:
            time.sleep(max(0.0, self._gulped_at + self._nap_s - time.monotonic()))
        return _LONGEST_WAIT_S

    def note(self, count: int) -> None:
        """Take into account that this many bytes were read."""
        self._gulped_at = now = time.monotonic()
        if self.lazy:
            self._nap_s = min(max(self._nap_s * min(2.0, _GULP / max(count, 1)), 0.0002), _LONGEST_WAIT_S)
        self._window_bytes += count
        if self._window_bytes >= _BUSY_BYTES or now - self._window_at > BUSY_WINDOW_S:
            self.set_lazy(self._window_bytes >= _BUSY_BYTES)
            self._window_at, self._window_bytes = now, 0

    def set_lazy(self, lazy: bool) -> None:
        if lazy != self.lazy and self._is_tcp and not self._is_local:
            self._link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, _GULP // 2 if lazy else 1)
        self.lazy = lazy
