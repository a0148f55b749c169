"""Pairs the two sides' sequences, by column or else by name, and works out where the target's have to go."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from walbeam.io.postgres.catalog import TableName, TargetTable, describe_tables
from walbeam.io.postgres.connections import Connection, quote
from walbeam.io.source.publications import PublishedTable
from walbeam.io.state.stored_settings import StoredSettings

_NUMBERS = {"smallint", "integer", "bigint", "numeric"}
# A column draws from the sequences that it owns, and those in its default or its domain's, on any level of a partition
# tree. nextval('name'::text) leaves no dependency. Its values are the sequence's own only under a plain nextval.
# Each OFFSET 0 forces an index look-up. With the stale statistics of a new schema, the joins take quadratic time.
_BEHIND_COLUMNS = r"""
    WITH RECURSIVE above(root, oid) AS (
        SELECT * FROM unnest($1::oid[], $2::oid[])
        UNION SELECT root, inhparent FROM above a JOIN pg_class c USING (oid) JOIN pg_inherits ON inhrelid = a.oid
        WHERE c.relispartition
    ), columns AS MATERIALIZED (
        SELECT root, attname, attrelid, attnum, default_oid, expression FROM above, LATERAL (
            SELECT attname, attrelid, attnum, d.oid AS default_oid, coalesce(pg_get_expr(adbin, adrelid),
                (SELECT pg_get_expr(typdefaultbin, 0) FROM pg_type t WHERE t.oid = atttypid)) AS expression
            FROM pg_attribute LEFT JOIN pg_attrdef d ON adrelid = above.oid AND adnum = attnum
            WHERE attrelid = above.oid AND attnum > 0 AND NOT attisdropped OFFSET 0) own
    )
    SELECT root, attname, nspname, relname, array_agg(attrelid), bool_or(expression IS NULL
        OR expression ~ '^\(?nextval\(\(?''([^'']|'''')*''(::text\))?::regclass\)(\)::\w+)?$')
    FROM columns, LATERAL (
        SELECT objid FROM (SELECT * FROM pg_depend WHERE refclassid = 'pg_class'::regclass
            AND (refobjid, refobjsubid) = (attrelid, attnum) OFFSET 0) dependents
        WHERE classid = 'pg_class'::regclass AND deptype IN ('a', 'i')
        UNION SELECT refobjid FROM (SELECT * FROM pg_depend WHERE classid = 'pg_attrdef'::regclass
            AND objid = default_oid OFFSET 0) dependencies WHERE refclassid = 'pg_class'::regclass
        UNION SELECT to_regclass(replace(found[1], '''''', ''''))
        FROM regexp_matches(expression, 'nextval\(\(?''((?:[^'']|'''')*)''', 'g') found
    ) behind(oid), LATERAL (
        SELECT nspname, relname, relkind FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
        WHERE c.oid = behind.oid OFFSET 0) named
    WHERE relkind = 'S' GROUP BY 1, 2, 3, 4"""

_ALL = """
    SELECT nspname, relname, has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT')
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relkind = 'S' AND relpersistence <> 't' AND nspname <> 'walbeam' ORDER BY 1, 2"""


class _Use(NamedTuple):
    tables: list[int]  # those of a partition tree whose column draws from the sequence
    plain: bool


class State(NamedTuple):
    last: int
    called: bool
    step: int
    least: int
    most: int
    cycles: bool

    @property
    def following(self) -> int:
        """What nextval would give if there were no limits."""
        return self.last + self.step if self.called else self.last

    @property
    def sign(self) -> int:
        return 1 if self.step > 0 else -1

    @property
    def limit(self) -> int:
        return self.most if self.step > 0 else self.least


@dataclass
class Sequence:
    """One of the target's."""

    name: TableName
    counterparts: set[TableName] = field(default_factory=set)  # on the publisher
    columns: list[tuple[str, str]] = field(default_factory=list)  # the tables and columns that hold its values, as SQL


class Move(NamedTuple):
    name: TableName
    before: int  # the next value
    after: int | None  # None if the sequence has no value left


def find_sequences(
    source: Connection, target: Connection, names: Mapping[PublishedTable, TableName]
) -> tuple[list[Sequence], list[str]]:
    """Also gives the columns that have a sequence only on the publisher."""
    sent = describe_tables(source, [TableName(table.schema, table.name) for table in names])
    stored = describe_tables(target, list(names.values()))
    theirs, ours = _behind_columns(source, sent.values()), _behind_columns(target, stored.values())
    sequences: dict[TableName, Sequence] = {}
    unmatched = []
    for table, name in names.items():
        for column, _ in table.columns if name in stored else ():
            counterparts, found = theirs[table.oid, column], ours[stored[name].oid, column]
            unmatched += [f"{name}.{column}"] if counterparts and not found else []
            for sequence_name, use in found.items():
                sequence = sequences.setdefault(sequence_name, Sequence(sequence_name))
                # Partitions may each have a sequence of their own, and then the name tells them apart.
                sequence.counterparts |= {sequence_name} & counterparts.keys() or counterparts.keys()
                if use.plain and stored[name].columns[column].type_sql in _NUMBERS:
                    sequence.columns += [(sql, quote(column)) for sql in _tables_using(target, stored[name], use)]
    return [sequences[name] for name in sorted(sequences)], unmatched


def match_by_name(
    source: Connection,
    target: Connection,
    found: list[Sequence],
    settings: StoredSettings,
    needed: Collection[TableName],
) -> list[Sequence]:
    """The other sequences that both sides have. One that may not be read is passed over, unless it is `needed`."""
    own = {TableName(schema, name) for schema, name, _ in target.rows(_ALL)}
    own -= {sequence.name for sequence in found if sequence.counterparts}
    by_column = {sequence.name: sequence for sequence in found}
    others = []
    for *parts, is_readable in source.rows(_ALL):
        name = TableName(*parts)
        if (renamed := settings.rename(name)) in own and (is_readable or name in needed):
            if renamed in by_column:
                by_column[renamed].counterparts.add(name)
            else:
                others.append(Sequence(renamed, {name}))
    return others


def _tables_using(target: Connection, table: TargetTable, use: _Use) -> list[str]:
    """A sequence that only some partitions draw from must stay within those."""
    if table.oid in use.tables or not set(use.tables) <= set(table.family):
        return [table.only_sql]
    return [name for (name,) in target.rows("SELECT unnest($1::oid[])::regclass::text", use.tables)]


def _behind_columns(
    connection: Connection, tables: Iterable[TargetTable]
) -> dict[tuple[int, str], dict[TableName, _Use]]:
    members = [(table.oid, member) for table in tables for member in table.family]
    with connection.transaction():
        connection.run("SET LOCAL search_path TO DEFAULT")  # as a name in a default is looked up
        rows = connection.rows(_BEHIND_COLUMNS, [root for root, _ in members], [member for _, member in members])
    behind: dict[tuple[int, str], dict[TableName, _Use]] = defaultdict(dict)
    for root, column, schema, name, *use in rows:
        behind[root, column][TableName(schema, name)] = _Use(*use)
    return behind


def read_state(connection: Connection, name: TableName) -> State:
    query = f"""
        SELECT last_value, is_called, seqincrement, seqmin, seqmax, seqcycle FROM {quote(*name)}, pg_sequence
        WHERE seqrelid = $1::regclass"""
    return State(*connection.rows(query, quote(*name))[0])


def next_value(own: State, counterparts: Iterable[State], furthest_row: int | None) -> int:
    """The first value in the sequence's own stride that has not been used anywhere. It may be past the limit."""

    def first_from(bounds: list[int]) -> int:
        distance = max(own.sign * (bound - own.following) for bound in [own.following, *bounds])
        return own.following - (-distance // abs(own.step)) * own.step

    bounds = [other.following for other in counterparts if other.sign == own.sign]
    past_rows = first_from(bounds if furthest_row is None else [*bounds, furthest_row + own.sign])
    # A cycle that has come round has rows up to its limit, and only the publisher knows where it stands.
    return first_from(bounds) if own.cycles and own.sign * (past_rows - own.limit) > 0 else past_rows


def advance(target: Connection, sequence: Sequence, counterparts: Iterable[State]) -> Move:
    own = read_state(target, sequence.name)
    furthest = max if own.step > 0 else min
    # The sequence can never give a value outside its range, so such rows are not in its way.
    query = "SELECT trunc({0}({2})::numeric) FROM {1} WHERE {2} BETWEEN $1::int8 AND $2::int8"
    rows = [target.value(query.format(furthest.__name__, *column), own.least, own.most) for column in sequence.columns]
    furthest_row = furthest((int(row) for row in rows if row is not None), default=None)
    own = read_state(target, sequence.name)  # again, since finding the rows may have taken long
    value = next_value(own, counterparts, furthest_row)
    used_up = own.sign * (value - own.limit) > 0
    if value != own.following:
        last = own.limit if used_up else value - own.step
        target.run("SELECT setval($1::regclass, $2::int8)", quote(*sequence.name), last)
    restart = (own.least if own.step > 0 else own.most) if own.cycles else None
    return Move(sequence.name, own.following, restart if used_up else value)
