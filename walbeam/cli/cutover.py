"""`walbeam cutover`"""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from walbeam.cli.common import with_subscription
from walbeam.errors import DifferenceError, PrerequisiteError
from walbeam.options import Subscription
from walbeam.protocol.lsn import format_lsn

if TYPE_CHECKING:
    from walbeam.pipelines.commands.cutover import Cutover

_AGAIN = "Then run `walbeam cutover` again."


@click.command()
@with_subscription()
@click.option("--ignore-schema", is_flag=True, help="Accept a target that lacks some of the publisher's definitions.")
@click.option("--reverse", is_flag=True, help="Then drop the subscription, and subscribe the old server to the new.")
def cutover(subscription: Subscription, ignore_schema: bool, reverse: bool) -> None:
    """Catch up, bring what the stream never sends, and compare the definitions.

    Stop the application's writes first: the status is 2 if the publisher is still being written to, and 4 if the
    target differs. Without --reverse it is safe to repeat, and leaves the subscription in place.

    \b
    Example:
      walbeam cutover && walbeam verify && walbeam drop
    """
    from walbeam.pipelines.commands.cutover import cut_over, open_engine

    with open_engine("direct") as engine:
        result = cut_over(subscription, engine, ignore_schema, reverse)
    _show(result)
    _refuse_unready(result)
    if result.unfencing_sql:
        click.echo(f"The target is read-only by default. Before the application writes, run: {result.unfencing_sql}")
    if reverse:
        click.echo("The old server is subscribed to the new one. To keep it up, swap --source and --target for `run`.")
    click.echo("The target is ready for the application.")


def _show(result: Cutover) -> None:
    moved = [move for move in result.moves if move.after not in (None, move.before)]
    for move in moved:
        click.echo(f"{move.name} continues at {move.after} (was {move.before}).")
    counts = "".join(f" {kind.capitalize()}: {count}." for kind, count in result.brought.items() if count)
    click.echo(f"Caught up to {format_lsn(result.lsn)}. Sequences moved: {len(moved)} of {len(result.moves)}.{counts}")
    for heading, lines in (("The target lacks:", result.lacking), ("The contents may differ:", result.unequal)):
        if lines:
            click.echo("\n  ".join([heading, *lines]))
    click.echo(f"The cutover took {result.seconds:.1f} s.")


def _refuse_unready(result: Cutover) -> None:
    problems = [
        f"The target's sequence {name} has no value left. Widen it there with ALTER SEQUENCE."
        for name in result.used_up
    ]
    if result.writes:
        problems.append(f"The publisher is still being written to: {'; '.join(result.writes)}. Stop its writers.")
    if problems:
        raise PrerequisiteError(f"{' '.join(problems)} {_AGAIN}")
    if result.unequal:
        raise DifferenceError(f"The target's contents may differ from the publisher's. Mend them as shown. {_AGAIN}")
    if result.lacking:
        raise DifferenceError(
            f"Definitions that the target lacks: {len(result.lacking)}. Make them there, or pass --ignore-schema. "
            "For a subscription with --copy-schema, the cutover creates those that are absent."
        )
