"""What pipelines need from a place to run."""

from __future__ import annotations

from typing import Protocol, Self

from apache_beam.runners.runner import PipelineRunner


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
