"""`walbeam run` on a standalone cluster, between real servers."""

import sys

import pytest

from tests.runners.cluster import Cluster

START_UP = 120  # seconds: three JVMs and their Python workers start at once
ROWS = "insert into t select n, repeat('x', 100) from generate_series(%s::int, %s::int) n"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster.start()


@pytest.fixture
def pair(pair, cluster):
    pair.create("create table t (id int primary key, note text)")
    pair.walbeam.env |= cluster.env
    return pair


def _options(cluster, spill_dir):
    return "--runner", "spark", "--spark-master", cluster.url, "--spill-dir", spill_dir


def test_the_target_ends_equal_after_an_executor_and_then_the_driver_are_killed(pair, cluster, tmp_path):
    options = (*_options(cluster, tmp_path), "--streaming", "on", "--spill-after", "64kB")
    pair.source.sql(ROWS, [1, 1000])
    run = pair.walbeam.start(*options)
    pair.wait_equal(timeout=START_UP)
    pair.wait_streaming()
    first, second = pair.source.connect(), pair.source.connect()
    starts = iter(range(10_000, sys.maxsize, 5000))

    def stream_more(*transactions):
        """Add to the open transactions, and wait until executors have spilled more of them."""
        before = set(tmp_path.rglob("*.arrow"))
        for transaction in transactions:
            start = next(starts)
            transaction.execute(ROWS, [start, start + 4999])
        pair.source.sql("update t set note = note || '.' where id = 1")  # its commit flushes the WAL
        run.wait_for(lambda: set(tmp_path.rglob("*.arrow")) - before, "another spill file")

    def stream_executors():
        jobs = cluster.executors_by_job()
        return {executor for name in jobs if name.endswith("Dispatch, Plan") for executor in jobs[name]}

    def both_executors_have_worked():
        stream_more(first, second)
        return len(stream_executors()) >= 2

    run.wait_for(both_executors_have_worked)

    cluster.executors()[0].kill()
    stream_more(first, second)
    first.commit()
    pair.wait_equal()

    stream_more(second)
    run.kill()
    second.commit()
    result = pair.walbeam.sync(*options, timeout=START_UP)

    pair.assert_equal()
    assert pair.target.count("t") > 20_000
    assert "\tat " not in run.log + result.output
    events = cluster.event_text()
    assert "SparkListenerExecutorRemoved" in events
    assert f"walbeam {pair.name}: copy" in events
    assert not any(password in events for password in pair.walbeam.secrets)


def test_a_spill_directory_that_executors_do_not_share_is_refused_before_a_slot_is_made(pair, cluster):
    # The same path leads each process to its own working directory.
    result = pair.walbeam.sync(*_options(cluster, "/proc/self/cwd"), expect=2, timeout=START_UP)
    assert "executors cannot see what is written to /proc/self/cwd. Give --spill-dir" in result.stderr
    assert not pair.source.slots()


def test_sigterm_ends_a_run_that_waits_for_an_executor(pair, cluster, tmp_path):
    too_big = {"PYSPARK_SUBMIT_ARGS": "--conf spark.executor.memory=64g pyspark-shell"}
    checks = cluster.event_text().count("SparkListenerJobStart")
    run = pair.walbeam.start(*_options(cluster, tmp_path), env=too_big)
    run.wait_for(lambda: cluster.event_text().count("SparkListenerJobStart") > checks)
    run.stop()
