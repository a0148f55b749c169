"""The two subscribers behind one interface."""

from __future__ import annotations

import re
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
from psycopg import sql

from benchmarks.bench import NAME, PATIENCE, Bench
from benchmarks.model import LAUNCH, NATIVE, BenchmarkError, Figures, Variant
from tests.support import Database, Walbeam
from walbeam.demo.servers import find_programs


class Native:
    """PostgreSQL's own subscriber at its best."""

    # The last step, to "ready", can wait for a timer or the next change. It is counted on neither side.
    COPIED = "select bool_and(srsubstate in ('s', 'r')) from pg_subscription_rel"
    counts_start_up = False

    def __init__(self, bench: Bench, target: Database) -> None:
        self._bench = bench
        self._target = target
        self._subscribed = False

    def attach(self) -> None:
        """Take over the slot that is there."""
        self._subscribe(create_slot="false", copy_data="false")

    def start(self) -> None:
        if not self._subscribed:
            self._subscribe()
        self._target.sql(f"alter subscription {NAME} enable")

    def check(self) -> None:
        """It has no process to watch, and a failure shows as a timeout."""

    def usage(self) -> Figures:
        return {}

    def close(self) -> None:
        """The subscription goes with the target's database."""

    def _subscribe(self, **options: str) -> None:
        options = {"streaming": "parallel", "binary": "true", **self._bench.workload.native_options, **options}
        listed = ", ".join(f"{name} = {value}" for name, value in options.items())
        create = f"create subscription {NAME} connection {{}} publication {NAME} with (enabled = false, {listed})"
        self._target.sql(sql.SQL(create).format(self._bench.source_dsn()))
        self._subscribed = True


class Process:
    """walbeam, run as a user runs it."""

    COPIED = "select bool_and(state in ('synced', 'ready')) from walbeam.tables"
    # A step of depth -1 is an ANALYZE, which pg_restore does not run.
    BUILT = f"select ({COPIED}) and not exists (select from walbeam.deferred where depth >= 0)"

    def __init__(self, bench: Bench, target: Database, variant: Variant) -> None:
        variables = {
            "WALBEAM_SOURCE": bench.source_dsn(),
            "WALBEAM_TARGET": bench.target_dsn(target),
            "WALBEAM_PUBLICATION": NAME,
            "WALBEAM_NAME": NAME,
            "WALBEAM_PG_BIN": str(find_programs().directory),
        }
        self._command = Walbeam(Path(tempfile.mkdtemp(dir=bench.scratch)), variables)
        self.counts_start_up = variant == LAUNCH
        self._variant = variant
        self._options = (*bench.workload.walbeam_options, *variant.options)
        self._cpu: dict[int, float] = {}
        self._peak: dict[int, float] = {}

    def subscribe_without_copy(self) -> None:
        self._command.sync("--no-copy-data", *self._options, timeout=PATIENCE)

    def attach(self) -> None:
        """The target's template already holds the subscription."""

    def start(self, command: str = "run") -> None:
        self.running = self._command.spawn(command, *self._options, program=self._variant.program)

    def check(self) -> None:
        if not self.running.alive:
            raise BenchmarkError(f"walbeam ended with status {self.running.process.returncode}:\n{self.running.log}")

    def usage(self) -> Figures:
        """CPU seconds and peak resident megabytes so far, of the Python driver alone and with all its children."""
        with suppress(psutil.NoSuchProcess):
            driver = psutil.Process(self.running.pid)
            for process in (driver, *driver.children(recursive=True)):
                with suppress(psutil.NoSuchProcess, OSError):
                    times = process.cpu_times()
                    self._cpu[process.pid] = times.user + times.system
                    if peak := re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text()):
                        self._peak[process.pid] = int(peak[1]) / 1024
        return {
            "cpu": sum(self._cpu.values()),
            "driver_cpu": self._cpu.get(self.running.pid, 0.0),
            "memory": sum(self._peak.values()),
            "driver_memory": self._peak.get(self.running.pid, 0.0),
        }

    def close(self) -> None:
        for running in self._command.started:
            try:
                if running.alive:
                    running.stop(expect=None)
            finally:
                running.kill()


Subscriber = Native | Process


def subscriber_for(variant: Variant, bench: Bench, target: Database) -> Subscriber:
    return Native(bench, target) if variant == NATIVE else Process(bench, target, variant)
