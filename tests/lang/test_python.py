"""Ordinary Python around a kernel: short circuits, decorators, kinds of class, and files that change."""

import abc
import copy
import dataclasses
import functools
import importlib.util
import math

import pytest
import torch
from machines import Machine, Probe, on_both

import warploom as wl
from warploom import int32


def run(kernel, *arguments, shape=1):
    return Machine("sm_90a").result(kernel, *arguments, shape=shape).tolist()


@on_both
@pytest.mark.parametrize(("i", "expected"), [(2, [1, 1, 2, 1, 3, 3]), (4, [0, 1, 4, 0, -1, 4])])
def test_a_later_operand_loads_only_when_python_would(machine, i, expected):
    def kernel(self, n: int32, i: int32, v_ptr: ~int32, out: ~int32):
        self.begin()
        v, j = self.global_view(v_ptr, shape=[99]), 0  # beyond the fourth, the simulator reports a load
        while j < n and v[j].item() <= i:
            j += 1
        pair = (v[i].item(), v[i].item()) if i < n else (-1, i)
        results = [i < n and v[i].item() > 0, i >= n or v[i].item() > 0, j, 0 <= i < n > v[i].item() > 0]
        self.record(out, *results, *pair)

    assert machine.result(kernel, 4, i, torch.arange(1, 5).int(), shape=[6]).tolist() == expected


@pytest.mark.parametrize(("n", "expected"), [(0, [0, 7, 0, 7, 0, 0]), (2, [7, 0, 7, 0, 7, 7])])
def test_a_later_operand_stores_only_when_python_would(n, expected):
    class Marks(Probe):
        def mark(self, out, result=None):
            self.record(out, 7)
            return result

        def __call__(self, n: int32, out: ~int32):
            self.begin()
            n > 0 and self.mark(out)
            n > 0 or self.mark(out + 1, True)
            self.mark(out + 2) if n else self.mark(out + 3)
            self.any(self.arange(8) < n, keepdim=True) and self.mark(out + 4, True)
            if 0 < n < self.mark(out + 5, 9) < 0:
                self.record(out, -1)

    assert run(Marks(), n, shape=6) == expected


def passing_through(function):
    @functools.wraps(function)
    def wrapper(self, *args, **kwargs):
        return function(self, *args, **kwargs)

    return wrapper


def stacked(function):
    return passing_through(torch.inference_mode()(passing_through(function)))


@pytest.mark.parametrize("decorator", [passing_through, torch.no_grad(), stacked], ids=["wraps", "no_grad", "stacked"])
def test_call_may_be_decorated(decorator):
    class Add(Probe):
        @decorator
        def __call__(self, x: ~int32, *, step: int32 = 1):
            self.begin()
            if step == 0:
                return
            self.write(x, self.read(x, 4) + step)

    x = torch.full([4], 3, dtype=torch.int32)
    Machine("sm_90a").run(Add(), x)
    assert x.tolist() == [4] * 4


class Traced:
    def __init__(self, function):
        functools.update_wrapper(self, function)

    def __call__(self, *args):
        return self.__wrapped__(*args)


def forgetful(function):
    def wrapper(self, *args):
        return function(self, *args)

    return wrapper


def then_syncing(function):
    @functools.wraps(function)
    def wrapper(self, *args):
        function(self, *args)
        self.sync()

    return wrapper


@pytest.mark.parametrize(
    ("decorator", "words"), [(Traced, "`Traced`"), (forgetful, "forgetful.*wraps"), (then_syncing, "goes on after")]
)
def test_a_decorator_that_cannot_work_says_why(decorator, words):
    @decorator
    def kernel(self, out: ~int32):
        self.begin()
        if self.blockIdx.x == self.read(out, 1).item():
            return

    with pytest.raises(wl.CompileError, match=words):
        run(type("Kernel", (Probe,), {"__call__": kernel})())


class Abstract(Probe, abc.ABC):
    @abc.abstractmethod
    def number(self): ...

    def __call__(self, out: ~int32):
        self.begin()
        self.record(out, self.number())


@pytest.mark.parametrize("options", [{}, {"frozen": True}, {"frozen": True, "slots": True}], ids=str)
def test_a_script_may_be_abstract_and_a_dataclass(options):
    @wl.autotune("factor", [2, 3])
    @dataclasses.dataclass(**options)
    class Product(Abstract):
        base: int
        factor: int

        def number(self):
            return self.base * self.factor

    assert (run(Product(5)), run(Product(5, factor=7))) == ([10], [35])
    with pytest.raises(TypeError, match="abstract"):
        Abstract()


def test_an_attribute_that_changes_is_compiled_again():
    class Constant(Abstract):
        def number(self):
            return self.value

    kernel = Constant()
    kernel.value = 1
    assert run(kernel) == [1]
    twin = copy.copy(kernel)
    kernel.value, twin.value = 2, 3
    assert (run(kernel), run(twin)) == ([2], [3])


def test_constants_that_compare_equal_are_different_kernels():
    @wl.autotune("unused", [1, 1.0, True, 1])
    class Sign(Probe):
        def __init__(self, unused):
            pass

        def __call__(self, x: float, out: ~int32):
            self.begin()
            self.record(out, int(math.copysign(1, x)), x == 0)

    kernel = Sign()
    assert [run(kernel, x, shape=2) for x in (0.0, -0.0, 0)] == [[1, 1], [-1, 1], [1, 1]]
    first, second = (kernel.compile(float("nan"), torch.zeros(2).int(), target="sm_80") for _ in range(2))
    assert first is second
    assert len(kernel._tuner.candidates) == 3


def test_a_method_under_a_library_decorator_is_inlined():
    class Quiet(Probe):
        @torch.no_grad()
        def size(self, n):
            assert not torch.is_grad_enabled()
            if n < 0:
                n = -n
            return n

        def __call__(self, n: int32, out: ~int32):
            self.begin()
            self.record(out, self.size(n))

    assert run(Quiet(), -3) == [3]


def test_private_names_are_mangled():
    class Parent(Probe):
        def __init__(self):
            self.__factor = 2

        def __scaled(self, __value):
            return __value * self.__factor

        def scaled(self, value):
            return self.__scaled(value)

    class _Child(Parent):
        def __call__(self, n: int32, out: ~int32):
            self.begin()
            self.__factor = 10
            self.record(out, self.scaled(n) + self.__factor)

    assert run(_Child(), 3) == [16]


SOURCE = """
import warploom as wl
from machines import Probe

def constant():
    return 1

class Fill(Probe):
    def __call__(self, out: ~wl.int32):
        self.begin()
        if self.blockIdx.x == 0:
            self.record(out, constant(), 10)
"""


def imported(path, text=SOURCE):
    path.write_text(text)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize("name", ["profile", "code", "trace"])
def test_a_module_may_share_a_name_with_the_standard_library(tmp_path, name):
    assert run(imported(tmp_path / f"{name}.py").Fill(), shape=2) == [1, 10]


@pytest.mark.parametrize("text", [SOURCE.replace(" 1", " 22"), f"# moved\n{SOURCE}", "def (", None])
def test_a_kernel_is_the_code_that_was_imported(tmp_path, text):
    path = tmp_path / "edited.py"
    module = imported(path)
    path.write_text(text) if text else path.unlink()
    assert run(module.Fill(), shape=2) == [1, 10]


def test_a_reloaded_module_has_its_own_code(tmp_path):
    old, new = (imported(tmp_path / "edited.py", text) for text in (SOURCE, SOURCE.replace(" 1", " 22")))
    assert (run(new.Fill(), shape=2), run(old.Fill(), shape=2)) == ([22, 220], [1, 10])


def test_a_function_whose_text_is_lost_is_refused(tmp_path):
    helpers = imported(tmp_path / "helpers.py", "def constant():\n    return 1\n")
    (tmp_path / "helpers.py").write_text("def constant():\n    return 22\n")

    def kernel(self, out: ~int32):
        self.begin()
        self.record(out, helpers.constant())

    with pytest.raises(wl.CompileError, match=r"helpers.py has changed since `constant` was imported"):
        run(kernel)


def test_a_list_of_run_time_values_is_true_unless_it_is_empty():
    def kernel(self, out: ~int32):
        self.begin()
        tiles = [self.arange(4)]
        self.record(out, bool(tiles) + 2 * bool(tiles[1:]))

    assert run(kernel) == [1]
