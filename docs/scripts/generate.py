"""Write the two files of the manual that are made from others: the settings' tables, and the notebook.

They are committed, so that they can be read and run from a clone. A test checks that they are current.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import MISSING, fields, is_dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import yaml
from docstring_parser import parse_from_object

from reflectgym.algorithms import GRPO
from reflectgym.envs import env_class
from reflectgym.experiment.config import Config, NamedEnvSettings
from reflectgym.experiment.keys import NAMED_GROUPS
from reflectgym.experiment.layers import ALGO_SETTINGS
from reflectgym.registry import ENVIRONMENTS
from reflectgym.rewards import RewardSettings
from reflectgym.settings import key_of, setting_types
from reflectgym.storage.run_folder import flattened

DOCS = Path(__file__).resolve().parents[1]
MARK = "<!-- docs/scripts/generate.py writes the rest of this page from the settings' docstrings. -->"
HEADER = "| Setting | Default | Meaning |\n|---|---|---|"


def settings_page() -> str:
    """The page's own introduction, and then a table for each group of settings."""
    introduction = (DOCS / "reference/settings.md").read_text().partition(MARK)[0]
    tables = [f"{heading}\n\n{HEADER}\n" + "\n".join(rows) for heading, rows in _tables() if rows]
    return introduction + "\n\n".join([MARK, *tables]) + "\n"


def notebook() -> str:
    """The tutorial, with a code cell for each Python block and no outputs."""
    parts = re.split(r"^```python\n(.*?)^```\n", (DOCS / "tutorial.md").read_text(), flags=re.M | re.S)
    cells = []
    for number, part in enumerate(parts):
        code = {"cell_type": "code", "execution_count": None, "outputs": []}
        kind = code if number % 2 else {"cell_type": "markdown"}
        if source := part.strip().splitlines(keepends=True):
            cells.append({**kind, "id": f"cell-{number}", "metadata": {}, "source": source})
    kernel = {"display_name": "Python 3", "language": "python", "name": "python3"}
    whole = {"cells": cells, "metadata": {"kernelspec": kernel}, "nbformat": 4, "nbformat_minor": 5}
    return json.dumps(whole, indent=1, ensure_ascii=False) + "\n"


def _tables() -> Iterator[tuple[str, list[str]]]:
    groups = {name: kind for name, kind in setting_types(Config).items() if is_dataclass(kind)}
    nested = {*groups, "algo", "rewards"}
    yield "## General", [row for key, row in _rows(Config, "").items() if key.split(".")[0] not in nested]
    common = _rows(NamedEnvSettings, "env.")
    yield "## env", [common.pop("env"), *common.values()]
    for name in ENVIRONMENTS:
        own = _rows(env_class(name).Settings, "env.")
        yield f"### env={name}", [row for key, row in own.items() if row != common.get(key)]
    yield "## rewards", list(_rows(RewardSettings, "rewards.NAME.").values())
    names = ", ".join(f"`{name}`" for name in ALGO_SETTINGS)
    choice = f"| `algo` | `{GRPO.name}` | {_descriptions(Config)['algo']} The choices are {names}. |"
    yield "## algo", list({**_rows(GRPO, "algo."), "algo": choice}.values())
    for name, kind in ALGO_SETTINGS.items():
        inherited = _rows(kind.__mro__[1], "algo.") if issubclass(kind.__mro__[1], GRPO) else {}
        own = [row for key, row in _rows(kind, "algo.").items() if key != "algo" and key not in inherited]
        yield f"### algo={name}", own if kind is not GRPO else []
    for name, kind in groups.items():
        if name != "env":
            yield f"## {name}", list(_rows(kind, f"{name}.").values())


def _rows(kind: Any, prefix: str) -> dict[str, str]:
    rows, described = {}, _descriptions(kind)
    # The budgets' algo keys are AutoAct's and FireAct's, and the retriever has some of the same names.
    layered = set() if kind is ALGO_SETTINGS["retriever"] else _layered_keys()
    for one in fields(kind):
        annotation, key = setting_types(kind)[one.name], prefix + key_of(one.name)
        if is_dataclass(annotation):
            rows |= _rows(annotation, f"{key}.")
            continue
        default = _shown(one.default_factory() if one.default is MISSING else one.default)
        meaning = described.get(one.name, "")
        choices = [f"`{choice}`" for choice in _choices(annotation)]
        if meaning and not all(choice in meaning for choice in choices):
            meaning += f" The choices are {', '.join(choices)}."
        key = key.removesuffix(".name") if prefix[:-1] in NAMED_GROUPS else key
        rows[key] = f"| `{key}` | {default}{' †' * (key in layered)} | {meaning} |"
    return rows


def _descriptions(kind: type) -> dict[str, str]:
    """The docstring under each field. A field with none keeps the one that it inherits."""
    return {
        attribute.arg_name: " ".join(attribute.description.split()).replace("|", r"\|")
        for base in reversed(kind.__mro__[:-1])
        for attribute in parse_from_object(base).params
        if attribute.description
    }


def _layered_keys() -> set[str]:
    """The settings that some profile or budget sets."""
    paths = [
        path for kind in ("profile", "budget") for path in (files("reflectgym.configs") / kind).iterdir()
    ]
    return {"model", *(key for path in paths for key, _ in flattened(yaml.safe_load(path.read_text())))}


def _choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) for choice in _choices(part)]


def _shown(value: Any) -> str:
    """A default as it is written on the command line."""
    if value is None or value in ("", [], (), {}):
        return ""
    if isinstance(value, list | tuple):
        return f"`[{','.join(map(str, value))}]`"
    return f"`{str(value).lower() if isinstance(value, bool) else value}`"


GENERATED = {"reference/settings.md": settings_page, "tutorial.ipynb": notebook}

if __name__ == "__main__":
    for path, write in GENERATED.items():
        (DOCS / path).write_text(write())
