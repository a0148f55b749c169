"""Logs go to stderr, as short lines or as JSON."""

from __future__ import annotations

import logging
import sys


class _Handler(logging.StreamHandler):  # type: ignore[type-arg]
    def emit(self, record: logging.LogRecord) -> None:
        self.stream = sys.stderr  # a progress bar replaces it, to keep the lines above itself
        super().emit(record)


def set_up_logging(form: str, verbose: bool = False) -> None:
    handler = _Handler()
    if form == "json":
        from pythonjsonlogger.json import JsonFormatter

        handler.setFormatter(
            JsonFormatter("%(levelname)s %(message)s", timestamp="time", rename_fields={"levelname": "level"})
        )
    else:
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)-7s %(message)s", "%H:%M:%S"))
    if not verbose:  # the libraries log each failure again, with its traceback
        handler.addFilter(logging.Filter("walbeam"))
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("walbeam").setLevel(logging.DEBUG if verbose else logging.INFO)
