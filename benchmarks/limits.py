"""Peak memory of `walbeam run` on the direct runner, at the edges of what a publisher can send.

    python -m benchmarks.limits [CASE]... [--streaming MODE]...

Each case is a backlog. One subscription for each streaming mode applies it, and its rows are compared with the source.
"""

from __future__ import annotations

import re
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import click

from benchmarks.results import describe_machine
from tests.support import Database, Pair
from walbeam.demo.servers import Server
from walbeam.options import Streaming

PATIENCE = 900
SETTINGS = {"fsync": "off", "max_wal_size": "16GB", "max_connections": 200, "autovacuum": "off"}
TABLE = "create table t (id int primary key, n bigint, body text)"
TABLES, COLUMNS = 5000, 1600


class Case(NamedTuple):
    schema: list[str]
    load: Callable[[Database], None]
    decoding_memory: str = "64MB"  # the publisher's default; it streams what does not fit


def insert(first: int, count: int) -> str:
    return f"insert into t select i, i, md5(i::text) from generate_series({first}, {first + count - 1}) i"


def open_streams(source: Database) -> None:
    sessions = [source.connect() for _ in range(100)]
    for turn in range(5):
        for number, session in enumerate(sessions):
            session.execute(insert((turn * len(sessions) + number) * 2000, 2000))
    for session in sessions:
        session.commit()
        session.close()


def subtransactions(source: Database) -> None:
    """Every tenth is rolled back."""
    source.sql("""
        do $$ begin for i in 1..100000 loop
            begin
                insert into t values (i, i, md5(i::text));
                assert i % 10 > 0;
            exception when assert_failure then end;
        end loop; end $$""")


def many_tables(source: Database) -> None:
    for change in ("insert into t{} values (1, 1), (2, 2)", "update t{} set n = 3 where id = 1"):
        for first in range(0, TABLES, 100):
            source.sql(";".join(change.format(number) for number in range(first, first + 100)))


def wide_rows(source: Database) -> None:
    values = ", ".join(["i"] * COLUMNS)
    source.each(
        f"insert into t select {values} from generate_series(1, 5000) i",
        "update t set c1 = 0",
        "delete from t where c0 % 2 = 0",
    )


def large_value(source: Database) -> None:
    source.each("insert into t values (1, 1, repeat(md5('x'), 200 * 1024 * 1024 / 32))", "update t set n = 2")


CASES = {
    "600k-rows": Case([TABLE], lambda source: source.each(insert(1, 600_000))),
    "6m-rows": Case([TABLE], lambda source: source.each(insert(1, 6_000_000))),
    "100-streams": Case([TABLE], open_streams, "64kB"),
    "100k-subtransactions": Case([TABLE], subtransactions, "64kB"),
    "5000-tables": Case([f"create table t{n} (id int primary key, n int)" for n in range(TABLES)], many_tables),
    "1600-columns": Case(
        [f"create table t ({', '.join(f'c{n} int' for n in range(COLUMNS))}, primary key (c0))"], wide_rows
    ),
    "200mb-value": Case([TABLE, "alter table t alter body set storage external"], large_value),
}


def peak_megabytes(pid: int) -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


def measure(name: str, modes: tuple[str, ...], publisher: Server, target_server: Server) -> None:
    case = CASES[name]
    with ExitStack() as resources:

        def database(server: Server, label: str) -> Database:
            made = Database(server, label)
            resources.callback(made.drop)
            made.each(*case.schema)
            return made

        source, pairs = database(publisher, "source"), {}
        source.sql(f"alter database source set logical_decoding_work_mem = '{case.decoding_memory}'")
        source.sql("create publication pub for all tables")
        for mode in modes:
            directory = Path(resources.enter_context(tempfile.TemporaryDirectory()))
            pairs[mode] = pair = Pair(source, database(target_server, f"target_{mode}"), directory)
            pair.name = pair.walbeam.env["WALBEAM_NAME"] = f"limits_{mode}"
            pair.walbeam.sync("--no-copy-data", timeout=PATIENCE)
        case.load(source)
        end = source.lsn()
        for mode, pair in pairs.items():
            started, run = time.monotonic(), pair.walbeam.start("--streaming", mode, "--disable-on-error")
            resources.callback(run.kill)
            pair.wait_confirmed(end, timeout=PATIENCE, interval=0.2)
            seconds, megabytes = time.monotonic() - started, peak_megabytes(run.pid)
            run.stop()
            pair.assert_equal()
            click.echo(f"{name:<22}{mode:<10}{megabytes:6.0f} MB{seconds:8.1f} s")


@click.command(help=__doc__)
@click.argument("cases", nargs=-1, type=click.Choice([*CASES]))
@click.option("--streaming", "modes", multiple=True, type=click.Choice([*map(str, Streaming)]), help="[default: all]")
def main(cases: tuple[str, ...], modes: tuple[str, ...]) -> None:
    click.echo(describe_machine())
    with Server(SETTINGS) as publisher, Server(SETTINGS) as target_server:
        for name in cases or CASES:
            measure(name, modes or (*map(str, Streaming),), publisher, target_server)


if __name__ == "__main__":
    main()
