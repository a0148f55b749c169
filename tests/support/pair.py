import json

from tests.support.command import Walbeam
from tests.support.waiting import wait_for

PUBLICATION = "pub"


class Pair:
    """A source and a target database, and a `walbeam` that points at them. The subscription is called `name`."""

    def __init__(self, source, target, directory):
        self.source = source
        self.target = target
        self.name = source.name
        variables = {
            "WALBEAM_SOURCE": source.dsn,
            "WALBEAM_TARGET": target.dsn,
            "WALBEAM_PUBLICATION": PUBLICATION,
            "WALBEAM_NAME": self.name,
        }
        self.walbeam = Walbeam(directory, variables, secrets=[source.server.password, target.server.password])

    def both(self, query):
        self.source.sql(query)
        self.target.sql(query)

    def publish(self, what="for all tables", name=PUBLICATION):
        self.source.sql(f"create publication {name} {what}")

    def create(self, schema, publish="for all tables"):
        """Create the same tables on both sides, and publish them."""
        self.both(schema)
        self.publish(publish)

    def unequal_tables(self, *tables):
        """Those of the tables, by default all on the source, whose rows differ in the source's columns."""
        return [table for table in tables or self.source.tables() if not self._equal(table)]

    def assert_equal(self, *tables):
        assert tables or self.source.tables(), "the source has no table to compare"
        problems = [self._describe(table) for table in self.unequal_tables(*tables)]
        assert not problems, "\n".join(problems)

    def wait_equal(self, *tables, **patience):
        """Wait until the rows are equal: the quickest way to follow an endless run."""
        try:
            self._wait(lambda: not self.unequal_tables(*tables), "equal tables", **patience)
        except AssertionError as error:
            error.add_note("\n".join(self._describe(table) for table in self.unequal_tables(*tables)))
            raise

    def wait_streaming(self, **patience):
        """Wait until the main slot is being read."""
        query = """
            select true from pg_replication_slots join pg_stat_replication on pid = active_pid
            where slot_name = %s and state in ('catchup', 'streaming')"""
        self._wait(lambda: self.source.value(query, [self.name]), "the stream to start", **patience)

    def wait_confirmed(self, lsn=None, **patience):
        """Wait until the main slot has confirmed that position, by default the source's present one."""
        query = "select confirmed_flush_lsn >= %s::pg_lsn from pg_replication_slots where slot_name = %s"
        params = [lsn or self.source.lsn(), self.name]
        self._wait(lambda: self.source.value(query, params), f"the slot to confirm {params[0]}", **patience)

    def wait_caught_up(self, **patience):
        """Wait until all that the source has committed is applied, and every table is ready."""
        self.wait_confirmed(**patience)
        self._wait(self._all_ready, "every table to be ready", **patience)

    def _all_ready(self):
        status = self.walbeam("status", "--json", expect=None)
        return status.returncode == 0 and set(json.loads(status.stdout)["tables"].values()) <= {"ready"}

    def _wait(self, condition, what, **patience):
        runs = [running for running in self.walbeam.started if "run" in running.process.args]
        (runs[-1].wait_for if runs else wait_for)(condition, what, **patience)

    def _equal(self, table):
        columns = self.source.columns(table)
        return self.source.digest(table, columns) == self.target.digest(table, columns)

    def _describe(self, table):
        columns = self.source.columns(table)
        expected, found = self.source.row_texts(table, columns), self.target.row_texts(table, columns)
        return f"{table}: the target lacks {_sample(expected - found)} and has extra {_sample(found - expected)}"


def _sample(rows):
    return f"{rows.total()} rows {[row[:200] for row in sorted(rows)[:5]]}"
