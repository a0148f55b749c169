"""Builds pgoutput messages, and records real ones."""

import struct

from walbeam.options import Streaming
from walbeam.protocol import messages
from walbeam.protocol.changes import UNCHANGED
from walbeam.protocol.cutter import RunCutter
from walbeam.protocol.runs import Matching, Table
from walbeam.protocol.streamed import StreamedTransactions

TEXT = 25


def row(values):
    def cell(value):
        if value is None or value is UNCHANGED:
            return b"n" if value is None else b"u"
        text = str(value).encode()
        return b"t" + len(text).to_bytes(4) + text

    return len(values).to_bytes(2) + b"".join(map(cell, values))


def change(relid, old=None, new=None, kind=None, xid=None):
    kind = kind or ("I" if old is None else "D" if new is None else "U")
    prefix = kind.encode() + (b"" if xid is None else xid.to_bytes(4)) + relid.to_bytes(4)
    return prefix + (b"" if old is None else b"K" + row(old)) + (b"" if new is None else b"N" + row(new))


def relation(relid, name, columns, identity, full=False, xid=None):
    head = b"R" + (b"" if xid is None else xid.to_bytes(4)) + struct.pack(">I", relid)
    described = (struct.pack(f">B{len(c) + 1}sIi", c in identity, c.encode(), TEXT, -1) for c in columns)
    names = f"public\0{name}\0{'f' if full else 'd'}".encode()
    return head + names + len(columns).to_bytes(2) + b"".join(described)


def transaction(lsn, *body, xid=7):
    return [struct.pack(">cQqI", b"B", lsn, 1, xid), *body, struct.pack(">cxQQq", b"C", lsn, lsn + 1, 1)]


def prepared(lsn, xid, *body):
    return [
        struct.pack(">cQQqI2s", b"b", lsn, lsn + 1, 1, xid, b"g"),
        *body,
        struct.pack(">cxQQqI2s", b"P", lsn, lsn + 1, 1, xid, b"g"),
    ]


def commit_prepared(lsn, xid):
    return [struct.pack(">cxQQqI2s", b"K", lsn, lsn + 1, 1, xid, b"g")]


def rollback_prepared(lsn, xid):
    return [struct.pack(">cxQQqqI2s", b"r", 0, lsn + 1, 1, 1, xid, b"g")]


def segment(xid, first, *body):
    return [struct.pack(">cIB", b"S", xid, first), *body, b"E"]


def stream_commit(xid, lsn):
    return [struct.pack(">cIxQQq", b"c", xid, lsn, lsn + 1, 1)]


def stream_abort(xid, subxid):
    return [struct.pack(">cII", b"A", xid, subxid)]


def payload(bodies):
    return b"".join(len(body).to_bytes(4) + body for body in bodies)


def wire(bodies):
    return bytearray(b"".join(struct.pack(">cIc24x", b"d", len(body) + 29, b"w") + body for body in bodies))


def resolver(binary=False):
    def resolve(definition, _finish_lsn):
        columns = messages.decode(definition).columns
        key = tuple(place for place, column in enumerate(columns) if column.in_identity)
        return Table(0, definition, (TEXT,) * len(columns), key, Matching.KEY if key else Matching.NONE, binary)

    return resolve


def cutter(resolve=None, writers=1, spill_after=1 << 20, kind=RunCutter, transactions=None, **particulars):
    transactions = transactions or StreamedTransactions(Streaming.PARALLEL, writers, spill_after)
    return kind(resolve or resolver(), transactions, **particulars)


def cut(bodies, **particulars):
    """The runs for these messages."""
    machine, data = cutter(**particulars), wire(bodies)
    assert machine.feed(data, 0, len(data)) == len(data)
    machine.flush()
    return machine.runs


SCRIPT = [
    "insert into birds values (1, 'wren', repeat('x', 3000), 'small'), (2, null, '', null)",
    "update birds set name = 'owl' where id = 1",
    "update birds set id = 3 where id = 2",
    "delete from birds where id = 3",
    "select pg_logical_emit_message(true, 'note', 'text')",
    "truncate birds restart identity",
    """insert into birds (id) select generate_series(1, 600); savepoint s;
       insert into birds (id) select generate_series(601, 1600); rollback to s; insert into birds (id) values (601)""",
]


def record(database, protocol, binary):
    """Run SCRIPT and a prepared transaction on a server, and give the messages that it decodes."""
    database.sql("""
        create type size as enum ('small');
        create table birds (id int primary key, name text, notes text, size size);
        alter table birds alter notes set storage external;
        create publication pub for all tables""")
    database.sql("select pg_create_logical_replication_slot(%s, 'pgoutput', true, %s)", [database.name, protocol > 2])
    database.each(*(f"begin; {step}; commit" for step in SCRIPT))
    database.each("begin; insert into birds (id) values (0); prepare transaction 'p'", "commit prepared 'p'")
    options = {"proto_version": protocol, "publication_names": "pub", "binary": binary, "messages": True}
    options |= {"streaming": "parallel" if protocol == 4 else "on"} if protocol > 1 else {}
    words = [str(word) for option in options.items() for word in option]
    query = "select data from pg_logical_slot_get_binary_changes(%s, null, null, variadic %s::text[])"
    return database.column(query, [database.name, words])
