"""Groups of settings. Each is a dataclass whose annotations say which values it takes."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, is_dataclass
from functools import cache, lru_cache
from typing import Annotated, Any, ClassVar, Literal, TypeVar, get_args, get_origin, get_type_hints

from pydantic import Field, TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from reflectgym.errors import InputError, did_you_mean

T = TypeVar("T")

Count = Annotated[int, Field(ge=0)]
Positive = Annotated[int, Field(ge=1)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]


@dataclass
class Section:
    """The base of a group of settings. It checks each `Literal` and each of pydantic's constraints."""

    section: ClassVar[str] = ""
    """The group's key, such as `train`, which messages put before a setting's name."""

    def __post_init__(self) -> None:
        for name, kind in setting_types(type(self)).items():
            if _is_constrained(kind):
                read_value(kind, getattr(self, name), f"{self.section}.{key_of(name)}".lstrip("."))


def key_of(field: str) -> str:
    """A field's key. A trailing underscore frees a name that is taken, as in `lambda_`."""
    return field.removesuffix("_")


def by_key(settings: Any) -> dict[str, Any]:
    """A dataclass of settings as nested dictionaries."""
    return asdict(settings, dict_factory=lambda items: {key_of(name): value for name, value in items})


def read_settings(kind: type[T], values: T | Mapping[str, Any], prefix: str) -> T:
    """Build a dataclass of settings from a mapping, whose values may be text.

    Raises:
        InputError: A key is unknown, or a value is not allowed.
    """
    if not isinstance(values, Mapping):
        if isinstance(values, kind):
            return values
        raise InputError(f"{prefix} must be a dictionary of settings, not {values!r}.")
    types, typed = setting_types(kind), {}
    for name, value in values.items():
        key = f"{prefix}.{name}".lstrip(".")
        if name not in types:
            raise InputError(f"There is no setting {key}.{did_you_mean(name, types)}")
        typed[name] = (read_settings if is_dataclass(types[name]) else read_value)(types[name], value, key)
    return kind(**typed)


def read_value(kind: Any, value: Any, key: str) -> Any:
    """Convert one setting's value to its type, or say what is wrong with it."""
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    try:
        return _adapter(kind).validate_python(value)
    except ValidationError as error:
        problem = error.errors()[0]
    said = f"{key.removesuffix('.name')}={problem['input']}"
    if problem["type"] == "literal_error":
        choices = _inside(kind, str)
        hint = did_you_mean(str(problem["input"]), choices)
        raise InputError(f"{said} is not one of: {', '.join(choices)}.{hint}")
    if problem["type"] in ("greater_than_equal", "less_than_equal"):
        limits = [limit for field in _inside(kind, type(Field())) for limit in field.metadata]
        low, high = (next((getattr(m, end) for m in limits if hasattr(m, end)), None) for end in ("ge", "le"))
        allowed = f"at least {low}" if high is None else f"from {low} to {high}"
        raise InputError(f"{said} must be {f'at most {high}' if low is None else allowed}.")
    raise InputError(f"{said} is not valid: {problem['msg']}.")


def as_json(settings: Any) -> Any:
    """Nested settings as JSON values, such as text for a path. A set is sorted, so that it compares."""
    if isinstance(settings, Mapping):
        return {str(name): as_json(value) for name, value in settings.items()}
    if isinstance(settings, set | frozenset):
        return sorted(map(as_json, settings), key=str)
    return (
        list(map(as_json, settings)) if isinstance(settings, list | tuple) else to_jsonable_python(settings)
    )


def setting_types(kind: Any) -> dict[str, Any]:
    """The annotation of each field of a dataclass."""
    return _setting_types(kind)


@lru_cache(maxsize=256)
def _setting_types(kind: Any) -> dict[str, Any]:
    hints = get_type_hints(kind, include_extras=True)
    return {one.name: hints[one.name] for one in fields(kind) if one.init}


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _is_constrained(kind: Any) -> bool:
    return get_origin(kind) in (Annotated, Literal) or any(map(_is_constrained, get_args(kind)))


def _inside(kind: Any, wanted: type) -> list[Any]:
    """What an annotation holds of one type, at any depth."""
    return (
        [kind] if isinstance(kind, wanted) else [x for part in get_args(kind) for x in _inside(part, wanted)]
    )
