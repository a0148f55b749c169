"""Pairs a published table with its counterpart on the target, and decides how rows are found there."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import NamedTuple

from walbeam.errors import RefusedError
from walbeam.io.postgres.catalog import Index, TargetColumn, TargetTable
from walbeam.io.postgres.types import HASHABLE, TEXT, TEXTUAL
from walbeam.protocol.leaf_identities import Identity, leaf_identities
from walbeam.protocol.lsn import format_lsn
from walbeam.protocol.messages import FULL_IDENTITY, Relation
from walbeam.protocol.runs import Matching, Table


class Lookup(NamedTuple):
    """One comparison that narrows the search for a row."""

    column: int
    operator: str
    collation: str
    order: Sequence[str] = ()  # as in Index.orders


@dataclass(frozen=True, eq=False)
class Mapping:
    table: Table
    target: TargetTable
    columns: list[TargetColumn]  # in the publisher's order
    lookups: list[Lookup]
    indexed: bool  # an index serves the lookups
    ordered: bool  # and the key's types can be sorted
    identity: Identity
    contested: bool = False  # the planner could take another index, which would give it more rows to go through
    pruning: Sequence[Lookup] = ()  # the partition columns that the key has
    hashed: frozenset[int] = frozenset()  # those of them that only hash partitions have
    # Only where the publisher's partitions have identities of their own, and no unique index here fits them all.
    by_leaf: Sequence[Mapping] = ()  # one for each such identity


def refusal(cause: str, lsn: int, table: str = "", conflict: str = "") -> RefusedError:
    return RefusedError(
        f"{cause}\nThe stream has stopped at the transaction that finishes at {format_lsn(lsn)}. Mend the target and "
        f"run again, or pass over that whole transaction with: walbeam skip {format_lsn(lsn)}",
        *(conflict, table, lsn),
    )


def map_table(relation: Relation, definition: bytes, target: TargetTable, version: int, binary: bool) -> Mapping:
    columns = target.columns_named(column.name for column in relation.columns)

    def mapped(identity: Identity) -> Mapping:
        return _map(identity, columns, definition, target, version, binary)

    leaves = leaf_identities(definition)
    if not leaves:
        places = frozenset(place for place, column in enumerate(relation.columns) if column.in_identity)
        return mapped(Identity(places, relation.identity == FULL_IDENTITY))
    common = mapped(Identity(frozenset.intersection(*(leaf.columns for leaf in leaves)), False))
    # Under FULL, a key can be NULL, and then many rows can have it.
    can_be_null = any(leaf.full for leaf in leaves) and not all(columns[place].not_null for place in common.table.key)
    if common.table.matching is Matching.KEY and not can_be_null:
        return common
    # Each leaf's identity is matched as FULL is, by comparing all its columns, so it needs no index on the target.
    by_leaf = [replace(mapped(leaf._replace(full=True)), identity=leaf) for leaf in leaves]
    # With no key, Plan leaves the updates and deletes in their order.
    return replace(mapped(Identity(frozenset(), False)), by_leaf=by_leaf)


def _map(
    sent: Identity, columns: list[TargetColumn], definition: bytes, target: TargetTable, version: int, binary: bool
) -> Mapping:
    identity = {columns[place].name: place for place in sorted(sent.columns)}
    full = sent.full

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
        orders = index.orders or [()] * len(index.columns)
        parts = zip(index.columns, index.operators, index.collations, orders, strict=True)
        lookups = [Lookup(identity[part[0]], *part[1:]) for part in takewhile(lambda part: part[0] in identity, parts)]
    else:
        lookups = [Lookup(place, "=", "") for place in identity.values() if columns[place].form in HASHABLE][:1]

    published = {column.name for column in columns}
    own_defaults = any(c.has_default and not c.generated and c.name not in published for c in target.columns.values())
    # Equal keys of other types, such as 1.0 and 1.00, can have different bytes.
    exact_key = all(columns[lookup.column].type_sql in _EXACT_KEY_TYPES for lookup in lookups)
    independent = target.constraining_indexes == (1 if unique else 0) and (exact_key or not unique) and not full
    # A set's text values are cast to their types. Where each such cast is a user's own, the changes go one by one.
    readable = all(c.read_from or (binary and c.form not in TEXTUAL) for c in columns)
    table = Table(
        version=version,
        definition=definition,
        element_types=tuple(c.type_oid if binary and c.form not in TEXTUAL else TEXT for c in columns),
        key=tuple(lookup.column for lookup in lookups) if unique else tuple(identity.values()),
        matching=matching,
        binary=binary,
        in_order=target.reacts or not readable,
        one_key=own_defaults or not independent,
        alone=target.defers,
    )
    ordered = all(columns[lookup.column].form in HASHABLE for lookup in lookups)
    sent_parts = [part for part in target.partition_columns if identity.get(part.name) in table.key]
    pruning = list(dict.fromkeys(Lookup(identity[part.name], part.operator, part.collation) for part in sent_parts))
    hashed = {lookup.column for lookup in pruning} - {identity[part.name] for part in sent_parts if not part.hashed}
    searched = {columns[lookup.column].name for lookup in lookups}
    compared = searched | {part.name for part in sent_parts}
    contested = bool(index and index.orders) and any(
        not compared.isdisjoint(other.mentioned) and set(other.leading[: len(searched)]) != searched
        for other in target.index_reaches
    )
    return Mapping(table, target, columns, lookups, bool(index), ordered, sent, contested, pruning, frozenset(hashed))


_EXACT_KEY_TYPES = frozenset({"smallint", "integer", "bigint", "uuid", "bytea", "date", "text", "character varying"})
