"""Inlined functions, methods and objects, by which kernels share code."""

from __future__ import annotations

from typing import NamedTuple

import torch
from machines import Machine, Probe, on_both

import warploom as wl
from warploom import float32, int32


class Span(NamedTuple):
    start: int
    size: int

    @property
    def stop(self):
        return self.start + self.size


class Counter(wl.Class):
    def __init__(self, step):
        self.step = step
        self.count: int32 = 0
        self.history = self.register_tensor(dtype=int32, shape=[4], init=0)

    def __call__(self):
        self.count += self.step
        self.history = self.history * 2 + self.count

    def __getitem__(self, position):
        return self.history[position]


@on_both
def test_an_object_carries_its_variables_through_a_loop(machine):
    def kernel(self, n: int32, out: ~int32):
        self.begin()
        ones, tens = Counter(1), Counter(10)
        for i in range(n):
            ones()
            if i > 0:
                tens()
        self.record(out, ones.count, tens.count, ones[0], tens[n])

    assert machine.result(kernel, 3, shape=4).tolist() == [3, 20, 11, 40]


def test_python_structure_is_resolved_when_compiling():
    def apply(function, *values, scale=1, **named):
        return [function(value) * scale for value in (*values, *named.values())]

    def kernel(self, n: int32, out: ~int32):
        self.begin()
        span = Span(n, 4)
        first, *rest = apply(lambda x: x + span.stop, 1, n, scale=2, last=0)
        table = {f"key{i}": value for i, value in enumerate(rest) if i < 5}

        def shifted(by=n):
            return table["key1"] + by

        self.record(out, first, table["key0"], shifted(), shifted(1))

    assert Machine("sm_80").result(kernel, 3, shape=4).tolist() == [16, 20, 17, 15]


class Doubler(Probe):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def transform(self, x: wl.RegisterTensor) -> wl.RegisterTensor:
        return x * self.factor

    def __call__(self, x: ~float32, out: ~float32):
        self.begin()
        self.write(out, self.transform(self.read(x, 8)))


class Shifted(Doubler):
    def transform(self, x):
        return super().transform(x) + 1


def test_a_subclass_overrides_a_method_of_an_inherited_kernel():
    x = torch.arange(8.0)
    assert isinstance(Shifted(2), Doubler)
    assert torch.equal(Machine("sm_80").result(Shifted(2), x, shape=8, dtype=x.dtype), 2 * x + 1)


def test_a_subclass_wraps_an_inherited_kernel():
    class Twice(Doubler):
        def __call__(self, x: ~float32, out: ~float32):
            super().__call__(x, out)
            self.write(out, self.read(x, 8), 1)

    x = torch.arange(8.0)
    assert torch.equal(Machine("sm_80").result(Twice(3), x, shape=[2, 8], dtype=x.dtype), torch.stack([3 * x, x]))


@on_both
def test_a_second_name_for_a_tile_is_a_copy(machine):
    def bumped(tile):
        tile += 100
        return tile

    def kernel(self, n: int32, out: ~int32):
        self.begin()
        x = self.arange(8)
        y, kept = x, [x]
        z = bumped(x)
        for _ in range(n):
            x, y = y + 1, x
        y[0] = -1
        for slot, tile in enumerate([x, y, kept[0], z]):
            self.write(out, tile, slot)

    ramp = torch.arange(8)
    expected = torch.stack([ramp + 2, torch.where(ramp == 0, -1, ramp + 1), ramp, ramp + 100])
    assert machine.result(kernel, 3, shape=[4, 8]).tolist() == expected.tolist()


def test_a_container_keeps_the_value_that_it_was_given():
    """A name that a loop assigns has one set of registers, which nothing else may share."""

    def kernel(self, n: int32, out: ~int32):
        self.begin()
        x, appended, added, others = self.arange(4), [], [], []
        for _ in self.static_range(2):
            appended.append(x)
            added += [x]
            table, span, default = {"x": x}, Span(x, 0), lambda x=x: x
            for _ in range(n):
                x = x + 10
            others.extend([table["x"], span.start, default()])
        for slot, tile in enumerate([*appended, *added, *others]):
            self.write(out, tile, slot)

    def alone(self, n: int32, out: ~int32):
        self.begin()
        x, kept = self.arange(4), []
        kept.append(x)
        for _ in range(n):
            x = x + 10
        self.write(out, x - kept[0])

    assert Machine("sm_80").result(kernel, 3, shape=[10, 4])[:, 0].tolist() == [0, 30, 0, 30, 0, 0, 0, 30, 30, 30]
    assert Machine("sm_80").result(alone, 3, shape=4).tolist() == [30] * 4


def test_a_loop_over_carried_tiles_reaches_the_tiles_themselves():
    def kernel(self, n: int32, out: ~int32):
        self.begin()
        tiles = [self.arange(4), self.arange(4)]
        for _ in range(n):
            tiles = [tile * 2 for tile in tiles]
            for step, tile in enumerate(tiles):
                self.add(tile, step, out=tile)
        self.write(out, tiles[1] - tiles[0])

    assert Machine("sm_80").result(kernel, 3, shape=4).tolist() == [7] * 4
