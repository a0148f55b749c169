"""Opens connections to the publisher before they are needed, side by side, since each takes five round trips."""

from __future__ import annotations

import threading
from concurrent.futures import Future

from walbeam.io.connections import SILENCE_LIMIT_S, Connection, connect


def _close(dialed: Future[Connection]) -> None:
    if not dialed.exception():
        dialed.result().close()


class Dialer:
    def __init__(self, dsn: str) -> None:
        self._dsn = dsn
        self._spares: dict[tuple[str, bool], Future[Connection]] = {}

    def dial_ahead(self, purpose: str, replication: bool = False) -> None:
        def dial() -> None:
            try:
                spare.set_result(self._connect(purpose, replication))
            except Exception as error:
                spare.set_exception(error)

        spare = self._spares[purpose, replication] = Future()
        threading.Thread(target=dial, name="dialer", daemon=True).start()  # an executor's would hold up the exit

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
            spare.add_done_callback(_close)

    def _connect(self, purpose: str, replication: bool) -> Connection:
        return connect(self._dsn, "publisher", purpose, replication=replication, patience_s=SILENCE_LIMIT_S)
