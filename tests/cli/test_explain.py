import re
import runpy
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest
from typer.testing import CliRunner

import warploom as wl
from warploom.cli.explain import pictures
from warploom.cli.main import app
from warploom.ir.memory import SharedMemory
from warploom.isa.mma import ACCUMULATOR_16X8
from warploom.layout.shared import swizzled
from warploom.runtime import modes
from warploom.sim.timeline import Timeline

EXAMPLES = Path(__file__).parents[2] / "examples"

CLUMSY = """\
import torch
import warploom as wl

class Clumsy(wl.Script):
    def __call__(self, label: str, x: ~wl.float32):
        self.attrs.blocks, self.attrs.warps = 1, 1
        view = self.global_view(x, shape=[32, 32])
        tile = self.shared_tensor(dtype=wl.float32, shape=[32, 32], layout=wl.layout.row_major(wl.float32, [32, 32]))
        rows = self.load_global(view, offsets=[0, 0], shape=[32, 32])  # </div><script>alert(1)</script>
        self.annotate_layout(rows, wl.layout.spatial(32, 1).local(1, 32))
        self.store_shared(tile, rows)  # "><img src=x onerror=alert(2)>
        self.sync()
        columns = self.load_shared(tile, layout=wl.layout.local(32, 1).spatial(1, 32))
        self.store_global(view, rows + columns, offsets=[0, 0])

Clumsy()("<img src=x onerror=alert(3)>", torch.ones(32, 32))
"""


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def figure(self, label):
        return re.search(rf"^{label}(\S+)", self.text, re.MULTILINE)[1]


def explain(script, folder, *arguments, status=0):
    outcome = CliRunner().invoke(app, ["explain", str(script), "-o", str(folder), *arguments])
    assert outcome.exit_code == status, outcome.output
    return Page(*folder.glob("*.html"))


@pytest.mark.parametrize(
    ("target", "instruction"), [("sm_80", "mma.sync"), ("sm_90a", "wgmma"), ("sm_100a", "tcgen05"), ("gfx942", "mfma")]
)
def test_page_of_a_product(target, instruction, tmp_path):
    page = explain(EXAMPLES / "matmul.py", tmp_path, "-t", target)
    assert "self.gemm(a_tile, b_tile, total)" in page.text and instruction in page.text
    assert page.figure("Checker") == "passed" and 32 < int(page.figure("Registers")) <= 512
    assert {"load", "product", "store"} <= {attributes.get("class") for tag, attributes in page.tags if tag == "a"}
    assert all(a.get("href", "#").startswith("#") and "src" not in a for _, a in page.tags)


def test_conflicts_and_conversions_are_shown_and_users_text_stays_text(tmp_path):
    script = tmp_path / '<b onclick="x">.py'
    script.write_text(CLUMSY)
    page = explain(script, tmp_path)
    assert re.search(r"8 waysstore\s*<b onclick.*:11", page.text)
    assert page.figure("Layout conversions") == "1" and "changes layout through shared memory" in page.text
    assert all(f"alert({number})" in page.text for number in (1, 2, 3))
    assert [tag for tag, _ in page.tags if tag in ("script", "img")] == ["script"]
    assert not [name for _, attributes in page.tags for name in attributes if name.startswith("on")]


def test_a_faulty_kernel_gets_its_page_with_the_report(tmp_path):
    script = tmp_path / "racy.py"
    script.write_text(CLUMSY.replace("self.sync()", "pass"))
    page = explain(script, tmp_path, status=1)
    assert page.figure("Checker") == "fault" and "race on `tile`" in page.text


def test_a_dry_run_has_no_timeline(tmp_path):
    page = explain(shutil.copy(EXAMPLES / "vector_add.py", tmp_path), tmp_path, "--dry-run")
    assert page.figure("Checker") == "not" and "Timeline" not in page.text


def test_timeline_keeps_the_order_of_a_pipeline():
    timeline, main = Timeline(), runpy.run_path(str(EXAMPLES / "tutorial" / "step6_persistent.py"))["main"]
    with wl.simulate(sms=2), modes.setting(modes.INTERCEPTOR, lambda call: call.simulate(call.lower(), timeline)):
        main("cpu")
    producer = timeline.roles()["warp 8"]
    assert [step.label for step in producer if step.kind == "load"][:6] == list("012301")
    for steps in timeline.stages().values():
        loads, products = ([step for step in steps if step.kind == kind] for kind in ("load", "product"))
        assert all(a.end <= b.start or b.end <= a.start for a in loads for b in products)
        assert loads[0].end <= min(step.start for step in products) < loads[1].start
    assert len(timeline.stages()) == 4


def test_consumers_and_rings_get_rows_of_their_own(tmp_path):
    page = explain(Path(__file__).with_name("staged.py"), tmp_path)
    rows = [attributes["title"] for tag, attributes in page.tags if tag == "span" and "title" in attributes]
    assert rows[:3] == ["warps 0-3", "warps 4-7", "warp 8"] and len(set(rows[3:])) == 4
    assert "Occupancy, set by registers18% 1 block a multiprocessor" in page.text


def test_pictures_show_the_documented_fragment_and_swizzle():
    fragment = {(patch.row, patch.column): patch.label for patch in pictures.by_thread(ACCUMULATOR_16X8)}
    assert (fragment[0, 2], fragment[1, 0], fragment[8, 6]) == ("1:0-1", "4:0-1", "3:2-3")
    banks = pictures.by_bank(SharedMemory(wl.float16, swizzled(wl.float16, [8, 64], 128), None))
    assert [patch.label for patch in banks if patch.column == 0] == [f"{4 * row}-{4 * row + 3}" for row in range(8)]
