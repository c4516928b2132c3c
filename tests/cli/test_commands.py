import sys

import pytest
import torch
from handwritten import HOPPER, source
from typer.testing import CliRunner

from warploom.cli.main import app
from warploom.codegen import clang
from warploom.runtime import cache
from warploom.targets import MAIN_TARGETS


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.mark.parametrize(("arguments", "targets"), [((), MAIN_TARGETS), ((3, 40, 72, "--target", "sm_89"), ("sm_89",))])
def test_gemm_without_a_gpu_simulates_and_says_so(no_gpu, arguments, targets):
    outcome = invoke("gemm", *arguments)
    assert outcome.exit_code == 0, outcome.output
    assert "CPU simulator" in outcome.output
    rows = [line for line in outcome.output.splitlines() if " correct " in line]
    assert tuple(row.split()[0] for row in rows) == targets
    assert all(" registers, " in row and " 0 B spilled" in row for row in rows)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((4096, 4096, 4096), "4096x4096x4096 would take more than"),
        ((1, 1, 10**30), "to simulate"),
        ((64, 64), "three positive numbers"),
        ((64, 0, 64), "got 64 0 64"),
        (("--target", "sm_75"), "unknown target 'sm_75'"),
    ],
)
def test_gemm_refuses(no_gpu, arguments, message):
    outcome = invoke("gemm", *arguments)
    assert outcome.exit_code == 1 and message in outcome.output


def test_gemm_without_a_toolchain_names_the_extra(no_gpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "ziglang", None)
    clang._tools.cache_clear()
    outcome = invoke("gemm", 5, 3, 9, "--target", "gfx90a")
    assert outcome.exit_code == 1 and "pip install '.[amd]'" in outcome.output, outcome.output


@pytest.mark.gpu
def test_gemm_on_a_gpu_is_timed_beside_cublas():
    outcome = invoke("gemm", 512, 512, 512)
    assert outcome.exit_code == 0 and "x cuBLAS" in outcome.output, outcome.output


def test_cache_lists_and_clears(tmp_path, monkeypatch):
    monkeypatch.setenv("WARPLOOM_CACHE_DIR", str(tmp_path))
    cache.build_cached("fill", source(HOPPER), HOPPER)
    listing = invoke("cache", "list").output
    assert listing.split()[:2] == ["fill", "sm_90a"] and invoke("cache").output == listing
    assert invoke("cache", "clear").output.startswith("Deleted 1 kernels")
    assert invoke("cache").output.startswith("0 kernels")
