"""The small kernels round the experts' products: they sort rows into groups, list tiles, and sum what comes back."""

from __future__ import annotations

from dataclasses import dataclass

from warploom.dtypes import float32, int32
from warploom.lang.values import Int, RegisterTensor, cdiv
from warploom.lang.views import GlobalTensor
from warploom.layout import spatial
from warploom.pipeline.groups import ENTRY
from warploom.runtime.script import Script

SORTERS = 512  # threads, which take a token each at a time


@dataclass
class SortSlots(Script):
    """Sorts `ids`, [tokens, k], and leaves out those that name no expert. A block places one expert's.

    Sorted row `r` is token `sources[r]`, slot `[t, j]` goes to row `places[t, j]`, and an expert's rows end at `ends`.
    Within an expert, all that one thread finds lie together: that order is fixed too, and takes a single scan.
    """

    k: int

    def __call__(self, ids: GlobalTensor, ends: GlobalTensor, sources: GlobalTensor, places: GlobalTensor) -> None:
        self.attrs.blocks, self.attrs.warps = ends.shape[0], SORTERS // self.target.warp_size
        expert, tokens, shape = self.blockIdx.x, ids.shape[0], [SORTERS, self.k]

        def read(first: Int) -> RegisterTensor:
            chosen = self.load_global(ids, offsets=[first, 0], shape=shape, fill=-1)
            self.annotate_layout(chosen, spatial(SORTERS, 1).local(1, self.k))
            return chosen

        self.allow_next_kernel()
        self.wait_for_previous_kernel()
        earlier, found = (self.register_tensor(dtype=int32, shape=[SORTERS, 1], init=0) for _ in (0, 1))
        for first in self.range(0, tokens, SORTERS, unroll=2):
            chosen = read(first)
            earlier += self.sum(((chosen >= 0) & (chosen < expert)).to(int32), dim=1, keepdim=True)
            found += self.sum((chosen == expert).to(int32), dim=1, keepdim=True)
        place = self.sum(earlier) + self.cumsum(found, dim=0, exclusive=True)
        self.scatter(ends, place + found, [expert + 0 * place], mask=self.arange(SORTERS)[:, None] == SORTERS - 1)
        for first in self.range(0, tokens, SORTERS, unroll=2):
            mine, token = read(first) == expert, first + self.arange(SORTERS)[:, None]
            for j in self.static_range(self.k):
                self.scatter(sources, token, [place], mask=mine[:, j : j + 1])
                self.store_global(places, place, offsets=[first, j], mask=mine[:, j : j + 1])
                place += mine[:, j : j + 1].to(int32)


@dataclass
class ListTiles(Script):
    """Writes a `Routing.tiles` for each of one or two `heights`, for an output like `out`. A warp lists a group.

    An end beyond the output counts as its last row, and one that decreases ends the list: all groups from there on are
    empty. With `clear`, the rows that no group has are set to zero.
    """

    groups: int
    heights: tuple[int, ...]
    clear: bool = False

    def __call__(self, ends: GlobalTensor, out: GlobalTensor, tiles: GlobalTensor, others: GlobalTensor | None) -> None:
        lanes, group, (m, n) = self.target.warp_size, self.blockIdx.x, out.shape
        self.attrs.blocks, self.attrs.warps = max(self.groups, 8 * self.target.sms * self.clear), 1

        self.allow_next_kernel()
        self.wait_for_previous_kernel()
        index = self.arange(cdiv(self.groups, lanes) * lanes)
        tops, bottoms = (self.minimum(self.gather(ends, [at]), m) for at in (index - 1, index))
        listed = self.min(self.where(bottoms < tops, index, self.groups))
        sizes = self.where(index < listed, bottoms, 0) - self.where(index < listed, tops, 0)

        def sum_before(values: RegisterTensor, stop: Int) -> Int:
            return self.sum(self.where(index < stop, values, 0)).item()

        top, end = sum_before(sizes, group), sum_before(sizes, group + 1)
        for table, height in zip([tiles] if others is None else [tiles, others], self.heights, strict=True):
            first, count = sum_before((sizes + height - 1) // height, group), cdiv(end - top, height)
            entry = self.register_tensor(dtype=int32, shape=[lanes, ENTRY], init=0)
            for at, value in enumerate([group, first, top, end]):
                entry = self.where(self.arange(ENTRY) == at, value, entry)
            for done in range(0, count, lanes):
                wanted = self.arange(lanes)[:, None] < count - done
                self.store_global(table, entry, offsets=[1 + first + done, 0], mask=wanted)
            if group == self.groups - 1:
                total = self.register_tensor(dtype=int32, shape=[1], init=first + count)
                self.store_global(table[0], total, offsets=[0])
        if self.clear:
            zeros = self.register_tensor(dtype=out.dtype, shape=[8 * lanes], init=0)
            for row in range(self.sum(sizes).item() + group, m, self.gridDim.x):
                for column in range(0, n, len(zeros)):
                    self.store_global(out, zeros, offsets=[row, column])


@dataclass
class WeightedSum(Script):
    """`out[t]` is the sum over `j`, in that order and in fp32, of `weights[t, j]` times that slot's row of `rows`.

    The row is `places[t, j]`, or else the slot's number. A slot whose id names no expert is not read.
    """

    k: int
    experts: int
    strict = True

    def __call__(
        self,
        rows: GlobalTensor,
        places: GlobalTensor | None,
        ids: GlobalTensor,
        weights: GlobalTensor,
        out: GlobalTensor,
    ) -> None:
        self.attrs.warps = 128 // self.target.warp_size
        width = 8 * self.num_threads
        self.attrs.blocks = out.shape[0], cdiv(out.shape[1], width)
        token, first, slots = self.blockIdx.x, self.blockIdx.y * width, self.static_range(self.k)

        self.allow_next_kernel()
        self.wait_for_previous_kernel()
        chosen = [ids[token, j].item() for j in slots]
        found = [token * self.k + j if places is None else places[token, j].item() for j in slots]
        total = self.register_tensor(dtype=float32, shape=[width], init=0)
        for j, expert, place in zip(slots, chosen, found, strict=True):
            counts, weight = (expert >= 0) & (expert < self.experts), weights[token, j].item().to(float32)
            row = self.load_global(rows, offsets=[place if counts else -1, first], shape=[width])
            total += row.to(float32) * (weight if counts else 0.0)
        self.store_global(out, total.to(out.dtype), offsets=[token, first])
