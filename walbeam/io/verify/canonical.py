"""SQL that spells a value the same on both servers, if and only if the target holds what the publisher has.

Values are compared as text, since every type has that, while some have no equality and others too loose a one.
"""

from __future__ import annotations

from collections.abc import Iterable

from walbeam.io.postgres.catalog import TargetColumn
from walbeam.io.postgres.connections import Connection, literal, quote
from walbeam.io.verify.unordered import UnorderedTypes
from walbeam.protocol.encodings import SQL_ASCII

_FIRST_USER_OID = 10000
_INTEGERS = {"smallint", "integer", "bigint"}
_FLOATS = {"real", "double precision"}
_TEXTS = {"text", "character varying"}
_WITH_ZONE, _WITHOUT_ZONE = "timestamp with time zone", ("timestamp without time zone", "date")
_PROBE = """
    SELECT current_setting('server_encoding'), hashtextextended('byte order matters', 1), current_setting('TimeZone'),
        ARRAY(SELECT format_type(casttarget, -1) FROM pg_cast WHERE castsource = 'text'::regtype AND oid >= 16384)"""


class Dialects:
    """How the two servers differ."""

    def __init__(self, source: Connection, target: Connection) -> None:
        sides = (*source.rows(_PROBE), *target.rows(_PROBE))
        encodings, hashes, zones, casts = zip(*sides, strict=True)
        self.source_zone: str = zones[0]
        self.target_zone: str = zones[1]
        self._same_bytes = encodings[0] in (encodings[1], SQL_ASCII)  # nothing is converted on the way
        self._same_hash = self._same_bytes and len(set(hashes)) == 1
        self._hashed_encoding = "getdatabaseencoding()" if self._same_bytes else "'UTF8'"
        self._users_casts = {type_sql for own in casts for type_sql in own}  # from text
        self._unordered = UnorderedTypes(source), UnorderedTypes(target)

    def hash_sql(self, text: str, seed: int) -> str:
        """64 bits. PostgreSQL's own hash is several times faster, and hash partitions pin it across versions."""
        if self._same_hash:
            return f"hashtextextended({text}, {seed:d})"
        digest = f"sha256(convert_to('{seed:d}' || {text}, {self._hashed_encoding}))"
        return f"bit_in(textout('x' || encode(substr({digest}, 1, 8), 'hex')), 0, 64)::int8"

    def zone_for(self, pairs: Iterable[tuple[TargetColumn, TargetColumn]]) -> str:
        """The time zone to read a table in: the one that its values were converted in on their way, if any."""
        types = [(_element(sent), _element(stored)) for sent, stored in pairs]
        if any(sent == _WITH_ZONE != stored for sent, stored in types):
            return self.source_zone
        return self.target_zone if any(sent in _TEXTS and stored == _WITH_ZONE for sent, stored in types) else "UTC"

    def spell(self, sent: TargetColumn, stored: TargetColumn) -> tuple[str, str]:
        """Give the expressions for a column on the publisher and on the target, whose table has the alias `t`."""
        column = quote("t", sent.name)
        if not self._same_bytes and (in_order := self._spell_in_order(column, sent, stored)):
            return in_order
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

    def _spell_in_order(self, column: str, sent: TargetColumn, stored: TargetColumn) -> tuple[str, str] | None:
        """For a column whose entries the two encodings sort differently."""
        own, theirs = self._unordered[0].find(sent.type_oid), self._unordered[1].find(stored.type_oid)
        if theirs is None:
            return None
        if own and own.shape == theirs.shape:
            return own.spell(column), theirs.spell(column)
        if stored.type_oid < _FIRST_USER_OID:  # the publisher has that type too
            return theirs.spell(self._read_as(column, stored.type_sql)), theirs.spell(column)
        return None

    def _read_as(self, value: str, type_sql: str) -> str:
        """Converts a value as replication does: by its output function, and the other type's input function.

        A cast from text calls the input function too, unless a user has defined one of their own.
        """
        text = f"(CASE num_nulls({value}) WHEN 0 THEN concat({value}) END)"
        if type_sql not in self._users_casts:
            return f"{text}::{type_sql}"
        if type_sql in ("json", "jsonb"):
            return f"{type_sql}_in(textout({text}))"
        return f"(SELECT field FROM json_to_record(json_build_object('field', {text})) converted(field {type_sql}))"

    def _spell(self, value: str, sent: str, stored: str, column: TargetColumn, same_type: bool) -> tuple[str, str]:
        def read_as(name: str) -> str:
            return self._read_as(value, name)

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
