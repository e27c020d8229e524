"""A W&B sweep file, read into the settings of each of its runs."""

import os
import random
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path
from typing import Any

import yaml

from reflectgym.errors import InputError, check_choice
from reflectgym.experiment.keys import parse_arguments
from reflectgym.experiment.sweeps.distributions import distribution, draw, grid_values
from reflectgym.experiment.sweeps.jobs import Job, run_name
from reflectgym.io.files import check_size, read_text
from reflectgym.progress import note
from reflectgym.storage.run_folder import flattened

MAX_RUNS = 10_000
MAX_CHARS = 1_000_000  # This counts a file with its aliases expanded.
# Each run is given its parameters as key=value, in whatever form the command asks for them.
_ARGUMENTS = (
    *("args", "args_no_hyphens", "args_no_boolean_flags", "args_no_equals", "args_json", "args_json_file"),
    *("args_append_hydra", "args_override_hydra"),
)
_MACROS = tuple(f"${{{name}}}" for name in ("env", "interpreter", "program", *_ARGUMENTS))
_VARIABLE = re.compile(r"\$\{envvar:(\w+)\}")


@dataclass(frozen=True)
class Sweep:
    """What a sweep file asks for."""

    command: str
    """`train` or `evaluate`."""
    fixed: dict[str, str]
    """The settings that all runs share."""
    runs: list[dict[str, str]]
    """The settings that vary, for each run."""

    def jobs(self, given: Mapping[str, str], out: Path) -> list[Job]:
        """A job for each run, in a folder under `out`. What is `given` wins over the fixed settings."""
        if swept := given.keys() & _parsed(self.runs[0]).keys():
            raise InputError(
                f"The sweep varies {min(swept).removesuffix('.name')}. Change its values in the file."
            )
        jobs = [
            Job(self.command, {**_parsed(self.fixed), **_parsed(varied), **given}, out / run_name(varied))
            for varied in self.runs
        ]
        if reserved := {key for job in jobs for key in job.settings} & {"out", "resume"}:
            raise InputError(f"The sweep sets each run's {min(reserved)}. Take it out.")
        return jobs


def read_sweep(path: Path, count: int | None = None) -> Sweep:
    """Read a sweep file into at most `count` runs. A random sweep draws the same ones every time."""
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


def _parsed(settings: Mapping[str, str]) -> dict[str, str]:
    return parse_arguments([f"{key}={value}" for key, value in settings.items()])


def _merged(node: Any) -> Any:
    """Apply YAML's `<<` keys, which the loader that keeps every value as text leaves alone."""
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
    """Fill in environment variables. An MCP server's command keeps their names, as they may be secrets."""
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
