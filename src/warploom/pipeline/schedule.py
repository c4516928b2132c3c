"""Which jobs a block does, and in what order."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from warploom.lang.builtins import Class
from warploom.lang.context import builder
from warploom.lang.values import Int, RegisterTensor, cdiv
from warploom.lang.views import GlobalTensor, SharedTensor
from warploom.pipeline.inbox import Inbox

BAND = 8
SHORT = 2048  # rows, all of which a wave covers if the operands have swapped sides
ROW_STEP = 8  # a tile that has moved still starts on 16 bytes, if M is the contiguous axis
_tiles = Class()


def banded_tile(index: Int, rows: Int, columns: Int, band: Int) -> tuple[Int, Int]:
    """The row and column of tile `index`. Tiles go in bands `band` rows high, to and fro along the columns, so that
    those running at the same time share operands in L2."""
    per_band = max(band * columns, 1)
    number, within = index // per_band, index % per_band
    height = max(min(band, rows - number * band), 1)
    column = within // height
    return number * band + within % height, column if number % 2 == 0 else columns - 1 - column


def chiplet_order(block: Int, blocks: Int, chiplets: int) -> Int:
    """Renumbers blocks so that neighbours share an L2: the hardware deals them to its chiplets in turn."""
    chiplet = block % chiplets
    return chiplet * (blocks // chiplets) + min(chiplet, blocks % chiplets) + block // chiplets


def clusters_at_once(cluster: Any, sms: int) -> Any:
    """Clusters of more than two strand some multiprocessors, which come in groups of 16 or 18."""
    return (sms - (cluster > 2) * (cdiv(sms, 11) + cluster % 2)) // cluster


class Group(NamedTuple):
    """Of a job whose rows meet matrix `index` of the second operand, and go to the output from `row` up to `end`."""

    index: Int  # type: ignore[assignment]
    row: Int
    end: Int
    sources: GlobalTensor | None = None  # for each row of the output, that of the first operand


class Job(NamedTuple):
    """A tile of the output, by its batch and its corner, and the steps of K from `first` up to `end`.

    In a `group`, `row` is where the tile starts in the first operand. Rows from `bottom` on are another job's to store.
    """

    batch: list[Int]
    row: Int
    column: Int
    first: Int
    end: Int
    group: Group | None = None
    bottom: Int | None = None

    def at(self, view: GlobalTensor, row: Int, column: Int) -> list[Int]:
        """Offsets into this job's matrix of a view. A view without batches serves every job."""
        return [*self.batch[: len(view.shape) - 2], row, column]

    def rows(self, count: int, down: Int = 0) -> RegisterTensor | None:
        """What loads of the first operand take as `rows`, from `down` into the tile: None, unless they gather."""
        if self.group is None or self.group.sources is None:
            return None
        sources = _tiles.global_view(self.group.sources.pointer, shape=[self.group.end])
        return _tiles.load_global(sources, offsets=[self.group.row + down], shape=[count], fill=-1)


class Tiles(Class):
    """A block for each `tile` of an output of `shape`, [..., M, N]. It sets the grid, and iterates over a block's jobs.

    A cluster is `peers` blocks along M, by `splits` that divide the `steps` of K, and its ranks count in that order.
    With `swap`, bands of tiles run along M, so that neighbours share the second operand.

    TMA is slow to fill rows that a matrix lacks. With `overhang`, a last tile that would pass M by more rows than that
    moves up to end about where M does, and each job has a `bottom`.
    """

    def __init__(
        self,
        shape: Sequence[Int],
        tile: Sequence[int],
        steps: Int,
        peers: int = 1,
        splits: int = 1,
        swap: bool = False,
        overhang: int | None = None,
    ) -> None:
        *self.batches, self.m, n = shape
        self.tile, self.peers, self.splits, self.swap, self.blocks = tile, peers, splits, swap, peers * splits
        self.rows, self.columns = cdiv(self.m, tile[0] * peers), cdiv(n, tile[1])
        self.last_row = None if overhang is None else self.before_launch(self._last_row(overhang))
        self.count = math.prod([*self.batches, self.rows, self.columns])
        self.attrs.cluster_blocks = self.blocks
        split = self.cluster.blockRank // peers
        self.all_steps = steps
        self.steps = steps * split // splits, steps * (split + 1) // splits
        self.band: Int = 1 if swap else BAND
        self.attrs.blocks = self.grid()

    def _last_row(self, overhang: int) -> Int:
        end = self.rows * self.peers * self.tile[0]
        return cdiv(max((self.m if end - self.m > overhang else end) - self.tile[0], 0), ROW_STEP) * ROW_STEP

    def grid(self) -> Any:
        return self.count * self.blocks

    def first(self) -> Job:
        return self.job(chiplet_order(self.blockIdx.x // self.blocks, self.count, self.target.chiplets))

    def __iter__(self) -> Iterator[Job]:
        yield self.first()

    def job(self, number: Int) -> Job:
        *batch, index = self._digits(number, [*self.batches, self.rows * self.columns])
        if self.swap:
            down, across = banded_tile(index, self.columns, self.rows, self.band)[::-1]
        else:
            down, across = banded_tile(index, self.rows, self.columns, self.band)
        row, column = (down * self.peers + self.cluster.blockRank % self.peers) * self.tile[0], across * self.tile[1]
        if self.last_row is None:
            return Job(batch, row, column, *self.steps)
        below = row + self.tile[0]
        bottom = min(below, self.last_row) if below < self.m else self.m if row < self.m else 0
        return Job(batch, min(row, self.last_row), column, *self.steps, bottom=bottom)

    def _digits(self, number: Int, sizes: list[Int]) -> list[Int]:
        """The position of element `number` in a row-major array."""
        if len(sizes) == 1:
            return [number]
        rest, last = divmod(max(number, 0), sizes[-1])
        return [*self._digits(rest, sizes[:-1]), last]

    def summed(
        self, sums: RegisterTensor, groups: int = 1, group: Int = 0, over: Sequence[SharedTensor] = ()
    ) -> Iterator[tuple[RegisterTensor, int]]:
        """Adds the parts of a divided K, and runs the loop's body with this block's columns of the sum, and the first.

        Each of `groups` warpgroups brings its own rows. The parts may land `over` tiles that the groups are done with.
        """
        if self.splits == 1:
            yield sums, 0
        else:
            for tiles in over:
                self.free_shared(tiles)
            share = cdiv(sums.shape[1], self.splits)
            inbox = Inbox(self.splits - 1, len(sums), share, self.splits, groups, group, apart=self.peers)
            if over:
                done = self.mbarrier.alloc(counts=self.splits * groups)
                self.sync()
                with self.single_thread():
                    for peer in self.static_range(self.splits):
                        self.mbarrier.arrive(self.cluster.map_shared_addr(done, inbox.rank_of(peer)))
                self.mbarrier.wait(done, 0)
            yield from inbox.exchange(sums)


class Persistent(Tiles):
    """The fewest blocks that finish in the fewest waves, each with several jobs. K is not divided."""

    def grid(self) -> Any:
        self.clusters = self.before_launch(cdiv(self.count, cdiv(self.count, self.room())))
        return self.clusters * self.blocks

    def room(self) -> int:
        """How many clusters run at once. It shapes the bands for such a wave."""
        self.static_assert(self.splits == 1, "a persistent schedule cannot divide K within a cluster")
        room = max(1, clusters_at_once(self.blocks, self.target.sms * builder().kernel.min_blocks_per_sm))
        # A wave should cover a square of the output. If M is small it covers all of M, and the weights are read once.
        aspect = self.tile[1] / (self.tile[0] * self.peers)
        square = max(1, round(math.sqrt(room / aspect if self.swap else room * aspect)))
        self.band = self.before_launch(1 if self.swap and self.m <= SHORT else square)
        return room

    def first(self) -> Job:
        return self.job(self.blockIdx.x // self.blocks)

    def __iter__(self) -> Iterator[Job]:
        for number in range(self.blockIdx.x // self.blocks, self.count, self.clusters):
            yield self.job(number)


class Plane(Tiles):
    """The grid has the shape of one matrix of tiles. A kernel of a few microseconds feels a division."""

    def grid(self) -> Any:
        return self.columns * self.splits, self.rows

    def first(self) -> Job:
        row, column = self.blockIdx.y * self.tile[0], self.blockIdx.x // self.splits * self.tile[1]
        return Job([], row, column, *self.steps)
