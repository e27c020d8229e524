"""A W&B sweep file, read into the settings of each of its runs."""

import math
import os
import random
import re
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from itertools import count, islice, product, takewhile
from pathlib import Path
from typing import Any

import yaml

from reflectgym.errors import InputError, check_choice
from reflectgym.io.files import check_size, read_text
from reflectgym.progress import note
from reflectgym.storage.run_folder import flattened

Spec = Mapping[str, Any]

_LISTED = ("categorical", "categorical_w_probabilities")
_QUANTISABLE = ("uniform", "log_uniform", "log_uniform_values", "normal", "log_normal", "beta")
DISTRIBUTIONS = (
    *("constant", *_LISTED, "int_uniform", "inv_log_uniform", "inv_log_uniform_values"),
    *(start + name for name in _QUANTISABLE for start in ("", "q_")),
)


def distribution(key: str, spec: Spec) -> str:
    """The one that is named, or else the one that W&B infers."""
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
    """As in W&B, a range of integers takes in its max, and one in steps of `q` stops before it."""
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
    """A whole number has no point, so that a setting which counts can take it."""
    return f"{number.normalize():f}"


MAX_RUNS = 10_000
MAX_CHARS = 1_000_000  # with its aliases expanded
# Each run is given its parameters as key=value, in whatever form the command asks for them.
_ARGUMENTS = (
    *("args", "args_no_hyphens", "args_no_boolean_flags", "args_no_equals", "args_json", "args_json_file"),
    *("args_append_hydra", "args_override_hydra"),
)
_MACROS = tuple(f"${{{name}}}" for name in ("env", "interpreter", "program", *_ARGUMENTS))
_VARIABLE = re.compile(r"\$\{envvar:(\w+)\}")


@dataclass(frozen=True)
class Sweep:
    command: str  # train or evaluate
    fixed: dict[str, str]
    runs: list[dict[str, str]]  # what varies


def read_sweep(path: Path, count: int | None = None) -> Sweep:
    """`count` is the most runs. A random sweep draws the same ones every time."""
    try:
        # Every value stays text, as it is on a command line: to YAML 1.1, `off` would be false.
        document = yaml.load(read_text(path), yaml.BaseLoader)
        if not isinstance(document, dict):
            raise ValueError("it has no 'method' and no 'parameters'")
        check_size(document, MAX_CHARS, str(path))
        return _sweep(_merged(document), count)
    except InputError:
        raise
    except (
        yaml.YAMLError,
        KeyError,
        TypeError,
        ValueError,
        AttributeError,
        RecursionError,
        ArithmeticError,
    ) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise InputError(f"{path} is not a sweep file like those in sweeps/: {cause}.") from error


def _sweep(document: Mapping[str, Any], count: int | None) -> Sweep:
    method, parameters = document["method"], dict(_leaves(document["parameters"]))
    check_choice("method", method, ("grid", "random", "bayes"))
    # Without one, W&B's agent would start every run with the same settings.
    if "command" in document and not any(f"${{{name}}}" in document["command"] for name in _ARGUMENTS):
        raise InputError("A sweep's command passes no parameters. End it in ${args_no_hyphens}.")
    words = [_filled(word) for word in document.get("command", []) if word not in _MACROS]
    if unknown := next((word for word in words if re.fullmatch(r"\$\{.*\}", word)), None):
        check_choice("command", unknown, _MACROS)
    names = [Path(word).stem for word in (document.get("program", ""), *words) if "=" not in word]
    if not (command := next((name for name in names if name in ("train", "evaluate")), None)):
        raise InputError("A sweep's program must be train.py or evaluate.py.")
    constant = {
        key: spec["value"] for key, spec in parameters.items() if distribution(key, spec) == "constant"
    }
    fixed = dict(word.split("=", 1) for word in words if "=" in word) | _settings(constant)
    varied = {key: spec for key, spec in parameters.items() if key not in constant}
    count = count or int(document.get("run_cap", 0)) or None
    if method != "grid" and not count:
        raise InputError(f"A {method} sweep has no end. Give it run_cap, or add count=N.")
    runs = _grid(varied) if method == "grid" else _draws(varied)
    taken = list(islice(runs, min(count or MAX_RUNS + 1, MAX_RUNS + 1)))
    if not 0 < len(taken) <= MAX_RUNS:
        raise InputError(f"A sweep must have from 1 to {MAX_RUNS:,} runs. Check its values, or add count=N.")
    if method == "bayes":
        note(
            "Only W&B's server steers a bayes sweep. Here its runs are drawn at random from the same ranges."
        )
    if "early_terminate" in document or "target" in document.get("metric", ()):
        note("Only W&B's server stops runs early or at a target. Here every run gets its whole budget.")
    return Sweep(command, fixed, list({tuple(run.items()): run for run in taken}.values()))


def _merged(node: Any) -> Any:
    """With YAML's `<<` keys carried out, which a loader that keeps every value as text leaves as they are."""
    if isinstance(node, list):
        return list(map(_merged, node))
    if not isinstance(node, dict):
        return node
    own = {key: _merged(value) for key, value in node.items()}
    bases = own.pop("<<", [])
    return dict(ChainMap(own, *(bases if isinstance(bases, list) else [bases])))


def _leaves(parameters: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, spec in parameters.items():
        if not isinstance(spec, dict):
            raise ValueError(f"{prefix}{key} has no value, values or distribution")
        if "parameters" in spec:
            yield from _leaves(spec["parameters"], f"{prefix}{key}.")
        else:
            yield prefix + key, spec


def _filled(word: str) -> str:
    """A server's command keeps each variable's name, since its value may be a secret."""
    if unset := next((name for name in _VARIABLE.findall(word) if name not in os.environ), None):
        raise InputError(f"The sweep's command needs the environment variable {unset}. Set it.")
    return _VARIABLE.sub(lambda found: f"${found[1]}" if "mcp:" in word else os.environ[found[1]], word)


def _grid(varied: Mapping[str, Any]) -> Iterator[dict[str, str]]:
    for values in product(*(islice(grid_values(key, spec), MAX_RUNS + 1) for key, spec in varied.items())):
        yield _settings(dict(zip(varied, values, strict=True)))


def _draws(varied: Mapping[str, Any]) -> Iterator[dict[str, str]]:
    generator = random.Random(0)
    while True:
        yield _settings({key: draw(key, spec, generator) for key, spec in varied.items()})


def _settings(values: Mapping[str, Any]) -> dict[str, str]:
    return {key: _text(value) for key, value in flattened(values)}


def _text(value: Any) -> str:
    if isinstance(value, dict):
        raise ValueError("a list holds a dictionary, which no setting takes")
    return f"[{','.join(map(_text, value))}]" if isinstance(value, list) else value
