"""What a product does with unusual tensors, at a first call and after calls that look like it."""

import pytest
import torch
from library import assert_matches
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor

import warploom as wl
from warploom.ops import routes

K = 128


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def rand(request):
    torch.manual_seed(0)
    with wl.simulate("sm_80"):
        yield lambda *shape: torch.randn(*shape, device=request.param).half()


@pytest.fixture(params=["dense", "int4"])
def weight(request, rand):
    """It has been called, so each test's own call finds a route."""
    dense = rand(32, K)
    weight = dense if request.param == "dense" else wl.quantize(dense, "int4")
    for out in None, rand(4, 32):
        wl.linear(rand(4, K), weight, out=out)
    return weight


def expected(x, weight):
    return x.double() @ (weight.double() if isinstance(weight, torch.Tensor) else weight.dequantize(torch.float64)).T


@pytest.fixture
def full_checks(monkeypatch):
    calls, prepare = [], routes.Product.prepare
    monkeypatch.setattr(routes.Product, "prepare", lambda *call: calls.append(call) or prepare(*call))
    return calls


def test_new_numbers_of_rows_take_the_route_of_the_first(rand, weight, full_checks):
    for m in 1, 3, 17, 3:
        x = rand(m, K)
        assert_matches(wl.linear(x, weight), expected(x, weight))
        assert_matches(wl.linear(x, weight, out=rand(m, 32)), expected(x, weight))
    assert not full_checks


def test_a_route_takes_only_tensors_that_lie_as_its_own_did(rand, weight):
    forms = rand(4, K + 8)[:, :K], rand(K, 4).T, rand(4 * K + 1)[1:].view(4, K), rand(2, 2, K), rand(K)
    for x in *forms, rand(3, 2, K).transpose(0, 1), *forms:
        assert_matches(wl.linear(x, weight), expected(x, weight))
    for x, out, message in [
        (rand(4, K - 8), None, "last sizes must agree"),
        (rand(4, K), rand(3, 32), "`out` must have shape"),
        (rand(4, K), rand(4, 32).as_strided((4, 32), (16, 1)), "several results would share an address"),
    ]:
        with pytest.raises(ValueError, match=message):
            wl.linear(x, weight, out=out)


def test_a_lone_row_leaves_no_route_that_misplaces_several(rand):
    w = rand(13, K)
    for m in 1, 5, 1:
        assert_matches(wl.linear(x := rand(m, K), w), expected(x, w))


def test_out_that_overlaps_an_operand_is_refused_and_a_neighbour_is_not(rand, weight, full_checks):
    memory = rand(5, K + 32)
    x, wanted = memory[:4, :K], expected(memory[:4, :K], weight)
    for _ in range(2):
        assert_matches(wl.linear(x, weight, out=memory[1:, K:]), wanted)
        before = memory.clone()
        with pytest.raises(ValueError, match="`out` shares memory with `x`"):
            wl.linear(x, weight, out=memory[1:, K - 8 : K + 24])
        assert torch.equal(memory, before)
    assert len(full_checks) == 1


def test_wrapper_subclasses_are_computed(rand, weight):
    x = rand(4, K)
    assert_matches(wl.linear(AsyncCollectiveTensor(x), weight), expected(x, weight))
    assert_matches(wl.linear(TwoTensor(x, -x), weight).b, expected(-x, weight))


@pytest.mark.parametrize("offset", [0, 4])
def test_freed_storage_is_refused(rand, weight, offset):
    x = rand(4 + offset, K)[offset:]
    x.untyped_storage().resize_(0)  # as FSDP and offloading do
    with pytest.raises(ValueError, match=r"`x` needs .* its storage has been freed"):
        wl.linear(x, weight)


def test_a_negated_view_keeps_its_sign(rand, weight):
    x, out = rand(4, K), rand(4, 32)
    assert_matches(wl.linear(torch._neg_view(x), weight), expected(-x, weight))
    wl.linear(x, weight, out=torch._neg_view(out))
    assert_matches(out, expected(-x, weight))


@pytest.mark.parametrize("tracer", ["make_fx", "pre-dispatch", "jit"])
@pytest.mark.filterwarnings("ignore")
def test_a_tracer_records_the_product(rand, weight, tracer):
    def layer(x):
        return wl.linear(x, weight)

    example, x = rand(4, K), rand(4, K)
    graph = torch.jit.trace(layer, example) if tracer == "jit" else make_fx(layer, pre_dispatch="-" in tracer)(example)
    assert_matches(graph(x), expected(x, weight))


def test_vmap_is_refused_by_name(rand, weight):
    with pytest.raises(TypeError, match="`x` must be a plain strided tensor"):
        torch.vmap(lambda x: wl.linear(x, weight))(rand(2, 4, K))


def test_autograd_sees_that_out_was_overwritten(rand, weight):
    out, scale = rand(4, 32), rand(4, 32).requires_grad_()
    loss = (scale * out).sum()
    wl.linear(rand(4, K), weight, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_no_gradient_flows_through_values_that_out_has_lost(rand, weight):
    source = rand(4, 32).requires_grad_()
    wl.linear(rand(4, K), weight, out=source * 2).sum().backward()
    assert not source.grad.any()


def test_a_call_without_gradients_leaves_no_route_round_autograd(rand, weight):
    x = rand(4, K).requires_grad_()
    with torch.no_grad():
        wl.linear(x, weight)
    with pytest.raises(wl.Error, match="has no gradient"):
        wl.linear(x, weight).sum().backward()


def test_autocast_chooses_the_dtype(rand, weight):
    x = rand(4, K).bfloat16().float()
    for dtype in torch.bfloat16, torch.float16:
        with torch.autocast(x.device.type, dtype=dtype):
            out = wl.linear(x, weight)
        assert out.dtype == dtype
        assert_matches(out, expected(x, weight.to(dtype) if isinstance(weight, torch.Tensor) else weight))
    with pytest.raises(TypeError, match=r"`x` must be torch.float16 or"):
        wl.linear(x, weight)


def test_a_compiled_forward_pass_beside_trainable_adapters(rand, weight):
    adapter = rand(K, K).requires_grad_()

    def model(x):
        return wl.linear(x + x @ adapter, weight)

    torch.compiler.reset()
    out = torch.compile(model, fullgraph=True, backend="aot_eager")(x := rand(4, K))
    assert torch.equal(out, model(x))
    with pytest.raises(wl.Error, match="has no gradient"):
        out.sum().backward()


def test_the_operators_check_a_weights_tensors(rand):
    x, int4, fp8 = rand(4, K), wl.quantize(rand(32, K), "int4"), wl.quantize(rand(32, K), "fp8")
    with pytest.raises(ValueError, match=r"`scales` must have shape \[1, 1\], not \[32, 1\]"):
        torch.ops.warploom.fp8_weight_linear(x, fp8.values, fp8.scales.expand(32, 1), None, None, None)
    with pytest.raises(ValueError, match=r"`words` must have shape \[1, 3, 256\]"):
        torch.ops.warploom.int4_linear(x, int4.words, int4.scales, None, None, 48, K, None, None)
    with pytest.raises(ValueError, match="`scales` must be contiguous"):
        torch.ops.warploom.int4_linear(x, int4.words, int4.scales.mT.contiguous().mT, None, None, 32, K, None, None)


def test_the_tables_of_routes_are_bounded(rand, monkeypatch, fresh_layers):
    monkeypatch.setattr(routes, "MOST_KEYS", 2)
    for n in 8, 16, 24:
        wl.linear(rand(2, K), rand(n, K))
    assert [key[0][0] for key in wl.ops.products.LINEAR.routes] == [16, 24]
