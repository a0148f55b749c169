"""Opens connections to the publisher before they are needed, side by side, since each takes five round trips."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol, TypeVar

from walbeam.io.postgres.connections import SILENCE_LIMIT_S, Connection, connect


class _Closable(Protocol):
    def close(self) -> None: ...


Opened = TypeVar("Opened", bound=_Closable | None)


def open_aside(opener: Callable[[], Opened]) -> Future[Opened]:
    def work() -> None:
        try:
            future.set_result(opener())
        except Exception as error:
            future.set_exception(error)

    future: Future[Opened] = Future()
    threading.Thread(target=work, name="dialer", daemon=True).start()  # an executor's would hold up the exit
    return future


def abandon(future: Future[Opened]) -> None:
    """Close it once it is open, without waiting for that."""

    def close(_: object) -> None:
        opened: _Closable | None = None if future.exception() else future.result()
        if opened:
            opened.close()

    future.add_done_callback(close)


class Dialer:
    def __init__(self, dsn: str) -> None:
        self._dsn = dsn
        self._spares: dict[tuple[str, bool], Future[Connection]] = {}

    def dial_ahead(self, purpose: str, replication: bool = False) -> None:
        self._spares[purpose, replication] = open_aside(lambda: self._connect(purpose, replication))

    def borrow(self, purpose: str, replication: bool = False) -> Connection:
        """One that was dialed ahead, and stays here."""
        return self._spares[purpose, replication].result()

    def take(self, purpose: str, replication: bool = False) -> Connection:
        spare = self._spares.pop((purpose, replication), None)
        return spare.result() if spare else self._connect(purpose, replication)

    def close_spares(self) -> None:
        """Those that no one has taken would grow stale."""
        spares, self._spares = self._spares, {}
        for spare in spares.values():
            abandon(spare)

    def _connect(self, purpose: str, replication: bool) -> Connection:
        return connect(self._dsn, "publisher", purpose, replication=replication, patience_s=SILENCE_LIMIT_S)
