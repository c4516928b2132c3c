"""What a random tile program is written with: choices of shapes, operands and views, and the lines so far."""

import math
import random
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

import warploom as wl
from warploom.dtypes import DataType
from warploom.layout.register import NO_AXIS, Digit, RegisterLayout

FLOATS = [wl.float16, wl.bfloat16, wl.float32, wl.float32, wl.float64]
INTEGERS = [wl.int8, wl.uint8, wl.int16, wl.uint16, wl.int32, wl.int32, wl.uint32, wl.int64, wl.uint64]
STORAGE_ONLY = [wl.float8_e4m3fn, wl.float8_e5m2, wl.float8_e4m3fnuz, wl.float8_e5m2fnuz, wl.int4, wl.uint4]
SIDES = [1, 2, 3, 4, 5, 8, 8, 12, 16, 16, 24, 32, 32, 40, 64, 64, 96, 128, 200]
THREADS_AT_LEAST, WORDS_AT_MOST = 32, 48  # keeps compile times short


def prime_factors(number: int) -> list[int]:
    factor = next((factor for factor in range(2, number + 1) if number % factor == 0), None)
    return [] if factor is None else [factor, *prime_factors(number // factor)]


def random_layout(seed: int, shape, threads: int) -> RegisterLayout:
    """Deals the prime factors of the sides out among threads and registers. Threads left over hold copies."""
    rng, across, within = random.Random(seed), [], []
    for axis, side in enumerate(shape):
        stride, factors = 1, prime_factors(side)
        for size in rng.sample(factors, len(factors)):
            spread = threads % size == 0 and rng.random() < 0.8
            (across if spread else within).append(Digit(axis, size, stride))
            threads, stride = threads // size if spread else threads, stride * size
    across += [Digit(NO_AXIS, size, 0) for size in prime_factors(threads)]
    return RegisterLayout(tuple(shape), *(tuple(rng.sample(side, len(side))) for side in (across, within)))


@dataclass(frozen=True)
class Tile:
    name: str
    dtype: DataType
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return self.name


class Source:
    def __init__(self, seed: int):
        self.seed, self.rng, self.data = seed, random.Random(seed), np.random.default_rng(seed)
        self.blocks, warps = self.rng.choice([1, 1, 2]), self.rng.choice([1, 1, 2, 2, 3, 4, 4, 8])
        self.scalars = {"p": self.rng.randint(0, 3), "q": self.rng.randint(-3, 9)}
        self.memories: dict[str, tuple[DataType, np.ndarray]] = {}
        self.indices = ["p", "q", "self.blockIdx.x"]
        self.lines = [f"        self.attrs.blocks, self.attrs.warps = {self.blocks}, {warps}"]
        self.tiles: list[Tile] = []
        self.depth = 0

    # ---- Choices

    def shape(self) -> tuple[int, ...]:
        while not self.is_small(shape := tuple(self.rng.choices(SIDES, k=self.rng.choice([1, 2, 2, 2, 3])))):
            pass
        return shape

    def is_small(self, shape) -> bool:
        return math.prod(shape) // math.gcd(math.prod(shape), THREADS_AT_LEAST) <= WORDS_AT_MOST

    def dtype(self) -> DataType:
        return self.rng.choice(self.rng.choice([FLOATS, INTEGERS]))

    def number(self, value: int) -> str:
        """That number, as a constant or as a run-time value."""
        return self.rng.choice([f"{value}", f"{value}", f"(q + {value - self.scalars['q']})"])

    def index(self, count: int) -> str:
        """Some value below `count`."""
        varying = f"({self.rng.choice(self.indices)} * {self.rng.randint(1, 5)} + 1) % {count}"
        return self.rng.choice([str(self.rng.randrange(count)), varying])

    def condition(self) -> str:
        a, b = self.rng.sample(self.indices, 2)
        if self.rng.random() < 0.2:  # the view claims more than its tensor has, so a load that Python skips is a fault
            flag = f"self.global_view({self.tensor(2, wl.int32)}, shape=[99], strides=[1])[{a}].item() > 0"
            return self.rng.choice([f"0 <= {a} < 2 and {flag}", f"{a} < 0 or {a} > 1 or {flag}"])
        return self.rng.choice([f"{a} % 2 == 0", f"{a} < {b}", f"{a} > 0 and {b} != 1", f"not {a} // 2 or {b} > 2"])

    def operand(self, shape, dtype: DataType) -> str:
        """A value of this type that broadcasts to this shape."""
        fitting = [x for x in self.tiles if all(a in (1, b) for a, b in zip(x.shape[::-1], shape[::-1]))]
        fitting, luck = [x for x in fitting if len(x.shape) <= len(shape)], self.rng.random()
        if luck < 0.2:
            return f"self.cast({self.rng.choice([*self.indices, 0, 1, 3, -2, 100])}, {dtype})"
        if luck < 0.7 and fitting:
            return self.converted(self.rng.choice(fitting), dtype)
        sides = [self.rng.choice([side, side, 1]) for side in shape][self.rng.randrange(len(shape)) :]
        return self.converted(self.load(sides, self.dtype()), dtype)

    def converted(self, x: Tile, dtype: DataType) -> str:
        if x.dtype is dtype:
            return x.name
        if x.dtype.is_float and dtype.kind in ("int", "uint"):
            return f"self.cast(self.clip({x}, {max(dtype.limits[0], -100)}, {min(dtype.limits[1], 100)}), {dtype})"
        return f"self.cast({x}, {dtype})"

    def small(self, x, dtype: DataType) -> str:
        """Integers so small that their sums and products are exact."""
        return f"self.round(self.clip({x}, -8, 8))" if dtype.is_float else f"({x} % 17 - 8)"

    def box(self, shape) -> tuple[str, tuple[int, ...]]:
        """An index of slices and numbers, and the shape that it selects."""
        items, sizes = [], []
        for axis, side in enumerate(shape):
            size = self.rng.choice(
                [side, side // self.rng.choice([1, *prime_factors(side)]), self.rng.randint(1, side)]
            )
            if size == 1 and (sizes or axis < len(shape) - 1):
                items.append(self.index(side) if side <= 4 else str(self.rng.randrange(side)))
                continue
            aligned = side // size <= 4 and self.rng.random() < 0.5
            start = f"({self.index(side // size)}) * {size}" if aligned else self.rng.randint(0, side - size)
            items.append(f"{start} : {start} + {size}")
            sizes.append(size)
        return (", ".join(items), tuple(sizes)) if self.is_small(sizes) else (":", tuple(shape))

    # ---- Writing

    def line(self, text: str) -> None:
        self.lines.append("    " * (2 + self.depth) + text)

    def define(self, text: str, dtype: DataType, shape) -> Tile:
        self.tiles.append(Tile(f"x{len(self.lines)}", dtype, tuple(shape)))
        self.line(f"{self.tiles[-1]} = {text}")
        return self.tiles[-1]

    @contextmanager
    def block(self, heading: str, *indices: str):
        self.line(heading)
        outer = self.tiles, self.indices, self.depth
        self.tiles, self.indices, self.depth = [*self.tiles], [*self.indices, *indices], self.depth + 1
        yield
        self.tiles, self.indices, self.depth = outer

    def tensor(self, size: int, dtype: DataType) -> str:
        """A new parameter, of random values."""
        if dtype.is_float:
            values = self.data.normal(size=size) * self.rng.choice([0.01, 1, 8, 8, 500])
        else:
            values = self.data.integers(*self.rng.choice([(-9, 10), (-(1 << 63), 1 << 63)]), size)
        name = f"g{len(self.memories)}"
        self.memories[name] = dtype, (values % 2 if dtype is wl.boolean else values).astype(dtype.numpy)
        return name

    def memory(self, shape, dtype: DataType, per_block: bool = False) -> tuple[str, str]:
        """A view of a new tensor, and offsets at which a tile of this shape may overhang it."""
        ragged = self.rng.random() < 0.5
        extents = [max(1, side + ragged * self.rng.choice([0, 0, -1, -8, 3, 8])) for side in shape]
        offsets = [self.number(ragged * self.rng.choice([0, 0, 0, 1, -1, 4, -8])) for _ in shape]
        if per_block:
            extents, offsets = [self.blocks, *extents], ["0", *offsets]
        strides, size = [0] * len(extents), 1
        for axis in sorted(range(len(extents)), key=lambda axis: self.rng.random() if ragged else -axis):
            strides[axis], size = size, size * extents[axis] + ragged * self.rng.choice([0, 0, 1, 8])
        name = self.tensor(size, dtype)
        sizes, steps = (", ".join(map(self.number if ragged else str, side)) for side in (extents, strides))
        view = f"self.global_view({name}, shape=[{sizes}], strides=[{steps}])" + "[self.blockIdx.x]" * per_block
        return view, f"[{', '.join(offsets[per_block:])}]"

    def mask(self, shape) -> str:
        return self.rng.choice(["None", f"{self.operand(shape, wl.int16)} % 3 != 0"])

    def distinct(self, side: int) -> str:
        """A tile of that many indices, no two alike, of which a few may be outside an axis of that size."""
        step = self.rng.choice([step for step in range(1, 14) if math.gcd(step, side + 2) == 1])
        return f"self.cast((self.arange({side}) * {step} + q) % {side + 2} - 1, {self.rng.choice(['int32', 'int64'])})"

    def load(self, shape, dtype: DataType) -> Tile:
        view, offsets = self.memory(shape, dtype)
        return self.define(f"self.load_global({view}, offsets={offsets}, shape={list(shape)})", dtype, shape)
