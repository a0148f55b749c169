"""The torture test: a random load, random faults, and a reader that watches the target throughout.

    python -m tests.torture.torture --seed 1 --faults 50 --writers 4

The seed fixes the schema, the options and the sequence of faults. Where each fault lands depends on timing.
"""

import contextlib
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

import click

from tests.conftest import SERVER_SETTINGS
from tests.support import Database, Pair, wait_for
from tests.torture.history import History
from tests.torture.load import SESSIONS, ZONE, Load, Table
from walbeam.demo.servers import Server

FAULTS = {
    "kill walbeam": 3,
    "stop walbeam": 1,
    "end a writer": 6,
    "end the sender": 4,
    "end any backend": 4,
    "crash the publisher": 2,
    "crash the target": 2,
    "restart the publisher": 1,
    "restart the target": 1,
}
_BACKENDS = "select pid from pg_stat_activity where datname = current_database() and application_name like 'walbeam%'"


class Torture:
    def __init__(self, pair, seed, writers, runner="direct"):
        self.faults = Counter()
        self._pair = pair
        self._seed = seed
        self._rng = rng = random.Random(seed)
        self._victims = random.Random(seed)  # apart, since the number of its draws depends on timing
        self.binary = rng.random() < 0.6
        self.two_phase = rng.random() < 0.5 and pair.source.server.programs.major >= 15
        self.tables = [Table.draw(rng, f"t{number}", self.two_phase) for number in range(rng.randint(3, 5))]
        self._spill_dir = pair.walbeam.directory / "spill"
        self._options = ["--writers", writers, "--runner", runner, "--spill-dir", self._spill_dir, "--disable-on-error"]
        self._options += ["--two-phase"] * self.two_phase

    def run(self, faults):
        """Raise AssertionError if a promise is broken. Give a summary."""
        pair, names = self._pair, [table.name for table in self.tables]
        self._create_tables()
        pair.publish(f"for table {', '.join(names)}")
        with contextlib.closing(History(pair, names)) as self._history:
            pair.source.each(*(table.insert(0, SESSIONS * ZONE // 2, 0) for table in self.tables))
            try:
                with contextlib.closing(Load(pair.source.dsn, self.tables, self._seed)):
                    self._start()
                    for fault in self._rng.choices([*FAULTS], FAULTS.values(), k=faults):
                        self._pause()
                        self._inject(fault)
                    self._await_progress()
                self._finish(names)
            finally:
                commits = self._history.check()  # if this fails too, it is the better explanation
        counters = dict(pair.target.sql("select name, value from walbeam.counters"))
        assert all(name.startswith("nstream") for name in counters), f"conflicts: {counters}"
        return {"faults": self.faults.total(), "commits": commits, "states seen": len(self._history.seen), **counters}

    def _create_tables(self):
        source, target = self._pair.source, self._pair.target
        source.each("create sequence fresh", *(table.definition() for table in self.tables))
        # A type that differs rules out the binary format.
        target.each(*(table.definition("int" if self.binary else "bigint") for table in self.tables))
        # A crash then loses every commit that walbeam has not made durable itself.
        target.sql(f"alter database {target.name} set synchronous_commit = off")

    def _start(self, rng=None):
        rng = rng or self._rng
        self._run = self._pair.walbeam.start(
            *self._options,
            *("--streaming", rng.choice(["parallel", "parallel", "parallel", "auto", "on", "off"])),
            *("--max-parallel-workers", rng.choice([1, 2, 4])),
            *("--spill-after", rng.choice(["0", "64kB", "8MB"])),
        )

    def _is_up(self):
        return "Following from" in self._run.log

    def _keep_running(self):
        """walbeam gives up if a server is away at its very start, since that is most often a wrong address."""
        if not self._run.alive:
            result = self._run.wait(expect=None)
            assert not self._is_up() and result.returncode in (1, 2), f"status {result.returncode}:\n{result.output}"
            assert len(self._pair.walbeam.started) < 2 * self.faults.total() + 2, f"cannot start:\n{result.output}"
            self._start(self._victims)

    def _await_progress(self):
        seen = self._history.seen
        before = len(seen)
        wait_for(lambda: self._keep_running() or (len(seen) > before and self._is_up()), "the target to change")

    def _pause(self):
        """Most faults hit a walbeam that is applying, and the others one that is starting or recovering."""
        if self._rng.random() < 0.7:
            self._await_progress()
        time.sleep(self._rng.random() * 0.5)
        self._keep_running()

    def _inject(self, fault):
        source, target = self._pair.source, self._pair.target
        match fault.split():
            case ["kill", "walbeam"]:
                self._run.kill()
                self._start()
            case ["stop", "walbeam"]:
                wait_for(lambda: self._keep_running() or self._is_up(), "walbeam to start")
                self._run.stop()
                self._start()
            case ["end", _, "writer"]:
                self._end_backend(target, "application_name like '%writer%'")
            case ["end", _, "sender"]:
                self._end_backend(source, "backend_type = 'walsender'")
            case ["end", _, "backend"]:
                self._end_backend(self._rng.choice([source, target]), "true")
            case [how, _, side]:
                server = (source if side == "publisher" else target).server
                server.crash() if how == "crash" else server.stop()
                server.start()
        self.faults[fault] += 1

    def _end_backend(self, database, condition):
        def end_one():
            self._keep_running()
            pids = database.column(f"{_BACKENDS} and {condition}")
            return pids and database.value("select pg_terminate_backend(%s)", [self._victims.choice(pids)])

        wait_for(end_one, f"a backend where {condition}")

    def _finish(self, names):
        pair = self._pair
        pair.source.sql(self.tables[0].insert(-1, 1, 0))
        pair.wait_confirmed()
        pair.assert_equal(*names)
        self._run.stop()
        assert pair.source.slots() == sorted(["history", pair.name])
        assert not pair.target.sql("select gid from pg_prepared_xacts where database = current_database()")
        assert not list(self._spill_dir.iterdir()), "spill files are left"


@click.command(help=__doc__)
@click.option("--seed", default=1, show_default=True)
@click.option("--faults", default=50, show_default=True)
@click.option("--writers", default=2, show_default=True)
@click.option("--runner", default="direct", show_default=True)
@click.option("--publisher", type=int, help="The publisher's major version.  [default: the newest]")
def main(seed, faults, writers, runner, publisher):
    with (
        Server(SERVER_SETTINGS, publisher) as source,
        Server(SERVER_SETTINGS) as target,
        tempfile.TemporaryDirectory() as directory,
    ):
        pair = Pair(Database(source, "torture"), Database(target, "torture"), Path(directory))
        torture = Torture(pair, seed, writers, runner)
        print(*torture.tables, f"binary: {torture.binary}, two-phase: {torture.two_phase}", sep="\n", flush=True)
        try:
            summary = torture.run(faults)
        except BaseException:
            pair.walbeam.close()
            print(f"--- publisher\n{source.log()[-3000:]}\n--- target\n{target.log()[-3000:]}\n{torture.faults}")
            raise
        print(f"Seed {seed} passed:", ", ".join(f"{value} {name}" for name, value in summary.items()))


if __name__ == "__main__":
    main()
