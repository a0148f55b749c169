"""A PostgreSQL logical-replication subscriber on Apache Beam. docs/library.md describes this interface.

Names are imported at their first use, since Beam takes a second to load.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from walbeam.errors import PrerequisiteError, RefusedError, WalbeamError
    from walbeam.options import RunOptions, Subscription
    from walbeam.pipelines.run.subscriber import Subscriber
    from walbeam.transforms.apply import Apply
    from walbeam.transforms.dispatch import Dispatch
    from walbeam.transforms.plan import Plan
    from walbeam.transforms.read import CommitSequence, Read
    from walbeam.transforms.step import Changes, Step, StepError
    from walbeam.transforms.wiring import Ports, Wiring

__all__ = [
    "Apply",
    "Changes",
    "CommitSequence",
    "Dispatch",
    "Plan",
    "Ports",
    "PrerequisiteError",
    "Read",
    "RefusedError",
    "RunOptions",
    "Step",
    "StepError",
    "Subscriber",
    "Subscription",
    "WalbeamError",
    "Wiring",
]

_HOMES = {
    "errors": ("PrerequisiteError", "RefusedError", "WalbeamError"),
    "options": ("RunOptions", "Subscription"),
    "pipelines.run.subscriber": ("Subscriber",),
    "transforms.apply": ("Apply",),
    "transforms.dispatch": ("Dispatch",),
    "transforms.plan": ("Plan",),
    "transforms.read": ("CommitSequence", "Read"),
    "transforms.step": ("Changes", "Step", "StepError"),
    "transforms.wiring": ("Ports", "Wiring"),
}

if not TYPE_CHECKING:  # a type checker would accept any misspelt name

    def __getattr__(name):
        for home, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{home}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
