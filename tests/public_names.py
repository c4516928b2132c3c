"""The package's public names and their signatures, as plain data."""

import enum
import inspect

import typer

import warploom as wl
from warploom.cli.main import app


def find(path):
    """The object called `path` below `warploom`. Properties are found, and not evaluated."""
    found = wl
    for name in path.split("."):
        found = getattr(found if inspect.ismodule(found) or inspect.isclass(found) else type(found), name)
    return found


def parameters(function):
    """[name, kind, default] for each parameter. The default is its repr if it is a plain constant."""

    def default(value):
        if value is inspect.Parameter.empty:
            return None
        plain = isinstance(value, int | float | str | tuple | enum.Enum | None) or type(value).__name__ == "dtype"
        return repr(value) if plain else "..."

    found = inspect.signature(function).parameters.values()
    return [[each.name, each.kind.name, default(each.default)] for each in found if each.name != "self"]


def commands(group=None, prefix="warploom"):
    """The options of each command."""
    group = group or typer.main.get_command(app)
    found = {}
    for name, command in getattr(group, "commands", {}).items():
        spellings = [spelling for each in command.params for spelling in (*each.opts, *each.secondary_opts)]
        found[f"{prefix} {name}"] = [spelling for spelling in spellings if spelling.startswith("-")]
        found |= commands(command, f"{prefix} {name}")
    return found
