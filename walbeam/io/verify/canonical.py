"""SQL that spells a value the same on both servers, if and only if the target holds what the publisher has.

Values are compared as text, since every type has that, while some have no equality and others too loose a one.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from walbeam.io.postgres.catalog import TargetColumn
from walbeam.io.postgres.connections import Connection, literal, quote

_FIRST_USER_OID = 10000
_INTEGERS = {"smallint", "integer", "bigint"}
_FLOATS = {"real", "double precision"}
_TEXTS = {"text", "character varying"}
_WITH_ZONE, _WITHOUT_ZONE = "timestamp with time zone", ("timestamp without time zone", "date")
_PROBE = "SELECT current_setting('server_encoding'), hashtextextended('byte order matters', 1)"
# jsonb sorts its keys by their length in bytes, so it is taken apart where the encodings differ.
_JSONB_LEAVES = """(
    WITH RECURSIVE node(path, content) AS (
        SELECT ''::text COLLATE "C", {} UNION ALL SELECT path || step, child FROM node, LATERAL (
            SELECT to_jsonb(key)::text, value
            FROM jsonb_each(CASE jsonb_typeof(content) WHEN 'object' THEN content END)
            UNION ALL SELECT '[' || place || ']', value
            FROM jsonb_array_elements(CASE jsonb_typeof(content) WHEN 'array' THEN content END)
                WITH ORDINALITY items(value, place)) children(step, child))
    SELECT string_agg(path || '=' || CASE jsonb_typeof(content) WHEN 'object' THEN 'object' WHEN 'array' THEN 'array'
        ELSE content::text END, ' ' ORDER BY convert_to(path, 'UTF8')) FROM node)"""


@dataclass(frozen=True)
class Dialects:
    """How the two servers differ."""

    same_bytes: bool  # in encoding and byte order
    source_zone: str
    target_zone: str

    @classmethod
    def between(cls, source: Connection, target: Connection) -> Dialects:
        zones = (connection.value("SELECT current_setting('TimeZone')") for connection in (source, target))
        return cls(source.rows(_PROBE) == target.rows(_PROBE), *zones)

    def hash_sql(self, text: str, seed: int) -> str:
        """64 bits. PostgreSQL's own hash is several times faster, and hash partitions pin it across versions."""
        if self.same_bytes:
            return f"hashtextextended({text}, {seed:d})"
        digest = f"sha256(convert_to('{seed:d}' || {text}, 'UTF8'))"
        return f"('x' || encode(substr({digest}, 1, 8), 'hex'))::bit(64)::int8"

    def zone_for(self, pairs: Iterable[tuple[TargetColumn, TargetColumn]]) -> str:
        """The time zone to read a table in: the one that its values were converted in on their way, if any."""
        types = [(_element(sent), _element(stored)) for sent, stored in pairs]
        if any(sent == _WITH_ZONE != stored for sent, stored in types):
            return self.source_zone
        return self.target_zone if any(sent in _TEXTS and stored == _WITH_ZONE for sent, stored in types) else "UTC"

    def spell(self, sent: TargetColumn, stored: TargetColumn) -> tuple[str, str]:
        """Give the expressions for a column on the publisher and on the target, whose table has the alias `t`."""
        column = quote("t", sent.name)
        is_array = sent.type_sql.endswith("[]")
        if is_array != stored.type_sql.endswith("[]"):
            return self._spell(column, sent.type_sql, stored.type_sql, stored, False)
        value = "element" if is_array else column
        spelled = self._spell(value, _element(sent), _element(stored), stored, sent.stored_sql == stored.stored_sql)
        if not is_array:
            return spelled
        if spelled == (value, value):
            return column, column
        source, target = (
            f"CASE WHEN {column} IS NOT NULL "
            f"THEN concat(array_dims({column}), ARRAY(SELECT {each} FROM unnest({column}) element)) END"
            for each in spelled
        )
        return source, target

    def _spell(self, value: str, sent: str, stored: str, column: TargetColumn, same_type: bool) -> tuple[str, str]:
        def read_as(name: str) -> str:
            # As the writer does: through the output function, which a cast to text does not always use.
            return f"(CASE num_nulls({value}) WHEN 0 THEN concat({value}) END)::{name}"

        if stored == "jsonb" and not self.same_bytes:
            return _JSONB_LEAVES.format(read_as("jsonb")), _JSONB_LEAVES.format(value)
        if same_type or {sent, stored} <= _INTEGERS or stored in _TEXTS or column.type_oid >= _FIRST_USER_OID:
            return value, value
        if stored == "numeric":
            exact = value if sent in {*_INTEGERS, "numeric"} else read_as("numeric")
            return f"trim_scale({exact}::numeric)", f"trim_scale({value})"
        if {sent, stored} == _FLOATS:
            return read_as("float8"), read_as("float8")
        if stored == "bpchar":
            return f"{read_as('bpchar')}::text", f"{value}::text"
        if stored == _WITH_ZONE and sent in _WITHOUT_ZONE:
            return f"({value}::timestamp AT TIME ZONE {literal(self.target_zone)})", value
        return value if sent == stored else read_as(stored), value


def _element(column: TargetColumn) -> str:
    return column.type_sql.removesuffix("[]")


def row_text(expressions: Iterable[str]) -> str:
    return f'ROW({", ".join(expressions)})::text COLLATE "C"'
