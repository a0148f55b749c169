"""The errors that walbeam raises on purpose. Each knows the exit status that it stands for."""

from __future__ import annotations

from collections.abc import Iterable
from enum import Enum, auto


class WalbeamError(Exception):
    """A failure whose message is fit to show to a user."""

    exit_status = 1


class PrerequisiteError(WalbeamError):
    """Wrong usage, or something missing that a retry cannot supply. The message names the fix."""

    exit_status = 2


class ProtocolError(WalbeamError):
    """The publisher sent a truncated, malformed or misplaced message."""


class TransientError(WalbeamError):
    """A server or the network is away, and a later attempt may work."""


class RefusedError(WalbeamError):
    """The target refuses a transaction or a table copy."""

    exit_status = 3

    def __init__(self, message: str, conflict: str = "", table: str = "", lsn: int = 0) -> None:
        super().__init__(message)
        self.conflict = conflict
        self.table = table
        self.lsn = lsn
        self.xid = 0  # the publisher's, unless the transaction came in a block


class DifferenceError(WalbeamError):
    """The target is not what the publisher is."""

    exit_status = 4


class Feature(Enum):
    """What a stream can do without, at a cost in speed."""

    BINARY = auto()
    STREAMING = auto()
    SEVERAL_WRITERS = auto()
    SQL_DECODING = auto()
    MERGED_PREPARES = auto()


class RestartNeeded(WalbeamError):
    """Nothing is wrong with the servers, but the stream must start again from its stored position.

    The next one must do `without` some features, and without a writer for some streamed transactions, given as xids.
    """

    def __init__(self, reason: str, without: Iterable[Feature | int] = ()) -> None:
        super().__init__(reason)
        self.without = frozenset(without)
