import struct

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from walbeam.errors import ProtocolError
from walbeam.io.arrow import values
from walbeam.io.arrow.images import COPY
from walbeam.protocol.cells import Cells, Place, count_changes, split
from walbeam.protocol.changes import UNCHANGED
from walbeam.protocol.messages import Column, Relation
from walbeam.protocol.runs import Kind, Matching, Run, Table
from walbeam.transforms.step import StepError, rewrite_copy, rewrite_run

RELATION = Relation(7, "s", "t", "d", (Column("a", 25, -1, True), Column("b", 25, -1, False)))
DEFINITION = b"R\0\0\0\7s\0t\0d\0\2" + b"".join(
    struct.pack(">B2sIi", c.in_identity, c.name.encode(), 25, -1) for c in RELATION.columns
)
TABLES = {7: Table(0, DEFINITION, (25, 25), (0,), Matching.KEY, binary=False)}
MARK, TRUNCATE = b"X", b"T\0\0\0\1\0\0\0\0\7"

texts = st.none() | st.text("aN\\\t\n\r\bé", max_size=5)
rows = st.tuples(texts, texts)
messages = st.one_of(
    st.sampled_from([MARK, TRUNCATE]),
    st.tuples(st.just(b"I"), st.fixed_dictionaries({b"N": rows})),
    st.tuples(st.just(b"D"), st.fixed_dictionaries({b"K": st.tuples(texts, st.none())})),
    st.tuples(
        st.just(b"U"), st.tuples(rows, st.tuples(texts, st.just(UNCHANGED))).map(lambda r: {b"O": r[0], b"N": r[1]})
    ),
)


def cell(value):
    if value is None or value is UNCHANGED:
        return b"n" if value is None else b"u"
    return b"t" + len(value.encode()).to_bytes(4) + value.encode()


def payload(changes, change=lambda value: value):
    def image(kind, row):
        sent = row[1] is not UNCHANGED and kind != b"K"
        return kind + b"\0\2" + cell(change(row[0])) + cell(change(row[1]) if sent else row[1])

    bodies = (
        each if isinstance(each, bytes) else each[0] + b"\0\0\0\7" + b"".join(image(*item) for item in each[1].items())
        for each in changes
    )
    return b"".join(len(body).to_bytes(4) + body for body in bodies)


def alter(value):
    return None if value == "" else f"{value}\t!"


def alter_all(changes):
    return changes.replace(**{name: [alter(value) for value in changes.rows[name].to_pylist()] for name in "ab"})


def copy_lines(table_rows):
    escapes = str.maketrans({"\\": "\\\\", "\t": "\\t", "\n": "\\n", "\r": "\\r"})
    lines = ("\t".join("\\N" if value is None else value.translate(escapes) for value in row) for row in table_rows)
    return "".join(f"{line}\n" for line in lines).encode()


@given(st.lists(messages, max_size=8))
def test_a_step_changes_sent_values_and_nothing_else(changes):
    run = Run(0, Kind.SEGMENT, payload(changes), TABLES)
    assert rewrite_run(run, alter_all, {}).payload == payload(changes, alter)
    assert rewrite_run(run, lambda unchanged: unchanged.rows, {}) == run
    assert count_changes(run.payload) == len(changes) - changes.count(MARK)


@given(st.lists(rows, min_size=1, max_size=8))
def test_copied_rows_keep_their_escapes(table_rows):
    lines = copy_lines(table_rows).replace(b"\b", b"\\b")
    altered = [tuple(map(alter, row)) for row in table_rows]
    assert rewrite_copy(alter_all, RELATION, lines) == copy_lines(altered)


def test_malformed_rows_are_refused():
    body = payload([(b"I", {b"N": ("one", "two")})])[4:]
    for length in range(6, len(body)):
        with pytest.raises(ProtocolError):
            split(length.to_bytes(4) + body[:length], {7: Cells(2)}, Place())
    for lines in (b"a\n", b"a\tb\tc\n", b"a\tb"):
        with pytest.raises(ProtocolError):
            Cells(2).add_copy(lines, COPY, Place())


def test_a_step_after_dispatch_is_refused():
    with pytest.raises(StepError, match="after Dispatch"):
        rewrite_run(Run(0, Kind.PLACEHOLDER), alter_all, {})


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [(pa.binary(), "\\x00ff", "zz"), (pa.int16(), "-32768", "32768"), (pa.date32(), "0001-01-01", "0001-12-31 BC")],
)
def test_one_value_that_does_not_fit_spoils_no_other(kind, good, bad):
    typed = values.parse(pa.array([good, None, bad, good, good]), kind)
    assert values.to_text(typed).to_pylist() == [good, None, None, good, good]
