"""Runs many cases in one database and one subscription, with walbeam and the native subscriber, and judges each."""

import contextlib
import functools
import itertools
import tempfile
from collections import Counter, deque
from dataclasses import dataclass, field, replace
from pathlib import Path

import psycopg

from tests.conftest import SERVER_SETTINGS
from tests.differential import native
from tests.differential.native import Native, cases_named_in
from tests.support import Database, Walbeam
from tests.support.replication import refusals
from walbeam.demo.servers import OLDEST_MAJOR, Server, find_programs
from walbeam.errors import PrerequisiteError
from walbeam.protocol.lsn import parse_lsn

NEWEST_MAJOR = 18
SESSIONS = 3  # whose transactions overlap on the publisher
_numbers = itertools.count()


def installed_majors():
    majors = []
    for major in range(OLDEST_MAJOR, NEWEST_MAJOR + 1):
        with contextlib.suppress(PrerequisiteError):
            majors.append(find_programs(major).major)
    return majors


class Servers(contextlib.ExitStack):
    """A publisher and a target of each version, started when first needed."""

    def __init__(self):
        super().__init__()
        self.get = functools.cache(self._start)

    def has_icu(self, major):
        with psycopg.connect(self.get("target", major).dsn()) as connection:
            return bool(connection.execute("select from pg_collation where collname = 'und-x-icu'").rowcount)

    def _start(self, _side, major):
        return self.enter_context(Server({**SERVER_SETTINGS, **native.SERVER_SETTINGS, "autovacuum": "off"}, major))


@dataclass
class Outcome:
    failures: dict[int, str] = field(default_factory=dict)  # by the case's number
    native_faults: dict[int, str] = field(default_factory=dict)  # where the publisher's rows had to judge
    counts: Counter = field(default_factory=Counter)

    def add(self, other):
        self.failures |= other.failures
        self.native_faults |= other.native_faults
        self.counts += other.counts
        return self


class StoppedByUnknownCase(Exception):
    pass


def run_batch(servers, setting, cases):
    """If walbeam stops without naming a table, halve the batch until the case is found."""
    try:
        with contextlib.ExitStack() as cleanup:
            return _Batch(servers, setting, cases, cleanup).run()
    except StoppedByUnknownCase as stop:
        if len(cases) == 1:
            return Outcome({cases[0].number: str(stop)})
        middle = len(cases) // 2
        outcome = run_batch(servers, setting, cases[:middle]).add(run_batch(servers, setting, cases[middle:]))
        if not outcome.failures:
            outcome.failures[cases[0].number] = f"Only together with the {len(cases) - 1} cases after it: {stop}"
        return outcome


def shrink(servers, setting, case):
    """A simpler case that still fails, and its failure. Each round tries all its candidates as one batch."""

    def failing(candidates):
        numbered = [replace(candidate, number=place) for place, candidate in enumerate(candidates)]
        return run_batch(servers, setting, numbered).failures if numbered else {}

    steps = list(case.simplifications())
    harmless = [steps[place] for place in sorted(failing(step(case) for step in steps))]
    while harmless:
        candidates = list(itertools.accumulate(harmless, lambda simpler, step: step(simpler), initial=case))[1:]
        failures = failing(candidates)
        taken = max(failures, default=-1) + 1
        case = candidates[taken - 1] if taken else case
        harmless = harmless[taken + 1 :]
    return case, run_batch(servers, setting, [case]).failures.get(case.number)


class _Database(Database):
    def connect(self, autocommit=False, **overrides):
        """With SQL_ASCII as the client's encoding, psycopg would give every name as bytes."""
        return super().connect(autocommit, **{"client_encoding": "UTF8", **overrides})


class _Batch:
    def __init__(self, servers, setting, cases, cleanup):
        def create(side, major, encoding):
            name = f"differential_{next(_numbers)}"
            database = _Database(servers.get(side, major), name, f"template template0 encoding '{encoding}'")
            cleanup.callback(database.drop)
            return database

        self._setting = setting
        self._cases = {case.number: case for case in cases}  # those that walbeam still follows
        self._outcome = Outcome()
        self._commits = []  # the LSN after each, and its case's number
        self._source = create("publisher", setting.publisher, setting.encodings[0])
        self._ours, self._theirs = (create("target", setting.target, setting.encodings[1]) for _ in range(2))
        variables = {"WALBEAM_SOURCE": self._source.dsn, "WALBEAM_TARGET": self._ours.dsn}
        directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        self._walbeam = Walbeam(directory, {**variables, "WALBEAM_NAME": self._ours.name})
        cleanup.callback(lambda: [running.kill() for running in self._walbeam.started])

    def run(self):
        setting, cases = self._setting, list(self._cases.values())
        self._source.each(setting.source_sql(), *(case.source_sql() for case in cases))
        for target in (self._ours, self._theirs):
            target.each(setting.target_sql(), *(case.target_sql() for case in cases))
        reference = Native(self._source, self._theirs, cases)
        self._sync()
        reference.wait_copied()
        for target in (self._ours, self._theirs):
            target.each(*(case.respelling_sql() for case in cases if case.respelled))
        if setting.live and self._cases:
            running = self._walbeam.start("--disable-on-error", *setting.options)
            with contextlib.suppress(AssertionError):  # whatever ends it will end the next run too
                running.wait_for_log("Following from")
        self._write_history(cases)
        if setting.live and self._cases:
            running.kill()
        self._sync()
        reference.wait_applied()
        self._outcome.native_faults |= reference.errors
        self._compare(reference.cases)
        return self._outcome

    def _write_history(self, cases):
        """The sessions take turns statement by statement, each in a transaction of another case."""
        waiting = deque((case.number, case.transactions()) for case in cases)

        def work(connection):
            while waiting:
                number, transactions = waiting.popleft()
                if statements := next(transactions, None):
                    try:
                        for statement in statements:
                            yield
                            connection.execute(statement)
                        (end,) = connection.execute("select pg_current_wal_insert_lsn()::text").fetchone()
                        self._commits.append((parse_lsn(end), number))
                        self._outcome.counts["transactions"] += 1
                    except psycopg.errors.UniqueViolation:
                        connection.execute("rollback")
                    waiting.append((number, transactions))

        deque(itertools.zip_longest(*(work(self._source.connect(autocommit=True)) for _ in range(SESSIONS))), 0)

    def _sync(self):
        """Apply everything. A case that stops walbeam has failed, and leaves the subscription."""
        while self._cases:
            publications = ",".join(case.name for case in self._cases.values())
            if self._outcome.failures and self._ours.value("select to_regclass('walbeam.subscriptions')"):
                self._walbeam("set", f"publication={publications}", expect=None)
            try:
                result = self._walbeam.sync("--publication", publications, *self._setting.options, expect=None)
            except AssertionError as error:  # it hangs, or shows a traceback
                raise StoppedByUnknownCase(f"{error}\n{self._walbeam.started[-1].log[-1500:]}") from None
            if not result.returncode:
                return
            last_words = result.stderr[max(0, result.stderr.lower().rfind("error:")) :][-3000:]
            failure = f"walbeam ended with status {result.returncode}: {last_words}"
            named = (self._case_refused_in(last_words) or cases_named_in(last_words)) & set(self._cases)
            if len(named) != 1:
                raise StoppedByUnknownCase(failure)
            self._outcome.failures[self._cases.pop(named.pop()).number] = failure

    def _case_refused_in(self, message):
        later = (n for lsn in refusals(message)[:1] for end, n in self._commits if end > parse_lsn(lsn))
        return set(itertools.islice(later, 1))

    def _compare(self, native_cases):
        """All rows are read as bytes in the target's encoding."""
        source, ours, theirs = (
            database.connect(autocommit=True, client_encoding=self._setting.encodings[1])
            for database in (self._source, self._ours, self._theirs)
        )
        outcome = self._outcome
        for number, case in self._cases.items():
            found = _rows(ours, case.name)
            references = {}
            if case.mirrors_publisher:
                references["the publisher"] = _published_rows(source, theirs, case)
            if number in native_cases:
                references["the native subscriber"] = _rows(theirs, case.name)
            if not references:
                outcome.counts["cases without a judge"] += 1
                continue
            outcome.counts.update({"rows": found.total(), "cases beside native": number in native_cases})
            (judge, expected), *others = references.items()
            if others and others[0][1] != expected:
                outcome.native_faults[number] = _difference(others[0][1], expected)
            if found != expected:
                also = " So does the native subscriber." if number in outcome.native_faults else ""
                outcome.failures[number] = f"walbeam differs from {judge}.{also} {_difference(found, expected)}"


def _copy_out(connection, query):
    with connection.cursor().copy(f"copy ({query}) to stdout") as copy:
        return [bytes(row) for row in copy]


def _rows(connection, table):
    return Counter(_copy_out(connection, f"select * from {table}"))


def _published_rows(source, target, case):
    """The publisher's rows, as the target's columns hold them."""
    names = ", ".join(column.name for column in case.published)
    rows = _copy_out(source, f"select {names} from {case.name} where {case.row_filter or 'true'}")
    with target.transaction(force_rollback=True):
        target.execute(f"create table expected (like {case.name} including defaults including generated)")
        with target.cursor().copy(f"copy expected ({names}) from stdin") as copy:
            copy.write(b"".join(rows))
        return _rows(target, "expected")


def _difference(found, expected):
    def sample(rows):
        return f"{rows.total()} rows" + "".join(f"\n    {row[:300]}" for row in sorted(rows)[:3])

    return f"It lacks {sample(expected - found)}\n  and has extra {sample(found - expected)}"
