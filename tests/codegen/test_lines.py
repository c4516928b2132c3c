"""Line information leads from each instruction to its Python, and changes nothing else."""

import re
import runpy
import shutil
import subprocess
from pathlib import Path

import pytest
from cuda.pathfinder import find_nvidia_binary_utility

import warploom as wl
from warploom.codegen.toolchain import disassemble
from warploom.runtime.built import BuiltKernel

STEP = Path(__file__).parents[2] / "examples" / "tutorial" / "step2_shared.py"


def kernel_of(path, target):
    with wl.simulate(target) as simulation:
        runpy.run_path(str(path))["main"]("cpu")
    return simulation.launched[0].kernel


def instructions(built):
    listing = disassemble(built.build(), built.target)
    return re.findall(r"^\s+(?:/\*[0-9a-f]{4}\*/|[sv]_|ds_|global_|buffer_)[^;\n]*", listing, re.MULTILINE)


@pytest.mark.parametrize("target", ["sm_90a", "gfx942"])
def test_the_machine_code_stays_and_the_cache_keeps_both(target, monkeypatch):
    kernel, builds = kernel_of(STEP, target), []
    for setting in "0", "1", "0":
        monkeypatch.setenv("WARPLOOM_LINE_INFO", setting)
        builds.append(BuiltKernel(kernel, False))
        assert (STEP.name.encode() in builds[-1].binary) == (setting == "1")
    assert instructions(builds[0]) == instructions(builds[1]) != []


def test_an_instruction_names_its_line_wherever_the_file_lies(monkeypatch, tmp_path):
    monkeypatch.setenv("WARPLOOM_LINE_INFO", "1")
    for folder in tmp_path / "plain", tmp_path / "odd $name":
        folder.mkdir()
        path = Path(shutil.copy(STEP, folder))
        (folder / "cubin").write_bytes(BuiltKernel(kernel_of(path, "sm_90a"), False).binary)
        command = [find_nvidia_binary_utility("nvdisasm"), "--print-code", "--print-line-info", folder / "cubin"]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        pieces = re.findall(r'## File "(.*)", line (\d+)\n([^#]*)', listing)
        assert {Path(file) for file, _, _ in pieces} == {path}
        for opcode, call in ("HGMMA", "self.gemm("), ("STG", "self.store_global("), ("BAR.SYNC", "self.sync("):
            places = {(file, int(line)) for file, line, code in pieces if opcode in code}
            assert places and all(Path(file) == path for file, _ in places)
            assert all(call in path.read_text().splitlines()[line - 1] for _, line in places)


def test_any_path_stays_text(monkeypatch, tmp_path):
    monkeypatch.setenv("WARPLOOM_LINE_INFO", "1")
    path = shutil.copy(STEP, tmp_path / 'é\\"\n#error.py')
    assert b"#error.py" in BuiltKernel(kernel_of(path, "sm_90a"), False).binary
