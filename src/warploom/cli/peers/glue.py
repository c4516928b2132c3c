"""Peers supply the two products of an expert block. These Triton kernels do the rest, with dependent launch.

A slot is one token's choice of one expert, counted through the flattened ids.
"""

import triton
import triton.language as tl
from torch import Tensor

CHUNK = 1024  # slots that one block sorts


@triton.jit
def _follow() -> None:
    tl.extra.cuda.gdc_wait()
    tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def _lay_out(
    expert: tl.tensor, counts: tl.tensor, lists: tl.tuple, slots: tl.tensor, HEIGHT: tl.constexpr
) -> tl.tensor:
    """Lists one expert's tiles and pads the last. Returns its first row."""
    sources, experts, total, ends, _ = lists
    each, padded, run = tl.arange(0, counts.numel), (counts + HEIGHT - 1) // HEIGHT * HEIGHT, tl.arange(0, 256)
    first, count = tl.sum(tl.where(each < expert, padded, 0)), tl.sum(tl.where(each == expert, counts, 0))
    end = first + (count + HEIGHT - 1) // HEIGHT * HEIGHT
    tl.store(ends + expert + 1, first + count)
    if HEIGHT > 1:
        tl.store(total, tl.sum(padded), mask=expert == 0)
        tl.store(sources + first + count + run, slots, mask=first + count + run < end)
        for tile in range(first // HEIGHT, end // HEIGHT, 256):
            tl.store(experts + tile + run, expert, mask=tile + run < end // HEIGHT)
    return first


@triton.jit
def _sort_one_token(ids: tl.tensor, lists: tl.tuple, slots: tl.tensor, HEIGHT: tl.constexpr) -> None:
    """Its experts differ, so each slot is a tile."""
    _follow()
    sources, experts, total, _, places = lists
    slot, run = tl.program_id(0), tl.arange(0, 256)
    tl.store(sources + slot * HEIGHT + run, tl.where(run == 0, slot, slots), mask=run < HEIGHT)
    tl.store(experts + slot, tl.load(ids + slot))
    tl.store(places + slot, slot * HEIGHT)
    tl.store(total, slots * HEIGHT)


@triton.jit
def _sort_few(
    ids: tl.tensor, lists: tl.tuple, slots: tl.tensor, HEIGHT: tl.constexpr, BINS: tl.constexpr, ROOM: tl.constexpr
) -> None:
    _follow()
    expert, slot = tl.program_id(0), tl.arange(0, ROOM)
    chosen = tl.load(ids + slot, mask=slot < slots, other=0)
    counts = tl.histogram(chosen, BINS) - tl.where(tl.arange(0, BINS) == 0, ROOM - slots, 0)
    mine = (chosen == expert) & (slot < slots)
    row = _lay_out(expert, counts, lists, slots, HEIGHT) + tl.cumsum(mine.to(tl.int32), 0) - 1
    tl.store(lists[4] + slot, row, mask=mine)
    tl.store(lists[0] + row, slot, mask=mine)


@triton.jit
def _count(
    ids: tl.tensor, table: tl.tensor, places: tl.tensor, slots: tl.tensor, BINS: tl.constexpr, ROOM: tl.constexpr
) -> None:
    _follow()
    counts, slot = table + tl.program_id(0) * BINS, tl.program_id(0) * ROOM + tl.arange(0, ROOM)
    tl.store(counts + tl.arange(0, BINS), 0)
    chosen = tl.load(ids + slot, mask=slot < slots, other=0)
    tl.debug_barrier()
    tl.store(places + slot, tl.atomic_add(counts + chosen, 1, mask=slot < slots, sem="relaxed"), mask=slot < slots)


@triton.jit
def _place(
    ids: tl.tensor,
    table: tl.tensor,
    lists: tl.tuple,
    slots: tl.tensor,
    HEIGHT: tl.constexpr,
    BINS: tl.constexpr,
    ROOM: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    """A block for each chunk of slots, and then one for each expert."""
    _follow()
    block, chunks, chunk = tl.program_id(0), tl.cdiv(slots, ROOM), tl.arange(0, CHUNKS)[:, None]
    by_chunk = tl.load(table + chunk * BINS + tl.arange(0, BINS)[None, :])
    counts = tl.sum(by_chunk, 0)
    if block < chunks:
        padded, slot = (counts + HEIGHT - 1) // HEIGHT * HEIGHT, block * ROOM + tl.arange(0, ROOM)
        firsts = tl.cumsum(padded, 0) - padded + tl.sum(tl.where(chunk < block, by_chunk, 0), 0)
        row = tl.gather(firsts, tl.load(ids + slot, mask=slot < slots, other=0), 0)
        row += tl.load(lists[4] + slot, mask=slot < slots, other=0)
        tl.store(lists[4] + slot, row, mask=slot < slots)
        tl.store(lists[0] + row, slot, mask=slot < slots)
    else:
        _lay_out(block - chunks, counts, lists, slots, HEIGHT)


class Sort:
    """Orders slots by expert, with each expert's rows padded to whole tiles of a `height`.

    It gives each row's slot in `sources`, each slot's row in `places`, each tile's expert in `experts`, and the `total`
    of rows. Unless `ends` are wanted, which follow a zero, one token's experts stay in the order given.
    """

    def __init__(self, ids: Tensor, groups: int, height: int, ends: bool = False) -> None:
        self.groups, self.height, self.in_order = groups, height, ends or len(ids) > 1
        slots, self.bins = ids.numel(), max(32, triton.next_power_of_2(groups))
        self.rows = min(slots, (slots + groups * (height - 1)) // height) * height
        self.lists = tuple(ids.new_zeros(size) for size in (self.rows, self.rows // height, 1, groups + 1, slots))
        self.sources, self.experts, self.total, self.ends, self.places = self.lists
        self.table = ids.new_zeros(triton.next_power_of_2(triton.cdiv(slots, CHUNK)), self.bins)

    def __call__(self, ids: Tensor) -> None:
        slots, chunks = ids.numel(), triton.cdiv(ids.numel(), CHUNK)
        given = self.lists, slots, self.height
        if not self.in_order:
            _sort_one_token[(slots,)](ids, *given, num_warps=1, launch_pdl=True)
        elif chunks == 1:
            room, warps = max(128, triton.next_power_of_2(slots)), 8 if slots > 256 else 4
            _sort_few[(self.groups,)](ids, *given, self.bins, room, num_warps=warps, launch_pdl=True)
        else:
            _count[(chunks,)](ids, self.table, self.places, slots, self.bins, CHUNK, num_warps=16, launch_pdl=True)
            sizes = self.bins, CHUNK, len(self.table)
            _place[(chunks + self.groups,)](ids, self.table, *given, *sizes, num_warps=8, launch_pdl=True)


@triton.jit
def _prepare(
    x: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    strides: tl.tuple,
    places: tl.tensor,
    count: tl.tensor,
    K: tl.constexpr,
    GATED: tl.constexpr,
    COPIES: tl.constexpr,
    RUNS: tl.constexpr,
) -> None:
    _follow()
    run = tl.program_id(0) * RUNS + tl.arange(0, RUNS)[:, None]
    row, block = (run // (K // 128)).to(tl.int64), run % (K // 128)
    inside, column = row < count, block * 128 + tl.arange(0, 128)[None, :]
    if GATED:
        if places is not None:
            row = tl.load(places + row, mask=inside, other=0).to(tl.int64)
        gate = tl.load(x + row * 2 * K + column, mask=inside, other=0.0).to(tl.float32)
        values = tl.fdiv(gate, 1 + tl.exp(-gate)) * tl.load(x + row * 2 * K + K + column, mask=inside, other=0.0)
    else:
        values = tl.load(x + row * K + column, mask=inside, other=0.0).to(tl.float32)
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True), 1e-10) * (1 / 448)
        values *= 1 / scale
    for copy in tl.static_range(COPIES):
        to = row
        if places is not None and not GATED:
            to = tl.load(places + row * COPIES + copy, mask=inside, other=0).to(tl.int64)
        tl.store(out + to * K + column, values.to(out.dtype.element_ty), mask=inside)
        if scales is not None:
            tl.store(scales + to * strides[0] + block * strides[1], scale, mask=inside)


def prepare(x: Tensor, out: Tensor, scales: Tensor | None, places: Tensor | None = None) -> None:
    """Makes a product's input, in FP8 if it has `scales`. An `x` that is twice as wide is gated.

    With `places`, only those rows are gated; and tokens are copied to them.
    """
    k, gated = out.shape[1], x.shape[1] > out.shape[1]
    count, copies = (len(x), 1) if places is None else (len(places), 1) if gated else (len(x), len(places) // len(x))
    runs, strides = count * k // 128, (0, 0) if scales is None else scales.stride()
    each = 32 if runs > 16384 else 8
    launch = _prepare[(triton.cdiv(runs, each),)]
    launch(x, out, scales, strides, places, count, k, gated, copies, each, launch_pdl=True)


@triton.jit
def _add_up(
    rows: tl.tensor,
    weights: tl.tensor,
    places: tl.tensor,
    out: tl.tensor,
    HIDDEN: tl.constexpr,
    CHOSEN: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    _follow()
    token, column = tl.program_id(1), tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    total = tl.zeros((WIDTH,), tl.float32)
    for choice in tl.static_range(CHOSEN):
        slot = token * CHOSEN + choice
        row = slot if places is None else tl.load(places + slot)
        total += tl.load(rows + row.to(tl.int64) * HIDDEN + column).to(tl.float32) * tl.load(weights + slot)
    tl.store(out + token * HIDDEN + column, total.to(out.dtype.element_ty))


def add_up(rows: Tensor, weights: Tensor, places: Tensor | None, out: Tensor) -> Tensor:
    """Each token's weighted sum. Rows are by slot, unless they have `places`. Their length is a multiple of 1024."""
    (tokens, hidden), chosen = out.shape, weights.shape[1]
    width, warps = (1024, 4) if tokens > 16 else (256, 2)
    launch = _add_up[(hidden // width, tokens)]
    launch(rows, weights, places, out, hidden, chosen, width, num_warps=warps, launch_pdl=True)
    return out
