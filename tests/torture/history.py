"""Checks that the target shows only states that the publisher had at a commit, and in the publisher's order.

A state is the sum of each table's row hashes. On the publisher, triggers note in a table that walbeam does not get what
each statement adds to those sums, and a slot of its own gives the order of the commits. A reader samples the target.
"""

import contextlib
import functools
import threading
from collections import Counter, defaultdict

import psycopg

_SUM = "(select coalesce(sum(hashtextextended(r::text, 0)), 0) from {} r)"
_EFFECTS = f"""
    create table effects (xid bigint default pg_current_xact_id()::text::bigint, name text, delta numeric,
        operation text, changes int);
    create publication effects for table effects;
    create function note() returns trigger language plpgsql as $$
    declare delta numeric := 0; changes int;
    begin
        if tg_op <> 'DELETE' then delta := delta + {_SUM.format("added")}; end if;
        if tg_op <> 'INSERT' then delta := delta - {_SUM.format("removed")}; end if;
        if tg_op = 'DELETE' then changes := count(*) from removed; else changes := count(*) from added; end if;
        insert into effects (name, delta, operation, changes) values (tg_table_name, delta, lower(tg_op), changes);
        return null;
    end $$"""
_TRANSITIONS = {
    "insert": "new table added",
    "update": "new table added old table removed",
    "delete": "old table removed",
}
_COMMITS = """
    select xid::text::bigint, (lsn - '0/0')::int8
    from pg_logical_slot_peek_binary_changes(
        'history', null, null, 'proto_version', '1', 'publication_names', 'effects')
    where get_byte(data, 0) = ascii('C') order by lsn"""
_READY = "exists (select from walbeam.tables where table_name = '{}' and state = 'ready')"


class History:
    """Make it while the tables are empty."""

    def __init__(self, pair, names):
        self.seen = []  # with None for a table that is not ready
        self._pair = pair
        self._names = names
        pair.source.sql(_EFFECTS)
        for name in names:
            for event, tables in _TRANSITIONS.items():
                pair.source.sql(
                    f"create trigger on_{event} after {event} on {name} referencing {tables} execute function note()"
                )
        pair.source.sql("select pg_create_logical_replication_slot('history', 'pgoutput')")
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="reader", daemon=True)
        self._thread.start()

    def close(self):
        self._stop.set()
        self._thread.join()

    def check(self):
        """Give the number of the publisher's commits."""
        seen, states, at = self.seen.copy(), self._published_states(), 0
        for number, sample in enumerate(seen):
            found = next((place for place in range(at, len(states)) if _fits(sample, states[place])), None)
            if found is None:
                went_back = any(_fits(sample, state) for state in states[:at])
                problem = "went back to an earlier state" if went_back else "showed a state the publisher never had"
                raise AssertionError(f"The target {problem}: sample {number}, after commit {at} of {len(states) - 1}.")
            at = found
        return len(states) - 1

    def changes(self, name):
        """For each transaction that changed the table, in commit order: its end, and its count of each operation."""
        counts = defaultdict(Counter)
        query = "select xid, operation, sum(changes) from effects where name = %s and changes > 0 group by 1, 2"
        for xid, operation, count in self._pair.source.sql(query, [name]):
            counts[xid][operation] = count
        return {xid: (end_lsn, counts[xid]) for xid, end_lsn in self._commits if xid in counts}

    @functools.cached_property
    def _commits(self):
        """Ask only once the load has ended."""
        return self._pair.source.sql(_COMMITS)

    def _published_states(self):
        source, deltas = self._pair.source, defaultdict(int)
        for xid, name, delta in source.sql("select xid, name, sum(delta) from effects group by 1, 2"):
            deltas[xid, name] = int(delta)
        states = [(0,) * len(self._names)]
        for xid, _ in self._commits:
            states.append(tuple(total + deltas[xid, name] for total, name in zip(states[-1], self._names, strict=True)))
        return states

    def _watch(self):
        sums = (f"case when {_READY.format(name)} then {_SUM.format(name)} end" for name in self._names)
        query = "select " + ", ".join(sums)
        absent = (psycopg.OperationalError, psycopg.errors.UndefinedTable)
        while not self._stop.wait(0.05):
            with contextlib.suppress(*absent), psycopg.connect(self._pair.target.dsn, autocommit=True) as connection:
                while not self._stop.wait(0.025):
                    row = connection.execute(query, prepare=False).fetchone()
                    sample = tuple(None if total is None else int(total) for total in row)
                    if sample not in self.seen[-1:] and any(total is not None for total in sample):
                        self.seen.append(sample)


def _fits(sample, state):
    return all(ours in (None, theirs) for ours, theirs in zip(sample, state, strict=True))
