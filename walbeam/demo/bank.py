"""The demo's story: a small bank is replicated under load, by the same commands that a user would run."""

from __future__ import annotations

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import psycopg

from walbeam.demo.servers import HOST, Server
from walbeam.errors import PrerequisiteError, WalbeamError

ACCOUNTS = 100_000
LARGE_ROWS = 500_000
SMALL_LOAD_SECONDS = 2
PATIENCE_SECONDS = 180

_SETTINGS = {"logical_decoding_work_mem": "4MB"}  # so that the large transaction is sent long before it commits
_SCHEMA = """
    create table accounts (id int primary key, owner text, balance bigint);
    create table transfers (id int primary key, payer int, payee int, amount int, at timestamptz);
    create table statements (id int primary key, account int, line text)"""
_OPEN_ACCOUNTS = "insert into accounts select i, 'customer ' || i, 1000 from generate_series(1, %s) i"
_WRITE_STATEMENTS = "insert into statements select i, i / 5, 'line ' || i from generate_series(1, %s) i"
_TRANSFER = """
    with moved as (
        update accounts set balance = balance + case id when %(payer)s then -10 else 10 end
        where id in (%(payer)s, %(payee)s))
    insert into transfers values (%(id)s, %(payer)s, %(payee)s, 10, now())"""

Connection = psycopg.Connection[tuple[Any, ...]]


def run_demo(runner: str) -> Generator[tuple[str, str], None, None]:
    """Yield each step's name and outcome as it ends. Closing the iterator removes the servers."""
    with ExitStack() as stack:
        demo = _Demo(stack)
        yield "Servers", f"a throw-away publisher and target, PostgreSQL {demo.version}"
        yield "Initial copy", demo.copy(runner)
        yield "Small transactions", demo.small_transactions()
        yield "Large transaction", demo.large_transaction()
        yield "Comparison", demo.verify()


class _Demo:
    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        servers = [stack.enter_context(Server(_SETTINGS)) for _ in range(2)]
        self.version = servers[0].programs.version
        # Spelt out, so that the user's PGHOSTADDR or PGSSLMODE does not apply.
        self._source_dsn, target_dsn = (server.dsn(hostaddr=HOST, sslmode="disable") for server in servers)
        self._source, self._target = self._connect(self._source_dsn), self._connect(target_dsn)
        self._scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="walbeam-demo-")))
        self._environment = {name: value for name, value in os.environ.items() if not name.startswith("WALBEAM_")} | {
            "WALBEAM_SOURCE": self._source_dsn,
            "WALBEAM_TARGET": target_dsn,
            "WALBEAM_PUBLICATION": "bank",
            "WALBEAM_NAME": "demo",
        }
        self._transfer_ids = itertools.count(1)

    def copy(self, runner: str) -> str:
        self._target.execute(_SCHEMA)
        self._source.execute(_SCHEMA)
        self._source.execute(_OPEN_ACCOUNTS, [ACCOUNTS])
        self._source.execute("create publication bank for all tables")
        launched = time.perf_counter()
        self._run = self._stack.enter_context(
            self._walbeam("run", "--runner", runner, "--spill-dir", str(self._scratch / "spill"))
        )
        self._wait_for("select count(*) = %s from accounts", ACCOUNTS, pause=0.05)
        seconds = time.perf_counter() - launched
        self._wait_for_transfer(self._transfer(self._source))  # the stream is flowing before anything is timed
        return f"{ACCOUNTS:,} rows, {seconds:.1f} s after launching `walbeam run --runner {runner}`"

    def small_transactions(self) -> str:
        end = time.perf_counter() + SMALL_LOAD_SECONDS
        delays = []
        while time.perf_counter() < end:
            delays.append(self._wait_for_transfer(self._transfer(self._source)))
        return (
            f"{len(delays):,} in turn, each visible a median of {statistics.median(delays) * 1000:.0f} ms after commit"
        )

    def large_transaction(self) -> str:
        committed = threading.Event()
        bystander = self._connect(self._source_dsn)

        def keep_transferring() -> list[int]:
            transfers = [self._transfer(bystander)]
            while not committed.wait(0.002):
                transfers.append(self._transfer(bystander))
            return transfers

        with ThreadPoolExecutor() as threads:
            load = threads.submit(keep_transferring)
            try:
                self._source.execute(_WRITE_STATEMENTS, [LARGE_ROWS])
            finally:
                committed.set()
            delay = self._wait_for("select exists (select from statements where id = %s)", LARGE_ROWS)
        transfers = load.result()
        self._wait_for_transfer(transfers[-1])
        return f"{LARGE_ROWS:,} rows amid {len(transfers):,} small transactions, visible {delay:.2f} s after commit"

    def verify(self) -> str:
        with self._walbeam("verify") as process:
            if process.wait():
                raise self._failure("verify", process)
        rows = ACCOUNTS + LARGE_ROWS + next(self._transfer_ids) - 1
        return f"`walbeam verify` finds both sides equal, with {rows:,} rows each"

    def _connect(self, dsn: str) -> Connection:
        return self._stack.enter_context(psycopg.connect(dsn, autocommit=True))

    def _transfer(self, connection: Connection) -> int:
        number = next(self._transfer_ids)
        payer = number * 7919 % (ACCOUNTS - 1) + 1
        connection.execute(_TRANSFER, {"id": number, "payer": payer, "payee": payer + 1})
        return number

    def _wait_for_transfer(self, number: int) -> float:
        return self._wait_for("select exists (select from transfers where id = %s)", number, pause=0.001)

    def _wait_for(self, query: str, parameter: int, pause: float = 0.005) -> float:
        """Return the seconds until the target answers yes."""
        start = time.perf_counter()
        while self._target.execute(query, [parameter]).fetchone() != (True,):
            if self._run.poll() is not None or time.perf_counter() - start > PATIENCE_SECONDS:
                raise self._failure("run", self._run)
            time.sleep(pause)
        return time.perf_counter() - start

    @contextmanager
    def _walbeam(self, command: str, *options: str) -> Iterator[subprocess.Popen[bytes]]:
        arguments = [sys.executable, "-m", "walbeam", command, *options]
        with (
            (self._scratch / command).open("w") as log,
            subprocess.Popen(arguments, env=self._environment, cwd=self._scratch, stdout=log, stderr=log) as process,
        ):
            try:
                yield process
            finally:
                process.terminate()

    def _failure(self, command: str, process: subprocess.Popen[bytes]) -> WalbeamError:
        status = process.returncode
        what = f"made no progress for {PATIENCE_SECONDS} s" if status is None else f"ended with status {status}"
        kind = PrerequisiteError if status == PrerequisiteError.exit_status else WalbeamError
        return kind(f"`walbeam {command}` {what}:\n{(self._scratch / command).read_text().strip()}")
