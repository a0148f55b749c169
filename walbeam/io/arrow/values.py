"""Converts whole columns between PostgreSQL's text forms and Arrow's types."""

from __future__ import annotations

import binascii
import re
from contextlib import suppress
from datetime import date, datetime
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
_DATE, _TIME = r"\d{4}-\d\d-\d\d", r"[ T]\d\d:\d\d:\d\d(?:\.\d{1,6})?"
_INSTANT_PARTS = (
    rf"^(?P<year>\d{{4,5}})(?P<rest>-\d\d-\d\d{_TIME})"
    r"(?:Z|(?P<sign>[+-])(?P<hours>\d\d):?(?P<minutes>\d\d)?:?(?P<seconds>\d\d)?)(?P<era> BC)?$"
)
# Of the values outside the years 1 to 9999, those before. One in the year 1 is so by its time zone.
_TOO_EARLY = r"^-|^0001-|BC$"
_YEAR_BC = re.compile(r"^(0000|-\d+)-")
_FIRST_INSTANT, _LAST_INSTANT = (pa.scalar(limit, INSTANT) for limit in (datetime.min, datetime.max))
_CYCLE_YEARS, _CYCLE_MICROSECONDS = 400, 146_097 * 86_400 * 1_000_000  # after which the calendar repeats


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
    """A value that the type cannot hold, such as a date outside the years 1 to 9999, becomes null."""
    if texts.null_count == len(texts):
        return pa.nulls(len(texts), kind)
    if kind == INSTANT:
        return _parse_instants(texts)
    try:
        return _cast(texts, kind)
    except ValueError:
        return _salvage(pc.if_else(pc.match_substring_regex(texts, _readable_form(kind)), texts, None), kind)


def _readable_form(kind: pa.DataType) -> str:
    """A pattern that sorts out nearly all values that Arrow cannot read. A step may have put any text in a column."""
    if pa.types.is_temporal(kind):
        return f"^{_DATE}$" if kind == pa.date32() else f"^{_DATE}(?:{_TIME})?$"
    if kind == pa.binary():
        return r"^\\x(?:[0-9a-fA-F]{2})*$"
    if pa.types.is_integer(kind):
        return r"^-?\d+$"
    return r"(?i)^[-+]?(?:[\d.]+(?:e[-+]?\d+)?" + ("|inf|infinity|nan)$" if pa.types.is_floating(kind) else ")$")


def _parse_instants(texts: pa.Array) -> pa.Array:
    """The year that counts is the one in UTC, while the text has that of the publisher's time zone."""
    try:
        instants = texts.cast(INSTANT)
    except ValueError:
        instants = _parse_odd_instants(texts)
    inside = pc.and_(pc.greater_equal(instants, _FIRST_INSTANT), pc.less_equal(instants, _LAST_INSTANT))
    return instants if pc.all(inside).as_py() else pc.if_else(inside, instants, None)


def _parse_odd_instants(texts: pa.Array) -> pa.Array:
    """Arrow reads no year BC or of five digits, and no offset with seconds, as zones had before standard time."""
    parts = pc.extract_regex(texts, _INSTANT_PARTS)

    def part(name: str) -> pa.Array:
        return pc.struct_field(parts, name)

    def number(name: str) -> Any:
        return pc.utf8_lpad(part(name).fill_null(""), 1, "0").cast(pa.int64()).to_numpy()

    def has(name: str, text: str) -> Any:
        return pc.equal(part(name), text).fill_null(False).to_numpy(zero_copy_only=False)

    years = np.where(has("era", " BC"), 1 - number("year"), number("year"))
    cycles, years = np.divmod(years - 2000, _CYCLE_YEARS)  # each is read in a year with the same calendar
    local = pc.binary_join_element_wise(pa.array(years + 2000).cast(pa.string()), part("rest"), "")
    offsets = (number("hours") * 3600 + number("minutes") * 60 + number("seconds")) * np.where(has("sign", "-"), -1, 1)
    shifts = pa.array(cycles * _CYCLE_MICROSECONDS - offsets * 1_000_000, pa.duration("us"))
    return pc.add(_salvage(local, pa.timestamp("us")), shifts).cast(INSTANT)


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


def are_same(before: pa.Array, after: pa.Array) -> pa.Array:
    """For each pair of values of one type, whether neither is null and they are equal. NaN is NaN, and -0 is not 0."""
    if not pa.types.is_floating(before.type):
        return pc.equal(before, after).fill_null(False)
    bits = pa.int32() if before.type == pa.float32() else pa.int64()
    same_bits = pc.equal(before.view(bits), after.view(bits))
    return pc.or_(same_bits, pc.and_(pc.is_nan(before), pc.is_nan(after))).fill_null(False)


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
    if pa.types.is_timestamp(kind) and kind.tz:  # Arrow would drop the seconds of another zone's offset
        values = values.cast(pa.timestamp(kind.unit, "UTC"))
    try:
        texts = values.cast(pa.string())
    except pa.ArrowNotImplementedError:
        raise TypeError(kind) from None
    if pa.types.is_temporal(kind) and pc.any(pc.match_substring_regex(texts, _YEAR_BC.pattern)).as_py():
        return pa.array([text and _with_era(text) for text in texts.to_pylist()], pa.string())
    return texts


def _with_era(text: str) -> str:
    """Arrow's year 0 is PostgreSQL's year 1 BC."""
    found = _YEAR_BC.match(text)
    return f"{1 - int(found[1]):04}-{text[found.end() :]} BC" if found else text
