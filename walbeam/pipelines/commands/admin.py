"""Changes to a subscription that work whether or not it is running. A running one notices them within a second."""

from __future__ import annotations

import logging
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from operator import attrgetter

from walbeam.errors import PrerequisiteError
from walbeam.io.ddl import capture
from walbeam.io.postgres.catalog import TableName
from walbeam.io.postgres.connections import SILENCE_LIMIT_S, Connection, UnreachableError, connect, literal
from walbeam.io.source import slots
from walbeam.io.source.publications import find_publications, published_tables
from walbeam.io.state.lease import Lease, drop_origins
from walbeam.io.state.store import BEHIND, Store, StoredSubscription, StoredTable, sync_slot_name
from walbeam.options import Subscription, parse_streaming, split_list, unquote
from walbeam.pipelines.run.subscribe import check_publisher
from walbeam.pipelines.sync.membership import Successors, resync_refusals, some_of
from walbeam.protocol.lsn import format_lsn

log = logging.getLogger(__name__)


@contextmanager
def open_store(subscription: Subscription) -> Iterator[Store]:
    with closing(connect(subscription.target, "target", "command", patience_s=SILENCE_LIMIT_S)) as target:
        yield Store(target, subscription.name)


@contextmanager
def open_publisher(subscription: Subscription, stored: StoredSubscription) -> Iterator[Connection]:
    """Refuses any other server than the subscription's own publisher."""
    if not subscription.source:
        raise PrerequisiteError("This needs the publisher. Give --source, or set WALBEAM_SOURCE.")
    with closing(connect(subscription.source, "publisher", "command", replication=True)) as replication:
        check_publisher(replication, stored)
    with closing(connect(subscription.source, "publisher", "command")) as source:
        yield source


def skip(subscription: Subscription, lsn: int) -> None:
    with open_store(subscription) as store:
        stored, position = store.subscription(), store.position()
        catching_up = any(row.state in BEHIND and (row.start_lsn or 0) <= lsn for row in store.unsettled_tables())
        # A prepared transaction can arrive long after the position has passed its LSN.
        if lsn < position and lsn != stored.refused_lsn and not catching_up:
            raise PrerequisiteError(
                f"{format_lsn(lsn)} is already applied: the subscription is at {format_lsn(position)}. "
                "Give the finish LSN from the error message."
            )
        store.update(skip_lsn=lsn)


def find_name(tables: Collection[TableName], name: str) -> TableName:
    """The schema may be left out and letter case may differ, as long as only one table fits."""
    parts = [unquote(part) for part in split_list([name], ".")]
    for fold in (str, str.lower):
        wanted = {fold(name.strip()), fold(".".join(parts))}
        for spelling in (str, attrgetter("name")):
            found = sorted({table for table in tables if fold(spelling(table)) in wanted})
            if len(found) > 1:
                raise PrerequisiteError(f"{name!r} could mean {' or '.join(map(str, found))}. Name one exactly.")
            if found:
                return found[0]
    raise PrerequisiteError(f"The subscription has no table {name.strip()}. `walbeam status` lists its tables.")


def find_table(tables: Sequence[StoredTable], name: str) -> StoredTable:
    # One that has left may have had the same name, so the published ones come last.
    by_name = {TableName(row.schema_name, row.table_name): row for row in sorted(tables, key=attrgetter("published"))}
    return by_name[find_name(by_name, name)]


def resync(subscription: Subscription, names: Sequence[str] | None) -> list[str]:
    """None stands for all published tables. Give the tables' full names."""
    with open_store(subscription) as store:
        stored, tables = store.subscription(), store.tables()
        chosen = tables if names is None else [find_table(tables, name) for name in names]
        if departed := [row for row in chosen if not row.published]:
            with open_publisher(subscription, stored) as source:
                published = published_tables(source, stored.publications)
            oids, successors = {table.oid for table in published}, Successors(published)
            gone = {row.source_oid: row for row in departed if row.source_oid not in oids and not successors.of(row)}
            if gone and names is not None:
                label = next(iter(gone.values())).label
                raise PrerequisiteError(f"{label} is no longer published, so there is nothing to copy it from.")
            chosen = [row for row in chosen if row.source_oid not in gone]
        if refusals := resync_refusals(store, chosen):
            raise PrerequisiteError(next(iter(refusals.values())))
        store.update_tables((row.source_oid for row in chosen), resync=True)
        return [row.label for row in chosen]


def set_streaming(subscription: Subscription, value: str) -> str:
    mode = "default" if value.strip().lower() == "default" else str(parse_streaming(value))
    with open_store(subscription) as store:
        store.subscription()
        store.update(streaming=mode)
    return mode


def set_publications(subscription: Subscription, value: str) -> str:
    with open_store(subscription) as store, open_publisher(subscription, store.subscription()) as source:
        names = find_publications(source, split_list([value]))
        if not names:
            raise PrerequisiteError("A subscription needs at least one publication.")
        at_once = _can_switch_at_once(source, store, names)
        store.update(next_publications=names, next_publications_at=0 if at_once else slots.now_lsn(source))
    return ",".join(names)


def _can_switch_at_once(source: Connection, store: Store, names: list[str]) -> bool:
    """Otherwise the backlog is read with the old list, since only that may send a staying table's changes there."""
    old = store.subscription().publications
    if not set(names) <= set(old):
        return False
    if len(source.rows("SELECT FROM pg_publication WHERE pubname = ANY ($1::text[])", old)) < len(old):
        return True  # the old list cannot be read any more
    staying = {table.oid: set(table.membership) for table in published_tables(source, names)}
    return all(set(row.membership) <= staying[row.source_oid] for row in store.tables() if row.source_oid in staying)


def drop(subscription: Subscription, force: bool = False) -> bool:
    """Tell whether there was anything to drop. With `force`, go on without the publisher if it is not to be had."""
    name = subscription.name
    with open_store(subscription) as store, closing(Lease(subscription.target, name, threading.Event())):
        stored = store.find()
        if stored:
            if not force and store.has_unlogged_changes():
                raise PrerequisiteError(
                    "The change log lacks the last changes. Run `walbeam run --until now` first, or drop them with "
                    "`walbeam drop --force`."
                )
            _drop_from_publisher(subscription, store, stored, force)
            if unbuilt := "\n".join(step.statement for step in store.deferred_steps()):
                log.warning("--copy-schema had not run these yet. To finish the tables, run them:\n%s", unbuilt)
            if partial := [row.label for row in store.unsettled_tables()]:
                log.warning("These tables were not ready, so they may be incomplete: %s.", some_of(partial))
            if stored.spill_dir:
                from walbeam.io.spill import remove_folder  # imports Beam

                remove_folder(stored.spill_dir)
        drop_origins(store.connection, name)
        store.remove()
        return stored is not None


def _serves_another_target(source: Connection, store: Store) -> bool:
    """A clone of the target has the same state, and dropping the slot would end the original's subscription."""
    slot, progress = slots.find_slot(source, store.name), store.progress()
    return bool(slot and progress and slot.active_pid and (slot.confirmed_lsn or 0) > progress.lsn)


def _drop_from_publisher(subscription: Subscription, store: Store, stored: StoredSubscription, force: bool) -> None:
    names = (sync_slot_name(stored.name), stored.name)
    prepared = store.prepared_gids()
    if prepared and not force:
        raise PrerequisiteError(
            f"The target has {len(prepared)} prepared transactions whose end has not arrived. Let `walbeam run` finish "
            "them first, or roll them back with `walbeam drop --force`."
        )
    try:
        with open_publisher(subscription, stored) as source:
            in_use = _serves_another_target(source, store)
            for slot in () if in_use else names:
                slots.drop_slot(source, slot)
            if not in_use:
                capture.uninstall(source, stored.name)
    except (UnreachableError, PrerequisiteError) as error:
        if not force:
            raise PrerequisiteError(
                f"{error}\nIf the publisher is gone for good, run `walbeam drop --force`."
            ) from None
        log.warning(
            "The slots %s were not dropped. If they exist, they keep WAL on the publisher.", " and ".join(names)
        )
    else:
        if in_use and not force:
            raise PrerequisiteError(
                f"The slot {stored.name} is being read for another target, which is further on. Check --target. If "
                "this one is a clone, `walbeam drop --force` removes its state and leaves the slot alone."
            )
        if in_use:
            log.warning("The slot %s stays, since it is being read for another target.", stored.name)
    for gid in prepared.values():
        store.connection.run(f"ROLLBACK PREPARED {literal(gid)}")
