"""What one message of the publisher's event trigger says, and what a stream needs to know to follow it."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from walbeam.io.ddl.facts import Address, Facts
from walbeam.io.postgres.catalog import TableName


class Touched(NamedTuple):
    facts: Facts
    command: str  # that named the object itself; empty if it has changed along with another
    is_locked: bool  # the transaction has written its catalog row, so no other can until the commit
    published_as: Mapping[str, int]  # by publication, the table in whose name its rows are sent
    has_rows: bool

    @property
    def is_created(self) -> bool:
        return self.command.startswith(("CREATE", "SELECT"))


class Dropped(NamedTuple):
    address: Address
    type: str
    identity: str
    names: list[str]
    is_cascaded: bool


class SchemaChange(NamedTuple):
    """A statement can send three of these: for a table that it rewrites, for what it drops, and for the rest."""

    command: str
    objects: list[Touched]
    dropped: list[Dropped]
    rewritten: int | None
    failure: str | None


def parse(content: bytes) -> SchemaChange:
    def touched(found: dict[str, Any]) -> Touched:
        extras = (found.get("published_as") or {}, bool(found.get("has_rows")))
        return Touched(Facts.load(found), found["command"] or "", found["is_locked"], *extras)

    sent = json.loads(content)
    dropped = [Dropped(**each | {"address": Address(*each["address"])}) for each in sent.get("dropped", ())]
    objects = list(map(touched, sent.get("objects", ())))
    return SchemaChange(sent["command"], objects, dropped, sent.get("rewritten"), sent.get("failure"))


@dataclass(frozen=True)
class Following:
    """A subscription's terms for following schema changes."""

    subscription: str
    key: bytes  # that the event trigger signs with
    since: int  # the stored definitions include the transactions that finish below this
    publisher_version: int
    publications: list[str]
    is_whole: bool  # a publication has all tables, and the table map renames none
    sends_generated: bool
    has_step: bool
    rename: Callable[[TableName], TableName]
    mapped: frozenset[tuple[str, ...]]  # the schemas and tables that the table map names

    def publishes(self, table: Touched) -> bool:
        return self.holder(table) is not None

    def holder(self, table: Touched) -> int | None:
        """The table in whose name the subscription gets this one's rows. 0 stands for each partition's own."""
        holders = [oid for name, oid in table.published_as.items() if name in self.publications]
        return max(holders, key=lambda oid: (oid not in (0, table.facts.oid), oid), default=None)
