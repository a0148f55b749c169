"""`walbeam status`"""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from walbeam.cli.common import with_subscription
from walbeam.options import Subscription

if TYPE_CHECKING:
    from walbeam.pipelines.commands.status import Status

_WATCH_INTERVAL_S = 1.0


@click.command()
@with_subscription(needs_source=False)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead of a table.")
@click.option("--watch", is_flag=True, help="Show it again each second, until Ctrl-C.")
def status(subscription: Subscription, as_json: bool, watch: bool) -> None:
    """Show how far the subscription is, whether or not it is running.

    \b
    Example:
      walbeam status --name shop --watch
    """
    from walbeam.pipelines.commands.status import read_status

    if not watch:
        _print(read_status(subscription), as_json)
        return
    with suppress(KeyboardInterrupt):
        readings = _readings(subscription, read_status(subscription))
        if as_json or not sys.stdout.isatty():
            for reading in readings:
                _print(reading, as_json)
        else:
            from walbeam.cli.status_view import show_live

            show_live(readings)


def _readings(subscription: Subscription, first: Status) -> Iterator[Status | str]:
    """A watch outlasts an outage of the target, and gives its cause meanwhile."""
    from walbeam.pipelines.commands.status import try_status

    yield first
    while True:
        time.sleep(_WATCH_INTERVAL_S)
        yield try_status(subscription)


def _print(reading: Status | str, as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps({"error": reading} if isinstance(reading, str) else asdict(reading)))
    else:
        from walbeam.cli.status_view import show

        show(reading)
