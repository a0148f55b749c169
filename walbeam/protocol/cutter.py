"""Cuts the publisher's stream into numbered runs. Takes bytes and gives runs; does no I/O."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from walbeam.errors import ProtocolError
from walbeam.protocol import messages, schema_changes
from walbeam.protocol.encodings import UTF8
from walbeam.protocol.leaf_identities import LeafIdentities
from walbeam.protocol.lsn import END_OF_LOG
from walbeam.protocol.messages import Commit, Ending
from walbeam.protocol.order import check_order
from walbeam.protocol.runs import RELEASE_SIZE, RUN_SIZE, Kind, Run, Table
from walbeam.protocol.scanner import HEADER, IDLE, ORDINARY, SEGMENT, SINGLE, Scanner
from walbeam.protocol.streamed import StreamedTransactions
from walbeam.protocol.undecided import BEGIN_FRAME, Undecided

_UNSLICED_BLOCK = 64 << 10  # goes row by row, but cannot commit in slices, since it has prepared transactions
_ROW_CHANGES = b"IUD"

# Gets a Relation message and the finish LSN, which is 0 in a streamed transaction. Gives the table, or else a later
# finish LSN below which its changes are to be dropped.
Resolver = Callable[[bytes, int], Table | int]


@dataclass
class _Streamed:
    """A streamed transaction that has not ended."""

    xid: int
    definitions: dict[int, bytes] = field(default_factory=dict)  # Relation messages, private until the commit
    runs: int = 0
    subxid: int = 0


class RunCutter:
    """Feed it CopyData messages as they are on the wire, and take the runs from `runs`."""

    def __init__(
        self,
        resolve: Resolver,
        transactions: StreamedTransactions,
        position: int = 0,
        skip_lsn: int = 0,
        prepared: Iterable[int] = (),
        run_size: int = RUN_SIZE,
        marked: Mapping[int, int] | None = None,
        merging: bool = True,
        encoding: str = UTF8,
    ) -> None:
        self.runs: list[Run] = []
        self.position = position  # every transaction that finishes below this is in a run
        self.reply_requested = False
        self.schema_key: bytes | None = None  # with it, schema changes are followed
        self.announce: Callable[[bytes], None] = lambda content: None  # gets each of them
        self.block_limit = run_size
        self.prepared = {*prepared, *(marked or ())}  # xids that the target has, and whose end has not come
        self.scanner = Scanner(run_size)
        self.scanner.skip_lsn = skip_lsn
        self.scanner.repeated = set(marked or ())
        self._undecided = Undecided(marked or {})
        self._merging = merging
        self._encoding = encoding
        self._merges = False  # a prepared transaction has come
        self._goes_in_order = False  # a table of the run has replica triggers or rules
        self._resolve = resolve
        self._transactions = transactions
        self._open_streamed: dict[int, _Streamed] = {}
        self._sequence = 0
        self._sent_lsn = position
        self._halt_when_clear = False
        self._preparing = False  # the open transaction began as a prepared one
        self._clear_lsn = END_OF_LOG
        self._definitions: dict[int, bytes] = {}
        self._leaves = LeafIdentities()
        self._tables: dict[int, Table] = {}
        self._streamed: _Streamed | None = None  # the one that the payload belongs to

    @property
    def halted(self) -> bool:
        """Whether all transactions below the halt position have been taken."""
        scanner = self.scanner
        return scanner.state == IDLE and max(self._sent_lsn, scanner.end_lsn) >= scanner.halt_lsn

    @property
    def holds_changes(self) -> bool:
        """Whether `flush` would give a run with changes in it."""
        scanner = self.scanner
        return scanner.boundary > 0 or bool(self._undecided) or (scanner.state == IDLE and scanner.payload.size > 0)

    @property
    def has_open_streamed(self) -> bool:
        return bool(self._open_streamed)

    @property
    def unstored(self) -> int:
        """How much of the log has been passed with nothing in it for this subscriber."""
        return max(self._sent_lsn, self.scanner.end_lsn) - self.position

    def halt_at(self, lsn: int) -> None:
        """Take no transaction that finishes at or past this position."""
        self.scanner.halt_lsn = min(lsn, self._clear_lsn)

    def halt_when_clear(self) -> None:
        """Halt at the first position that no prepared transaction spans."""
        self._halt_when_clear = True
        if not (self.prepared or self._preparing or self._undecided):
            self._clear_lsn = min(self._clear_lsn, max(self.position, self.scanner.end_lsn))
            self.halt_at(self.scanner.halt_lsn)

    def feed(self, wire: bytearray, at: int, end: int) -> int:
        """Return where it stopped: at an incomplete message, at one that is not CopyData, or at the halt."""
        while True:
            self._limit_block()
            start, at = at, self.scanner.scan(wire, at, end)
            if at > start:
                self._leaves.note_row_change()
            if at + 5 > end or wire[at] != ord("d"):
                return at
            following = at + 1 + int.from_bytes(wire[at + 1 : at + 5])
            if following > end:
                return at
            if following - at == 23 and wire[at + 5] == ord("k"):
                self._keepalive(*struct.unpack_from(">Q8x?", wire, at + 6))
            elif following - at <= HEADER or wire[at + 5] != ord("w"):
                raise ProtocolError("the publisher sent a malformed replication message")
            elif wire[at + HEADER] in _ROW_CHANGES:
                self._leaves.note_row_change()
                self._make_way(bytes(wire[at + HEADER : min(following, at + HEADER + 9)]))
                continue
            else:
                data = bytes(wire[at + HEADER : following])
                message = messages.decode(data, self.scanner.state == SEGMENT)
                if self._is_past_halt(message):
                    return at
                self._take(message, data)
                if isinstance(message, messages.Begin):
                    continue
            at = following

    def flush(self, position: bool = False) -> None:
        """Emit all that is complete. With `position`, also tell how far the publisher has got if no change does."""
        if self.scanner.state != SEGMENT:
            self._cut_segment()
        self._cut_block()
        reached = max(self.scanner.end_lsn, min(self._sent_lsn, self.scanner.halt_lsn))
        if position and reached > self.position and self.scanner.state == IDLE:
            self._emit(Kind.BLOCK, ending=Commit(reached, reached, 0, 0))

    def _keepalive(self, lsn: int, reply_requested: bool) -> None:
        self.reply_requested |= reply_requested
        if self.scanner.state == IDLE:
            self._sent_lsn = max(self._sent_lsn, lsn)

    def _is_past_halt(self, message: messages.Message) -> bool:
        if isinstance(message, messages.StreamStart):
            return self.halted
        if self.scanner.state != IDLE or not isinstance(message, messages.Begin | messages.BeginPrepare | Ending):
            return False
        lsn = message.lsn if isinstance(message, Ending) else message.finish_lsn
        if lsn < self.scanner.halt_lsn:
            return False
        self._sent_lsn = max(self._sent_lsn, lsn)
        return True

    def _make_way(self, start: bytes) -> None:
        """Remove whatever kept the scanner from taking a row change."""
        scanner = self.scanner
        fields = 5 if scanner.state == SEGMENT else 1
        if scanner.state == IDLE or len(start) < max(8, fields + 4):
            raise ProtocolError("the publisher sent a truncated or misplaced row change")
        relid = int.from_bytes(start[fields : fields + 4])
        if relid in scanner.admitted:
            self._cut_transaction()
        self._admit(relid)

    def _admit(self, relid: int) -> bool:
        """Add a table to the run; tell whether the current transaction's changes to it are wanted."""
        scanner = self.scanner
        if scanner.is_unwanted(relid) or relid in scanner.admitted:
            return not scanner.is_unwanted(relid)
        definition = (self._streamed and self._streamed.definitions.get(relid)) or self._definitions.get(relid)
        if not definition:
            raise ProtocolError(f"the publisher sent a change to table {relid} before describing it")
        definition = messages.with_encoding(self._leaves.amend(definition), self._encoding)
        if relid in self._tables and self._tables[relid].definition != definition:
            self._cut_transaction()  # a run holds one definition of each table
        table = self._resolve(definition, scanner.finish_lsn)
        if isinstance(table, int):
            scanner.unwanted[relid] = table
            return False
        if table.alone and scanner.state == ORDINARY:
            self._cut_transaction()
        scanner.admitted.add(relid)
        self._goes_in_order |= table.in_order
        self._tables[relid] = table
        return True

    def _take(self, message: messages.Message, data: bytes) -> None:
        scanner = self.scanner
        check_order(message, scanner.state)
        match message:
            case messages.Relation():
                self._define(message.relid, data)
            case messages.Truncate():
                self._truncate(message)
            case messages.LogicalMessage() if self.schema_key and scanner.state != IDLE:
                self._change_schema(schema_changes.verify(message, self.schema_key, scanner.xid))
            case messages.Begin():
                self.flush()
            case messages.BeginPrepare(finish_lsn, _, xid):
                self._begin_prepare(xid, finish_lsn, message.time)
            case messages.StreamStart():
                self._start_segment(message)
            case messages.StreamStop():
                self._stop_segment()
            case messages.StreamAbort():
                self._abort(message)
            case messages.Prepare() if scanner.state == ORDINARY:
                self._await_decision(message)
            case messages.CommitPrepared() | messages.RollbackPrepared() if message.xid in self._undecided:
                self._join_block(message)
            case Ending():
                self._end(message)

    def _begin_prepare(self, xid: int, lsn: int, time: int) -> None:
        """It joins the block for now, in case its decision comes soon."""
        scanner = self.scanner
        usual = xid not in self.prepared and lsn != scanner.skip_lsn and lsn >= max(self.position, scanner.end_lsn)
        merges, begin = usual and self._merging, struct.pack(">cQqI", b"B", lsn, time, xid)
        self._merges |= merges
        if not (merges and self._scan(begin)):
            self.flush()
            if not (merges and self._scan(begin)):
                self._open(SINGLE, xid, lsn)
        self._preparing = True

    def _limit_block(self) -> None:
        unsliced = _UNSLICED_BLOCK if self._merges and self._goes_in_order else END_OF_LOG
        self.scanner.block_limit = min(self.block_limit, self._undecided.block_limit, unsliced)

    def _await_decision(self, prepare: messages.Prepare) -> None:
        scanner = self.scanner
        if not self._preparing or prepare.lsn != scanner.finish_lsn:
            raise ProtocolError("the publisher sent a Prepare that does not fit its transaction")
        changes = scanner.payload.copy(scanner.boundary + BEGIN_FRAME.size, scanner.payload.size)
        self._undecided.add(prepare, changes, scanner.boundary)
        scanner.payload.size, scanner.state, scanner.end_lsn = scanner.boundary, IDLE, prepare.end_lsn
        self._preparing = False

    def _join_block(self, decision: Ending) -> None:
        scanner = self.scanner
        scanner.keep(self._undecided.decide(decision))
        scanner.boundary = scanner.payload.size
        scanner.transactions += 1
        scanner.commit_lsn, scanner.end_lsn, scanner.commit_time = decision.lsn, decision.end_lsn, decision.time

    def _scan(self, message: bytes) -> bool:
        """Have the scanner take a message that was not on the wire. Tell whether it did."""
        self._limit_block()
        wire = bytearray(struct.pack(">cIc24x", b"d", HEADER - 1 + len(message), b"w") + message)
        return self.scanner.scan(wire, 0, len(wire)) > 0

    def _open(self, state: int, xid: int, finish_lsn: int) -> None:
        scanner = self.scanner
        scanner.state, scanner.xid, scanner.finish_lsn = state, xid, finish_lsn
        scanner.dropping = xid in self.prepared or 0 < finish_lsn == scanner.skip_lsn

    def _define(self, relid: int, data: bytes) -> None:
        definition = b"R" + data[5:] if self._streamed else data
        self._leaves.note_relation(definition)
        self.scanner.admitted.discard(relid)
        (self._streamed.definitions if self._streamed else self._definitions)[relid] = definition

    def _truncate(self, message: messages.Truncate) -> None:
        self._leaves.note_truncate()
        wanted = [relid for relid in message.relids if self._admit(relid)]
        relids = [relid for relid in wanted if self._admit(relid)]  # again, as admitting one may have started a new run
        if not relids:
            return
        if self._streamed:
            self.scanner.enter(message.subxid)
            self.scanner.inserts_only = False
        options = 2 * message.restart_identity | messages.PARTIAL_TRUNCATE * (len(relids) < len(message.relids))
        self.scanner.add(struct.pack(f">cIB{len(relids)}I", b"T", len(relids), options, *relids))

    def _change_schema(self, change: schema_changes.Signed | None) -> None:
        scanner = self.scanner
        if change is None or scanner.dropping:
            return
        if self._streamed:
            self._transactions.note_schema_change(scanner.xid)
        self._cut_transaction()
        if self._streamed:
            scanner.enter(change.subxid)
            scanner.inserts_only = False
        scanner.add(schema_changes.as_insert(change.content))
        self._tables[schema_changes.RELID] = schema_changes.TABLE
        self._cut_transaction()
        self.announce(change.content)
        scanner.unwanted.clear()

    def _start_segment(self, message: messages.StreamStart) -> None:
        all_open, scanner = self._open_streamed, self.scanner
        if message.first == (message.xid in all_open):
            raise ProtocolError(f"the publisher sent the segments of transaction {message.xid} out of order")
        streamed = all_open.setdefault(message.xid, _Streamed(message.xid))
        if streamed is not self._streamed:  # segments of one transaction that follow each other share a run
            self.flush()
            self._clear()
            self._streamed = streamed
        self._open(SEGMENT, streamed.xid, 0)
        scanner.subxid, scanner.inserts_only, scanner.shared_lsns = streamed.subxid, True, 0

    def _stop_segment(self) -> None:
        assert self._streamed
        self._streamed.subxid = self.scanner.subxid
        self.scanner.state = IDLE
        if self._streamed.runs == 0 or self.scanner.payload.size == 0:
            self._cut_segment()

    def _abort(self, message: messages.StreamAbort) -> None:
        self.flush()
        streamed = self._open_streamed.get(message.xid)
        if streamed is None:
            return
        whole = message.xid == message.subxid
        counts = ("nstream_stop", "nstream_abort") if whole else ()
        self._emit_streamed(streamed, Kind.ABORT, subxids=b"" if whole else message.subxid.to_bytes(4), counts=counts)
        streamed.subxid = 0
        streamed.definitions.clear()  # they may have been rolled back, and the publisher sends them again
        if whole:
            self._close(streamed)

    def _end(self, ending: Ending) -> None:
        scanner = self.scanner
        resolves = isinstance(ending, messages.CommitPrepared | messages.RollbackPrepared)
        if resolves and self._undecided:  # if they were prepared now, their own ends would do the same to the next
            self._emit_block()
        elif scanner.state != SINGLE:
            self.flush()
        self._preparing = False
        fields: dict[str, Any] = {"ending": ending, "finish_lsn": ending.lsn, "skipped": ending.lsn == scanner.skip_lsn}
        scanner.has_skipped |= fields["skipped"] and not resolves
        xid = ending.xid or scanner.xid
        if resolves or (isinstance(ending, Commit) and xid in scanner.repeated):
            self._undecided.note_end(xid, ending.end_lsn)
        if isinstance(ending, messages.StreamCommit | messages.StreamPrepare):
            streamed = self._open_streamed.get(ending.xid)
            if streamed is None:
                raise ProtocolError(f"the publisher ended transaction {ending.xid} before streaming it")
            counts: tuple[str, ...] = ("nstream_stop",)
            if isinstance(ending, Commit):
                self._definitions.update(streamed.definitions)
                counts += ("nstream_commit",)
            for _ in range(0 if fields["skipped"] else self._transactions.unapplied_size(xid) // RELEASE_SIZE):
                self._emit_streamed(streamed, Kind.RELEASE, finish_lsn=ending.lsn)
            self._emit_streamed(streamed, Kind.FINISH, transactions=1, counts=counts, **fields)
            self._close(streamed)
        elif resolves:
            self._emit(Kind.RESOLVE, xid=ending.xid, **fields)
            self.prepared.discard(ending.xid)
        else:
            self._emit(Kind.FRAGMENT, xid=xid, transactions=1, **self._content(), **fields)
        if isinstance(ending, messages.Prepare):
            self.prepared.add(ending.xid)
        scanner.state, scanner.end_lsn = IDLE, self.position
        if self._halt_when_clear:
            self.halt_when_clear()

    def _cut_block(self) -> None:
        if self.scanner.boundary == 0 and not self._undecided:
            return
        self._emit_block()
        for prepare, changes in self._undecided.release():
            fields: dict[str, Any] = {"xid": prepare.xid, "finish_lsn": prepare.lsn, "ending": prepare}
            self._emit(Kind.FRAGMENT, payload=changes, tables=dict(self._tables), transactions=1, **fields)
            self.prepared.add(prepare.xid)
        if self.scanner.payload.size == 0:
            self._clear()

    def _emit_block(self) -> None:
        scanner, payload = self.scanner, self.scanner.payload
        if scanner.boundary == 0:
            return
        whole, unfinished = payload.copy(0, scanner.boundary), payload.copy(scanner.boundary, payload.size)
        ending = Commit(scanner.commit_lsn, scanner.end_lsn, scanner.commit_time, 0)
        fields = {
            "ending": ending,
            "transactions": scanner.transactions,
            "reordered": self._undecided.has_touched_block,
        }
        self._undecided.note_block(whole, scanner.repeated)
        self._emit(Kind.BLOCK, payload=whole, tables=dict(self._tables), **fields)
        scanner.boundary = scanner.transactions = payload.size = 0
        scanner.keep(unfinished)

    def _cut_transaction(self) -> None:
        """Empty the payload in the middle of a transaction."""
        scanner, streamed = self.scanner, self._streamed
        if streamed:
            self._cut_segment()
            self._streamed = streamed
        else:
            self._cut_block()
            self._emit(Kind.FRAGMENT, xid=scanner.xid, finish_lsn=scanner.finish_lsn, **self._content())
            scanner.state = SINGLE

    def _cut_segment(self) -> None:
        scanner, streamed = self.scanner, self._streamed
        if streamed is None:
            return
        self._streamed = None
        subxids = scanner.subxids.copy(0, scanner.subxids.size)
        content = self._content()
        if streamed.runs and not content["payload"]:
            return
        bulk_load, counts = (
            scanner.inserts_only and scanner.shared_lsns > 0,
            () if streamed.runs else ("nstream_start",),
        )
        self._emit_streamed(streamed, Kind.SEGMENT, subxids=subxids, bulk_load=bulk_load, counts=counts, **content)

    def _content(self) -> dict[str, Any]:
        payload = self.scanner.payload.copy(0, self.scanner.payload.size)
        if payload[4:5] == b"B":  # a fragment's run says whose it is, and a prepared one's commit is not known yet
            payload = payload[BEGIN_FRAME.size :]
        content = {"payload": payload, "tables": self._tables}
        self._clear()
        return content

    def _clear(self) -> None:
        self.scanner.clear()
        self._tables, self._goes_in_order = {}, False

    def _emit_streamed(self, streamed: _Streamed, kind: Kind, **fields: Any) -> None:
        self._emit(kind, xid=streamed.xid, ordinal=streamed.runs, **fields)
        self.runs[-1] = replace(self.runs[-1], facts=self._transactions.facts_for(self.runs[-1]))
        streamed.runs += 1

    def _close(self, streamed: _Streamed) -> None:
        del self._open_streamed[streamed.xid]
        self._transactions.close(streamed.xid)

    def _emit(self, kind: Kind, **fields: Any) -> None:
        if ending := fields.get("ending"):
            self.position = max(self.position, ending.end_lsn)
            fields["marking"] = marking = self._undecided.marking(self.position)
            self.prepared.difference_update(marking.unmarked if marking else ())
            self.scanner.repeated.difference_update(marking.unmarked if marking else ())
        self.runs.append(Run(self._sequence, kind, **fields))
        self._sequence += 1
