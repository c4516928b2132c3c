"""The small kernels round the experts' products: they sort rows into groups, list tiles, and sum what comes back."""

from __future__ import annotations

from dataclasses import dataclass

from warploom.dtypes import float32, int32
from warploom.lang.values import Int, RegisterTensor, cdiv
from warploom.lang.views import GlobalTensor
from warploom.pipeline.groups import ENTRY
from warploom.runtime.script import Script


@dataclass
class SortSlots(Script):
    """A stable sort of `ids`, [tokens, k], which leaves out those that name no expert. A block places one expert's.

    Sorted row `r` is token `sources[r]`, slot `[t, j]` goes to row `places[t, j]`, and an expert's rows end at `ends`.
    """

    k: int
    each: int  # slots that a thread takes at a time

    def __call__(self, ids: GlobalTensor, ends: GlobalTensor, sources: GlobalTensor, places: GlobalTensor) -> None:
        self.attrs.blocks, self.attrs.warps = ends.shape[0], 256 // self.target.warp_size
        expert, slots, chunk = self.blockIdx.x, ids.shape[0] * self.k, 256 * self.each
        places = self.global_view(places.pointer, shape=[slots])

        def read(first: Int) -> RegisterTensor:
            slot = first + self.arange(chunk)
            return self.gather(ids, [slot // self.k, slot % self.k], fill=-1)

        self.allow_next_kernel()
        self.wait_for_previous_kernel()
        earlier = self.register_tensor(dtype=int32, shape=[chunk], init=0)
        for first in range(0, slots, chunk):
            chosen = read(first)
            earlier += ((chosen >= 0) & (chosen < expert)).to(int32)
        end = self.sum(earlier).item()
        for first in range(0, slots, chunk):
            mine = read(first) == expert
            rows = end + self.cumsum(mine.to(int32), exclusive=True)
            self.scatter(sources, (first + self.arange(chunk)) // self.k, [rows], mask=mine)
            self.scatter(places, rows, [first + self.arange(chunk)], mask=mine)
            end += self.sum(mine.to(int32)).item()
        self.store_global(ends, self.register_tensor(dtype=int32, shape=[1], init=end), offsets=[expert])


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
