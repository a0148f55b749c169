"""Drives the `walbeam` command as a subprocess, the way a user does."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from dataclasses import dataclass

from tests.support.waiting import PATIENCE, wait_for

MODULE = (sys.executable, "-m", "walbeam")


@dataclass
class Result:
    returncode: int
    stdout: str
    stderr: str

    @property
    def output(self):
        return self.stdout + self.stderr


class Running:
    """One process, in a group of its own so that a JVM or a worker cannot outlive the test."""

    def __init__(self, command, environment, stem, secrets):
        self._stdout, self._stderr = stem.with_suffix(".out"), stem.with_suffix(".log")
        self._secrets = secrets
        with self._stdout.open("w") as stdout, self._stderr.open("w") as stderr:
            self.process = subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                env=environment,
                cwd=stem.parent,
                start_new_session=True,
            )
        self.pid = self.process.pid

    @property
    def alive(self):
        return self.process.poll() is None

    @property
    def log(self):
        return self._stderr.read_text(errors="replace")

    def wait_for(self, condition, what=None, **patience):
        """Wait for a condition, and fail at once if the process ends first."""

        def met():
            was_alive = self.alive
            result = condition()
            assert result or was_alive, f"walbeam ended with status {self.process.returncode}:\n{self.log}"
            return result

        return wait_for(met, what or condition, **patience)

    def wait_for_log(self, text, times=1, **patience):
        self.wait_for(lambda: self.log.count(text) >= times, f"{text!r} in the log", **patience)

    def wait(self, expect=0, timeout=PATIENCE):
        """Wait for the end. The status must be `expect`, unless that is None, and the output must be fit to show."""
        wait_for(lambda: not self.alive, "walbeam to end", timeout, interval=0.01)
        result = Result(self.process.returncode, self._stdout.read_text(errors="replace"), self.log)
        assert expect in (None, result.returncode), f"status {result.returncode}, not {expect}:\n{result.output}"
        assert "Traceback (most recent call last)" not in result.output, result.output
        assert not any(secret in result.output for secret in self._secrets), f"a password in:\n{result.output}"
        return result

    def stop(self, how=signal.SIGTERM, expect=0):
        self.process.send_signal(how)
        return self.wait(expect)

    def kill(self):
        """SIGKILL for the process and all that it started."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.process.wait()


class Walbeam:
    """Runs commands in `directory`. `env` holds their WALBEAM_* variables, and a test may change it."""

    def __init__(self, directory, env=None, secrets=()):
        self.directory = directory
        self.env = dict(env or {})
        self.secrets = list(secrets)
        self.started = []

    def spawn(self, *arguments, env=None, program=MODULE):
        """Start any command, or another `program`, in the background. None in `env` unsets a variable."""
        merged = {**os.environ, **self.env, **(env or {})}
        environment = {name: str(value) for name, value in merged.items() if value is not None}
        stem = self.directory / f"walbeam-{len(self.started)}"
        self.started.append(Running([*program, *arguments], environment, stem, self.secrets))
        return self.started[-1]

    def __call__(self, *arguments, expect=0, timeout=PATIENCE, **how):
        """Run any command to its end, as in `walbeam("verify", expect=4)`."""
        return self.spawn(*arguments, **how).wait(expect, timeout)

    def sync(self, *options, **how):
        """`walbeam run --until now`."""
        return self("run", "--until", "now", *options, **how)

    def start(self, *options, **how):
        """An endless `walbeam run`."""
        return self.spawn("run", *options, **how)

    def status(self):
        return json.loads(self("status", "--json").stdout)

    def close(self):
        """Kill what still runs, and print the logs, which pytest shows if the test failed."""
        for running in self.started:
            running.kill()
            if running.log:
                print(f"--- {' '.join(running.process.args[1:])}\n{running.log[-6000:]}")


def patched(*replacements):
    """The command with other constants, as a `program`. Each replacement is a module, a public name and its value."""
    lines = ["import walbeam.cli"]
    for module, name, value in replacements:
        assert hasattr(module, name) and not name.startswith("_"), name
        lines.append(f"import {module.__name__}; {module.__name__}.{name} = {value!r}")
    return sys.executable, "-c", "\n".join([*lines, "walbeam.cli.main()"])
