"""A stream's mappings and writers, where its own schema changes alter the target's tables as it goes."""

from __future__ import annotations

import threading
from dataclasses import replace
from itertools import chain, pairwise
from typing import Any

from walbeam.errors import Feature, RestartNeeded
from walbeam.io.ddl.follow import SchemaFollower
from walbeam.io.ddl.owner_rows import write_as_owner
from walbeam.io.postgres.catalog import TargetTable, describe_tables
from walbeam.io.postgres.connections import Connection
from walbeam.io.target import barriers
from walbeam.io.target.as_owner import code_owner
from walbeam.io.target.mapping import Mapping
from walbeam.io.target.relations import Mappings, Misfit, Subscribed
from walbeam.io.target.replay import replay
from walbeam.io.target.writer import AfterSection, Destination, Writer
from walbeam.protocol import messages, schema_changes
from walbeam.protocol.batches import Batch, Section
from walbeam.protocol.changes import Change, frames, read_changes
from walbeam.protocol.messages import Relation
from walbeam.protocol.runs import Run, Table


def _code_owner(connection: Connection, definition: bytes, target: TargetTable) -> str:
    relation = messages.decode(definition)
    assert isinstance(relation, Relation)
    return code_owner(connection, target, [column.name for column in relation.columns])


class FollowingMappings(Mappings):
    """A table whose changes are no longer wanted, as when it awaits a new copy, is mapped as if it were missing."""

    def __init__(self, follower: SchemaFollower, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.follower = follower
        self._owners: dict[int, str] = {}  # by version, of the tables that only their owners may write to
        self._is_read_ahead = False  # of a schema change, so the target's catalog may not fit what Read sees
        self._confirmed: set[int] | None = None  # the versions that were read since the last schema change, if any

    def announce(self, content: bytes) -> None:
        """For Read, at each schema change."""
        self._is_read_ahead = True
        for relid, name in self.follower.announced_tables(content).items():
            self._subscribed.setdefault(relid, Subscribed(name))

    def doubt(self) -> None:
        """Have each table looked up again before its next change."""
        self._confirmed = set()

    def is_doubtful(self, run: Run) -> bool:
        confirmed = self._confirmed
        return confirmed is not None and any(table.version not in confirmed for table in run.tables.values())

    def is_current(self, run: Run) -> bool:
        return not self.is_doubtful(run) and not self.owners(run) and super().is_current(run)

    def owners(self, run: Run) -> dict[int, str]:
        owners = self._owners
        return {relid: owners[table.version] for relid, table in run.tables.items() if table.version in owners}

    def reread(self, connection: Connection, run: Run) -> Run:
        confirmed, current = self._confirmed, super().reread(connection, run)
        if confirmed is not None:
            confirmed.update(table.version for table in current.tables.values())
        return current

    def _first_mapping(self, definition: bytes, relation: Relation) -> Table | int:
        if self._is_read_ahead:  # the writer looks it up
            return self._note(self._connection, definition, None)
        return super()._first_mapping(definition, relation)

    def _find_targets(self, connection: Connection, relations: list[Relation]) -> list[TargetTable | None]:
        current = self.follower.current_tables(connection, [relation.relid for relation in relations])
        names = {relid: self._rename(name) for relid, name in current.items()}
        found = describe_tables(connection, list(set(names.values())))
        return [found.get(names[each.relid]) if each.relid in names else None for each in relations]

    def _state_of(self, connection: Connection, definition: bytes, target: TargetTable) -> object:
        """The stamp misses the renaming of a type, a new check, and a second change in one transaction."""
        return hash(repr(target)), _code_owner(connection, definition, target)

    def _map(
        self, connection: Connection, definition: bytes, target: TargetTable | None, version: int
    ) -> tuple[Table, Mapping | Misfit]:
        if target and (owner := _code_owner(connection, definition, target)):
            if self.binary:
                raise RestartNeeded(
                    f"{target.name} is written as {owner}, which needs the text format.", {Feature.BINARY}
                )
            self._owners[version] = owner
        return super()._map(connection, definition, target, version)

    def _as_applied(self, connection: Connection, relation: Relation, target: TargetTable) -> Relation:
        return relation


class FollowingWriter(Writer):
    def __init__(
        self, mappings: FollowingMappings, destination: Destination, purpose: str, stop: threading.Event
    ) -> None:
        super().__init__(destination, purpose, stop)
        self._following = mappings
        self._has_altered = False

    def apply(self, batch: Batch, after: AfterSection | None = None) -> None:
        run = batch.run
        if schema_changes.RELID not in run.tables:
            super().apply(batch, after)
            return
        self._begin()
        self._send_due()
        self._has_altered = True
        for change in read_changes(run.payload, run.tables, 0, len(run.payload)):
            assert isinstance(change, Change) and change.new and isinstance(change.new[0], bytes)
            statements = self._following.follower.apply(self._pipeline, change.new[0], run.finish_lsn)
            self._following.doubt()
            if after and (payload := schema_changes.as_payload(statements)):
                after(self, replace(run, payload=payload), Section(0, len(payload), []))

    def refreshed(self, run: Run) -> Run:
        if not self._following.is_doubtful(self._following.with_newest(run)):
            return super().refreshed(run)
        self._attempt([])
        return self._following.reread(self.connection, run)

    def _apply_with_care(self, run: Run, has_failed: bool) -> None:
        current = self.refreshed(run)
        if misfits := self._following.misfits(current):
            unwanted = misfits.keys() - self._following.follower.current_tables(self.connection, misfits).keys()
            current = barriers.without_tables(current, unwanted) if unwanted else current
        if self._following.owners(current):
            self._apply_as_owners(current)
        else:
            super()._apply_with_care(current, has_failed and current is run)

    def _apply_as_owners(self, run: Run) -> None:
        """Between two TRUNCATEs, the tables of different owners are independent, since no foreign key is checked."""
        owners = self._following.owners(run)
        truncates = (ends for ends in frames(run.payload) if run.payload[ends[0] + 4] == ord("T"))
        for start, end in pairwise([0, *chain.from_iterable(truncates), len(run.payload)]):
            part = barriers.excerpt(run, start, end)
            if part.payload[4:5] == b"T":
                replay(self._context, part, 0, len(part.payload))
                continue
            super()._apply_with_care(barriers.without_tables(part, owners), has_failed=False)
            for relid, owner in owners.items():
                own = barriers.without_tables(part, part.tables.keys() - {relid})
                self._attempt([])
                write_as_owner(self.connection, self._binder, own, owner)

    def _reset(self) -> None:
        super()._reset()
        if self._has_altered:  # the other writers now see the change, or it has been rolled back
            self._following.doubt()
            self._has_altered = False
