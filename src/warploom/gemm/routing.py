"""The small kernels round the experts' products: they sort rows into groups, list tiles, and sum what comes back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from warploom.dtypes import float32, int32, int64
from warploom.lang.builtins import Class
from warploom.lang.values import Int, RegisterTensor, cdiv
from warploom.lang.views import GlobalTensor
from warploom.layout import local
from warploom.pipeline.groups import ENTRY
from warploom.runtime.script import Script

SORTERS = 512  # threads, which take a slot each at a time
ARRIVAL = 1 << 32  # a tally counts experts in these, and tiles in ones
_tiles = Class()


class Table(NamedTuple):
    entries: GlobalTensor  # as `Routing.tiles`
    height: int32  # of a tile


def _enter(table: Table, group: Int, first: Any, top: Int, end: Int) -> None:
    """The tiles of a group's rows, from number `first` on."""
    count, lanes = cdiv(end - top, table.height), _tiles.num_threads
    entry = _tiles.register_tensor(dtype=int32, shape=[lanes, ENTRY], init=0)
    for at, value in enumerate([group, first, top, end]):
        entry = _tiles.where(_tiles.arange(ENTRY) == at, value, entry)
    for done in _tiles.range(0, count, lanes, unroll=1):
        wanted = _tiles.arange(lanes)[:, None] < count - done
        _tiles.store_global(table.entries, entry, offsets=[1 + first + done, 0], mask=wanted)


def _store(view: GlobalTensor, at: Int, value: Int) -> None:
    _tiles.store_global(view, _tiles.register_tensor(dtype=view.dtype, shape=[1], init=value), offsets=[at])


@dataclass
class SortSlots(Script):
    """Sorts `ids`, [tokens, k], leaves out those that name no expert, and lists tiles. A block places one expert's.

    Sorted row `r` is token `sources[r]`, and slot `[t, j]` goes to row `places[t, j]`. Within an expert, all that one
    thread finds lie together: that order is fixed too, and takes a single scan. Experts enter a table as they come,
    which changes no result. The code runs once, from a cold cache, so its length counts for more than its loops.
    """

    k: int
    experts: int

    def __call__(
        self, ids: GlobalTensor, sources: GlobalTensor, places: GlobalTensor, one: Table, other: Table
    ) -> None:
        self.attrs.blocks, self.attrs.warps = self.experts, SORTERS // self.target.warp_size
        expert, slots = self.blockIdx.x, ids.shape[0] * self.k
        tallies = self.global_tensor(int64, [2], requires_clean=True, reuse=True)  # of experts and of their tiles

        def read(first: Int) -> RegisterTensor:
            return self.gather(ids, divmod(first + self.arange(SORTERS), self.k), fill=-1)

        self.allow_next_kernel()
        self.wait_for_previous_kernel()
        counts = self.register_tensor(dtype=int32, shape=[2, SORTERS], init=0, layout=local(2, 1).spatial(1, SORTERS))
        for first in self.range(0, slots, SORTERS, unroll=8):
            chosen = read(first)
            counts += self.where(self.arange(2)[:, None] == 0, (chosen >= 0) & (chosen < expert), chosen == expert).to(
                int32
            )
        top, size = self.sum(counts, dim=1).tolist()
        place = top + self.cumsum(counts[1], exclusive=True)
        for warp, table in enumerate([one, other]):
            with self.single_warp(warp):
                self.list_tiles(table, tallies, warp, top, size)
        if size > 0:
            for first in self.range(0, slots, SORTERS, unroll=8):
                mine, slot = read(first) == expert, first + self.arange(SORTERS)
                self.scatter(sources, slot // self.k, [place], mask=mine)
                self.store_global(places.as_strided([slots], [1]), place, offsets=[first], mask=mine)
                place += mine.to(int32)

    def list_tiles(self, table: Table, tallies: GlobalTensor, which: int, top: Int, size: Int) -> None:
        count = cdiv(size, table.height)
        tally = self.atomic_add(tallies, ARRIVAL + count.to(int64), offsets=[which])
        first = (tally % ARRIVAL).to(int32)
        _enter(table, self.blockIdx.x, first, top, top + size)
        if tally // ARRIVAL == self.experts - 1:
            _store(table.entries[0], 0, first + count)
            self.atomic_exchange(tallies, 0, offsets=[which])


@dataclass
class ListTiles(Script):
    """Writes a table of tiles, for an output like `out`. A warp lists a group.

    An end beyond the output counts as its last row, and one that decreases ends the list: all groups from there on are
    empty. With `clear`, the rows that no group has are set to zero.
    """

    groups: int
    clear: bool

    def __call__(self, ends: GlobalTensor, out: GlobalTensor, table: Table) -> None:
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
        first = sum_before((sizes + table.height - 1) // table.height, group)
        _enter(table, group, first, top, end)
        if group == self.groups - 1:
            _store(table.entries[0], 0, first + cdiv(end - top, table.height))
        if self.clear:
            zeros = self.register_tensor(dtype=out.dtype, shape=[8 * lanes], init=0)
            for row in range(self.sum(sizes).item() + group, m, self.gridDim.x):
                for column in range(0, n, len(zeros)):
                    self.store_global(out, zeros, offsets=[row, column])


@dataclass
class WeightedSum(Script):
    """`out[t]` is the sum over `j`, in that order and in fp32, of `weights[t, j]` times that slot's row of `rows`.

    The row is `places[t, j]`, or else the slot's number. A slot whose id names no expert adds nothing.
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
            # Unsorted rows are fetched beside their ids, and not after them.
            row = self.load_global(rows, offsets=[place if places is None or counts else -1, first], shape=[width])
            total += self.where(counts, row, 0).to(float32) * (weight if counts else 0.0)
        self.store_global(out, total.to(out.dtype), offsets=[token, first])
