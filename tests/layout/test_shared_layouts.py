"""Shared layouts, on random shapes: no two elements meet, and a swizzle spreads a column over the banks."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from warploom import float16, float32, float64, int8
from warploom.layout import swizzled
from warploom.layout.shared import SWIZZLES, apply_swizzle, default_shared_layout

DTYPES = st.sampled_from([int8, float16, float32, float64])


def offsets(layout):
    return layout.offset(np.indices(layout.shape))


@given(DTYPES, st.lists(st.sampled_from([1, 3, 8, 16, 24, 64]), min_size=1, max_size=3))
def test_the_default_layout_fills_its_bytes_exactly(dtype, shape):
    layout = default_shared_layout(dtype, shape)
    assert np.array_equal(np.sort(offsets(layout), axis=None), np.arange(0, layout.nbytes, dtype.nbytes))


@given(DTYPES, st.sampled_from(SWIZZLES), st.integers(1, 25), st.integers(1, 3))
def test_a_swizzle_keeps_pieces_whole_and_puts_eight_rows_in_different_banks(dtype, width, eights, strips):
    layout = swizzled(dtype, [2, 8 * eights, strips * width // dtype.nbytes], width)
    pieces = offsets(layout).reshape(2 * eights, 8, -1, 16 // dtype.nbytes)
    assert (pieces % 16 == np.arange(0, 16, dtype.nbytes)).all() and (pieces // 16 == pieces[..., :1] // 16).all()
    assert (np.sort(pieces[..., 0] % 128, axis=1) == np.arange(0, 128, 16)[:, None]).all()


@given(st.sampled_from([0, *SWIZZLES]), st.integers(0, 1 << 18))
def test_a_swizzle_undoes_itself_and_repeats(width, address):
    assert apply_swizzle(apply_swizzle(address, width), width) == address
    assert apply_swizzle(address + 8 * width, width) == apply_swizzle(address, width) + 8 * width
