"""What pipelines need from a place to run."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol, Self

from walbeam.errors import PrerequisiteError

if TYPE_CHECKING:
    from apache_beam.runners.runner import PipelineRunner


class UnsupportedFeatureError(PrerequisiteError):
    """The pipeline uses a part of Beam that walbeam's runners do not have."""

    def __init__(self, feature: str, step: str = "") -> None:
        super().__init__(feature, step)

    def __str__(self) -> str:
        feature, step = self.args
        return f"walbeam's runners do not support {feature}, used by {step!r}; run it on another Beam runner"


class Engine(Protocol):
    """Runs any number of pipelines at once, each on the thread that starts it."""

    def runner(self, name: str, parallelism: int = 1) -> PipelineRunner:
        """Return a runner for one pipeline, shown as `name`.

        The steps after a GroupByKey run as `parallelism` concurrent bundles. The integer key k goes to
        bundle k % parallelism.
        """

    def check_shared(self, directory: str) -> None:
        """Raise PrerequisiteError unless every executor sees what this process writes to `directory`."""

    def interrupt(self) -> None:
        """End the present waits for executors with TransientError. Returns at once, also in a signal handler."""

    def close(self) -> None:
        """Release what the engine started."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
