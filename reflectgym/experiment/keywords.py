"""From the Python API's keywords to the command line's keys. Objects stand wherever a path does."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

from reflectgym.algorithms import ALGORITHMS, GRPO
from reflectgym.envs import ToolEnv
from reflectgym.errors import InputError
from reflectgym.experiment.inputs import ENV_DATA_KEYS, FUNCTION_KEYS
from reflectgym.experiment.keys import full_key
from reflectgym.experiment.references import reference_to
from reflectgym.experiment.staging import stage_document, stage_model, stage_rows
from reflectgym.registry import ENVIRONMENTS
from reflectgym.retrievers import RetrieverSettings
from reflectgym.rewards import RewardSettings, default_rewards
from reflectgym.settings import key_of
from reflectgym.storage.run_folder import flattened

_TOOLS = re.compile(r"env\.(parts\..*\.)?tools|algo\.library")
_MODELS = ("model", "algo.teacher", "algo.meta_agent", "retriever.model")


@dataclass
class Keywords:
    """Settings by their dotted keys, and the live object behind each reference among them."""

    given: dict[str, Any] = field(default_factory=dict)
    objects: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, keywords: Mapping[str, Any]) -> "Keywords":
        read = cls()
        # An instance of an environment brings settings, which those that are given outright replace.
        for key in sorted(keywords, key=lambda key: key != "env"):
            read._add(key, keywords[key])
        return read

    def _add(self, key: str, value: Any) -> None:
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if value is None or isinstance(value, str | int | float):
            self.given[full_key(key)] = value
        elif ENV_DATA_KEYS.fullmatch(key) or key == "warmup.data":
            self.given[key] = stage_rows(key, value)
        elif key == "policy.brief" and isinstance(value, Mapping):
            self.given[key] = stage_document(value)
        elif key in _MODELS:
            self.given[key] = stage_model(key, value)
        elif _TOOLS.fullmatch(key):
            sources = value if isinstance(value, list | tuple) else [value]
            self.given[key] = [self._reference(source) for source in sources]
        elif isinstance(value, Mapping):
            for name in sorted(value, key=lambda name: name != "name"):
                self._add(f"{key}.{self._reference(name)}", value[name])
        else:
            self._add_object(full_key(key), value)

    def _add_object(self, key: str, value: Any) -> None:
        if key == "algo.name":
            self._add_algorithm(value)
        elif isinstance(value, RewardSettings | RetrieverSettings):
            self._add(key.removesuffix(".name"), _changes(value))
        elif key == "env.name" and isinstance(value, ToolEnv):
            self._add_env(value)
        elif re.fullmatch(r"rewards\.[^.]+", key) and callable(value):
            self.given[f"{key}.function"] = self._reference(value)
        elif FUNCTION_KEYS.fullmatch(key):
            if not callable(value):
                raise InputError(f"{key.removesuffix('.name')} must be a name, a function or a class.")
            self.given[key] = self._reference(value)
        else:
            self.given[key] = value.tolist() if hasattr(value, "tolist") else value

    def _add_algorithm(self, algo: Any) -> None:
        kind: Any = algo if isinstance(algo, type) else type(algo)
        if not issubclass(kind, GRPO):
            raise InputError(
                "algo must be a name, or a subclass of reflectgym.algorithms.GRPO. "
                "For a function of advantages, give algo={'estimator': function}."
            )
        name = kind.name if kind in ALGORITHMS.values() else self._reference(kind)
        changes = {key_of(key): value for key, value in _changes(algo).items()} if algo is not kind else {}
        self._add("algo", {**changes, "name": name})

    def _add_env(self, env: ToolEnv) -> None:
        """Its settings are taken as given. Only one with a constructor of its own is needed as an object."""
        self.given["env.name"] = self._reference(type(env) if type(env).__init__ is ToolEnv.__init__ else env)
        for one in fields(env.settings):
            value = getattr(env.settings, one.name)
            self._add(f"env.{one.name}", vars(value) if is_dataclass(value) else value)
        if env.split not in ("train", env.report_split):  # an instance has train unless it was told otherwise
            self.given["eval.split"] = env.split
        self._add("retriever", _changes(env.retriever))
        for name, reward in env.rubric.settings.items():
            self._add(f"rewards.{name}", _changes(reward) if reward != default_rewards().get(name) else {})

    def _reference(self, value: Any) -> str:
        if isinstance(value, str | os.PathLike):
            return os.fspath(value)
        if isinstance(value, type) and value.__module__.startswith("reflectgym.envs."):
            names = (name for name, path in ENVIRONMENTS.items() if path.endswith(f":{value.__name__}"))
            return next(names, None) or reference_to(value)
        self.objects[reference := reference_to(value)] = value
        return reference


def _changes(settings: Any) -> dict[str, Any]:
    """The fields that differ from their class's defaults."""
    defaults = vars(type(settings)())
    return {name: value for name, value in flattened(vars(settings)) if value != defaults.get(name)}
