"""Programs written against the release still run, and its files still open. data/release holds both."""

import json
import runpy
from pathlib import Path

import pytest
import torch
from public_names import commands, find, parameters
from safetensors.torch import load_file
from typer.testing import CliRunner

import warploom as wl
from warploom.cli.main import app

RELEASE = Path(__file__).parent / "data" / "release"
SURFACE = json.loads((RELEASE / "surface.json").read_text())
EXPECTED = load_file(RELEASE / "expected.safetensors")
PROGRAMS = {path.stem: path for path in sorted(RELEASE.glob("examples/**/*.py"))}

every_kind = pytest.mark.parametrize("kind", ["dense", "int4", "act-order", "fp8"])


@pytest.fixture(autouse=True)
def simulated():
    with wl.simulate("sm_90a", sms=2), torch.no_grad():
        yield


def breaks(old, new):
    """Why a call that fitted the parameters `old` could fail with `new`, or mean something else."""
    now = {name: (position, kind, default) for position, (name, kind, default) in enumerate(new)}
    for position, (name, kind, default) in enumerate(old):
        if kind.startswith("VAR_"):
            if kind not in [each[1] for each in new]:
                yield f"*{name} is gone"
        elif name not in now:
            yield f"{name} is gone"
        elif kind != "KEYWORD_ONLY" and now[name][:2] != (position, kind):
            yield f"{name} has moved"
        elif default is not None and now[name][2] != default:
            yield f"the default of {name} was {default}, and is {now[name][2]}"
    for name, kind, default in new:
        if default is None and not kind.startswith("VAR_") and name not in [each[0] for each in old]:
            yield f"{name} is new, and has no default"


def test_a_changed_signature_is_noticed():
    old = parameters(lambda a, b=1, *, c=None: None)
    assert not list(breaks(old, parameters(lambda a, b=1, d=2, c=None: None)))
    assert len(list(breaks(old, parameters(lambda b=1, a=0, *, c=1, d: None)))) == 4


def test_every_name_takes_the_calls_that_it_took():
    faults = {}
    for path, old in SURFACE["names"].items():
        try:
            found = find(path)
        except AttributeError:
            faults[path] = "is gone"
            continue
        if old is not None and (reasons := list(breaks(old, parameters(found)))):
            faults[path] = reasons
    assert faults == {}


def test_every_command_keeps_its_options():
    now = commands()
    assert {name: old for name, old in SURFACE["commands"].items() if not {*old} <= {*now[name]}} == {}


@pytest.mark.parametrize(("name", "old"), SURFACE["operators"].items())
def test_an_operator_keeps_its_schema(name, old):
    assert getattr(torch.ops.warploom, name).default._schema.is_backward_compatible_with(torch._C.parse_schema(old))


@pytest.mark.parametrize("name", PROGRAMS)
def test_an_example_runs(name):
    runpy.run_path(str(PROGRAMS[name]))["main"]("cpu")  # it checks its own result against torch


def load(name):
    return torch.load(RELEASE / name, weights_only=name == "states.pt")


def assert_as_released(kind, weight, output):
    dense = weight if kind == "dense" else weight.dequantize(torch.float32)
    assert torch.equal(dense, EXPECTED[f"{kind}.weight"])
    torch.testing.assert_close(output, EXPECTED[f"{kind}.output"], rtol=2e-3, atol=2e-3)


@every_kind
def test_a_pickled_weight_opens_and_the_operators_take_its_tensors(kind):
    weight, x, bias, ops = load("weights.pt")[kind], EXPECTED["x"], EXPECTED["bias"], torch.ops.warploom
    assert_as_released(kind, weight, wl.linear(x, weight, bias))
    if kind == "dense":
        output = ops.linear(x, weight, bias, None, None)
    elif kind == "fp8":
        output = ops.fp8_weight_linear(x, weight.values, weight.scales, bias, None, None)
    else:
        output = ops.int4_linear(x, weight.words, weight.scales, weight.columns, bias, *weight.shape, None, None)
    assert_as_released(kind, weight, output)


@every_kind
def test_a_pickled_layer_opens_and_takes_its_state(kind):
    layer, state = load("layers.pt")[kind], load("states.pt")[kind]
    assert_as_released(kind, layer.weight, layer(EXPECTED["x"]))
    torch.testing.assert_close(layer.state_dict(), state, rtol=0, atol=0)
    layer.to("meta").load_state_dict(state, assign=True)
    assert_as_released(kind, layer.weight, layer(EXPECTED["x"]))


@pytest.mark.parametrize("kind", ["int4", "fp8"])
def test_a_saved_model_loads(kind):
    expected = load_file(RELEASE / "logits.safetensors")
    logits = wl.from_pretrained(RELEASE / kind)(expected["tokens"]).logits
    assert (logits - expected[kind]).norm() < 0.01 * expected[kind].norm()


def test_a_benchmark_report_opens():
    outcome = CliRunner().invoke(app, ["bench", "--load", str(RELEASE / "bench.json")])
    assert outcome.exit_code == 0
    assert "1x4096x4096 10.0 30.0 failed 3.00" in " ".join(outcome.output.split())
