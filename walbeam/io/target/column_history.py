"""Checks a Relation message's columns against what they were when the table was copied.

PostgreSQL rounds a value to fit its column. That is the user's choice where the target was narrower from the start, but
a silent loss where the publisher has widened the column since.
"""

from __future__ import annotations

from collections.abc import Callable

from walbeam.errors import PrerequisiteError
from walbeam.io.postgres.catalog import TargetTable
from walbeam.io.postgres.connections import Connection
from walbeam.io.postgres.declared_types import DeclaredType, column_types
from walbeam.io.state.store import Store
from walbeam.io.state.table_definitions import ColumnDefinition, load_definitions
from walbeam.protocol.messages import Column, Relation

LACKS_COLUMN = "lacks the published column"


class ColumnHistory:
    """For one stream. `publishers_type` asks the publisher for a type, by its OID and modifier."""

    def __init__(self, store: Store, publishers_type: Callable[[int, int], DeclaredType | None]) -> None:
        self._subscription = store.name
        self._publishers_type = publishers_type
        self._agreed = {
            oid: {(column.name, *column.agreed_type[:2]) for column in stored.definition.columns}
            for oid, stored in load_definitions(store).items()
        }

    def fit(self, connection: Connection, relation: Relation, target: TargetTable) -> Relation:
        """Give the relation with the target's names for its columns, or raise PrerequisiteError.

        `connection` is the one that `target` was read on.
        """
        agreed = self._agreed.get(relation.relid, set())
        if all(column[:3] in agreed and column.name in target.columns for column in relation.columns):
            return relation
        stored = load_definitions(Store(connection, self._subscription), [relation.relid]).get(relation.relid)
        sent_names, types = {column.name for column in relation.columns}, column_types(connection, target.oid)
        columns = []
        for column in relation.columns:
            history = _find(stored.definition.columns if stored else [], column.name)
            # A backlog can still use the name from before a renaming that the target has followed.
            if history and column.name not in types and history.name in types.keys() - sent_names:
                column = column._replace(name=history.name)
            if column.name not in types:
                raise PrerequisiteError(f"The target's table {target.name} {LACKS_COLUMN} {column.name}.")
            if history and (sent := self._type_of(column, history)) and history.has_outgrown(types[column.name], sent):
                raise PrerequisiteError(
                    f"The publisher has widened the column {column.name} of {target.name} to {sent.sql}, and the "
                    f"target's {types[column.name].sql} would round its values."
                )
            columns.append(column)
        return relation._replace(columns=tuple(columns))

    def _type_of(self, column: Column, history: ColumnDefinition) -> DeclaredType | None:
        known = (each for each in (history.agreed_type, history.type) if each[:2] == column[1:3])
        return next(known, None) or self._publishers_type(*column[1:3])


def _find(columns: list[ColumnDefinition], name: str) -> ColumnDefinition | None:
    by_name = {former: column for column in columns for former in column.former_names}
    return (by_name | {column.name: column for column in columns}).get(name)
