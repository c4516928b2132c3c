"""A mistake in a kernel is a CompileError that shows the author's line and says what to do."""

import linecache
import math
import re
import textwrap
import warnings

import pytest
import torch
from machines import script

import warploom as wl
from warploom import int32

KERNEL = """\
def kernel(self, n: wl.int32, p: ~wl.float16, raw: wl.void_p):
    self.attrs.blocks, self.attrs.warps = 1, 4
    g, s = self.global_view(p, shape=[64, 64]), self.shared_tensor(dtype=wl.float16, shape=[64, 64])
    x = self.load_global(g, offsets=[0, 0], shape=[64, 64])
{}
    self.store_global(g, x, offsets=[0, 0])
"""

# Each is some statements, whose last line is at fault, and words of the message.
PYTHON = {
    "import os": "cannot use `import` here: move it to `__init__`",
    "del x": "cannot use `del`",
    "y = (z := 3)": "cannot use `(z := 3)`: compute it in `__init__`",
    "yield 3": "cannot use `(yield 3)`",
    "print(n)": "use `self.printf`",
    "with memoryview(b''): pass": "`with` takes a thread group",
    "y = math.floor(n / 2)": "use `self.floor`",
    "y = torch.exp(x)": "builtins such as `self.exp`",
    "y = x @ x": "`self.dot`",
    "y = x.sum()": "has no `sum`: use `self.sum(tile)`",
    "y = x.T": "use `.transpose()`",
    "y = self.lod_global(g)": "did you mean `load_global`?",
    "y = self.rcp(x)": "did you mean `approx.rcp`?",
    "self.barrier_wait(x)": "did you mean `mbarrier.wait`?",
    "y = self.tan(x)": "did you mean `tanh`?",
    "y = self.zeros([8])": "use `self.register_tensor(",
    "y = self.qqq(x)": "the language has no such call",
    "y = wl.tanh(x)": "use `self.tanh(...)`",
    "y = self.block_size": "set it in `__init__`",
    "y = self.threadIdx.x": "a kernel describes a block",
    "y = wl.float32(n)": "`.to(dtype)`",
    "y = missing": "name `missing` is not defined",
    "y = self.sum(x, axis=0)": "the call is `sum(x, *, dim=None, keepdim=False, out=None)`",
    "def f(a, b=2): pass\nf()": "the call is `f(a, b=2)`",
    "self.sync": "call it, as `self.sync()`",
    "self.single_warp()": "belongs in a `for` or `with` statement",
    "if n > 0: raise ValueError": "use `assert`",
    "self.static_assert(self.num_threads == 1, 'one thread only')": "one thread only",
    "return 3": "store the result to a global view",
}
VARIABLES = {
    "for i in range(n): y = x\nx = y": "give it a value before that block",
    "for i in range(n): x = x.to(wl.float32)": "use a new name",
    "for i in range(n): s = s[:32]": "keep an index in a variable",
    "t = 0\nfor i in range(n): t += 0.5": "declare the variable as `name: float32 = ...`",
    "t = 0\nfor i in range(n): t += n.to(wl.int64)": "declare it as `t: int64 = ...`",
    "t = 0\nfor i in range(n): t = 1 << 40": "declare it as `t: int64 = ...`",
    "t = []\nfor i in range(n): t.append(i)": "use a register tile, or `static_range`",
    "self.t = 1\nfor i in range(n): self.t = i": "as in `self.t: int32 = 0`",
    "if n > 0: self.strict = True": "is not a variable",
    "t = [0, 1]\nfor i in range(n): t = t[::-1]\nt[0] = 5": "assign it a new list",
    "i = 0\nfor i in range(n): pass\ny = i": "give the index a new name",
    "y = [1, 2][n]": "loop with `static_range`",
    "for i, j in enumerate(range(n)): pass": "compute what you need from its index",
    "for i in n: pass": "a run-time scalar is one number",
    "for i in range(n / 2): pass": "use `//` to divide",
    "for i in self.static_range(2):\n    if n > i: break": "put the rest of the body under an `if`",
    "if x > 0: pass": "use `self.where`, `self.any` or `self.all`",
    "y = n // 0": "divides by a constant 0",
    "y = n << 40": "widen it first",
    "y = n + (1 << 70)": "write it as a float",
}
TILES = {
    "y = x + x[:, :32]": "shapes [64, 64] and [64, 32] do not broadcast",
    "y = x + s": "`self.load_shared`",
    "y = s + 1": "`self.load_shared`",
    "g[0, 0] = 1": "`self.store_global`",
    "y = p[0]": "`self.global_view`",
    "y = x << 1": "reinterpret the bits with `self.view`",
    "y = x[64]": "index 64 is outside an axis of size 64",
    "y = x[:n]": "as in `[start : start + 64]`",
    "y = x[::2]": "reshape first",
    "y = x[x > 0]": "index it or reduce it",
    "y = x.reshape(3, -1)": "to [3, -1]: the number of elements must not change",
    "y = x[0].transpose()": "add one with `[None]`",
    "y = self.sum(x, dim=2)": "2 is not an axis of a tensor with 2 axes",
    "y = x.to(torch.float32)": "such as `wl.float16`",
    "y = self.dot(x, x[:32])": "the shapes must be [M, K], [K, N] and [M, N]",
    "self.gemm(s, s, x)": "are summed in float32, not float16",
    "y = self.accumulator([64, 64]) + 1": "`.read()`",
    "with self.single_warp(): x += 1": "pass it through shared memory",
}
MEMORY = {
    "y = self.global_view(raw, shape=[8])": "needs `dtype=`",
    "y = self.global_view(p, shape=n)": "`shape` must be a list",
    "y = self.global_view(p, shape=[-1, 8])": "cannot be negative",
    "y = self.load_global(p, offsets=[0], shape=[8])": "`self.global_view`",
    "y = self.load_global(g, offsets=[0], shape=[8, 8])": "needs 2 offsets, not 1",
    "y = self.load_global(g, offsets=[0, 0], shape=[n, 8])": "must be a constant integer",
    "self.store_global(g, x.to(wl.float32), offsets=[0, 0])": "convert it with `.to(float16)`",
    "self.store_shared(s, x[:32])": "index the shared tile, or give `offsets`",
    "self.store_shared(s, x, offsets=[1, 0])": "a slice of 64 from 1 is outside an axis of size 64",
    "self.free_shared(s)\nself.store_shared(s, x)": "call `free_shared` after its last use",
    "self.free_shared(s[0])": "takes a whole tile, once",
    "y = self.shared_tensor(dtype=wl.int4, shape=[8])": "keep it as uint8 or uint32",
    "y = [self.shared_tensor(dtype=wl.float32, shape=[128, 256]) for _ in 'ab']": "smaller tiles or fewer stages",
    "y = self.global_tensor(wl.int32, [self.blockIdx.x], requires_clean=True)": "it may use parameters",
    "self.atomic_max(g, x, offsets=[0, 0])": "float32, float64, not float16",
}
LAUNCH_AND_BARRIERS = {
    "self.attrs.warps = 8": "set `attrs.warps` once",
    "self.attrs.threads = 8": "there are blocks, warps",
    "self.attrs.blocks = n": "set `attrs.blocks` once",
    "y = self.cluster.blockRank\nself.attrs.cluster_blocks = 2": "before reading `cluster.blockRank`",
    "self.attrs.cluster_blocks = 64": "at most 8 blocks",
    "self.assume(n * n > 3)": "takes `n % c == 0` or a bound",
    "with self.thread_group(100, 64): pass": "not within the group of 128",
    "with self.thread_group(16, 32): self.sync()": "use whole warps, or part of one",
    "self.mbarrier.wait(self.mbarrier.alloc([1, 1]), 0)": "index it to get one barrier",
    "y = self.cluster.map_shared_addr(s, 1)": "with 1 in `attrs.cluster_blocks`",
    "self.tma.shared_to_global(s, self.global_view(p, shape=[n, n]), [0, 0])": "`self.assume(stride % 8 == 0)`",
    "self.tma.shared_to_global(s.transpose(), g, [0, 0])": "TMA cannot transpose",
    "self.printf('%s', 1)": "one of %d, %u, %x, %f, %e or %g",
}
# Were any of these attempted, it would not end.
BEYOND_ANY_GPU = {
    "y = self.shared_tensor(dtype=wl.float32, shape=[1 << 20, 1 << 20])": "use smaller tiles",
    "y = self.register_tensor(dtype=wl.float32, shape=[1 << 20, 1 << 20], init=0)": "use a smaller tile",
    "y = self.load_global(g, offsets=[0, 0], shape=[1 << 40, 8])": "use a smaller tile",
    "y = self.arange(4096)[:, None] + self.arange(4096)": "use a smaller tile",
    "x += self.sum(self.arange(65537)).to(wl.float16)": "65537 registers in each thread",
    "for i in self.static_range(10**30): pass": "use `range` for a run-time loop",
    "for i in self.static_range(999):\n    for j in self.static_range(999): x += 1": "counting the loops around it",
    "for i in self.range(n, unroll=10**9): x += 1": "use a plain `range`",
    "for i in self.range(999, unroll='all'):\n    for j in self.range(999, unroll='all'): x += 1": "counting the loops",
    "y = [x for _ in range(10**9)]": "more than 4096 values",
    "y = sum(range(10**12))": "more than 4096 values",
    "y = x[n, n]": "at most 256 values: index shared memory",
    "y = n ** 10**9": "from 0 to 64",
    "y = self.mbarrier.alloc([1] * 10**5)": "from 1 to 1024",
    "self.mbarrier.arrive(self.mbarrier.alloc(2), count=10**9)": "from 1 to 2",
    "self.attrs.min_blocks_per_sm = 1000": "from 1 to 32",
    "def f(): return f()\nf()": "is this recursion endless?",
}
MISTAKES = PYTHON | VARIABLES | TILES | MEMORY | LAUNCH_AND_BARRIERS | BEYOND_ANY_GPU


def compile_statements(statements, target="sm_90a"):
    source, names = KERNEL.format(textwrap.indent(statements, "    ")), {"wl": wl, "math": math, "torch": torch}
    linecache.cache["<mistake>"] = (len(source), None, source.splitlines(keepends=True), "<mistake>")
    exec(compile(source, "<mistake>", "exec"), names)
    script(names["kernel"]).compile(3, torch.zeros(64, 64).half(), torch.zeros(8), target=target)


def last_line(statements):
    lines = statements.splitlines()
    return f"<mistake>:{4 + len(lines)}\n    {lines[-1].strip()}"


def refusal(statements, target="sm_90a"):
    with pytest.raises(wl.CompileError) as caught:
        compile_statements(statements, target)
    assert last_line(statements) in str(caught.value)
    return caught.value.message


@pytest.mark.parametrize("statements", MISTAKES)
def test_a_mistake_shows_its_line_and_a_remedy(statements):
    assert MISTAKES[statements] in refusal(statements)


@pytest.mark.parametrize(
    ("target", "statements", "feature"),
    [
        ("sm_80", "self.tma.shared_to_global(s, g, [0, 0])", "tma"),
        ("sm_80", "self.attrs.cluster_blocks = 2", "cluster"),
        ("sm_80", "self.set_registers(40)", "setmaxnreg"),
        ("sm_100a", "self.wgmma.fence()", "wgmma"),
        ("gfx942", "self.mbarrier.alloc(1)", "mbarrier"),
        ("gfx942", "with self.warp_group(0, 2): self.sync()", "named_barriers"),
    ],
)
def test_an_instruction_that_the_target_lacks(target, statements, feature):
    message = refusal(statements, target)
    assert message.startswith(f"{target} has no") and f"`self.target.has('{feature}')`" in message


@pytest.mark.parametrize(
    "statements",
    [
        "y = x.to(wl.float32)\nself.gemm(s, s[:, :32], y[:, :32])",
        "y = x.to(wl.float32)\nself.gemm(s, s, y[:, :64])",
        "y = x.to(wl.float32).transpose()\nfor i in range(n): self.gemm(s, s, y)",
        "self.exp(x[1], out=x[0])",
        "self.assign(x.reshape(32, 128), 0)",
        "x[0][1] = 2",
        "x[n % 2][1] += 2",
        "self.view(x, dtype=wl.uint32)[0] = 0",
    ],
)
def test_a_write_to_a_copy_that_nothing_reads_warns(statements):
    with pytest.warns(UserWarning, match="(?s)this write is lost.*" + re.escape(last_line(statements))):
        compile_statements(statements)


@pytest.mark.parametrize(
    "statements",
    [
        "row = x[n % 2]\nrow[1] = 2\nx[0] = row",
        "row = x[0]\nfor i in range(n):\n    x[1] += row\n    row[1] = 2",
        "x[0] += 1\nunused = x[n % 2]",
    ],
)
def test_a_write_that_is_read_does_not(statements):
    with warnings.catch_warnings(action="error"):
        compile_statements(statements)


def test_amd_has_no_library_of_float64_functions():
    assert "convert with `.to(wl.float32)`" in refusal("x += self.exp(x.to(wl.float64))", "gfx942")


def test_a_mistake_in_a_function_shows_the_calls_that_led_to_it():
    def inner(x):
        return x[9]

    def kernel(self, n: int32):
        self.begin()
        inner(self.arange(8))

    with pytest.raises(wl.CompileError, match=r"return x\[9\]\n  called from .*\n    inner\(self.arange\(8\)\)"):
        script(kernel).compile(1, target="sm_80")


def test_mistakes_in_the_heading():
    def untyped(self, n):
        self.begin()

    def unlaunched(self, n: int32):
        pass

    def early(self, n: int32):
        self.sync()

    def circular(self, n: int32):
        self.attrs.blocks = self.blockIdx.x + 1

    cases = {untyped: "`n` needs a type", unlaunched: "must set `self.attrs.blocks`", early: "set `self.attrs.warps`"}
    cases[circular] = "the grid is computed before the launch"
    for kernel, words in cases.items():
        with pytest.raises(wl.CompileError, match=f"(?s){words}.*test_mistakes.py"):
            script(kernel).compile(1, target="sm_80")


def test_a_strict_kernel_refuses_a_conversion():
    class Strict(wl.Script):
        strict = True

        def __call__(self, out: ~int32):
            self.attrs.blocks, self.attrs.warps = 1, 1
            x = self.arange(1024).reshape(32, 32)
            self.store_global(self.global_view(out, shape=[32, 32]), x + x.transpose(), offsets=[0, 0])

    with pytest.raises(wl.CompileError, match=r"(?s)Strict is strict.*through shared memory.*x.transpose"):
        Strict().compile(torch.zeros(1024, dtype=torch.int32), target="sm_80")


def test_a_strict_kernel_that_spills_warns_and_builds():
    class Crowded(wl.Script):
        strict = True

        def __call__(self, n: int32, out: ~int32):
            self.attrs.blocks, self.attrs.warps = 1, 32
            view = self.global_view(out, shape=[96 * 1024])
            x = self.load_global(view, offsets=[0], shape=[96 * 1024])
            for _ in range(n):
                x = x * x
            self.store_global(view, x, offsets=[0])

    with pytest.warns(UserWarning, match=r"Crowded is strict, and on sm_80 it spills \d+ bytes"):
        assert Crowded().compile(1, torch.zeros(1, dtype=torch.int32), target="sm_80").spill_bytes


def test_a_builtin_outside_a_kernel():
    with pytest.raises(wl.CompileError, match="use it in a Script's `__call__`"):
        wl.Class().arange(8)
