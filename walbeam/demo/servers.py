"""Throw-away PostgreSQL servers on loopback, for the demo, the tests and the benchmarks.

Each server has a janitor: a shell that waits for a pipe from this process to close, then stops the server and deletes
its files. The kernel closes that pipe however this process ends, so not even SIGKILL leaves a server behind.
"""

from __future__ import annotations

import functools
import os
import pwd
import random
import re
import secrets
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from psycopg.conninfo import make_conninfo

from walbeam.errors import PrerequisiteError, WalbeamError

OLDEST_MAJOR = 14
HOST = "127.0.0.1"
SUPERUSER = "postgres"

# Below the kernel's ephemeral ports, so that no client takes the port of a server that is restarting.
_PORTS = range(20_000, 32_000)
_CHECKOUT_TOOLS = Path(__file__).parents[2] / ".tools"  # filled by scripts/demo and scripts/test
_INSTALL_PATTERNS = ("usr/lib/postgresql/*/bin", "usr/pgsql-*/bin", "opt/homebrew/opt/postgresql@*/bin")
_JANITOR = 'read -r _; "$1" stop --mode=immediate --pgdata="$2/data"; rm -rf "$2"'
_BASE_SETTINGS = {
    "listen_addresses": HOST,
    "unix_socket_directories": "",
    "wal_level": "logical",
    "max_replication_slots": 32,
    "max_wal_senders": 32,
    "max_prepared_transactions": 32,
}


@dataclass(frozen=True)
class Programs:
    """One installation of PostgreSQL's server programs."""

    directory: Path
    version: str

    @property
    def major(self) -> int:
        return int(re.split(r"\D", self.version)[0])


@functools.cache
def _programs_in(directory: Path) -> Programs | None:
    if not all(os.access(directory / name, os.X_OK) for name in ("initdb", "pg_ctl", "postgres")):
        return None
    # Links are resolved because the server's user may be unable to enter the directory that holds them.
    postgres = (directory / "postgres").resolve()
    banner = subprocess.run([postgres, "--version"], capture_output=True, text=True).stdout
    version = re.search(r"\(PostgreSQL\) (\d\S*)", banner)
    return Programs(postgres.parent, version[1]) if version else None


def _programs_named_by(variable: str) -> Programs | None:
    directory = os.environ.get(variable)
    if not directory:
        return None
    programs = _programs_in(Path(directory))
    if programs is None or programs.major < OLDEST_MAJOR:
        raise PrerequisiteError(
            f"{variable} is {directory}, which holds no working PostgreSQL {OLDEST_MAJOR} or later. "
            "Set it to the directory of initdb, pg_ctl and postgres."
        )
    return programs


def _installed_programs() -> list[Programs]:
    directories = [*map(Path, os.get_exec_path()), *_CHECKOUT_TOOLS.glob("pg*/bin")]
    directories += [path for pattern in _INSTALL_PATTERNS for path in Path("/").glob(pattern)]
    found = [programs for programs in map(_programs_in, directories) if programs and programs.major >= OLDEST_MAJOR]
    return sorted(found, key=lambda programs: -programs.major)


def find_programs(major: int | None = None) -> Programs:
    """Find that major version, or any: by $WALBEAM_PG_BIN_<major>, by $WALBEAM_PG_BIN, else the newest installed."""
    variable = "WALBEAM_PG_BIN" if major is None else f"WALBEAM_PG_BIN_{major}"
    for programs in (_programs_named_by(variable), _programs_named_by("WALBEAM_PG_BIN"), *_installed_programs()):
        if programs and major in (None, programs.major):
            return programs
    raise PrerequisiteError(
        f"The server programs of PostgreSQL {major or f'{OLDEST_MAJOR} or later'} were not found. "
        f"Install them, or set {variable} to the directory of initdb, pg_ctl and postgres."
    )


def _free_port() -> int:
    for port in random.SystemRandom().sample(_PORTS, 100):
        with socket.socket() as probe:
            try:
                probe.bind((HOST, port))
            except OSError:
                continue
            return port
    raise WalbeamError(f"No port from {_PORTS.start} to {_PORTS.stop} is free on {HOST}.")


class Server:
    """A new cluster, ready for logical replication and guarded by a random password. Use it in a `with` block."""

    def __init__(self, settings: Mapping[str, object] | None = None, major: int | None = None) -> None:
        self.programs = find_programs(major)
        self.port = _free_port()
        self.password = secrets.token_hex(12)
        self.directory = Path(tempfile.mkdtemp(prefix="walbeam-postgres-"))
        self.data_directory = self.directory / "data"
        self.log_file = self.directory / "server.log"
        self._owner = pwd.getpwnam("nobody") if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root
        self.give(self.directory)
        self._janitor = self._spawn("/bin/sh", "-c", _JANITOR, "janitor", self.program("pg_ctl"), self.directory)
        try:
            self._initialize()
            origins = {"max_active_replication_origins": 32} if self.programs.major >= 18 else {}
            self.configure({**_BASE_SETTINGS, **origins, "port": self.port, **(settings or {})})
            self.start()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def dsn(self, dbname: str = "postgres", **overrides: str | int) -> str:
        """The superuser's connection string. It holds the password, so keep it off command lines."""
        own = make_conninfo(host=HOST, port=self.port, user=SUPERUSER, password=self.password, dbname=dbname)
        return make_conninfo(own, **overrides)

    def program(self, name: str) -> Path:
        """The path of a program of this server's version, such as pgbench."""
        return self.programs.directory / name

    def give(self, path: Path) -> None:
        """Make the server's user the owner of a file, as a TLS key needs."""
        if self._owner:
            os.chown(path, self._owner.pw_uid, self._owner.pw_gid)

    def configure(self, settings: Mapping[str, object]) -> None:
        """Store settings for the next start or reload."""
        with (self.data_directory / "postgresql.conf").open("a") as file:
            for name, value in settings.items():
                escaped = str(value).replace("\\", "\\\\").replace("'", "''")
                file.write(f"{name} = '{escaped}'\n")

    @property
    def running(self) -> bool:
        return (self.data_directory / "postmaster.pid").exists()

    def start(self) -> None:
        self._run("pg_ctl", "start", "--log", self.log_file)

    def stop(self) -> None:
        self._run("pg_ctl", "stop", "--mode=fast")

    def crash(self) -> None:
        """Stop with no checkpoint, so that the next start goes through crash recovery."""
        self._run("pg_ctl", "stop", "--mode=immediate")

    def restart(self) -> None:
        self.stop()
        self.start()

    def log(self) -> str:
        return self.log_file.read_text(errors="replace") if self.log_file.exists() else ""

    def close(self) -> None:
        """Stop the server and delete its files. Safe to repeat."""
        if self._janitor.returncode is None:
            self._janitor.communicate()
        shutil.rmtree(self.directory, ignore_errors=True)  # the janitor's user may be unable to reach it

    def _initialize(self) -> None:
        password_file = self.directory / "password"
        password_file.write_text(self.password)
        self.give(password_file)
        login = ("--username", SUPERUSER, "--auth=scram-sha-256", "--pwfile", password_file)
        self._run("initdb", "--encoding=UTF8", "--no-locale", "--no-sync", *login)

    def _spawn(self, *command: str | Path, output: int = subprocess.DEVNULL) -> subprocess.Popen[str]:
        owner = self._owner
        return subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.STDOUT,
            text=True,
            cwd="/",
            env={name: value for name, value in os.environ.items() if not name.startswith("PG")} | {"LC_ALL": "C"},
            start_new_session=True,  # out of reach of Ctrl-C
            user=owner.pw_uid if owner else None,
            group=owner.pw_gid if owner else None,
            extra_groups=[] if owner else None,
        )

    def _run(self, name: str, *arguments: str | Path) -> None:
        command = (self.program(name), *arguments, "--pgdata", self.data_directory)
        try:
            process = self._spawn(*command, output=subprocess.PIPE)
        except PermissionError:
            raise PrerequisiteError(
                f"Under root, PostgreSQL runs as the user nobody, who cannot run {command[0]}. "
                "Set WALBEAM_PG_BIN to an installation that every user can read."
            ) from None
        with process:  # even after Ctrl-C, so that the janitor does not race with a server that is starting
            try:
                output, _ = process.communicate()
            finally:
                process.wait()
        if process.returncode:
            details = "\n".join([*output.splitlines()[-3:], *self.log().splitlines()[-5:]])
            raise WalbeamError(f"{name} failed for the throw-away server in {self.directory}:\n{details}")
