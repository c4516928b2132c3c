import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from warploom.cli.main import app
from warploom.targets import MAIN_TARGETS

EXAMPLES = Path(__file__).parents[2] / "examples"

# It adds to `x` in place, so a candidate that ran on the script's own tensor would show.
TUNED = """\
import sys
import torch
import warploom as wl

@wl.autotune("variant", sys.argv[1:] or ["sound"])
class AddTranspose(wl.Script):
    def __init__(self, variant):
        assert variant != "unfit", "too large"
        self.variant = variant

    def __call__(self, x: ~wl.float32):
        self.attrs.blocks, self.attrs.warps = 1, 2
        view, tile = self.global_view(x, shape=[32, 32]), self.shared_tensor(dtype=wl.float32, shape=[32, 32])
        values = self.load_global(view, offsets=[0, 0], shape=[32, 32])
        self.store_shared(tile, values)
        if self.variant != "racy" and (self.variant != "racy on amd" or self.target.vendor != "amd"):
            self.sync()
        self.printf("%d multiprocessors\\n", self.target.sms)
        total = values + self.load_shared(tile.transpose()) * (2 if self.variant == "wrong" else 1)
        self.store_global(view, total, offsets=[0, 0])

x = torch.rand(32, 32, device="cuda:0").to("cuda").cuda()
expected = x + x.T
AddTranspose()(x)
torch.cuda.synchronize()
assert torch.equal(x, expected)
"""


@pytest.fixture
def check(tmp_path):
    def run(*arguments, text=TUNED):
        (tmp_path / "script.py").write_text(text)
        outcome = CliRunner().invoke(app, ["check", str(tmp_path / "script.py"), *arguments])
        return outcome.exit_code, outcome.output

    return run


def verdicts(output):
    return [tuple(line.split()[:2]) for line in output.splitlines() if line.startswith(("passed", "FAILED", "skipped"))]


def test_the_script_s_own_simulation_follows_the_chosen_targets():
    outcome = CliRunner().invoke(app, ["check", str(EXAMPLES / "vector_add.py"), "--target", "all"])
    assert outcome.exit_code == 0 and verdicts(outcome.output) == [("passed", target) for target in MAIN_TARGETS]


def test_a_script_written_for_a_gpu_runs_and_prints(check):
    status, output = check("--sms", "2")
    assert status == 0 and "2 multiprocessors" in output and "script.py:24" in output and output.endswith("1 passed\n")


def test_a_fault_on_one_target_fails_the_run_and_spares_the_others(check):
    status, output = check("-t", "gfx942", "-t", "sm_80", "--", "racy on amd")
    assert status == 1 and verdicts(output) == [("FAILED", "gfx942"), ("passed", "sm_80")]
    assert "race on `tile`[" in output and "script.py:15" in output and "script.py:19" in output


def test_every_candidate_is_checked_on_request(check):
    candidates = ["--", "sound", "unfit", "racy", "wrong", "sound too"]
    assert check(*candidates)[0] == 0
    status, output = check("--all-candidates", *candidates)
    assert status == 1 and output.endswith("1 skipped, 2 passed, 2 failed\n")
    assert "variant='unfit'): `__init__` refuses this candidate: too large" in output
    assert "race on `tile`" in output and "where the first leaves" in output


def test_a_fault_that_the_script_swallows_still_counts(check):
    text = TUNED.replace("AddTranspose()(x)", "try: AddTranspose()(x)\nexcept Exception: sys.exit(0)")
    assert check("--", "racy", text=text)[0] == 1


def test_library_calls_are_checked_and_placed_in_the_script(check):
    status, output = check(text="import torch, warploom as wl\nwl.matmul(*torch.ones(2, 16, 16).half())\n")
    assert status == 0 and "script.py:2" in output


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        (TUNED, ["--", "wrong"], "assert torch.equal(x, expected)"),
        (TUNED + "sys.exit(3)", [], "exited with 3"),
        (TUNED.replace("self.sync()", "self.synk()"), [], "script.py:17"),
        ("def broken(:\n", [], "SyntaxError"),
        ("import warploom\n", [], "calls no kernel"),
        (TUNED, ["-t", "sm_80", "-t", "h100"], "unknown target 'h100'"),
    ],
    ids=["assertion", "exit status", "compile error", "syntax error", "no call", "unknown target"],
)
def test_failures_are_named(check, text, arguments, message):
    status, output = check(*arguments, text=text)
    assert status == 1 and message in output and "runpy" not in output


def test_progress_shows_on_a_terminal():
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "warploom.cli.main", "check", EXAMPLES / "vector_add.py"]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=theirs, env={**os.environ, "TERM": "xterm"})
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:
        assert b"VectorAdd: blocks" in terminal.read(1 << 16)
    assert done.returncode == 0 and done.stdout.endswith(b"1 passed\n")


ROWS = Path(__file__).with_name("scaled_rows.py").read_text() + "\nassert __name__ != '__main__'\n"


def test_calls_from_the_command_line(check):
    calls = "scaled(float16[3, 20], float32[3])", "Scale(columns=4)(Rows(int8[3:64, 5:2], None), bfloat16[5, 3].T, 1)"
    status, output = check("--all-candidates", *(f"--call={call}" for call in calls), text=ROWS)
    assert status == 0 and output.endswith("3 passed\n")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("scaled(float16[3", "cannot read 'scaled(float16[3'"),
        ("scaled(float16[3, -1], None)", "SIZE or SIZE:STRIDE"),
        ("scaled(half[3], None)", "name 'half' is not defined"),
        ("Scale()(float16[3, 4], float16[3, 4], 1)", "`x` must be a Rows(values, scales)"),
        ("Scale()", "calls no kernel"),
    ],
)
def test_a_mistaken_call_is_explained(check, call, message):
    status, output = check("--call", call, text=ROWS)
    assert status == 1 and message in output
