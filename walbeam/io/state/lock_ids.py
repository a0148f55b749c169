"""The ids of all advisory locks that walbeam takes on the target.

Processes of different releases can meet on one target, so an id never changes.
"""

from __future__ import annotations

import zlib

# The first halves of two-part ids. The second half stands for a subscription or an origin.
LEASE = 0x77620001  # the one process that runs the subscription
WRITING_SESSION = 0x77620002  # shared by the sessions that write under the lease
ORIGIN = 0x77620004  # the session that uses a replication origin
PAUSE_REQUEST = 0x77620011
PAUSE_ANSWER = 0x77620012
RECONNECTING = 0x77620021  # a process that waits for a server, without the lease
SCHEMA_CHANGE = 0x77620031  # shared by the transactions that repeat one
INDEX_BUILD = 0x77620032  # its second half is the step's id
OUTBOX_CLAIM = 0x6F757462

# Whole ids.
STATE_SCHEMA = 0x77616C6265616D  # creating, upgrading or removing the schema walbeam
TABLE_CREATION = 0x77620003  # tables that are created side by side may need the same type
CONTENTS_MOVE = 0x77620031  # `walbeam run` and `cutover` may both be copying large objects


def for_name(name: str) -> int:
    """The second half of the id of a subscription's or an origin's lock."""
    return zlib.crc32(name.encode()) >> 1


def for_range(subscription: str, table_oid: int, attempt: int, number: int) -> int:
    """The whole id by which a worker claims one range of a table copy."""
    return zlib.crc32(repr((subscription, table_oid, attempt)).encode()) << 24 | number
