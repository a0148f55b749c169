"""The `walbeam` command. Each command has a module, which imports Beam and Spark only once it runs."""

from __future__ import annotations

import gc
import signal
import sys

import click

from walbeam.cli import check, cutover, demo, drop, resync, run, settings, skip, status, verify
from walbeam.cli.common import ambient_options
from walbeam.cli.logs import hide_passwords, log, set_up_logging

_YOUNG_OBJECTS = 50_000  # at Python's default, collections take much of the time of loading Beam
_SWITCH_S = 0.0005  # a server idles for as long as the thread that feeds it waits for the interpreter


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            raise click.Abort from None  # click's own handling would put an empty line among the JSON ones


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="walbeam")
def walbeam() -> None:
    """Copy a PostgreSQL publication to another database, and keep it in step.

    \b
    Example:
      export WALBEAM_SOURCE=postgresql://db1/shop WALBEAM_TARGET=postgresql://db2/shop
      walbeam check --publication shop
      walbeam run --publication shop
    """


for command in (
    *(check.check, run.run, status.status, verify.verify, cutover.cutover),
    *(skip.skip, resync.resync, settings.set_, drop.drop, demo.demo),
):
    walbeam.add_command(command)


@click.command(add_help_option=False, context_settings={"ignore_unknown_options": True, "allow_extra_args": True})
@ambient_options
def _ambient(**_: object) -> None:
    """Finds the log format in a command line that is otherwise wrong."""


def _report_misuse(error: click.UsageError) -> None:
    message = error.format_message()
    if message.startswith("Got unexpected extra argument"):  # they may be the pieces of a password
        message = "There are too many arguments. Put quotes around a connection string that has spaces."
    if error.ctx:
        message += f"\nSee `{error.ctx.command_path} --help`."
    ambient = _ambient.make_context("walbeam", sys.argv[1:], click.Context(walbeam), resilient_parsing=True)
    if ambient.params["log_format"] == "json":
        set_up_logging("json")
        log.error("%s", message)
    else:
        click.echo(f"Error: {hide_passwords(message)}", err=True)


def _execute() -> int:
    try:
        return int(walbeam.main(prog_name="walbeam", standalone_mode=False) or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return error.exit_code
    except click.UsageError as error:
        _report_misuse(error)
        return error.exit_code
    except (click.Abort, KeyboardInterrupt):
        log.error("Interrupted.")
        return 1
    except Exception as error:
        from walbeam.io.postgres.connections import describe

        log.debug("The cause:", exc_info=True)
        log.error("%s", describe(error))
        return getattr(error, "exit_status", 1)


def main() -> None:
    gc.set_threshold(_YOUNG_OBJECTS)
    sys.setswitchinterval(_SWITCH_S)
    set_up_logging("text")
    try:
        sys.exit(_execute())
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the outcome is settled
        gc.freeze()  # or the exit would walk through all of Beam
