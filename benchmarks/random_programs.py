"""Seeded random tile programs, as source that runs both as a kernel and under NumPy.

Every result is defined to the bit: operands are bounded wherever a signed sum could overflow or a float could miss an
integer's range, whatever is summed along an axis is first made a small integer, and a function that each machine
rounds in its own way is taken at a few points and rounded coarsely.
"""

import linecache
import math
from functools import partial

import numpy as np
import torch
from numpy_script import NumpyScript
from random_source import FLOATS, INTEGERS, STORAGE_ONLY, Source, Tile, prime_factors, random_layout

import warploom as wl
from warploom.dtypes import BY_NAME, DataType

ON_ANY_NUMBER = ["exp", "exp2", "tanh", "erf", "sigmoid", "sin", "cos"]
ON_ANY_NUMBER += ["approx.exp", "approx.exp2", "approx.tanh", "approx.sin", "approx.cos"]
ON_POSITIVE_NUMBERS = ["log", "log2", "pow", "rsqrt", "reciprocal", "approx.log2", "approx.rcp", "approx.rsqrt"]


class Program(Source):
    """Each method that takes a tile writes one or a few statements that use it."""

    def __init__(self, seed: int):
        super().__init__(seed)
        self.load(self.shape(), self.dtype())
        self.statements(self.rng.randint(4, 10))
        for x in self.tiles[-5:]:
            self.store(x)
        parameters = [f"{name}: int32" for name in self.scalars]
        parameters += [f"{name}: ~{dtype}" for name, (dtype, _) in self.memories.items()]
        heading = ["class Random(Base):", f"    def __call__(self, {', '.join(parameters)}):"]
        self.source = "".join(f"{line}\n" for line in heading + self.lines)

    # ---- Running. Both give the contents of every tensor afterwards.

    def _class(self, base: type) -> type:
        file = f"<program {self.seed}>"
        linecache.cache[file] = (len(self.source), None, self.source.splitlines(keepends=True), file)
        names = {**BY_NAME, "Base": base, "layout": partial(random_layout)}  # a partial runs as plain Python
        exec(compile(self.source, file, "exec"), names)
        return names["Random"]

    def expected(self) -> list[np.ndarray]:
        arrays = [array.copy() for _, array in self.memories.values()]
        with np.errstate(all="ignore"):
            for block in range(self.blocks):
                self._class(NumpyScript)(block)(*self.scalars.values(), *arrays)
        return arrays

    def kernel(self, device: str) -> tuple[wl.Script, list]:
        tensors = [
            torch.tensor(array.view(np.uint8), device=device).view(
                getattr(torch, dtype.name.replace("boolean", "bool"))
            )
            for dtype, array in self.memories.values()
        ]
        return self._class(wl.Script)(), [*self.scalars.values(), *tensors]

    def run(self, device: str) -> list[np.ndarray]:
        kernel, arguments = self.kernel(device)
        kernel(*arguments)
        pairs = zip(arguments[len(self.scalars) :], self.memories.values())
        return [tensor.view(torch.uint8).cpu().numpy().view(dtype.numpy) for tensor, (dtype, _) in pairs]

    def compare(self, found: list[np.ndarray], expected: list[np.ndarray]) -> None:
        for (name, (dtype, _)), *sides in zip(self.memories.items(), found, expected):
            with np.errstate(invalid="ignore"):
                a, b = (side.astype(np.float64) if dtype.is_float else side for side in sides)
            np.testing.assert_array_equal(a, b, err_msg=f"in `{name}`, with {self.scalars}")

    # ---- Steps

    def statements(self, count: int) -> None:
        steps = [self.arithmetic] * 4 + [self.convert, self.select, self.reduce, self.reduce, self.slice, self.insert]
        steps += [self.reshape, self.permute, self.view, self.pin, self.through_shared, self.fresh, self.product]
        steps += [self.shared_product, self.gather, self.scalar] + [self.loop, self.branch] * (self.depth < 2)
        steps += [self.function, self.fused, self.scan, self.order, self.order, self.irregular_load, self.atomic]
        steps += [self.one_warp, self.copy_engine] * (self.depth == 0)
        for _ in range(count):
            self.rng.choice(steps)(self.rng.choice(self.tiles[-3:]))

    def store(self, x: Tile) -> None:
        view, offsets = self.memory(x.shape, x.dtype, per_block=True)
        match self.rng.choice(["box", "box", "box", "rows", "elements"]):
            case "box":
                self.line(f"self.store_global({view}, {x}, offsets={offsets})")
            case "rows":
                rows = self.rng.choice(["None", self.distinct(x.shape[0])])
                self.line(f"self.store_global({view}, {x}, offsets={offsets}, rows={rows}, mask={self.mask(x.shape)})")
            case "elements":
                self.line(f"self.scatter({view}, {x}, {self.places(x.shape)}, mask={self.mask(x.shape)})")

    def places(self, shape) -> str:
        """Indices that name no element twice."""
        sides = [[side, *[1] * (len(shape) - 1 - axis)] for axis, side in enumerate(shape)]
        return f"[{', '.join(f'{self.distinct(sizes[0])}.reshape(*{sizes})' for sizes in sides)}]"

    def choice_of_rows(self, shape) -> str:
        """Keywords for a load. Its rows may repeat."""
        rows = f"self.arange({shape[0]}) * 0 + {self.operand(shape[:1], wl.int32)} % {shape[0] + 2} - 1"
        return f"rows={self.rng.choice(['None', rows, rows])}, mask={self.mask(shape)}"

    def irregular_load(self, x: Tile) -> None:
        dtype = self.dtype()
        view, offsets = self.memory(x.shape, dtype)
        options = f"{self.choice_of_rows(x.shape)}, fill={self.operand(x.shape, dtype)}"
        self.define(f"self.load_global({view}, offsets={offsets}, shape={list(x.shape)}, {options})", dtype, x.shape)

    def atomic(self, x: Tile) -> None:
        name = self.rng.choice(["add", "add", "min", "max", "exchange", "cas"])
        dtype = self.rng.choice(
            [dtype for dtype in FLOATS + INTEGERS if dtype.bits >= 32 or (dtype.is_float and name == "add")]
        )
        view, offsets = self.memory(x.shape, dtype, per_block=True)
        values = [self.operand(x.shape, dtype)] * (name == "cas") + [self.small(self.converted(x, dtype), dtype)]
        call = f"self.atomic_{name}({view}, {', '.join(values)}, offsets={offsets}"
        if name in ("add", "min", "max") and not dtype.is_float and self.rng.random() < 0.5:
            self.line(f"{call}, {self.choice_of_rows(x.shape)})")  # these commute, so rows may collide
            return
        rows, order = self.rng.choice(["None", self.distinct(x.shape[0])]), self.rng.choice(["relaxed", "acq_rel"])
        self.define(f"{call}, rows={rows}, mask={self.mask(x.shape)}, order={order!r})", dtype, x.shape)

    def fresh(self, x: Tile) -> None:
        shape, dtype = self.rng.choice([x.shape, self.shape()]), self.dtype()
        names = "ijklmn"[: len(shape)]
        terms = " + ".join(f"{name} * {self.rng.randint(-9, 9)}" for name in names)
        init = f"lambda {', '.join(names)}: ({terms} + q) // {self.rng.randint(1, 8)} % {self.rng.randint(2, 100)}"
        self.define(f"self.register_tensor(dtype={dtype}, shape={list(shape)}, init={init})", dtype, shape)

    def expression(self, x: Tile) -> str:
        y, dtype = self.operand(x.shape, x.dtype), x.dtype
        if dtype is wl.boolean:
            return self.rng.choice([f"{x} & {y}", f"{x} | ~{y}", f"{x} ^ {y}", f"{x} == {y}"])
        a, b = (self.small(x, dtype), self.small(y, dtype)) if dtype in (wl.int32, wl.int64) else (x, y)
        forms = [f"{a} + {b}", f"{b} - {a}", f"self.maximum({x}, {y})", f"self.minimum({y}, {x})", f"-{a}", f"abs({a})"]
        if dtype.is_float:
            divisor = f"(abs({y}) + self.cast(0.5, {dtype}))"
            forms += [f"{a} * {b} + {x}", f"{x} / {divisor}", f"self.sqrt(abs({x}))", f"self.floor({x})"]
            return self.rng.choice([*forms, f"{x} {self.rng.choice(['//', '%'])} -{divisor}"])
        divisor = self.rng.choice([f"({y} % 13 + 1)", "8", "5", *[f"(-2 - {y} % 5)"] * (dtype.kind == "int")])
        forms += [
            f"{a} * {b} - {a}",
            f"{x} // {divisor}",
            f"{x} % {divisor}",
            f"{x} & {y}",
            f"~{x} | {y}",
            f"{x} ^ {y}",
        ]
        return self.rng.choice([*forms, f"{x} >> {y} % {dtype.bits}", f"({x} & 15) << {y} % 8"])

    def arithmetic(self, x: Tile) -> None:
        self.define(self.expression(x), x.dtype, x.shape)

    def fused(self, x: Tile) -> None:
        """A product that is fused with a sum, or one that must not be."""
        dtype = self.rng.choice([wl.float32, wl.float32, wl.float64])
        a, b, c = self.converted(x, dtype), self.operand(x.shape, dtype), self.operand(x.shape, dtype)
        product = self.rng.choice([f"{a} * {b}", self.define(f"({a} * {b})[:]", dtype, x.shape)])
        self.define(
            self.rng.choice([f"{product} + {c}", f"{product} - {c}", f"self.fma({a}, {b}, {c})"]), dtype, x.shape
        )

    def function(self, x: Tile) -> None:
        point = self.small(self.converted(x, wl.float32), wl.float32)
        name = self.rng.choice(ON_ANY_NUMBER + ON_POSITIVE_NUMBERS)
        point = f"{point} / 4" if name in ON_ANY_NUMBER else f"(abs({point}) + 1) / 4"
        self.define(f"self.round(self.{name}({point}{', 1.25' * (name == 'pow')}) * 16)", wl.float32, x.shape)

    def convert(self, x: Tile) -> None:
        dtype = self.rng.choice([self.dtype(), self.dtype(), wl.boolean, *self.rng.sample(STORAGE_ONLY, 2)])
        result = self.define(self.converted(x, dtype) if dtype is not x.dtype else self.expression(x), dtype, x.shape)
        if dtype in STORAGE_ONLY:
            self.widen(result)

    def widen(self, x: Tile) -> None:
        """Moves a tile that has no arithmetic of its own about, and then leaves only a wider copy of it in sight."""
        before = self.tiles.index(x)
        self.rng.choice([self.pin, self.permute, self.slice, self.reshape])(x)
        x, dtype = self.tiles[-1], self.rng.choice(FLOATS if x.dtype.is_float else FLOATS + INTEGERS)
        del self.tiles[before:]
        self.define(f"self.cast({x}, {dtype})", dtype, x.shape)

    def select(self, x: Tile) -> None:
        relation = self.rng.choice(["<", "<=", ">", ">=", "==", "!="])
        y, z = (self.operand(x.shape, x.dtype) for _ in range(2))
        self.define(f"self.where({x} {relation} {y}, {z}, {x})", x.dtype, x.shape)

    def summand(self, x: Tile) -> tuple[str, DataType]:
        """A value whose sums are exact in any order, and their type."""
        value = self.small(x, x.dtype) if x.dtype.is_float or x.dtype in (wl.int32, wl.int64) else x.name
        return value, x.dtype if x.dtype.is_float or x.dtype.bits >= 32 else wl.int32

    def scan(self, x: Tile) -> None:
        value, dtype = self.summand(x)
        dim, exclusive = self.rng.randrange(len(x.shape)), self.rng.random() < 0.3
        self.define(f"self.cumsum({value}, dim={dim}, exclusive={exclusive})", dtype, x.shape)

    def order(self, x: Tile) -> None:
        dim, downwards = self.rng.randrange(len(x.shape)), self.rng.random() < 0.5
        side, name = x.shape[dim], self.rng.choice(["arg", "topk", "sort"])
        k = 1 if name == "arg" else side if name == "sort" and side <= 40 else self.rng.randint(1, min(side, 5))
        shape = (*x.shape[:dim], k, *x.shape[dim + 1 :])
        if name == "arg" or not self.is_small(shape):
            call = f"self.{'argmax' if downwards else 'argmin'}({x}, dim={dim}, keepdim=True)"
            self.define(call, wl.int32, (*x.shape[:dim], 1, *x.shape[dim + 1 :]))
            return
        pair = f"o{len(self.lines)}"
        sort, topk = f"sort({x}, descending={downwards}", f"topk({x}, {k}, largest={downwards}"
        self.line(f"{pair} = self.{sort if k == side else topk}, dim={dim})")
        self.define(f"{pair}[1][:]", wl.int32, shape)
        self.define(f"{pair}[0][:]", x.dtype, shape)

    def reduce(self, x: Tile) -> None:
        name, rank = self.rng.choice(["sum", "sum", "max", "min", "any", "all"]), len(x.shape)
        dims = tuple(self.rng.sample(range(rank), self.rng.choice([1, self.rng.randint(1, rank)])))
        keep = len(dims) == rank or self.rng.random() < 0.6
        shape = [1 if axis in dims else side for axis, side in enumerate(x.shape) if keep or axis not in dims]
        value, dtype = self.summand(x) if name == "sum" else (x, wl.boolean if name in ("any", "all") else x.dtype)
        result = self.define(f"self.{name}({value}, dim={dims}, keepdim={keep})", dtype, shape)
        if keep and self.rng.random() < 0.5:
            self.define(f"{x} < {self.converted(result, x.dtype)}", wl.boolean, x.shape)

    def slice(self, x: Tile) -> None:
        key, shape = self.box(x.shape)
        self.define(f"{x}[{key}]", x.dtype, shape)

    def insert(self, x: Tile) -> None:
        key, shape = self.box(x.shape)
        self.line(f"{x}[{key}] = {self.operand(shape, x.dtype)}")

    def reshape(self, x: Tile) -> None:
        shape = [1] * self.rng.randint(1, 3)
        for factor in prime_factors(math.prod(x.shape)):
            shape[self.rng.randrange(len(shape))] *= factor
        self.define(f"{x}.reshape(*{shape})", x.dtype, shape)

    def permute(self, x: Tile) -> None:
        order = self.rng.sample(range(len(x.shape)), len(x.shape))
        self.define(f"{x}.permute(*{order})", x.dtype, [x.shape[axis] for axis in order])

    def view(self, x: Tile) -> None:
        if x.dtype.kind not in ("int", "uint"):  # a computed float's zeros and NaNs have no certain bits
            x = self.load(x.shape, self.rng.choice(FLOATS))
        bits = x.shape[-1] * x.dtype.bits
        fitting = [t for t in (*INTEGERS, wl.int4, wl.uint4) if (t.bits == 64) == (x.dtype.bits == 64)]
        fitting = [t for t in fitting if bits % t.bits == 0 and self.is_small([*x.shape[:-1], bits // t.bits])]
        dtype = self.rng.choice(fitting or [BY_NAME[f"uint{x.dtype.bits}"]])
        result = self.define(f"self.view({x}, dtype={dtype})", dtype, [*x.shape[:-1], bits // dtype.bits])
        if dtype in STORAGE_ONLY:
            self.widen(result)

    def pin(self, x: Tile) -> None:
        result = self.define(f"{x}[:]", x.dtype, x.shape)
        self.line(f"self.annotate_layout({result}, layout({self.rng.randrange(999)}, {x.shape}, self.num_threads))")

    def shared_tile(self, dtype: DataType, shape) -> Tile:
        shared = Tile(f"s{len(self.lines)}", dtype, tuple(shape))
        self.line(f"{shared} = self.shared_tensor(dtype={dtype}, shape={list(shape)})")
        self.line("self.sync()")  # in a loop, the last trip may still be reading it
        return shared

    def through_shared(self, x: Tile) -> None:
        shared = self.shared_tile(x.dtype, x.shape)
        if self.rng.random() < 0.5:
            self.line(f"self.store_shared({shared}, {x})")
        else:
            view, offsets = self.memory(x.shape, x.dtype)
            options = self.rng.choice(["rows=None", self.choice_of_rows(x.shape)])
            self.line(f"self.copy_async({view}, {shared}, {offsets}, {options}); self.copy_async_wait_all()")
        self.line("self.sync()")
        order = self.rng.sample(range(len(x.shape)), len(x.shape))
        key, shape = self.box([x.shape[axis] for axis in order])
        self.define(f"self.load_shared({shared}.permute(*{order})[{key}])", x.dtype, shape)

    def product(self, x: Tile) -> None:
        dtype = self.rng.choice([wl.float16, wl.bfloat16, wl.int8, wl.float32])
        m, k = x.shape if len(x.shape) == 2 and x.shape[0] % 16 == x.shape[1] % 32 == 0 else (16, 32)
        n = self.rng.choice([16, 32, 48])
        a = x if x.shape == (m, k) else self.load([m, k], dtype)
        a, b = (self.small(self.converted(side, dtype), dtype) for side in (a, self.load([k, n], dtype)))
        self.define(f"self.dot({a}, {b})", wl.int32 if dtype is wl.int8 else wl.float32, [m, n])

    def shared_product(self, x: Tile) -> None:
        dtype = self.rng.choice([wl.float16, wl.float16, wl.bfloat16, wl.int8])
        m, n, k = (self.rng.choice(sides) for sides in ([16, 64, 64], [16, 32, 48], [32, 64]))
        before, operands = len(self.tiles), []
        for shape in (m, k), (k, n):
            order = self.rng.choice([(0, 1), (1, 0)])
            stored = [shape[axis] for axis in order]
            operand = self.small(self.load(stored, dtype), dtype)
            if self.rng.random() < 0.7:
                shared = self.shared_tile(dtype, stored)
                self.line(f"self.store_shared({shared}, {operand}); self.sync()")
                operand = shared.name
            operands.append(f"{operand}.permute(*{order})")
        del self.tiles[before:]  # they are too large to go on with
        kind = wl.int32 if dtype is wl.int8 else wl.float32
        total = self.define(self.small(self.load([m, n], kind), kind), kind, [m, n])
        options = f"accumulate=bool({self.condition()}), policy={self.rng.choice(['square', 'row', 'column'])!r}"
        self.line(f"self.gemm({', '.join(operands)}, {total}, {options})")

    def gather(self, x: Tile) -> None:
        shape, dtype = self.shape(), self.dtype()
        view, _ = self.memory(shape, dtype)
        indices = [
            self.converted(x, wl.int32),
            *(f"(self.arange(1) + {self.operand(x.shape, wl.int32)})" for _ in shape[1:]),
        ]
        wrapped = [f"{index} % {side + 2} - 1" for index, side in zip(indices, shape)]
        options = f"mask={self.mask(x.shape)}, fill={self.operand(x.shape, dtype)}"
        self.define(f"self.gather({view}, [{', '.join(wrapped)}], {options})", dtype, x.shape)

    def scalar(self, x: Tile) -> None:
        """An index that comes from the data."""
        self.indices.append(f"n{len(self.lines)}")
        self.line(f"{self.indices[-1]} = self.max({self.converted(x, wl.int32)}, dim=None, keepdim=True).item() % 7")

    def copy_engine(self, x: Tile) -> None:
        dtype = self.dtype()
        shape = [self.rng.choice([1, 5, 8, 16]), self.rng.choice([16, 32, 48, 64])]
        extents = [max(1, side + self.rng.choice([0, -3, 8])) for side in shape]
        stride, shared = wl.cdiv(extents[1], 16) * 16, self.shared_tile(dtype, shape)
        view = f"self.global_view({self.tensor(extents[0] * stride, dtype)}, shape={extents}, strides=[{stride}, 1])"
        offsets = f"[{self.number(self.rng.randint(-2, 2))}, {self.rng.choice([-16, 0, 0, 16])}]"
        with self.block('if self.target.has("tma"):'):
            self.line("full = self.mbarrier.alloc(self.num_threads)")
            self.line(f"self.tma.global_to_shared(src={view}, dst={shared}, offsets={offsets}, mbarrier=full)")
            self.line("self.mbarrier.arrive(full); self.mbarrier.wait(full, 0)")
        with self.block("else:"):
            self.line(f"self.copy_async({view}, {shared}, {offsets}); self.copy_async_wait_all(); self.sync()")
        self.define(f"self.load_shared({shared})", dtype, shape)

    def update(self, x: Tile) -> None:
        """The body of a block, which ends by assigning to tiles from outside it."""
        twins = [y for y in self.tiles if (y.dtype, y.shape) == (x.dtype, x.shape) and y is not x]
        self.statements(self.rng.randint(0, 2))
        if self.rng.random() < 0.3:
            self.store(self.tiles[-1])
            self.line("self.sync()")
        if twins and self.rng.random() < 0.5:
            y = self.rng.choice(twins)
            self.line(f"{x}, {y} = {y}, {self.expression(x)}")
        else:
            self.line(f"{x} = {self.expression(x)}")

    def loop(self, x: Tile) -> None:
        i = f"i{len(self.lines)}"
        if self.rng.random() < 0.25:
            self.line(f"{i} = 0")
            with self.block(f"while {i} < p:", i):
                self.update(x)
                self.line(f"{i} += 1")
            return
        bounds = self.rng.choice(["p", "2", "1, p + 1", "p, -2, -2", "q, q + 5, p + 2", "-3, 4, 3"])
        with self.block(f"for {i} in range({bounds}):", i):
            if self.rng.random() < 0.3:
                self.line(f"if {self.condition()}: {self.rng.choice(['break', 'continue'])}")
            self.update(x)

    def branch(self, x: Tile) -> None:
        for heading in [f"if {self.condition()}:", "else:"][: self.rng.randint(1, 2)]:
            with self.block(heading):
                self.update(x)

    def one_warp(self, x: Tile) -> None:
        with self.block("with self.single_warp():"):
            self.tiles = []
            self.load(self.shape(), self.dtype())
            self.statements(2)
            self.store(self.tiles[-1])
