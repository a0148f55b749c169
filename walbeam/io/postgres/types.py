"""When a value may travel in binary form: its type must read the same on both sides, and hold no OID."""

from __future__ import annotations

from psycopg.postgres import types

TEXT = types["text"].oid
TEXT_ARRAY = types["text"].array_oid
ENUM = 3500  # anyenum, which stands for every enum here

# Each domain and enum, with the type at the bottom of it and the modifier that applies.
BASE_TYPES = """
    WITH RECURSIVE descent(oid, base, modifier, kind) AS (
        SELECT oid, oid, -1, typtype FROM pg_type WHERE typtype IN ('d', 'e')
        UNION ALL
        SELECT d.oid, b.oid, greatest(d.modifier, t.typtypmod), b.typtype
        FROM descent d JOIN pg_type t ON t.oid = d.base JOIN pg_type b ON b.oid = t.typbasetype
    ), base_types AS (SELECT * FROM descent WHERE kind <> 'd')"""

TEXTUAL = frozenset({TEXT, types["varchar"].oid, ENUM})  # their binary form is their text
# Not interval: a server before 17 takes the binary form of an infinite one, and then cannot read its own row.
_PORTABLE_NAMES = """bool bytea int2 int4 int8 oid float4 float8 numeric money bpchar name uuid json jsonb date time
    timetz timestamp timestamptz inet cidr macaddr macaddr8 bit varbit point line lseg box path polygon circle
    tsvector pg_lsn int4range int8range numrange daterange tsrange tstzrange"""
_PORTABLE = frozenset(types[name].oid for name in _PORTABLE_NAMES.split())
_PORTABLE_ARRAYS = frozenset(types[name].array_oid for name in [*_PORTABLE_NAMES.split(), "text", "varchar"])
# Usual keys. They have built-in equality, a hash function and an order.
HASHABLE = frozenset(
    types[name].oid
    for name in ("int2", "int4", "int8", "uuid", "text", "varchar", "numeric", "date", "timestamp", "timestamptz")
)


_ONE_SPELLING_NAMES = "bool bytea int2 int4 int8 uuid date timestamp timestamptz"
# Equal values of these also have the same text, except under a nondeterministic collation.
ONE_SPELLING = TEXTUAL | {types[name].oid for name in _ONE_SPELLING_NAMES.split()}


def streams_in_binary(source: int, target: int) -> bool:
    """Arrays are left out: a batch's values travel in arrays, and PostgreSQL has no arrays of arrays."""
    return (source in TEXTUAL and target in TEXTUAL) or (source == target and source in _PORTABLE)


def copies_in_binary(source: int, target: int) -> bool:
    return streams_in_binary(source, target) or (source == target and source in _PORTABLE_ARRAYS)
