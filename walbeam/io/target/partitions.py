"""Cuts a set of changes to a partitioned table into portions, each of which locks only the partitions that it changes.

A portion's statement names the distinct values that its rows have in the partition columns, so the planner can leave
out all other partitions. It weighs each value once for each partition that is left, so a portion has few values, and
neighbouring ones.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from walbeam.io.target.mapping import Mapping
from walbeam.io.target.search import is_array
from walbeam.io.target.statements import SetForm
from walbeam.protocol.arrays import binary_array, elements, text_array

_VALUES_PER_PORTION = 500
_VALUES_PER_SCAN = 10_000  # where no index finds the rows, each portion reads its partitions whole
_VALUES_TO_FILL = 8  # with this many values for each hash partition, all of them are changed anyway
_FLAG_TEXTS = {b"\0": b"f", b"\1": b"t"}


class Portion(NamedTuple):
    form: SetForm
    parameters: list[bytes]
    binary: bool
    rows: int


def portions(mapping: Mapping, form: SetForm, arrays: list[bytes], rows: int) -> Iterator[Portion]:
    key = mapping.table.key
    routing: dict[int, list[bytes | None]] = {}
    for place in dict.fromkeys(lookup.column for lookup in mapping.pruning):
        values = elements(arrays[key.index(place)])
        fills_all = place in mapping.hashed and len(set(values)) >= _VALUES_TO_FILL * len(mapping.target.family)
        if not fills_all and not is_array(mapping.columns[place]):
            routing[place] = values
    if not routing:
        yield Portion(form, arrays, True, rows)
        return
    form = form._replace(pruning=tuple(routing))
    groups = defaultdict(list)
    for row, route in enumerate(zip(*routing.values(), strict=True)):
        groups[route].append(row)
    # A row that moves could be found again by a later portion.
    moves = any(
        arrays[key.index(place)] != arrays[len(key) + form.columns.index(place)]
        for place in routing.keys() & form.columns
    )
    size = len(groups) if moves else _VALUES_PER_PORTION if mapping.indexed else _VALUES_PER_SCAN
    binary, is_whole = mapping.table.binary, len(groups) <= size
    # By length and then by bytes, integers and times are in order in either format.
    routes = list(groups) if is_whole else sorted(groups, key=lambda route: [(len(v or b""), v or b"") for v in route])
    columns = [] if binary and is_whole else [elements(array) for array in arrays]
    for at in range(len(key) + len(form.columns), len(key) + len(form.columns) + len(form.partial)):
        if not binary:
            columns[at] = [_FLAG_TEXTS[flag or b""] for flag in columns[at]]
    types = [int.from_bytes(array[8:12]) for array in arrays] + [mapping.columns[place].type_oid for place in routing]
    for start in range(0, len(routes), size):
        taken = routes[start : start + size]
        chosen = sorted(row for route in taken for row in groups[route])
        lists = [[column[row] for row in chosen] for column in columns]
        lists += [list(set(values)) for values in zip(*taken, strict=True)]
        # The planner prunes by constants only, so text values cannot be cast in SQL: the parameters go as text.
        pairs = zip(types[-len(lists) :], lists, strict=True)
        made = [binary_array(element, values) if binary else text_array(values) for element, values in pairs]
        yield Portion(form, made if columns else arrays + made, binary, len(chosen))
