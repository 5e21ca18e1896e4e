"""Works out the derived table's formulas, such as `c.num_attention_heads * c.head_dim`, for one config."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

_LARGEST = 1 << 40
_LONGEST = 1 << 16
_ARITHMETIC: Mapping[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: lambda base, power: pow(base, power if abs(power) < 64 else None),
    ast.USub: operator.neg,
}
_COMPARISONS: Mapping[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: lambda member, group: member in group,
    ast.NotIn: lambda member, group: member not in group,
}
FUNCTIONS: Mapping[str, Callable[..., Any]] = {
    **{each.__name__: each for each in (int, float, bool, len, min, max, sum, abs, round, any, all)},
    "list": list,
    "tuple": list,  # JSON has no tuples
    "range": lambda *bounds: list(found if len(found := range(*bounds)) <= _LONGEST else None),  # type: ignore[arg-type]
    "enumerate": lambda values: list(enumerate(values)),
    "reversed": lambda values: list(reversed(values)),
    "zip": lambda *lists: list(zip(*lists, strict=False)),
    "ceil": lambda value: -int(-value // 1),
    "is_list": lambda value: isinstance(value, list),
    "is_int": lambda value: isinstance(value, int),
    "is_str": lambda value: isinstance(value, str),
    "has": lambda section, key: section.has(key),
    "text_of": lambda section: section.text,
}


class UnknownError(Exception):
    """The table or the config does not settle this value."""


def evaluate(formula: str, names: Mapping[str, Any]) -> Any:
    """A config may hold anything, so a formula that fails on its values is unknown too."""
    try:
        return _value(_parsed(formula), names)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise UnknownError from error


@cache
def _parsed(formula: str) -> ast.expr:
    return ast.parse(formula, mode="eval").body


def _value(node: ast.expr | None, names: Mapping[str, Any]) -> Any:
    match node:
        case None:
            return None
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return names[name]
        case ast.Attribute(section, key):
            return _value(section, names).setting(key)
        case ast.List(members) | ast.Tuple(members):
            return [_value(each, names) for each in members]
        case ast.Subscript(values, ast.Slice(start, stop, step)):
            return _value(values, names)[_value(start, names) : _value(stop, names) : _value(step, names)]
        case ast.Subscript(values, index):
            return _value(values, names)[_value(index, names)]
        case ast.IfExp(test, one, other):
            return _value(one if _value(test, names) else other, names)
        case ast.BoolOp(kind, [*firsts, last]):
            for each in firsts:
                if bool(value := _value(each, names)) == isinstance(kind, ast.Or):
                    return value
            return _value(last, names)
        case ast.UnaryOp(ast.Not(), operand):
            return not _value(operand, names)
        case ast.UnaryOp(sign, operand):
            return _ARITHMETIC[type(sign)](_value(operand, names))
        case ast.BinOp(left, sign, right):
            return _computed(type(sign), _value(left, names), _value(right, names))
        case ast.Compare(left, [comparison], [right]):
            return _COMPARISONS[type(comparison)](_value(left, names), _value(right, names))
        case ast.Call(ast.Name(name), arguments):
            return FUNCTIONS[name](*(_value(each, names) for each in arguments))
    raise UnknownError


def _computed(sign: type, left: Any, right: Any) -> Any:
    """Bounded, so that no config can fill the memory."""
    sizes = [len(each) if isinstance(each, list) else abs(each) for each in (left, right)]
    is_repeat = sign is ast.Mult and (isinstance(left, list) or isinstance(right, list))
    if max(sizes) > _LARGEST or (is_repeat and sizes[0] * sizes[1] > _LONGEST):
        raise UnknownError
    return _ARITHMETIC[sign](left, right)
