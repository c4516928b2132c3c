"""A seeded sample of `benchmarks/fuzz.py`: random tile programs agree with NumPy on every target."""

import pytest
from fuzz import check


@pytest.mark.parametrize("seed", range(24))
def test_on_the_simulator(seed):
    assert check(seed, gpu=False, build=seed < 2) == [("agreed", "")] * 4


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(10))
def test_on_a_gpu(seed):
    assert check(seed, gpu=True, build=False) == [("agreed", "")]
