"""Columns as either server declares them, and whether one type's values always fit into another."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from decimal import Decimal, InvalidOperation
from typing import NamedTuple

from walbeam.io.postgres.connections import Connection
from walbeam.io.postgres.types import BASE_TYPES

# The fields of a DeclaredType, from a FROM clause that has `atttypid` and `atttypmod` and ends in _TYPE_JOINS.
_TYPE_FIELDS = """json_build_array(atttypid::int8, atttypmod, format_type(atttypid, atttypmod), t.typname,
    t.oid <> own.oid, format_type(t.oid, greatest(atttypmod, b.modifier)),
    ARRAY(SELECT enumlabel::text FROM pg_enum WHERE enumtypid = t.oid ORDER BY enumsortorder))"""
_TYPE_JOINS = """
    LEFT JOIN base_types b ON b.oid = atttypid JOIN pg_type own ON own.oid = coalesce(b.base, atttypid)
    JOIN pg_type t ON t.oid = CASE own.typcategory WHEN 'A' THEN own.typelem ELSE own.oid END"""
_COLUMNS = f"""{BASE_TYPES}
    SELECT attrelid, attname, {_TYPE_FIELDS}, attnum, attnotnull OR declared.typnotnull,
        atthasdef OR attidentity <> '' OR declared.typdefault IS NOT NULL,
        CASE WHEN atthasmissing THEN array_to_string(attmissingval, '') END, (
            SELECT pg_get_expr(adbin, 0) FROM pg_attrdef d WHERE (adrelid, adnum) = (attrelid, attnum)
                AND attgenerated = '' AND NOT EXISTS (SELECT FROM pg_depend
                    WHERE (classid, objid, deptype) = (d.tableoid, d.oid, 'n') AND refclassid <> 'pg_type'::regclass))
    FROM pg_attribute JOIN pg_type declared ON declared.oid = atttypid {_TYPE_JOINS}
    WHERE attrelid = ANY ($1::oid[]) AND attnum > 0 AND NOT attisdropped ORDER BY attrelid, attnum"""
_ONE_TYPE = f"{BASE_TYPES} SELECT {_TYPE_FIELDS} FROM (VALUES ($1::oid, $2::int)) a(atttypid, atttypmod) {_TYPE_JOINS}"
_INTEGER_DIGITS = {"int2": 5, "int4": 10, "int8": 19}
_WIDER = {
    "int2": ("int4", "int8", "float4", "float8"),
    "int4": ("int8", "float8"),
    "float4": ("float8",),
    "date": ("timestamp", "timestamptz"),
    "json": ("jsonb",),
    "jsonb": ("json",),
    "cidr": ("inet",),
    "bit": ("varbit",),
    "bpchar": ("varchar",),
}
# These types' input functions drop what does not fit. Those of most others raise an error.
_ROUNDING = ("numeric", "float4", "float8", "money", "date", "time", "timetz", "timestamp", "timestamptz", "interval")
_CUTTING = ("name", "char")
_NUMBERS = (*_INTEGER_DIGITS, "numeric", "float4", "float8")
_POINTS_IN_TIME = ("date", "timestamp", "timestamptz")
_CONSTANT = re.compile(r"(?:'((?:[^']|'')*)'|([\d.]+|true|false))(?:::[\w .\"\[\](),]+)*")
_INTERVAL_FIELDS = ("year", "month", "day", "hour", "minute", "second")


class DeclaredType(NamedTuple):
    oid: int
    modifier: int
    sql: str
    base: str  # the name of the type below any domain, or of an array's elements
    is_array: bool
    base_sql: str  # with its modifiers
    labels: list[str]  # of an enum

    @property
    def limits(self) -> tuple[float, float]:
        """The length or the digits before the point, and the digits after it.

        For a time, the digits of its seconds. For an interval, its smallest field too.
        """
        if self.base in _INTEGER_DIGITS:
            return _INTEGER_DIGITS[self.base], 0
        modifiers = re.search(r"\((\d+)(?:,(-?\d+))?\)", self.base_sql)
        if self.base.startswith(("time", "interval")):
            fields = [place for place, field in enumerate(_INTERVAL_FIELDS) if field in self.base_sql]
            return int(modifiers[1]) if modifiers else 6, max(fields, default=len(_INTERVAL_FIELDS) - 1)
        if modifiers is None:
            return math.inf, math.inf
        return int(modifiers[1]) - int(modifiers[2] or 0), int(modifiers[2] or 0)

    def fits(self, other: DeclaredType) -> bool:
        """Whether `other` keeps every value of this type, read from its text."""
        if other.base in ("text", "varchar") and other.limits[0] == math.inf and not other.is_array:
            return True
        if self.is_array != other.is_array:
            return False
        if self.labels and (other.labels or other.base == "text"):
            return other.base == "text" or set(self.labels) <= set(other.labels)
        wider = (*_WIDER.get(self.base, ()), "text", *(["numeric"] if self.base in _INTEGER_DIGITS else []))
        within = all(own <= limit for own, limit in zip(self.limits, other.limits, strict=True))
        same_kind = other.base == self.base or other.base in wider or (self.base, other.base) == ("text", "varchar")
        return same_kind and (within or self.base == "date")

    def has_cast_to(self, other: DeclaredType) -> bool:
        """Whether PostgreSQL is known to convert between the two without going through their text."""
        kinds = (_NUMBERS, _POINTS_IN_TIME, (self.base,))
        return self.is_array == other.is_array and any(self.base in kind and other.base in kind for kind in kinds)

    def is_rounded_by(self, other: DeclaredType) -> bool:
        """Whether `other` would store some value of this type as another value, with no error."""
        if other.base == "numeric" and (self.base in ("numeric", *_INTEGER_DIGITS) or other.limits[1] == math.inf):
            return self.limits[1] > other.limits[1]
        return other.base in (*_ROUNDING, *_CUTTING) and not self.fits(other)


class DeclaredColumn(NamedTuple):
    type: DeclaredType
    number: int
    not_null: bool
    has_default: bool
    missing_value: str | None  # what the rows from before ADD COLUMN have in it, until the table is rewritten
    default_sql: str | None  # unless it needs a sequence or a user's function

    def defaults_to(self, value: str) -> bool:
        """Whether the default is a constant that is sure to give this value, as its type prints it."""
        found = _CONSTANT.fullmatch(self.default_sql or "")
        if found is None:
            return False
        constant = (
            found[1].replace("''", "'") if found[2] is None else {"true": "t", "false": "f"}.get(found[2], found[2])
        )
        with suppress(InvalidOperation):
            if self.type.base in _NUMBERS:
                return Decimal(constant) == Decimal(value)
        return constant == (value.rstrip(" ") if self.type.base == "bpchar" else value)


@contextmanager
def in_utc(connection: Connection) -> Iterator[None]:
    """Meanwhile, both servers print the same time alike."""
    with connection.transaction():
        connection.run("SET LOCAL TimeZone = 'UTC'")
        yield


def declared_columns(connection: Connection, oids: Iterable[int]) -> dict[int, dict[str, DeclaredColumn]]:
    columns: dict[int, dict[str, DeclaredColumn]] = defaultdict(dict)
    with in_utc(connection):
        rows = connection.rows(_COLUMNS, list(oids))
    for oid, name, type_fields, *facts in rows:
        columns[oid][name] = DeclaredColumn(DeclaredType(*type_fields), *facts)
    return columns


def column_types(connection: Connection, oid: int) -> dict[str, DeclaredType]:
    """Unlike `declared_columns`, this leaves the connection's open transaction as it is."""
    return {name: DeclaredType(*type_fields) for _, name, type_fields, *_ in connection.rows(_COLUMNS, [oid])}


def declared_type(connection: Connection, oid: int, modifier: int) -> DeclaredType | None:
    """None if the type has been dropped."""
    fields = connection.value(_ONE_TYPE, oid, modifier)
    return DeclaredType(*fields) if fields else None
