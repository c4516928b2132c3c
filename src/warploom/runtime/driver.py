"""Real GPUs: which target a device is, and launching on it through its vendor's driver."""

from __future__ import annotations

import dataclasses
import functools
import threading
import warnings
from types import ModuleType

import torch

from warploom.codegen.toolchain import Binary
from warploom.errors import ArgumentError
from warploom.ir.launch import Launch
from warploom.runtime import cuda, hip
from warploom.targets import TARGETS, Target

# Newer cards keep the instructions of these, and none has had less shared memory.
_FORWARD_COMPATIBLE = {(12, 0): "sm_120", (8, 9): "sm_89", (8, 6): "sm_86"}


def _through_ptx(major: int, minor: int) -> Target | None:
    name = next((name for capability, name in _FORWARD_COMPATIBLE.items() if capability <= (major, minor)), None)
    return None if name is None else dataclasses.replace(TARGETS[name], name=name.replace("sm_", "compute_"))


@functools.cache
def device_target(index: int) -> Target:
    """The target of `cuda:index`, with that device's own count of multiprocessors."""
    gpu = torch.cuda.get_device_properties(index)
    name = gpu.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
    target = TARGETS.get(name) or TARGETS.get(f"{name}a")
    if target is None and not torch.version.hip and (target := _through_ptx(gpu.major, gpu.minor)):
        warnings.warn(
            f"cuda:{index} ({gpu.name}) is {name}, which warploom does not know. Its driver will compile PTX made for "
            f"{target}, and kernels may be slower than the card allows",
            stacklevel=1,
        )
    if target is None:
        raise ArgumentError(f"cuda:{index} ({gpu.name}) is {name}, but the targets are {', '.join(TARGETS)}")
    return dataclasses.replace(target, sms=gpu.multi_processor_count)


def vendor() -> ModuleType:
    return hip if torch.version.hip else cuda


class Launcher(threading.local):
    """Loads the kernel `name`, and makes room for the arguments of launches like `first`.

    `run(launch, addresses)` launches on the stream that is current on `device` at that moment, and is quickest when
    given the same `Launch` as before. Any thread may call it, whichever device is current: each packs a copy of its
    own at first use, so a launch takes no lock. Both steps are safe during a graph capture.
    """

    def __init__(self, binary: Binary, name: str, first: Launch, device: int) -> None:
        self.run = vendor().pack(binary.image, name, first, device)
