from __future__ import annotations

import click

from walbeam.cli.common import with_subscription
from walbeam.errors import PrerequisiteError
from walbeam.options import Subscription
from walbeam.protocol.lsn import format_lsn


@click.command()
@with_subscription()
def cutover(subscription: Subscription) -> None:
    """Catch up, then move the target's sequences past the publisher's.

    Stop the application's writes first: the status is 2 if the publisher is still being written to. It is safe to
    repeat, and leaves the subscription in place.

    \b
    Example:
      walbeam cutover && walbeam verify && walbeam drop
    """
    from walbeam.pipelines.commands.cutover import cut_over, open_engine

    with open_engine("direct") as engine:
        result = cut_over(subscription, engine)
    moved = [move for move in result.moves if move.after not in (None, move.before)]
    for move in moved:
        click.echo(f"{move.name} continues at {move.after} (was {move.before}).")
    click.echo(f"Caught up to {format_lsn(result.lsn)}. Sequences moved: {len(moved)} of {len(result.moves)}.")
    problems = [
        f"The target's sequence {move.name} has no value left. Widen it there with ALTER SEQUENCE."
        for move in result.moves
        if move.after is None
    ]
    if result.writes:
        problems.append(f"The publisher is still being written to: {'; '.join(result.writes)}. Stop its writers.")
    if problems:
        raise PrerequisiteError(f"{' '.join(problems)} Then run `walbeam cutover` again.")
    click.echo("The target is ready for the application.")
