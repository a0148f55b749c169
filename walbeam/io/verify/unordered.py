"""Spells values whose entries PostgreSQL sorts by their bytes, so that they print alike in any encoding.

jsonb, hstore and tsvector do that. They can be at any depth of arrays, domains and composite types.
"""

from __future__ import annotations

from typing import NamedTuple

from walbeam.io.postgres.connections import Connection, quote

_TYPE = """
    SELECT CASE WHEN typtype = 'd' THEN 'domain' WHEN typtype = 'c' THEN 'composite'
            WHEN proname = 'array_in' THEN 'array' ELSE proname END,
        nspname, greatest(typbasetype, typelem), ARRAY(
            SELECT json_build_array(attname, atttypid::int8) FROM pg_attribute
            WHERE attrelid = typrelid AND attnum > 0 AND NOT attisdropped ORDER BY attnum)
    FROM pg_type t JOIN pg_proc p ON p.oid = typinput JOIN pg_namespace n ON n.oid = typnamespace
    WHERE t.oid = $1::oid"""
_JSONB_LEAVES = """(
    WITH RECURSIVE node(path, content) AS (
        SELECT ''::text COLLATE "C", {value}::jsonb UNION ALL SELECT path || step, child FROM node, LATERAL (
            SELECT quote_literal(key), value
            FROM jsonb_each(CASE jsonb_typeof(content) WHEN 'object' THEN content END)
            UNION ALL SELECT concat('[', place, ']'), value
            FROM jsonb_array_elements(CASE jsonb_typeof(content) WHEN 'array' THEN content END)
                WITH ORDINALITY items(value, place)) children(step, child))
    SELECT string_agg(concat(path, '=', CASE jsonb_typeof(content) WHEN 'object' THEN 'object' WHEN 'array' THEN 'array'
        ELSE concat(content) END), ' ' ORDER BY convert_to(path, 'UTF8')) FROM node)"""
# By the type's input function.
_SPELLINGS = {
    "jsonb_in": _JSONB_LEAVES,
    "hstore_in": "concat(ARRAY(SELECT e FROM {schema}.each({value}) e ORDER BY convert_to(e.key, 'UTF8')))",
    "tsvectorin": "concat(ARRAY(SELECT e FROM unnest({value}) e ORDER BY convert_to(e.lexeme, 'UTF8')))",
}


class Unordered(NamedTuple):
    """A type that has such entries somewhere in it."""

    kind: str  # "array", "composite", or a key of _SPELLINGS
    schema: str
    parts: tuple[tuple[str, Unordered | None], ...] = ()  # an array's element, or a composite's fields by name

    @property
    def shape(self) -> object:
        """Equal for types that `spell` spells alike, whatever their names."""
        return self.kind, [part and part.shape for _, part in self.parts]

    def spell(self, value: str, depth: int = 0) -> str:
        """An SQL expression of type text."""
        if self.kind == "array":
            element, alias = self.parts[0][1], f"array_{depth}"
            assert element is not None
            each = element.spell(f"{alias}.element", depth + 1)
            # In a FROM clause, unnest would take a composite element apart.
            text = f"concat(array_dims({value}), ARRAY(SELECT {each} FROM (SELECT unnest({value}) AS element) {alias}))"
        elif self.kind == "composite":
            fields = ((f"({value}).{quote(name)}", part) for name, part in self.parts)
            text = f"concat(ROW({', '.join(part.spell(field, depth) if part else field for field, part in fields)}))"
        else:
            text = _SPELLINGS[self.kind].format(value=value, schema=quote(self.schema))
        return f"CASE num_nulls({value}) WHEN 0 THEN {text} END"


class UnorderedTypes:
    """One server's types, looked up when they are first asked for."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._known: dict[int, Unordered | None] = {}

    def find(self, oid: int) -> Unordered | None:
        if oid not in self._known:
            self._known[oid] = self._read(oid)
        return self._known[oid]

    def _read(self, oid: int) -> Unordered | None:
        ((kind, schema, inner, fields),) = self._connection.rows(_TYPE, oid)
        if kind == "domain":
            return self.find(inner)
        fields = [("", inner)] if kind == "array" else fields
        parts = tuple((name, self.find(type_oid)) for name, type_oid in fields)
        return Unordered(kind, schema, parts) if kind in _SPELLINGS or any(part for _, part in parts) else None
