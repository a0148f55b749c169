"""The one hint that transforms give to runners: which steps must stay in the driver's process."""

from __future__ import annotations

import apache_beam as beam

ON_DRIVER = "walbeam:on-driver"


class OnDriver(beam.PTransform):  # type: ignore[type-arg]
    """A composite whose steps all run in the process that built the pipeline, as they own connections."""

    def annotations(self) -> dict[str, bytes]:  # type: ignore[override]
        return {ON_DRIVER: b""}
