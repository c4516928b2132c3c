"""The language's reference page is complete, and its example runs."""

import inspect
import re
import runpy
from operator import attrgetter
from pathlib import Path

import warploom as wl

DOCS = Path(__file__).parents[2] / "docs"
NAMESPACES = ("approx", "mbarrier", "tma", "wgmma", "tcgen05", "clc", "cluster", "fence")
OWNERS = [wl.Class, *(type(getattr(wl.Class, name)) for name in NAMESPACES)]


def functions(*owners):
    """Their public methods, and the getters of their properties."""
    members = (member for owner in owners for name, member in inspect.getmembers(owner) if not name.startswith("_"))
    return list(filter(inspect.isfunction, (m.fget if isinstance(m, property) else m for m in members)))


def test_every_builtin_has_a_docstring():
    assert len(functions(*OWNERS)) > 100
    assert [function.__qualname__ for function in functions(*OWNERS) if not function.__doc__] == []


def test_every_builtin_names_its_types():
    vague = [f.__qualname__ for f in functions(*OWNERS) if re.search(r"\bAny\b", str(f.__annotations__))]
    assert vague == []


def test_every_builtin_is_documented():
    pages = ("language", "arithmetic", "hardware", "porting", "targets")
    text = "".join((DOCS / f"{page}.md").read_text() for page in pages)
    mentioned = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", text))))
    assert {name for owner in OWNERS for name in dir(owner) if not name.startswith("_")} - mentioned == set()


def test_the_porting_guide_names_only_calls_that_exist():
    right_column = " ".join(re.findall(r"^\|.*\|(.*)\|$", (DOCS / "porting.md").read_text(), re.MULTILINE))
    names = set(re.findall(r"self\.((?:approx\.|tma\.)?\w+)", right_column))
    assert len(names) > 30 and all(attrgetter(name)(wl.Class) is not None for name in names)


def test_the_first_example_runs(tmp_path):
    example = re.search(r"```python\n(.*?)```", (DOCS / "language.md").read_text(), re.DOTALL)[1]
    (tmp_path / "example.py").write_text(example)
    assert runpy.run_path(str(tmp_path / "example.py"))["x"].unique().tolist() == [0.5]
