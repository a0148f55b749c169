"""What a user can ask for, and how its spellings are read. Imports nothing heavy."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TypeVar

from walbeam.errors import PrerequisiteError
from walbeam.protocol.lsn import parse_lsn

MAX_CONNECTIONS_OF_A_KIND = 64
Choice = TypeVar("Choice", bound=StrEnum)


class Streaming(StrEnum):
    """From the most cautious mode to the least."""

    OFF = "off"
    ON = "on"
    AUTO = "auto"
    PARALLEL = "parallel"

    def or_more_cautious(self, other: Streaming | None) -> Streaming:
        return min(self, other or self, key=list(Streaming).index)


class Origin(StrEnum):
    ANY = "any"
    NONE = "none"


class Conflict(StrEnum):
    INSERT_EXISTS = "insert_exists"
    UPDATE_EXISTS = "update_exists"
    MULTIPLE_UNIQUE_CONFLICTS = "multiple_unique_conflicts"
    UPDATE_MISSING = "update_missing"
    DELETE_MISSING = "delete_missing"
    UPDATE_ORIGIN_DIFFERS = "update_origin_differs"
    DELETE_ORIGIN_DIFFERS = "delete_origin_differs"


class Action(StrEnum):
    STOP = "stop"
    SKIP = "skip"
    APPLY = "apply"


_DEFAULT_ACTIONS = {
    Conflict.DELETE_MISSING: Action.SKIP,
    Conflict.UPDATE_ORIGIN_DIFFERS: Action.APPLY,
    Conflict.DELETE_ORIGIN_DIFFERS: Action.APPLY,
}
_STREAMING_SPELLINGS = {
    **dict.fromkeys(["false", "f", "no", "n", "0"], "off"),
    **dict.fromkeys(["true", "t", "yes", "y", "1", "file"], "on"),
    **dict.fromkeys(["apply", "writer"], "parallel"),
}
_SIZE = re.compile(r"\s*(\d{1,18}(?:\.\d+)?)\s*(?:([kmgt])i?)?b?\s*", re.IGNORECASE)


def parse_choice(kind: type[Choice], text: str) -> Choice:
    try:
        return kind(re.sub(r"[-\s]+", "_", text.strip().lower()))
    except ValueError:
        choices = ", ".join(kind)
        raise PrerequisiteError(f"{text!r} is no valid {kind.__name__.lower()} value. Use one of: {choices}.") from None


def parse_streaming(text: str) -> Streaming:
    return parse_choice(Streaming, _STREAMING_SPELLINGS.get(text.strip().lower(), text))


def parse_size(text: str) -> int:
    """Read a size as PostgreSQL does: a kilobyte is 1024 bytes."""
    parts = _SIZE.fullmatch(text)
    if not parts:
        raise PrerequisiteError(f"{text!r} is not a size. Write it like 64kB or 16MB, with at most 18 digits.")
    return int(float(parts[1]) * 1024 ** " kmgt".index((parts[2] or " ").lower()))


def parse_until(text: str) -> str:
    spelling = text.strip().lower()
    try:
        if spelling != "now":
            parse_lsn(spelling)
    except PrerequisiteError:
        raise PrerequisiteError(f"--until takes `now` or an LSN such as 0/16B3748, not {text!r}.") from None
    return spelling


def split_list(values: Iterable[str], separator: str = ",") -> list[str]:
    """Flatten values that may each be a list themselves. Double quotes protect a separator."""
    items = (item.strip() for value in values for item in re.findall(f'(?:"[^"]*"|[^{separator}])+', value))
    return [item for item in items if item]


def unquote(name: str) -> str:
    return name[1:-1].replace('""', '"') if len(name) > 1 and name[0] == name[-1] == '"' else name


def parse_conflict_rules(values: Iterable[str]) -> dict[Conflict, Action]:
    rules: dict[Conflict, Action] = {}
    for rule in split_list(values):
        name, equals, value = rule.partition("=")
        if not equals:
            raise PrerequisiteError(f"{rule!r} is no conflict rule. Write TYPE=ACTION, such as update_missing=apply.")
        conflict, action = parse_choice(Conflict, name), parse_choice(Action, value)
        if rules.setdefault(conflict, action) != action:
            raise PrerequisiteError(f"{conflict} is given two different actions. Keep one.")
    return rules


@dataclass(frozen=True)
class Subscription:
    """`source` and `target` are libpq strings or URLs. Publications are needed for the first run only."""

    source: str = field(repr=False)
    target: str = field(repr=False)
    publications: tuple[str, ...] = ()
    name: str = "walbeam"

    def __post_init__(self) -> None:
        given = [self.publications] if isinstance(self.publications, str) else self.publications
        object.__setattr__(self, "publications", tuple(split_list(given)))
        object.__setattr__(self, "name", self.name.strip().lower())
        if not re.fullmatch(r"[a-z0-9_]{1,63}", self.name):
            raise PrerequisiteError(
                f"{self.name!r} cannot name a subscription, since it also names a replication slot. "
                "Use up to 63 letters, digits and underscores."
            )


@dataclass(frozen=True)
class RunOptions:
    """The options of `walbeam run`. None stands for what the first run stored, or else the default."""

    streaming: Streaming = Streaming.PARALLEL
    max_parallel_workers: int = 2
    writers: int | None = None  # 2 if the target has room, else 1
    max_sync_workers: int = 2
    spill_after: int = 8 << 20
    spill_dir: str | None = None
    change_log: str | None = None
    until: str | None = None  # "now" or an LSN
    two_phase: bool | None = None
    origin: Origin | None = None
    failover: bool | None = None
    copy_data: bool = True
    copy_schema: bool | None = None
    no_owner: bool | None = None
    follow_ddl: bool | None = None
    disable_on_error: bool = False
    on_conflict: Mapping[Conflict, Action] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "streaming", parse_streaming(str(self.streaming)))
        object.__setattr__(self, "origin", self.origin and parse_choice(Origin, self.origin))
        object.__setattr__(self, "on_conflict", parse_conflict_rules(map("=".join, self.on_conflict.items())))
        object.__setattr__(self, "spill_after", parse_size(str(self.spill_after)))
        object.__setattr__(self, "until", None if self.until is None else parse_until(str(self.until)))
        for name in ("spill_dir", "change_log"):
            if (path := getattr(self, name)) is not None:
                if not os.fspath(path).strip():  # as from a variable that is not set
                    raise PrerequisiteError(f"--{name.replace('_', '-')} is empty. Give it a directory.")
                object.__setattr__(self, name, os.fspath(path))
        for name, least in (("max_parallel_workers", 0), ("writers", 1), ("max_sync_workers", 1)):
            if getattr(self, name) is not None and not least <= getattr(self, name) <= MAX_CONNECTIONS_OF_A_KIND:
                flag = name.replace("_", "-")
                raise PrerequisiteError(f"--{flag} must be from {least} to {MAX_CONNECTIONS_OF_A_KIND}.")

    @property
    def stops_on_error(self) -> bool:
        return self.disable_on_error or self.until is not None

    def action_for(self, conflict: Conflict) -> Action:
        return self.on_conflict.get(conflict) or _DEFAULT_ACTIONS.get(conflict, Action.STOP)
