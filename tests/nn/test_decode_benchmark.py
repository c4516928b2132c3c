import contextlib
import runpy
from pathlib import Path

import warploom as wl


def test_every_contender_decodes_the_same_model(monkeypatch, capsys):
    monkeypatch.setattr(wl, "simulate", contextlib.nullcontext, raising=False)
    monkeypatch.setattr(wl, "dependent_launch", contextlib.nullcontext, raising=False)
    assert runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/decode.py"))["main"](["--tiny"]) == 0
    table, profile = capsys.readouterr().out.split("int4 at batch 1")
    cosines = [float(line.split("|")[-2]) for line in table.splitlines() if "x |" in line]
    assert len(cosines) == 2 + 4 * 4 and min(cosines) > 0.98
    assert "aten::" in profile
