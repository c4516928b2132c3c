"""The products among the rest of torch: as operators, under torch.compile, in CUDA graphs, and tuned."""

import pytest
import torch

import warploom as wl
from warploom.ops.api import prepare_linear
from warploom.runtime import cache, tuner

KINDS = ["dense", "int4", "fp8"]
K = 256


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    with wl.simulate(sms=2):
        yield request.param


def randn(*shape, device):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, torch.bfloat16)


def weight(kind, device, n=64, k=K):
    dense = randn(n, k, device=device)
    return dense if kind == "dense" else wl.quantize(dense, kind)


@pytest.mark.parametrize("name", ["matmul", "linear", "int4_linear", "fp8_weight_linear", "fp8_linear"])
def test_opcheck(device, name, monkeypatch):
    def same_bytes(a, b, **_):
        return torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))

    monkeypatch.setattr(torch, "allclose", same_bytes)  # opcheck looks for mutation with it, and it lacks FP8
    x, bias = randn(3, K, device=device), randn(64, device=device)
    dense, int4, fp8 = (weight(kind, device) for kind in KINDS)
    arguments = {
        "matmul": (x, dense.T, torch.float32),
        "linear": (x, dense, bias, "relu", None),
        "int4_linear": (x, int4.words, int4.scales, int4.columns, bias, 64, K, None, None),
        "fp8_weight_linear": (x, fp8.values, fp8.scales, None, None, None),
        "fp8_linear": (x.to(fp8.values.dtype), x[:, :2].float(), fp8.values, fp8.scales, torch.bfloat16),
    }
    results = torch.library.opcheck(getattr(torch.ops.warploom, name).default, arguments[name])
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("kind", KINDS)
def test_one_whole_graph_serves_every_m(device, kind):
    w, bias = weight(kind, device), randn(64, device=device)

    def layer(x):
        return wl.linear(x * 2, w, bias, activation="silu") * 2

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager" if device == "cpu" else "inductor")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for m in 3, 20:
            x = randn(m, K, device=device)
            torch._dynamo.mark_dynamic(x, 0)
            assert torch.equal(compiled(x), layer(x))


@pytest.mark.parametrize("kind", KINDS)
def test_asking_for_a_gradient_is_an_error(device, kind):
    out = wl.linear(randn(3, K, device=device).requires_grad_(), weight(kind, device))
    with pytest.raises(wl.Error, match="is for inference and has no gradient"):
        out.sum().backward()


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("warm", [True, False])
def test_a_graph_replays_with_new_input(kind, warm):
    w, x = weight(kind, "cuda"), randn(5 if warm else 43, K, device="cuda")
    if warm:
        wl.linear(x, w)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = wl.linear(x, w)
    x.neg_()
    graph.replay()
    assert out.any()
    assert torch.equal(out, wl.linear(x, w))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_a_chain_of_overlapping_launches_sees_each_result(kind):
    w, x = weight(kind, "cuda", 2048, 2048), randn(16, 2048, device="cuda") * 2.0**-40

    def chain():
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = x
            for _ in range(12):  # the allocator soon hands out what an earlier link still reads
                y = wl.linear(y, w)
        graph.replay()
        return y.clone()

    with wl.dependent_launch(False):
        expected = chain()
    assert expected.isfinite().all()
    assert torch.equal(chain(), expected)


@pytest.mark.gpu
def test_operands_on_two_devices_are_refused():
    with pytest.raises(ValueError, match="`weight` is on cpu, but `x` is on cuda:0"):
        wl.linear(randn(3, K, device="cuda"), weight("dense", "cpu"))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_tuning_measures_once_and_is_remembered(kind, monkeypatch, tmp_path, fresh_layers):
    monkeypatch.setenv("WARPLOOM_CACHE_DIR", str(tmp_path))
    w, x = weight(kind, "cuda", 2048, 2048), randn(24, 2048, device="cuda")
    untuned = wl.linear(x, w, out_dtype=torch.float32)
    assert not cache.winners()
    with wl.tuning():
        tuned = wl.linear(x, w, out_dtype=torch.float32)
    assert len(cache.winners()) == 1
    torch.testing.assert_close(tuned, untuned, rtol=1e-3, atol=2e-2)

    monkeypatch.delattr(tuner, "fastest")
    fresh_layers()
    with wl.tuning():
        assert torch.equal(wl.linear(x, w, out_dtype=torch.float32), tuned)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_tuning_takes_an_empty_k(kind, monkeypatch, tmp_path):
    monkeypatch.setenv("WARPLOOM_CACHE_DIR", str(tmp_path))
    w = {
        "dense": randn(16, 0, device="cuda"),
        "fp8": wl.Fp8Weight(torch.empty(16, 0).to(torch.float8_e4m3fn), torch.empty(1, 0)).to("cuda"),
        "int4": wl.Int4Weight(torch.empty(0, 1, 256).int(), torch.empty(0, 16, 2), None, (16, 0), 128, 128).to("cuda"),
    }
    with wl.tuning():
        assert not wl.linear(randn(4, 0, device="cuda"), w[kind]).any()


def test_a_stored_winner_serves_its_rows_unless_it_no_longer_exists(monkeypatch, tmp_path, fresh_layers):
    def layer():
        fresh_layers()
        with wl.simulate():
            return prepare_linear(randn(3, K, device="cpu"), weight("dense", "cpu")).layer

    monkeypatch.setenv("WARPLOOM_CACHE_DIR", str(tmp_path))
    first = layer()
    cache.remember(first.key, {"3": repr(first.ranked(3)[5]), "4": "a plan that has gone"})
    assert [layer().choice(m) for m in (3, 4, 5)] == [first.ranked(3)[5], first.choice(4), first.choice(5)]
