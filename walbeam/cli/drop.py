from __future__ import annotations

import click

from walbeam.cli.common import with_subscription
from walbeam.options import Subscription


@click.command()
@with_subscription(needs_source=False)
@click.option("--force", is_flag=True, help="Go on without the publisher, and give up what is unfinished.")
def drop(subscription: Subscription, force: bool) -> None:
    """Remove the subscription's slots, origins, spill files and state. The data stays.

    \b
    Example:
      walbeam drop --name shop
    """
    from walbeam.pipelines.commands import admin

    dropped = admin.drop(subscription, force)
    click.echo(f"Dropped {subscription.name}." if dropped else f"There is no subscription {subscription.name} to drop.")
