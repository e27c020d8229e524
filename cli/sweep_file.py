"""A W&B sweep file, read into the settings of each of its runs."""

import math
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path
from typing import Any

import yaml

from reflectgym.errors import InputError, check_choice
from reflectgym.files import read_text
from reflectgym.limits import check_size

MAX_RUNS = 10_000
MAX_CHARS = 1_000_000  # with its aliases expanded
_MACROS = ("${env}", "${interpreter}", "${program}")
_ARGUMENTS = "${args_no_hyphens}"
_RANGES = ("uniform", "int_uniform", "log_uniform_values")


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
        return _sweep(document, count)
    except InputError:
        raise
    except (yaml.YAMLError, KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise InputError(f"{path} is not a sweep file like those in sweeps/: {cause}.") from error


def _sweep(document: Mapping[str, Any], count: int | None) -> Sweep:
    method, parameters = document["method"], document["parameters"]
    check_choice("method", method, ("grid", "random"))
    words = [word for word in document.get("command", [_ARGUMENTS]) if word not in _MACROS]
    if not words or words[-1] != _ARGUMENTS:
        raise InputError(f"A sweep's command must end in {_ARGUMENTS}, which passes key=value.")
    names = [Path(word).stem for word in (document.get("program", ""), *words) if "=" not in word]
    if not (command := next((name for name in names if name in ("train", "evaluate")), None)):
        raise InputError("A sweep's program must be train.py or evaluate.py.")
    if nested := next((key for key, spec in parameters.items() if "parameters" in spec), None):
        raise InputError(f"The parameter {nested} is nested. Write flat keys, such as train.learning_rate.")
    fixed = dict(word.split("=", 1) for word in words if "=" in word)
    fixed |= {key: _text(spec["value"]) for key, spec in parameters.items() if "value" in spec}
    varied = {key: spec for key, spec in parameters.items() if "value" not in spec}
    count = count or int(document.get("run_cap", 0)) or None
    if method == "random" and not count:
        raise InputError("A random sweep has no end. Give it run_cap, or add count=N.")
    runs = _grid(varied) if method == "grid" else _draws(varied)
    taken = list(islice(runs, min(count or MAX_RUNS + 1, MAX_RUNS + 1)))
    if not 0 < len(taken) <= MAX_RUNS:
        raise InputError(f"A sweep must have from 1 to {MAX_RUNS:,} runs. Check its values, or add count=N.")
    return Sweep(command, fixed, list({tuple(run.items()): run for run in taken}.values()))


def _grid(varied: Mapping[str, Any]) -> Iterator[dict[str, str]]:
    if odd := next((key for key, spec in varied.items() if not isinstance(spec["values"], list)), None):
        raise ValueError(f"the values of {odd} are not a list")
    for values in product(*(spec["values"] for spec in varied.values())):
        yield dict(zip(varied, map(_text, values), strict=True))


def _draws(varied: Mapping[str, Any]) -> Iterator[dict[str, str]]:
    generator = random.Random(0)
    while True:
        yield {key: _draw(key, spec, generator) for key, spec in varied.items()}


def _draw(key: str, spec: Mapping[str, Any], generator: random.Random) -> str:
    if "values" in spec:
        weights = list(map(float, spec["probabilities"])) if "probabilities" in spec else None
        return _text(generator.choices(spec["values"], weights)[0])
    whole = all(spec[bound].lstrip("-").isdigit() for bound in ("min", "max"))
    kind = spec.get("distribution", "int_uniform" if whole else "uniform")
    check_choice(f"{key}.distribution", kind, _RANGES)
    if kind == "int_uniform":
        return str(generator.randint(int(spec["min"]), int(spec["max"])))
    low, high = float(spec["min"]), float(spec["max"])
    if kind == "uniform":
        return f"{generator.uniform(low, high):.4g}"
    return f"{math.exp(generator.uniform(math.log(low), math.log(high))):.4g}"


def _text(value: Any) -> str:
    if isinstance(value, dict):
        raise ValueError("a value is a dictionary. Write flat keys, such as train.learning_rate")
    return f"[{','.join(map(_text, value))}]" if isinstance(value, list) else value
