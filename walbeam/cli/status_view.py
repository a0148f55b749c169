"""A subscription's status, for a person. All text from the servers goes in as `Text`, so none is read as markup."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta

from rich import filesize
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from walbeam.options import Conflict
from walbeam.pipelines.commands.status import State, Status
from walbeam.protocol.lsn import parse_lsn

_LISTED_TABLES = 12  # with more, the ready ones are only counted
_COLOURS = {State.FOLLOWING: "green", State.SYNCING: "cyan", State.RETRYING: "red", State.STOPPED: "yellow"}


def show(reading: Status | str) -> None:
    console = Console()
    if not console.is_terminal:
        console.width = 1000  # a file or a pipe gets each fact on one line
    with console.capture() as output:
        console.print(_render(reading))
    print("\n".join(line.rstrip() for line in output.get().splitlines()), flush=True)


def show_live(readings: Iterable[Status | str]) -> None:
    with Live(console=Console(), auto_refresh=False) as live:
        for reading in readings:
            live.update(_render(reading), refresh=True)


def _render(reading: Status | str) -> RenderableType:
    if isinstance(reading, str):
        return Text(reading, "red")
    facts = Table.grid(Column(style="bold", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for label, value in _facts(reading):
        facts.add_row(label, Text(value) if isinstance(value, str) else value)
    tables = _tables(reading)
    return Group(facts, "", tables) if tables.row_count else facts


def _facts(status: Status) -> Iterator[tuple[str, str | Text]]:
    stats = status.stats
    yield "Subscription", f"{status.name}, to {', '.join(status.publications)}"
    yield "State", _state(status)
    applied = f"{status.applied_lsn} ({status.transactions:,} transactions, {status.changes:,} changes)"
    yield "Applied", applied if parse_lsn(status.applied_lsn) else "nothing, since the slot is not made yet"
    if status.publisher_error:
        yield "Publisher", Text(status.publisher_error, "yellow")
    if status.lag_bytes is not None:
        seconds = f", {_duration(status.lag_seconds)}" if status.lag_seconds is not None else ""
        yield "Lag", f"{filesize.decimal(status.lag_bytes)}{seconds}"
    if status.retained_wal_bytes is not None and status.confirmed_lsn:
        yield "WAL retained", f"{filesize.decimal(status.retained_wal_bytes)} (confirmed {status.confirmed_lsn})"
    if status.running:
        copying = f", copying {status.copied_rows_per_second:,} rows/s" if status.copies else ""
        yield "Rate", f"{status.changes_per_second:,} changes/s{copying}"
        yield "Writers", ", ".join(map(_writer, status.writers)) or "none connected"
        yield "Spill", f"{filesize.decimal(status.spill_bytes)} on disk, open streams: {status.open_streams}"
    for wait in status.lock_waits:
        yield "Lock wait", Text(wait, "yellow")
    yield (
        "Streamed",
        f"{stats['nstream_writer']:,} to a writer, {stats['nstream_file']:,} buffered; "
        f"{stats['nstream_commit']:,} committed, {stats['nstream_abort']:,} aborted",
    )
    yield "Conflicts", ", ".join(f"{stats[kind]:,} {kind}" for kind in Conflict if stats[kind]) or "none"
    if status.skip_lsn:
        yield "Will skip", status.skip_lsn
    if status.last_error and status.last_error_at:
        moment = datetime.fromisoformat(status.last_error_at).astimezone()
        yield "Last error", Text(f"{moment:%Y-%m-%d %H:%M:%S}  {status.last_error}", "red")
    if status.deferred:
        yield "To build", f"{len(status.deferred):,} indexes and constraints, next {status.deferred[0]}"
    for label, error in status.deferred_errors.items():
        yield "Cannot build", Text(f"{label}: {error}", "red")
    for label, change in list(status.drifted_tables.items())[:_LISTED_TABLES]:
        yield "May differ", Text(f"{label}: {change}", "yellow")
    if (unlisted := len(status.drifted_tables) - _LISTED_TABLES) > 0:
        yield "May differ", f"{unlisted:,} more tables, which --json lists"
    states = Counter(status.tables.values())
    yield "Tables", ", ".join(f"{count:,} {state}" for state, count in states.most_common()) or "none"


def _state(status: Status) -> Text:
    details = [f"process {status.process}"] if status.process else []
    details += [f"streaming {status.streaming}"] if status.streaming else []
    if not status.running:  # the process lets go of the subscription while a server is away
        details = ["`walbeam run` " + ("is down" if status.state == State.STOPPED else "waits for a server")]
    return Text.assemble((status.state, _COLOURS[status.state]), f" ({', '.join(details)})" if details else "")


def _writer(writer: dict[str, object]) -> str:
    return f"{writer['name']} (pid {writer['pid']}" + (f", xid {writer['xid']})" if writer["xid"] else ")")


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 120 else str(timedelta(seconds=int(seconds)))


def _tables(status: Status) -> Table:
    """The tables that need a look come first."""
    few = len(status.tables) <= _LISTED_TABLES
    names = [name for name, state in status.tables.items() if few or state != "ready"]
    names.sort(key=lambda name: (name not in status.table_errors, name not in status.copies))
    table = Table(Column("Table", overflow="fold"), Column("State", no_wrap=True), "", box=None, pad_edge=False)
    for name in names[:_LISTED_TABLES]:
        note = Text(status.table_errors.get(name, ""), "red")
        if not note and (copy := status.copies.get(name)):
            done, total = copy["copied_rows"], copy["expected_rows"]
            note = Text(f"{done / max(total, 1):.0%}: {done:,} of about {total:,} rows")
        table.add_row(Text(name), status.tables[name], note)
    if len(names) > _LISTED_TABLES:
        table.add_row(f"and {len(names) - _LISTED_TABLES:,} more", "", "--json lists them all")
    return table
