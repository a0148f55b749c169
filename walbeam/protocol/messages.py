"""The messages of pgoutput, versions 1 to 4, other than row changes. Does no I/O."""

from __future__ import annotations

import struct
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from walbeam.errors import ProtocolError
from walbeam.protocol import encodings
from walbeam.protocol.lsn import POSTGRES_EPOCH

FULL_IDENTITY = "f"
PARTIAL_TRUNCATE = 0x80


class Column(NamedTuple):
    name: str
    type_oid: int
    type_modifier: int
    in_identity: bool


class Relation(NamedTuple):
    relid: int
    schema: str
    name: str
    identity: str
    columns: tuple[Column, ...]
    encoding: str = encodings.UTF8  # of its rows' text


class Begin(NamedTuple):
    finish_lsn: int
    time: int
    xid: int


class BeginPrepare(NamedTuple):
    finish_lsn: int
    time: int
    xid: int


class Ending(NamedTuple):
    """How a transaction ends. A stream resumes after it from `end_lsn`, and `skip` names it by `lsn`."""

    lsn: int
    end_lsn: int
    time: int
    xid: int


class Commit(Ending):
    pass


class Prepare(Ending):
    pass


class CommitPrepared(Ending):
    pass


class RollbackPrepared(Ending):
    pass


class StreamCommit(Commit):
    pass


class StreamPrepare(Prepare):
    pass


class StreamStart(NamedTuple):
    xid: int
    first: bool


class StreamStop(NamedTuple):
    pass


class StreamAbort(NamedTuple):
    xid: int
    subxid: int


class Truncate(NamedTuple):
    relids: tuple[int, ...]
    restart_identity: bool
    subxid: int
    partial: bool = False  # in a run only: it also named tables that this stream does not have


class Remark(NamedTuple):
    """A Type or Origin message. Neither changes a row."""


class LogicalMessage(NamedTuple):
    is_transactional: bool
    prefix: bytes
    content: bytes


Message = (
    Relation
    | Begin
    | BeginPrepare
    | Ending
    | StreamStart
    | StreamStop
    | StreamAbort
    | Truncate
    | Remark
    | LogicalMessage
)


class _Fields:
    def __init__(self, data: bytes, streaming: bool, encoding: str) -> None:
        self.encoding = encoding
        self.data = data
        self.streaming = streaming
        self.at = 1

    def numbers(self, layout: str) -> tuple[int, ...]:
        values = struct.unpack_from(">" + layout, self.data, self.at)
        self.at += struct.calcsize(">" + layout)
        return values

    def text(self) -> str:
        start, self.at = self.at, self.data.index(0, self.at) + 1
        return encodings.decode(self.data[start : self.at - 1], self.encoding)

    def stream_xid(self) -> int:
        return self.numbers("I")[0] if self.streaming else 0

    def skip_gid(self) -> None:
        self.at = self.data.index(0, self.at) + 1  # not text: it is sent in the publisher's own encoding


def _relation(fields: _Fields) -> Relation:
    fields.stream_xid()
    (relid,) = fields.numbers("I")
    schema, name = fields.text() or "pg_catalog", fields.text()
    identity, width = fields.numbers("BH")
    columns = []
    for _ in range(width):
        (flags,) = fields.numbers("B")
        column = fields.text()
        type_oid, type_modifier = fields.numbers("Ii")
        columns.append(Column(column, type_oid, type_modifier, bool(flags & 1)))
    return Relation(relid, schema, name, chr(identity), tuple(columns), fields.encoding)


def _relation_with_encoding(fields: _Fields) -> Relation:
    fields.encoding = fields.text()
    return _relation(fields)


def with_encoding(relation: bytes, encoding: str) -> bytes:
    """A Relation message in a form that also tells `decode` its encoding."""
    return relation if encoding == encodings.UTF8 else b"e" + encoding.encode() + b"\0" + relation[1:]


def without_encoding(definition: bytes) -> bytes:
    return b"R" + definition.partition(b"\0")[2] if definition[:1] == b"e" else definition


def _commit(fields: _Fields) -> Commit:
    lsn, end_lsn, time = fields.numbers("xQQq")
    return Commit(lsn, end_lsn, time, 0)


def _stream_commit(fields: _Fields) -> StreamCommit:
    xid, lsn, end_lsn, time = fields.numbers("IxQQq")
    return StreamCommit(lsn, end_lsn, time, xid)


def _begin_prepare(fields: _Fields) -> BeginPrepare:
    lsn, _, time, xid = fields.numbers("QQqI")
    fields.skip_gid()
    return BeginPrepare(lsn, time, xid)


def _two_phase(kind: type[Ending]) -> Callable[[_Fields], Ending]:
    def read(fields: _Fields) -> Ending:
        ending = kind(*fields.numbers("xQQqI"))
        fields.skip_gid()
        return ending

    return read


def _rollback_prepared(fields: _Fields) -> RollbackPrepared:
    _, end_lsn, _, time, xid = fields.numbers("xQQqqI")
    fields.skip_gid()
    return RollbackPrepared(end_lsn - 1, end_lsn, time, xid)  # the start of its record is not sent


def _stream_start(fields: _Fields) -> StreamStart:
    xid, first = fields.numbers("IB")
    return StreamStart(xid, bool(first))


def _stream_abort(fields: _Fields) -> StreamAbort:
    abort = StreamAbort(*fields.numbers("II"))
    if fields.at < len(fields.data):  # `streaming 'parallel'` adds an LSN and a time
        fields.numbers("Qq")
    return abort


def _truncate(fields: _Fields) -> Truncate:
    subxid = fields.stream_xid()
    count, options = fields.numbers("IB")
    return Truncate(fields.numbers(f"{count}I"), bool(options & 2), subxid, bool(options & PARTIAL_TRUNCATE))


def _type(fields: _Fields) -> Remark:
    fields.stream_xid()
    fields.numbers("I")
    fields.text()
    fields.text()
    return Remark()


def _origin(fields: _Fields) -> Remark:
    fields.numbers("Q")
    fields.skip_gid()
    return Remark()


def _logical_message(fields: _Fields) -> LogicalMessage:
    fields.stream_xid()
    flags, _ = fields.numbers("BQ")
    start = fields.at
    fields.skip_gid()
    prefix = fields.data[start : fields.at - 1]
    (length,) = fields.numbers("I")
    fields.at += length
    return LogicalMessage(bool(flags & 1), prefix, fields.data[fields.at - length : fields.at])


_READERS: dict[bytes, Callable[[_Fields], Message]] = {
    b"R": _relation,
    b"e": _relation_with_encoding,  # walbeam's own; see `with_encoding`
    b"B": lambda fields: Begin(*fields.numbers("QqI")),
    b"C": _commit,
    b"T": _truncate,
    b"S": _stream_start,
    b"E": lambda fields: StreamStop(),
    b"c": _stream_commit,
    b"A": _stream_abort,
    b"b": _begin_prepare,
    b"P": _two_phase(Prepare),
    b"p": _two_phase(StreamPrepare),
    b"K": _two_phase(CommitPrepared),
    b"r": _rollback_prepared,
    b"Y": _type,
    b"O": _origin,
    b"M": _logical_message,
}


def decode(data: bytes, streaming: bool = False, encoding: str = encodings.UTF8) -> Message:
    """Decode one message. `streaming` says that it came between Stream Start and Stream Stop."""
    kind = data[:1]
    reader = _READERS.get(kind)
    if reader is None:
        raise ProtocolError(f"the publisher sent an unknown or misplaced message of type {kind!r}")
    fields = _Fields(data, streaming, encoding)
    try:
        message = reader(fields)
    except (struct.error, ValueError, LookupError) as error:
        raise ProtocolError(f"the publisher sent a truncated or malformed message of type {kind!r}") from error
    if fields.at != len(data):
        raise ProtocolError(f"the publisher sent a message of type {kind!r} with the wrong length")
    return message


def standby_status(confirmed: int, ping: bool) -> bytes:
    """The one message that goes to the publisher. With `ping`, it answers with a keepalive."""
    clock = (datetime.now(UTC) - POSTGRES_EPOCH) // timedelta(microseconds=1)
    return struct.pack(">cQQQq?", b"r", confirmed, confirmed, confirmed, clock, ping)
