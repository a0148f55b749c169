"""The `walbeam` command. Each command has a module, which imports Beam and Spark only once it runs."""

from __future__ import annotations

import logging
import sys

import click

from walbeam.cli import demo, drop, resync, run, settings, skip, status
from walbeam.cli.logs import set_up_logging

log = logging.getLogger("walbeam")


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="walbeam")
def walbeam() -> None:
    """Copy a PostgreSQL publication to another database, and keep it in step.

    \b
    Example:
      export WALBEAM_SOURCE=postgresql://db1/shop WALBEAM_TARGET=postgresql://db2/shop
      walbeam run --publication shop
    """


for command in (run.run, status.status, skip.skip, resync.resync, settings.set_, drop.drop, demo.demo):
    walbeam.add_command(command)


def main() -> None:
    set_up_logging("text")
    try:
        walbeam(prog_name="walbeam")
    except Exception as error:
        from walbeam.io.connections import describe

        log.debug("The cause:", exc_info=True)
        log.error("%s", describe(error))
        sys.exit(getattr(error, "exit_status", 1))
