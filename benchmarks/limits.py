"""Peak memory of `walbeam run` on the direct runner, at the edges of what a publisher can send.

    python -m benchmarks.limits [CASE]... [--streaming MODE]... [--with change-log|step|nothing]... [--copy] [--scale N]

Each case is a backlog, or with --copy the tables that it leaves. One subscription for each streaming mode and each
--with takes it, and its rows are compared with the source.
"""

from __future__ import annotations

import itertools
import re
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import click

from benchmarks.results import describe_machine
from tests.support import Database, Pair
from tests.support.command import Running
from walbeam.demo.servers import Server
from walbeam.options import Streaming

PATIENCE = 900
SETTINGS = {"fsync": "off", "max_wal_size": "16GB", "max_connections": 200, "autovacuum": "off"}
TABLE = "create table t (id int primary key, n bigint, body text)"
EXTERNAL = "alter table t alter body set storage external"
EXTRAS = ("nothing", "change-log", "step")
WITH_STEP = (sys.executable, str(Path(__file__).with_name("limits_step.py")))


class Case(NamedTuple):
    schema: list[str]
    load: Callable[[Database], None]
    decoding_memory: str = "64MB"  # the publisher's default; it streams what does not fit


def insert(first: int, count: int) -> str:
    return f"insert into t select i, i, md5(i::text) from generate_series({first}, {first + count - 1}) i"


def with_columns(count: int, name: str = "t") -> str:
    return f"create table {name} ({', '.join(f'c{n} int' for n in range(count))}, primary key (c0))"


def one_transaction(rows: int) -> Case:
    return Case([TABLE], lambda source: source.each(insert(1, rows)))


def open_streams(rows: int) -> Case:
    """100 transactions, each with so many rows."""

    def load(source: Database) -> None:
        sessions = [source.connect() for _ in range(100)]
        for turn in range(rows // 2000):
            for number, session in enumerate(sessions):
                session.execute(insert((turn * len(sessions) + number) * 2000, 2000))
        for session in sessions:
            session.commit()
            session.close()

    return Case([TABLE], load, "64kB")


def subtransactions(count: int, undo_every: int) -> str:
    return f"""
        do $$ begin for i in 1..{count} loop
            begin
                insert into t values (i, i, md5(i::text));
                assert i % {undo_every} > 0;
            exception when assert_failure then end;
        end loop; end $$"""


def many_rollbacks(count: int) -> Case:
    return Case([TABLE], lambda source: source.each(subtransactions(count, 10)), "64kB")


def one_rollback(count: int) -> Case:
    """The last subtransaction is so large that the publisher streams part of it before it learns of the rollback."""
    large = "insert into t select -i, i, repeat('x', 900) from generate_series(1, 150000) i"
    script = f"begin; {subtransactions(count, count + 1)}; savepoint s; {large}; rollback to s; commit"
    return Case([TABLE], lambda source: source.each(script))


def many_tables(count: int, rows: int = 2) -> Case:
    def load(source: Database) -> None:
        fill = f"insert into t{{}} select i, i, repeat(md5(i::text), 30) from generate_series(1, {rows}) i"
        for change in (fill, "update t{} set n = 3 where id = 1"):
            for first in range(0, count, 100):
                source.sql(";".join(change.format(number) for number in range(first, first + 100)))

    return Case([TABLE.replace(" t ", f" t{number} ") for number in range(count)], load)


def wide_rows(rows: int, columns: int = 1600) -> Case:
    fill = f"insert into t select {', '.join(['i'] * columns)} from generate_series(1, {rows}) i"
    changes = fill, "update t set c1 = 0", "delete from t where c0 % 2 = 0"
    return Case([with_columns(columns)], lambda source: source.each(*changes))


def mostly_null(rows: int, columns: int = 300) -> Case:
    """Beside its key a row has one value. Each column has one now and then, so none is NULL throughout."""
    values = ", ".join(f"case when i % {columns} = {n} then i end" for n in range(1, columns))
    fills = [
        f"insert into t select i, {values} from generate_series({first}, {min(rows, first + 1000) - 1}) i"
        for first in range(0, rows, 1000)
    ]
    return Case([with_columns(columns)], lambda source: source.each(*fills))


def large_value(megabytes: int, random: bool = False) -> Case:
    count = (megabytes << 20) // 32
    value = f"(select string_agg(md5(i::text), '') from generate_series(1, {count}) i)"
    fill = f"insert into t values (1, 1, {value if random else f'repeat(md5(1::text), {count})'})"
    return Case([TABLE, EXTERNAL], lambda source: source.each(fill, "update t set n = 2"))


# Each takes the scale.
CASES: dict[str, Callable[[int], Case]] = {
    "600k-rows": lambda scale: one_transaction(600_000 * scale),
    "6m-rows": lambda scale: one_transaction(6_000_000 * scale),
    "100-streams": lambda scale: open_streams(10_000 * scale),
    "100k-subtransactions": lambda scale: many_rollbacks(100_000 * scale),
    "2m-subtransactions": lambda scale: one_rollback(2_000_000 * scale),
    "5000-tables": lambda scale: many_tables(5000 * scale),
    "1000-busy-tables": lambda scale: many_tables(1000, 120 * scale),
    "1600-columns": lambda scale: wide_rows(5000 * scale),
    "mostly-null": lambda scale: mostly_null(150_000 * scale),
    "100mb-value": lambda scale: large_value(100 * scale, random=True),
    "200mb-value": lambda scale: large_value(200 * scale),
}


def peak_megabytes(pid: int) -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


def start(pair: Pair, mode: str, extra: str, *options: str) -> Running:
    options += ("--streaming", mode)
    if extra == "step":
        return pair.walbeam.spawn(*options, program=WITH_STEP)
    log = ("--change-log", "log") if extra == "change-log" else ()
    return pair.walbeam.start("--until", "now", *options, *log)


def peak_until_end(run: Running) -> float:
    """The last reading before the process ends, which is after it has written its change log."""
    peak, deadline = 0.0, time.monotonic() + PATIENCE
    while run.alive and time.monotonic() < deadline:
        with suppress(IndexError):  # it has just ended
            peak = peak_megabytes(run.pid)
        time.sleep(0.01)
    run.wait(timeout=0)
    return peak


def measure(name: str, case: Case, ways: list[tuple[str, str]], copy: bool, publisher: Server, target: Server) -> None:
    """Each way is a streaming mode and one of EXTRAS."""
    with ExitStack() as resources:

        def database(server: Server, label: str) -> Database:
            made = Database(server, label)
            resources.callback(made.drop)
            made.each(*case.schema)
            return made

        source, pairs = database(publisher, "source"), {}
        source.sql(f"alter database source set logical_decoding_work_mem = '{case.decoding_memory}'")
        source.sql("create publication pub for all tables")
        for number, way in enumerate(ways):
            directory = Path(resources.enter_context(tempfile.TemporaryDirectory()))
            pairs[way] = pair = Pair(source, database(target, f"target_{number}"), directory)
            pair.name = pair.walbeam.env["WALBEAM_NAME"] = f"limits_{number}"
            if not copy:
                start(pair, *way, "--no-copy-data").wait(timeout=PATIENCE)
        case.load(source)
        for (mode, extra), pair in pairs.items():
            started, run = time.monotonic(), start(pair, mode, extra)
            resources.callback(run.kill)
            megabytes, seconds = peak_until_end(run), time.monotonic() - started
            pair.assert_equal()
            click.echo(f"{name:<22}{'copy' if copy else mode:<10}{extra:<12}{megabytes:6.0f} MB{seconds:8.1f} s")


@click.command(help=__doc__)
@click.argument("cases", nargs=-1, type=click.Choice([*CASES]))
@click.option("--streaming", "modes", multiple=True, type=click.Choice([*map(str, Streaming)]), help="[default: all]")
@click.option("--with", "extras", multiple=True, type=click.Choice(EXTRAS), default=EXTRAS[:1], show_default=True)
@click.option("--copy", is_flag=True, help="Subscribe after the load, so that the rows come in the copy.")
@click.option("--scale", default=1, help="Make each case so many times as large.")
def main(cases: tuple[str, ...], modes: tuple[str, ...], extras: tuple[str, ...], copy: bool, scale: int) -> None:
    click.echo(describe_machine())
    ways = list(itertools.product(modes or ([Streaming.PARALLEL] if copy else Streaming), extras))
    with Server(SETTINGS) as publisher, Server(SETTINGS) as target:
        for name in cases or CASES:
            measure(name, CASES[name](scale), ways, copy, publisher, target)


if __name__ == "__main__":
    main()
