"""The outbox: changes that are on their way to the change log, kept in two tables on the target.

A writer stores each payload in the transaction, and under the savepoint, that applies it. So the outbox has a change if
and only if the target has committed it. Rows are then assigned to *parts*, for good. A part always gives the same files
under the same names, and is deleted only once they are durable, so writing it again after a crash adds nothing.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress

import pyarrow as pa

from walbeam.io.arrow.images import relation_of
from walbeam.io.changelog.directory import LogDirectory
from walbeam.io.changelog.parquet_file import ROW_GROUP_SIZE, LogFile
from walbeam.io.postgres.connections import Connection
from walbeam.io.postgres.pipeline_mode import BoundStatement, Statement, command
from walbeam.io.state import lock_ids
from walbeam.io.target.writer import Writer
from walbeam.protocol.batches import Section
from walbeam.protocol.cells import Place, count_changes, split
from walbeam.protocol.changes import read_frames
from walbeam.protocol.lsn import format_lsn
from walbeam.protocol.messages import Column, Commit, CommitPrepared, Ending, Relation
from walbeam.protocol.runs import Kind, Run

PART_SIZE = 128 << 20  # before compression
_CODEC = "zstd"
# An entry's content is a line of JSON, which describes its tables, and then its frames.
_STORE = Statement(
    """INSERT INTO walbeam.outbox (subscription, slot, xid, lsn, commit_time, changes, size, content)
       VALUES ($1, $2, $3::text::int8, $4::text::pg_lsn, $5::text::int8, $6::text::int, $7::text::int, $8)"""
)
_STAMP = """
    UPDATE walbeam.outbox SET lsn = $4, commit_time = $5
    WHERE subscription = $1 AND slot = $2 AND xid = $3 AND lsn IS NULL"""
_UNCLAIMED = "FROM walbeam.outbox WHERE subscription = $1 AND lsn IS NOT NULL AND part IS NULL"
_CLAIM = f"""
    WITH due AS (
        SELECT id, sum(changes) OVER (PARTITION BY slot, lsn ORDER BY id) - changes AS before,
            (sum(size) OVER (ORDER BY lsn, id) - size) * greatest(1, sum(size) OVER () / $2::int8)
                / sum(size) OVER () AS share
        {_UNCLAIMED}
    ), shared AS (SELECT id, before, min(id) OVER (PARTITION BY share) AS part FROM due)
    UPDATE walbeam.outbox o SET part = s.part, changes_before = s.before FROM shared s WHERE o.id = s.id"""
_READ = """
    SELECT (lsn - '0/0')::int8, commit_time, xid, changes_before, size, content FROM walbeam.outbox
    WHERE subscription = $1 AND part = $2 ORDER BY lsn, id"""
# An attempt that is void and lacks a range will never have it.
_SETTLED_FILES = """
    SELECT staged, path, complete FROM (
        SELECT *, count(*) OVER (PARTITION BY source_oid, attempt, lsn) = ranges AS complete
        FROM walbeam.outbox_files WHERE subscription = $1) f
    WHERE complete OR NOT EXISTS (
        SELECT FROM walbeam.tables t WHERE (t.subscription, t.source_oid, t.attempt) = ($1, f.source_oid, f.attempt))
    ORDER BY path"""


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
            end = len(run.payload)
            if ending != run.ending:  # a later transaction of the block was refused
                end = next(at for at, frame in read_frames(run.payload, run.tables) if frame == ending)
            self._store(writer, run, run.payload[:end], ending)
        elif isinstance(ending, Commit | CommitPrepared):
            writer.add(command(_STAMP, *self._owner, run.xid, format_lsn(ending.lsn), ending.time))

    def _store(self, writer: Writer, run: Run, frames: bytes, ending: Ending | None) -> None:
        if changes := count_changes(frames):
            tables = ",".join(self._describe(table.definition) for table in run.tables.values())
            content = f"[{tables}]\n".encode() + frames
            commit = (format_lsn(ending.lsn), ending.time) if ending else (None, None)
            facts = command("", *self._owner, run.xid, *commit, changes, len(content)).parameters
            writer.add(BoundStatement(_STORE, [*facts, pa.compress(content, _CODEC, asbytes=True)], binary=True))

    def _describe(self, definition: bytes) -> str:
        if definition not in self._descriptions:
            self._descriptions[definition] = json.dumps(relation_of(definition, self._base_types))
        return self._descriptions[definition]


class Outbox:
    def __init__(self, target: Connection, subscription: str, directory: LogDirectory) -> None:
        self._target = target
        self._name = subscription
        self._directory = directory

    def waiting_size(self) -> int:
        return int(self._target.value(f"SELECT coalesce(sum(size), 0) {_UNCLAIMED}", self._name))

    def claim(self) -> None:
        """Assign all that has committed to parts of about equal size."""
        with self._target.transaction():
            self._target.run("SELECT pg_advisory_xact_lock($1::int, hashtext($2))", lock_ids.OUTBOX_CLAIM, self._name)
            self._target.run(_CLAIM, self._name, PART_SIZE)

    def parts(self) -> list[int]:
        query = """
            SELECT part FROM walbeam.outbox WHERE subscription = $1 AND part IS NOT NULL
            GROUP BY part ORDER BY min(lsn), part"""
        return [part for (part,) in self._target.rows(query, self._name)]

    def stage(self, part: int) -> list[tuple[str, str]]:
        """Write a part's files, and give the staged name and the final path of each."""
        files: dict[Relation, LogFile] = {}
        first_lsn = pending = 0
        for place, relations, frames in self._read(part):
            first_lsn = first_lsn or place.lsn
            for relation in relations:
                files[relation] = files.get(relation) or LogFile(self._directory, relation)
            split(frames, {relation.relid: files[relation].cells for relation in relations}, place)
            pending += len(frames)
            if pending >= ROW_GROUP_SIZE:
                pending = 0
                for file in files.values():
                    file.flush()
        return [
            (staged, f"{file.folder}/{first_lsn:016X}-{part}-{number}.parquet")
            for number, file in enumerate(files.values())
            if (staged := file.finish())
        ]

    def _read(self, part: int) -> Iterator[tuple[Place, list[Relation], bytes]]:
        """One statement, so it sees the whole part or none of it."""
        last_line, relations = b"", []
        for *place, size, content in self._target.cursor(binary=True).stream(_READ, (self._name, part)):
            line, _, frames = pa.decompress(content, size, _CODEC, asbytes=True).partition(b"\n")
            if line != last_line:
                last_line = line
                relations = [
                    Relation(relid, schema, name, identity, tuple(Column(*column) for column in columns))
                    for relid, schema, name, identity, columns in json.loads(line)
                ]
            yield Place(*place), relations, frames

    def publish(self, part: int, files: list[tuple[str, str]]) -> None:
        for staged, path in files:
            self._directory.publish(staged, path)
        self._target.run("DELETE FROM walbeam.outbox WHERE subscription = $1 AND part = $2", self._name, part)

    def settle_copies(self) -> None:
        """Publish the files of each copy that is complete, and discard those of attempts that have failed."""
        files = self._target.rows(_SETTLED_FILES, self._name)
        if not files:
            return
        chosen = "subscription = $1 AND staged = ANY ($2::text[])", self._name, [staged for staged, _, _ in files]
        # Ranges commit without waiting for the disk. A commit that does wait makes them durable too.
        self._target.run(f"UPDATE walbeam.outbox_files SET ranges = ranges WHERE {chosen[0]}", *chosen[1:])
        for staged, path, complete in files:
            if not complete:
                self._directory.discard(staged)
            elif path:
                with suppress(FileNotFoundError):  # published just before a crash
                    self._directory.publish(staged, path)
        self._target.run(f"DELETE FROM walbeam.outbox_files WHERE {chosen[0]}", *chosen[1:])

    def discard_leftovers(self) -> None:
        """Remove what a crash has left half-written. BoundStatement it only while nothing writes to the log."""
        query = "SELECT staged FROM walbeam.outbox_files WHERE subscription = $1"
        recorded = {staged for (staged,) in self._target.rows(query, self._name)}
        for entry in self._directory.staging.iterdir():
            if entry.name not in recorded:
                self._directory.discard(entry.name)
