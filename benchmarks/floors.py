"""How fast each server can do its share of a workload when nothing else has to be done."""

from __future__ import annotations

import time
from pathlib import Path

from benchmarks.bench import KEPT_SLOT, NAME, Bench
from benchmarks.model import Figures, Method
from tests.support import Database

_DECODE = f"""
    set local work_mem = '2GB';
    select count(*) from pg_logical_slot_peek_binary_changes('{KEPT_SLOT}', null, null,
        'proto_version', '4', 'publication_names', '{NAME}', 'binary', 'true', 'streaming', 'parallel')"""
_KEY = """
    select attname from pg_index join pg_attribute on attrelid = indrelid and attnum = any(indkey)
    where indrelid = %s::regclass and indisprimary"""


def measure_floors(bench: Bench, target: Database) -> Figures:
    """Time the publisher's decoding (or COPY TO), and the load's net effect as one transaction on the target."""
    files = {table: bench.publisher.directory / f"{table}.final" for table in bench.source.tables()}
    export = "".join(f"copy {table} to '{file}' binary;" for table, file in files.items())
    read = _timed(bench.source, export)
    if bench.workload.method is Method.BACKLOG:
        read = _timed(bench.source, _DECODE)
    statements = [statement for table, file in files.items() for statement in _net_effect(target, table, file)]
    write = _timed(target, ";".join(["set local work_mem = '256MB'", *statements]))
    bench.compare(target)
    for table in files:
        for file in bench.publisher.directory.glob(f"{table}.*"):
            file.unlink()
    return {"read": read, "write": write}


def _timed(database: Database, statements: str) -> float:
    start = time.perf_counter()
    database.sql(statements)
    return time.perf_counter() - start


def _net_effect(target: Database, table: str, final: Path) -> list[str]:
    """Sort the table's final rows into files of gone, changed and new rows. Return the statements that apply them."""
    if not target.sql(f"select from {table} limit 1"):
        return [f"copy {table} from '{final}' binary"]
    columns = target.columns(table)
    key = target.column(_KEY, [table]) or columns
    same = " and ".join(f"t.{column} = s.{column}" for column in key)
    assignments = ", ".join(f"{column} = s.{column}" for column in columns if column not in key)
    stage = f"{table}_stage"
    target.sql(f"create temp table {stage} (like {table}); copy {stage} from '{final}' binary; analyze {stage}")

    def export(kind: str, query: str) -> str | None:
        file = final.with_suffix(f".{kind}")
        rows = target.run(f"set local work_mem = '256MB'; copy ({query}) to '{file}' binary").rowcount
        return f"from '{file}' binary" if rows else None

    statements = []
    if gone := export("gone", f"select t.* from {table} t where not exists (select from {stage} s where {same})"):
        statements += [
            f"copy {stage} {gone}",
            f"delete from {table} t using {stage} s where {same}",
            f"truncate {stage}",
        ]
    if changed := export("changed", f"select s.* from {stage} s join {table} t on {same} where t is distinct from s"):
        statements += [f"copy {stage} {changed}", f"update {table} t set {assignments} from {stage} s where {same}"]
    if new := export("new", f"select s.* from {stage} s where not exists (select from {table} t where {same})"):
        statements.append(f"copy {table} {new}")
    target.sql(f"drop table {stage}; create temp table {stage} (like {table})")
    return statements
