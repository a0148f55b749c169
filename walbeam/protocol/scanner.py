"""The hot half of Read: copies row changes from the wire into a run's payload, with no object for any of them.

Whatever is rare or needs a decision is left to the caller, `RunCutter`.
"""

from __future__ import annotations

import cython

from walbeam.protocol.lsn import END_OF_LOG

if not cython.compiled:  # compiled, these come from the .pxd
    from walbeam.protocol.buffer import Buffer, read_u32, read_u64

# Between transactions; in one that may share a block; in one that has runs of its own; in a stream segment.
IDLE, ORDINARY, SINGLE, SEGMENT = _IDLE, _ORDINARY, _SINGLE, _SEGMENT = 0, 1, 2, 3
HEADER = _HEADER = 30  # CopyData's type and length, then XLogData's type, two positions and a time
_BEGIN_SIZE, _COMMIT_SIZE = 21, 26
_COPY_DATA, _LOG_DATA, _BEGIN, _COMMIT, _INSERT, _UPDATE, _DELETE, _SAVEPOINT = b"dwBCIUDX"


class Scanner:
    def __init__(self, size_limit: int) -> None:
        self.size_limit = size_limit  # for a part or a segment
        self.block_limit = size_limit
        self.payload = Buffer(1024)
        self.subxids = Buffer(64)
        self.admitted: set[int] = set()  # the tables whose definitions the run has
        self.unwanted: dict[int, int] = {}  # relid -> the finish LSN below which its changes are dropped
        self.repeated: set[int] = set()  # xids that the target already has
        self.state = _IDLE
        self.halt_lsn = END_OF_LOG
        self.skip_lsn = 0
        self.has_skipped = False

        # The transaction in progress.
        self.xid = 0
        self.subxid = 0
        self.finish_lsn = 0
        self.dropping = False

        # The whole transactions at the start of the payload, and the last one's commit.
        self.boundary = 0
        self.transactions = 0
        self.commit_lsn = 0
        self.end_lsn = 0
        self.commit_time = 0

        # What tells a bulk load from other segments.
        self.inserts_only = True
        self.shared_lsns = 0
        self.row_lsn = 0

    def scan(self, wire: bytearray, at: int, end: int) -> int:
        """Take messages from `wire[at:end]`, and return where the first one that was not taken starts."""
        if at < 0 or end > len(wire):
            raise ValueError("the range to scan is outside the buffer")
        data = wire
        payload = self.payload
        known_relid = -1
        wanted = False
        while at + _HEADER + 8 <= end and data[at] == _COPY_DATA and data[at + 5] == _LOG_DATA:
            following = at + 1 + read_u32(data, at + 1)
            body = at + _HEADER
            size = following - body
            if following > end or size < 8:
                break
            kind = data[body]
            if kind in (_INSERT, _UPDATE, _DELETE):
                fields = body + (5 if self.state == _SEGMENT else 1)
                if self.state == _IDLE or fields + 4 > following:
                    break
                if payload.size - self.boundary >= self.size_limit:
                    break
                relid = read_u32(data, fields)
                if relid != known_relid:
                    wanted = not self.dropping and relid in self.admitted
                    if not wanted and not self.is_unwanted(relid):
                        break
                    known_relid = relid
                if wanted:
                    if self.state == _SEGMENT:
                        self.enter(read_u32(data, body + 1))
                        lsn = read_u64(data, at + 6)
                        self.shared_lsns += lsn == self.row_lsn
                        self.row_lsn = lsn
                        self.inserts_only = self.inserts_only and kind == _INSERT
                    self.frame(kind, data, fields, following)
            elif kind == _BEGIN and self.state == _IDLE and size == _BEGIN_SIZE:
                lsn = read_u64(data, body + 1)
                # A payload with no whole transaction is a segment's, and must go out first.
                if lsn >= self.halt_lsn or payload.size >= self.block_limit or payload.size > self.boundary:
                    break
                self.state = _ORDINARY
                known_relid = -1
                self.finish_lsn = lsn
                self.xid = read_u32(data, body + 17)
                self.dropping = lsn == self.skip_lsn
                self.has_skipped = self.has_skipped or self.dropping
                if self.repeated and self.xid in self.repeated:
                    self.dropping = True
                self.frame(kind, data, body + 1, following)
            elif kind == _COMMIT and self.state == _ORDINARY and size == _COMMIT_SIZE:
                if read_u64(data, body + 2) != self.finish_lsn:
                    break
                self.state = _IDLE
                self.commit_lsn = self.finish_lsn
                self.end_lsn = read_u64(data, body + 10)
                self.commit_time = read_u64(data, body + 18) & 0x7FFFFFFFFFFFFFFF
                if payload.size == self.boundary + 4 + _BEGIN_SIZE and not self.dropping:
                    payload.size = (
                        self.boundary
                    )  # nothing in it is wanted; a skipped one stays, so that its end is stored
                else:
                    self.frame(kind, data, body + 1, following)
                    self.boundary = payload.size
                    self.transactions += 1
            else:
                break
            at = following
        return at

    def is_unwanted(self, relid: int) -> bool:
        return self.dropping or self.finish_lsn < self.unwanted.get(relid, 0)

    def enter(self, subxid: int) -> int:
        """Put a mark if the next change belongs to another subtransaction than the last."""
        if subxid != self.subxid and subxid != self.xid:
            self.payload.put_u32(1)
            self.payload.put_byte(_SAVEPOINT)
            self.subxids.put_u32(subxid)
        self.subxid = subxid
        return 0

    def clear(self) -> int:
        self.payload = Buffer(1024) if self.payload.capacity > 16 * self.size_limit else self.payload
        self.payload.size = self.subxids.size = 0
        self.admitted.clear()
        return 0

    def keep(self, frames: bytes) -> int:
        return self.payload.put(frames, 0, len(frames))

    def add(self, message: bytes) -> int:
        return self.frame(message[0], message, 1, len(message))

    def frame(self, kind: int, data: bytes | bytearray, start: int, end: int) -> int:
        self.payload.put_u32(1 + end - start)
        self.payload.put_byte(kind)
        self.payload.put(data, start, end - start)
        return 0
