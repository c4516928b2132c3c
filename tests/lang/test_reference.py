"""The language's reference page is complete, and its example runs."""

import re
import runpy
from pathlib import Path

import warploom as wl

DOCS = Path(__file__).parents[2] / "docs"


def test_every_builtin_is_documented():
    pages = ("language", "hardware", "porting", "targets")
    text = "".join((DOCS / f"{page}.md").read_text() for page in pages)
    mentioned = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", text))))
    owners = [wl.Class, *(getattr(wl.Class, name) for name in ("mbarrier", "tma", "wgmma", "cluster", "fence"))]
    assert {name for owner in owners for name in dir(owner) if not name.startswith("_")} - mentioned == set()


def test_the_first_example_runs(tmp_path):
    example = re.search(r"```python\n(.*?)```", (DOCS / "language.md").read_text(), re.DOTALL)[1]
    (tmp_path / "example.py").write_text(example)
    assert runpy.run_path(str(tmp_path / "example.py"))["x"].unique().tolist() == [0.5]
