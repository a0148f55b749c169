"""Checks that the change log has each of the publisher's changes exactly once, and that it rebuilds the tables."""

from collections import Counter, defaultdict

from tests.support.library import read_log

_COLUMNS = ("id", "tag", "n", "u", "body")
_IDENTITIES = {"composite key": ("tag", "id"), "full with key": _COLUMNS, "no key": _COLUMNS}


def check_change_log(directory, source, history, table):
    """Give the number of logged changes. Those from before a copy's snapshot may be missing, but only as a whole."""
    records, name = read_log(directory, table.name), table.name
    changes = [record for record in records if record["_order"] >= 0]
    assert len({(record["_lsn"], record["_order"]) for record in changes}) == len(changes), f"{name}: logged twice"
    start = max(place for place, record in enumerate(records) if record["_op"] == "snapshot")

    logged = defaultdict(Counter)
    for record in changes:
        logged[record["_xid"]][record["_op"]] += 1
    published = history.changes(name)
    assert list(logged) == [xid for xid in published if xid in logged], f"{name}: not the publisher's commit order"
    for xid, (end_lsn, counts) in published.items():
        if xid in logged or end_lsn > records[start]["_lsn"]:
            assert logged[xid] == counts, f"{name}: transaction {xid} made {counts}, and the log has {logged[xid]}"

    rebuilt = _rebuild(records[start + 1 :], _IDENTITIES.get(table.identity, ("id",)))
    assert rebuilt == Counter(source.sql(f"select {', '.join(_COLUMNS)} from {name}")), f"{name}: rebuilt wrongly"
    return len(changes)


def _rebuild(records, identity):
    rows = defaultdict(list)
    for record in records:
        before = {}
        if record["_op"] in ("update", "delete"):
            alike = rows[tuple((record["_old"] or record)[column] for column in identity)]
            assert alike, f"the log changes a row that it lacks: {record}"
            before = alike.pop()
        if record["_op"] != "delete":
            row = {column: (before if column in record["_unchanged"] else record)[column] for column in _COLUMNS}
            rows[tuple(row[column] for column in identity)].append(row)
    return Counter(tuple(row.values()) for alike in rows.values() for row in alike)
