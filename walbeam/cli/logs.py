"""Logs go to stderr, as short lines or as JSON."""

from __future__ import annotations

import logging
import os
import re
import sys
import threading
from typing import Any

log = logging.getLogger("walbeam")
# No message is built from a connection string. But one that is typed in the wrong place is quoted as a name or a value.
_PASSWORDS = re.compile(r"""(?i)((?:password|pwd)\s*=\s*).+|(://[^\s:/]*:).*(?=@)""")


def hide_passwords(text: str) -> str:
    return _PASSWORDS.sub(lambda found: f"{found[1] or found[2]}***", text)


class _Handler(logging.StreamHandler):  # type: ignore[type-arg]
    def emit(self, record: logging.LogRecord) -> None:
        self.stream = sys.stderr  # a progress bar replaces it, to keep the lines above itself
        record.msg, record.args = hide_passwords(record.getMessage()), None
        if record.exc_info:
            record.exc_text = hide_passwords(logging.Formatter().formatException(record.exc_info))
            record.exc_info = None
        super().emit(record)


def set_up_logging(form: str, verbose: bool = False) -> None:
    handler = _Handler()
    if form == "json":
        from pythonjsonlogger.json import JsonFormatter

        from walbeam.terminal import console

        console.file = open(os.devnull, "w")  # noqa: SIM115 - no progress bar between the lines
        handler.setFormatter(
            JsonFormatter("%(levelname)s %(message)s", timestamp="time", rename_fields={"levelname": "level"})
        )
    else:
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)-7s %(message)s", "%H:%M:%S"))
    if not verbose:  # the libraries log each failure again, with its traceback
        handler.addFilter(logging.Filter("walbeam"))
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    log.setLevel(logging.DEBUG if verbose else logging.INFO)
    threading.excepthook = _log_thread_failure
    sys.unraisablehook = lambda failure: log.debug("Ignored:", exc_info=failure.exc_value)


def _log_thread_failure(failure: Any) -> None:
    log.debug("The cause:", exc_info=failure.exc_value)
    log.error("A background task has failed: %r", failure.exc_value)
