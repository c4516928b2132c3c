"""The examples pass mypy and pyright as files of a user's project, and mistakes in such a file do not."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

MISTAKES = """\
import warploom as wl

class Wrong(wl.Script):
    def __call__(self, x: wl.GlobalTensor, bias: wl.GlobalTensor | None) -> None:
        self.attrs.blocks = x.size
        self.attrs.warps = len(bias.shape)
        self.load_globl(x)
"""


def mypy(project):
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "--config-file=", "."]
    settings = {"MYPYPATH": str(ROOT / "src"), "MYPY_CACHE_DIR": str(ROOT / ".mypy_cache" / "user")}
    output = subprocess.run(command, cwd=project, env=os.environ | settings, capture_output=True, text=True).stdout
    return [(Path(file).name, int(line), text) for file, line, text in re.findall(r"(.*):(\d+): error: (.*)", output)]


def pyright(project):
    (project / "pyrightconfig.json").write_text(json.dumps({"extraPaths": [str(ROOT / "src")]}))
    command = [sys.executable, "-m", "pyright", "--outputjson", "--pythonpath", sys.executable]
    found = json.loads(subprocess.run(command, cwd=project, capture_output=True).stdout)["generalDiagnostics"]
    return [(Path(each["file"]).name, each["range"]["start"]["line"] + 1, each["message"]) for each in found]


@pytest.mark.parametrize("checker", [mypy, pyright])
def test_a_users_project(checker, tmp_path):
    pytest.importorskip(checker.__name__)
    for path in *ROOT.glob("examples/**/*.py"), ROOT / "tests" / "cli" / "scaled_rows.py":
        shutil.copy(path, tmp_path)
    (tmp_path / "mistakes.py").write_text(MISTAKES)
    errors = checker(tmp_path)
    assert [f"{file}:{line}: {text}" for file, line, text in errors if file != "mistakes.py"] == []
    assert {line for _, line, _ in errors} == {5, 6, 7}
