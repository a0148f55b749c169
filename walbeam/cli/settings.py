from __future__ import annotations

import click

from walbeam.cli.common import with_subscription
from walbeam.options import Subscription


@click.command("set")
@with_subscription(needs_source=False)
@click.argument("setting", nargs=-1, required=True, metavar="KEY=VALUE")
def set_(subscription: Subscription, setting: tuple[str, ...]) -> None:
    """Store a setting with the subscription.

    \b
    streaming=MODE     off, on, auto, parallel or default. The more cautious of this and a run's own mode wins.
    publication=NAMES  The publications to follow from now on, with commas between them.

    \b
    Example:
      walbeam set streaming=on
    """
    from walbeam.pipelines.commands import admin

    setters = {"streaming": admin.set_streaming, "publication": admin.set_publications}
    key, equals, value = " ".join(setting).partition("=")
    key = key.strip().lower().removesuffix("s")
    if not equals or key not in setters:
        raise click.UsageError(f"Write KEY=VALUE, where the key is {' or '.join(setters)}.")
    click.echo(f"{key} = {setters[key](subscription, value)}")
