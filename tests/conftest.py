"""Real servers for the tests. Each pytest-xdist worker starts its own, when a test first needs them."""

import contextlib
import itertools
import os
import signal

import psycopg
import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.support")

from tests.support import Database, Pair, Proxy, Walbeam  # noqa: E402
from walbeam.demo.servers import OLDEST_MAJOR, Server, find_programs  # noqa: E402
from walbeam.errors import PrerequisiteError  # noqa: E402

SERVER_SETTINGS = {
    "fsync": "off",
    "shared_buffers": "64MB",
    "jit": "off",
    "logical_decoding_work_mem": "64kB",  # the least allowed: a transaction of a thousand rows is streamed
}

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

# The developer's own connection settings must not point a test at a real database.
for variable in list(os.environ):
    if variable.startswith(("PG", "WALBEAM_")) and not variable.startswith(("WALBEAM_PG_BIN", "WALBEAM_TEST_")):
        del os.environ[variable]

# SIGTERM unwinds as Ctrl-C does, so the fixtures end the processes that they started.
signal.signal(signal.SIGTERM, signal.default_int_handler)

_numbers = itertools.count(1)


def _version(major=None):
    try:
        return find_programs(major).version
    except PrerequisiteError:
        return "not found"


def pytest_report_header():
    return f"PostgreSQL: publisher and target {_version()}, old publisher {_version(OLDEST_MAJOR)}"


def _start_server(extra_settings=None, major=None):
    if major and _version(major) == "not found":
        pytest.skip(f"PostgreSQL {major} is not installed; set WALBEAM_PG_BIN_{major}")
    return Server({**SERVER_SETTINGS, **(extra_settings or {})}, major)


@pytest.fixture(scope="session")
def publisher():
    with _start_server() as server:
        yield server


@pytest.fixture(scope="session")
def old_publisher():
    with _start_server(major=OLDEST_MAJOR) as server:
        yield server


@pytest.fixture(scope="session")
def target_server():
    with _start_server() as server:
        yield server


@pytest.fixture
def cleanup():
    """Undoes what the fixtures below make, in reverse order."""
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def make_server(cleanup):
    """`make_server(settings, major=None)`: a server of the test's own, for settings that need a restart."""
    return lambda extra_settings=None, major=None: cleanup.enter_context(_start_server(extra_settings, major))


def _reset(server):
    """Remove what a test may leave outside its databases, once the last of those has gone."""
    with psycopg.connect(server.dsn(), autocommit=True) as admin:
        if admin.execute("select from pg_database where datname like 'test\\_%'").rowcount:
            return
        admin.execute("select pg_drop_replication_slot(slot_name) from pg_replication_slots")
        admin.execute("select pg_replication_origin_drop(roname) from pg_replication_origin")
        for (role,) in admin.execute("select oid::regrole::text from pg_authid where oid >= 16384").fetchall():
            admin.execute(f"drop owned by {role}; drop role {role}")
        admin.execute("alter system reset all")
        admin.execute("select pg_reload_conf()")


@pytest.fixture
def make_database(cleanup):
    """`make_database(server, options="")`, where the options are those of CREATE DATABASE."""

    def make(server, options=""):
        database = Database(server, f"test_{os.getpid()}_{next(_numbers)}", options)
        cleanup.callback(_reset, server)
        cleanup.callback(database.drop)
        return database

    return make


@pytest.fixture
def make_pair(request, cleanup, make_database, tmp_path_factory):
    """`make_pair(source=None, target=None)`. Each side is a database, a server, or None for the usual server."""

    def database(side, usual):
        return side if isinstance(side, Database) else make_database(side or request.getfixturevalue(usual))

    def make(source=None, target=None):
        pair = Pair(database(source, "publisher"), database(target, "target_server"), tmp_path_factory.mktemp("pair"))
        cleanup.callback(pair.walbeam.close)
        return pair

    return make


@pytest.fixture
def database(make_database, target_server):
    """One empty database."""
    return make_database(target_server)


@pytest.fixture
def pair(make_pair):
    """Two empty databases on two servers of the newest version."""
    return make_pair()


@pytest.fixture
def old_pair(make_pair, old_publisher):
    """A pair whose publisher has the oldest supported version."""
    return make_pair(old_publisher)


@pytest.fixture(params=["publisher", "old_publisher"])
def each_pair(request, make_pair):
    """Runs the test with each version of the publisher."""
    return make_pair(request.getfixturevalue(request.param))


@pytest.fixture
def walbeam(cleanup, tmp_path):
    """The command, pointed at no server."""
    return cleanup.enter_context(contextlib.closing(Walbeam(tmp_path)))


@pytest.fixture
def make_proxy(cleanup):
    """`make_proxy(database, delay=0)`: a proxy whose `dsn` reaches that database through it."""

    def make(database, delay=0.0):
        proxy = cleanup.enter_context(Proxy(database.server.port, delay))
        proxy.dsn = database.dsn_with(port=proxy.port)
        return proxy

    return make


@pytest.fixture(scope="session")
def tracking_server():
    """A target that knows which origin wrote each row."""
    with Server({"fsync": "off", "track_commit_timestamp": "on", "logical_decoding_work_mem": "64kB"}) as server:
        yield server


@pytest.fixture
def tracking_pair(make_pair, tracking_server):
    return make_pair(target=tracking_server)
