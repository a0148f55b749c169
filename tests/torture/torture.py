"""The torture test: a random load, random faults, and a reader that watches the target throughout.

    python -m tests.torture.torture --seed 1 --faults 50 --writers 4

The seed fixes the schema, the options, the runner and the sequence of faults. Where each fault lands depends on timing.
"""

import contextlib
import random
import tempfile
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import click
import psycopg

from tests.conftest import SERVER_SETTINGS
from tests.support import Database, Pair, wait_for
from tests.support.following import FOLLOW, dump_entries
from tests.support.pair import PUBLICATION
from tests.torture.change_log import check_change_log
from tests.torture.history import History
from tests.torture.load import SESSIONS, ZONE, Load
from tests.torture.migrations import SETUP, Migrations
from tests.torture.scenario import INTERRUPTIONS, Scenario
from walbeam.demo.servers import Server, find_programs
from walbeam.protocol.lsn import parse_lsn

LONGEST_STALL_S = 60
LONGEST_WAIT_S = 240  # for anything, while the stream does move
LARGE_ROWS = 30_000
BACKLOG_TRANSACTIONS, BACKLOG_ROWS = 250, 500  # about 30 MB of WAL, which walbeam reads through SQL
_BACKENDS = "select pid from pg_stat_activity where datname = current_database() and application_name like 'walbeam%'"
_READS_THROUGH_SQL = f"{_BACKENDS} and query like '%pg_logical_slot_get_binary_changes%'"
_READY = "select count(*) from walbeam.tables where state = 'ready' and not resync and schema_name = 'public'"
_RANGES = (
    "select count(*) from walbeam.ranges join walbeam.tables using (subscription, source_oid) where table_name = %s"
)


class Torture:
    def __init__(self, pair, seed, writers, scenario):
        self.faults = Counter()
        self._pair = pair
        self._seed = seed
        self._scenario = scenario
        self._rng = random.Random(seed)
        self._victims = random.Random(seed)  # apart, since the number of its draws depends on timing
        self._published = [table for table in scenario.tables if table not in scenario.late_tables]
        self._sql_backlogs = 0
        self._position, self._moved_at = None, time.monotonic()
        self._spill_dir, self._log_dir = pair.walbeam.directory / "spill", pair.walbeam.directory / "log"
        self._options = ["--writers", writers, "--runner", scenario.runner, "--spill-dir", self._spill_dir]
        self._options += ["--disable-on-error", *["--two-phase"] * scenario.two_phase]
        self._options += ["--change-log", self._log_dir] * scenario.change_log
        self._options += FOLLOW * scenario.follow_ddl
        self._publishes_schema = scenario.follow_ddl and pair.source.server.programs.major >= 15
        self._migrations = Migrations(pair.source.dsn, seed, self._publishes_schema)
        pair.walbeam.env["WALBEAM_PG_BIN"] = str(find_programs().directory)

    def run(self, faults):
        """Raise AssertionError if a promise is broken. `faults` is a list of names, or how many to draw."""
        pair, scenario = self._pair, self._scenario
        if isinstance(faults, int):
            faults = self._rng.choices([*scenario.faults], scenario.faults.values(), k=faults)
        self._create_tables()
        pair.publish(f"for table {', '.join(table.name for table in self._published)}")
        if scenario.follow_ddl:
            pair.both(SETUP)
        if self._publishes_schema:
            pair.source.sql(f"alter publication {PUBLICATION} add tables in schema migrated")
        with contextlib.closing(History(pair, [table.name for table in scenario.tables])) as self._history:
            for table in scenario.loaded_tables:  # shuffled, so that the load changes rows in every range of a copy
                rows = LARGE_ROWS if table is scenario.large_table else SESSIONS * ZONE // 2
                pair.source.sql(table.insert(0, rows, 0, shuffled=True))
            try:
                with (
                    contextlib.closing(Load(pair.source.dsn, scenario.loaded_tables, self._seed)),
                    contextlib.closing(self._migrations),
                ):
                    self._start()
                    if scenario.follow_ddl:
                        self._migrations.start()
                    for fault in faults:
                        self._pause()
                        self._inject(fault)
                    self._await_progress()
                self._finish()
            finally:
                commits = self._history.check()  # if this fails too, it is the better explanation
        counters = dict(pair.target.sql("select name, value from walbeam.counters"))
        assert all(name.startswith(("nstream", "sync_error")) for name in counters), f"conflicts: {counters}"
        logged = self._published if scenario.change_log else []
        return {
            "faults": self.faults.total(),
            "commits": commits,
            "statements of migrations": self._migrations.statements,
            "states seen": len(self._history.seen),
            "changes logged": sum(check_change_log(self._log_dir, pair.source, self._history, t) for t in logged),
            "copies resumed": sum(run.log.count("Resuming the copy") for run in pair.walbeam.started),
            "backlogs read through SQL": self._sql_backlogs,
            **counters,
        }

    def _create_tables(self):
        source, target = self._pair.source, self._pair.target
        source.each("create sequence fresh", *(table.definition() for table in self._scenario.tables))
        # A type that differs rules out the binary format.
        number_type = "int" if self._scenario.binary else "bigint"
        target.each(*(table.definition(number_type) for table in self._scenario.tables))
        # A crash then loses every commit that walbeam has not made durable itself.
        target.sql(f"alter database {target.name} set synchronous_commit = off")

    def _start(self, rng=None):
        rng = rng or self._rng
        self._run = self._pair.walbeam.start(
            *self._options,
            *("--streaming", rng.choice(["parallel", "parallel", "parallel", "auto", "on", "off"])),
            *("--max-parallel-workers", rng.choice([1, 2, 4])),
            *("--spill-after", rng.choice(["0", "64kB", "8MB"])),
            program=self._scenario.program,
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

    def _check_progress(self):
        """The load never rests, so neither may the stored position, whatever faults come in between."""
        position = self._on_target("select lsn from walbeam.progress where slot = %s", self._pair.name)
        if self._position is None or position not in (None, self._position):  # the clock starts with the stream
            self._position, self._moved_at = position, time.monotonic()
        assert time.monotonic() - self._moved_at < LONGEST_STALL_S, f"the stream has stalled at {self._position}"

    def _on_target(self, query, *params):
        with contextlib.suppress(psycopg.errors.UndefinedTable):  # before the subscription exists
            return self._pair.target.value(query, params)

    def _wait(self, condition, what):
        wait_for(lambda: self._keep_running() or self._check_progress() or condition(), what, LONGEST_WAIT_S)

    def _await_progress(self):
        seen = self._history.seen
        before = len(seen)
        self._wait(lambda: len(seen) > before and self._is_up(), "the target to change")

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
                self._wait(self._is_up, "walbeam to start")
                self._run.stop()
                self._start()
            case ["end", _, "writer"]:
                self._end_backend(target, "application_name like '%writer%'")
            case ["end", _, "sender"]:
                self._end_backend(source, "backend_type = 'walsender'")
            case ["end", _, "backend"]:
                self._end_backend(self._rng.choice([source, target]), "true")
            case ["publish", _, "table"]:
                for table in [table for table in self._scenario.late_tables if table not in self._published][:1]:
                    source.sql(f"alter publication {PUBLICATION} add table {table.name}")
                    self._published.append(table)
            case ["resync", _, "table"]:
                self._resync(self._rng.choice(self._published))
            case ["build", _, "backlog"]:
                self._build_backlog()
            case ["interrupt", _, "copy"]:
                self._interrupt_copy(self._scenario.large_table)
            case [how, _, side]:
                server = (source if side == "publisher" else target).server
                server.crash() if how == "crash" else server.stop()
                server.start()
        self.faults[fault] += 1

    def _interrupt(self):
        self._inject(self._rng.choices([*INTERRUPTIONS], INTERRUPTIONS.values())[0])

    def _end_backend(self, database, condition):
        def end_one():
            pids = database.column(f"{_BACKENDS} and {condition}")
            return pids and database.value("select pg_terminate_backend(%s)", [self._victims.choice(pids)])

        self._wait(end_one, f"a backend where {condition}")

    def _state_of(self, table):
        query = "select case when resync then 'resync' else state end from walbeam.tables where table_name = %s"
        return self._on_target(query, table.name)

    def _resync(self, table):
        self._wait(lambda: self._state_of(table), f"{table.name} to join")
        self._pair.walbeam("resync", table.name)

    def _interrupt_copy(self, table):
        """Up to three times, each once further ranges have committed, so that resumed copies are interrupted too."""
        self._resync(table)
        for _ in range(self._rng.randint(1, 3)):
            goal = (self._on_target(_RANGES, table.name) if self._state_of(table) == "copying" else 0) + 3

            def has_gone_on(goal=goal):
                state = self._state_of(table)
                return state == "ready" or (state == "copying" and self._on_target(_RANGES, table.name) >= goal)

            self._wait(has_gone_on, f"the copy of {table.name} to go on")
            if self._rng.random() < 0.3:
                database = self._rng.choice([self._pair.source, self._pair.target])
                database.sql(f"select pg_terminate_backend(pid) from ({_BACKENDS} and application_name ~ 'copy') b")
            else:
                self._inject(self._rng.choice(["kill walbeam", "crash the publisher", "crash the target"]))

    def _build_backlog(self):
        """Then interrupt walbeam while it works the backlog off."""
        source, table = self._pair.source, self._scenario.backlog_table
        self._await_progress()
        self._run.kill()
        for number in range(BACKLOG_TRANSACTIONS):
            source.sql(f"delete from {table.name}; {table.insert(number * BACKLOG_ROWS, BACKLOG_ROWS, number)}")
        end = parse_lsn(source.lsn())
        # walbeam does not read through SQL from a publisher that is told to stream early.
        source.sql(f"alter database {source.name} set logical_decoding_work_mem = '64MB'")
        self._moved_at = time.monotonic()
        self._start()

        def is_under_way():
            through_sql = bool(source.sql(_READS_THROUGH_SQL))
            self._sql_backlogs += through_sql
            return through_sql or parse_lsn(self._position or "0/0") >= end

        self._wait(is_under_way, "the backlog to be read")
        time.sleep(self._rng.random())
        source.sql(f"alter database {source.name} reset logical_decoding_work_mem")
        self._interrupt()

    def _finish(self):
        pair, slots = self._pair, sorted(["history", self._pair.name])
        pair.source.sql(self._published[0].insert(-1, 1, 0))
        query, end = (
            "select confirmed_flush_lsn >= %s from pg_replication_slots where slot_name = %s",
            pair.source.lsn(),
        )
        self._wait(lambda: pair.source.value(query, [end, pair.name]), "the slot to confirm the last commit")
        self._run.wait_for(lambda: self._on_target(_READY) == len(self._published), "every table to be ready")
        self._run.wait_for(lambda: pair.source.slots() == slots, "the slots of the copies to be dropped")
        pair.assert_equal(*(table.name for table in self._published))
        self._run.stop()
        if self._scenario.follow_ddl:
            self._compare_migrated_tables()
        assert pair.source.slots() == slots
        assert not pair.target.sql("select gid from pg_prepared_xacts where database = current_database()")
        assert not list(self._spill_dir.iterdir()), "spill files are left"

    def _compare_migrated_tables(self):
        pair = self._pair
        pair.walbeam.sync(*self._options)
        source, target = (
            {e for e in dump_entries(side) if "Schema: migrated" in e} for side in (pair.source, pair.target)
        )
        assert source == target
        pair.assert_equal(
            *pair.source.column("select 'migrated.' || tablename from pg_tables where schemaname = 'migrated'")
        )


@click.command(help=__doc__)
@click.option("--seed", default=1, show_default=True)
@click.option("--faults", default=50, show_default=True)
@click.option("--writers", default=2, show_default=True)
@click.option(
    "--fault", "chosen", multiple=True, help="Inject these in place of drawn ones, such as 'build a backlog'."
)
@click.option("--runner", type=click.Choice(["direct", "spark"]), help="[default: drawn]")
@click.option("--publisher", type=int, help="The publisher's major version.  [default: the newest]")
@click.option("--follow-ddl/--no-follow-ddl", default=None, help="Make schema changes too.  [default: drawn]")
def main(seed, faults, writers, chosen, runner, publisher, follow_ddl):
    with (
        Server(SERVER_SETTINGS, publisher) as source,
        Server(SERVER_SETTINGS) as target,
        tempfile.TemporaryDirectory() as directory,
    ):
        pair = Pair(Database(source, "torture"), Database(target, "torture"), Path(directory))
        scenario = Scenario.draw(seed, source.programs.major, runner)
        scenario = scenario if follow_ddl is None else replace(scenario, follow_ddl=follow_ddl)
        torture = Torture(pair, seed, writers, scenario)
        options = f"binary: {scenario.binary}, two-phase: {scenario.two_phase}, change log: {scenario.change_log}"
        print(*scenario.tables, f"runner: {scenario.runner}, {options}", sep="\n", flush=True)
        try:
            summary = torture.run(chosen or faults)
        except BaseException:
            pair.walbeam.close()
            print(f"--- publisher\n{source.log()[-3000:]}\n--- target\n{target.log()[-3000:]}\n{torture.faults}")
            raise
        print(f"Seed {seed} passed:", ", ".join(f"{value} {name}" for name, value in summary.items()))


if __name__ == "__main__":
    main()
