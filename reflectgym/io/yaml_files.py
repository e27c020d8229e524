"""YAML as OpenAPI means it: with JSON's values. PyYAML alone reads `no` as false and `12:30` as 750."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, ClassVar

import yaml

from reflectgym.errors import InputError
from reflectgym.io.files import read_text

MAX_VALUES = 5_000_000

_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]*)",
    "float": r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        None: [(f"tag:yaml.org,2002:{tag}", re.compile(f"(?:{form})$")) for tag, form in _SCALARS.items()]
    }

    text_keys: Collection[str] = ()

    def construct_document(self, node: yaml.Node) -> Any:
        if _expanded_size(node, {}) > MAX_VALUES:
            raise yaml.YAMLError(f"it has over {MAX_VALUES:,} values once its aliases are expanded")
        return super().construct_document(node)

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        self.flatten_mapping(node)
        return {
            str(key.value): value.value
            if isinstance(value, yaml.ScalarNode) and key.value in self.text_keys
            else self.construct_object(value, deep)
            for key, value in node.value
        }


def read_yaml_values(path: Path, text_keys: Collection[str] = ()) -> list[Any]:
    """Under `text_keys`, a value such as 1.10 stays as it was written."""
    loader = type("Loader", (_Loader,), {"text_keys": text_keys})
    try:
        return [value for value in yaml.load_all(read_text(path), loader) if value is not None]
    except yaml.YAMLError as error:
        raise InputError(f"{path} can't be read as YAML: {' '.join(str(error).split())}") from error
    except RecursionError:
        raise InputError(f"{path} nests too deeply, or has an alias inside its own anchor.") from None


def _expanded_size(node: yaml.Node, sizes: dict[int, int]) -> int:
    if isinstance(node, yaml.ScalarNode):
        return 1
    if id(node) not in sizes:
        children = [value for _, value in node.value] if isinstance(node, yaml.MappingNode) else node.value
        sizes[id(node)] = 1 + sum(_expanded_size(child, sizes) for child in children)
    return sizes[id(node)]
