"""What a subscription does beyond mirroring its tables. It is stored, so that no later run can leave it out."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from walbeam.errors import PrerequisiteError
from walbeam.io.postgres.catalog import TableName
from walbeam.io.state.store import SCHEMA
from walbeam.options import split_list, unquote

Name = tuple[str, ...]  # a schema, or a schema and a table


def _parse_name(text: str) -> Name:
    return tuple(unquote(part) if part.startswith('"') else part.lower() for part in split_list([text], "."))


def parse_table_map(given: Mapping[str, str]) -> dict[Name, Name]:
    """Names are read as SQL reads them: in lower case, unless they are in double quotes."""
    parsed = {}
    for source_text, target_text in given.items():
        source, target = _parse_name(source_text), _parse_name(target_text)
        if len(source) != len(target) or len(source) not in (1, 2):
            raise PrerequisiteError(
                f"Cannot map {source_text!r} to {target_text!r}. Map a schema to a schema, or schema.table to "
                "schema.table."
            )
        if target[0] == SCHEMA:
            raise PrerequisiteError(f"The schema {SCHEMA} holds walbeam's own state. Map {source_text!r} to another.")
        parsed[source] = target
    return parsed


@dataclass(frozen=True)
class StoredSettings:
    step: str | None = None  # the name of the user's step
    table_map: dict[Name, Name] = field(default_factory=dict)
    change_log: str | None = None  # its directory
    change_log_id: str | None = None  # ties that directory to this subscription

    @classmethod
    def load(cls, settings: Mapping[str, Any]) -> StoredSettings:
        table_map = {tuple(source): tuple(target) for source, target in settings.get("table_map", [])}
        return cls(settings.get("step"), table_map, settings.get("change_log"), settings.get("change_log_id"))

    def as_json(self) -> dict[str, Any]:
        stored = {**vars(self), "table_map": list(self.table_map.items())}
        return {key: value for key, value in stored.items() if value}

    def rename(self, table: TableName) -> TableName:
        """The target's name for a table of the publisher."""
        schema, name = table
        return TableName(*self.table_map.get((schema, name)) or (*self.table_map.get((schema,), (schema,)), name))
