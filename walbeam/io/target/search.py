"""The SQL conditions by which statements find a change's row in the target's table, which is called `t`.

Writers run with `enable_seqscan=off`, so a row is looked up in an index. Where the planner has a choice of indexes, the
search asks for the order of the identity's own. With `enable_sort=off`, no other is left, whatever the statistics say.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from walbeam.io.postgres.catalog import TargetColumn
from walbeam.io.postgres.connections import quote
from walbeam.io.postgres.types import ONE_SPELLING
from walbeam.io.target.mapping import Lookup, Mapping
from walbeam.protocol.runs import Matching

Expression = Callable[[int], str]  # SQL for the value of a column, given its place in the publisher's row
ROW_PLACE = "t.tableoid AS part, t.ctid AS place"


def is_array(column: TargetColumn) -> bool:
    return column.type_sql.endswith("[]")


def as_stored(value: str, column: TargetColumn, in_array: bool = False) -> str:
    """Round and pad a value of the column's type as storing it did. A cast would also cut off one that is too long."""
    if column.declared_sql == column.type_sql or column.type_sql.startswith(("bit", '"bit"')):
        return value
    brackets = "[]" * in_array
    cast = f"{value}::{column.declared_sql}{brackets}"
    if not column.declared_sql.startswith("character"):
        return cast
    padded = "bpchar[]" if in_array or is_array(column) else "bpchar"  # its equality ignores spaces at the end
    return f"(CASE WHEN {cast}::{padded} = {value}::{padded} THEN {cast} ELSE {value} END)"


class Search:
    """The SQL conditions that find a change's row: in the whole table, or in the partition with the given OID."""

    def __init__(self, mapping: Mapping, partition: int = 0) -> None:
        self._mapping = mapping
        self._names = [quote(column.name) for column in mapping.columns]
        self._partition = partition
        self.table = f"{mapping.target.only_sql} AS t"

    def stored(self, place: int) -> str:
        return f"t.{self._names[place]}"

    def image(self, value: Expression, places: Sequence[int] | None = None) -> str:
        """Compares any types, takes NULL as equal to NULL, and tells 1.0 from 1.00."""
        places = self._mapping.table.key if places is None else places
        return f'ROW({", ".join(map(value, places))})::text COLLATE "C"'

    def comparable(self, value: Expression, identical: bool = False) -> list[str]:
        """Expressions that are all equal for two rows if their keys are, by each type's equality if it has one."""
        loose = [] if identical else self.loose_columns()
        items = [self.image(value, [place for place in self._mapping.table.key if place not in loose])]
        for place in loose:
            # Arrays compare their elements by the type's own operator, in whatever schema, and take NULL as equal.
            column = self._mapping.columns[place]
            items.append(f"ARRAY[{value(place)}::{column.type_sql}]")
            items += [f"({value(place)} IS NULL)"] if is_array(column) else []  # it would pass for an empty one
        return items

    def looks_up(self, value: Expression, nulls: Sequence[int] = (), nested_loop: bool = False) -> str:
        """With `nested_loop`, the first comparison is an ANY, which is no clause for a hash or merge join."""
        conditions = []
        for number, lookup in enumerate(self._mapping.lookups):
            hide = nested_loop and not number and not is_array(self._mapping.columns[lookup.column])
            right = f"ANY (ARRAY[{value(lookup.column)}])" if hide else value(lookup.column)
            conditions.append(self._compare(lookup, lookup.operator, None if lookup.column in nulls else right))
        return " AND ".join(conditions) or "true"

    def probe(self, items: str, value: Expression, condition: str = "true", nulls: Sequence[int] = ()) -> str:
        """A query for the rows that the identity's own index gives for one key."""
        mapping = self._mapping
        if not mapping.contested:
            return f"SELECT {items} FROM {self.table} WHERE {self.looks_up(value, nulls)} AND {condition}"
        # The planner drops a column from ORDER BY if `=` fixes its value, so equality is spelled in other ways.
        conditions, order = [], []
        for number, lookup in enumerate(mapping.lookups):
            at_least, at_most, direction = lookup.order
            order.append(f"{self.stored(lookup.column)}{lookup.collation} {direction}")
            if lookup.column in nulls:
                conditions.append(self._compare(lookup, "", None))
            elif number or is_array(mapping.columns[lookup.column]):
                conditions += [self._compare(lookup, bound, value(lookup.column)) for bound in (at_least, at_most)]
            else:
                conditions.append(self._compare(lookup, lookup.operator, f"ANY (ARRAY[{value(lookup.column)}])"))
        where = " AND ".join([*conditions, condition])
        return f"SELECT {items} FROM {self.table} WHERE {where} ORDER BY {', '.join(order)}"

    def in_partition_of(self, value: Expression, nulls: Sequence[int] | None = None) -> str:
        """Lets the executor pass over all other partitions. Without `nulls`, any value may be NULL.

        As an OR, it is no condition for an index scan, so it does not draw the planner to another index.
        """
        conditions = []
        for lookup in self._mapping.pruning:
            column, own = self._mapping.columns[lookup.column], value(lookup.column)
            either = [own] if is_array(column) else [own, f"ANY (ARRAY[{own}])"]
            arms = [self._compare(lookup, lookup.operator, right) for right in either]
            is_null = [self._compare(lookup, "", None)]
            arms = arms + is_null * (not column.not_null) if nulls is None else arms
            conditions.append(f"({' OR '.join(is_null if nulls and lookup.column in nulls else arms)})")
        return " AND ".join(conditions) or "true"

    def in_partitions_of(self, places: Sequence[int], first_parameter: int) -> str:
        """The same for a set, in a custom plan. Each of `places` has a parameter: an array of its distinct values."""
        conditions = []
        for lookup in self._mapping.pruning:
            if lookup.column in places:
                given = f"${first_parameter + places.index(lookup.column)}"
                array = as_stored(given, self._mapping.columns[lookup.column], in_array=True)
                arms = [self._compare(lookup, lookup.operator, right) for right in (f"ANY ({array})", f"({array})[1]")]
                arms.append(f"{self._compare(lookup, '', None)} AND array_position({given}, NULL) IS NOT NULL")
                conditions.append(f"({' OR '.join(arms)})")
        return " AND ".join(conditions) or "true"

    def candidates(self, items: str, value: Expression, nulls: Sequence[int], identical: bool = False) -> str:
        """A query for the rows that equal one old row, or that are `identical` to it."""
        conditions = [self._in_own_partition(value, nulls)]
        if self._mapping.table.matching is not Matching.KEY:
            pairs = zip(self.comparable(self.stored, identical), self.comparable(value, identical), strict=True)
            conditions += [f"{stored} = {wanted}" for stored, wanted in pairs]
        return self.probe(items, value, " AND ".join(conditions), nulls)

    def finds_row(self, value: Expression, nulls: Sequence[int]) -> str:
        """The condition that holds for the one row that a change means."""
        mapping = self._mapping
        if mapping.table.matching is Matching.KEY and not mapping.contested:
            return self.looks_up(value, nulls)
        equal = self.candidates(ROW_PLACE, value, nulls)
        if mapping.table.matching is Matching.KEY:
            choices = [f"{equal} LIMIT 1"]
        elif not mapping.identity.full:  # none, if rows that differ have this key, as in two of the publisher's leaves
            image = self.image(self.stored, range(len(mapping.columns)))
            rows = self.candidates(f"{ROW_PLACE}, {image} AS image", value, nulls)
            counted = f"SELECT *, min(image) OVER () = max(image) OVER () AS alike FROM ({rows}) r"
            choices = [f"SELECT part, place FROM ({counted}) c WHERE alike"]
        else:
            one = f"{self.candidates(ROW_PLACE, value, nulls, identical=True)} LIMIT 1"
            # A prepared or streamed transaction may hold one of several such rows until much later.
            choices = [f"{one} FOR UPDATE SKIP LOCKED", one, *[f"{equal} LIMIT 1"] * bool(self.loose_columns())]
        first = " UNION ALL ".join(f"SELECT * FROM ({choice}) choice" for choice in choices)
        return f"(t.tableoid, t.ctid) = ({first} LIMIT 1) AND {self._in_own_partition(value, nulls)}"

    def _in_own_partition(self, value: Expression, nulls: Sequence[int]) -> str:
        conditions = [f"t.tableoid = {self._partition}::oid"] if self._partition else []
        if self._mapping.contested:
            return " AND ".join([*conditions, self.in_partition_of(value, nulls)])
        for lookup in self._mapping.pruning:  # a hash key of several columns is pruned by plain equality only
            right = None if lookup.column in nulls else value(lookup.column)
            conditions.append(self._compare(lookup, lookup.operator, right))
        return " AND ".join(conditions) or "true"

    def _compare(self, lookup: Lookup, operator: str, right: str | None) -> str:
        stored = self.stored(lookup.column)
        if right is None:  # IS NULL would also hold for a composite value whose fields are all NULL
            return f"{stored} IS NOT DISTINCT FROM NULL"
        return f"{stored}{lookup.collation} {operator} {right}"

    def loose_columns(self) -> list[int]:
        """Those of the key whose equal values can differ in their text."""
        columns = ((place, self._mapping.columns[place]) for place in self._mapping.table.key)
        return [place for place, c in columns if c.has_equality and not (c.form in ONE_SPELLING and c.deterministic)]
