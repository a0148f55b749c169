"""The SQL that applies changes: a whole set of them from arrays, or a single one.

Both forms share their conditions, so they cannot disagree about which row a change means. Writers run with
`enable_seqscan=off` and generic plans. The statements are shaped so that those plans probe an index for each row,
whatever the batch's size. Which index is still the planner's choice. A large set instead finds all its rows in one
*sweep* of the index, and must run with `enable_nestloop=off`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

from walbeam.io.postgres.connections import literal, quote
from walbeam.io.postgres.pipeline_mode import Statement
from walbeam.io.postgres.types import TEXT, TEXT_ARRAY
from walbeam.io.target.mapping import Mapping
from walbeam.protocol.runs import Matching

_BOOLEAN_ARRAY = 1000
Expression = Callable[[int], str]  # SQL for the value of a column, given its place in the publisher's row


class Statements:
    """For one table. With an `origin_prefix`, UPDATE and DELETE leave alone a row that another origin wrote."""

    def __init__(self, mapping: Mapping, origin_prefix: str | None) -> None:
        self.mapping = mapping
        self.key = mapping.table.key
        self.everything = tuple(range(len(mapping.columns)))
        self._names = [quote(column.name) for column in mapping.columns]
        self._table = f"{mapping.target.only_sql} AS t"
        self._foreign = "false"
        for frequent in (
            "insert_set",
            "probe_set",
            "delete_set",
            "update_set",
            "insert_row",
            "delete_row",
            "update_row",
        ):
            setattr(self, frequent, lru_cache(getattr(self, frequent)))
        if origin_prefix:
            ours = f"SELECT roident FROM pg_replication_origin WHERE starts_with(roname, {literal(origin_prefix)})"
            # As NOT IN, the cost of this scan would hide the difference between the plans for the table.
            origin = "(pg_xact_commit_timestamp_origin(t.xmin)).roident"
            self._foreign = f"coalesce({origin} <> ALL (ARRAY({ours})), false)"

    # Sets. The parameters are arrays: the keys, then the values, then the flags for unchanged values.

    def copy(self) -> str:
        form = "binary" if self.mapping.table.binary else "text"
        return f"COPY {self.mapping.target.sql} ({', '.join(self._names)}) FROM STDIN (FORMAT {form})"

    def insert_set(self) -> Statement:
        rows, types = self._unnest((), self.everything, ())
        return Statement(self._insert_into(self._names) + f"SELECT * FROM {rows} v", types)

    def probe_set(self) -> Statement:
        rows, types = self._unnest(self.key, (), ())
        return Statement(f"SELECT FROM {self._table}, {rows} v WHERE {self._joins_key()}", types)

    def can_sweep(self, columns: Sequence[int]) -> bool:
        """A sweep takes rows in any order, needs a hash join, and would search each partition for every key."""
        mapping = self.mapping
        if not self._can_reorder(columns) or len(self.key) > 1 or mapping.target.partitioned:
            return False
        name = mapping.columns[self.key[0]].name
        # Any other kind of index would check each row against the whole array again.
        only_btrees = all(index.method == "btree" for index in mapping.target.indexes if name in index.columns)
        return only_btrees and mapping.lookups[0].operator == "OPERATOR(pg_catalog.=)"

    def delete_set(self, sort: bool, sweep: bool) -> Statement:
        start, rows, condition, types = self._find_set((), (), sort, sweep)
        return Statement(f"{start}DELETE FROM {self._table} USING {rows} WHERE {condition}", types)

    def update_set(self, columns: tuple[int, ...], partial: tuple[int, ...], sort: bool, sweep: bool) -> Statement:
        def value(place: int) -> str:
            new = f"v.c{place}"
            return f"CASE WHEN v.u{place} THEN t.{self._names[place]} ELSE {new} END" if place in partial else new

        start, rows, condition, types = self._find_set(columns, partial, sort, sweep)
        return Statement(start + self._update(columns, value, condition, rows), types)

    def _unnest(
        self, keys: Sequence[int], values: Sequence[int], partial: Sequence[int], sort: bool = False
    ) -> tuple[str, tuple[int, ...]]:
        columns = self.mapping.columns
        items = [f"::{columns[place].stored_sql} AS k{place}" for place in keys]
        items += [f"::{columns[place].type_sql} AS c{place}" for place in values]
        items += [f" AS u{place}" for place in partial]
        elements = self.mapping.table.element_types
        types = [TEXT_ARRAY if elements[place] == TEXT else columns[place].array_oid for place in (*keys, *values)]
        selection = ", ".join(f"unnest(${number}){item}" for number, item in enumerate(items, 1))
        # In key order, neighbours share their index and heap pages.
        order = f" ORDER BY {', '.join(f'k{place}' for place in keys)}" if sort and self._can_reorder(values) else ""
        return f"(SELECT {selection}{order})", (*types, *[_BOOLEAN_ARRAY] * len(partial))

    def _can_reorder(self, columns: Sequence[int]) -> bool:
        """Rows that change their keys keep their order, since one may free the key that the next takes."""
        return (
            self.mapping.table.matching is Matching.KEY and self.mapping.ordered and set(self.key).isdisjoint(columns)
        )

    def _joins_key(self, sweep: bool = False) -> str:
        if sweep:
            among = self._looks_up(lambda place: f"ANY ($1::{self.mapping.columns[place].stored_sql}[])")
            return f"{among} AND {self._looks_up(lambda place: f'v.k{place}')}"
        # ANY is no clause for a hash or merge join. That leaves one plan: an index probe for each row of the batch.
        first = self.mapping.lookups[0].column
        hide = not self.mapping.columns[first].type_sql.endswith("[]")
        return self._looks_up(lambda place: f"v.k{place}", any_of=first if hide else None)

    def _find_set(
        self, columns: Sequence[int], partial: Sequence[int], sort: bool, sweep: bool
    ) -> tuple[str, str, str, tuple[int, ...]]:
        """Give a WITH clause, a FROM item `v`, the condition that joins it to `t`, and the parameters' types."""
        rows, types = self._unnest(self.key, columns, partial, sort)
        if self.mapping.table.matching is Matching.KEY:
            return "", f"{rows} v", f"{self._joins_key(sweep)} AND NOT {self._foreign}", types
        # Equal rows are numbered on both sides, so each change gets one of its own. A FULL JOIN is never a nested loop.
        numbered = "SELECT *, row_number() OVER (PARTITION BY image) AS duplicate FROM"
        image = self._image(lambda place: f"k{place}")
        start = f"""WITH wanted AS MATERIALIZED (SELECT *, {image} AS image FROM {rows} v),
            pairs AS MATERIALIZED (
                SELECT *, w.duplicate IS NOT NULL AS wanted FROM ({numbered} wanted) w
                FULL JOIN ({numbered} ({self._candidates()}) c) f USING (image, duplicate)) """
        paired = "t.ctid = v.place AND t.tableoid = v.part"
        # A row that another transaction holds is left to the replay, which looks for an equal one that is free.
        free = f"(t.xmax = '0' OR EXISTS (SELECT FROM {self._table} WHERE {paired} FOR UPDATE SKIP LOCKED))"
        return start, "pairs v", f"v.wanted AND {paired} AND {free} AND NOT {self._foreign}", types

    def _candidates(self) -> str:
        lookups = [lookup.column for lookup in self.mapping.lookups]
        rows = f"SELECT t.tableoid AS part, t.ctid AS place, {self._image(self._stored)} AS image FROM {self._table}"
        if not lookups:
            return rows
        stored_null = " OR ".join(f"{self._stored(place)} IS NULL" for place in lookups)
        wanted_null = " OR ".join(f"k{place} IS NULL" for place in lookups)
        keys = ", ".join(f"k{place}" for place in lookups)
        if not self.mapping.indexed:  # one scan; inside an OR, the subquery is always hashed
            return f"{rows} WHERE {stored_null} OR {self._stored(lookups[0])} IN (SELECT {keys} FROM wanted)"
        probe = f"{rows} WHERE {self._looks_up(lambda place: f'v.k{place}')} OFFSET 0"
        return f"""SELECT DISTINCT c.* FROM (SELECT DISTINCT {keys} FROM wanted) v, LATERAL ({probe}) c
            UNION ALL {rows} WHERE ({stored_null}) AND EXISTS (SELECT FROM wanted WHERE {wanted_null})"""

    # Single rows. The parameters are the old row's key, then the values. `nulls` are the key's NULL columns.

    def insert_row(self) -> Statement:
        values = ", ".join(f"${place + 1}" for place in self.everything)
        return Statement(self._insert_into(self._names) + f"SELECT {values}", self.row_types(self.everything))

    def delete_row(self, nulls: tuple[int, ...], guarded: bool = True) -> Statement:
        return Statement(f"DELETE FROM {self._table} WHERE {self._finds_row(nulls, guarded)}", self.row_types(self.key))

    def update_row(self, nulls: tuple[int, ...], columns: tuple[int, ...], guarded: bool = True) -> Statement:
        text = self._update(columns, self._parameters(columns, len(self.key)), self._finds_row(nulls, guarded))
        return Statement(text, self.row_types(self.key + columns))

    def inspect_row(self, nulls: tuple[int, ...]) -> Statement:
        """Gives the local row as JSON, and whether another origin wrote it."""
        text = f"SELECT to_json(t.*), {self._foreign} FROM {self._table} WHERE {self._finds_row(nulls, False)}"
        return Statement(text, self.row_types(self.key))

    def lock_row(self, nulls: tuple[int, ...]) -> Statement:
        """Locks the row's newest version, even where it then returns no row."""
        text = f"SELECT FROM {self._table} WHERE {self._finds_row(nulls, False)} FOR NO KEY UPDATE"
        return Statement(text, self.row_types(self.key))

    def rewrite_row(self, nulls: tuple[int, ...], columns: tuple[int, ...]) -> Statement:
        """UPDATE cannot give a GENERATED ALWAYS identity column a new value, so the row is deleted and inserted."""
        value = self._parameters(columns, len(self.key))
        renumbered = f"NOT ({' AND '.join(self._keeps_identity(columns, value)) or 'true'})"
        condition = f"{self._finds_row(nulls, False)} AND {renumbered}"
        return Statement(self._replace(columns, value, condition), self.row_types(self.key + columns))

    def overwrite_row(self, columns: tuple[int, ...]) -> list[Statement]:
        """Two ways to give new values to the row whose tableoid and ctid come first. The second can renumber it."""
        value = self._parameters(columns, 2)
        condition = "t.tableoid = $1::oid AND t.ctid = $2::tid"
        texts = (self._update(columns, value, condition), self._replace(columns, value, condition))
        return [Statement(text, (TEXT, TEXT, *self.row_types(columns))) for text in texts]

    def holders(self, comparisons: Iterable[tuple[int, str]], table: str, nulls: tuple[int, ...] | None) -> Statement:
        """Gives the row of `table` that has the new row's values in an index, other than the old row itself."""
        value = self._parameters(self.everything, len(self.key))
        conditions = [f"{self._stored(place)} {operator} {value(place)}" for place, operator in comparisons]
        conditions += [] if nulls is None else [f"NOT ({self._finds_row(nulls, False)})"]
        text = f"SELECT to_json(t.*), t.tableoid, t.ctid FROM {table} AS t WHERE {' AND '.join(conditions)} LIMIT 1"
        return Statement(f"{text} FOR NO KEY UPDATE", self.row_types(self.key + self.everything))  # so its ctid holds

    def render(self, columns: tuple[int, ...]) -> Statement:
        """Gives values as JSON. In the text format they stay text, since the target's types may refuse them."""
        items = ", ".join(f"${number} AS {self._names[place]}" for number, place in enumerate(columns, 1))
        types = self.row_types(columns) if self.mapping.table.binary else (TEXT,) * len(columns)
        return Statement(f"SELECT to_json(r.*) FROM (SELECT {items}) r", types)

    def row_types(self, columns: Sequence[int]) -> tuple[int, ...]:
        return tuple(self.mapping.columns[place].type_oid for place in columns)

    def _parameters(self, columns: Sequence[int], skip: int) -> Expression:
        return {place: f"${number}" for number, place in enumerate(columns, skip + 1)}.__getitem__

    def _finds_row(self, nulls: tuple[int, ...], guarded: bool) -> str:
        parameter = self._parameters(self.key, 0)

        def old(place: int) -> str:
            return f"{parameter(place)}::{self.mapping.columns[place].stored_sql}"

        condition = self._looks_up(old, nulls)
        if self.mapping.table.matching is Matching.ANY_EQUAL:
            equal = f"{condition} AND {self._image(self._stored)} = {self._image(old)}"
            one = f"SELECT t.tableoid, t.ctid FROM {self._table} WHERE {equal} LIMIT 1"
            # A prepared or streamed transaction may hold one of several equal rows until much later.
            free_first = f"SELECT * FROM ({one} FOR UPDATE SKIP LOCKED) free UNION ALL ({one}) LIMIT 1"
            condition = f"(t.tableoid, t.ctid) = ({free_first})"
        return f"{condition} AND NOT {self._foreign}" if guarded else condition

    # Shared by both forms.

    def _stored(self, place: int) -> str:
        return f"t.{self._names[place]}"

    def _image(self, value: Expression) -> str:
        """Compares any types, takes NULL as equal to NULL, and tells 1.0 from 1.00."""
        return f'ROW({", ".join(map(value, self.key))})::text COLLATE "C"'

    def _looks_up(self, value: Expression, nulls: Sequence[int] = (), any_of: int | None = None) -> str:
        conditions = []
        for place, operator, collation in self.mapping.lookups:
            right = f"ANY (ARRAY[{value(place)}])" if place == any_of else value(place)
            test = "IS NULL" if place in nulls else f"{operator} {right}"
            conditions.append(f"{self._stored(place)}{collation} {test}")
        return " AND ".join(conditions) or "true"

    def _insert_into(self, names: Sequence[str]) -> str:
        columns = f" ({', '.join(names)}) OVERRIDING SYSTEM VALUE " if names else " "
        return f"INSERT INTO {self.mapping.target.sql}{columns}"

    def _keeps_identity(self, columns: Sequence[int], value: Expression) -> list[str]:
        fixed = (place for place in columns if self.mapping.columns[place].always_identity)
        return [f"{self._stored(place)} = {value(place)}" for place in fixed]

    def _update(self, columns: Sequence[int], value: Expression, condition: str, rows: str = "") -> str:
        condition = " AND ".join([condition, *self._keeps_identity(columns, value)])
        settable = (place for place in columns if not self.mapping.columns[place].always_identity)
        assignments = ", ".join(f"{self._names[place]} = {value(place)}" for place in settable)
        if not assignments:  # the row must still be there
            return f"SELECT FROM {self._table}{rows and ', ' + rows} WHERE {condition}"
        return f"UPDATE {self._table} SET {assignments}{rows and ' FROM ' + rows} WHERE {condition}"

    def _replace(self, columns: Sequence[int], value: Expression, condition: str) -> str:
        new = {self._names[place]: value(place) for place in columns}
        names = [quote(column.name) for column in self.mapping.target.columns.values() if not column.generated]
        values = ", ".join(new.get(name, f"gone.{name}") for name in names)
        gone = f"WITH gone AS (DELETE FROM {self._table} WHERE {condition} RETURNING t.*) "
        return f"{gone}{self._insert_into(names)}SELECT {values} FROM gone"
