"""Pairs a published table with its counterpart on the target, and decides how rows are found there."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from walbeam.errors import RefusedError
from walbeam.io.postgres.catalog import Index, TargetColumn, TargetTable
from walbeam.io.postgres.types import HASHABLE, TEXT, TEXTUAL
from walbeam.protocol.lsn import format_lsn
from walbeam.protocol.messages import FULL_IDENTITY, Relation
from walbeam.protocol.runs import Matching, Table


class Lookup(NamedTuple):
    """One comparison that narrows the search for a row."""

    column: int
    operator: str
    collation: str


@dataclass(frozen=True, eq=False)
class Mapping:
    table: Table
    target: TargetTable
    columns: list[TargetColumn]  # in the publisher's order
    lookups: list[Lookup]
    indexed: bool  # an index serves the lookups
    ordered: bool  # and the key's types can be sorted


def refusal(cause: str, lsn: int, table: str = "", conflict: str = "") -> RefusedError:
    return RefusedError(
        f"{cause}\nThe stream has stopped at the transaction that finishes at {format_lsn(lsn)}. Mend the target and "
        f"run again, or pass over that whole transaction with: walbeam skip {format_lsn(lsn)}",
        *(conflict, table, lsn),
    )


def map_table(relation: Relation, definition: bytes, target: TargetTable, version: int, binary: bool) -> Mapping:
    columns = target.columns_named(column.name for column in relation.columns)
    identity = {column.name: place for place, column in enumerate(relation.columns) if column.in_identity}
    full = relation.identity == FULL_IDENTITY

    def identifies(index: Index) -> bool:
        covered = all(name in identity and (target.columns[name].not_null or not full) for name in index.columns)
        return index.unique and index.whole and covered

    keys = [index for index in target.indexes if identifies(index)]
    unique = next((index for index in keys if index.immediate), None)
    matching = Matching.KEY if unique else Matching.ANY_EQUAL if full or keys else Matching.NONE
    searchable = (
        index
        for index in target.indexes
        if index.method in ("btree", "hash") and not index.partial and index.columns[0] in identity
    )
    index = None if matching is Matching.NONE else unique or next(searchable, None)
    if index:
        parts = zip(index.columns, index.operators, index.collations, strict=True)
        lookups = [Lookup(identity[name], *comparison) for name, *comparison in parts if name in identity]
    else:
        lookups = [Lookup(place, "=", "") for place in identity.values() if columns[place].form in HASHABLE][:1]

    published = {column.name for column in columns}
    own_defaults = any(c.has_default and not c.generated and c.name not in published for c in target.columns.values())
    # Equal keys of other types, such as 1.0 and 1.00, can have different bytes.
    exact_key = all(columns[lookup.column].type_sql in _EXACT_KEY_TYPES for lookup in lookups)
    independent = target.constraining_indexes == (1 if unique else 0) and (exact_key or not unique) and not full
    table = Table(
        version=version,
        definition=definition,
        element_types=tuple(c.type_oid if binary and c.form not in TEXTUAL else TEXT for c in columns),
        key=tuple(lookup.column for lookup in lookups) if unique else tuple(identity.values()),
        matching=matching,
        binary=binary,
        in_order=target.reacts,
        one_key=own_defaults or not independent,
        alone=target.defers,
    )
    ordered = all(columns[lookup.column].form in HASHABLE for lookup in lookups)
    return Mapping(table, target, columns, lookups, index is not None, ordered)


_EXACT_KEY_TYPES = frozenset({"smallint", "integer", "bigint", "uuid", "bytea", "date", "text", "character varying"})
