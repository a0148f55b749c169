"""The engine that runs every step in this process."""

from __future__ import annotations

from typing import TYPE_CHECKING

from walbeam.runners.engine import Engine

if TYPE_CHECKING:
    from walbeam.runners.epochs import EpochRunner


class DirectEngine(Engine):
    """Passes elements from step to step as they are, without encoding them."""

    def runner(self, name: str, parallelism: int = 1) -> EpochRunner:
        from walbeam.runners.epochs import EpochRunner  # opening the engine must not wait for Beam to load

        return EpochRunner(parallelism)

    def check_shared(self, directory: str) -> None:
        """One process sees its own files."""

    def interrupt(self) -> None:
        """Nothing waits for an executor."""

    def close(self) -> None:
        """Nothing outlives a pipeline."""
