"""The order in which the publisher's messages may come."""

from __future__ import annotations

from walbeam.errors import ProtocolError
from walbeam.protocol import messages
from walbeam.protocol.scanner import IDLE, ORDINARY, SEGMENT, SINGLE

_IN_TRANSACTION = {ORDINARY, SINGLE, SEGMENT}
_STATE_NAMES = {IDLE: "between transactions", SEGMENT: "in a stream segment"}

# The states in which each message may come.
_LEGAL: dict[type, set[int]] = {
    messages.Relation: _IN_TRANSACTION,
    messages.Truncate: _IN_TRANSACTION,
    messages.Remark: {IDLE, *_IN_TRANSACTION},
    messages.LogicalMessage: {IDLE, *_IN_TRANSACTION},
    messages.Begin: {IDLE},
    messages.Commit: {SINGLE},  # the scanner takes all others
    messages.BeginPrepare: {IDLE},
    messages.Prepare: {ORDINARY, SINGLE, IDLE},  # some servers send no Begin Prepare if it only locked rows
    messages.CommitPrepared: {IDLE},
    messages.RollbackPrepared: {IDLE},
    messages.StreamStart: {IDLE},
    messages.StreamStop: {SEGMENT},
    messages.StreamAbort: {IDLE},
    messages.StreamCommit: {IDLE},
    messages.StreamPrepare: {IDLE},
}


def check_order(message: messages.Message, state: int) -> None:
    if state not in _LEGAL[type(message)]:
        place = _STATE_NAMES.get(state, "in a transaction")
        raise ProtocolError(f"the publisher sent an unexpected {type(message).__name__} {place}")
