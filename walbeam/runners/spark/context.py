"""Starts and stops a SparkContext, quietly, and leaves the process's signal handlers alone."""

from __future__ import annotations

import logging
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from py4j.protocol import Py4JError
from pyspark import SparkConf, SparkContext
from pyspark.errors import PySparkException
from pyspark.java_gateway import launch_gateway

from walbeam.errors import PrerequisiteError

log = logging.getLogger(__name__)
Result = TypeVar("Result")

# A local slot is only a thread, and there must be enough that a long batch job never takes the last one.
# The second number is how often Spark tries a task.
_LOCAL_MASTER = "local[64,4]"
_CONNECT_SECONDS = 5
_EXIT_SECONDS = 10

_JVM_SETTINGS = {
    "spark.driver.memory": "2g",
    # The JVM only moves bytes. It starts sooner and stays smaller with the simple compiler and collector.
    "spark.driver.defaultJavaOptions": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -Xms192m",
}
_DEFAULTS = {
    "spark.log.level": "ERROR",
    "spark.scheduler.mode": "FAIR",
    "spark.locality.wait": "0",
    "spark.broadcast.compress": "false",
    "spark.python.unix.domain.socket.enabled": "true",
    "spark.python.unix.domain.socket.dir": "/tmp",  # a container's own directory is too long for a socket's name
    # An epoch travels inside its tasks and their results.
    "spark.rpc.message.maxSize": "1024",
    "spark.task.maxDirectResultSize": "512m",
    "spark.ui.retainedJobs": "100",
    "spark.ui.retainedStages": "100",
    "spark.cleaner.periodicGC.interval": "1min",
}

# py4j logs a lost connection with its traceback, partly on the root logger, before it raises an error for it.
logging.getLogger("py4j").setLevel(logging.CRITICAL)
logging.getLogger().addFilter(lambda record: Path(record.pathname).parent.name != "py4j")


def is_local(master: str) -> bool:
    return master == "local" or master.startswith("local[")


def brief(error: BaseException) -> str:
    """Return the line of a Java error, or of the Python traceback in it, that says what went wrong."""
    lines = [line for line in str(error).splitlines() if re.search(r"\w(Error|Exception)\b.*: ", line)]
    python_lines = [line for line in lines if re.match(r"[\w.]*Error: ", line)]
    line = (python_lines or lines or [type(error).__name__])[0]
    return re.sub(r"^.*(Exception: |most recent failure: )", "", line).strip()[:300]


def off_main_thread(function: Callable[[], Result]) -> Result:
    """Call the function where signals do not reach.

    On the main thread PySpark installs a handler for SIGINT, and a handler that raises cuts a py4j call in two.
    """
    with ThreadPool(1) as pool:
        return pool.apply(function)


@contextmanager
def own_context(master: str | None) -> Iterator[SparkContext]:
    """Run a context on `master`, else on the one given to spark-submit, else on this machine."""
    with ExitStack() as cleanup:
        is_submitted = "PYSPARK_GATEWAY_PORT" in os.environ
        master = master.strip() if master else None if is_submitted else _LOCAL_MASTER
        if master:
            _check_reachable(master)
        if master and not is_submitted and SparkContext._gateway is None:
            cleanup.enter_context(_jvm(master))
        try:
            context = off_main_thread(lambda: _create_context(master))
        except (Py4JError, PySparkException) as error:
            raise PrerequisiteError(
                f"Spark could not start: {brief(error)}. Check --spark-master, which looks like "
                "spark://HOST:7077 or local[4], and Spark's own configuration"
            ) from None
        cleanup.callback(_stop, context)
        yield context


def _create_context(master: str | None) -> SparkContext:
    SparkContext._ensure_initialized()
    conf = SparkConf()
    if master:
        conf.setMaster(master).setAppName("walbeam").set("spark.ui.showConsoleProgress", "false")
    python = os.environ.get("PYSPARK_PYTHON") or conf.get("spark.pyspark.python") or sys.executable
    defaults = dict(_DEFAULTS)
    if is_local(conf.get("spark.master", "")) and python == sys.executable:
        defaults["spark.python.daemon.module"] = f"{__package__}.daemon"
        defaults["spark.executorEnv.PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    for name, value in defaults.items():
        conf.setIfMissing(name, value)
    context = SparkContext(conf=conf)
    context.pythonExec = python
    # This server prints a traceback when the JVM dies. The next job reports that death.
    context._accumulatorServer.handle_error = lambda *_: None  # type: ignore[method-assign]
    return context


def _stop(context: SparkContext) -> None:
    with warnings.catch_warnings(action="ignore"), suppress(OSError):  # the JVM may be dead already
        context.stop()
    SparkContext._active_spark_context = None


def _check_reachable(master: str) -> None:
    """Spark itself tries a standalone master for a minute before it gives up."""
    if not master.startswith("spark://"):
        return
    for address in master.removeprefix("spark://").split(","):
        try:
            url = urlsplit(f"//{address}")
            if not url.hostname or not url.port:
                raise ValueError("it needs a host and a port")
            socket.create_connection((url.hostname, url.port), _CONNECT_SECONDS).close()
        except (OSError, ValueError) as error:
            cause = error
        else:
            return
    raise PrerequisiteError(
        f"cannot reach the Spark master {master}: {cause}. Start it, correct --spark-master "
        "(spark://HOST:PORT), or leave that option out to run Spark on this machine"
    )


@contextmanager
def _jvm(master: str) -> Iterator[None]:
    """Run the driver's JVM, with its output in the debug log. It exits by itself if this process is killed."""
    java_home = os.environ.get("JAVA_HOME")
    fix = "Install Java 17 or later (Debian: apt install default-jre-headless), set JAVA_HOME, or use --runner direct"
    if not shutil.which("java", path=os.path.join(java_home, "bin") if java_home else None):
        where = f"in JAVA_HOME ({java_home})" if java_home else "on PATH"
        raise PrerequisiteError(f"Spark needs Java, and there is none {where}. {fix}")

    last_lines: deque[str] = deque(maxlen=50)
    reading_end, writing_end = os.pipe()
    relay = threading.Thread(target=_relay, args=(reading_end, last_lines), name="spark log", daemon=True)
    relay.start()
    conf = SparkConf(loadDefaults=False).setAll(list(_JVM_SETTINGS.items()))
    try:
        with open(writing_end, "wb") as output, ExitStack() as restore:
            # Only the environment can keep the web UI off other interfaces.
            if is_local(master) and "SPARK_LOCAL_IP" not in os.environ:
                os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
                restore.callback(os.environ.pop, "SPARK_LOCAL_IP")
            # In a session of its own, it outlives a signal to the process group, so the driver can end in order.
            gateway = launch_gateway(conf, {"stdout": output, "stderr": output, "start_new_session": True})
    except (PySparkException, OSError):
        relay.join(_EXIT_SECONDS)
        # Spark's scripts add complaints of their own after Java's.
        cause = next((line for line in last_lines if "Error" in line or "Exception" in line), " ".join(last_lines))
        raise PrerequisiteError(f"Java could not start Spark: {cause[:300]}. {fix}") from None
    SparkContext._ensure_initialized(gateway=gateway)
    try:
        yield
    finally:
        _end_jvm(gateway)


def _relay(descriptor: int, last_lines: deque[str]) -> None:
    with open(descriptor, errors="replace") as output:
        for line in map(str.rstrip, output):
            last_lines.append(line)
            log.debug("%s", line)


def _end_jvm(gateway: Any) -> None:
    SparkContext._gateway = SparkContext._jvm = None
    gateway.shutdown()
    gateway.proc.stdin.close()
    try:
        gateway.proc.wait(_EXIT_SECONDS)
    except subprocess.TimeoutExpired:
        gateway.proc.kill()
        gateway.proc.wait()
