"""The record of what `--copy-schema` and `cutover` have moved outside the stream."""

from __future__ import annotations

from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple

from walbeam.io.state.store import Store


class Kind(StrEnum):
    CREATED = "created"  # an object that walbeam has made on the target
    SETTLED = "settled"  # an object as the publisher had it at a cutover that succeeded
    PREPARED = "prepared"  # one row: `walbeam run` has done what it can ahead of the cutover
    ROWS = "rows"  # of a table that is not published
    LARGE_OBJECT = "large object"
    REFRESH = "refresh"  # of a materialized view
    SETTING = "setting"


class Stamps(NamedTuple):
    """A stamp changes whenever the thing does. It is empty for one that is absent or holds nothing."""

    source: str = ""
    target: str = ""


def load_moved(store: Store, kind: Kind) -> dict[str, Stamps]:
    if not store.has_table("moved"):
        return {}
    query = "SELECT name, source_stamp, target_stamp FROM walbeam.moved WHERE subscription = $1 AND kind = $2"
    return {name: Stamps(*stamps) for name, *stamps in store.connection.rows(query, store.name, str(kind))}


def record_moved(store: Store, kind: Kind, moved: Mapping[str, Stamps]) -> None:
    if moved:
        store.connection.run(
            """INSERT INTO walbeam.moved SELECT $1, $2, *, sha256(convert_to(name, 'UTF8'))
               FROM unnest($3::text[], $4::text[], $5::text[]) given(name)
               ON CONFLICT (subscription, kind, name_hash)
               DO UPDATE SET source_stamp = excluded.source_stamp, target_stamp = excluded.target_stamp""",
            *(store.name, str(kind), list(moved), *map(list, zip(*moved.values(), strict=True))),
        )
