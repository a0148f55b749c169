"""Finds the definitions that the publisher has and the target lacks. It needs no pg_dump, and changes nothing."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from walbeam.io.postgres.catalog import TableName
from walbeam.io.postgres.connections import Connection
from walbeam.io.postgres.inheritance import read_inheritance
from walbeam.io.postgres.table_names import table_names
from walbeam.io.schema.objects import DatabaseObject, plain_spelling, read_objects
from walbeam.io.schema.scope import read_scope
from walbeam.io.source.publications import PublishedTable
from walbeam.io.state.moved import Kind, load_moved
from walbeam.io.state.store import Store
from walbeam.io.state.stored_settings import StoredSettings, read_settings

# What the catalogs keep as a property of a table or a type. A sequence may have another name on the target, and only
# newer versions show a table's identity columns on its partitions. No dump keeps the order of a child's columns.
_PROPERTIES = r"""
    WITH columns AS (
        SELECT CASE relkind WHEN 'c' THEN reltype ELSE attrelid END AS oid, attname, attgenerated <> '' AS generated,
            attnum, relkind,
            format('%s.%I', attrelid::regclass, attname) AS name, format_type(atttypid, atttypmod) || coalesce(
                (SELECT ' COLLATE ' || attcollation::regcollation FROM pg_type t
                 WHERE t.oid = atttypid AND typcollation <> attcollation), '') AS type,
            attnotnull, CASE WHEN attidentity <> '' AND NOT (relispartition AND $1) THEN 'nextval'
                ELSE regexp_replace(pg_get_expr(adbin, adrelid), '^nextval\([^,]*::regclass\)$', 'nextval') END AS value
        FROM pg_attribute JOIN pg_class c ON c.oid = attrelid
        LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
        WHERE attnum > 0 AND NOT attisdropped AND relkind IN ('r', 'p', 'f', 'v', 'm', 'c')
            AND (attrelid = ANY ($2::oid[]) OR relkind = 'c' AND reltype = ANY ($2)))
    SELECT oid, attname, 'column', name, type FROM columns
    UNION ALL SELECT oid, attname, 'NOT NULL of', name, '' FROM columns WHERE attnotnull
    UNION ALL SELECT oid, attname, CASE WHEN generated THEN 'expression of' ELSE 'default of' END, name, value
    FROM columns WHERE value IS NOT NULL
    UNION ALL SELECT enumtypid, '', 'value', format('%L of %s', enumlabel, enumtypid::regtype), '' FROM pg_enum
    UNION ALL SELECT enumtypid, '', 'order', format('of the values of %s', enumtypid::regtype),
        json_agg(enumlabel ORDER BY enumsortorder)::text
    FROM pg_enum GROUP BY enumtypid
    UNION ALL SELECT oid, '', 'order', format('of the columns of %s', oid::regclass),
        json_agg(attname ORDER BY attnum)::text
    FROM columns WHERE relkind IN ('r', 'p') AND oid NOT IN (SELECT inhrelid FROM pg_inherits) GROUP BY oid
    UNION ALL SELECT oid, '', 'row security of', oid::regclass::text, '' FROM pg_class WHERE relrowsecurity
    UNION ALL SELECT oid, '', 'forced row security of', oid::regclass::text, '' FROM pg_class WHERE relforcerowsecurity
    UNION ALL SELECT c.oid, '', 'link', format('of %s to its parent %s', c.oid::regclass, inhparent::regclass),
        coalesce(pg_get_expr(relpartbound, c.oid), '')
    FROM pg_inherits JOIN pg_class c ON c.oid = inhrelid WHERE c.oid = ANY ($2)"""
_TOKEN = re.compile(
    r"""(?P<exact>(?P<tag>\$\w*\$).*?(?P=tag)|'(?:[^']|'')*')
    | ::(?P<cast>(?:(?:"[^"]*")+|[\w.])+(?:\ varying|\ precision)?(?:\(\d+(?:,\d+)?\))?(?:\ with(?:out)?\ time\ zone)?)
        (?:\[\])?
    | (?P<label>\bAS\ (?:(?:"[^"]*")+|[a-z_]\w*))
    | (?P<qualifier>(?:(?:"[^"]*")+|[a-z_]\w*)\.)
    | (?P<word>(?:"[^"]*")+|\w+|\S)""",
    re.VERBOSE | re.DOTALL,
)
_CONNECTIVES = {"AND", "OR"}
_OPERATORS = {*"+-*/%^<>=~!@#&|?", "NOT", *_CONNECTIVES}
_OF_A_TABLE = ("index", "table constraint")


class Difference(NamedTuple):
    key: str  # as in `DatabaseObject`
    text: str


class _Word(NamedTuple):
    text: str
    qualifier: str


class _Property(NamedTuple):
    owner: int  # the OID of a table or a type
    column: str
    kind: str
    name: str
    definition: str

    @property
    def key(self) -> str:
        return plain_spelling(f"{self.kind} {self.name}")


def find_differences(source: Connection, store: Store, published: Sequence[PublishedTable]) -> list[Difference]:
    settings, target = read_settings(store), store.connection
    with _reading_definitions(source), _reading_definitions(target):
        scope = read_scope(source, published, settings, definitions=True)
        wanted, present = [each for each in scope.objects if not each.in_extension], read_objects(target, True)
        theirs, ours = _read_properties(source, wanted, True), _read_properties(target, present, False)
    comparison = _Comparison(source, store, settings, wanted, present)
    lacking = list(comparison.objects(scope.graph.owners))
    if scope.is_whole and not settings.step and all(t.sends_all_changes and not t.filters for t in published):
        lacking += comparison.unvalidated_foreign_keys()
    return [*lacking, *comparison.properties(theirs, ours, published), *_removed_links(source, store, published)]


@contextmanager
def _reading_definitions(connection: Connection) -> Iterator[None]:
    """A time in a definition is printed in the session's zone."""
    with connection.transaction():
        connection.run("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SET LOCAL TimeZone = 'UTC'")
        connection.run("SET LOCAL lock_timeout = '10s'")
        yield


def _read_properties(connection: Connection, objects: list[DatabaseObject], is_source: bool) -> list[_Property]:
    oids = {each.address[1] for each in objects if each.kind == "type" or each.relation == each.address[1]}
    return [_Property(*row) for row in connection.rows(_PROPERTIES, is_source, list(oids)) if row[0] in oids]


class _Comparison:
    def __init__(
        self,
        source: Connection,
        store: Store,
        settings: StoredSettings,
        wanted: list[DatabaseObject],
        present: list[DatabaseObject],
    ) -> None:
        self._settings = settings
        self._wanted = wanted
        self._present = {each.key: each for each in present}
        self._created = load_moved(store, Kind.CREATED)
        versions = {connection.info.server_version // 10000 for connection in (source, store.connection)}
        self._across_versions = len(versions) > 1
        self._keys = {each.address[1]: each.key for each in wanted if each.kind == "type"}
        self._keys |= {each.relation: each.key for each in wanted if each.relation == each.address[1]}
        self._parts: dict[tuple[int, str], list[DatabaseObject]] = defaultdict(list)
        for each in present:
            self._parts[each.relation, each.kind].append(each)

    def objects(self, parts: Collection[tuple[int, int]]) -> Iterator[Difference]:
        """Without `--copy-schema`, the user has chosen the names of indexes, constraints and columns' sequences."""
        is_copy = self._settings.copy_schema
        for each in self._wanted:
            own = self._present.get(each.key)
            table = self._present.get(self._keys.get(each.relation, ""))
            if each.relation not in (0, each.address[1]) and not table:
                continue  # it is enough to name its table
            if each.kind == "default value" or (each.kind == "sequence" and each.address in parts):
                continue  # compared as a property of its column
            if each.kind == "default acl" and (not is_copy or self._settings.no_owner):
                continue
            candidates = [own] if own else []
            if table and each.kind in _OF_A_TABLE and not (is_copy and self._keys[each.relation] in self._created):
                candidates += self._parts[table.relation, each.kind]
            if not any(self._is_same(each.definition, candidate.definition) for candidate in candidates):
                yield _difference(each.key, each.definition, own is not None)

    def unvalidated_foreign_keys(self) -> Iterator[Difference]:
        """Those of walbeam's making that the target's rows violate, though the publisher takes them for valid."""
        for each in self._wanted:
            if each.key in self._created and each.definition and each.definition.startswith("FOREIGN KEY"):
                own = self._present.get(each.key)
                if own and own.definition == f"{each.definition} NOT VALID":
                    advice = "mend the rows that violate it, and run ALTER TABLE ... VALIDATE CONSTRAINT on the target"
                    yield Difference(each.key, f"the validation of the {each.key}: {advice}")

    def properties(
        self, wanted: list[_Property], present: list[_Property], published: Sequence[PublishedTable]
    ) -> Iterator[Difference]:
        """A column's type counts only in what walbeam has created. Elsewhere another one is the user's choice."""
        definitions = {each.key: each.definition for each in present}
        sent = {oid: {column.name for column in t.columns} for t in published for oid in (t.oid, *t.relatives)}
        absent_columns = set()
        for each in wanted:
            owner, own = self._keys[each.owner], definitions.get(each.key)
            is_sent = each.owner in sent and each.column in sent[each.owner]
            is_unsent = each.owner in sent and not is_sent
            if owner not in self._present or (each.owner, each.column) in absent_columns:
                continue
            if each.kind == "order":
                if own and owner in self._created and not _is_in_order(each.definition, own):
                    yield _difference(each.key, each.definition, True)
                continue
            # The target stores a generated column that is sent, and cannot require one that is not.
            if (each.kind == "expression of" and is_sent) or (each.kind == "NOT NULL of" and is_unsent):
                continue
            if each.kind == "column" and own is None:
                absent_columns.add((each.owner, each.column))
            elif each.kind == "column" and owner not in self._created:
                continue
            if own is None or not self._is_same(each.definition, own, exactly=each.kind == "column"):
                yield _difference(each.key, each.definition, own is not None)

    def _is_same(self, wanted: str | None, own: str | None, exactly: bool = False) -> bool:
        if wanted == own or wanted is None or own is None:
            return wanted == own
        if exactly:
            return plain_spelling(wanted) == plain_spelling(own)
        ignored = {"DEFINER", "SECURITY"} if self._settings.no_owner else set()
        (words, casts), (own_words, own_casts) = (_essence(each, ignored) for each in (wanted, own))
        return (casts, len(words)) == (own_casts, len(own_words)) and all(map(self._is_same_word, words, own_words))

    def _is_same_word(self, wanted: _Word, own: _Word) -> bool:
        """Versions differ in the columns that they qualify."""
        is_qualified_once = self._across_versions and not (wanted.qualifier and own.qualifier)
        return wanted.text == own.text and (is_qualified_once or wanted.qualifier == own.qualifier)


def _essence(definition: str, ignored: set[str]) -> tuple[list[_Word], set[str]]:
    """A definition's words and the types that it casts to.

    PostgreSQL may move casts when it reads its own text back, and versions differ in the columns that they label. A
    constraint may also be NOT VALID where only some rows are published.
    """
    words, casts, qualifier = [], set(), ""
    for token in _TOKEN.finditer(definition.removesuffix(" NOT VALID")):
        if token["cast"]:
            casts.add(plain_spelling(token["cast"]))
        elif token["qualifier"]:
            qualifier += plain_spelling(token[0])
        elif not token["label"] and token[0] not in ignored:
            words.append(_Word(token["exact"] or plain_spelling(token[0]), qualifier))
            qualifier = ""
    return _without_idle_parentheses(words), casts


def _without_idle_parentheses(words: list[_Word]) -> list[_Word]:
    """Keep those that decide what an operator applies to. Read back, `(a AND b) AND c` becomes `a AND b AND c`."""
    operators: dict[int, set[str]] = defaultdict(set)  # by the place of the opening parenthesis
    pairs, open_places = [], [-1]
    for place, word in enumerate(words):
        if word.text == "(":
            open_places.append(place)
        elif word.text == ")" and len(open_places) > 1:
            pairs.append((open_places.pop(), place, open_places[-1]))
        elif word.text in _OPERATORS:
            operators[open_places[-1]].add(word.text)
    idle = {
        place
        for opening, closing, outer in pairs
        if operators[opening] <= _CONNECTIVES & operators[outer]
        for place in (opening, closing)
    }
    return [word for place, word in enumerate(words) if place not in idle]


def _is_in_order(wanted: str, own: str) -> bool:
    """Whether the names that are in both JSON lists have the same order in each."""
    theirs, ours = json.loads(wanted), json.loads(own)
    shared = set(theirs).intersection(ours)
    return [name for name in theirs if name in shared] == [name for name in ours if name in shared]


def _difference(key: str, definition: str | None, has_namesake: bool) -> Difference:
    text = f"the {key}" + (", as the publisher defines it" if has_namesake else "")
    return Difference(key, f"{text}: {definition}" if definition and "\n" not in definition else text)


def _removed_links(source: Connection, store: Store, published: Sequence[PublishedTable]) -> Iterator[Difference]:
    """A partition or child that only the target has counts if the publisher is known to have had it."""
    rename, rows = read_settings(store).rename, store.tables()
    on_publisher, sent, stored = table_names(source), read_inheritance(source), read_inheritance(store.connection)
    counterparts = {rename(name): name for name in on_publisher.values()}
    subscribed = {rename(TableName(row.schema_name, row.table_name)) for row in rows}
    leaves = {table.oid: set(table.all_leaves) for table in published}
    roots = {rename(TableName(row.schema_name, row.table_name)): row for row in rows if row.source_oid in leaves}
    for child in table_names(store.connection).values():
        links = stored.links_above(child)
        tops = [roots[link.parent] for link in links if link.parent in roots and link.is_partition]
        has_lost_one = any(set(row.partitions) - leaves[row.source_oid] for row in tops)
        if child in subscribed or has_lost_one:
            ancestors = sent.ancestors(counterparts[child]) if child in counterparts else []
            for link in links:
                if link.child == child and link.parent in counterparts and counterparts[link.parent] not in ancestors:
                    text = f"the removal of {child} from its parent {link.parent}: {link.removal_sql}"
                    yield Difference(f"link {child}", text)
