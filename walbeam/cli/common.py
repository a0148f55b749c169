"""The options that every command takes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import click

from walbeam.cli.logs import set_up_logging
from walbeam.errors import PrerequisiteError
from walbeam.options import Subscription

Command = Callable[..., None]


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

    def split_envvar_value(self, rv: str) -> list[str]:
        return [rv]  # names may hold spaces


def with_subscription(needs_source: bool = True) -> Callable[[Command], Command]:
    """Give the command a `Subscription` as its first argument."""

    def decorate(command: Command) -> Command:
        @click.option(
            "--source",
            envvar="WALBEAM_SOURCE",
            required=needs_source,
            show_envvar=True,
            metavar="DSN",
            help="The publisher, as a libpq string or a URL.",
        )
        @click.option(
            "--target",
            envvar="WALBEAM_TARGET",
            required=True,
            show_envvar=True,
            metavar="DSN",
            help="The database to keep in step.",
        )
        @click.option(
            "--publication",
            envvar="WALBEAM_PUBLICATION",
            multiple=True,
            show_envvar=True,
            type=Parsed("name", str),
            help="Repeatable. Needed at the first run.",
        )
        @click.option(
            "--name",
            envvar="WALBEAM_NAME",
            default="walbeam",
            show_default=True,
            show_envvar=True,
            help="Of the subscription and its slot.",
        )
        @click.option("--log-format", type=click.Choice(["text", "json"], case_sensitive=False), default="text")
        @click.option("--verbose", is_flag=True, help="Log details, and the causes of errors.")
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

        return wrapper

    return decorate
