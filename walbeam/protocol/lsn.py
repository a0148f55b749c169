"""Positions and times as PostgreSQL's log gives them."""

from __future__ import annotations

import re
from datetime import UTC, datetime, timedelta

from walbeam.errors import PrerequisiteError

END_OF_LOG = 2**64 - 1
POSTGRES_EPOCH = datetime(2000, 1, 1, tzinfo=UTC)
_SPELLING = re.compile(r"\s*([0-9a-f]{1,8})\s*/\s*([0-9a-f]{1,8})\s*", re.IGNORECASE)


def parse_lsn(text: str) -> int:
    halves = _SPELLING.fullmatch(text)
    if not halves:
        raise PrerequisiteError(f"{text!r} is not an LSN. Write it as PostgreSQL does, such as 0/16B3748.")
    return int(halves[1], 16) << 32 | int(halves[2], 16)


def format_lsn(lsn: int) -> str:
    return f"{lsn >> 32:X}/{lsn & 0xFFFFFFFF:X}"


def to_datetime(microseconds: int) -> datetime:
    """Convert a time in the protocol, which counts microseconds from the year 2000."""
    return POSTGRES_EPOCH + timedelta(microseconds=microseconds)
