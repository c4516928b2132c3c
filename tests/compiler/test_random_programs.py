"""A seeded sample of `benchmarks/fuzz.py`: random tile programs agree with NumPy on every target."""

import pytest
from fuzz import check

ONCE_WRONG = [266, 512, 523]  # stmatrix stored more of a reduction's array than held results


@pytest.mark.parametrize("seed", [*range(30), *ONCE_WRONG])
def test_on_the_simulator(seed):
    assert check(seed, gpu=False, build=seed < 4) == [("agreed", "")] * 4


@pytest.mark.gpu
@pytest.mark.parametrize("seed", [*range(10), *ONCE_WRONG])
def test_on_a_gpu(seed):
    assert check(seed, gpu=True, build=False) == [("agreed", "")]
