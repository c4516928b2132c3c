"""The algebra of register layouts, on random layouts of any sides. A layout's table says what it means."""

import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from random_source import prime_factors, random_layout

from warploom.ir.expr import evaluate, index
from warploom.layout import column_local, column_spatial, local, replicated, spatial
from warploom.layout.register import NO_AXIS, Digit, RegisterLayout, coalesced, widely_coalesced

THREADS = st.sampled_from([1, 4, 6, 32, 64, 96])


def shapes(sides=(1, 2, 3, 4, 6, 8, 10, 16), least=1):
    return st.lists(st.sampled_from(sides), min_size=least, max_size=3).map(tuple)


def layouts(shape=None, threads=THREADS):
    return st.builds(random_layout, st.integers(0, 999), shapes() if shape is None else shape, threads)


SMALL = layouts(shapes((1, 2, 3), least=0), st.sampled_from([1, 2, 6]))


def flat(layout):
    """[thread, register]: each element's place in row-major order."""
    return np.ravel_multi_index(tuple(layout.table), layout.shape)


def holdings(table):
    """For each thread, the positions that it holds in any order."""
    return [set(map(tuple, held)) for held in np.moveaxis(table, 0, -1).tolist()]


def assert_sound(layout):
    """The first copies hold every element exactly once."""
    first = np.broadcast_to(layout.copy_number(np.arange(layout.num_threads)), layout.num_threads) == 0
    assert sorted(flat(layout)[first].ravel()) == list(range(math.prod(layout.shape)))
    assert layout.has_copies == (not first.all())


def test_the_constructors():
    assert flat(spatial(2, 3)).tolist() == [[0], [1], [2], [3], [4], [5]] == flat(local(2, 3)).T.tolist()
    assert flat(column_spatial(2, 3)).ravel().tolist() == [0, 3, 1, 4, 2, 5] == flat(column_local(2, 3))[0].tolist()
    assert flat(local(2).spatial(2).replicated(2)).tolist() == [[0, 2], [0, 2], [1, 3], [1, 3]]


@given(layouts())
def test_a_layout_places_every_element(layout):
    assert_sound(layout)


@given(layouts(st.just((2, 4)), st.just(2)), layouts(st.just((2, 4)), st.just(2)))
def test_layouts_are_equal_exactly_when_they_place_alike(a, b):
    assert (a == b) == np.array_equal(a.table, b.table) and (a != b or hash(a) == hash(b))


@given(layouts())
def test_splitting_digits_changes_nothing(layout):
    def split(digits):
        for axis, size, stride in digits:
            for factor in [1, *prime_factors(size)]:
                yield Digit(axis, factor, stride)
                stride *= factor

    assert RegisterLayout(layout.shape, tuple(split(layout.threads)), tuple(split(layout.registers))) == layout


@given(SMALL, SMALL, SMALL)
def test_the_product_is_associative_and_has_a_unit(a, b, c):
    assert (a * b) * c == a * (b * c)
    assert local() * a == a * spatial() == a * replicated(1) == a


@given(SMALL, layouts())
def test_a_product_puts_a_whole_tile_in_place_of_each_element(outer, inner):
    product = outer * inner
    big, small = (part.with_rank(len(product.shape)) for part in (outer, inner))
    corners = big.table * np.reshape(small.shape, (-1, 1, 1))
    expected = corners[:, :, None, :, None] + small.table[:, None, :, None, :]
    assert np.array_equal(product.table, expected.reshape(product.table.shape))


@given(layouts(), st.data())
def test_permuting_moves_nothing_and_can_be_undone(layout, data):
    order = data.draw(st.permutations(range(len(layout.shape))))
    assert np.array_equal(layout.permute(order).table, layout.table[order])
    assert layout.permute(order).permute(np.argsort(order).tolist()) == layout


@given(layouts(), st.data())
def test_reshaping_moves_nothing_and_can_be_undone(layout, data):
    shape = [1, 1, 1]
    for factor in prime_factors(math.prod(layout.shape)):
        shape[data.draw(st.integers(0, 2))] *= factor
    assert np.array_equal(flat(layout.reshape([math.prod(shape)])), flat(layout))
    if reshaped := layout.reshape(shape):
        assert np.array_equal(flat(reshaped), flat(layout)) and reshaped.reshape(layout.shape) == layout
    else:
        assert math.prod(shape).bit_count() > 1  # digits that are powers of two can always be cut


@given(layouts(), st.data())
def test_a_collapsed_layout_has_what_broadcasts_to_each_threads_elements(layout, data):
    shape = [data.draw(st.sampled_from([1, side])) for side in layout.shape]
    collapsed, needed = layout.collapse(shape), layout.table % np.reshape(shape, (-1, 1, 1))
    assert_sound(collapsed)
    assert holdings(collapsed.table) == holdings(needed)
    assert np.array_equal(collapsed.table[:, :, collapsed.find(needed)], needed)


@given(layouts(threads=st.sampled_from([1, 2, 6])), st.data())
def test_a_slice_stays_in_its_threads(layout, data):
    shape = [data.draw(st.integers(1, side)) for side in layout.shape]
    if part := layout.resize(shape):
        assert_sound(part)
        assert layout.find(part.table) is not None
    whole = layout.resize([side * data.draw(st.integers(1, 3)) for side in layout.shape])
    assert_sound(whole)
    assert whole.resize(layout.shape) == layout


@given(layouts(threads=st.sampled_from([1, 2, 6])), st.sampled_from([1, 2, 4, 8]), st.data())
def test_a_vector_is_an_aligned_run_of_a_threads_own_elements(layout, length, data):
    axis = data.draw(st.integers(0, len(layout.shape) - 1))
    ordered = layout.with_vector(axis, length)
    assert (layout * local(*(length if a == axis else 1 for a in range(len(layout.shape))))).with_vector(axis, length)
    if ordered:
        assert holdings(ordered.table) == holdings(layout.table)
        runs = ordered.table.reshape(len(layout.shape), layout.num_threads, -1, length)
        assert (runs[axis] % length == np.arange(length)).all()
        assert (np.delete(runs - runs[..., :1], axis, 0) == 0).all()


@given(layouts(), st.sampled_from([1, 2, 8]))
def test_unpacking_bits_can_be_undone(layout, ratio):
    narrow = layout.repack(layout.shape[-1] * ratio)
    assert np.array_equal(flat(narrow) // ratio, flat(layout).repeat(ratio, 1))
    assert narrow.repack(layout.shape[-1]) == layout


@given(shapes((1, 3, 8, 24, 64)), THREADS, st.sampled_from([1, 2, 8]), st.data())
def test_a_coalesced_layout_keeps_as_many_threads_busy_as_can_be(shape, threads, vector, data):
    layout = coalesced(shape, threads, vector, data.draw(st.permutations(range(len(shape)))))
    assert_sound(layout)
    busy = math.prod(digit.size for digit in layout.threads if digit.axis != NO_AXIS)
    assert layout.num_threads == threads and busy == math.gcd(threads, math.prod(shape))


@given(layouts(threads=st.sampled_from([4, 6, 32])))
def test_positions_are_the_same_as_numbers_and_as_simplified_expressions(layout):
    number = index(layout.num_threads * layout.num_registers)
    position = layout.position(number // layout.num_registers, number % layout.num_registers)
    for expression, expected in zip(position, layout.table):
        found = evaluate(number * 0 + expression, {number: np.arange(expected.size)})
        assert (found == expected.ravel()).all()


@given(st.sampled_from([1, 2, 3, 8]), st.integers(1, 400), st.sampled_from([32, 64, 96, 128, 256]))
def test_spare_threads_buy_whole_vectors_for_few_registers(rows, vectors, threads):
    arguments = (rows, 8 * vectors), threads, 8, [1, 0]
    wide, even = widely_coalesced(*arguments), coalesced(*arguments)
    assert_sound(wide)
    assert wide.num_threads == threads and wide.num_registers <= 1.5 * even.num_registers
    assert wide == even or wide.with_vector(1, 8)
    assert not np.any(wide.copy_number(np.arange(wide.busy_threads, threads)) == 0) or wide.busy_threads == threads
