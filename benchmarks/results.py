"""Every run's figures, kept in one JSON file so that workloads can be measured again one at a time."""

from __future__ import annotations

import datetime
import json
import os
import platform
import re
import statistics
from importlib.metadata import version
from pathlib import Path

import psutil

from benchmarks.model import Figures, Workload
from walbeam.demo.servers import find_programs


def describe_machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{os.cpu_count()} cores ({model[1] if model else platform.machine()}) and "
        f"{psutil.virtual_memory().total / 2**30:.0f} GB, shared by both servers and the subscriber. "
        f"PostgreSQL {find_programs().version}, Python {platform.python_version()}, "
        f"Beam {version('apache-beam')}, PySpark {version('pyspark')}"
    )


class Results:
    """Figures from another machine or scale are not kept, so that a table never mixes them."""

    def __init__(self, file: Path, scale: float | None = None) -> None:
        self.file = file
        self.data = json.loads(file.read_text()) if file.exists() else {}
        setting = {"machine": describe_machine(), "scale": scale}
        if scale is not None and any(self.data.get(name) != value for name, value in setting.items()):
            self.data = {**setting, "workloads": {}}

    def record(self, workload: Workload, runs: dict[str, list[Figures]]) -> None:
        rounded = {
            variant: [{name: round(value, 4) for name, value in run.items()} for run in figures]
            for variant, figures in runs.items()
        }
        self.data["date"] = datetime.date.today().isoformat()
        self.data["workloads"].setdefault(workload.name, {}).update(rounded)
        self.file.parent.mkdir(parents=True, exist_ok=True)
        self.file.write_text(json.dumps(self.data, indent=1) + "\n")

    def runs(self, workload: Workload, variant: str) -> list[Figures]:
        return self.data["workloads"].get(workload.name, {}).get(variant, [])

    def median(self, workload: Workload, variant: str, figure: str = "seconds") -> float | None:
        values = [run[figure] for run in self.runs(workload, variant) if figure in run]
        return statistics.median(values) if values else None

    def ratio(self, workload: Workload, slow: str | None = None, fast: str = "walbeam") -> float | None:
        times = self.median(workload, slow or workload.peer.name), self.median(workload, fast)
        return times[0] / times[1] if all(times) else None
