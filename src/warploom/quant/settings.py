"""Takes the values of a `quantization_config`, with errors that name their keys."""

import re
from collections.abc import Collection, Iterable, Mapping
from functools import cache
from typing import Any

from warploom.errors import CheckpointError

Config = Mapping[str, Any]


def plain_keys(config: Config) -> dict[str, Any]:
    """The same settings, under keys in lower case."""
    return {key.strip().lower(): value for key, value in config.items()}


def names_module(wanted: Iterable[str], *names: str) -> bool:
    """Whether a pattern is a run of the dotted parts of a name (`*` matches anything), or `re:` and a regex for it."""
    dotted = [f".{name}." for name in names]
    return any(
        matches(pattern[3:], *names) if pattern.startswith("re:") else any(map(_run_of_parts(pattern).search, dotted))
        for pattern in wanted
    )


def matches(pattern: str, *names: str) -> bool:
    """Whether it matches the start of any of them."""
    return any(map(_compiled(pattern).match, names))


@cache
def _run_of_parts(pattern: str) -> re.Pattern[str]:
    return re.compile(r"\." + ".*".join(map(re.escape, pattern.split("*"))) + r"\.")


@cache  # `re` keeps only 512, and each of a model's layers may try more
def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise CheckpointError(f"{pattern!r} is not a valid regular expression: {error}") from None


def plain(value: Any) -> Any:
    """A value as JSON would hold it, in lower case."""
    value = getattr(value, "value", value)
    return value.lower() if isinstance(value, str) else list(value) if isinstance(value, tuple) else value


def find(config: Config, spellings: tuple[str, ...], default: Any = None) -> tuple[str, Any]:
    """The key that is present and its value. Null counts as absent."""
    found = [(key, plain(config[key])) for key in spellings if config.get(key) is not None]
    if any(value != found[0][1] for _, value in found[1:]):
        raise CheckpointError(f"config keys contradict each other: {dict(found)}")
    if not found and default is None:
        raise CheckpointError(f"config key {spellings[0]!r} is missing")
    return found[0] if found else (spellings[0], default)


def setting(config: Config, *spellings: str, allowed: Collection[Any], default: Any = None) -> Any:
    key, value = find(config, spellings, default)
    if value not in list(allowed):
        supported = " or ".join(map(repr, allowed))
        raise CheckpointError(f"config key {key!r} is {config[key]!r}, but only {supported} is supported")
    return value


def table(config: Config, key: str) -> Config:
    if not isinstance(found := config.get(key) or {}, Mapping):
        raise CheckpointError(f"config key {key!r} must hold a dict, not {found!r}")
    return found


def tables(config: Config, key: str) -> dict[str, Config]:
    return {name: table(config[key], name) for name in table(config, key)}


def patterns(config: Config, key: str) -> list[str]:
    """A lone name counts as a list of one."""
    found = plain(value) if not isinstance(value := config.get(key) or [], str) else [value]
    if not isinstance(found, list | set) or not all(isinstance(each, str) for each in found):
        raise CheckpointError(f"config key {key!r} must hold a list of names, not {value!r}")
    return list(found)


def flag(config: Config, key: str) -> bool:
    return bool(setting(config, key, allowed=[True, False], default=False))
