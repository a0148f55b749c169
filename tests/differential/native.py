"""PostgreSQL's own subscriber, as the reference."""

import re

from psycopg import sql

from tests.support import wait_for

# A worker that is ended on purpose logs FATAL, not ERROR.
SERVER_SETTINGS = {
    "log_line_prefix": "[%b] ",
    "wal_retrieve_retry_interval": "50ms",
    "max_logical_replication_workers": 8,
    "max_sync_workers_per_subscription": 4,
    "max_worker_processes": 12,
}
_ERROR = re.compile(r"^\[logical replication [^]]*worker\] ERROR: .*(?:\n.*(?:DETAIL|CONTEXT): .*)*", re.MULTILINE)
_MARKER = "create table marker (id int)"


def cases_named_in(text):
    return {int(number) for number in re.findall(r"case_(\d+)", text)}


class Native:
    """`cases` holds those that it still follows, and `errors` says why it has given up each of the others."""

    def __init__(self, source, target, cases):
        self.cases = {case.number: case for case in cases if case.suits_native}
        self.errors = {}
        self._source, self._target = source, target
        self._log_start = len(target.server.log())
        source.sql(f"{_MARKER}; create publication marker for table marker")
        target.sql(_MARKER)
        create = f"create subscription {target.name} connection {{}} publication {self._publications()}"
        target.sql(sql.SQL(create).format(source.dsn))

    def wait_copied(self):
        self._wait("select bool_and(srsubstate in ('s', 'r')) from pg_subscription_rel")

    def wait_applied(self):
        self._source.sql("insert into marker values (1)")
        self._wait("select true from marker")

    def _publications(self):
        return ", ".join(["marker", *(case.name for case in self.cases.values())])

    def _wait(self, query):
        wait_for(lambda: not self.cases or self._target.value(query) or self._drop_failed(), "the native subscriber")

    def _drop_failed(self):
        log = self._target.server.log()
        errors, self._log_start = _ERROR.findall(log, self._log_start), len(log)
        for error in errors:
            named = cases_named_in(error)
            if not named and (self.errors or "replication" in error.partition("ERROR")[2].partition("\n")[0]):
                continue  # about a slot or an origin, as after a change of the subscription
            for number in (named or set(self.cases)) & set(self.cases):
                del self.cases[number]
                self.errors[number] = error
            change = f"alter subscription {self._target.name} set publication {self._publications()}"
            self._target.sql(f"{change} with (copy_data = false)")
