"""Beam runners that stream without end, in this process or on Spark. They know nothing of PostgreSQL."""

from __future__ import annotations

from typing import TYPE_CHECKING

from walbeam.errors import PrerequisiteError
from walbeam.runners.direct import DirectEngine
from walbeam.runners.engine import Engine, UnsupportedFeatureError

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

__all__ = ["Engine", "UnsupportedFeatureError", "open_engine"]


def open_engine(kind: str, master: str | None = None, session: SparkSession | None = None) -> Engine:
    """Return the engine called "direct" or "spark". Spark uses `session`, or starts one on `master`."""
    if kind == "direct":
        return DirectEngine()
    if kind == "spark":
        from walbeam.runners.spark.engine import SparkEngine  # importing PySpark takes time

        return SparkEngine(master, session)
    raise PrerequisiteError(f"There is no runner called {kind!r}. Use direct or spark.")
