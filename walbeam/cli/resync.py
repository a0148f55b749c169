from __future__ import annotations

import click

from walbeam.cli.common import with_subscription
from walbeam.options import Subscription


@click.command()
@with_subscription(needs_source=False)
@click.argument("tables", nargs=-1, metavar="TABLE...")
@click.option("--all", "everything", is_flag=True, help="All published tables.")
def resync(subscription: Subscription, tables: tuple[str, ...], everything: bool) -> None:
    """Have a table emptied and copied again.

    The running `run` does it, or else the next one.

    \b
    Example:
      walbeam resync public.orders
    """
    if everything == bool(tables):
        raise click.UsageError("Name a table, or give --all.")
    from walbeam.pipelines.commands import admin

    for label in admin.resync(subscription, None if everything else tables):
        click.echo(f"{label} will be emptied and copied again.")
