"""Which of the publisher's objects belong on the target: all of them, or those that the published tables need."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from walbeam.io.postgres.catalog import TableName
from walbeam.io.postgres.connections import Connection
from walbeam.io.schema.dependencies import RELATION, Dependencies
from walbeam.io.schema.objects import DatabaseObject, read_objects
from walbeam.io.source.publications import PublishedTable
from walbeam.io.state.stored_settings import StoredSettings

_PUBLISHABLE = "SELECT oid FROM pg_class WHERE relkind = 'r' AND relpersistence = 'p'"


class Scope(NamedTuple):
    is_whole: bool  # the publications leave out no table, and the table map renames none
    objects: list[DatabaseObject]
    all_objects: list[DatabaseObject]  # the publisher's, whether they belong or not
    graph: Dependencies
    published: Sequence[PublishedTable]


def read_scope(
    source: Connection, published: Sequence[PublishedTable], settings: StoredSettings, definitions: bool = False
) -> Scope:
    """An extension's members belong only if their grants have been changed."""
    graph, listed = Dependencies(source), read_objects(source, definitions)
    objects = [each for each in listed if each.has_changed_grants or not each.in_extension]
    in_place = [table for table in published if settings.rename(name := TableName(table.schema, table.name)) == name]
    unpublished = {(RELATION, oid) for (oid,) in source.rows(_PUBLISHABLE)}
    unpublished -= {(RELATION, leaf) for table in in_place for leaf in table.leaves}
    if len(in_place) == len(published) and all(each.in_extension for each in objects if each.address in unpublished):
        return Scope(True, objects, listed, graph, published)
    needed = graph.needed(oid for table in in_place for oid in (table.oid, *table.all_leaves))
    # A foreign key is no reason to have the table that it points to.
    needed -= {key for key, table in graph.referenced.items() if (RELATION, table) not in needed}
    return Scope(False, [each for each in objects if each.address in needed], listed, graph, published)
