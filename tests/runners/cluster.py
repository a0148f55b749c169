"""A standalone Spark cluster from the PySpark distribution, on loopback: a master and two workers."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import psutil
import pyspark

from tests.support.waiting import wait_for

SPARK_HOME = Path(pyspark.__file__).parent
SMALL_JVM = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"


class Cluster(contextlib.ExitStack):
    """A driver joins it with `url` as its master and `env` added to its environment."""

    def __init__(self, directory):
        super().__init__()
        self.directory = directory
        self.events = directory / "events"
        self.events.mkdir()
        settings = {
            "spark.eventLog.enabled": "true",
            "spark.eventLog.dir": self.events,
            "spark.eventLog.compress": "false",
            "spark.eventLog.rolling.enabled": "false",
            "spark.executor.memory": "512m",
            "spark.executor.extraJavaOptions": SMALL_JVM,
            "spark.master.rest.enabled": "false",
        }
        (directory / "spark-defaults.conf").write_text("".join(f"{key} {value}\n" for key, value in settings.items()))
        self.env = {"SPARK_CONF_DIR": str(directory), "SPARK_LOCAL_IP": "127.0.0.1", "SPARK_HOME": str(SPARK_HOME)}

    def start(self):
        self._launch("master", "master.Master", "--port", "0")
        self.url = self._wait_for_log("master", r"spark://127\.0\.0\.1:\d+")
        self.workers = [
            self._launch(name, "worker.Worker", "-c", "1", "-m", "512m", "-d", self.directory / name, self.url)
            for name in ("worker-1", "worker-2")
        ]
        for name in ("worker-1", "worker-2"):
            self._wait_for_log(name, "Successfully registered with master")
        return self

    def executors(self):
        """The JVMs that the workers run at present."""
        children = [child for worker in self.workers for child in psutil.Process(worker.pid).children()]
        return [child for child in children if child.name() == "java"]

    def event_text(self):
        return "".join(path.read_text() for path in self.events.glob("app-*"))

    def executors_by_job(self):
        """For each job description, the application and id of the executors that finished a task of it."""
        found = defaultdict(set)
        for path in self.events.glob("app-*"):
            descriptions = {}
            for event in map(json.loads, path.read_text().split("\n")[:-1]):
                if event["Event"] == "SparkListenerJobStart":
                    descriptions |= dict.fromkeys(event["Stage IDs"], event["Properties"]["spark.job.description"])
                elif event["Event"] == "SparkListenerTaskEnd" and event["Task End Reason"]["Reason"] == "Success":
                    found[descriptions[event["Stage ID"]]].add((path.stem, event["Task Info"]["Executor ID"]))
        return found

    def _launch(self, name, java_class, *arguments):
        command = [SPARK_HOME / "bin" / "spark-class", f"org.apache.spark.deploy.{java_class}"]
        own = {"SPARK_DAEMON_JAVA_OPTS": SMALL_JVM, "SPARK_LOCAL_DIRS": str(self.directory / f"{name}-scratch")}
        with (self.directory / f"{name}.log").open("w") as log:
            process = subprocess.Popen(
                [*command, "--host", "127.0.0.1", "--webui-port", "0", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**os.environ, **self.env, **own, "PYSPARK_PYTHON": sys.executable},
                start_new_session=True,
            )
        self.callback(process.wait)
        self.callback(os.killpg, process.pid, signal.SIGKILL)
        return process

    def _wait_for_log(self, name, pattern):
        return wait_for(lambda: re.search(pattern, (self.directory / f"{name}.log").read_text()), pattern)[0]
