"""The examples run on every target, and one short GEMM becomes what is best on each."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from library import assert_sound

import warploom as wl
from warploom.codegen.toolchain import disassemble
from warploom.compiler.banks import bank_conflicts
from warploom.targets import MAIN_TARGETS

EXAMPLES = Path(__file__).parents[1] / "examples"
PRODUCTS = ("matmul", "fused_epilogue")
OTHERS = ("vector_add", "softmax", "topk_routing", "own_epilogue")

# The machine instructions that load the operands, and that multiply them.
LOWERINGS = {
    "sm_80": ("LDGSTS", " HMMA"),
    "sm_90a": ("UTMALDG", "HGMMA"),
    "sm_100a": ("UTMALDG", "UTCHMMA"),
    "gfx942": ("buffer_load", "v_mfma"),
}


def run(name, device):
    """An example checks its own result against torch."""
    runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"](device)


def simulated(name, target):
    with wl.simulate(target) as simulation:
        run(name, "cpu")
    return simulation.launched[0]


@pytest.mark.parametrize("target", MAIN_TARGETS)
@pytest.mark.parametrize("name", OTHERS)
def test_plain_kernels_run_and_build_unchanged(name, target):
    assert simulated(name, target).spill_bytes == 0


@pytest.mark.parametrize("target", MAIN_TARGETS)
@pytest.mark.parametrize("name", PRODUCTS)
def test_one_source_lowers_to_each_targets_best(name, target):
    built, (load, multiply) = simulated(name, target), LOWERINGS[target]
    assert_sound(built, multiply)
    assert load in disassemble(built.build(), built.target)
    assert not built.kernel.conversions
    assert all(access.ways == 1 for access in bank_conflicts(built.kernel))


@pytest.mark.parametrize("name", PRODUCTS)
def test_the_products_are_short_and_name_no_vendor_instruction(name):
    lines = (EXAMPLES / f"{name}.py").read_text().splitlines()
    assert len(lines) <= 40
    assert not re.search(r"mma|tma\b|tcgen|mbarrier|copy_async|self\.target", "\n".join(lines[1:]))


def test_the_readme_runs_and_shows_the_short_gemm(tmp_path):
    code = "".join(re.findall(r"```python\n(.*?)```", (EXAMPLES.parent / "README.md").read_text(), re.DOTALL))
    assert re.search(r"class Matmul.*?\n\n\n", (EXAMPLES / "matmul.py").read_text(), re.DOTALL)[0] in code
    (tmp_path / "readme.py").write_text(code)
    x, w, c = map(runpy.run_path(str(tmp_path / "readme.py")).get, "xwc")
    torch.testing.assert_close(c, (x.float() @ w.float().T).half(), rtol=1e-3, atol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*PRODUCTS, *OTHERS])
def test_on_a_gpu(name):
    run(name, "cuda")
