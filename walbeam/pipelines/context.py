"""What the parts of a running subscription share, from one connecting until the next."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from walbeam.errors import Feature, RefusedError
from walbeam.io.ddl import capture
from walbeam.io.ddl.changes import Following
from walbeam.io.postgres.catalog import TableName
from walbeam.io.postgres.connections import Connection, is_transient
from walbeam.io.source.publications import PublishedTable
from walbeam.io.state.followed_objects import CAPTURE
from walbeam.io.state.store import Store, StoredSubscription, StoredTable
from walbeam.io.state.stored_settings import StoredSettings
from walbeam.io.stream import StreamPlan
from walbeam.io.target.relations import Subscribed
from walbeam.options import RunOptions, Subscription
from walbeam.protocol.batches import Batch
from walbeam.protocol.encodings import wire_encoding
from walbeam.protocol.runs import Run
from walbeam.runners import Engine

if TYPE_CHECKING:
    from walbeam.transforms.copy_rows import RowWork
    from walbeam.transforms.wiring import Wiring


def _replan(run: Run) -> Batch:
    from walbeam.transforms.plan import plan  # loads Beam

    return plan(run)


@dataclass
class Context:
    """The connections belong to the supervising thread."""

    subscription: Subscription
    options: RunOptions
    engine: Engine
    source: Connection
    store: Store
    owner: int
    stored: StoredSubscription
    spill_folder: str
    wake: threading.Event  # has the supervisor look again at once
    published: list[PublishedTable] = field(default_factory=list)
    rename: Callable[[TableName], TableName] = lambda name: name
    rewrite: RowWork | None = None  # the user's step and the change log, which both read the text format
    wiring: Wiring | None = None  # the user's own
    awaits_stream: set[int] = field(default_factory=set)  # positions that copies wait for the main stream to reach

    def __post_init__(self) -> None:
        self.server_encodings = (self.source.server_encoding, self.store.connection.server_encoding)

    def encoding(self) -> str:
        """The one that rows travel in."""
        names = (name for table in self.published for name in (table.label, *(column.name for column in table.columns)))
        needs_text = bool(self.rewrite) or not all(name.isascii() for name in (*self.stored.publications, *names))
        return wire_encoding(*self.server_encodings, needs_text)

    def may_retry(self, error: BaseException) -> bool:
        return is_transient(error) or (isinstance(error, RefusedError) and not self.options.stops_on_error)

    def following(self, source: Connection) -> Following:
        stored, settings = self.stored, StoredSettings.load(self.stored.settings)
        has_all_tables, sends_generated = capture.publication_terms(source, stored.publications)
        return Following(
            subscription=stored.name,
            key=capture.signing_key(source, stored.name),
            since=stored.settings.get(CAPTURE, {}).get("since", 0),
            publisher_version=source.info.server_version,
            publications=stored.publications,
            is_whole=has_all_tables and not settings.table_map,
            sends_generated=sends_generated,
            has_step=bool(settings.step),
            rename=self.rename,
            mapped=frozenset(settings.table_map),
        )

    def stream_plan(self, slot: str, position: int, tables: Iterable[StoredTable], **particulars: Any) -> StreamPlan:
        subscribed = {
            table.source_oid: Subscribed(
                TableName(table.schema_name, table.table_name),
                table.start_lsn if table.start_lsn and table.start_lsn > position else 0,
                table.published,
            )
            for table in tables
        }
        if self.rewrite:
            # A chunk that is read through SQL can wait in a file, before a step has masked its rows.
            particulars["without"] |= {Feature.BINARY, *([Feature.SQL_DECODING] if self.rewrite.step else [])}
        shared = (self.subscription, self.options, self.stored, self.owner)
        return StreamPlan(
            *shared,
            slot,
            position,
            subscribed,
            self.published,
            self.rename,
            self.spill_folder,
            _replan,
            self.encoding(),
            following=self.following(self.source) if self.options.follow_ddl else None,
            **particulars,
        )
