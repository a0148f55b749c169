"""Connections to the two servers: their settings, their time limits and the meaning of their errors."""

from __future__ import annotations

import json
import re
import threading
import time
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any, Literal, TypeVar, cast

import psycopg
from psycopg import pq, sql
from psycopg.abc import PQGen
from psycopg.adapt import Buffer, Dumper, Loader
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from psycopg.rows import TupleRow
from psycopg.types.json import Jsonb
from psycopg.waiting import Ready, Wait

from walbeam.errors import PrerequisiteError, TransientError, WalbeamError
from walbeam.protocol import encodings
from walbeam.protocol.lsn import parse_lsn

Side = Literal["publisher", "target"]
Result = TypeVar("Result")

OLDEST_VERSION = 140000
SILENCE_LIMIT_S = 30.0
# With these, a value and a query mean the same on both sides, whatever the defaults are or a reload makes them.
_SETTINGS = {
    "search_path": "",
    "DateStyle": "ISO",
    "IntervalStyle": "postgres",
    "extra_float_digits": "3",
    "bytea_output": "hex",
    "lc_monetary": "C",
    "xmloption": "content",
    "array_nulls": "on",
    "timezone_abbreviations": "Default",
    "transform_null_equals": "off",
    "quote_all_identifiers": "off",
    "gin_fuzzy_search_limit": "0",
    "enable_partition_pruning": "on",
    "exit_on_error": "off",
    "standard_conforming_strings": "on",
    "row_security": "off",  # an error, instead of rows that are silently hidden
    "default_transaction_isolation": "read committed",
    "default_transaction_deferrable": "off",
    "default_transaction_read_only": "off",  # a way to keep applications from writing to the target
    "client_min_messages": "error",
    "jit": "off",
    "statement_timeout": "0",
    "lock_timeout": "0",
    "idle_in_transaction_session_timeout": "0",
    "idle_session_timeout": "0",
}
# This runs before the search path is emptied.
_USES_GSS = """(
    SELECT encrypted FROM pg_catalog.pg_stat_gssapi WHERE pid OPERATOR(pg_catalog.=) pg_catalog.pg_backend_pid())"""
# A position is confirmed as soon as its commit returns. The target's own level stays, unless it is below that.
_DURABLE = """pg_catalog.set_config(
    'synchronous_commit', pg_catalog.replace(pg_catalog.current_setting('synchronous_commit'), 'off', 'on'), false)"""
_KEEPALIVES = {"keepalives_idle": "20", "keepalives_interval": "5", "keepalives_count": "4"}
_CONNECT_TIMEOUT_S = 10
_PREPARE_AFTER = 10  # executions; preparing takes a round trip, which a start should not wait for
_TEXT_TYPES = (0, "text", "name", "varchar", "bpchar", '"char"')  # 0 stands for all types without a loader
_FREE_TEXT = ("password", "sslpassword", "oauth_client_secret", "options")
# Connection, rollback, resources, operator and system errors; a lock or object in use; a server that is a standby.
_TRANSIENT_STATES = ("08", "40", "53", "57", "58", "55P03", "55006", "25006", "25P03", "25P04")


class UnreachableError(TransientError):
    """No connection could be made."""

    exit_status = 2


class Interrupted(TransientError):
    """Another thread asked this one to stop waiting."""


class _LsnLoader(Loader):
    def load(self, data: Buffer) -> int:
        return parse_lsn(bytes(data).decode())


class _UnconvertedTextLoader(Loader):
    def load(self, data: Buffer) -> str:
        return encodings.decode(bytes(data), encodings.SQL_ASCII)


class _JsonLoader(Loader):
    """psycopg's own takes all JSON for UTF-8."""

    def load(self, data: Buffer) -> Any:
        return json.loads(cast(Connection, self.connection).decode(bytes(data)))


class _JsonbDumper(Dumper):
    """In the connection's encoding, and without Unicode escapes, which a database in SQL_ASCII refuses."""

    oid = psycopg.postgres.types["jsonb"].oid

    def dump(self, value: Jsonb) -> bytes:
        return cast(Connection, self.connection).encode(json.dumps(value.obj, ensure_ascii=False))


class Connection(psycopg.Connection[TupleRow]):
    """In autocommit mode, with `$1` placeholders. A `pg_lsn` is read as an int. No wait on it has to be endless."""

    side: Side = "target"
    is_encrypted = False
    encoding = encodings.UTF8
    settings: Mapping[str, str] = MappingProxyType({})  # those that walbeam has made
    patience_s: float | None = None
    stop: threading.Event | None = None
    waiting_since: float | None = None

    def wait(self, gen: PQGen[Result], *args: Any, **kwargs: Any) -> Result:
        self.waiting_since = time.monotonic()
        try:
            return super().wait(self._bounded(gen, self.waiting_since), *args, **kwargs)
        finally:
            self.waiting_since = None

    def _bounded(self, gen: PQGen[Result], since: float) -> PQGen[Result]:
        try:
            wanted = next(gen)
            while True:
                ready = yield wanted
                if self.stop and self.stop.is_set():
                    self.pgconn.finish()
                    raise Interrupted("stopped")
                if not ready and self.patience_s and time.monotonic() - since > self.patience_s:
                    self.pgconn.finish()
                    raise TransientError(f"The {self.side} did not answer for {self.patience_s:.0f} s.")
                wanted = gen.send(ready)
        except StopIteration as end:
            result: Result = end.value
            return result

    def flush(self) -> None:
        """Send what libpq has buffered. During a COPY it would otherwise buffer without limit."""

        def flushed() -> PQGen[None]:
            while self.pgconn.flush():
                if (yield Wait.RW) & Ready.R:
                    self.pgconn.consume_input()

        self.wait(flushed())

    @property
    def server_encoding(self) -> str:
        return (self.pgconn.parameter_status(b"server_encoding") or b"").decode()

    def use_encoding(self, encoding: str) -> None:
        """For a connection that carries rows. See `encodings.wire_encoding`."""
        if encoding != self.encoding:
            # psycopg knows no EUC_TW, and gives bytes under SQL_ASCII. Either way the server converts nothing.
            self.configure({"client_encoding": encodings.SQL_ASCII if encoding == encodings.EUC_TW else encoding})
            self.encoding = encoding
            for kind in ("json", "jsonb"):
                self.adapters.register_loader(kind, _JsonLoader)
            for name in _TEXT_TYPES if encoding in (encodings.SQL_ASCII, encodings.EUC_TW) else ():
                self.adapters.register_loader(name, _UnconvertedTextLoader)

    def encode(self, query: str) -> bytes:
        return encodings.encode(query, self.encoding)

    def decode(self, data: bytes) -> str:
        return encodings.decode(data, self.encoding, "replace")

    def storable(self, message: str) -> str:
        """The message with escapes for the characters that this database cannot hold."""
        return encodings.decode(
            encodings.encode(message, self.server_encoding, "backslashreplace"), self.server_encoding
        )

    def rows(self, query: str, *parameters: Any) -> list[Any]:
        return self.execute(self.encode(query), parameters or None).fetchall()

    def value(self, query: str, *parameters: Any) -> Any:
        """The first value of the first row, or None."""
        row = self.execute(self.encode(query), parameters or None).fetchone()
        return row[0] if row else None

    def run(self, query: str, *parameters: Any) -> int:
        """Give the number of rows affected."""
        return self.execute(self.encode(query), parameters or None).rowcount

    def configure(self, settings: dict[str, str]) -> None:
        self.run(f"SELECT {_set_all(settings)}")
        self.settings = {**self.settings, **settings}

    def restoring_sql(self) -> str:
        """Undoes what code on the server, such as a trigger, has done to walbeam's settings."""
        return f"SELECT {_set_all(self.settings)}"


def _set_all(settings: Mapping[str, str]) -> str:
    return ", ".join(
        f"pg_catalog.set_config({literal(name)}, {literal(value)}, false)" for name, value in settings.items()
    )


def quote(*names: str) -> str:
    return sql.Identifier(*names).as_string()


def literal(value: object) -> str:
    return sql.Literal(value).as_string()


def parse_dsn(dsn: str, side: Side) -> dict[str, Any]:
    """libpq's own complaints quote the string, and with it the password, so they are never passed on."""
    flag = "--source" if side == "publisher" else "--target"
    problem = PrerequisiteError(
        f"{flag} is not a valid connection string. Write it like 'host=db1 dbname=shop user=me' or "
        "postgresql://me@db1/shop. In a URL, percent-encode special characters in the password."
    )
    try:
        parameters = conninfo_to_dict(dsn.strip())
    except (psycopg.ProgrammingError, UnicodeError):
        raise problem from None
    # libpq accepts these, with a piece of the password in a value that errors would quote.
    shown = {name: str(value) for name, value in parameters.items() if name not in _FREE_TEXT}
    stray = any(re.search(r"(?i)(password|pwd)\s*=|://.*@", value) for value in shown.values())
    split_url = re.match(r"\s*postgres(ql)?://([^@/]*@[^?]*@|[^@/]*:[^@/]*/[^?]*@)", dsn)
    if not dsn.strip() or stray or split_url or not re.fullmatch(r"[\d,\s]*", shown.get("port", "")):
        raise problem
    return parameters


def _resolved(parameters: dict[str, Any], names: Iterable[str]) -> dict[str, str]:
    """The values that libpq would use, from the string, the service file and the environment.

    It fills in its options before it checks them, so with one that is invalid it stops short of connecting.
    """
    attempt = pq.PGconn.connect_start(make_conninfo(**parameters | {"target_session_attrs": "invalid"}).encode())
    values = {option.keyword.decode(): option.val for option in attempt.info}
    attempt.finish()
    return {name: value.decode() for name in names if (value := values[name])}


def connect(
    dsn: str,
    side: Side,
    purpose: str,
    *,
    replication: bool = False,
    patience_s: float | None = None,
    stop: threading.Event | None = None,
) -> Connection:
    """`patience_s` limits each wait for an answer, and `stop` ends any wait. Both leave the connection closed."""
    given = parse_dsn(dsn, side)
    timeout = int(min(patience_s or _CONNECT_TIMEOUT_S, _CONNECT_TIMEOUT_S))
    defaults = {**_KEEPALIVES, "connect_timeout": timeout, "fallback_application_name": f"walbeam {purpose}"}
    # psycopg looks up the host and times the attempt itself, and knows nothing of service files.
    parameters: dict[str, Any] = defaults | _resolved(given, [*defaults, "host", "hostaddr", "port"]) | given
    parameters.update(client_encoding="UTF8", replication="database" if replication else "false")
    try:
        connection = Connection.connect(
            autocommit=True,
            prepare_threshold=None if replication else _PREPARE_AFTER,
            cursor_factory=psycopg.RawCursor,
            **parameters,
        )
    except psycopg.Error as error:
        raise UnreachableError(
            f"Cannot connect to the {side}: {describe(error)}. Check that it is up, and the connection string."
        ) from None
    connection.side, connection.patience_s, connection.stop = side, patience_s, stop
    connection.adapters.register_dumper(Jsonb, _JsonbDumper)
    connection.adapters.register_loader("pg_lsn", _LsnLoader)
    version = connection.info.server_version
    if version < OLDEST_VERSION:
        connection.close()
        raise PrerequisiteError(f"The {side} runs PostgreSQL {version // 10000}. walbeam needs 14 or later.")
    settings = _SETTINGS | ({"transaction_timeout": "0"} if version >= 170000 else {})
    # A pooler gives its clients a made-up process id. Behind one, this sets nothing and gives no row.
    is_direct = f"pg_catalog.pg_backend_pid() OPERATOR(pg_catalog.=) {connection.info.backend_pid:d}"
    particular = _USES_GSS if side == "publisher" else f"false, {_DURABLE}"
    answers = connection.rows(f"SELECT {particular}, {_set_all(settings)} WHERE {is_direct}")
    if not answers:
        connection.close()
        raise PrerequisiteError(
            f"The {side} is reached through a connection pooler, such as PgBouncer. walbeam changes its sessions' "
            "settings, which the pooler would pass on to the application. Connect to the server itself."
        )
    durability = {"synchronous_commit": answers[0][1]} if side == "target" else {}
    connection.settings = {**settings, **durability, "client_encoding": encodings.UTF8}
    connection.is_encrypted = connection.pgconn.ssl_in_use or bool(answers[0][0])
    return connection


def is_transient(error: BaseException) -> bool:
    if isinstance(error, psycopg.Error):
        if error.diag.source_function == "CheckTableNotInUse":  # by the transaction itself, so each attempt would fail
            return False
        if error.sqlstate:
            return error.sqlstate.startswith(_TRANSIENT_STATES)
        return isinstance(error, psycopg.OperationalError | psycopg.InterfaceError)
    return isinstance(error, TransientError)


def describe(error: BaseException) -> str:
    """One line for a person."""
    if isinstance(error, WalbeamError):
        return str(error)
    if isinstance(error, psycopg.Error) and error.diag.message_primary:
        detail = error.diag.message_detail
        return error.diag.message_primary + (f" ({detail[:500].rstrip('.')})" if detail else "")
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return " ".join(lines[0].removeprefix("connection failed: ").split()).rstrip(".")
