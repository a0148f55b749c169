"""Random schema changes among changes of rows, on tables of their own in the schema `migrated`."""

import contextlib
import itertools
import random
import threading

import psycopg

SETUP = "create schema migrated; create type migrated.mood as enum ('m0')"
_TABLES = "select oid::regclass::text from pg_class where relnamespace = 'migrated'::regnamespace and relkind = 'r'"
_COLUMNS = "select attname from pg_attribute where attrelid = %s::regclass and attnum > 1 and not attisdropped"
_MOST_TABLES = 4
# Many of these are refused, as when a column has another type. The numbers are weights.
_STATEMENTS = {
    "insert into {table} (id) select generate_series({n} * 2000, {n} * 2000 + {rows})": 8,
    "update {table} set {column} = default where id % 3 = {n} % 3": 6,
    "delete from {table} where id % 5 = {n} % 5": 4,
    "alter table {table} add c{n} int": 2,
    "alter table {table} add c{n} int not null default {n}": 2,
    "alter table {table} add c{n} timestamptz default now()": 1,
    "alter table {table} add c{n} float8 default random()": 0.5,
    "alter table {table} add c{n} migrated.mood default 'm0'": 1,
    "alter table {table} alter {column} set default {n}": 2,
    "alter table {table} alter {column} type bigint using {column} + 1": 0.5,
    "alter table {table} alter {column} drop not null": 1,
    "alter table {table} rename {column} to c{n}": 2,
    "alter table {table} drop {column}": 4,
    "alter table {table} rename to m_{n}": 1,
    "alter table {table} add constraint k{n} check (id >= 0 or {column} is null)": 1,
    "create index i{n} on {table} ({column})": 1,
    "comment on table {table} is '{n}'": 1,
    "alter type migrated.mood add value 'm{n}'": 0.5,
    "truncate {table}": 0.5,
    "drop table {table}": 0.5,
}
_CREATION = "create table migrated.m_{n} (id int primary key, c{n} int); alter publication pub add table migrated.m_{n}"


class Migrations:
    def __init__(self, dsn, seed, publishes_schema):
        self.statements = 0
        self._dsn = dsn
        self._rng = random.Random(seed)
        self._creation = _CREATION.partition(";")[0] if publishes_schema else _CREATION
        self._numbers = itertools.count(1)
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="migrations", daemon=True)

    def start(self):
        self._thread.start()

    def close(self):
        self._stop.set()
        if self._thread.ident:
            self._thread.join()

    def _run(self):
        while not self._stop.wait(0.1):
            with contextlib.suppress(psycopg.OperationalError), psycopg.connect(self._dsn, autocommit=True) as session:
                while not self._stop.wait(0.5):
                    with session.transaction(force_rollback=self._rng.random() < 0.1):
                        for _ in range(self._rng.randint(1, 5)):
                            self._change(session)

    def _change(self, session):
        rng, tables = self._rng, [name for (name,) in session.execute(_TABLES)]
        fields = {"n": next(self._numbers), "rows": rng.choice([3, 3, 30, 1500])}
        if len(tables) < rng.randint(1, _MOST_TABLES):
            statement = self._creation
        else:
            statement = rng.choices([*_STATEMENTS], _STATEMENTS.values())[0]
            fields["table"] = rng.choice(tables)
            fields["column"] = rng.choice([name for (name,) in session.execute(_COLUMNS, [fields["table"]])] or ["-"])
        refusals = (psycopg.ProgrammingError, psycopg.DataError, psycopg.IntegrityError, psycopg.NotSupportedError)
        with contextlib.suppress(*refusals), session.transaction(force_rollback=rng.random() < 0.15):
            session.execute(statement.format(**fields))
            self.statements += 1
