"""The values of one parameter of a W&B sweep file, for a grid or drawn at random."""

import math
import random
from collections.abc import Iterable, Mapping
from decimal import Decimal
from itertools import count, takewhile
from typing import Any

from reflectgym.errors import InputError, check_choice

Spec = Mapping[str, Any]

_LISTED = ("categorical", "categorical_w_probabilities")
_QUANTISABLE = ("uniform", "log_uniform", "log_uniform_values", "normal", "log_normal", "beta")
DISTRIBUTIONS = (
    *("constant", *_LISTED, "int_uniform", "inv_log_uniform", "inv_log_uniform_values"),
    *(start + name for name in _QUANTISABLE for start in ("", "q_")),
)


def distribution(key: str, spec: Spec) -> str:
    """The name of a parameter's distribution: the one that is given, or else the one that W&B infers."""
    if "distribution" in spec:
        check_choice(f"{key}.distribution", spec["distribution"], DISTRIBUTIONS)
        kind = str(spec["distribution"])
    elif "value" in spec or "values" in spec:
        kind = "constant" if "value" in spec else "categorical"
    else:
        whole = all(spec[bound].lstrip("+-").isdigit() for bound in ("min", "max"))
        kind = "int_uniform" if whole else "uniform"
    if kind in _LISTED and not (isinstance(spec["values"], list) and spec["values"]):
        raise ValueError(f"the values of {key} are not a list with something in it")
    if "min" in spec and "max" in spec and not float(spec["min"]) <= float(spec["max"]):
        raise ValueError(f"the min of {key} is above its max")
    if not float(spec.get("q", 1)) > 0:
        raise ValueError(f"the q of {key} is not above 0")
    return kind


def grid_values(key: str, spec: Spec) -> Iterable[Any]:
    """A parameter's values in a grid. As in W&B, integers include their max, and steps of `q` don't."""
    kind = distribution(key, spec)
    if kind in _LISTED:
        return list(spec["values"])
    if kind == "int_uniform":
        return map(str, range(int(spec["min"]), int(spec["max"]) + 1))
    if kind == "q_uniform":
        low, high, q = Decimal(spec["min"]), Decimal(spec["max"]), Decimal(spec.get("q", 1))
        return map(_plain, takewhile(lambda value: value < high, (low + q * step for step in count())))
    raise InputError(
        f"A grid can't go through {key}, which is {kind}. Give it values, int_uniform or q_uniform, "
        "or use method: random."
    )


def draw(key: str, spec: Spec, generator: random.Random) -> Any:
    """One value. A number that is not quantised has four digits, which keeps its run's name short."""
    kind = distribution(key, spec)
    if kind in _LISTED:
        weights = list(map(float, spec["probabilities"])) if "probabilities" in spec else None
        return generator.choices(spec["values"], weights)[0]
    if kind == "int_uniform":
        return str(generator.randint(int(spec["min"]), int(spec["max"])))
    value = _number(kind.removeprefix("q_"), spec, generator)
    if kind.startswith("q_"):
        q = Decimal(spec.get("q", 1))
        return _plain(round(Decimal(value) / q) * q)
    short = f"{value:.4g}"
    is_bounded = kind == "uniform" or kind.endswith("_values")
    return (
        short if not is_bounded or float(spec["min"]) <= float(short) <= float(spec["max"]) else repr(value)
    )


def _number(kind: str, spec: Spec, generator: random.Random) -> float:
    if kind == "beta":
        return generator.betavariate(float(spec.get("a", 1)), float(spec.get("b", 1)))
    if kind in ("normal", "log_normal"):
        value = generator.normalvariate(float(spec.get("mu", 0)), float(spec.get("sigma", 1)))
        return value if kind == "normal" else math.exp(value)
    low, high = float(spec["min"]), float(spec["max"])
    if kind.endswith("_values"):
        if low <= 0:
            raise ValueError(f"{kind} needs a min above 0")
        return math.exp(generator.uniform(math.log(low), math.log(high)))
    # The bounds of the other logarithmic distributions are those of the exponent.
    value = generator.uniform(low, high)
    return value if kind == "uniform" else math.exp(value if kind == "log_uniform" else -value)


def _plain(number: Decimal) -> str:
    """Write a whole number with no point, so that an integer setting can take it."""
    return f"{number.normalize():f}"
