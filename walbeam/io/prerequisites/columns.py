"""Columns as either server declares them, and whether one's values always fit into another."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from walbeam.io.postgres.connections import Connection
from walbeam.io.postgres.types import BASE_TYPES

_COLUMNS = f"""{BASE_TYPES}
    SELECT attrelid, attname, format_type(atttypid, atttypmod), t.typname, t.oid <> own.oid,
        format_type(t.oid, greatest(atttypmod, b.modifier)),
        ARRAY(SELECT enumlabel::text FROM pg_enum WHERE enumtypid = t.oid),
        attnotnull OR declared.typnotnull, atthasdef OR attidentity <> '' OR declared.typdefault IS NOT NULL
    FROM pg_attribute JOIN pg_type declared ON declared.oid = atttypid LEFT JOIN base_types b ON b.oid = atttypid
    JOIN pg_type own ON own.oid = coalesce(b.base, atttypid)
    JOIN pg_type t ON t.oid = CASE own.typcategory WHEN 'A' THEN own.typelem ELSE own.oid END
    WHERE attrelid = ANY ($1::oid[]) AND attnum > 0 AND NOT attisdropped ORDER BY attrelid, attnum"""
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


class Declared(NamedTuple):
    sql: str
    base: str  # the name of the type below any domain, or of an array's elements
    is_array: bool
    base_sql: str  # with its modifiers
    labels: list[str]  # of an enum
    not_null: bool
    has_default: bool

    @property
    def limits(self) -> tuple[float, float]:
        """The length or the digits before the point, and the digits after it."""
        if self.base in _INTEGER_DIGITS:
            return _INTEGER_DIGITS[self.base], 0
        modifiers = re.search(r"\((\d+)(?:,(-?\d+))?\)", self.base_sql)
        if modifiers is None:
            return (6, 0) if self.base.startswith(("time", "interval")) else (math.inf, math.inf)
        return int(modifiers[1]) - int(modifiers[2] or 0), int(modifiers[2] or 0)

    def fits(self, other: Declared) -> bool:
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


def declared_columns(connection: Connection, oids: Iterable[int]) -> dict[int, dict[str, Declared]]:
    columns: dict[int, dict[str, Declared]] = defaultdict(dict)
    for oid, name, *facts in connection.rows(_COLUMNS, list(oids)):
        columns[oid][name] = Declared(*facts)
    return columns
