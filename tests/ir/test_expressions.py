"""Simplifying an index expression never changes its value, and what it claims of that value is true."""

import operator

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from warploom import float32, int32, int64
from warploom.compiler.host import host_function
from warploom.ir import operators as op
from warploom.ir.expr import Var, apply, as_expr, cast, evaluate, fit, index, substitute

VARIABLES = [Var("lane", int32, (0, 31)), Var("row", int32, (0, 48), 8), Var("shift", int32, (-6, 9), 3)]
VALUES = dict(zip(VARIABLES, np.meshgrid(*(np.arange(v.known[0], v.known[1] + 1, v.divisor) for v in VARIABLES))))
BINARY = [op.ADD, op.ADD, op.SUB, op.XOR, op.AND, op.OR, op.MIN, op.MAX]
CONSTANTS = st.sampled_from([-3, 1, 2, 3, 4, 6, 8, 16, 24])


def paired(operation, a, b):
    """Each expression travels with its values, computed by NumPy alone."""
    return apply(operation, a[0], b[0]), operation.meaning(a[1], b[1])


def scaled(operation, a, constant):
    return operation(a[0], constant), operation(a[1], constant)


def larger(parts):
    by_constant = st.sampled_from([operator.mul, operator.floordiv, operator.mod])
    return st.builds(paired, st.sampled_from(BINARY), parts, parts) | st.builds(scaled, by_constant, parts, CONSTANTS)


LEAVES = st.sampled_from(list(VALUES.items())) | st.integers(-9, 40).map(lambda n: (as_expr(n), np.int64(n)))
EXPRESSIONS = st.recursive(LEAVES, larger, max_leaves=8)


@settings(max_examples=500)
@given(EXPRESSIONS)
def test_value_bounds_and_multiple(pair):
    expression, values = pair
    assert np.all(evaluate(expression, VALUES) == values)
    assert expression.bounds[0] <= values.min() and values.max() <= expression.bounds[1]
    assert not np.any(values % expression.multiple if expression.multiple else values)


@given(EXPRESSIONS, EXPRESSIONS, st.sampled_from([*op.COMPARISONS, op.MUL, op.SHR, op.FLOOR_DIV, op.MOD]), st.data())
def test_the_host_computes_the_same_value(a, b, operation, data):
    point = {var: data.draw(st.sampled_from(np.unique(values).tolist())) for var, values in VALUES.items()}
    wanted = a[0], apply(operation, a[0] % 999, b[0] % 7 + 1), cast(cast(a[0], float32), int64)
    assert host_function(VARIABLES, (wanted, 3))(*point.values()) == (tuple(evaluate(e, point) for e in wanted), 3)


@given(EXPRESSIONS, EXPRESSIONS, st.sampled_from(op.COMPARISONS))
def test_a_comparison_folds_only_if_it_is_certain(a, b, relation):
    expression, values = paired(relation, a, b)
    assert np.all(evaluate(expression, VALUES) == values)


@given(EXPRESSIONS)
def test_substituting_a_constant_fixes_that_variable(pair):
    fixed = substitute(pair[0], {VARIABLES[1]: as_expr(16)}.get)
    assert np.all(evaluate(fixed, VALUES) == evaluate(pair[0], VALUES | {VARIABLES[1]: 16}))


@given(st.lists(st.tuples(st.integers(2, 4), st.integers(-9, 9)), min_size=1, max_size=3), st.integers(0, 9))
def test_fit_recovers_any_function_that_is_linear_in_digits(digits, start):
    values = (sum(np.ix_(*(np.arange(size) * step for size, step in digits))) + start).ravel()
    assert np.all(evaluate(fit(values), {index(len(values)): np.arange(len(values))}) == values)
