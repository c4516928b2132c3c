"""Schedules for rows that come in groups, each with a matrix of its own. Only the device knows the groups' sizes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from warploom.dtypes import uint32
from warploom.lang.context import builder
from warploom.lang.values import Bool, Int, cdiv
from warploom.lang.views import GlobalTensor
from warploom.layout import row_major
from warploom.pipeline.schedule import Group, Job, Tiles, banded_tile

BAND = 16
ENTRY = 4  # numbers in a row of `Routing.tiles`
LINE, LINES = 256, 4  # words in a row of `Routing.lines`, and the rows that are prefetched at a time
PREFETCH_BYTES = 4 << 20  # about what memory can deliver between two products


class Routing(NamedTuple):
    """Says which group each row of the output is in: by `tiles` if the rows are sorted, and otherwise by `ids`.

    `tiles[0, 0]` counts the tiles down the output. Each has a row after that, with its group's number, first tile,
    first row and end. Row `r` of the output is made from row `sources[r]` of the first operand, or else from row `r`.

    `ids` is [tokens, k], with a group for each row of the output. The first operand has a row for each id, or one for
    each token. An id that names no group has no job. If the ids are older than the previous kernel, `lines` may be the
    second operand again, as 32-bit words [groups, any, LINE]. Then some of it comes to L2 while that kernel ends.
    """

    tiles: GlobalTensor | None = None
    sources: GlobalTensor | None = None
    ids: GlobalTensor | None = None
    lines: GlobalTensor | None = None


class Groups(Tiles):
    """A block for each job that there could be. Its kernel must call `start`, and return if that finds no job."""

    def __init__(
        self, routing: Routing, groups: Int, given: Int, shape: Sequence[Int], tile: Sequence[int], *rest: Any
    ) -> None:
        """The first operand has `given` rows. The other arguments are those of `Tiles`."""
        self.routing, self.groups, self.given = routing, groups, given
        self.most_tiles = shape[0] if routing.tiles is None else min(shape[0], groups + shape[0] // tile[0])
        Tiles.__init__(self, shape, tile, *rest)
        self.static_assert(self.peers == 1, "blocks along M may be in different groups, so they cannot be peers")

    def grid(self) -> Any:
        return self.most_tiles * self.columns * self.splits

    def start(self) -> Bool:
        self._wait()
        number = self.blockIdx.x // self.splits
        self.only = self.job(number)
        return (number < self.jobs()) & self.exists(self.only)

    def first(self) -> Job:
        return self.only

    def jobs(self) -> Int:
        return (self.m if self.routing.tiles is None else self.routing.tiles[0, 0].item()) * self.columns

    def exists(self, job: Job) -> Bool:
        assert job.group is not None
        return True if self.routing.ids is None else job.group.index >= 0

    def _chosen(self, row: Int) -> Int:
        """The group of an unsorted row, or -1."""
        assert self.routing.ids is not None
        wanted = self.routing.ids[divmod(row, self.routing.ids.shape[1])].item()
        return int(wanted if wanted >= 0 and wanted < self.groups else -1)

    def _wait(self) -> None:
        _, _, ids, lines = self.routing
        if ids is not None and lines is not None and self.target.has("tma"):
            self._prefetch(ids, lines)
        self.wait_for_previous_kernel()

    def _prefetch(self, ids: GlobalTensor, lines: GlobalTensor) -> None:
        """The first wave of blocks shares out the first bytes of its groups' weights."""
        box = self.shared_tensor(dtype=uint32, shape=[LINES, LINE], layout=row_major(uint32, [LINES, LINE]))
        blocks: Any = min(self.gridDim.x, self.target.sms)
        rows = self.before_launch(max(1, min(self.m, blocks, cdiv(self.target.sms, max(1, self.columns)))))
        boxes, sharers = min(PREFETCH_BYTES // box.nbytes // rows, lines.shape[1] // LINES), blocks // rows
        first, row = divmod(self.blockIdx.x, rows)
        if first < sharers:
            with self.single_warp():
                group = self.peek(ids[divmod(row, ids.shape[1])].item_ptr())
                for place in range(first, boxes, sharers):
                    self.tma.prefetch(src=lines, like=box, offsets=[group, place * LINES, 0])
        self.free_shared(box)

    def job(self, number: Int) -> Job:
        (tiles, sources, ids, _), (height, width) = self.routing, self.tile
        if ids is not None:
            row, across = divmod(number, self.columns)
            group = Group(self._chosen(row), row, row + 1)
            return Job([], row // self.before_launch(self.m // self.given), across * width, *self.steps, group)
        assert tiles is not None
        index, first, top, end = (tiles[1 + number // self.columns, at].item() for at in self.static_range(ENTRY))
        down, across = banded_tile(number - first * self.columns, cdiv(end - top, height), self.columns, BAND)
        row = top + down * height
        group = Group(index, row, min(end, row + height), sources)
        return Job([], row if sources is None else 0, across * width, *self.steps, group)


class PersistentGroups(Groups):
    """As many blocks as run at once, which take the jobs in turn."""

    def grid(self) -> Any:
        self.static_assert(self.splits == 1, "a persistent schedule cannot divide K")
        return min(Groups.grid(self), self.target.sms * max(1, builder().kernel.min_blocks_per_sm))

    def start(self) -> Bool:
        self._wait()
        self.count = self.jobs()
        return True

    def first(self) -> Job:
        """One without steps: no job is known before the wait, so nothing can be prefetched."""
        return Job([], 0, 0, 0, 0, Group(0, 0, 0, self.routing.sources))

    def __iter__(self) -> Iterator[Job]:
        for number in range(self.blockIdx.x, self.count, self.gridDim.x):
            job = self.job(number)
            if self.exists(job):
                yield job
