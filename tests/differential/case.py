"""A case is one table or partition tree with its history. This module turns it into SQL, all of it in ASCII.

Every table has the columns `n`, by which statements choose rows, and `p`, by which rows are partitioned and filtered.
"""

from dataclasses import dataclass, replace

from tests.differential.column_types import ColumnType

# Each layout's partition key, and its partitions: the end of the name, the parent's, the bounds, and a key of its own.
LAYOUTS = {
    "plain": ("", ()),
    "range": ("range (p)", (("_a", "", "for values from (0) to (3)", ""), ("_b", "", "default", ""))),
    "hash": ("hash (p)", tuple((f"_h{r}", "", f"for values with (modulus 2, remainder {r})", "") for r in (0, 1))),
    "nested": (
        "list (p)",
        (
            ("_l", "", "for values in (0, 4)", ""),
            ("_m", "", "default", "range (p)"),
            ("_ma", "_m", "for values from (minvalue) to (2)", ""),
            ("_mb", "_m", "for values from (2) to (maxvalue)", ""),
        ),
    ),
}
TOAST = "repeat(md5((n + {})::text), case when n % 16 < 3 then 80 else 1 end)"


def literal(value):
    data = value if isinstance(value, bytes) else value.encode()
    return "e'" + "".join(chr(b) if 32 <= b < 127 and b not in b"\\'" else f"\\x{b:02x}" for b in data) + "'"


def leaves(layout):
    return [suffix for suffix, _, _, key in LAYOUTS[layout][1] if not key] or [""]


@dataclass(frozen=True)
class Column:
    name: str  # quoted, if it needs that
    type: ColumnType
    source_type: str  # with any collation
    target_type: str  # empty if the column is not published
    role: str = "value"  # or: key, unique, toast, fixed

    def value(self, salt, key_offset=0):
        """An expression of `n`."""
        match self.role:
            case "fixed":
                return "n" if self.name == "n" else f"(n + {salt}) % 6"
            case "key":
                return f"({self.type.key.format(f'(n + {key_offset})')})::{self.type.sql}"
            case "unique":
                return f"n + {salt} * 1000"
            case "toast":
                return TOAST.format(salt)
        choices = ", ".join(map(literal, self.type.values))  # the subscript past the end gives NULL
        return f"(array[{choices}])[1 + (n + {salt}) % {len(self.type.values) + 1}]::{self.type.sql}"


@dataclass(frozen=True)
class Side:
    """How the publisher or the target defines the table."""

    layout: str = "plain"
    key: str = "primary"  # or: index, none
    full_root: bool = False
    full_leaves: bool = False
    reverse: bool = False  # the order of the columns
    extras: tuple[str, ...] = ()  # statements about the table {0}, whose first key column is {1}


@dataclass(frozen=True)
class Change:
    kind: str
    first: int = 0
    count: int = 1
    salt: int = 0
    columns: tuple[str, ...] = ()


@dataclass(frozen=True)
class Case:
    number: int
    columns: tuple[Column, ...]
    key: tuple[str, ...]
    source: Side
    target: Side
    via_root: bool
    row_filter: str
    inserts_only: bool  # the publication's `publish`
    respelled: bool  # the targets' rows are written otherwise after the copy, though they stay equal
    copied: int  # rows
    history: tuple[tuple[Change, ...], ...]  # transactions

    @property
    def name(self):
        """Of the table and its publication. Whatever else the case makes has a name that starts so."""
        return f"case_{self.number}"

    @property
    def published(self):
        return [column for column in self.columns if column.target_type]

    @property
    def mirrors_publisher(self):
        return not (self.inserts_only or self.respelled)

    @property
    def suits_native(self):
        """Without a key, the native subscriber compares every column with `=`."""
        types = [column.target_type for column in self.published]
        comparable = all(c.type.has_equality for c in self.published) and "json" not in types
        return self.target.key != "none" or self.inserts_only or comparable

    def source_sql(self):
        types = {column.name: column.source_type for column in self.columns}
        listed = f" ({', '.join(c.name for c in self.published)})" if self.published != list(self.columns) else ""
        where = f" where ({self.row_filter})" if self.row_filter else ""
        options = f"publish_via_partition_root = {self.via_root}" + ", publish = 'insert'" * self.inserts_only
        statements = self._definition(self.source, types)
        statements += [f"create publication {self.name} for table {self.name}{listed}{where} with ({options})"]
        statements += self._statements(Change("insert", 0, self.copied)) if self.copied else []
        return _script(statements)

    def target_sql(self):
        return _script(self._definition(self.target, {column.name: column.target_type for column in self.published}))

    def respelling_sql(self):
        alike = [c for c in self.published if c.type.respelled and c.target_type == c.type.sql and self.respelled]
        return _script(f"update {self.name} set {c.name} = {c.type.respelled.format(c.name)}" for c in alike)

    def transactions(self):
        """Lists of statements. One that breaks a unique key on the publisher rolls its transaction back."""
        for changes in self.history:
            statements = [statement for change in changes for statement in self._statements(change)]
            savepoint = ["savepoint s"] * ("rollback to s" in statements)
            yield ["begin", *savepoint, *statements, "commit"]

    def simplifications(self):
        """Functions that each take one thing out of a case."""
        for changes in self.history:
            for change in changes:
                yield lambda case, gone=change: replace(case, history=_without(case.history, gone))
        for column in self.columns:
            if column.role != "fixed" and column.name not in self.key:
                yield lambda case, gone=column: replace(case, columns=tuple(c for c in case.columns if c != gone))
        yield lambda case: replace(case, copied=min(case.copied, 3))
        yield lambda case: replace(case, row_filter="")
        yield lambda case: replace(case, target=replace(case.target, extras=(), reverse=False))

    def _definition(self, side, types):
        name, (partition_key, partitions) = self.name, LAYOUTS[side.layout]
        columns = [f"{column} {sql}{' not null' * (column in self.key)}" for column, sql in types.items()]
        columns = columns[::-1] if side.reverse else columns

        def create(table, definitions, key):
            return f"create table {table} ({', '.join(definitions)}){f' partition by {key}' if key else ''}"

        statements = [create(name, ["gone int", *columns], partition_key), f"alter table {name} drop gone"]
        for place, (suffix, parent, bounds, key) in enumerate(partitions):
            statements += [create(name + suffix, columns if place % 2 else columns[::-1], key)]
            statements += [f"alter table {name}{parent} attach partition {name}{suffix} {bounds}"]
        external = [c.name for c in self.columns if c.name in types and "repeat" in c.value(0)]
        statements += [f"alter table {name} alter {column} set storage external" for column in external]
        key, tables = ", ".join(self.key), [name + suffix for suffix in leaves(side.layout)]
        if side.key == "primary":
            statements += [f"alter table {name} add primary key ({key})"]
        elif side.key == "index":
            for table in dict.fromkeys([*tables, name]):  # the root's index adopts those of the leaves
                statements += [f"create unique index {table}_key on {table} ({key})"]
                statements += [f"alter table {table} replica identity using index {table}_key"]
        full = [name] * side.full_root + tables * side.full_leaves
        statements += [f"alter table {table} replica identity full" for table in dict.fromkeys(full)]
        unique = [c.name for c in self.columns if c.role == "unique" and c.name in types]
        statements += [f"create unique index on {name} ({column})" for column in unique]
        return statements + [extra.format(name, self.key[0]) for extra in side.extras]

    def _statements(self, change):
        name, salt, last = self.name, change.salt, change.first + change.count - 1
        rows = f"where n between {change.first} and {last}"
        keys = [column for column in self.columns if column.role == "key"]

        def update(assignments, where=rows):
            return [f"update {name} set {', '.join(assignments) or 'n = n'} {where}"]

        match change.kind:
            case "insert":
                values = ", ".join(column.value(0 if column.role == "fixed" else salt) for column in self.columns)
                names, series = ", ".join(c.name for c in self.columns), f"generate_series({change.first}, {last}) n"
                return [f"insert into {name} ({names}) select {values} from {series} on conflict do nothing"]
            case "update":
                return update(f"{c.name} = {c.value(salt)}" for c in self.columns if c.name in change.columns)
            case "change key":
                return update(f"{c.name} = {c.value(0, salt % 30 * 1000)}" for c in keys)
            case "respell key":
                return update(f"{c.name} = {c.type.respelled.format(c.name)}" for c in keys if c.type.respelled)
            case "shift keys":  # each row takes the key that its neighbour had
                return [s for offset in (31_000, 1) for s in update(f"{c.name} = {c.value(0, offset)}" for c in keys)]
            case "move":
                return update([f"p = (p + {salt}) % 6"])
            case "delete":
                return [f"delete from {name} {rows}"]
            case "delete one":  # of several that may be alike
                one = f"select tableoid, ctid from {name} {rows} order by n, ctid desc limit 1"
                return [f"delete from {name} where (tableoid, ctid) = ({one})"]
            case "truncate":  # that of a partition is not published through its root
                suffixes = [""] if self.via_root else ["", *leaves(self.source.layout)]
                return [f"truncate {name}{suffixes[salt % len(suffixes)]}"]
        return [{"savepoint": "savepoint s", "undo": "rollback to s"}[change.kind]]


def _without(history, gone):
    remaining = (tuple(change for change in changes if change is not gone) for changes in history)
    return tuple(filter(None, remaining))


def _script(statements):
    return "".join(f"{statement};\n" for statement in statements)
