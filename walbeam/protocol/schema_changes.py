"""Schema changes in the stream. Each is a signed logical message, which Read turns into a row of a made-up table.

As a row it is held, spilled, rolled back and skipped like any other. It always has a run to itself.
"""

from __future__ import annotations

import hashlib
import hmac
import struct
from collections.abc import Iterable
from typing import NamedTuple

from walbeam.protocol.messages import LogicalMessage
from walbeam.protocol.runs import Matching, Table

PREFIX = b"walbeam_ddl"
RELID = 0  # no table has this OID
_TEXT = 25
_SIGNATURE_SIZE = 32
_COLUMN = b"\0statement\0" + struct.pack(">Ii", _TEXT, -1)
_DEFINITION = b"R" + RELID.to_bytes(4) + b"walbeam\0schema_changes\0n\0\1" + _COLUMN
TABLE = Table(-1, _DEFINITION, (_TEXT,), (), Matching.NONE, binary=False, in_order=True)


class Signed(NamedTuple):
    subxid: int
    content: bytes


def verify(message: LogicalMessage, key: bytes, xid: int) -> Signed | None:
    """Any role can emit a message. Only the event trigger can sign one, and only for the transaction that it is in."""
    signature, signed = message.content[:_SIGNATURE_SIZE], message.content[_SIGNATURE_SIZE:]
    if not message.is_transactional or message.prefix != PREFIX or signed[:4] != xid.to_bytes(4):
        return None
    expected = hashlib.sha256(key + hashlib.sha256(key + signed).digest()).digest()
    return Signed(int.from_bytes(signed[4:8]), signed[8:]) if hmac.compare_digest(signature, expected) else None


def as_insert(text: bytes) -> bytes:
    return struct.pack(">cIcHcI", b"I", RELID, b"N", 1, b"t", len(text)) + text


def as_payload(texts: Iterable[str]) -> bytes:
    inserts = (as_insert(text.encode()) for text in texts)
    return b"".join(len(insert).to_bytes(4) + insert for insert in inserts)
