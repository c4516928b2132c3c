"""`printf` and `print_tensor` say the same on the simulator and on a GPU."""

import ctypes

import pytest
from machines import GPU, on

from warploom import float16, float32, int32, int64

printing = on("sm_90a", "gfx942", GPU)


@pytest.fixture
def printed(machine, capfd):
    def run(kernel, *arguments):
        machine.result(kernel, *arguments, shape=1)
        ctypes.CDLL(None).fflush(None)  # the driver prints through C's buffer
        return capfd.readouterr().out

    return run


@printing
def test_each_group_prints_once(printed):
    def kernel(self, n: int64, x: float32, _: ~int32):
        self.begin(warps=3)
        self.printf("%d %5.2f %#x %e 100%%\n", n, x, -2, self.sum(self.arange(5)))
        self.sync()
        with self.split_warps(1) as warp:
            self.printf("warp %d\n", warp)

    first, *rest = printed(kernel, -1 << 40, 2.5).splitlines()
    assert first == f"{-1 << 40}  2.50 0xfffffffe 1.000000e+01 100%"
    assert sorted(rest) == ["warp 0", "warp 1", "warp 2"]


@printing
def test_text_stays_text(printed):
    text = '"); */ \\ ??/ $name {x} é\t\n'

    def kernel(self, _: ~int32):
        self.begin()
        self.printf(text)

    assert printed(kernel) == text


@printing
def test_a_tile_prints_each_element_once(printed):
    def kernel(self, _: ~int32):
        self.begin()
        x = self.register_tensor(dtype=float16, shape=[2, 3], init=lambda i, j: i - j / 2)
        tile = self.shared_tensor(dtype=float16, shape=[2, 3])
        self.store_shared(tile, x)
        self.sync()
        self.print_tensor("x", x)
        self.print_tensor("%s", tile[1])

    expected = [f"x[{i}, {j}] = {i - j / 2:g}" for i in range(2) for j in range(3)]
    expected += [f"%s[{j}] = {1 - j / 2:g}" for j in range(3)]
    assert sorted(printed(kernel).splitlines()) == sorted(expected)
