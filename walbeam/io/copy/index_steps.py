"""Takes an index's definition, as pg_dump prints it, apart into the long build and the quick rest.

CREATE INDEX lets others of its kind run on the same table. Adding a key, or marking an index as the replica identity,
needs the table for itself.
"""

from __future__ import annotations

import re
from typing import NamedTuple

NAME = r'(?:(?:"[^"]*")++|[\w$]++)'
_NAMES = rf"\({NAME}(?:, {NAME})*\)"
_INDEX = re.compile(r"""CREATE (?:UNIQUE )?INDEX (?:[^;'"]|'[^']*'|"[^"]*")*+;""")
# A partitioned table cannot make a key of an index, and its statement has no ONLY.
_KEY = re.compile(
    rf"ALTER TABLE ONLY (?P<table>{NAME}\.{NAME})\s+ADD CONSTRAINT (?P<name>{NAME}) (?P<kind>PRIMARY KEY|UNIQUE)"
    rf"(?P<nulls> NULLS NOT DISTINCT)? (?P<columns>{_NAMES}(?: INCLUDE {_NAMES})?)(?P<storage> WITH \([^()]*\))?"
    r"(?P<timing>(?: DEFERRABLE)?(?: INITIALLY DEFERRED)?);"
)


class IndexParts(NamedTuple):
    build: str
    rest: str  # may be empty


def split_index(statement: str) -> IndexParts | None:
    """None for any other statement, which then runs as it is."""
    if index := _INDEX.match(statement):
        return IndexParts(index[0], statement[index.end() :].strip())
    if key := _KEY.match(statement):
        parts = key.groupdict("")
        build = "CREATE UNIQUE INDEX {name} ON {table} {columns}{nulls}{storage};".format_map(parts)
        adoption = "ALTER TABLE ONLY {table} ADD CONSTRAINT {name} {kind} USING INDEX {name}{timing};".format_map(parts)
        return IndexParts(build, adoption + statement[key.end() :])
    return None
