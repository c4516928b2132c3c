import copy
import json
from functools import partial

import pytest
import torch
from typer.testing import CliRunner

import warploom as wl
from warploom.cli import bench, draws
from warploom.cli.contenders import SUITES
from warploom.cli.main import app
from warploom.cli.problems import W4A16, Fp8, Problem, WrongResult
from warploom.cli.results import BASELINE, Report, Result, baseline_of
from warploom.cli.shapes import KINDS
from warploom.runtime import timing

SMALL = {"dense": (5, 72, 128), "w4a16": (5, 72, 256), "fp8": (4, 136, 256), "batched": (3, 20, 24, 32)}
SMALL["moe"] = 4, 3, 2, 5, 128, 128
SMALL["unaligned"], SMALL["draw-moe"] = (5, 72, 70), (16, 3, 2, 1, 64, 64)
SMALL |= dict.fromkeys([*KINDS, *draws.SUITES], (5, 72, 256))


def invoke(*arguments):
    return CliRunner().invoke(app, ["bench", *map(str, arguments)])


@pytest.mark.parametrize("suite", SUITES)
def test_our_contenders_and_their_copies_are_right_on_the_simulator(suite):
    problem = SUITES[suite].problem(SMALL[suite], "cpu")
    for contender in SUITES[suite].ours.values():
        call = contender(problem)
        with wl.simulate():
            assert problem.verify(copy.deepcopy(call)()) <= problem.tolerance
        assert call.keywords["out"].isnan().all()


@pytest.mark.parametrize("suite", ["dense", "w4a16", "fp8", "moe"])
def test_the_baseline_multiplies_the_same_operands(suite):
    problem = SUITES[suite].problem(SMALL[suite], "cpu")
    assert 0 < problem.verify(SUITES[suite].vendor[baseline_of(suite)](problem)()) < 0.6 * problem.tolerance


def test_the_gptq_tensors_hold_the_weight():
    problem = W4A16(SMALL["w4a16"], "cpu")
    qweight, qzeros, scales = (problem.gptq[name] for name in ("qweight", "qzeros", "scales"))
    n, k = torch.meshgrid(torch.arange(problem.n), torch.arange(problem.k), indexing="ij")
    codes, zeros = qweight[k // 8, n] >> k % 8 * 4 & 15, qzeros[k // 128, n // 8] >> n % 8 * 4 & 15
    assert torch.equal((codes - zeros) * scales[k // 128, n].float(), problem.exact_operands()[1])
    assert 0.9 < problem.w.std() < 1.1


def test_fp8_scales_cover_a_partial_block_and_keep_their_layout_in_a_copy():
    problem = Fp8(SMALL["fp8"], "cpu")
    assert problem.w_scale.shape == (2, 2) and problem.w_scale.is_contiguous()
    assert copy.deepcopy(problem.x_scale).stride() == (1, 4)
    assert 0.9 < problem.w[128:].std() < 1.1


@pytest.mark.parametrize("fault", [0.0, torch.nan])
def test_one_wrong_element_is_caught(fault):
    problem = Problem((1024, 2048, 8), "cpu")
    out = problem.expected.bfloat16()
    assert problem.verify(out) == pytest.approx(1.7e-3, rel=0.05)
    out.view(-1)[problem.expected.argmax()] = fault
    with pytest.raises(WrongResult):
        problem.verify(out)


def test_only_right_contenders_are_timed_and_each_set_is_other_memory(monkeypatch):
    def count_outputs(contenders, sets, rounds):
        return {name: len({call(index).data_ptr() for index in range(sets)}) for name, call in contenders.items()}

    def broken(problem):
        raise ImportError("no such symbol")

    monkeypatch.setattr(timing, "compare", count_outputs)
    contenders = {
        "broken": broken,
        "absent": lambda p: None,
        "idle": lambda p: partial(p.output),
        **SUITES["dense"].vendor,
    }
    result = Result("dense", "small", [5, 72, 128])
    bench.measure(Problem(SMALL["dense"], "cpu"), contenders, result)
    assert result.microseconds == {BASELINE: timing.MAX_SETS} and list(result.errors) == [BASELINE]
    assert result.failures["broken"] == "ImportError: no such symbol" and "wrong result" in result.failures["idle"]


def test_selecting_shapes():
    assert [len(bench.select([suite], ())) for suite in SUITES] == [23, 24, 22, 8, 6, 36, *[12] * 7, 42, 42, 42, 12]
    assert {(result.suite, result.shape[-3]) for result in bench.select((), [4, 197])} == {("fp8", 4), ("batched", 197)}


def test_a_draw_follows_its_seed_and_keeps_to_its_bands():
    first, again, other = (bench.select(["draw"], (), seed) for seed in (1, 1, 2))
    assert first == again and [r.shape for r in first] != [r.shape for r in other]
    assert {result.suite for result in first} == set(draws.SUITES) and len(draws.MODELS) >= 12
    for result in first + other:
        low, high = map(int, result.group.removeprefix("M ").split("-"))
        assert low <= result.shape[0] <= high


@pytest.fixture
def saved(tmp_path):
    """Made-up times, in two files."""
    times = [
        ("M = 1", 1, {"warploom": 10, "cublas": 20, "peer": 5}),
        ("M = 1", 2, {"warploom": 10, "cublas": 80}),
        ("M = 2", 3, {"warploom": 20, "cublas": 10, "peer": 40}),
    ]
    results = [Result("dense", group, [1, n, 8], microseconds) for group, n, microseconds in times]
    results[1].failures["peer"] = "no"
    Report({"gpu": "Card [x]"}, results[:2]).save(tmp_path / "a.json")
    Report({"gpu": "Card [x]"}, results[1:]).save(tmp_path / "b.json")
    return tmp_path / "a.json", tmp_path / "b.json"


def test_saved_runs_are_joined_into_means_and_a_plot(saved, tmp_path):
    outcome = invoke("--load", saved[0], "--load", saved[1], "--plot", tmp_path / "plot.png")
    lines = [" ".join(line.split()) for line in outcome.output.splitlines()]
    assert outcome.exit_code == 0 and "gpu: Card [x]" in lines
    assert "1x2x8 10.0 80.0 failed 8.00 8.00 - -" in lines
    assert "M = 1 4.000 4.000 (1 of 2) 2.000 2.00 0.50" in lines
    assert "all 2.000 1.000 (2 of 3) 1.587 0.50 0.50" in lines
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_failure_of_ours_is_the_command_s_failure(tmp_path):
    Report({"gpu": "Card"}, [Result("fp8", "all", [1, 2, 3], failures={"warploom": "no"})]).save(tmp_path / "a.json")
    outcome = invoke("--load", tmp_path / "a.json")
    assert outcome.exit_code == 1 and "failed on 1 of 1 shapes" in outcome.output


def test_bad_arguments_are_named(saved, tmp_path):
    (tmp_path / "junk.json").write_text("[1]")
    Report({"gpu": "Other"}).save(tmp_path / "other.json")
    for arguments, message in [
        (["sparse"], "unknown suite 'sparse'; the suites are dense"),
        (["fp8", "-m", 5], "no shape has M = 5; choose from 4, 64, 128, 4096"),
        (["--plot", tmp_path / "absent" / "plot.png"], "a folder that exists"),
        (["--load", tmp_path / "absent.json"], "absent.json"),
        (["--load", tmp_path / "junk.json"], "junk.json was not written by"),
        (["--load", saved[0], "--load", tmp_path / "other.json"], "measured on Other"),
    ]:
        outcome = invoke(*arguments)
        assert outcome.exit_code == 1 and message in outcome.output


def test_without_a_gpu_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    outcome = invoke("--json", tmp_path / "out.json")
    assert outcome.exit_code == 1 and "needs a GPU" in outcome.output
    assert not (tmp_path / "out.json").exists()


@pytest.mark.gpu
def test_a_real_run(tmp_path):
    outcome = invoke("dense", "-m", 1024, "--no-peers", "--json", tmp_path / "out.json")
    assert outcome.exit_code == 0, outcome.output
    (result,) = json.loads((tmp_path / "out.json").read_text())["results"]
    assert set(result["microseconds"]) == set(result["errors"]) == {"warploom", "warploom-no-pdl", "cublas"}
