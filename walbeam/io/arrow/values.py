"""Converts whole columns between PostgreSQL's text forms and Arrow's types."""

from __future__ import annotations

import binascii
from contextlib import suppress
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from psycopg.postgres import types

from walbeam.protocol.messages import Column

INSTANT = pa.timestamp("us", "UTC")
_ARROW_TYPES = {
    types[name].oid: kind
    for name, kind in {
        "bool": pa.bool_(),
        "int2": pa.int16(),
        "int4": pa.int32(),
        "int8": pa.int64(),
        "oid": pa.int64(),
        "float4": pa.float32(),
        "float8": pa.float64(),
        "bytea": pa.binary(),
        "date": pa.date32(),
        "timestamp": pa.timestamp("us"),
        "timestamptz": INSTANT,
    }.items()
}
_NUMERIC = types["numeric"].oid
_MOST_DIGITS = 38  # of Arrow's decimal128, and of Spark
_BOOLEANS = pa.array(["f", "t"])
_OUT_OF_RANGE = r"^(-?infinity|NaN|\d{5,}-.*|.* BC)$"
_TOO_EARLY = r"^-|BC$"


def arrow_type(column: Column) -> pa.DataType:
    """A type that Arrow has no exact counterpart for stays in its text form."""
    if column.type_oid == _NUMERIC and column.type_modifier >= 0:
        precision, scale = divmod(column.type_modifier - 4, 1 << 16)
        if scale <= precision <= _MOST_DIGITS:
            return pa.decimal128(precision, scale)
    return _ARROW_TYPES.get(column.type_oid, pa.string())


def contents(values: pa.Array) -> tuple[Any, bytes]:
    """The offsets and the bytes of a string or binary array."""
    _, offsets, data = values.buffers()
    bounds = np.frombuffer(offsets, np.int32)[values.offset : values.offset + len(values) + 1]
    return bounds - bounds[0], data[int(bounds[0]) : int(bounds[-1])].to_pybytes() if data else b""


def assemble(kind: pa.DataType, present: Any, offsets: Any, data: bytes) -> pa.Array:
    buffers = [np.packbits(present, bitorder="little"), offsets, data]
    return pa.Array.from_buffers(kind, len(present), [pa.py_buffer(buffer) for buffer in buffers])


def is_present(values: pa.Array) -> Any:
    return values.is_valid().to_numpy(zero_copy_only=False)


def parse(texts: pa.Array, kind: pa.DataType) -> pa.Array:
    """A value that the type cannot hold, such as an infinite date, becomes null."""
    try:
        return _cast(texts, kind)
    except ValueError:
        return _salvage(pc.if_else(pc.match_substring_regex(texts, _OUT_OF_RANGE), None, texts), kind)


def _cast(texts: pa.Array, kind: pa.DataType) -> pa.Array:
    if kind == pa.bool_():
        return pc.index_in(texts, _BOOLEANS).cast(kind)
    if kind != pa.binary():
        return texts.cast(kind)
    offsets, digits = contents(pc.binary_replace_slice(texts, 0, 2, ""))
    if (offsets % 2).any() or not pc.all(pc.starts_with(texts, "\\x"), min_count=0).as_py():
        raise ValueError("not in the hex format")
    return assemble(kind, is_present(texts), offsets // 2, binascii.unhexlify(digits))


def _salvage(texts: pa.Array, kind: pa.DataType) -> pa.Array:
    """Arrow fails a cast as a whole, so halve the column until the odd values stand alone."""
    with suppress(ValueError):
        return _cast(texts, kind)
    if half := len(texts) // 2:
        return pa.concat_arrays([_salvage(texts[:half], kind), _salvage(texts[half:], kind)])
    if kind == INSTANT:  # before standard time, a zone's offset has seconds
        with suppress(ValueError, OverflowError):
            return pa.array([datetime.fromisoformat(texts[0].as_py()).astimezone(UTC)], kind)
    return pa.nulls(1, kind)


def clamp(values: pa.Array, texts: pa.Array) -> pa.Array:
    """Put the type's least or greatest value where `parse` has left a null. PostgreSQL too sorts NaN last."""
    kind = values.type
    if values.null_count == texts.null_count:
        return values
    limits: tuple[Any, Any]
    if pa.types.is_decimal(kind):
        limits = (Decimal((0, (9,) * kind.precision, -kind.scale)),) * 2
    else:
        limits = (date.min, date.max) if kind == pa.date32() else (datetime.min, datetime.max)
    least, greatest = (pa.scalar(limit, kind) for limit in limits)
    return pc.coalesce(values, pc.if_else(pc.match_substring_regex(texts, _TOO_EARLY), least, greatest))


def to_text(values: pa.Array) -> pa.Array:
    """Raises TypeError for a type that PostgreSQL would not read."""
    kind = values.type
    if pa.types.is_dictionary(kind):
        return to_text(values.dictionary_decode())
    if kind == pa.bool_():
        return _BOOLEANS.take(values.cast(pa.int8()))
    if kind in (pa.binary(), pa.large_binary(), pa.binary_view()) or pa.types.is_fixed_size_binary(kind):
        offsets, data = contents(values.cast(pa.binary()))
        digits = assemble(pa.string(), is_present(values), offsets * 2, binascii.hexlify(data))
        return pc.binary_replace_slice(digits, 0, 0, "\\x")
    if pa.types.is_nested(kind) or pa.types.is_duration(kind) or isinstance(kind, pa.BaseExtensionType):
        raise TypeError(kind)
    try:
        return values.cast(pa.string())
    except pa.ArrowNotImplementedError:
        raise TypeError(kind) from None
