"""Each step of the tutorial runs, and checks its own result against torch."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from library import assert_sound

import warploom as wl
from warploom.runtime.arguments import target_of
from warploom.targets import MAIN_TARGETS

ROOT = Path(__file__).parents[1]
STEPS = {path.stem: runpy.run_path(str(path)) for path in sorted(ROOT.glob("examples/tutorial/*.py"))}
RUNS = [(step, target) for step, names in STEPS.items() for target in names.get("TARGETS", MAIN_TARGETS)]


@pytest.mark.parametrize(("step", "target"), RUNS)
def test_on_the_simulator(step, target):
    with wl.simulate(target, sms=2) as simulation:  # so that a persistent block takes several tiles
        STEPS[step]["main"]("cpu")
    if target == "sm_90a":
        assert_sound(simulation.launched[0])


@pytest.mark.gpu
@pytest.mark.parametrize("step", STEPS)
def test_on_a_gpu(step):
    if (step, target_of(torch.device("cuda", 0)).name) not in RUNS and "TARGETS" in STEPS[step]:
        pytest.skip("the step is written for another GPU")
    STEPS[step]["main"]("cuda")


def test_the_page_quotes_the_steps_as_they_are():
    def unindented(text):
        return "\n".join(line.strip() for line in text.splitlines())

    sections = (ROOT / "docs" / "tutorial.md").read_text().split("\n## ")[1:-1]
    for section, names in zip(sections, STEPS.values(), strict=True):
        quotes, source = re.findall(r"```python\n(.*?)```", section, re.DOTALL), Path(names["__file__"]).read_text()
        assert quotes and [quote for quote in quotes if unindented(quote) not in unindented(source)] == []
