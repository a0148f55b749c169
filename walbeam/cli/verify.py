from __future__ import annotations

import sys
from typing import TYPE_CHECKING

import click

from walbeam.cli.common import with_runner, with_subscription
from walbeam.errors import PrerequisiteError
from walbeam.options import MAX_CONNECTIONS_OF_A_KIND, Subscription
from walbeam.protocol.lsn import format_lsn

if TYPE_CHECKING:
    from walbeam.io.verify.compare import Outcome

DIFFERS = 4


@click.command()
@with_subscription()
@click.argument("tables", nargs=-1, metavar="[TABLE]...")
@click.option(
    "--workers",
    type=click.IntRange(1, MAX_CONNECTIONS_OF_A_KIND),
    default=2,
    show_default=True,
    help="Queries at a time on each server.",
)
@click.option(
    "--max-keys", type=click.IntRange(0, 100), default=10, show_default=True, help="Keys to list for each table."
)
@with_runner
def verify(
    subscription: Subscription,
    tables: tuple[str, ...],
    workers: int,
    max_keys: int,
    runner: str,
    spark_master: str | None,
) -> None:
    """Compare the published rows with the target's, and name the keys that differ.

    Both sides are read at one LSN, so lag is no difference. If `run` is not up and changes are waiting, they are
    applied first. The status is 4 if a table differs, or else 2 if one could not be compared. A
    partitioned table's name stands for its partitions.

    \b
    Example:
      walbeam verify public.orders
    """
    from walbeam.pipelines.commands import verify as pipeline

    with pipeline.open_engine(runner, spark_master) as engine:
        verdict = pipeline.verify(subscription, engine, tables, workers, max_keys)
    differing = [outcome for outcome in verdict.outcomes if outcome.differs]
    left_out = [outcome for outcome in verdict.outcomes if outcome.problem and not outcome.differs]
    equal = [outcome for outcome in verdict.outcomes if not (outcome.differs or outcome.problem)]
    for outcome in differing:
        _show_difference(outcome)
    for outcome in left_out:
        click.echo(f"{outcome.label} was not compared: {outcome.problem}.")
    for outcome in verdict.outcomes:
        if others := ", ".join(outcome.shared_with):
            click.echo(f"{outcome.label} is also fed by {others}, so only missing and changed rows were looked for.")
    counts = f"{len(equal):,} equal ({sum(outcome.source_rows for outcome in equal):,} rows)"
    counts += f", {len(differing):,} different" * bool(differing) + f", {len(left_out):,} not compared" * bool(left_out)
    click.echo(f"Tables at {format_lsn(verdict.lsn)}: {counts}.")
    if differing or left_out:
        sys.exit(DIFFERS if differing else PrerequisiteError.exit_status)


def _show_difference(outcome: Outcome) -> None:
    rows = f"{outcome.source_rows:,} rows on the publisher, {outcome.target_rows:,} on the target"
    click.echo(f"{outcome.label} differs: {outcome.problem or rows}.")
    for kind, key in outcome.keys:
        printable = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in key)
        click.echo(f"  {kind:<8}{printable}")
    if outcome.sql:
        click.echo(f"  Run on the target: {outcome.sql}")
    if outcome.more_keys:
        click.echo("  and more")
