"""Folds a payload's changes into their net effect on each table. This is the hot loop. Compiled; see the .pxd.

A *history* follows one row from the first time that the payload touches it. It has an origin (the key that it has on
the target now, or none if the payload inserts it) and a chain of versions, one for each change, newest first. Each key
has a holder: the history that has it at this point of the payload. Histories, keys and versions are numbers that index
arrays, so a change costs no Python object.

The operations keep what row-by-row replay would have checked. A history with an origin must find its row. A key that
was assumed to be free is checked by the target's unique index if a row ends up there, and by a probe if none does.
Whatever cannot be folded, such as two inserts of one key, is left in order for the replay to judge.
"""

from __future__ import annotations

from array import array

import cython

from walbeam.errors import ProtocolError
from walbeam.protocol.batches import Copy, Delete, InOrder, Insert, Operation, ProbeAbsent, Section, Update
from walbeam.protocol.runs import Matching, Table

if not cython.compiled:
    from walbeam.protocol.buffer import Buffer, read_u32
    from walbeam.protocol.tuples import ChangeParser, skip_cell
    from walbeam.transforms.encode import ArrayWriter, CopyWriter, likely_size
    from walbeam.transforms.keys import KeyIndex, numbers

_INSERT, _UPDATE, _DELETE, _TRUNCATE, _SAVEPOINT, _UNCHANGED = b"IUDTXu"
_NONE = -2
_UNKNOWN = -1  # the holder of a key that the payload has not touched yet
_MIN_CHANGES = 4  # fewer are as quick one by one
_MIN_COPY_ROWS = 400  # COPY costs round trips of its own
_BOOLEAN_OID = 16
_FLAGS = b"b\0\0\0\1\0b\0\0\0\1\1"  # false and true, as cells


class _Shape:
    """A table's definition in the form that the loop needs, and its histories since the last flush."""

    def __init__(self, relid: int, table: Table) -> None:
        self.relid = relid
        self.table = table
        self.width = len(table.element_types)
        self.key_width = len(table.key)
        self.key = array("q", [*table.key, 0])
        self.unique = table.matching is Matching.KEY
        self.inserts_only = table.matching is Matching.NONE
        self.in_order = table.in_order or self.width == 0
        self.parser = ChangeParser(self.width, table.binary)
        self.old_cells = self.parser.old_cells
        self.new_cells = self.parser.new_cells
        self.listed = False
        self.moved = self.frees = False
        self.first_history = self.last_history = _NONE
        self.vacated: list[int] = []


def _count_rows(payload: bytes) -> tuple[int, int]:
    """Give the number of row changes, and how many of them are inserts."""
    data = payload
    rows = inserts = at = 0
    while at + 5 <= len(payload) and read_u32(data, at) > 0:
        rows += data[at + 4] in (_INSERT, _UPDATE, _DELETE)
        inserts += data[at + 4] == _INSERT
        at += 4 + read_u32(data, at)
    if at != len(payload):
        raise ProtocolError("a run's payload is truncated")
    return rows, inserts


class Folder:
    def __init__(self, payload: bytes, tables: dict[int, Table], all_keys: bool = True) -> None:
        """Without `all_keys`, a payload of only inserts gets no index: it has nothing to fold."""
        capacity, inserts = _count_rows(payload)
        self.keyed = all_keys or inserts < capacity
        most_keys = 2 * capacity - inserts if self.keyed else 0
        self.payload = payload
        self.data = payload
        self.tables = tables
        self.shapes: dict[int, _Shape] = {}
        self.keys = KeyIndex(most_keys)
        self.holder = numbers(most_keys)
        self.assumed_free = bytearray(most_keys + 1)
        self.origin = numbers(capacity)
        self.latest = numbers(capacity)
        self.next_history = numbers(capacity)
        self.duplicate = numbers(capacity)  # the holder before this one, where equal rows share a key
        self.frame_at = numbers(capacity)
        self.row_at = numbers(capacity)  # of the new tuple; 0 for a delete
        self.earlier = numbers(capacity)
        self.histories = self.versions = self.changes = 0
        self.unfolded = False  # some changes have no keys in the index
        self.freeing_tables: set[int] = set()
        self.operations: list[Operation] = []

        # The changes since the last flush.
        self.touched: list[_Shape] = []
        self.unflushed_start = self.unflushed_changes = 0
        self.irregular = False

    def fold(self, keep_savepoints: bool) -> list[Section]:
        """With `keep_savepoints`, nothing is folded across a savepoint, since the transaction may roll back to it."""
        data = self.data
        sections = []
        shape = None
        start = at = 0
        end = len(self.payload)
        while at < end:
            following = at + 4 + read_u32(data, at)
            kind = data[at + 4]
            if kind in (_INSERT, _UPDATE, _DELETE):
                if at + 10 > following:
                    raise ProtocolError("the publisher sent a truncated row change")
                relid = read_u32(data, at + 5)
                if shape is None or shape.relid != relid:
                    shape = self.shape_of(relid)
                self.changes += 1
                if shape.in_order or (shape.inserts_only and kind != _INSERT):
                    self.flush(at)
                    self.go_in_order(at, following)
                    self.unfolded = True
                else:
                    self.take(shape, kind, at, following)
            elif kind == _TRUNCATE:
                self.changes += 1
                self.flush(at)
                self.go_in_order(at, following)
                self.unfolded = True
            elif kind == _SAVEPOINT and keep_savepoints:
                self.flush(at)
                sections.append(Section(start, at, self.operations))
                self.operations = []
                start = self.unflushed_start = following
            at = following
        self.flush(end)
        sections.append(Section(start, end, self.operations))
        return sections

    def key_hashes(self) -> bytes:
        return self.keys.all_hashes()

    def shape_of(self, relid: int) -> _Shape:
        if relid not in self.shapes:
            if relid not in self.tables:
                raise ProtocolError(f"a run has a change to table {relid}, but not its definition")
            self.shapes[relid] = _Shape(relid, self.tables[relid])
        return self.shapes[relid]

    def take(self, shape: _Shape, kind: int, at: int, end: int) -> int:
        data = self.data
        shape.parser.parse(data, at + 4, end)
        has_old = shape.parser.old_at != 0
        new_at = shape.parser.new_at
        self.unflushed_changes += 1
        if not shape.listed:
            shape.listed = True
            self.touched.append(shape)
        if kind == _INSERT:
            for column in range(shape.width):  # a row filter can make such an insert out of an update
                self.irregular = self.irregular or data[shape.new_cells[column]] == _UNCHANGED
            history = self.start_history(shape, _NONE)
            if self.keyed and not shape.inserts_only:
                self.arrive(shape, self.key_of(shape, True, False), history)
            return self.add_version(history, at, new_at)
        key = self.key_of(shape, not has_old, False)
        history = self.leave(shape, key)
        new_key = _NONE if kind == _DELETE else self.key_of(shape, True, True) if has_old else key
        shape.frees = shape.frees or new_key != key
        if new_key != key and self.assumed_free[key] == 1:
            self.assumed_free[key] = 2
            shape.vacated.append(key)
        if kind != _DELETE:
            shape.moved = shape.moved or new_key != key
            self.arrive(shape, new_key, history)
        return self.add_version(history, at, new_at)

    def key_of(self, shape: _Shape, new: bool, has_old: bool) -> int:
        data = self.data
        store = self.keys.store
        store.put_u32(shape.relid)
        for place in range(shape.key_width):
            column = shape.key[place]
            cell = shape.new_cells[column] if new else shape.old_cells[column]
            if data[cell] == _UNCHANGED and has_old:
                cell = shape.old_cells[column]
            self.irregular = self.irregular or data[cell] == _UNCHANGED
            store.put(data, cell, skip_cell(data, cell) - cell)
        return self.keys.intern()

    def start_history(self, shape: _Shape, origin: int) -> int:
        history = self.histories
        self.histories += 1
        self.origin[history] = origin
        self.latest[history] = self.next_history[history] = self.duplicate[history] = _NONE
        if shape.first_history == _NONE:
            shape.first_history = history
        else:
            self.next_history[shape.last_history] = history
        shape.last_history = history
        return history

    def leave(self, shape: _Shape, key: int) -> int:
        """Take a row off its key."""
        history = self.holder[key]
        if history < 0:
            self.irregular = self.irregular or (shape.unique and history == _NONE)
            history = self.start_history(shape, key)
        self.holder[key] = self.duplicate[history]
        return history

    def arrive(self, shape: _Shape, key: int, history: int) -> int:
        if shape.unique and self.holder[key] == _UNKNOWN:
            self.assumed_free[key] = 1
        self.irregular = self.irregular or (shape.unique and self.holder[key] >= 0)
        self.duplicate[history] = self.holder[key] if self.holder[key] >= 0 else _NONE
        self.holder[key] = history
        return 0

    def add_version(self, history: int, frame_at: int, row_at: int) -> int:
        self.frame_at[self.versions] = frame_at
        self.row_at[self.versions] = row_at
        self.earlier[self.versions] = self.latest[history]
        self.latest[history] = self.versions
        self.versions += 1
        return 0

    def flush(self, end: int) -> int:
        if self.unflushed_changes == 0:
            return 0
        operations = []
        self.irregular = self.irregular or self.unflushed_changes < _MIN_CHANGES
        for shape in self.touched:
            if not self.irregular:
                operations += self.net_effect(shape)
            if shape.frees:
                self.freeing_tables.add(shape.relid)
            shape.listed = shape.moved = False
            shape.first_history = _NONE
            shape.vacated = []
        if self.irregular:
            self.go_in_order(self.unflushed_start, end)
        else:
            self.operations += operations
        self.keys.forget()
        self.touched = []
        self.unflushed_start = end
        self.unflushed_changes = 0
        self.irregular = False
        return 0

    def go_in_order(self, start: int, end: int) -> int:
        last = self.operations[-1] if self.operations else None
        if isinstance(last, InOrder):
            self.operations[-1] = InOrder(last.start, end)
        else:
            self.operations.append(InOrder(start, end))
        self.unflushed_start = end
        return 0

    def net_effect(self, shape: _Shape) -> list[Operation]:
        deleted, updated, inserted, probed = [], [], [], []
        history = shape.first_history
        while history != _NONE:
            survives = self.row_at[self.latest[history]] != 0
            if self.origin[history] == _NONE:
                if survives:
                    inserted.append(history)
            elif not survives:
                deleted.append(history)
            else:
                updated.append(history)
            history = self.next_history[history]
        for key in shape.vacated:
            if self.holder[key] == _NONE:
                probed.append(key)

        # Deletes come first and inserts last, so that a unique value is usually free before it is taken again.
        operations: list[Operation] = []
        if deleted:
            keys = self.key_arrays(shape, [self.origin[history] for history in deleted])
            operations.append(Delete(shape.relid, len(deleted), keys, self.sources(deleted)))
        if probed:
            operations.append(ProbeAbsent(shape.relid, len(probed), self.key_arrays(shape, probed)))
        if updated:
            operations.append(self.update(shape, updated))
        if inserted:
            operations.append(self.insert(shape, inserted))
        return operations

    def sources(self, histories: list[int]) -> bytes:
        out = Buffer(8 * len(histories))
        for row, history in enumerate(histories):
            version = self.latest[history]
            while version != _NONE:
                out.put_u32(row)
                out.put_u32(self.frame_at[version])
                version = self.earlier[version]
        return out.copy(0, out.size)

    def gather(self, shape: _Shape, history: int) -> int:
        """Put a history's newest value for each column in `new_cells`."""
        data = self.data
        version = self.latest[history]
        newest = True
        missing = 1
        while missing and version != _NONE:
            at = self.row_at[version] + 3
            missing = 0
            for column in range(shape.width):
                if newest or data[shape.new_cells[column]] == _UNCHANGED:
                    shape.new_cells[column] = at
                    missing += data[at] == _UNCHANGED
                at = skip_cell(data, at)
            version = self.earlier[version]
            newest = False
        return 0

    def key_arrays(self, shape: _Shape, keys: list[int]) -> list[bytes]:
        element_types = [shape.table.element_types[column] for column in shape.table.key]
        arrays = ArrayWriter(element_types, len(keys), self.keys.store.size)
        data = self.keys.store.data
        for key in keys:
            at = self.keys.starts[key] + 4
            for place in range(shape.key_width):
                arrays.add(place, data, at)
                at = skip_cell(data, at)
        return [arrays.array(place) for place in range(shape.key_width)]

    def update(self, shape: _Shape, histories: list[int]) -> Update:
        rows = len(histories)
        arrays = ArrayWriter(shape.table.element_types, rows, len(self.payload))
        kept = array("q", [0]) * shape.width
        for history in histories:
            self.gather(shape, history)
            for column in range(shape.width):
                cell = shape.new_cells[column]
                arrays.add(column, self.data, cell)
                kept[column] += self.data[cell] == _UNCHANGED
        settled = () if shape.moved else shape.table.key
        columns = [column for column in range(shape.width) if kept[column] < rows and column not in settled]
        partial = [column for column in columns if kept[column]]
        flags = ArrayWriter([_BOOLEAN_OID] * len(partial), rows, 2 * len(partial) * rows)
        if partial:
            for history in histories:
                self.gather(shape, history)
                for place, column in enumerate(partial):
                    flags.add(place, _FLAGS, 6 if self.data[shape.new_cells[column]] == _UNCHANGED else 0)
        keys = self.key_arrays(shape, [self.origin[history] for history in histories])
        values = [arrays.array(column) for column in columns]
        unchanged = [flags.array(place) for place in range(len(partial))]
        return Update(
            shape.relid, rows, keys, tuple(columns), values, tuple(partial), unchanged, self.sources(histories)
        )

    def insert(self, shape: _Shape, histories: list[int]) -> Copy | Insert:
        # Where a key was taken and freed again, a conflict on it may belong to a change that left no row.
        sources = b"" if shape.vacated else self.sources(histories)
        if len(histories) >= _MIN_COPY_ROWS:
            writer = CopyWriter(shape.table.binary, likely_size((shape.width + 1) * len(histories), len(self.payload)))
            for history in histories:
                self.gather(shape, history)
                writer.add(self.data, shape.new_cells, shape.width)
            return Copy(shape.relid, len(histories), writer.finish(), sources)
        arrays = ArrayWriter(shape.table.element_types, len(histories), len(self.payload))
        for history in histories:
            self.gather(shape, history)
            for column in range(shape.width):
                arrays.add(column, self.data, shape.new_cells[column])
        return Insert(shape.relid, len(histories), [arrays.array(column) for column in range(shape.width)], sources)
