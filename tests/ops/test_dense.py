"""`wl.matmul` and `wl.linear` on 16-bit weights: the same tests on every target."""

import random

import guards
import pytest
import torch
import torch.nn.functional as F
from library import assert_matches, assert_sound

import warploom as wl
from warploom.runtime.modes import SIMULATION
from warploom.targets import TARGETS

ACTIVATIONS = {None: lambda x: x, "relu": F.relu, "gelu": F.gelu, "silu": F.silu}


@pytest.fixture
def randn(device):
    def make(*shape, dtype=torch.bfloat16):
        return torch.randn(shape).to(device, dtype)

    make.launched = SIMULATION.get().launched
    return make


def check_matmul(a, b, **options):
    assert_matches(guards.matmul(a, b, **options), a.double() @ b.double())


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 200, 520), (16, 64, 64), (77, 136, 200), (300, 264, 72), (5, 3, 7)])
def test_any_sizes(randn, shape):
    m, n, k = shape
    check_matmul(randn(m, k), randn(n, k).T, out=randn(m, n))


@pytest.mark.parametrize("shape", [(1, 131, 77), (70, 133, 67), (136, 5, 259)])
def test_ragged_rows_in_aligned_strides(randn, shape):
    m, n, k = shape
    check_matmul(guards.in_aligned_rows(randn(m, k)), guards.in_aligned_rows(randn(n, k)).T)


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "n"), [(2000, 4099), (1, 50257)])
def test_a_large_ragged_output_keeps_its_neighbours(m, n):
    check_matmul(torch.randn(m, 256, device="cuda").bfloat16(), torch.randn(n, 256, device="cuda").bfloat16().T)


def test_rows_and_batches_that_repeat(randn):
    check_matmul(randn(1, 72).expand(70, 72), randn(1, 72).expand(40, 72).T)
    check_matmul(randn(128, 136).expand(2, 128, 136), randn(2, 136, 128))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("out_dtype", [None, torch.float32])
def test_types(randn, dtype, out_dtype):
    a, b = randn(40, 96, dtype=dtype), randn(72, 96, dtype=dtype).T
    out = guards.matmul(a, b, out_dtype=out_dtype)
    assert out.dtype == (out_dtype or dtype)
    assert_matches(out, a.double() @ b.double())


@pytest.mark.parametrize(("a_by_columns", "b_by_columns"), [(False, False), (True, False), (True, True)])
def test_transposed_operands(randn, a_by_columns, b_by_columns):
    m, n, k = 72, 136, 80
    check_matmul(randn(k, m).T if a_by_columns else randn(m, k), randn(n, k).T if b_by_columns else randn(k, n))


@pytest.mark.parametrize("window", [slice(0, 40), slice(1, 41), slice(0, 80, 2)], ids=["padded", "misaligned", "gaps"])
def test_views_touch_nothing_outside_themselves(randn, window):
    def surrounded(rows):
        whole = randn(rows, 88).fill_(torch.nan)
        return whole, whole[:, window].copy_(randn(rows, 40))

    (_, x), (_, w), (around, out) = surrounded(9), surrounded(40), surrounded(9)
    assert guards.linear(x, w, out=out) is out
    assert_matches(out, x.double() @ w.double().T)
    assert around.isnan().sum() == around.numel() - out.numel()


def test_a_transposed_output(randn):
    a, b = randn(24, 64), randn(64, 40)
    check_matmul(a, b, out=randn(40, 24).T)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((24,), (24,)),
        ((24,), (2, 24, 8)),
        ((2, 5, 24), (24,)),
        ((2, 3, 5, 24), (24, 16)),
        ((2, 1, 5, 24), (3, 24, 16)),
        ((2, 1, 2, 5, 8), (1, 3, 1, 8, 8)),
        ((2, 128, 128), (2, 128, 136)),
    ],
)
def test_shapes_broadcast_as_in_torch(randn, a, b):
    check_matmul(randn(*a), randn(*b), out_dtype=torch.float32)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_bias_and_activation(randn, activation):
    x, w, bias = randn(2, 9, 64), randn(72, 64) / 8, randn(72)
    expected = ACTIVATIONS[activation](F.linear(x.double(), w.double(), bias.double()))
    assert_matches(guards.linear(x, w, bias, activation=activation, out_dtype=torch.float32), expected)


@pytest.mark.parametrize("rows", [(0,), (2, 0)])
def test_no_rows_launch_nothing(randn, rows):
    x = randn(*rows, 2048)
    out = wl.linear(x, x.new_empty(1408, 2048))
    assert (out.shape, out.dtype, out.device) == ((*rows, 1408), x.dtype, x.device)
    assert wl.matmul(x, x.new_empty(2048, 1408)).shape == out.shape
    assert not randn.launched


def test_an_empty_sum_is_zero(randn):
    bias = randn(8)
    assert torch.equal(guards.linear(randn(3, 0), randn(8, 0), bias), bias.expand(3, 8))
    assert not guards.matmul(randn(3, 0), randn(0, 8), out=randn(3, 8)).any()


@pytest.mark.parametrize("start", [0, 1], ids=["aligned", "misaligned"])
def test_offsets_past_32_bits(randn, start):
    w = randn(16, 64, dtype=torch.float16)
    x = w.new_empty((1 << 31) + 72).as_strided((3, 64), (1 << 30, 1), start).copy_(randn(3, 64))
    assert_matches(wl.linear(x, w), x.double() @ w.double().T)


@pytest.mark.parametrize("target", TARGETS)
def test_the_machine_code_uses_the_best_matrix_instruction(target):
    best = {"sm_90a": "HGMMA", "sm_100a": "UTCHMMA"}.get(target, "v_mfma" if target.startswith("gfx") else "HMMA")
    x, w = torch.randn(130, 72).half(), torch.randn(136, 72).half()
    with wl.simulate(target, sms=2) as simulation:
        assert_matches(guards.linear(x, w), x.double() @ w.double().T)
    assert_sound(*simulation.launched, best)


HALF = torch.ones(4, 8, dtype=torch.float16)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": HALF.float()}, TypeError, "`x` must be torch.float16 or torch.bfloat16, not torch.float32"),
        ({"weight": HALF.bfloat16()}, TypeError, "`weight` must be torch.float16, as `x` is, not torch.bfloat16"),
        ({"weight": HALF[:, :7]}, ValueError, r"`x` has shape \[4, 8\] and `weight` \[4, 7\]"),
        ({"weight": HALF[0]}, ValueError, r"`weight` must have shape \[N, K\], not \[8\]"),
        ({"weight": HALF.to("meta")}, ValueError, "`weight` is on meta, but `x` is on cpu"),
        ({"weight": [[1.0]]}, TypeError, "`weight` must be a tensor, not list"),
        ({"bias": HALF[0]}, ValueError, r"`bias` must have shape \[4\], not \[8\]"),
        ({"x": HALF[:3]}, ValueError, r"`out` must have shape \[3, 4\], not \[4, 4\]"),
        ({"out_dtype": torch.float32}, TypeError, "`out` must be torch.float32, as `out_dtype` is, not torch.float16"),
        (
            {"activation": "tanh"},
            ValueError,
            "`activation` must be None or one of relu, gelu, silu, gelu_tanh, relu2, not 'tanh'",
        ),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_written(changes, error, message):
    out = HALF.new_full((4, 4), 7)
    with wl.simulate(), pytest.raises(error, match=message) as raised:
        wl.linear(**{"x": HALF, "weight": HALF, "out": out} | changes)
    assert isinstance(raised.value, wl.Error)
    assert (out == 7).all()


def test_other_refusals():
    with pytest.raises(ValueError, match=r"move them to a GPU.*wl\.simulate"):
        wl.matmul(HALF, HALF.T)
    with wl.simulate():
        with pytest.raises(ValueError, match=r"`a` of shape \[4, 8\] by `b` of shape \[4, 8\]"):
            wl.matmul(HALF, HALF)
        with pytest.raises(ValueError, match="several results would share an address"):
            wl.matmul(HALF, HALF.T, out=HALF.new_empty(4).expand(4, 4))
        with pytest.raises(ValueError, match="cannot work in place"):
            wl.matmul(square := HALF.new_ones(8, 8), square, out=square)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(4))
def test_large_random_products_are_as_accurate_as_cublas_and_repeat(seed):
    rng = random.Random(seed)
    for m, n, k in [(4**seed * 16, 4096, 8192), *((rng.randint(1, 3000) for _ in range(3)) for _ in range(3))]:
        dtype = rng.choice([torch.float16, torch.bfloat16])
        x, w = (torch.randn(rows, -(-k // 8) * 8, device="cuda", dtype=dtype) for rows in (m, n))
        exact, out = x.double() @ w.double().T, guards.linear(x, w)
        assert (out - exact).norm() <= 1.1 * (x @ w.T - exact).norm(), (m, n, k)
        assert all(torch.equal(out, guards.linear(x, w)) for _ in range(5))
