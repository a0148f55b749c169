"""Copies large objects, which no publication sends, under their own OIDs.

Only those that have changed since the last time are copied, so `walbeam run` can do most of it before the cutover.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from walbeam.io.postgres.connections import Connection, literal, quote
from walbeam.io.schema.objects import read_large_objects
from walbeam.io.schema.privileges import Privileges
from walbeam.io.schema.scope import Scope
from walbeam.io.source.publications import base_types, row_filter
from walbeam.io.state.moved import Kind, Stamps, load_moved, record_moved
from walbeam.io.state.store import Store

_OID_TYPE = 26
_BATCH, _FIRST_PIECE, _PIECE = 200, 64 << 10, 4 << 20
# Any write gives a page a new xmin, so a role that may see the pages need not read what is in them.
_PAGES = "SELECT concat(count(*), ':', sum(xmin::text::int8)) FROM pg_largeobject WHERE loid = m.oid"
_CONTENT = f"""
    SELECT string_agg(sha256(lo_get(m.oid, start, {_PIECE})), '' ORDER BY start)::text
    FROM generate_series(0, lo_lseek64(lo_open(m.oid, x'40000'::int), 0, 2), {_PIECE}) start"""
_STAMPS = """
    SELECT oid, left(encode(sha256(convert_to(concat(({}), {}), 'UTF8')), 'hex'), 24)
    FROM pg_largeobject_metadata m WHERE oid = ANY ($1::oid[])"""
_PROPERTIES = "lomowner, lomacl, obj_description(m.oid, 'pg_largeobject')"


class LargeObjectMoves(NamedTuple):
    copied: int
    kept: list[int]  # changed on both sides


def large_object_stamps(source: Connection, scope: Scope) -> dict[int, str]:
    """Of all large objects, or under a narrower publication of those that its rows refer to."""
    oids = [oid for (oid,) in source.rows("SELECT oid FROM pg_largeobject_metadata ORDER BY oid")]
    if oids and not scope.is_whole:
        oids = sorted(set(oids).intersection(_referenced(source, scope)))
    return {oid: stamp for batch in _batches(oids) for oid, stamp in _stamps(source, batch).items()}


def move_large_objects(
    source: Connection, store: Store, privileges: Privileges, stamps: dict[int, str]
) -> LargeObjectMoves:
    """`stamps` are the publisher's. An object that was copied and is not among them is removed."""
    target = store.connection
    moved = {int(oid): before for oid, before in load_moved(store, Kind.LARGE_OBJECT).items()}
    changed = sorted(oid for oid in {*stamps, *moved} if stamps.get(oid, "") != moved.get(oid, Stamps()).source)
    copied, kept = 0, []
    for batch in _batches(changed):
        with source.transaction(), target.transaction():
            source.run("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY")
            own = _stamps(target, batch)
            touched = [oid for oid, stamp in own.items() if stamp != moved.get(oid, Stamps()).target]
            theirs, ours = (_stamps(side, touched, by_content=True) for side in (source, target))
            differing = {oid for oid in touched if theirs.get(oid) != ours[oid]}
            free = [oid for oid in batch if oid not in touched]
            target.run("SELECT lo_unlink(oid) FROM pg_largeobject_metadata WHERE oid = ANY ($1::oid[])", free)
            copied += _copy(source, target, privileges, [oid for oid in free if oid in stamps])
            done = [oid for oid in batch if oid not in differing]
            own = _stamps(target, done)
            record = {str(oid): Stamps(stamps.get(oid, ""), own.get(oid, "")) for oid in done}
            record_moved(store, Kind.LARGE_OBJECT, record)
        kept += sorted(differing)
    return LargeObjectMoves(copied, kept)


def _batches(oids: list[int]) -> Iterator[list[int]]:
    return (oids[start : start + _BATCH] for start in range(0, len(oids), _BATCH))


def _referenced(source: Connection, scope: Scope) -> Iterator[int]:
    types = base_types(source)
    for table in scope.published:
        for column in table.columns:
            if types.get(column.type_oid, column.type_oid) == _OID_TYPE:
                query = f"SELECT DISTINCT {quote(column.name)}::oid FROM {table.sql} WHERE {row_filter(source, table)}"
                yield from (oid for (oid,) in source.rows(query))


def _stamps(connection: Connection, oids: list[int], by_content: bool = False) -> dict[int, str]:
    """Only the stamps `by_content` can be compared between two servers."""
    if not oids:
        return {}
    sees_pages = not by_content and connection.value("SELECT has_table_privilege('pg_largeobject', 'SELECT')")
    query = _STAMPS.format(_PAGES if sees_pages else _CONTENT, "NULL" if by_content else _PROPERTIES)
    return dict(connection.rows(query, oids))


def _copy(source: Connection, target: Connection, privileges: Privileges, oids: list[int]) -> int:
    objects = read_large_objects(source, oids) if oids else []
    query = "SELECT oid, lo_get(oid, $2::int8, $3::int) FROM unnest($1::oid[]) oid"
    starts: dict[int, bytes] = dict(
        source.execute(query, ([each.address[1] for each in objects], 0, _FIRST_PIECE), binary=True)
    )
    creation = "SELECT lo_from_bytea(oid, start) FROM unnest($1::oid[], $2::bytea[]) u(oid, start)"
    target.run(creation, list(starts), list(starts.values()))
    for each in objects:
        oid = each.address[1]
        offset, has_more = _FIRST_PIECE, len(starts[oid]) == _FIRST_PIECE
        while has_more:
            ((_, piece),) = source.execute(query, ([oid], offset, _PIECE), binary=True)
            target.run("SELECT lo_put($1::oid, $2::int8, $3)", oid, offset, piece)
            offset, has_more = offset + len(piece), len(piece) == _PIECE
        privileges.give_new(each)
        for comment in each.comments.values():
            target.run(f"COMMENT ON {each.sql} IS {literal(comment)}")
    return len(objects)
