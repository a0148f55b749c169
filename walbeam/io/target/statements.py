"""The SQL that applies changes: a whole set of them from arrays, or a single one.

Both forms take their conditions from `search`, so they cannot disagree about which row a change means. A set probes an
index for each of its rows, whatever its size. A large set instead finds all its rows in one *sweep* of the index.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from walbeam.io.postgres.connections import literal, quote
from walbeam.io.postgres.pipeline_mode import Statement
from walbeam.io.postgres.types import TEXT, TEXT_ARRAY
from walbeam.io.state.conflicts import record_conflicts_sql
from walbeam.io.target import planner
from walbeam.io.target.conflict_log import SHOWN_IN_FULL
from walbeam.io.target.mapping import Mapping
from walbeam.io.target.search import ROW_PLACE, Expression, Search, as_stored
from walbeam.protocol.changes import Change
from walbeam.protocol.runs import Matching

_BOOLEAN_ARRAY = 1000
_FREQUENT = ("insert_set", "probe_set", "delete_set", "update_set", "insert_row", "delete_row", "update_row")


class SetForm(NamedTuple):
    """A set statement's parameters, which are arrays, in their order; and how it goes about its work."""

    columns: tuple[int, ...] = ()  # new values, after the keys
    partial: tuple[int, ...] = ()  # flags that say which of those are unchanged
    labelled: bool = False  # a text for each row; a DELETE or UPDATE gives those of the rows that it has changed
    pruning: tuple[int, ...] = ()  # the distinct values of these partition columns
    sort: bool = False
    sweep: bool = False
    guarded: bool = True


def _key_of_set(place: int) -> str:
    return f"v.k{place}"


class Statements:
    """For one table. With an `origin_prefix`, a guarded UPDATE or DELETE leaves a row that another origin wrote."""

    def __init__(self, mapping: Mapping, origin_prefix: str | None, partition: int = 0) -> None:
        self.mapping = mapping
        self.key = mapping.table.key
        self.everything = tuple(range(len(mapping.columns)))
        self._search = Search(mapping, partition)
        self._stored = self._search.stored
        self._table = self._search.table
        self._names = [quote(column.name) for column in mapping.columns]
        # Whether a set DELETE finds each row that is there: by its key, and whoever wrote it.
        self.deletes_any_row = mapping.table.matching is Matching.KEY and not (mapping.contested or origin_prefix)
        self._origin_prefix = origin_prefix
        self._by_leaf = [Statements(own, origin_prefix) for own in mapping.by_leaf]
        self._foreign = "false"
        own_index = planner.OWN_INDEX if mapping.contested else planner.USUAL
        self.row_settings = own_index | planner.CUSTOM_PLAN if mapping.pruning else own_index
        for name in _FREQUENT:
            setattr(self, name, lru_cache(getattr(self, name)))
        if origin_prefix:
            ours = f"SELECT roident FROM pg_replication_origin WHERE starts_with(roname, {literal(origin_prefix)})"
            # As NOT IN, the cost of this scan would hide the difference between the plans for the table.
            origin = "(pg_xact_commit_timestamp_origin(t.xmin)).roident"
            self._foreign = f"coalesce({origin} <> ALL (ARRAY({ours})), false)"

    def for_leaves(self, change: Change) -> list[Statements]:
        """Those for each identity that the publisher's leaf may have had, by what the change holds. FULL comes last."""
        keyed = [own for own in self._by_leaf if not own.mapping.identity.full]
        if change.old is None:
            return keyed
        sent = {place for place, value in enumerate(change.old) if value is not None}
        full = [own for own in self._by_leaf if own.mapping.identity.full]
        return [own for own in keyed if own.mapping.identity.columns == sent] + full

    def within(self, partition: int) -> Statements:
        return Statements(self.mapping, self._origin_prefix, partition)

    # Sets.

    def set_settings(self, form: SetForm) -> planner.Exceptions:
        settings = planner.HASH_JOIN if form.sweep else self.row_settings - planner.CUSTOM_PLAN
        if self.mapping.pruning:  # a bitmap scan could use the conditions that are only there to prune
            settings |= planner.NO_BITMAPS
        return settings | planner.CUSTOM_PLAN if form.pruning else settings

    def copy(self) -> str:
        form = "binary" if self.mapping.table.binary else "text"
        return f"COPY {self.mapping.target.sql} ({', '.join(self._names)}) FROM STDIN (FORMAT {form})"

    def insert_set(self) -> Statement:
        rows, types = self._unnest((), SetForm(self.everything))
        return Statement(self._insert_into(self._names) + f"SELECT * FROM {rows}", types)

    def probe_set(self, form: SetForm) -> Statement:
        start, rows, condition, types = self._find_set(form._replace(guarded=False))
        return Statement(f"{start}SELECT FROM {self._table}, {rows} WHERE {condition}", types)

    def can_sweep(self, columns: Sequence[int]) -> bool:
        """A sweep takes rows in any order, needs a hash join, and would search each partition for every key."""
        mapping = self.mapping
        if not self._can_reorder(columns) or len(self.key) > 1 or mapping.target.partitioned or mapping.contested:
            return False
        name = mapping.columns[self.key[0]].name
        # Any other kind of index would check each row against the whole array again.
        only_btrees = all(index.method == "btree" for index in mapping.target.indexes if name in index.columns)
        return only_btrees and mapping.lookups[0].operator == "OPERATOR(pg_catalog.=)"

    def delete_set(self, form: SetForm) -> Statement:
        start, rows, condition, types = self._find_set(form)
        return Statement(self._whole(start, f"DELETE FROM {self._table} USING {rows} WHERE {condition}", form), types)

    def update_set(self, form: SetForm) -> Statement:
        def value(place: int) -> str:
            new = f"v.c{place}" if place in form.columns else _key_of_set(place)
            return f"CASE WHEN v.u{place} THEN {self._stored(place)} ELSE {new} END" if place in form.partial else new

        start, rows, condition, types = self._find_set(form)
        # A key that stays is still written where the target may spell it in another way, such as 1.00 for 1.0.
        respelled = self._search.loose_columns() if self.mapping.table.matching is Matching.KEY else []
        columns = [*form.columns, *(place for place in respelled if place not in form.columns)]
        return Statement(self._whole(start, self._update(columns, value, condition, rows), form), types)

    def inspect_set(self, form: SetForm) -> Statement:
        """Gives the labels of the rows that the target has, and of those among them that another origin wrote."""
        if self.mapping.table.matching is not Matching.KEY:
            return self._inspect_equal_rows(form)
        start, rows, condition, types = self._find_set(form._replace(guarded=False))
        labels = f"string_agg(v.label, ','), string_agg(v.label, ',') FILTER (WHERE {self._foreign})"
        return Statement(f"{start}SELECT {labels} FROM {self._table}, {rows} WHERE {condition}", types)

    def holders_set(self, form: SetForm, indexes: Sequence[Sequence[tuple[int, str]]]) -> Statement:
        """Gives the labels of the new rows whose keys are taken, and of those whose values in other `indexes` are.

        The third list has those where one of these is taken by another row than the key.
        """
        start, rows, condition, types = self._find_set(form._replace(guarded=False))
        others = []
        for index in indexes:
            equal = " AND ".join(f"{self._stored(place)} {operator} v.c{place}" for place, operator in index)
            rest = f"FROM {self._table} WHERE {equal} AND {self._pruning(form, types)} LIMIT 1"
            others.append(f"(SELECT (t.tableoid, t.ctid) = (v.part, v.place) {rest})")
        taken = f"SELECT v.*, {ROW_PLACE} FROM {self._table}, {rows} WHERE {condition}"
        judged = f"SELECT label, ARRAY[{', '.join(others)}]::bool[] AS same FROM ({taken}) v OFFSET 0"
        tests = ("true", "true = ANY (same)", "false = ANY (same)")
        labels = ", ".join(f"string_agg(label, ',') FILTER (WHERE {test})" for test in tests)
        return Statement(f"{start}SELECT {labels} FROM ({judged}) judged", types)

    def record_set(self, form: SetForm, facts: tuple[str, str, str], has_local: bool, has_remote: bool) -> Statement:
        """Stores a conflict for each row, whose label is its finish LSN. `facts` are subscription, type and action."""

        def as_json(prefix: str, places: Sequence[int]) -> str:
            items = ", ".join(f"v.sent_{prefix}{place} AS {self._names[place]}" for place in places)
            return f"(SELECT to_json(r.*) FROM (SELECT {items}) r)"

        rows, types = self._unnest(self.key, form, as_sent=True)
        local = "NULL::json"
        if has_local:
            local = f"({self._probe_for_set('to_json(t.*)', self._pruning(form, types))})"
        values = [*map(literal, facts), literal(str(self.mapping.target.name)), "pg_lsn_in(textout(v.label))"]
        values += [as_json("k", self.key), local, as_json("c", form.columns) if has_remote else "NULL::json"]
        return Statement(record_conflicts_sql(f"SELECT {', '.join(values)} FROM {rows}", SHOWN_IN_FULL), types)

    def _unnest(self, keys: Sequence[int], form: SetForm, as_sent: bool = False) -> tuple[str, tuple[int, ...]]:
        """Give a FROM item `v` with the set's rows, and the types of all parameters."""
        columns, elements = self.mapping.columns, self.mapping.table.element_types
        places = (*keys, *form.columns)
        names = [*(f"k{place}" for place in keys), *(f"c{place}" for place in form.columns)]
        extras = [*(f"u{place}" for place in form.partial), *["label"] * form.labelled]
        items = [self._typed(name, place) for name, place in zip(names, places, strict=True)]
        items[: len(keys)] = [as_stored(item, columns[place]) for item, place in zip(items, keys, strict=False)]
        items = [f"{item} AS {name}" for item, name in zip(items, names, strict=True)]
        items += [*extras, *(f"{name} AS sent_{name}" for name in names if as_sent)]
        arrays = ", ".join(f"unnest(${number}) AS {name}" for number, name in enumerate([*names, *extras], 1))
        types = [TEXT_ARRAY if elements[place] == TEXT else columns[place].array_oid for place in places]
        types += [_BOOLEAN_ARRAY] * len(form.partial) + [TEXT_ARRAY] * form.labelled
        types += [columns[place].array_oid for place in form.pruning]
        # In key order, neighbours share their index and heap pages.
        ordered = form.sort and self._can_reorder(form.columns)
        end = f"ORDER BY {', '.join(names[: len(keys)])}" if ordered else "OFFSET 0"  # so each value is read once
        return f"(SELECT {', '.join(items)} FROM (SELECT {arrays}) sent {end}) v", tuple(types)

    def _typed(self, element: str, place: int) -> str:
        column = self.mapping.columns[place]
        is_text = self.mapping.table.element_types[place] == TEXT
        return f"{element}::{column.read_from}::{column.type_sql}" if is_text else element

    def _pruning(self, form: SetForm, types: Sequence[int]) -> str:
        return self._search.in_partitions_of(form.pruning, len(types) - len(form.pruning) + 1)

    def _can_reorder(self, columns: Sequence[int]) -> bool:
        """Rows that change their keys keep their order, since one may free the key that the next takes."""
        return (
            self.mapping.table.matching is Matching.KEY and self.mapping.ordered and set(self.key).isdisjoint(columns)
        )

    def _whole(self, start: str, change: str, form: SetForm) -> str:
        if not form.labelled:
            return start + change
        reads = change.startswith("SELECT ")
        done = change.replace("SELECT ", "SELECT v.label ", 1) if reads else f"{change} RETURNING v.label"
        return f"{start + ',' if start else 'WITH'} done AS ({done}) SELECT string_agg(label, ',') FROM done"

    def _probe_for_set(self, items: str, pruning: str) -> str:
        search = self._search
        return f"{search.probe(items, _key_of_set, f'{pruning} AND {search.in_partition_of(_key_of_set)}')} LIMIT 1"

    def _find_set(self, form: SetForm) -> tuple[str, str, str, tuple[int, ...]]:
        """Give a WITH clause, FROM items with `v`, the condition that joins them to `t`, and the parameters' types."""
        search, mapping = self._search, self.mapping
        rows, types = self._unnest(self.key, form)
        pruning = self._pruning(form, types)
        rest = f"{pruning} AND NOT {self._foreign}" if form.guarded else pruning
        in_partition = search.in_partition_of(_key_of_set)
        if form.sweep:
            column = mapping.columns[self.key[0]]
            key = as_stored(self._typed("k", self.key[0]), column)
            keys = "$1" if key == "k" else f"ARRAY(SELECT {key} FROM (SELECT unnest($1) AS k) sent)"
            among = search.looks_up(lambda _: f"ANY ({keys})")
            return "", rows, f"{among} AND {search.looks_up(_key_of_set)} AND {rest}", types
        if mapping.table.matching is Matching.KEY and not mapping.contested:
            return "", rows, f"{search.looks_up(_key_of_set, nested_loop=True)} AND {rest}", types
        if mapping.table.matching is Matching.KEY:
            # The partition columns come with the ctid, so that it is looked for in one partition only.
            routes = sorted({f"{self._stored(lookup.column)} AS k{lookup.column}" for lookup in mapping.pruning})
            rows += f", LATERAL ({self._probe_for_set(', '.join([ROW_PLACE, *routes]), pruning)}) found"
            in_partition = search.in_partition_of(lambda place: f"found.k{place}::{mapping.columns[place].type_sql}")
            return "", rows, f"t.ctid = found.place AND t.tableoid = found.part AND {in_partition} AND {rest}", types
        # Identical rows are numbered on both sides, so each change gets one of its own. A FULL JOIN is no nested loop.
        numbered = "SELECT *, row_number() OVER (PARTITION BY image) AS duplicate FROM"
        candidates = self._candidates(f"{ROW_PLACE}, {search.image(self._stored)} AS image", pruning)
        start = f"""WITH wanted AS MATERIALIZED (SELECT *, {search.image(_key_of_set)} AS image FROM {rows}),
            pairs AS MATERIALIZED (
                SELECT *, w.duplicate IS NOT NULL AS wanted FROM ({numbered} wanted) w
                FULL JOIN ({numbered} ({candidates}) c) f USING (image, duplicate)) """
        paired = f"t.ctid = v.place AND t.tableoid = v.part AND {in_partition}"
        # A row that another transaction holds is left to the replay, which looks for an equal one that is free.
        free = f"t.xmax = '0' OR EXISTS (SELECT FROM {self._table} WHERE {paired} AND {pruning} FOR UPDATE SKIP LOCKED)"
        return start, "pairs v", f"v.wanted AND {paired} AND ({free}) AND {rest}", types

    def _inspect_equal_rows(self, form: SetForm) -> Statement:
        """Also finds a row that is equal, but not identical."""
        rows, types = self._unnest(self.key, form)
        stored, wanted = (self._search.comparable(value) for value in (self._stored, _key_of_set))
        items = ", ".join(f"{item} AS e{number}" for number, item in enumerate(stored))
        candidates = f"SELECT DISTINCT * FROM ({self._candidates(items, self._pruning(form, types))}) c"
        equal = " AND ".join(f"c.e{number} = {item}" for number, item in enumerate(wanted))
        text = f"""WITH wanted AS MATERIALIZED (SELECT * FROM {rows})
            SELECT string_agg(label, ',') FILTER (WHERE c.e0 IS NOT NULL), NULL
            FROM wanted v FULL JOIN ({candidates}) c ON {equal}"""
        return Statement(text, types)

    def _candidates(self, items: str, pruning: str) -> str:
        """A query for the rows that may equal one of those in `wanted`."""
        lookups = [lookup.column for lookup in self.mapping.lookups]
        rows = f"SELECT {items} FROM {self._table} WHERE {pruning}"
        if not lookups:
            return rows
        stored_null = " OR ".join(f"{self._stored(place)} IS NULL" for place in lookups)
        wanted_null = " OR ".join(f"k{place} IS NULL" for place in lookups)
        keys = ", ".join(f"k{place}" for place in lookups)
        if not self.mapping.indexed:  # one scan; inside an OR, the subquery is always hashed
            return f"{rows} AND ({stored_null} OR {self._stored(lookups[0])} IN (SELECT {keys} FROM wanted))"
        probe = f"{self._search.probe(items, _key_of_set, pruning)} OFFSET 0"
        return f"""SELECT DISTINCT c.* FROM (SELECT DISTINCT {keys} FROM wanted) v, LATERAL ({probe}) c
            UNION ALL {rows} AND ({stored_null}) AND EXISTS (SELECT FROM wanted WHERE {wanted_null})"""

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

    def matching_rows(self, nulls: tuple[int, ...]) -> Statement:
        """Gives the partition and a digest of each row that has the key."""
        digest = f"md5({self._search.image(self._stored, self.everything)})"
        return Statement(self._search.candidates(f"t.tableoid, {digest}", self._old, nulls), self.row_types(self.key))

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
        condition = "t.tableoid = oidin(textout($1)) AND t.ctid = tidin(textout($2))"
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
        types = self.row_types(columns) if self.mapping.table.binary else (TEXT,) * len(columns)
        return Statement(f"SELECT to_json(r.*) FROM {self._named(columns)}", types)

    def satisfies(self, condition: str, columns: tuple[int, ...]) -> Statement:
        """Gives a row if these values meet a condition on the table's columns."""
        return Statement(f"SELECT FROM {self._named(columns)} WHERE {condition}", self.row_types(columns))

    def _named(self, columns: tuple[int, ...]) -> str:
        return (
            f"(SELECT {', '.join(f'${number} AS {self._names[place]}' for number, place in enumerate(columns, 1))}) r"
        )

    def row_types(self, columns: Sequence[int]) -> tuple[int, ...]:
        return tuple(self.mapping.columns[place].type_oid for place in columns)

    def _parameters(self, columns: Sequence[int], skip: int) -> Expression:
        return {place: f"${number}" for number, place in enumerate(columns, skip + 1)}.__getitem__

    def _old(self, place: int) -> str:
        return as_stored(f"${self.key.index(place) + 1}", self.mapping.columns[place])

    def _finds_row(self, nulls: tuple[int, ...], guarded: bool) -> str:
        condition = self._search.finds_row(self._old, nulls)
        return f"{condition} AND NOT {self._foreign}" if guarded else condition

    # Shared by both forms.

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
