from __future__ import annotations

import click

from walbeam.cli.common import Parsed, with_subscription
from walbeam.options import Subscription
from walbeam.protocol.lsn import format_lsn, parse_lsn


@click.command()
@with_subscription(needs_source=False)
@click.argument("lsn", type=Parsed("LSN", parse_lsn))
def skip(subscription: Subscription, lsn: int) -> None:
    """Pass over the one transaction that finishes at LSN.

    \b
    Example:
      walbeam skip 0/16B3748
    """
    from walbeam.pipelines.commands import admin

    admin.skip(subscription, lsn)
    click.echo(f"The transaction that finishes at {format_lsn(lsn)} will be skipped.")
