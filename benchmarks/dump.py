"""Moves a database with PostgreSQL's own programs, on as many connections as walbeam's copy uses."""

from __future__ import annotations

import os
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.bench import PATIENCE, Bench
from benchmarks.model import BenchmarkError, Figures
from tests.support import Database
from walbeam.demo.servers import find_programs
from walbeam.options import RunOptions

TUNING = "-c maintenance_work_mem=1GB -c synchronous_commit=off"


def dump_and_restore(bench: Bench, target: Database) -> Figures:
    jobs = f"--jobs={RunOptions().max_sync_workers}"
    with tempfile.TemporaryDirectory(dir=bench.scratch) as folder:
        archive = str(Path(folder, "dump"))
        form = ("--format=directory", "--compress=0", "--no-sync", "--no-publications")
        started = time.time()
        _run("pg_dump", jobs, *form, f"--file={archive}", f"--dbname={bench.source_dsn()}")
        _run("pg_restore", jobs, f"--dbname={bench.target_dsn(target)}", archive)
        return {"seconds": time.time() - started}


def _run(program: str, *arguments: str) -> None:
    command, environment = [find_programs().directory / program, *arguments], {**os.environ, "PGOPTIONS": TUNING}
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=PATIENCE)
    if ended.returncode:
        raise BenchmarkError(f"{program} ended with status {ended.returncode}:\n{ended.stderr}")
