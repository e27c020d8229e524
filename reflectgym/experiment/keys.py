"""Dotted keys, such as `train.steps`: which there are, and how their values are read from text."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import yaml

from reflectgym.errors import InputError, did_you_mean
from reflectgym.experiment.config import Config
from reflectgym.settings import key_of, read_value, setting_types

NAMED_GROUPS = ("env", "algo", "policy", "retriever")  # `policy=oracle` is short for `policy.name=oracle`
NULLS = ("null", "none")  # a W&B sweep passes None as a word

Given = Mapping[str, Any]
"""Settings by their dotted keys. A value may be text, as on the command line."""


def parse_arguments(arguments: Sequence[str]) -> dict[str, str]:
    """Read `key=value` words. A value stays exactly as it was written, with any spaces and commas."""
    given = {}
    for argument in arguments:
        key, equals, value = argument.partition("=")
        if not equals or key.startswith("-"):
            raise InputError(f"Write settings as key=value, such as env=hotpotqa, and not as {argument}.")
        given[full_key(key.lstrip("+"))] = value
    return given


def full_key(key: str) -> str:
    """`env` is short for `env.name`, and likewise for the other named groups."""
    return f"{key}.name" if key in NAMED_GROUPS else key


def is_null(value: Any) -> bool:
    """Whether a value clears its setting."""
    return value is None or (isinstance(value, str) and value.lower() in NULLS)


@dataclass(frozen=True)
class Schema:
    """The keys of a `Config`, once its environment and its algorithm are known."""

    env: type
    algo: type

    def read(self, key: str, value: Any, is_text: bool = True) -> Any:
        """A value in its setting's type. With `is_text`, a string is read as on the command line."""
        kind = self._type_of(key)
        if is_dataclass(kind) or (get_origin(kind) is dict and not isinstance(value, Mapping)):
            inside = next((name for name in self.keys() if name.startswith(f"{key}.")), f"{key}.NAME")
            raise InputError(f"{key} is a group of settings. Set one of them, such as {inside}=…")
        return read_value(
            kind, _from_text(value, key, kind) if is_text and isinstance(value, str) else value, key
        )

    def build(self, values: Given) -> Config:
        """The config that has these values, which are read already, and otherwise its defaults."""
        nested: dict[str, Any] = {"env": {}, "algo": {}}
        for key, value in values.items():
            *groups, leaf = _path(key, values)
            node = nested
            for name in groups:
                node = node.setdefault(name, {})
            node[leaf] = value
        return _built(Config, nested, self._fields(Config))

    def keys(self, kind: type = Config, prefix: str = "") -> Iterator[str]:
        """Every key, in the order of the fields."""
        for name, inner in self._fields(kind).items():
            if is_dataclass(inner) and isinstance(inner, type):
                yield from self.keys(inner, f"{prefix}{name}.")
            elif prefix + name == "rewards":
                for reward in Config().rewards:
                    yield from self.keys(get_args(inner)[1], f"rewards.{reward}.")
            else:
                yield prefix + name

    def _fields(self, kind: Any) -> dict[str, Any]:
        return _key_types(kind) | ({"env": self.env, "algo": self.algo} if kind is Config else {})

    def _type_of(self, key: str) -> Any:
        kind: Any = Config
        is_open = False  # inside a dictionary, which takes any key
        for name in _path(key, {}):
            if is_dataclass(kind) and name in self._fields(kind):
                kind, is_open = self._fields(kind)[name], False
            elif get_origin(kind) is dict or kind is dict or (is_open and kind is Any):
                kind, is_open = (*get_args(kind), Any, Any)[1], True
            else:
                raise self._unknown(key)
        return kind

    def _unknown(self, key: str) -> InputError:
        keys = [*NAMED_GROUPS, *self.keys()]
        same_ending = [other for other in keys if other.endswith(f".{key}")]
        hint = f" Did you mean {' or '.join(same_ending)}?" if same_ending else did_you_mean(key, keys)
        return InputError(f"There is no setting {key}.{hint or ' See reflectgym config.'}")


def _path(key: str, values: Given) -> list[str]:
    """The name of a mixture's part may have dots of its own, as in `mine.py:Env`."""
    if key.startswith("env.weights."):
        return key.split(".", 2)
    parts = (name.removeprefix("env.weights.") for name in values if name.startswith("env.weights."))
    if part := next((name for name in parts if key.startswith(f"env.parts.{name}.")), None):
        return ["env", "parts", part, *key.removeprefix(f"env.parts.{part}.").split(".")]
    return key.split(".")


def _from_text(text: str, key: str, kind: Any) -> Any:
    options = _options(kind)
    # For some settings, such as algo.ratio and a server's reasoning_effort, none is a value.
    if text.lower() in options or (key.startswith("endpoint.extra.") and is_null(text)):
        return text.lower()
    if is_null(text) or (key == "eval.limit" and text == "all"):
        return None
    is_list = any((get_origin(one) or one) in (list, tuple, set, frozenset) for one in options)
    if is_list or (Any in options and text.startswith("[") and text.endswith("]")):
        try:
            # Items stay text until their type is known, so that a name such as 007 keeps its zeros.
            return yaml.load(text if text.startswith("[") else f"[{text}]", yaml.BaseLoader)
        except yaml.YAMLError as error:
            raise InputError(f"{key}={text} is not valid: {str(error).splitlines()[0]}") from error
    return text


def _options(kind: Any) -> list[Any]:
    """The types, or the literal values, that an annotation allows."""
    if get_origin(kind) is Annotated:
        return _options(get_args(kind)[0])
    if get_origin(kind) in (Union, UnionType):
        return [one for part in get_args(kind) if part is not NoneType for one in _options(part)]
    return list(get_args(kind)) if get_origin(kind) is Literal else [kind]


def _key_types(kind: Any) -> dict[str, Any]:
    return {key_of(name): annotation for name, annotation in setting_types(kind).items()}


def _built(kind: Any, values: Any, types: Mapping[str, Any] | None = None) -> Any:
    if is_dataclass(kind) and isinstance(kind, type):
        types, names = types or _key_types(kind), {key_of(one.name): one.name for one in fields(kind)}
        # A default of 1 for a float is saved as 1.0, as it is when given, so that the two runs compare alike.
        whole = {key_of(one.name): one.default for one in fields(kind) if type(one.default) is int}
        floats = {key: float(v) for key, v in whole.items() if _options(types.get(key)) == [float]}
        built = floats | {key: _built(types[key], value) for key, value in values.items()}
        return kind(**{names[key]: value for key, value in built.items()})
    if get_origin(kind) is dict:
        return {name: _built(get_args(kind)[1], value) for name, value in values.items()}
    return values
