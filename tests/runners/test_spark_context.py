"""Starting, sharing and losing Spark. A process has one context, so each case is a program of its own."""

import os
import signal
import socket
import sys
import textwrap
from pathlib import Path

import psutil
import pyspark
import pytest

from tests.support.waiting import wait_for

REPOSITORY = Path(__file__).parents[2]
SPARK_SUBMIT = Path(pyspark.__file__).parent / "bin" / "spark-submit"
PROGRAM = """
import os, signal, sys, threading
from tests.runners.graphs import Item, run_lanes, run_stream
from walbeam.errors import WalbeamError
from walbeam.runners import open_engine
try:
{}
except WalbeamError as error:
    print(error, file=sys.stderr)
    sys.exit(error.exit_status)
"""
ENDLESS_STREAM = """
    stop = threading.Event()
    signal.signal(signal.SIGINT, lambda *_: stop.set())

    def epochs():
        for number in range(sys.maxsize):
            if stop.is_set():
                return
            yield [Item(number)]

    with open_engine("spark") as engine:
        run_stream(engine, epochs(), lambda *_: print("applied", file=sys.stderr, flush=True))
"""


@pytest.fixture
def start(walbeam, tmp_path):
    def start_program(body, launcher=(sys.executable,), **env):
        script = tmp_path / "program.py"
        script.write_text(PROGRAM.format(textwrap.indent(textwrap.dedent(body), "    ")))
        return walbeam.spawn(script, program=launcher, env={"PYTHONPATH": REPOSITORY, **env})

    return start_program


def _jvm_of(running):
    (jvm,) = psutil.Process(running.pid).children()
    return jvm


def test_the_direct_engine_does_not_import_pyspark(start):
    start("run_lanes(open_engine('direct'), str, 2); assert 'pyspark' not in sys.modules").wait()


def test_a_local_spark_stays_on_loopback_and_ends_in_order_on_ctrl_c(start):
    running = start(ENDLESS_STREAM)
    running.wait_for_log("applied")
    family = psutil.Process(running.pid).children(recursive=True)
    listening = [c.laddr.ip for process in family for c in process.net_connections() if c.status == "LISTEN"]
    assert listening
    assert all(address.endswith("127.0.0.1") for address in listening)

    os.killpg(running.pid, signal.SIGINT)

    assert "Exception" not in running.wait().output
    wait_for(lambda: not _alive(family), "Spark's processes to end")


def _alive(processes):
    return [process for process in processes if process.is_running() and process.status() != psutil.STATUS_ZOMBIE]


def test_spark_ends_when_the_driver_is_killed(start):
    running = start(ENDLESS_STREAM)
    running.wait_for_log("applied")
    family = psutil.Process(running.pid).children(recursive=True)
    running.process.kill()
    wait_for(lambda: not _alive(family), "Spark's processes to end")


def test_a_killed_jvm_is_a_short_error(start):
    running = start(ENDLESS_STREAM)
    running.wait_for_log("applied")
    _jvm_of(running).kill()
    assert running.wait(expect=1).stderr.splitlines()[-1].startswith("Spark has stopped")


def test_a_given_session_is_used_and_left_running(start):
    body = """
        from pyspark.sql import SparkSession

        session = SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false").getOrCreate()
        with open_engine("spark", session=session) as engine:
            print(sorted(run_lanes(engine, str, 3)))
        context = session.sparkContext
        print(context.parallelize([1, 2]).sum(), context.getLocalProperty("spark.job.description"))
    """
    running = start(body, PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_IP="127.0.0.1")
    assert running.wait().stdout.splitlines() == ["['0', '1', '2']", "3 None"]


def test_spark_submit_chooses_the_master(start):
    body = """
        with open_engine("spark") as engine:
            print(engine.context.master, sorted(run_lanes(engine, str, 2)))
    """
    launcher = (SPARK_SUBMIT, "--master", "local[3]", "--conf", "spark.ui.enabled=false")
    running = start(body, launcher, PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_IP="127.0.0.1")
    assert "local[3] ['0', '1']" in running.wait().stdout


def test_missing_java_is_named(start, tmp_path):
    result = start("open_engine('spark')", JAVA_HOME=None, PATH=tmp_path).wait(expect=2)
    assert "Spark needs Java, and there is none on PATH. Install Java 17" in result.stderr


def test_a_java_that_cannot_run_spark_is_quoted(start, tmp_path):
    java = tmp_path / "bin" / "java"
    java.parent.mkdir()
    java.write_text("#!/bin/sh\necho 'java.lang.UnsupportedClassVersionError: too old' >&2\nexit 1\n")
    java.chmod(0o755)
    result = start("open_engine('spark')", JAVA_HOME=tmp_path).wait(expect=2)
    assert "Java could not start Spark: java.lang.UnsupportedClassVersionError: too old" in result.stderr


def test_an_unreachable_master_is_named(start):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        master = f"spark://127.0.0.1:{unused.getsockname()[1]}"
        result = start(f"open_engine('spark', {master!r})").wait(expect=2)
    assert f"cannot reach the Spark master {master}" in result.stderr


def test_a_misspelt_master_is_named(start):
    result = start("open_engine('spark', 'lokal')", SPARK_LOCAL_IP="127.0.0.1").wait(expect=2)
    assert "Spark could not start: Could not parse Master URL: 'lokal'" in result.stderr


@pytest.mark.parametrize(
    ("preamble", "complaint"),
    [
        ("exec {python} -S", "executors have no walbeam"),
        ("PYTHONPATH={other}:$PYTHONPATH exec {python}", "executors have walbeam build 00000000 with"),
        ("exit 1 #", "executors cannot run Python"),
    ],
    ids=["missing", "another build", "no python"],
)
def test_executors_without_this_walbeam_are_refused(start, tmp_path, preamble, complaint):
    other = tmp_path / "other" / "walbeam"
    other.mkdir(parents=True)
    (other / "__init__.py").touch()
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\n{preamble.format(python=sys.executable, other=other.parent)} "$@"\n')
    python.chmod(0o755)
    result = start("del os.environ['PYTHONPATH']; open_engine('spark')", PYSPARK_PYTHON=python).wait(expect=2)
    assert complaint in result.stderr
    assert "PYSPARK_PYTHON" in result.stderr
    assert "\tat " not in result.stderr
