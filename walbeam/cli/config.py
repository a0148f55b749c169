"""Reads the options in a TOML file. They become click's defaults, so flags and environment variables come first."""

from __future__ import annotations

import difflib
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click


def read_config(path: str, options: Iterable[click.Parameter]) -> dict[str, Any]:
    """Give the values by parameter name, as they would be typed on the command line."""
    by_key = {
        flag.removeprefix("--"): option
        for option in options
        for flag in option.opts + option.secondary_opts
        if option.expose_value
    }
    values: dict[str, Any] = {}
    for written, value in _load(path).items():
        key = written.strip().lower().replace("_", "-")
        option = by_key.get(key)
        if option is None:
            raise click.UsageError(f"{path} has the unknown key {written!r}. {_hint(key, value, by_key)}")
        if option.name in values:
            raise click.UsageError(f"{path} sets {option.opts[0]} twice, the second time as {written!r}. Keep one.")
        try:
            values[str(option.name)] = _as_typed(option, value, negated=f"--{key}" in option.secondary_opts)
        except click.BadParameter as error:
            raise click.UsageError(f"{path} has a wrong value for {written}: {error.message}") from None
    return values


def _load(path: str) -> dict[str, Any]:
    try:
        return tomllib.loads(Path(path).expanduser().read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise click.UsageError(f"Cannot read {path}: {error.strerror}. Check --config.") from None
    except UnicodeError:
        raise click.UsageError(f"{path} is not UTF-8 text, which TOML has to be. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise click.UsageError(f'{path} is not valid TOML: {error}. Write lines like: streaming = "on"') from None


def _hint(key: str, value: object, keys: Iterable[str]) -> str:
    if similar := difflib.get_close_matches(key, keys, n=1):
        return f"Did you mean {similar[0]!r}?"
    if isinstance(value, dict):
        return "Options stand at the top of the file, in no section."
    return "The keys are the options that `walbeam run --help` lists."


def _as_typed(option: click.Parameter, value: object, negated: bool) -> object:
    """Going through text keeps 2.5 or true from passing for a count."""
    if option.multiple and isinstance(value, dict):
        value = [f"{name}={item}" for name, item in value.items()]
    items = value if option.multiple and isinstance(value, list) else [value]
    if any(isinstance(item, list | dict) or (isinstance(item, bool) and option.type is click.STRING) for item in items):
        raise click.BadParameter("give one value, with quotes around text.")
    texts = [str(item) for item in items]
    converted = [option.type.convert(text, None, None) for text in texts]
    return texts if option.multiple else not converted[0] if negated else texts[0]
