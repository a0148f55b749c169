"""The subscription's state, in the target's schema `walbeam`.

A position is stored only in the transaction that writes its data (see `writer`), only moves forward, and is confirmed
to the publisher only once it is durable here.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import StrEnum
from importlib import resources
from typing import Any, TypeVar

import psycopg
from psycopg.rows import class_row
from psycopg.types.json import Jsonb

from walbeam.errors import PrerequisiteError
from walbeam.io.postgres.connections import Connection, describe, is_transient, quote
from walbeam.io.state import lock_ids
from walbeam.protocol.lsn import format_lsn

# From 2 on, walbeam.prepared may list ordinary transactions. 3 adds the tables in the folder `format_3`.
FORMATS = (1, 2, 3)
SCHEMA = "walbeam"
ADD_COUNTS = """
    INSERT INTO walbeam.counters SELECT $1, key, value::bigint FROM json_each_text($2::json) ORDER BY key
    ON CONFLICT (subscription, name) DO UPDATE SET value = counters.value + excluded.value"""
_UNLINKED_TABLES = ("conflicts", "prepared", "outbox", "outbox_files")  # no foreign key takes their rows along
_TABLES = ("ranges", "deferred", "tables", "progress", "counters", *_UNLINKED_TABLES, "subscriptions", "format")
_STATISTICS_DEPTH = -1  # in walbeam.deferred, so that ANALYZE comes after all other steps
Record = TypeVar("Record")


class TableState(StrEnum):
    INIT = "init"
    COPYING = "copying"
    COPIED = "copied"
    WAITING = "waiting"
    CATCHING_UP = "catching_up"
    SYNCED = "synced"
    READY = "ready"


UNCOPIED = (TableState.INIT, TableState.COPYING)
BEHIND = (TableState.COPIED, TableState.WAITING, TableState.CATCHING_UP)
IN_MAIN_STREAM = (TableState.SYNCED, TableState.READY)


@dataclass(frozen=True)
class StoredSubscription:
    name: str
    system_id: str
    database_oid: int
    timeline: int
    publications: list[str]
    next_publications: list[str] | None
    next_publications_at: int | None
    origin: str
    two_phase: bool
    failover: bool
    streaming: str
    skip_lsn: int | None
    refused_lsn: int | None
    spill_dir: str | None
    last_error: str | None
    last_error_at: datetime | None
    settings: dict[str, Any]
    activity: dict[str, Any]


@dataclass(frozen=True)
class Progress:
    subscription: str
    slot: str
    lsn: int
    owner: int
    commit_time: datetime | None
    transactions: int
    changes: int


@dataclass(frozen=True)
class StoredTable:
    subscription: str
    source_oid: int
    schema_name: str
    table_name: str
    state: str
    start_lsn: int | None
    published: bool
    membership: list[str]
    selection: str
    partitions: list[int]
    resync: bool
    attempt: int
    expected_rows: int
    copied_rows: int
    error: str | None
    error_status: int | None

    @property
    def label(self) -> str:
        return f"{self.schema_name}.{self.table_name}"


@dataclass(frozen=True)
class DeferredStep:
    subscription: str
    id: int
    label: str
    statement: str
    depth: int
    tables: list[int]
    error: str | None

    @property
    def is_index(self) -> bool:
        return self.depth > 0

    @property
    def is_statistics(self) -> bool:
        return self.depth == _STATISTICS_DEPTH


def sync_slot_name(name: str) -> str:
    return f"{name[:40]}_sync_{zlib.crc32(name.encode()):08x}"


def tag_prefix(connection: Connection, name: str) -> str:
    """Starts the names of the subscription's origins and prepared transactions, which all databases share."""
    database = connection.value("SELECT oid FROM pg_database WHERE datname = current_database()")
    return f"walbeam:{database}:{name}:"


def _added_tables() -> dict[str, str]:
    """The tables that format 3 adds, each with the SQL that creates it."""
    files = resources.files(__package__).joinpath("format_3").iterdir()
    return {file.name.removesuffix(".sql"): file.read_text() for file in files if file.name.endswith(".sql")}


def _assignments(values: Mapping[str, Any], first: int) -> tuple[str, list[Any]]:
    def adapted(column: str, value: Any) -> Any:
        if isinstance(value, dict):
            return Jsonb(value)
        is_lsn = column.endswith(("lsn", "_at")) and isinstance(value, int)
        return format_lsn(value) if is_lsn else str(value) if isinstance(value, StrEnum) else value

    text = ", ".join(f"{quote(column)} = ${place}" for place, column in enumerate(values, first))
    return text, [adapted(*item) for item in values.items()]


class Store:
    def __init__(self, connection: Connection, name: str) -> None:
        self.connection = connection
        self.name = name

    def is_installed(self) -> bool:
        if not self.connection.value("SELECT to_regclass('walbeam.format')"):
            return False
        version = self.connection.value("SELECT version FROM walbeam.format")
        if version not in FORMATS:
            raise PrerequisiteError(f"The target's schema walbeam has format {version}. Upgrade walbeam to use it.")
        return True

    def create(self, **facts: Any) -> None:
        """Record a new subscription. It counts as made only once it has a progress row."""
        with self.connection.transaction():
            self.connection.run("SELECT pg_advisory_xact_lock($1)", lock_ids.STATE_SCHEMA)
            if not self.is_installed():
                if not self.connection.value("SELECT to_regnamespace('walbeam')"):
                    self.connection.run("CREATE SCHEMA walbeam")
                self.connection.run(resources.files(__package__).joinpath("schema.sql").read_text())
            self.upgrade()
            self._delete()
            columns = ", ".join(map(quote, facts))
            places = ", ".join(f"${place + 2}" for place in range(len(facts)))
            query = f"INSERT INTO walbeam.subscriptions (name, {columns}) VALUES ($1, {places})"
            self.connection.run(query, self.name, *facts.values())

    def upgrade(self) -> None:
        """Bring the schema to the newest format. Commands that only read leave it alone, and ask `has_table`."""
        if self.connection.value("SELECT version FROM walbeam.format") == FORMATS[-1]:
            return
        with self.connection.transaction():
            self.connection.run("SELECT pg_advisory_xact_lock($1)", lock_ids.STATE_SCHEMA)
            if self.connection.run("UPDATE walbeam.format SET version = $1::int WHERE version < $1", FORMATS[-1]):
                for _, creation in sorted(_added_tables().items()):
                    self.connection.run(creation)

    def has_table(self, table: str) -> bool:
        return bool(self.connection.value("SELECT to_regclass($1)", quote(SCHEMA, table)))

    def remove(self) -> None:
        """Forget the subscription, and take the schema along if it was the last one."""
        with self.connection.transaction():
            self.connection.run("SELECT pg_advisory_xact_lock($1)", lock_ids.STATE_SCHEMA)
            if not self.is_installed():
                return
            self._delete()
            if self.connection.value("SELECT count(*) FROM walbeam.subscriptions"):
                return
            tables = (quote(SCHEMA, table) for table in (*_added_tables(), *_TABLES))
            self.connection.run(f"DROP TABLE IF EXISTS {', '.join(tables)}")
            if self.connection.value(
                """SELECT pg_has_role(nspowner, 'USAGE') AND NOT EXISTS (
                       SELECT FROM pg_depend WHERE refclassid = 'pg_namespace'::regclass AND refobjid = n.oid)
                   FROM pg_namespace n WHERE nspname = 'walbeam'"""
            ):
                self.connection.run("DROP SCHEMA walbeam")

    def _delete(self) -> None:
        for table in _UNLINKED_TABLES:
            self.connection.run(f"DELETE FROM {quote(SCHEMA, table)} WHERE subscription = $1", self.name)
        self.connection.run("DELETE FROM walbeam.subscriptions WHERE name = $1", self.name)

    def _records(self, kind: type[Record], query: str, *parameters: Any) -> list[Record]:
        with self.connection.cursor(row_factory=class_row(kind)) as cursor:
            return cursor.execute(query, (self.name, *parameters)).fetchall()

    def find(self) -> StoredSubscription | None:
        query = "SELECT * FROM walbeam.subscriptions WHERE name = $1"
        return next(iter(self._records(StoredSubscription, query)), None) if self.is_installed() else None

    def subscription(self) -> StoredSubscription:
        stored = self.find()
        if stored is None:
            names = self.connection.rows("SELECT name FROM walbeam.subscriptions") if self.is_installed() else []
            others = f" It has: {', '.join(name for (name,) in names)}." if names else ""
            raise PrerequisiteError(
                f"The target has no subscription named {self.name}.{others} Check --name, or start with `walbeam run`."
            )
        return stored

    def update(self, **values: Any) -> None:
        text, parameters = _assignments(values, 2)
        self.connection.run(f"UPDATE walbeam.subscriptions SET {text} WHERE name = $1", self.name, *parameters)

    def update_settings(self, values: Mapping[str, Any]) -> None:
        """None removes a key. Other keys stay as they are."""
        query = "UPDATE walbeam.subscriptions SET settings = jsonb_strip_nulls(settings || $2) WHERE name = $1"
        self.connection.run(query, self.name, Jsonb(values))

    def note_error(self, error: BaseException) -> None:
        self.update(last_error=self.connection.storable(describe(error)), last_error_at=datetime.now(UTC))

    def clear_skip(self, lsn: int) -> None:
        query = "UPDATE walbeam.subscriptions SET skip_lsn = NULL WHERE name = $1 AND skip_lsn = $2"
        self.connection.run(query, self.name, format_lsn(lsn))

    def progress(self, slot: str | None = None) -> Progress | None:
        """Of the main slot, unless another is named."""
        query = "SELECT * FROM walbeam.progress WHERE subscription = $1 AND slot = $2"
        return next(iter(self._records(Progress, query, slot or self.name)), None)

    def position(self) -> int:
        progress = self.progress()
        return progress.lsn if progress else 0

    def start_progress(self, slot: str, lsn: int, owner: int) -> None:
        self.connection.run(
            """INSERT INTO walbeam.progress (subscription, slot, lsn, owner) VALUES ($1, $2, $3, $4)
               ON CONFLICT (subscription, slot) DO UPDATE SET lsn = $3, owner = $4""",
            *(self.name, slot, format_lsn(lsn), owner),
        )

    def take_progress(self, owner: int) -> None:
        """From here on, no commit of another owner succeeds."""
        self.connection.run("UPDATE walbeam.progress SET owner = $2 WHERE subscription = $1", self.name, owner)

    def tables(self) -> list[StoredTable]:
        query = "SELECT * FROM walbeam.tables WHERE subscription = $1 ORDER BY schema_name, table_name"
        return self._records(StoredTable, query)

    def unsettled_tables(self) -> list[StoredTable]:
        """The tables that are not ready, or are to be copied again."""
        query = "SELECT * FROM walbeam.tables WHERE subscription = $1 AND (state <> 'ready' OR resync) AND published"
        return self._records(StoredTable, query)

    def has_table_in(self, states: Iterable[TableState]) -> bool:
        query = "SELECT FROM walbeam.tables WHERE subscription = $1 AND state = ANY ($2::text[]) LIMIT 1"
        return bool(self.connection.rows(query, self.name, [*map(str, states)]))

    def resync_requests(self) -> list[int]:
        query = "SELECT source_oid FROM walbeam.tables WHERE subscription = $1 AND resync ORDER BY 1"
        return [oid for (oid,) in self.connection.rows(query, self.name)]

    def absent_tables(self) -> int:
        """How many stored names the target has no table for. It changes when the target follows a renaming."""
        query = """
            SELECT count(*) FROM walbeam.tables WHERE subscription = $1 AND NOT EXISTS (
                SELECT FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
                WHERE relname = table_name::name AND nspname = schema_name::name)"""
        return int(self.connection.value(query, self.name))

    def add_tables(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Each row has source_oid, schema_name, table_name, state, membership, selection and partitions."""
        self.connection.run(
            """INSERT INTO walbeam.tables
                   (subscription, source_oid, schema_name, table_name, state, membership, selection, partitions)
               SELECT $1, source_oid, schema_name, table_name, state, membership, selection, partitions
               FROM jsonb_populate_recordset(NULL::walbeam.tables, $2)""",
            *(self.name, Jsonb(list(rows))),
        )

    def update_tables(self, oids: Iterable[int], **values: Any) -> None:
        text, parameters = _assignments(values, 3)
        query = f"UPDATE walbeam.tables SET {text} WHERE subscription = $1 AND source_oid = ANY ($2::oid[])"
        if chosen := list(oids):
            self.connection.run(query, self.name, chosen, *parameters)

    def remove_tables(self, oids: Iterable[int]) -> None:
        query = "DELETE FROM walbeam.tables WHERE subscription = $1 AND source_oid = ANY ($2::oid[])"
        self.connection.run(query, self.name, list(oids))

    def void_copies(self, oids: Iterable[int]) -> None:
        """No range of these tables' earlier copies can commit after this."""
        query = (
            "UPDATE walbeam.tables SET attempt = attempt + 1 WHERE subscription = $1 AND source_oid = ANY ($2::oid[])"
        )
        self.connection.run(query, self.name, list(oids))

    def hold_attempt(self, oid: int, attempt: int) -> bool:
        """Tell whether the attempt still counts. If so, it does until this transaction ends."""
        query = (
            "SELECT FROM walbeam.tables WHERE subscription = $1 AND source_oid = $2::oid AND attempt = $3 FOR UPDATE"
        )
        return bool(self.connection.rows(query, self.name, oid, attempt))

    def fail_copy(self, oid: int, attempt: int, error: BaseException) -> None:
        """Void an attempt, with its cause, unless it is void or complete already."""
        self.connection.run(
            """UPDATE walbeam.tables SET attempt = attempt + 1, error = $4, error_status = $5
               WHERE subscription = $1 AND source_oid = $2::oid AND attempt = $3 AND state IN ('init', 'copying')""",
            *(
                self.name,
                oid,
                attempt,
                self.connection.storable(describe(error)),
                0
                if is_transient(error)
                else getattr(error, "exit_status", 3 if isinstance(error, psycopg.Error) else 1),
            ),
        )

    def end_catch_up(self) -> None:
        """Make the catch-up's progress part of its tables' own positions, whether it ended well or not."""
        self.connection.run(
            """UPDATE walbeam.tables t SET state = 'copied', start_lsn = CASE state WHEN 'waiting' THEN start_lsn ELSE
                   greatest(start_lsn, (SELECT lsn FROM walbeam.progress WHERE subscription = $1 AND slot = $2)) END
               WHERE subscription = $1 AND state IN ('waiting', 'catching_up')""",
            *(self.name, sync_slot_name(self.name)),
        )

    def defer(self, steps: Iterable[Mapping[str, Any]]) -> None:
        """Each step has label, statement, depth and tables."""
        self.connection.run(
            """INSERT INTO walbeam.deferred (subscription, label, statement, depth, tables)
               SELECT $1, label, statement, depth, tables FROM jsonb_populate_recordset(NULL::walbeam.deferred, $2)""",
            *(self.name, Jsonb(list(steps))),
        )

    def defer_statistics(self, tables_by_name: Mapping[str, Iterable[int]]) -> None:
        """Have each table, given by its quoted name, analyzed once the published tables that fill it are ready."""
        waiting = {f"ANALYZE {name};": (name, set(tables)) for name, tables in tables_by_name.items()}
        query = (
            "DELETE FROM walbeam.deferred WHERE subscription = $1 AND statement = ANY ($2) RETURNING statement, tables"
        )
        with self.connection.transaction():
            for statement, tables in self.connection.rows(query, self.name, list(waiting)):
                waiting[statement][1].update(tables)
            self.defer(
                {
                    "label": f"statistics of {name}",
                    "statement": sql,
                    "depth": _STATISTICS_DEPTH,
                    "tables": sorted(tables),
                }
                for sql, (name, tables) in waiting.items()
            )

    def deferred_steps(self) -> list[DeferredStep]:
        """What is yet to be built after the copies, in an order that works."""
        return self._records(
            DeferredStep, "SELECT * FROM walbeam.deferred WHERE subscription = $1 ORDER BY depth DESC, id"
        )

    def finish_step(self, step_id: int) -> bool:
        """Tell whether it was still to do."""
        return bool(self.connection.run("DELETE FROM walbeam.deferred WHERE id = $1", step_id))

    def shorten_step(self, step_id: int, rest: str) -> bool:
        """Leave only the `rest` of its statements to do. Tell whether it was still to do."""
        return bool(self.connection.run("UPDATE walbeam.deferred SET statement = $2 WHERE id = $1", step_id, rest))

    def fail_step(self, step_id: int, error: BaseException) -> None:
        self.connection.run(
            "UPDATE walbeam.deferred SET error = $2 WHERE id = $1", step_id, self.connection.storable(describe(error))
        )

    def has_unlogged_changes(self) -> bool:
        """Whether the change log's outbox holds anything."""
        query = """
            SELECT FROM walbeam.outbox WHERE subscription = $1
            UNION ALL SELECT FROM walbeam.outbox_files WHERE subscription = $1 LIMIT 1"""
        return bool(self.connection.rows(query, self.name))

    def counters(self) -> dict[str, int]:
        return dict(self.connection.rows("SELECT name, value FROM walbeam.counters WHERE subscription = $1", self.name))

    def count(self, *names: str) -> None:
        self.connection.run(ADD_COUNTS, self.name, Jsonb(dict.fromkeys(names, 1)))

    def prepared_gids(self) -> dict[int, str]:
        """The target's open prepared transactions, by the publisher's xid."""
        prefix = tag_prefix(self.connection, self.name)
        gids = self.connection.rows("SELECT gid FROM pg_prepared_xacts WHERE starts_with(gid, $1)", prefix)
        return {int(gid.removeprefix(prefix)): gid for (gid,) in gids}

    def marked_xids(self) -> set[int]:
        """Transactions that have ended here, past the stored position."""
        query = "SELECT xid FROM walbeam.prepared WHERE subscription = $1"
        return {xid for (xid,) in self.connection.rows(query, self.name)}

    def prepared_xids(self) -> set[int]:
        """Transactions that the target has, and whose end is not stored yet."""
        return self.prepared_gids().keys() | self.marked_xids()
