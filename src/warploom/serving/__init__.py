"""The vLLM plug-in. vLLM calls `register` in each of its processes, and only that call imports vLLM."""

import os
from functools import cache
from importlib.metadata import version

from warploom.errors import ArgumentError, Error

SETTING = "VLLM_USE_WARPLOOM"
SERIES = "0.36"  # the classes that the plug-in builds on change with each of vLLM's minor releases


def is_on() -> bool:
    value = os.environ.get(SETTING) or "0"
    if value not in ("0", "1"):
        raise ArgumentError(f"{SETTING} must be 0 or 1, not {value!r}")
    return value == "1"


@cache
def register() -> None:
    from vllm import envs

    # vLLM keys its compiled graphs on this table, so those made with the plug-in and without it are kept apart.
    envs.environment_variables[SETTING] = is_on
    if is_on():
        if not (found := version("vllm")).startswith(f"{SERIES}."):
            raise Error(f"{SETTING}=1 needs vLLM {SERIES}, but {found} is installed")
        from warploom.serving import hooks

        hooks.install()
