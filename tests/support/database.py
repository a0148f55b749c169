from collections import Counter

import psycopg
from psycopg import sql

from tests.support.waiting import wait_for

_TABLES = """
    select oid::regclass::text from pg_class
    where relkind in ('r', 'p') and not relispartition and relpersistence = 'p'
      and relnamespace::regnamespace::text not in ('pg_catalog', 'information_schema', 'walbeam')
    order by 1"""
_COLUMNS = """
    select attname from pg_attribute where attrelid = %s::regclass and attnum > 0 and not attisdropped
    order by attnum"""


class Database:
    """A new database on a throw-away server, with a superuser's connection that survives the server's restarts."""

    def __init__(self, server, name, options=""):
        self.server = server
        self.name = name
        self.dsn = server.dsn(name)
        self._connections = []
        self._own = None
        with psycopg.connect(server.dsn(), autocommit=True) as admin:
            admin.execute(sql.SQL("create database {} {}").format(sql.Identifier(name), sql.SQL(options)))

    def dsn_with(self, **overrides):
        """The connection string with another user, password, port and so on."""
        return self.server.dsn(**{"dbname": self.name, **overrides})

    def connect(self, autocommit=False, **overrides):
        """A further connection, by default for a transaction that stays open. It is closed after the test."""
        connection = psycopg.connect(self.dsn_with(**overrides), autocommit=autocommit, prepare_threshold=None)
        self._connections.append(connection)
        return connection

    def run(self, query, params=None):
        """Run statements, as one transaction unless they say otherwise, and return a cursor on the last one."""
        cursor = self._connection().execute(query, params)
        while cursor.nextset():
            pass
        return cursor

    def sql(self, query, params=None):
        """Run statements, and return the last one's rows."""
        cursor = self.run(query, params)
        return cursor.fetchall() if cursor.description is not None else []

    def each(self, *queries):
        """Run each query as its own transaction."""
        for query in queries:
            self.sql(query)

    def column(self, query, params=None):
        return [row[0] for row in self.sql(query, params)]

    def value(self, query, params=None):
        """The first value of the first row, or None."""
        return next(iter(self.column(query, params)), None)

    def count(self, table):
        return self.value(f"select count(*) from {table}")

    def lsn(self):
        return self.value("select pg_current_wal_lsn()::text")

    def wait_for(self, query, params=None, **patience):
        """Wait until the query gives a true value, and return it."""
        return wait_for(lambda: self.value(query, params), query, **patience)

    def slots(self):
        return self.column("select slot_name from pg_replication_slots where database = current_database() order by 1")

    def tables(self):
        return self.column(_TABLES)

    def columns(self, table):
        return self.column(_COLUMNS, [table])

    def digest(self, table, columns):
        return self.sql(
            sql.SQL("select count(*), sum(hashtextextended(r, 0)) from ({}) t").format(_texts(table, columns))
        )

    def row_texts(self, table, columns):
        return Counter(self.column(_texts(table, columns)))

    def disconnect(self):
        while self._connections:
            self._connections.pop().close()

    def drop(self):
        """Drop the database with its connections, prepared transactions, subscriptions and slots."""
        if not self.server.running:
            self.server.start()
        self.disconnect()
        for gid in self.column("select gid from pg_prepared_xacts where database = current_database()"):
            self.sql(sql.SQL("rollback prepared {}").format(gid))
        for name in self.column(
            "select subname from pg_subscription join pg_database d on d.oid = subdbid where datname = %s", [self.name]
        ):
            for step in ("alter subscription {} disable", "alter subscription {} set (slot_name = none)"):
                self.sql(sql.SQL(step).format(sql.Identifier(name)))
            self.sql(sql.SQL("drop subscription {}").format(sql.Identifier(name)))
        self.disconnect()
        with psycopg.connect(self.server.dsn(), autocommit=True) as admin:
            admin.execute("select pg_terminate_backend(pid) from pg_stat_activity where datname = %s", [self.name])
            # An inactive slot goes with its database; an active one would make the drop fail.
            active = "select from pg_replication_slots where database = %s and active"
            wait_for(lambda: not admin.execute(active, [self.name]).rowcount, "the slots to be released")
            admin.execute(sql.SQL("drop database {} with (force)").format(sql.Identifier(self.name)))

    def _connection(self):
        if self._own:
            try:
                self._own.execute("")
                return self._own
            except psycopg.OperationalError:
                pass  # the server restarted, or the test ended every backend
        self._own = self.connect(autocommit=True, application_name="pytest")
        return self._own


def _texts(table, columns):
    return sql.SQL("select row({})::text as r from {}").format(
        sql.SQL(", ").join(map(sql.Identifier, columns)), sql.SQL(table)
    )
