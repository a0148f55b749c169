"""Random tables, and random concurrent transactions on them."""

import contextlib
import itertools
import random
import threading
from dataclasses import dataclass

import psycopg

SESSIONS = 4
HOT_KEYS = 40  # all sessions change these
ZONE = 900  # each session has so many keys for its large statements, which then seldom wait for each other
IDENTITIES = {
    "primary key": "alter table {0} add primary key (id)",
    "composite key": "alter table {0} add primary key (tag, id)",
    "identity index": "create unique index {0}_key on {0} (id); alter table {0} replica identity using index {0}_key",
    "full with key": "alter table {0} add primary key (id), replica identity full",
    "no key": "alter table {0} replica identity full",
}
EXTRAS = {
    "numeric": "{0} / 7.0",
    "jsonb": "jsonb_build_object('v', {0})",
    "int[]": "array[{0}, null]",
    "float8": "{0} / 3.0",
    "bytea": "int4send({0})",
    "text": "nullif(repeat(e'é\\\\\\t', {0} % 4), '')",
}
FRESH = "nextval('fresh')"


@dataclass(frozen=True)
class Table:
    name: str
    identity: str
    extra: str
    unique: bool
    toast: bool
    twins: bool  # rows that are exactly alike

    @classmethod
    def draw(cls, rng, name, two_phase):
        """On the target, a prepared transaction may hold another of several twins than it does on the publisher."""
        identity = rng.choice([*IDENTITIES, "primary key"])
        unique = identity != "no key" and rng.random() < 0.3
        twins = identity == "no key" and not two_phase
        return cls(name, identity, rng.choice([*EXTRAS]), unique, rng.random() < 0.5, twins)

    def definition(self, number_type="int"):
        columns = f"id int not null, tag text not null, n {number_type}, u bigint, extra {self.extra}, body text"
        return f"""
            create table {self.name} ({columns});
            alter table {self.name} alter body set storage external;
            {IDENTITIES[self.identity].format(self.name)};
            {f"create unique index on {self.name} (u)" if self.unique else ""}"""

    def insert(self, first, count, value, shuffled=False):
        keyless, u = self.identity == "no key", "null" if self.twins else FRESH
        values = f"id, 'k' || id % 3, {value % 2}, {u}, {self._extra('id')}, {self._body(0)}"
        keys = f"generate_series({first}, {first + count - 1}) id"
        crowded = f"where (select count(*) from {self.name}) < {SESSIONS * ZONE}" if keyless else ""
        order = "order by md5(id::text)" if shuffled else ""
        return f"insert into {self.name} select {values} from {keys} {crowded} {order} on conflict do nothing"

    def change(self, rng, first, count):
        value = rng.randrange(1_000_000)
        free = f"select ctid from {self.name} where id >= {first} and id < {first + count} for update skip locked"
        rows = f"where ctid = any (array({free} limit {count}))"
        assignments = [f"n = n + {value % 100}", f"n = {value}, extra = {self._extra(value)}"]
        assignments += [f"body = {self._body(value)}", f"u = {FRESH}"]
        if count == 1:  # keys and unique values pass from one row to another
            assignments += [f"id = {value % HOT_KEYS}", f"u = {-(value % 10)}" if self.unique else "n = null"]
        update = f"update {self.name} set {rng.choice(assignments)} {rows}"
        return rng.choices([self.insert(first, count, value), update, f"delete from {self.name} {rows}"], [3, 4, 2])[0]

    def _extra(self, value):
        return EXTRAS[self.extra].format(value)

    def _body(self, value):
        return f"repeat(md5((id + {value})::text), case when {self.toast} and id % 37 < 2 then 80 else 1 end)"


class Session:
    def __init__(self, dsn, number):
        self.connection = psycopg.connect(dsn, autocommit=True, prepare_threshold=None, options="-c lock_timeout=5")
        self.zone = HOT_KEYS + number * ZONE
        self.steps_left = 0
        self.savepoints = 0
        self.large = False


class Load:
    """One thread takes turns among several sessions, so that their transactions overlap."""

    def __init__(self, dsn, tables, seed):
        self._dsn = dsn
        self._tables = tables
        self._rng = random.Random(seed)
        self._sessions = {}
        self._gids = itertools.count()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._work, name="load", daemon=True)
        self._thread.start()

    def close(self):
        """Roll back what is open, and commit what is prepared."""
        if self._stop.is_set():
            return
        assert self._thread.is_alive(), "the load has failed"
        self._stop.set()
        self._thread.join()
        for session in self._sessions.values():
            session.connection.close()
        with contextlib.suppress(psycopg.OperationalError), psycopg.connect(self._dsn, autocommit=True) as connection:
            for gid in self._prepared(connection):
                connection.execute(f"commit prepared '{gid}'")

    def _work(self):
        while not self._stop.wait(0.008):
            number = self._rng.randrange(SESSIONS)
            try:
                if number not in self._sessions:
                    self._sessions[number] = Session(self._dsn, number)
                self._step(self._sessions[number])
            except psycopg.OperationalError:  # the server is down
                if session := self._sessions.pop(number, None):
                    session.connection.close()
                self._stop.wait(0.05)

    def _step(self, session):
        rng, run = self._rng, session.connection.execute
        if not session.steps_left:
            if rng.random() < 0.3:
                for gid in self._prepared(session.connection)[:1]:
                    run(f"{rng.choice(['commit', 'commit', 'rollback'])} prepared '{gid}'")
            session.large = rng.random() < 0.08
            session.steps_left, session.savepoints = rng.randint(2, 14 if session.large else 4), 0
            run("begin")
        session.steps_left -= 1
        draw = rng.random()
        if not session.steps_left:
            prepare = draw > (0.6 if session.large else 0.9)
            run(f"prepare transaction 'g{next(self._gids)}'" if prepare else "rollback" if draw < 0.1 else "commit")
            return
        if draw < 0.3:
            run(f"savepoint s{session.savepoints}")
            session.savepoints += 1
        elif draw < 0.6 and session.savepoints:
            level, undo = rng.randrange(session.savepoints), draw < 0.52
            run(f"{'rollback to' if undo else 'release'} s{level}")
            session.savepoints = level + undo
        self._change(session)

    def _change(self, session):
        rng, run = self._rng, session.connection.execute
        if session.large and rng.random() < 0.6:
            count = rng.randint(100, 600)
            first = session.zone + rng.randrange(ZONE - count)
        else:
            count = rng.choice([1, 1, 1, 3, 10])
            first = rng.randrange(rng.choice([HOT_KEYS, SESSIONS * ZONE]))
        try:
            run(rng.choice(self._tables).change(rng, first, count))
        except (psycopg.errors.LockNotAvailable, psycopg.errors.UniqueViolation):
            run(f"rollback to s{session.savepoints - 1}" if session.savepoints else "rollback and chain")

    @staticmethod
    def _prepared(connection):
        query = "select gid from pg_prepared_xacts where database = current_database() order by prepared"
        return [gid for (gid,) in connection.execute(query)]
