import re
import shutil
import subprocess
from pathlib import Path

import pytest
from typer.testing import CliRunner

from warploom.cli.main import app

HERE = Path(__file__).parent
MATMUL, SUMS = HERE.parents[1] / "examples" / "matmul.py", HERE / "column_sums.py"


def export(*arguments):
    return CliRunner().invoke(app, ["export", *map(str, arguments)])


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    for script in MATMUL, SUMS:
        outcome = export(script, "--prefix", "engine", "-o", folder)
        assert outcome.exit_code == 0, outcome.output
    return folder


@pytest.fixture(scope="module")
def engine(exported):
    """Built by the command that the header gives."""
    if shutil.which("nvcc") is None:
        pytest.skip("needs nvcc")
    for header in exported.glob("*.h"):
        command = header.read_text().splitlines()[1].removeprefix("//").split()
        subprocess.run([*command, "-Werror", "all-warnings"], cwd=exported, check=True)
    link = ["nvcc", "-I.", HERE / "engine.cpp", *exported.glob("*.o"), "-o", "engine"]
    subprocess.run(link, cwd=exported, check=True)
    return exported / "engine"


def test_header_is_c_and_follows_the_kernel_s_signature(exported):
    header = exported / "engine_column_sums.h"
    subprocess.run(
        ["cc", "-std=c99", "-Wall", "-Werror", "-fsyntax-only", "-include", header, "-xc", "-"], input=b"", check=True
    )
    declared = [line.partition("//")[0].strip(" ,);") for line in header.read_text().splitlines() if line[:4] == "    "]
    assert declared == ["const void* x", "int32_t rows", "float scale", "void* y", "void* workspace", "void* stream"]
    assert "width=32" in header.read_text()


def test_a_tensor_brings_its_shape_and_strides_and_a_none_nothing(tmp_path):
    call = "Scale()(Rows(float16[8, 64].T, None), float32[64:16, 8], 2.0)"
    assert export(HERE / "scaled_rows.py", "--call", call, "-o", tmp_path).exit_code == 0
    header = tmp_path / "warploom_scale.h"
    subprocess.run(
        ["cc", "-std=c99", "-Wall", "-Werror", "-fsyntax-only", "-include", header, "-xc", "/dev/null"], check=True
    )
    assert re.findall(r"^    (.*?),  //", header.read_text(), re.MULTILINE) == [
        "const void* x_values, const int64_t x_values_shape[2], const int64_t x_values_strides[2]",
        "void* out, const int64_t out_shape[2], const int64_t out_strides[2]",
        "float factor",
    ]
    assert "x.scales=None" in header.read_text() and "[64, 8] with strides [16, 1]" in header.read_text()
    assert "`x_values_strides[0]` must be 1" in header.with_suffix(".cu").read_text()


def test_launcher_refuses_what_the_kernel_was_not_built_for(engine):
    lines = subprocess.run([engine], capture_output=True, text=True, check=True).stdout.splitlines()
    answers = dict(line.split(": ", 1) for line in lines)
    assert answers["no rows"] == "ok"
    assert answers["misaligned"] == "`b` must be aligned to 16 bytes"
    assert answers["empty"].startswith("`a_shape[0]` must be from 1 to")
    assert answers["ragged"].startswith("`a_shape[1]` must be a multiple of 8")
    assert answers["odd pitch"].startswith("`a_strides[0]` must be a multiple of 8")
    assert answers["strided"] == "`a_strides[1]` must be 1"
    assert "grid" in answers["negative"] and "assumes that (rows & 1) == 0" in answers["odd"]
    assert "`workspace`" in answers["no workspace"] and answers["workspace"] == str(256 + 6 * 32 * 4)


@pytest.mark.gpu
def test_exported_kernels_run_from_a_cpp_program(engine, exported):
    assert "cp.async.bulk.tensor" in (exported / "engine_matmul.cu").read_text()
    lines = subprocess.run([engine, "run"], capture_output=True, text=True, check=True, timeout=60).stdout.splitlines()
    assert lines == ["matmul: ok", "0 wrong"] * 3 + ["sums: ok", "0 wrong"]


def test_amd_gets_a_hip_launcher(tmp_path):
    assert export(SUMS, "-t", "gfx942", "-o", tmp_path).exit_code == 0
    source = (tmp_path / "warploom_column_sums.hip").read_text()
    assert "hipLaunchKernel(" in source and "hipMemsetAsync(" in source and "cuda" not in source


def test_each_specialisation_gets_its_own_name_and_a_dry_run_takes_any_size(tmp_path):
    script = tmp_path / "large.py"
    script.write_text(
        f"import runpy, torch\nkernel = runpy.run_path({str(SUMS)!r})['ColumnSums']()\n"
        "x, y = torch.ones(100000, 64), torch.zeros(64)\n"
        "for rows, width in (100000, 32), (2, 32), (100000, 64):\n    kernel(x, rows, width, 1.0, y)\n"
        "assert y.any()\n"
    )
    outcome = export(script, "--dry-run", "-o", tmp_path / "out")
    assert outcome.exit_code == 0 and "did not run" in outcome.output
    assert sorted(path.stem for path in tmp_path.glob("out/*.h")) == ["warploom_column_sums", "warploom_column_sums_2"]


def test_a_faulty_kernel_is_not_exported(tmp_path):
    script = tmp_path / "racy.py"
    script.write_text(SUMS.read_text().replace("        self.lock_semaphore(turn, row)\n", ""))
    outcome = export(script, "-o", tmp_path / "out")
    assert outcome.exit_code == 1 and "race on" in outcome.output and not (tmp_path / "out").exists()


def test_users_text_stays_in_comments(tmp_path):
    script = tmp_path / "odd.py"
    text = SUMS.read_text().replace("width: int,", "width: int, label: str,").replace("scale", "stream")
    script.write_text(text.replace("32, 2.0", r"32, '\n#error\\', 2.0"))
    assert export(script, "-o", tmp_path).exit_code == 0
    header = (tmp_path / "warploom_column_sums.h").read_text()
    assert "float stream_2," in header
    assert all(line.startswith("//") for line in header.splitlines() if "#error" in line)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--prefix", "../up"), "--prefix starts a C function's name"),
        (("--kernel", "Matmul"), "no kernel named 'Matmul', only ColumnSums"),
        (("--target", "sm_75"), "unknown target 'sm_75'"),
    ],
)
def test_refusals(arguments, message, tmp_path):
    outcome = export(SUMS, *arguments, "-o", tmp_path)
    assert outcome.exit_code == 1 and message in outcome.output and not list(tmp_path.iterdir())
