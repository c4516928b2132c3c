"""Launches that may overlap must not share a workspace, and those that cannot must find it clean."""

import pytest
import torch

from warploom.ops.api import prepare_linear
from warploom.pipeline import StreamK

pytestmark = pytest.mark.gpu


def streamed(m=16, n=1280, k=8192, seed=0):
    """A product on few enough blocks to run beside another, as a warm call makes it, and its first result."""
    generator = torch.Generator("cuda").manual_seed(seed)
    x, w = (torch.randn(rows, k, device="cuda", generator=generator).half() for rows in (m, n))
    layer, rows, tensors = prepare_linear(x, w)
    plan = next(plan for plan in layer.ranked(rows) if plan.tiling.splits == 1)._replace(schedule=StreamK)
    launch = layer.program(plan).bind(rows, x.device, dependent=True)

    def call():
        given = [x, w, torch.empty_like(tensors[-1])]
        launch(given, [tensor.data_ptr() for tensor in given])
        return given[-1]

    torch.testing.assert_close(first := call(), (x.float() @ w.float().T).half(), atol=0.1, rtol=2e-3)
    return call, first


def all_equal(results, expected):
    torch.cuda.synchronize()
    return bool(torch.stack(results).eq(expected).all())


@pytest.mark.parametrize("shape", [(16, 1280, 8192), (100, 5000, 4096), (700, 7000, 2048)])
def test_results_repeat_bit_for_bit(shape):
    call, first = streamed(*shape)
    assert all_equal([call() for _ in range(50)], first)


def test_two_streams_at_once():
    products = [(torch.cuda.Stream(), *streamed(n=256, seed=seed), []) for seed in range(2)]
    torch.cuda.synchronize()
    for turn in range(100):
        for stream, call, _, results in products:
            with torch.cuda.stream(stream):
                torch.cuda._sleep(5_000_000 if turn == 0 else 0)  # so that the launches queue up
                results.append(call())
    assert all(all_equal(results, first) for *_, first, results in products)


def test_graphs_from_one_stream_replay_on_others_beside_it():
    (eager, expected), *products = (streamed(n=256, seed=seed) for seed in range(3))
    origin, graphs = torch.cuda.Stream(), []
    for call, first in products:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=origin):
            graphs.append((torch.cuda.Stream(), graph, [call() for _ in range(100)], first))
    for _ in range(3):
        for stream, graph, *_ in graphs:
            with torch.cuda.stream(stream):
                graph.replay()
        with torch.cuda.stream(origin):
            beside = [eager() for _ in range(30)]
        assert all_equal(beside, expected) and all(all_equal(results, first) for *_, results, first in graphs)


def test_nothing_is_left_in_the_pool_of_a_compiled_graph():
    call, first = streamed()
    operator = torch.library.custom_op(
        "warploom_tests::streamed", lambda x: call(), mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    operator.register_fake(lambda x: torch.empty_like(x))
    compiled = torch.compile(lambda x: operator(x), backend="cudagraphs", fullgraph=True)
    assert all_equal([compiled(first).clone() for _ in range(4)], first)
