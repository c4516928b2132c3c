"""`warploom profile`: where the warps of each kernel that a script calls spend their time on the GPU."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from warploom.cli.contenders import SUITES
from warploom.cli.profile.recording import TimedKernel
from warploom.cli.profile.reports import perfetto_trace, summary
from warploom.cli.results import OURS
from warploom.cli.scripts import Kernels, UserScript, settings
from warploom.errors import ArgumentError
from warploom.runtime import modes
from warploom.runtime.arguments import common_device
from warploom.runtime.call import Call
from warploom.runtime.candidate import run


class Profiler:
    def __init__(self, only: str | None, blocks: int, events: int, folder: Path, say: Callable[[str], None]) -> None:
        self.kernels, self.blocks, self.events, self.say = Kernels(only), blocks, events, say
        self.folder = folder.resolve()  # the script may change directory

    def script(self, script: UserScript) -> None:
        if not script.path.is_file():
            raise ArgumentError(f"{script.path} is neither a file nor one of {', '.join(SUITES)}")
        _require_gpu()
        script.run_as_it_is(self._on_call)
        self.kernels.require_some(script.path)

    def product(self, suite: str, sizes: Sequence[str]) -> None:
        """The library's product, on the benchmark's operands."""
        counts, names, example = (3, 3 + (suite == "batched")), "M, N and K", "16 4096 4096"
        if suite.endswith("moe"):
            names = "a weight's bits, experts, experts a token, tokens, width and hidden size"
            counts, example = (6, 6), "4 128 8 16 768 2048"
        if len(sizes) not in counts or not all(size.isdecimal() and int(size) for size in sizes):
            raise ArgumentError(f"give {names} as positive numbers, as in `warploom profile {suite} {example}`")
        _require_gpu()
        problem = SUITES[suite].problem(tuple(map(int, sizes)), "cuda")
        product = SUITES[suite].ours[OURS](problem)
        with modes.setting(modes.INTERCEPTOR, self._on_call):
            problem.verify(product())
        self.kernels.require_some(suite)

    def _on_call(self, call: Call) -> None:
        device = common_device(call.arguments.tensors)
        if device.type != "cuda":
            raise ArgumentError(f"the tensors of {call.name} are on {device}: profiling needs them on the GPU")
        built = call.tuner.choose(call.arguments, device, call.target)
        if name := self.kernels.new_name(call, built):
            timed = TimedKernel(call, built, self.blocks, self.events)
            plain, watched = timed.measure(device)
            logs = timed.read_logs()
            title = f"{name}({settings({**call.choices(built), **call.constants})})".removesuffix("()")
            self.say(f"{title} on {torch.cuda.get_device_name(device)}: {plain:.1f} us, {watched:.1f} us with timers")
            for line in *timed.warnings(logs), *summary(built.kernel, logs):
                self.say(line)
            self.folder.mkdir(parents=True, exist_ok=True)
            path = self.folder / f"{name}.trace.json"
            path.write_text(json.dumps(perfetto_trace(built.kernel, logs)), encoding="utf-8")
            self.say(f"\nWrote {path}\n")
        run(built, call.arguments, device)


def _require_gpu() -> None:
    if not torch.cuda.is_available():
        raise ArgumentError(
            "profiling needs a GPU. Without one, `warploom explain` shows the order of a kernel's steps"
        )
