"""Turns expressions into a Python function, since a launch has only microseconds to work out its sizes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from warploom.dtypes import boolean, int32, int64
from warploom.ir import operators as op
from warploom.ir.expr import Apply, Const, Expr, Sum, Var, evaluate

_WHOLE = (boolean, int32, int64)
_SPELLINGS = {
    op.MUL: "{0} * {1}",
    op.FLOOR_DIV: "{1} and {0} // {1}",  # an empty grid may divide by 0
    op.MOD: "{1} and {0} % {1}",
    op.MIN: "{0} if {0} < {1} else {1}",
    op.MAX: "{1} if {0} < {1} else {0}",
    op.SELECT: "{1} if {0} else {2}",
    **{operator: f"{{0}} {operator.symbol} {{1}}" for operator in (*op.COMPARISONS, op.AND, op.OR)},
}


def host_function(
    parameters: Sequence[Var], results: Any, definitions: Mapping[Var, Expr] | None = None
) -> Callable[..., Any]:
    """A function of the parameters' values. `results` is an expression or an integer, or tuples of such to any depth,
    and the function returns the same nesting. Sums and products are exact, where a GPU's would wrap round."""
    names: dict[Expr, str] = {var: f"v{at}" for at, var in enumerate(parameters)}
    lines, scope = [f"def function({', '.join(names.values())}):"], dict[str, Any]()

    def spell(value: Any) -> str:
        if isinstance(value, tuple | list):
            return f"({''.join(f'{spell(item)}, ' for item in value)})"
        if not isinstance(value, Expr):
            return f"({int(value)})"
        if value not in names:
            text = compute(value)
            names[value] = f"v{len(names)}"
            lines.append(f"    {names[value]} = {text}")
        return names[value]

    def compute(value: Expr) -> str:
        whole = all(part.dtype in _WHOLE for part in (value, *value.operands))
        match value:
            case Var():
                return spell(value.value or (definitions or {})[value])
            case Const(constant) if whole:
                return spell(constant)
            case Sum(terms, constant):
                return " + ".join([*(f"{spell(term)} * {factor}" for term, factor in terms), str(constant)])
            case Apply(op.CAST, (operand,), dtype) if whole and dtype.bits > operand.dtype.bits:
                return f"+{spell(operand)}"
            case Apply(operator, operands) if whole and operator in _SPELLINGS:
                return _SPELLINGS[operator].format(*map(spell, operands))
        inputs, name = tuple(Var("operand", part.dtype) for part in value.operands), f"exact{len(scope)}"
        node = Apply(value.operator, inputs, value.dtype) if isinstance(value, Apply) else value
        scope[name] = lambda *values: evaluate(node, dict(zip(inputs, values, strict=True))).item()
        return f"{name}{spell(value.operands)}"

    returned = spell(results)
    exec("\n".join([*lines, f"    return {returned}"]), scope)
    return scope["function"]
