"""User metrics, added up bundle by bundle in constant memory."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from apache_beam.metrics.execution import MetricKey, MetricResult
from apache_beam.metrics.metric import MetricResults, MetricsFilter

# Each is both a key of a query's result and an attribute of Beam's MetricUpdates.
_KINDS = ("counters", "distributions", "gauges", "string_sets", "bounded_tries")

Reading = tuple[str, MetricKey, Any]


def take_readings(container: Any) -> list[Reading]:
    """Return what one step has reported since the last call."""
    if not container.metrics:
        return []
    updates = container.get_cumulative()
    container.metrics.clear()
    return [(kind, key, value) for kind in _KINDS for key, value in getattr(updates, kind).items()]


class Totals(MetricResults):
    def __init__(self) -> None:
        self._values: defaultdict[str, dict[MetricKey, Any]] = defaultdict(dict)

    def add(self, readings: list[Reading]) -> None:
        for kind, key, value in readings:
            values = self._values[kind]
            if key in values:
                value = values[key] + value if kind == "counters" else values[key].combine(value)
            values[key] = value

    def query(self, filter: MetricsFilter | None = None) -> dict[str, list[MetricResult]]:
        results: dict[str, list[MetricResult]] = {kind: [] for kind in _KINDS}
        for kind, values in self._values.items():
            for key, value in values.items():
                if self.matches(filter, key):
                    total = value if kind == "counters" else value.get_result()
                    results[kind].append(MetricResult(key, total, total))
        return results
