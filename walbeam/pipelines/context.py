"""What the parts of a running subscription share, from one connecting until the next."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from walbeam.errors import RefusedError
from walbeam.io.postgres.catalog import TableName
from walbeam.io.postgres.connections import Connection, describe, is_transient
from walbeam.io.source.dialer import Dialer
from walbeam.io.source.publications import PublishedTable
from walbeam.io.state.store import Store, StoredSubscription, StoredTable
from walbeam.io.stream import StreamPlan
from walbeam.io.target.relations import Subscribed
from walbeam.options import RunOptions, Subscription
from walbeam.runners import Engine

if TYPE_CHECKING:
    from walbeam.transforms.copy_rows import RowWork
    from walbeam.transforms.wiring import Wiring

_LONGEST_DELAY_S = 30.0


def retry_delay(failures: int) -> float:
    return min(0.25 * 2.0 ** min(failures, 10), _LONGEST_DELAY_S)


def log_retry(error: BaseException, delay: float) -> None:
    text = describe(error)
    logging.getLogger("walbeam").error("%s\nTrying again in %.1f s.", text[:1].upper() + text[1:], delay)


@dataclass
class Context:
    """The connections belong to the supervising thread."""

    subscription: Subscription
    options: RunOptions
    engine: Engine
    source: Connection
    dialer: Dialer
    store: Store
    owner: int
    stored: StoredSubscription
    spill_folder: str
    wake: threading.Event  # has the supervisor look again at once
    published: list[PublishedTable] = field(default_factory=list)
    rename: Callable[[TableName], TableName] = lambda name: name
    rewrite: RowWork | None = None  # the user's step and the change log, which both read the text format
    wiring: Wiring | None = None  # the user's own

    def may_retry(self, error: BaseException) -> bool:
        return is_transient(error) or (isinstance(error, RefusedError) and not self.options.stops_on_error)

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
            particulars["allow_binary"] = False
        shared = (self.subscription, self.options, self.stored, self.owner)
        return StreamPlan(
            *shared, slot, position, subscribed, self.published, self.rename, self.spill_folder, **particulars
        )
