import json
import re
import runpy
from collections import Counter
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import warploom as wl
from warploom.cli.main import app
from warploom.cli.profile.recording import TimedKernel
from warploom.cli.profile.reports import perfetto_trace, summary
from warploom.compiler.roles import warp_roles
from warploom.runtime import modes
from warploom.runtime.candidate import run_simulated
from warploom.targets import MAIN_TARGETS

STAGED = Path(__file__).with_name("staged.py")
KERNELS = runpy.run_path(str(STAGED))
EXAMPLES = Path(__file__).parents[2] / "examples"


def simulated(main, target="sm_90a", blocks=8, events=256):
    """The timed kernel runs in place of the plain one, so the checker and the script's assertions judge it."""
    found = []

    def on_call(call):
        found.append(timed := TimedKernel(call, call.lower(), blocks, events))
        run_simulated(timed.built, timed.with_logs(call.arguments))

    with wl.simulate(target, sms=2), modes.setting(modes.INTERCEPTOR, on_call):
        main("cpu")
    return found[0], found[0].read_logs()


def paths(log):
    return ["/".join(site.name for site in interval.path) for interval in log.intervals]


@pytest.mark.parametrize("target", MAIN_TARGETS)
def test_a_region_is_free_when_nobody_profiles(target, tmp_path):
    def binary(text):
        (tmp_path / f"{len(text)}.py").write_text(text)
        kernel = runpy.run_path(str(tmp_path / f"{len(text)}.py"))["Jumps"]()
        return kernel.compile(9, torch.ones(5, 64), target=target).binary

    assert binary(STAGED.read_text()) == binary(re.sub(r'with self.region\("\w+"\):', "if True:", STAGED.read_text()))


@pytest.mark.parametrize("target", MAIN_TARGETS)
def test_regions_nest_and_end_however_they_are_left(target):
    timed, logs = simulated(KERNELS["jumps"], target, blocks=3)
    assert [(log.block, log.warp) for log in logs] == [(block, warp) for block in (0, 2, 4) for warp in (0, 1)]
    lap = ["lap", "lap/double", "lap/other warps"]
    assert paths(logs[0]) == ["load", *lap, "lap", *lap, *lap, "lap", "store"]
    assert paths(logs[-1]) == [*paths(logs[0]), "store/other warps"]
    assert all(log.start <= each.start <= each.end <= log.end for log in logs for each in log.intervals)
    assert not list(timed.warnings(logs))


def test_a_full_log_is_reported_with_the_size_that_is_enough():
    timed, logs = simulated(KERNELS["jumps"], events=3)
    assert paths(logs[0]) == ["load", "lap", "lap/double", "lap/other warps"]
    enough = int(re.search(r"--events (\d+)", next(timed.warnings(logs)))[1])
    assert [any(log.lost for log in simulated(KERNELS["jumps"], events=n)[1]) for n in (enough - 1, enough)] == [1, 0]


@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
def test_a_long_log_keeps_its_order_through_groups_smaller_than_a_warp(target):
    class Alternating(wl.Script):
        def __call__(self, laps: wl.int32):
            self.attrs.blocks, self.attrs.warps = 1, 2
            for lap in range(laps):
                for _ in range(13 * lap):
                    self.sync()
                for step in self.static_range(40):
                    if step % 3 == 0 or lap > 4:
                        self.sync()
                with self.single_thread():
                    for _ in range(11 * lap):
                        with self.region("alone"):
                            pass

    first, second = simulated(lambda device: Alternating()(4), target)[1]
    assert paths(first) == [
        name for lap in range(4) for name in ["other warps"] * (13 * lap + 14) + ["alone"] * 11 * lap
    ]
    assert paths(second) == ["other warps"] * (78 + 4 * 14)
    assert [each.start for each in second.intervals] == sorted({each.start for each in second.intervals})


def test_consumers_and_rings_are_kept_apart():
    timed, logs = simulated(KERNELS["two_rings"])
    assert warp_roles(timed.plain.kernel) == [[0, 1, 2, 3], [4, 5, 6, 7], [8], [9, 10, 11]]
    assert not list(timed.warnings(logs))  # ptxas still honours the register budgets
    first, second = (f"(staged.py:{line})" for line in (39, 40))
    waits = {f"produce/empty {first}": 6, f"produce/empty {second}": 6, "other warps": 1}
    assert Counter(paths(logs[8])) == {"produce": 1, "produce/issue": 12, **waits}
    assert [each.barrier for each in logs[4].intervals if each.path[-1].name == f"full {second}"] == [0, 1] * 3

    text = "\n".join(summary(timed.plain.kernel, logs))
    assert re.findall(r"^(warp.*?):", text, re.MULTILINE) == ["warps 0-3", "warps 4-7", "warp 8", "warps 9-11"]
    assert re.search(rf" 6 +\d+ +\d+    wait for full {re.escape(first)}, staged.py:57\n", text)
    events = perfetto_trace(timed.plain.kernel, logs)["traceEvents"]
    tracks = {event["args"]["name"]: event["tid"] for event in events if event["name"] == "thread_name"}
    assert [event["tid"] for event in events if event["name"] == "issue"] == [tracks["warp 8"]] * 12


@pytest.mark.parametrize(
    ("target", "wait"),
    [("sm_80", "copy_async"), ("sm_90a", "full"), ("sm_100a", "products"), ("gfx942", "other warps")],
)
def test_the_waits_of_a_product_are_timed_unasked(target, wait):
    timed, logs = simulated(runpy.run_path(str(EXAMPLES / "fused_epilogue.py"))["main"], target)
    assert wait in paths(logs[0]) and not list(timed.warnings(logs))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py"], "neither a file nor one of dense"),
        (["dense", "16", "4096"], "give M, N and K"),
        (["dense", "16", "0", "4096"], "give M, N and K"),
        ([str(STAGED)], "needs a GPU"),
    ],
)
def test_refusals(arguments, message, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    outcome = CliRunner().invoke(app, ["profile", *arguments])
    assert outcome.exit_code == 1 and message in outcome.output


@pytest.mark.gpu
@pytest.mark.parametrize("subject", [[str(EXAMPLES / "matmul.py")], ["dense", "256", "1024", "4096"]])
def test_on_a_gpu_the_trace_fits_within_the_launch(subject, tmp_path):
    outcome = CliRunner().invoke(app, ["profile", *subject, "-o", str(tmp_path)])
    assert outcome.exit_code == 0, outcome.output
    launch = float(re.search(r"([\d.]+) us with timers", outcome.output)[1])
    events = json.loads(next(tmp_path.glob("*.trace.json")).read_text())["traceEvents"]
    assert launch / 5 < max(event["ts"] + event["dur"] for event in events if event["ph"] == "X") < launch * 1.2
    assert any(event.get("cat") == "wait" and event["dur"] > 0 for event in events)
