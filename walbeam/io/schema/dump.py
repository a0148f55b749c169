"""Runs pg_dump, and reads the table of contents of its archive.

The archive is read here because pg_restore gives only one script, and each object's SQL is needed on its own.
"""

from __future__ import annotations

import io
import os
import re
import shutil
import subprocess
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from psycopg.conninfo import make_conninfo

from walbeam.errors import PrerequisiteError, TransientError
from walbeam.io.postgres.catalog import TableName
from walbeam.io.postgres.connections import Connection, Interrupted, parse_dsn, quote

_POST_DATA = 4
_FORMATS = ((1, 14), (1, 15), (1, 16))  # those of pg_dump 12 to 18
_NAMES_IN_A_PATTERN = 200
_OPTIONS = (
    *("--format=custom", "--schema-only", "--encoding=UTF8", "--no-password", "--lock-wait-timeout=3000"),
    *("--no-publications", "--no-subscriptions", "--exclude-schema=walbeam", "--exclude-schema=walbeam_ddl"),
    "--quote-all-identifiers",  # a newer target has more keywords
)
_LASTING_FAILURE = re.compile("permission denied|version mismatch|invalid connection option")
# How `IN (...)` on a varchar is printed. Read back, the cast would move to each value. Without it, the parser adds it
# again where it was, so that both sides have the same definition.
_VARCHAR = r"'(?:[^']|'')*+'::character varying"
_VARCHAR_LIST = re.compile(rf'(::"text" (?:= ANY|<> ALL) \()\((ARRAY\[{_VARCHAR}(?:, {_VARCHAR})*+\])\)::"text"\[\]')
_WITH_EXPRESSIONS = ("TABLE", "DOMAIN", "VIEW", "MATERIALIZED VIEW", "INDEX", "CHECK CONSTRAINT", "POLICY", "TRIGGER")
_WHERE = "Put its directory on PATH, or name it in WALBEAM_PG_BIN."

Address = tuple[int, int]  # the OIDs of a catalog and of a row in it


class Entry(NamedTuple):
    number: int
    address: Address  # its catalog is 0 for a statement that makes no object, such as a comment
    kind: str
    schema: str
    name: str
    sql: str
    after_data: bool
    tablespace: str
    access_method: str
    requires: tuple[int, ...]  # numbers of other entries


def _program() -> str | None:
    return shutil.which("pg_dump", path=os.environ.get("WALBEAM_PG_BIN"))


def pg_dump_problems(source: Connection) -> Iterator[str]:
    program, needed = _program(), source.info.server_version // 10000
    banner = subprocess.run([program, "--version"], capture_output=True, text=True).stdout if program else ""
    version = re.search(r"\(PostgreSQL\) (\d+)", banner)
    if not version or int(version[1]) < needed:
        found = f"{program} is version {version[1]}" if version else "none was found"
        yield f"--copy-schema needs pg_dump {needed} or later, like the publisher, but {found}. {_WHERE}"


def dump_schema(dsn: str, snapshot: str, without: Iterable[TableName], stop: threading.Event) -> list[Entry]:
    """The entries come in an order that works. Tables that are left out need no privilege, and are not locked."""
    parameters, environment = parse_dsn(dsn, "publisher"), {**os.environ, "LC_MESSAGES": "C", "LANGUAGE": "C"}
    if password := parameters.pop("password", None):
        environment["PGPASSWORD"] = password
    if secret := next((name for name in parameters if re.search("password|secret|scram_", name)), None):
        raise PrerequisiteError(f"pg_dump would show {secret} on its command line. Move it to a libpq service file.")
    command = [_program() or "pg_dump", *_OPTIONS, f"--snapshot={snapshot}", f"--dbname={make_conninfo(**parameters)}"]
    command += [f"--exclude-table={pattern}" for pattern in _patterns(without)]
    environment["PGCLIENTENCODING"] = "UTF8"  # of the patterns
    pipe = subprocess.PIPE
    if not _program():
        raise PrerequisiteError(f"--copy-schema needs pg_dump, but none was found. {_WHERE}")
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, env=environment) as process:
        while not stop.is_set():
            with suppress(subprocess.TimeoutExpired):
                archive, complaints = process.communicate(timeout=0.2)
                if process.returncode:
                    raise _failure(complaints.decode(errors="replace"))
                return read_archive(archive)
        process.kill()
    raise Interrupted("stopped")


def _failure(complaints: str) -> PrerequisiteError | TransientError:
    cause = next((line for line in complaints.splitlines() if "error:" in line), "pg_dump was ended")
    if "statement timeout" in cause:
        return TransientError("pg_dump found a table locked on the publisher")
    return (PrerequisiteError if _LASTING_FAILURE.search(cause) else TransientError)(" ".join(cause.split()))


def _patterns(tables: Iterable[TableName]) -> Iterator[str]:
    """Each pattern costs pg_dump a query, so one names many tables."""
    by_schema = defaultdict(list)
    for table in tables:
        by_schema[table.schema].append(quote(table.name))
    for schema, names in by_schema.items():
        for start in range(0, len(names), _NAMES_IN_A_PATTERN):
            yield f"{quote(schema)}.({'|'.join(names[start : start + _NAMES_IN_A_PATTERN])})"


def read_archive(archive: bytes) -> list[Entry]:
    """Follows ReadHead and ReadToc in PostgreSQL's pg_backup_archiver.c."""
    stream = io.BytesIO(archive)
    head = stream.read(11)
    version = tuple(head[5:7])
    if not head.startswith(b"PGDMP") or version not in _FORMATS:
        raise PrerequisiteError(f"walbeam cannot read this pg_dump's archives. Use one of version 14 to 18. {_WHERE}")
    integer_size, offset_size = head[8:10]

    def integer() -> int:
        sign = -1 if stream.read(1)[0] else 1
        return sign * int.from_bytes(stream.read(integer_size), "little")

    def text() -> str:
        return stream.read(max(0, integer())).decode(errors="replace")

    def entry() -> Entry:
        number, _has_data, address = integer(), integer(), (int(text()), int(text()))
        name, kind, section, sql = text(), text(), integer(), text()
        sql = _VARCHAR_LIST.sub(r"\1\2", sql) if kind in _WITH_EXPRESSIONS else sql
        _drop, _copy, schema, tablespace, access_method = (text() for _ in range(5))
        if version >= (1, 16):
            integer()  # the kind of relation
        _owner, _with_oids = text(), text()
        requires = tuple(map(int, iter(text, "")))
        stream.read(1 + offset_size)
        return Entry(
            number, address, kind, schema, name, sql, section == _POST_DATA, tablespace, access_method, requires
        )

    stream.read(1 if version >= (1, 15) else 1 + integer_size)  # the compression
    stream.read(7 * (1 + integer_size))  # the time
    _database, _server_version, _own_version = text(), text(), text()
    return [entry() for _ in range(integer())]
