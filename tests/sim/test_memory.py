"""Accesses out of bounds, uninitialised values, and printing."""

import pytest
import torch
from hazards import ramp, twins

import warploom as wl
from warploom import MemoryAccessError, float32, int32


class Overstated(wl.Script):
    def __call__(self, fixed: bool, x: ~float32, y: ~float32):
        self.attrs.blocks, self.attrs.warps = 1, 1
        values = self.load_global(self.global_view(x, shape=[40 if fixed else 64]), offsets=[0], shape=[64])
        self.store_global(self.global_view(y, shape=[40]), values, offsets=[0])


@pytest.mark.parametrize("target", ["sm_90a", "gfx942"])
def test_view_larger_than_its_tensor(target):
    says = ["element 40 of `x` (shape [40], strides [1]) is out of bounds", "self.load_global(", "block (0, 0, 0)"]
    twins(MemoryAccessError, Overstated(), ramp(64)[:40], ramp(40), says=says, target=target)


class Padded(wl.Script):
    def __call__(self, fixed: bool, x: ~float32, y: ~float32):
        self.attrs.blocks, self.attrs.warps = 1, 1
        source = self.global_view(x, shape=[2, 16], strides=[32 if fixed else 16, 1])
        self.store_global(
            self.global_view(y, shape=[2, 16]), self.load_global(source, offsets=[0, 0], shape=[2, 16]), offsets=[0, 0]
        )


def test_read_between_the_rows_of_a_strided_tensor():
    x = ramp(2, 32)[:, :16]
    twins(MemoryAccessError, Padded(), x, x.contiguous(), says=["element 16 of `x`", "strides [32, 1]"])


class Stages(wl.Script):
    def __call__(self, fixed: bool, x: ~float32, y: ~float32):
        self.attrs.blocks, self.attrs.warps = 1, 1
        tiles = self.shared_tensor(dtype=float32, shape=[2, 32])
        for step in range(3):
            stage = step % 2 if fixed else step
            self.store_shared(
                tiles[stage], self.load_global(self.global_view(x, shape=[3, 32]), offsets=[step, 0], shape=[32])
            )
            self.sync()
            self.store_global(self.global_view(y, shape=[3, 32]), self.load_shared(tiles[stage]), offsets=[step, 0])
            self.sync()


def test_stage_past_the_last():
    twins(MemoryAccessError, Stages(), ramp(3, 32), ramp(3, 32), says=["index 2", "self.store_shared(tiles[stage]"])


class HalfFilled(wl.Script):
    def __init__(self, where):
        self.where_ = where

    def __call__(self, fixed: bool, x: ~float32, y: ~float32):
        self.attrs.blocks, self.attrs.warps = 1, 1
        half = self.load_global(self.global_view(x, shape=[32]), offsets=[0], shape=[32])
        if self.where_ == "shared":
            tile = self.shared_tensor(dtype=float32, shape=[2, 32])
            self.store_shared(tile[0], half)
            self.sync()
            whole = self.load_shared(tile)
        else:
            spare = self.global_tensor(float32, [2, 32], requires_clean=False)
            self.store_global(spare, half, offsets=[0, 0])
            self.sync()
            whole = self.load_global(spare, offsets=[0, 0], shape=[2, 32])
        self.store_global(self.global_view(y, shape=[1 if fixed else 2, 32]), whole, offsets=[0, 0])


@pytest.mark.parametrize(
    ("where", "element"), [("shared", "`tile`[1, 0]"), ("global", "byte 128 of a `global_tensor`")]
)
def test_uninitialised_memory_is_a_fault_only_if_it_reaches_the_output(where, element):
    expected = torch.stack([ramp(32), torch.zeros(32)])
    twins(MemoryAccessError, HalfFilled(where), ramp(32), expected, says=["reaches `y`[1, 0]", element, "whole = "])


class Unset(wl.Script):
    def __call__(self, fixed: bool, x: ~float32, y: ~float32):
        self.attrs.blocks, self.attrs.warps = 1, 1
        total = self.register_tensor(dtype=float32, shape=[32], init=0 if fixed else None)
        total += self.load_global(self.global_view(x, shape=[32]), offsets=[0], shape=[32])
        self.store_global(self.global_view(y, shape=[32]), total, offsets=[0])


def test_sum_that_starts_without_a_value():
    twins(MemoryAccessError, Unset(), ramp(32), ramp(32), says=["reaches `y`[0]", "total = self.register_tensor("])


class Largest(wl.Script):
    def __call__(self, fixed: bool, x: ~float32, y: ~float32):
        self.attrs.blocks, self.attrs.warps = 1, 1
        largest = self.register_tensor(dtype=float32, shape=[32], init=-1 if fixed else None)
        largest = self.maximum(largest, self.load_global(self.global_view(x, shape=[32]), offsets=[0], shape=[32]))
        self.store_global(self.global_view(y, shape=[32]), largest, offsets=[0])


def test_running_maximum_that_starts_without_a_value():
    twins(MemoryAccessError, Largest(), ramp(32), ramp(32), says=["reaches `y`[0]", "largest = self.register_tensor("])


class Tally(wl.Script):
    def __call__(self, fixed: bool, x: ~float32, y: ~float32):
        self.attrs.blocks, self.attrs.warps = 1, 1
        total = self.global_tensor(float32, [32], requires_clean=False)
        values = self.load_global(self.global_view(x, shape=[32]), offsets=[0], shape=[32])
        if fixed:
            self.store_global(total, values * 0, offsets=[0])
        self.sync()
        self.atomic_add(total, values, offsets=[0])
        self.sync()
        self.store_global(
            self.global_view(y, shape=[32]), self.load_global(total, offsets=[0], shape=[32]), offsets=[0]
        )


def test_atomic_sum_into_scratch_that_nothing_cleared():
    twins(MemoryAccessError, Tally(), ramp(32), ramp(32), says=["read before anything wrote it", "self.atomic_add("])


class Lookup(wl.Script):
    def __call__(self, fixed: bool, x: ~float32, y: ~float32):
        self.attrs.blocks, self.attrs.warps = 1, 1
        slot, rows = self.shared_tensor(dtype=int32, shape=[1]), self.shared_tensor(dtype=float32, shape=[2, 32])
        if fixed:
            self.store_shared(slot, self.register_tensor(dtype=int32, shape=[1], init=1))
        self.sync()
        self.store_shared(rows[slot[0].item()], self.register_tensor(dtype=float32, shape=[32], init=0))


def test_junk_used_as_an_index_is_named_as_the_cause():
    twins(MemoryAccessError, Lookup(), ramp(1), ramp(1), says=["index -1", "may be the cause: `slot`[0] is read"])


class Untidy(wl.Script):
    def __call__(self, fixed: bool, x: ~float32, y: ~float32):
        self.attrs.blocks, self.attrs.warps = 1, 1
        self.release_semaphore(self.global_tensor(int32, [1], requires_clean=True)[0].item_ptr(), 0 if fixed else 1)


def test_clean_scratch_left_dirty():
    twins(MemoryAccessError, Untidy(), ramp(1), ramp(1), says=["`requires_clean`"])


class Prints(wl.Script):
    def __call__(self, x: ~float32):
        self.attrs.blocks, self.attrs.warps = 2, 2
        self.printf("block %d: %5.2f%%\n", self.blockIdx.x, 0.5)
        junk = self.register_tensor(dtype=float32, shape=[2, 2])  # so that the launch is run twice
        junk.assign(self.load_global(self.global_view(x, shape=[2, 2]), offsets=[0, 0], shape=[2, 2]))
        if self.blockIdx.x == 1:
            self.print_tensor("100% x", junk)


@pytest.mark.parametrize("target", ["sm_90a", "gfx942"])
def test_printing_happens_once(target, capsys):
    with wl.simulate(target):
        Prints()(ramp(2, 2))
    lines = capsys.readouterr().out.splitlines()
    assert lines[:2] == ["block 0:  0.50%", "block 1:  0.50%"]
    assert sorted(lines[2:]) == [f"100% x[{at // 2}, {at % 2}] = {at}" for at in range(4)]
