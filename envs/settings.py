"""The settings that every environment has, and reading them from keyword arguments."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cache
from typing import Any, TypeVar, get_type_hints

from pydantic import TypeAdapter, ValidationError

from reflectgym.envs.faults import FaultSettings
from reflectgym.errors import InputError, check_choice, check_range, did_you_mean

T = TypeVar("T")


@dataclass
class EnvSettings:
    reflection: str = "step"  # step, final, both or off
    context: str = "compact"  # or full: the patent's ten fields, and a plan
    max_steps: int = 6
    tool_timeout: float = 30.0  # seconds
    result_chars: int = 2000  # a longer result is summarised, and stays whole as a variable
    k: int = 10  # a larger pool of tools is searched for this many candidates
    candidates: str = "retrieved"  # oracle adds the gold tools
    faults: FaultSettings = field(default_factory=FaultSettings)

    def __post_init__(self) -> None:
        check_choice("env.reflection", self.reflection, ("step", "final", "both", "off"))
        check_choice("env.context", self.context, ("compact", "full"))
        check_choice("env.candidates", self.candidates, ("retrieved", "oracle"))
        check_range("env.max_steps", self.step_limit(), 1, 1000)
        check_range("env.tool_timeout", self.tool_timeout, 0.001, 86400)
        check_range("env.result_chars", self.result_chars, 100)
        check_range("env.k", self.k, 1)

    def step_limit(self) -> int:
        """A limit that follows from other settings is worked out here, so that no saved run freezes it."""
        return self.max_steps


def read_settings(kind: type[T], values: T | Mapping[str, Any], prefix: str) -> T:
    """Build a settings dataclass from a mapping, refusing unknown keys and wrong types."""
    if not isinstance(values, Mapping):
        if isinstance(values, kind):
            return values
        raise InputError(f"{prefix} must be a dictionary of settings, not {values!r}.")
    names = [setting.name for setting in fields(kind)]  # type: ignore[arg-type]
    types, plain = get_type_hints(kind), {}
    for key, value in values.items():
        if key not in names:
            raise InputError(f"There is no setting {prefix}.{key}.{did_you_mean(key, names)}")
        if is_dataclass(types[key]):
            value = read_settings(types[key], value, f"{prefix}.{key}")
        plain[key] = os.fspath(value) if isinstance(value, os.PathLike) else value
    try:
        return _adapter(kind).validate_python(plain)  # type: ignore[arg-type]
    except ValidationError as error:
        problem = error.errors()[0]
        if isinstance(cause := problem.get("ctx", {}).get("error"), InputError):
            raise cause from None
        raise InputError(f"{prefix}.{problem['loc'][0]}={problem['input']!r}: {problem['msg']}.") from None


_adapter = cache(TypeAdapter)
