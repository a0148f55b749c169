"""`walbeam demo`"""

from __future__ import annotations

import signal
from contextlib import closing

import click

from walbeam.cli.common import runner_option


@click.command(epilog="Example: walbeam demo --runner spark")
@runner_option
def demo(runner: str) -> None:
    """Replicate a live load between two throw-away servers.

    Compares both sides and prints the figures. It needs PostgreSQL's server programs: installed ones, or those in the
    directory $WALBEAM_PG_BIN.
    """
    from walbeam.demo.bank import run_demo

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwind as for Ctrl-C, which stops what was started
    with closing(run_demo(runner)) as steps:
        for name, outcome in steps:
            click.echo(f"{click.style(f'{name:<20}', bold=True)}{outcome}")
    click.echo("The servers are stopped and their files removed.")
