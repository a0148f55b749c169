"""The two servers, and one workload's databases on them."""

from __future__ import annotations

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from benchmarks.model import BenchmarkError, Workload
from tests.support import Database, Proxy, wait_for
from walbeam.demo.servers import Server

NAME = "bench"  # of the databases, the publication, the subscription and its slot
KEPT_SLOT = "backlog"  # never read, so that each run can start from a copy of it
PATIENCE = 150  # seconds; a subscriber that takes longer has failed

# Durability is at its default. The WAL limit keeps checkpoints out of the timed runs.
SETTINGS = {"shared_buffers": "512MB", "max_wal_size": "16GB", "checkpoint_timeout": "1h"}
PUBLISHER_SETTINGS = {**SETTINGS, "autovacuum": "off", "log_connections": "on", "log_line_prefix": "%n "}

_DEFINITIONS = """
    select indexdef from pg_indexes where schemaname = 'public'
    union all select conname || ' ' || pg_get_constraintdef(oid) from pg_constraint
    where connamespace = 'public'::regnamespace"""

Digest = dict[str, list[tuple[int, int]]]


def digest(database: Database) -> Digest:
    query = "select count(*), sum(hash_record_extended(t, 0)) from {} t"
    return {table: database.sql(query.format(table)) for table in database.tables()}


class Bench(ExitStack):
    """Holds a workload's source database, and makes target databases for it."""

    def __init__(self, publisher: Server, target_server: Server, workload: Workload, scratch: Path) -> None:
        super().__init__()
        self.publisher = publisher
        self.target_server = target_server
        self.workload = workload
        self.scratch = scratch
        self.expected: Digest = {}
        self._source_port = self._port(publisher, workload.source_round_trip)
        self._target_port = self._port(target_server, workload.target_round_trip)

    def create(self, rows_on_target: bool, sentinel: bool, tables_on_target: bool = True) -> None:
        """Fill the source, and the template that every target starts from."""
        self.source = Database(self.publisher, NAME)
        self.callback(self.source.drop)
        self.template = Database(self.target_server, "template")
        self.callback(self.template.drop)
        workload = self.workload
        schema = workload.schema + ("; create table sentinel (id int primary key)" if sentinel else "")

        def fill(database: Database, schema: str, rows: str, own: str) -> None:
            database.each(schema, own, rows, "vacuum (freeze, analyze)" if rows else "")

        with ThreadPoolExecutor() as threads:
            on_target = (schema if tables_on_target else "", workload.rows if rows_on_target else "")
            filling = threads.submit(fill, self.template, *on_target, workload.target_only)
            fill(self.source, schema, workload.rows, workload.source_only)
            filling.result()
        self.source.sql(f"create publication {NAME} for all tables")

    def settle(self) -> None:
        """Note what every target must end up with, and write the source's pages out before any clock starts."""
        self.expected = digest(self.source)
        self.source.sql("checkpoint")

    def new_target(self, run: ExitStack) -> Database:
        self.template.disconnect()
        target = Database(self.target_server, NAME, "template template strategy file_copy")
        run.callback(self.drop_slots)
        run.callback(self._drop_origins)
        run.callback(target.drop)
        return target

    def rewind(self) -> None:
        self.source.sql("select pg_copy_logical_replication_slot(%s, %s)", [KEPT_SLOT, NAME])

    def drop_slots(self) -> None:
        wait_for(lambda: not self.source.sql("select from pg_replication_slots where active"), "the slots' release")
        query = "select pg_drop_replication_slot(slot_name) from pg_replication_slots where slot_name <> %s"
        self.source.sql(query, [KEPT_SLOT])

    def _drop_origins(self) -> None:
        """They outlive their database, and a server has room for ten."""
        self.template.sql("select pg_replication_origin_drop(roname) from pg_replication_origin")

    def compare(self, target: Database) -> None:
        found = digest(target)
        if differing := [table for table in self.expected if found.get(table) != self.expected[table]]:
            raise BenchmarkError(f"the target differs from the publisher in {', '.join(differing)}")

    def compare_indexes_and_constraints(self, target: Database) -> None:
        if lacking := set(self.source.column(_DEFINITIONS)) - set(target.column(_DEFINITIONS)):
            raise BenchmarkError(f"the target lacks {', '.join(sorted(lacking))}")

    def source_dsn(self) -> str:
        return self.source.dsn_with(port=self._source_port)

    def target_dsn(self, target: Database) -> str:
        return target.dsn_with(port=self._target_port)

    def _port(self, server: Server, round_trip: float) -> int:
        return self.enter_context(Proxy(server.port, round_trip / 2)).port if round_trip else server.port


class FirstConnection:
    """Finds in the publisher's log when the next connection arrives. Asking the server would cost it time."""

    def __init__(self, publisher: Server) -> None:
        self._log = publisher.log_file
        self._offset = self._log.stat().st_size

    def time(self) -> float | None:
        with self._log.open("rb") as log:
            log.seek(self._offset)
            found = re.search(rb"^([\d.]+) LOG:  connection received", log.read(), re.MULTILINE)
        return float(found[1]) if found else None
