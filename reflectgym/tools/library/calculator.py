"""Arithmetic, exact where it can be. The expression is parsed and walked, never executed."""

import ast
import math
import operator
from collections.abc import Callable
from decimal import Context, Decimal
from fractions import Fraction
from typing import Any

from reflectgym.errors import ToolError
from reflectgym.tools.documents import tool_from_function
from reflectgym.tools.tool import Tool

MAX_EXPRESSION_CHARS = 1_000
MAX_BITS = 4_000
SIGNIFICANT_DIGITS = 15

Number = Fraction | float


def calculator_tool() -> Tool:
    """A tool that works out arithmetic."""
    return tool_from_function(calculator)


def calculator(expression: str) -> str:
    """Work out an arithmetic expression.

    Args:
        expression: Such as (48 + 24) / 2 or sqrt(2) ** 3.
    """
    if len(expression) > MAX_EXPRESSION_CHARS:
        raise ToolError(f"The expression is over {MAX_EXPRESSION_CHARS:,} characters. Work in steps.")
    try:
        return _plain(_value(ast.parse(" ".join(expression.translate(_SYMBOLS).split()), mode="eval").body))
    except ZeroDivisionError:
        raise ToolError("Division by zero.") from None
    except OverflowError:
        raise ToolError("The result is too large.") from None
    except (SyntaxError, RecursionError, MemoryError):
        raise ToolError(_USAGE) from None
    except (ValueError, TypeError) as error:
        raise ToolError(f"That can't be worked out: {error}.") from None


def _value(node: ast.expr) -> Number:
    result: Any
    match node:
        case ast.Constant(value=int() | float() as number) if not isinstance(number, bool):
            result = Fraction(repr(_bounded(number))) if isinstance(number, float) else number
        case ast.Name(id=name) if name in _CONSTANTS:
            result = _CONSTANTS[name]
        case ast.UnaryOp(op=sign, operand=operand) if type(sign) in _OPERATORS:
            result = _OPERATORS[type(sign)](_value(operand))
        case ast.BinOp(left=left, op=sign, right=right) if type(sign) in _OPERATORS:
            result = _OPERATORS[type(sign)](_value(left), _value(right))
        case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]) if name in _FUNCTIONS:
            result = _FUNCTIONS[name](*map(_value, arguments))
        case _:
            raise ToolError(_USAGE)
    return _bounded(result)


def _bounded(number: Number | int | complex) -> Number:
    if isinstance(number, complex):
        raise ValueError("the result is not a real number")
    if isinstance(number, int | Fraction) and _bits(Fraction(number)) <= MAX_BITS:
        return Fraction(number)
    if not math.isfinite(number):
        raise OverflowError
    return float(number)


def _bits(number: Fraction) -> int:
    return max(number.numerator.bit_length(), number.denominator.bit_length())


def _power(base: Number, exponent: Number) -> Any:
    exact = isinstance(base, Fraction) and _bits(base) * abs(Fraction(exponent)) <= 2 * MAX_BITS
    return base**exponent if exact else float(base) ** float(exponent)


def _round(number: Number, places: Number = Fraction(0)) -> Number:
    """Halves go away from zero, as in school, not to the even neighbour."""
    if places != int(places) or abs(int(places)) > 100:
        raise ValueError("round takes a whole number of places, up to 100")
    scale = Fraction(10) ** int(places)
    return math.floor(abs(Fraction(number)) * scale + Fraction(1, 2)) / scale * (-1 if number < 0 else 1)


def _plain(number: Number) -> str:
    exact = Fraction(number)
    if isinstance(number, Fraction) and exact.denominator == 1:
        return str(exact)
    context = Context(prec=SIGNIFICANT_DIGITS)
    rounded = context.divide(Decimal(exact.numerator), Decimal(exact.denominator)).normalize(context)
    return format(rounded, "f" if abs(rounded.adjusted()) < SIGNIFICANT_DIGITS else "e")


_SYMBOLS = str.maketrans({"^": "**", "×": "*", "÷": "/", "−": "-"})
_CONSTANTS = {"pi": math.pi, "e": math.e}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}
_FROM_MATH = ("floor", "ceil", "sqrt", "exp", "log", "log10", "sin", "cos", "tan")
_FUNCTIONS: dict[str, Callable[..., Any]] = {"abs": abs, "min": min, "max": max, "round": _round}
_FUNCTIONS |= {name: getattr(math, name) for name in _FROM_MATH}
_USAGE = (
    "Use only numbers (no units or thousands separators), + - * / // % ** ( ), "
    f"{', '.join([*_CONSTANTS, *_FUNCTIONS])}."
)
