"""The options that every command takes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import click

from walbeam.cli.config import read_config
from walbeam.cli.logs import set_up_logging
from walbeam.errors import PrerequisiteError
from walbeam.options import Subscription

Command = Callable[..., None]
Decorator = Callable[[Command], Command]


class Parsed(click.ParamType[Any]):
    """A value that one of walbeam's own functions reads."""

    def __init__(self, name: str, parse: Callable[[str], Any]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(str(value))
        except PrerequisiteError as error:
            self.fail(str(error), param, ctx)

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return self.name

    def split_envvar_value(self, rv: str) -> list[str]:
        return [rv]  # names may hold spaces


def together(*decorators: Decorator) -> Decorator:
    """One decorator for several options, which `--help` lists in this order."""
    return lambda command: functools.reduce(lambda inner, decorate: decorate(inner), reversed(decorators), command)


def _variable_option(name: str, **details: Any) -> Decorator:
    return click.option(f"--{name}", envvar=f"WALBEAM_{name.upper().replace('-', '_')}", show_envvar=True, **details)


def _use_config(context: click.Context, _: click.Parameter, path: str | None) -> None:
    """One file serves all commands. Its keys are the options of `run`, and each command takes those that it has."""
    if path:
        group = context.find_root().command
        assert isinstance(group, click.Group)
        context.default_map = read_config(path, group.commands["run"].params)


ambient_options = together(
    _variable_option(
        "config",
        metavar="FILE",
        is_eager=True,
        expose_value=False,
        callback=_use_config,
        help="A TOML file of options. Flags and variables override it.",
    ),
    _variable_option(
        "log-format",
        type=click.Choice(["text", "json"], case_sensitive=False),
        default="text",
        show_default=True,
        help="How logs and errors are written to stderr.",
    ),
    click.option("--verbose", is_flag=True, help="Log details, and the causes of errors."),
)


def with_subscription(needs_source: bool = True) -> Decorator:
    """Give the command a `Subscription` as its first argument."""
    options = together(
        _variable_option(
            "source", required=needs_source, metavar="DSN", help="The publisher, as a libpq string or a URL."
        ),
        _variable_option("target", required=True, metavar="DSN", help="The database to keep in step."),
        _variable_option(
            "publication", multiple=True, type=Parsed("NAME", str), help="Repeatable. Needed at the first run."
        ),
        _variable_option(
            "name", default="walbeam", show_default=True, metavar="NAME", help="Of the subscription and its slot."
        ),
        ambient_options,
    )

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(
            source: str | None,
            target: str,
            publication: tuple[str, ...],
            name: str,
            log_format: str,
            verbose: bool,
            **rest: Any,
        ) -> None:
            set_up_logging(log_format, verbose)
            command(Subscription(source or "", target, publication, name), **rest)

        return options(wrapper)

    return decorate


runner_option = click.option(
    "--runner",
    type=click.Choice(["direct", "spark"], case_sensitive=False),
    default="direct",
    show_default=True,
    help="What runs the pipeline.",
)


def with_runner(command: Command) -> Command:
    """Give the command the keywords `runner` and `spark_master`."""

    @runner_option
    @click.option("--spark-master", metavar="URL", help="A Spark cluster. Without it, Spark runs locally.")
    @functools.wraps(command)
    def wrapper(*arguments: Any, runner: str, spark_master: str | None, **rest: Any) -> None:
        if spark_master and runner != "spark":
            raise click.UsageError("--spark-master needs --runner spark.")
        command(*arguments, runner=runner, spark_master=spark_master, **rest)

    return wrapper
