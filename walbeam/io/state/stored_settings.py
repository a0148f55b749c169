"""What a subscription does beyond mirroring its tables. It is stored, so that it is never left out later."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from walbeam.errors import PrerequisiteError
from walbeam.io.postgres.catalog import TableName
from walbeam.io.state.store import SCHEMA, Store
from walbeam.options import RunOptions, split_list, unquote

# Keys of the stored settings that `cutover --reverse` sets, on the forward subscription and on the new one.
RETIRED, WAY_BACK = "retired", "way_back"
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
    copy_schema: bool | None = None
    no_owner: bool | None = None
    follow_ddl: bool | None = None

    @classmethod
    def load(cls, settings: Mapping[str, Any]) -> StoredSettings:
        table_map = {tuple(source): tuple(target) for source, target in settings.get("table_map", [])}
        others = ("change_log", "change_log_id", "copy_schema", "no_owner", "follow_ddl")
        return cls(settings.get("step"), table_map, *map(settings.get, others))

    def as_json(self) -> dict[str, Any]:
        stored = {**vars(self), "table_map": list(self.table_map.items())}
        return {key: value for key, value in stored.items() if value or value is False}

    def complete(self, options: RunOptions) -> RunOptions:
        """Fill in the stored options that were not given."""
        copy_schema = self.copy_schema if options.copy_schema is None else options.copy_schema
        no_owner = self.no_owner if options.no_owner is None else options.no_owner
        follow_ddl = self.follow_ddl if options.follow_ddl is None else options.follow_ddl
        return replace(options, copy_schema=copy_schema, no_owner=no_owner, follow_ddl=follow_ddl)

    def rename(self, table: TableName) -> TableName:
        """The target's name for a table of the publisher."""
        schema, name = table
        return TableName(*self.table_map.get((schema, name)) or (*self.table_map.get((schema,), (schema,)), name))


def read_settings(store: Store) -> StoredSettings:
    return StoredSettings.load(store.subscription().settings)
