import json
import os
import time
from functools import partial

import pytest
import torch
from typer.testing import CliRunner

import warploom as wl
from warploom.cli import selftest
from warploom.cli.main import app
from warploom.cli.problems import WrongResult
from warploom.cli.selftest.cases import PRODUCTS, Case, Trial, every_case
from warploom.cli.selftest.worker import JobFailed, Worker
from warploom.quant.kinds import KINDS

SMALL = 3, 128, 128


@pytest.mark.parametrize("product", PRODUCTS)
def test_a_right_result_passes_and_one_wrong_element_does_not(product):
    with wl.simulate("sm_80", sms=2):
        trial = Trial(Case(product, PRODUCTS[product].formats[-1], SMALL), "cpu")
        result = trial.ours()
    trial.ours = lambda: result
    assert trial.verify() > 0
    result.view(-1)[5] += result.abs().max()
    with pytest.raises(WrongResult):
        trial.verify()


@pytest.mark.parametrize("format", ["int4", "fp8", "int8_rowwise", "mxfp4_a4", "nvfp4_a4"])
def test_neither_input_of_a_mixture_loses_by_being_quantised(format):
    with wl.simulate("sm_100a", sms=2):
        assert Trial(Case("moe", format, SMALL), "cpu").verify() < 4e-3


def test_every_public_product_meets_every_kind_of_weight():
    found = {case[:2] for case in every_case()}
    assert found >= {(name, kind) for name in ("linear", "gated_linear", "grouped_linear", "moe") for kind in KINDS}


def test_the_worker_outlives_a_crash_and_a_hang():
    with Worker() as worker:
        with pytest.raises(JobFailed, match="ended, with status 7"):
            worker.run(partial(os._exit, 7), 100)
        assert worker.run(os.getpid, 100) == worker.run(os.getpid, 100) != os.getpid()
        with pytest.raises(JobFailed, match=r"did not end in 0\.1 s"):
            worker.run(partial(time.sleep, 100), 0.1)


def test_a_failure_is_reported_and_the_rest_still_run(monkeypatch, tmp_path):
    def run(worker, job, seconds):
        if job.func is selftest._compile or job.args[0][1:] == ("fp8", (700, 1280, 1408)):
            raise JobFailed("LaunchError: an illegal instruction")
        return {"error": 1e-3, "us": 2.0, "torch_us": 3.0}

    monkeypatch.setattr(Worker, "run", run)
    monkeypatch.setattr(selftest, "_setting", dict)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a card")
    outcome = CliRunner().invoke(app, ["selftest", "fp8_linear", "--json", str(tmp_path / "report.json")])
    assert (
        outcome.exit_code == 1
        and "1 of 4 cases failed" in outcome.output
        and "2.0 us; in torch, 3.0 us" in outcome.output
    )
    cases = json.loads((tmp_path / "report.json").read_text())["cases"]
    assert [case["verdict"] for case in cases.values()] == ["passed", "FAILED", "passed", "passed"]
    assert "illegal instruction" in cases["fp8_linear fp8 700x1280x1408"]["failure"]


@pytest.mark.parametrize(("arguments", "message"), [([], "needs a GPU"), (["conv"], "unknown product 'conv'")])
def test_refusals(arguments, message, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    outcome = CliRunner().invoke(app, ["selftest", *arguments])
    assert outcome.exit_code == 1 and message in outcome.output


@pytest.mark.gpu
def test_a_case_is_checked_and_timed_on_a_gpu():
    result = selftest._measure(Case("linear", "bf16", (16, 1024, 1024)))
    assert 0 < result["error"] < 4e-3 and result["us"] > 0 and result["torch_us"] > 0
