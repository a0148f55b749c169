"""`walbeam check`"""

from __future__ import annotations

from typing import Any

import click

from walbeam.cli.common import with_subscription
from walbeam.cli.logs import hide_passwords
from walbeam.cli.run import demanding_options
from walbeam.errors import PrerequisiteError
from walbeam.options import RunOptions, Subscription


@click.command()
@with_subscription()
@demanding_options
def check(subscription: Subscription, **chosen: Any) -> None:
    """List what both servers lack, with the SQL that fixes it.

    It changes nothing. Give it the options that you will give to `run`.

    \b
    Example:
      walbeam check --publication shop --writers 4 --two-phase
    """
    from walbeam.pipelines.commands.check import find_problems

    found = find_problems(subscription, RunOptions(**chosen))
    problems = [problem for problem in found if not problem.optional]
    for side in ("publisher", "target"):
        own = [problem for problem in problems if problem.side == side]
        click.secho(f"On the {side}:{'' if own else ' nothing to fix.'}", bold=True)
        for problem in own:
            cause = hide_passwords(problem.cause)
            click.echo(f"  - {cause}")
            if problem.sql and cause == problem.cause:  # otherwise it has a connection string in place of a name
                click.secho(f"      {problem.sql}", fg="cyan")
    for hint in (problem for problem in found if problem.optional):
        click.echo(f"Optional: {hint.cause} Run on the {hint.side}:")
        click.secho(f"  {hint.sql}", fg="cyan")
    if problems:
        raise PrerequisiteError(f"Problems found: {len(problems)}. Fix them, and check again.")
