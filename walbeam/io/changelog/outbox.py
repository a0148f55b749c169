"""Puts changes into the outbox on the target, and moves them from there into the change log's files.

A part of the outbox always gives the same files under the same names, and is deleted only once they are durable. So
writing it again after a crash adds nothing.
"""

from __future__ import annotations

import io
import json
from collections.abc import Mapping
from contextlib import suppress

import pyarrow as pa

from walbeam.io.arrow.images import relation_of
from walbeam.io.arrow.slices import slice_frames
from walbeam.io.changelog.directory import LogDirectory
from walbeam.io.changelog.table_files import PartFiles
from walbeam.io.state.outbox import Entry, Outbox, stamp_entries, store_entry
from walbeam.io.target.writer import Writer
from walbeam.protocol.batches import Section
from walbeam.protocol.cells import Place, count_changes
from walbeam.protocol.messages import Column, Commit, CommitPrepared, Ending, Relation
from walbeam.protocol.runs import Kind, Run

# An entry's content is a line of JSON, which describes its tables, and then its frames.
_CODEC = "zstd"


class Recorder:
    """Adds what one stream's writers apply to the outbox. Its methods run on their threads."""

    def __init__(self, subscription: str, slot: str, base_types: Mapping[int, int]) -> None:
        self._owner = (subscription, slot)
        self._base_types = base_types
        self._descriptions: dict[bytes, str] = {}

    def after_section(self, writer: Writer, run: Run, section: Section) -> None:
        self._store(writer, run, run.payload[section.start : section.end], None)

    def before_commit(self, writer: Writer, run: Run, ending: Ending) -> None:
        if run.kind is Kind.BLOCK:
            self._store(writer, run, run.payload, ending)
        elif isinstance(ending, Commit | CommitPrepared):
            writer.add(stamp_entries(*self._owner, run.xid, ending))

    def _store(self, writer: Writer, run: Run, frames: bytes, ending: Ending | None) -> None:
        if changes := count_changes(frames):
            line = f"[{','.join(self._describe(table.definition) for table in run.tables.values())}]\n".encode()
            # Compressed apart, so that a large row is not copied first. They decompress as one.
            content = b"".join([pa.compress(piece, _CODEC, asbytes=True) for piece in (line, frames)])
            writer.add(store_entry(*self._owner, run.xid, ending, changes, len(line) + len(frames), content))

    def _describe(self, definition: bytes) -> str:
        if definition not in self._descriptions:
            self._descriptions[definition] = json.dumps(relation_of(definition, self._base_types))
        return self._descriptions[definition]


def _unpack(entry: Entry) -> tuple[bytes, bytes]:
    """The line that describes the entry's tables, and its frames."""
    with io.BufferedReader(pa.CompressedInputStream(pa.BufferReader(entry.content), _CODEC)) as content:
        line = content.readline()
        return line, content.read(entry.size - len(line))


def _relations(line: bytes) -> list[Relation]:
    return [
        Relation(relid, schema, name, identity, tuple(Column(*column) for column in columns), *encoding)
        for relid, schema, name, identity, columns, *encoding in json.loads(line)
    ]


def write_part(outbox: Outbox, directory: LogDirectory, part: int) -> None:
    """Turn a part into files, publish them, and delete the part."""
    files, first_lsn, last_line, relations = PartFiles(directory), 0, b"", []
    for entry in outbox.entries(part):
        first_lsn = first_lsn or entry.lsn
        place = Place(entry.lsn, entry.commit_time, entry.xid, entry.changes_before)
        line, frames = _unpack(entry)
        if line != last_line:
            last_line, relations = line, _relations(line)
        slices = slice_frames(frames, max(len(relation.columns) for relation in relations))
        del entry, frames  # a large row is held only once while it is written
        while slices:
            files.add(slices.pop(0), relations, place)
            files.make_room()
    for name, path in files.finish(f"{first_lsn:016X}-{part}"):
        directory.publish(name, path)
    outbox.delete_part(part)


def settle_copies(outbox: Outbox, directory: LogDirectory) -> None:
    """Publish the files of each copy that is complete, and discard those of attempts that have failed."""
    if files := outbox.settled_files():
        for (name, path), complete in files.items():
            if not complete:
                directory.discard(name)
            elif path:
                with suppress(FileNotFoundError):  # published just before a crash
                    directory.publish(name, path)
        outbox.delete_files([file.name for file in files])


def discard_leftovers(outbox: Outbox, directory: LogDirectory) -> None:
    """Remove what a crash has left half-written. Call it only while nothing writes to the log."""
    for name in {entry.name for entry in directory.staging.iterdir()} - outbox.staged_names():
        directory.discard(name)
