"""Which of a finished run's settings a later command takes over."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_type_hints

from reflectgym.envs import env_class
from reflectgym.errors import InputError
from reflectgym.experiment.inputs import check_base_model
from reflectgym.experiment.keys import Given
from reflectgym.experiment.layers import load_config, preset_settings, suits
from reflectgym.experiment.staging import from_run
from reflectgym.experiment.trust import check_trust
from reflectgym.plugins import IN_MEMORY
from reflectgym.policies.settings import BASELINES, ENDPOINT, TEAM
from reflectgym.progress import note
from reflectgym.settings import by_key, read_value
from reflectgym.storage.run_folder import RunFolder, flattened

_ANY_ENV = "reflectgym.envs:ToolEnv"
_TOKEN_LIMIT = "policy.max_action_tokens"
_OF_THE_DATA = ("name", "data", "hold_out")  # these mean nothing in another environment


def saved_settings(source: RunFolder, given: Given) -> dict[str, Any]:
    """A run's settings, less those that the arguments replace or make wrong."""
    saved: dict[str, Any] = {
        **from_run(source.config(), source),
        "out": None,
        "resume": False,
        "trust": False,
        "endpoint": {},
    }
    # A run that began from another's checkpoint doesn't pass that choice on.
    saved["eval"] = {**saved["eval"], "checkpoint": None}
    # The engine suited the machine that made the run.
    saved = without(saved, ["policy.engine", "train.vllm"])
    if saved["command"] != "train":
        hint = f"Evaluate the run itself: run={saved['run']}" if saved["run"] else "It holds nothing trained."
        raise InputError(f"{source.path} is an evaluation. {hint}")
    algo = saved.pop("algo")
    moves = given.get("env.name", saved["env"]["name"]).lower() != saved["env"]["name"].lower()
    saved = without(saved, [key for key in given if key not in ("env.name", "policy.name")])
    # An environment that the user names again is one that they have asked for.
    unasked = without(saved, ["env.name"] * ("env.name" in given and not moves))
    check_trust(source, unasked, read_value(bool, given.get("trust", False), "trust"))
    if moves:
        _move(saved, source, algo["name"], given["env.name"])
    if algo["name"] == "retriever":
        retriever = {**saved["retriever"], "name": "dense", "model": str(source.path)}
        same_data = not any(key == "data" or key.startswith("env.") for key in given)
        split = source.results()["protocol"]["split"] if same_data else None
        scope = {**saved["eval"], "split": split, "limit": None}
        return {**saved, "task": "retrieval", "retriever": retriever, "eval": scope}
    if saved["policy"]["name"] == TEAM and given.get("policy.name") in ("local", *BASELINES):
        raise InputError(f"{source.path} holds a team's adapters, which only policy=team can use.")
    if saved["policy"]["name"] == TEAM and algo.get("fine_tune"):
        saved["policy"]["brief"] = None
        if unread := given.keys() & {"policy.brief", "policy.examples"}:
            raise InputError(f"{min(unread)}= does nothing here: a trained team is shown no examples.")
    if "model" in given and not saved["lora"].get("enabled", True):
        raise InputError(f"{source.path} holds a whole model, so it takes no other. Leave out model=.")
    if "model" not in given:
        check_base_model(source, saved["model"])
    if "endpoint.url" in given and given.get("policy.name") != ENDPOINT:
        raise InputError("A server doesn't have the run's adapter. Leave out run=, or set policy=endpoint.")
    env = saved["env"]
    if "env.data" in given:
        env.pop("hold_out", None)
    elif env.get("data", "") is None and source.is_finished:
        # The data came from $REFLECTGYM_DATA or the hub, and the run recorded where.
        recorded = source.results()["protocol"]["data"]
        env["data"] = recorded if Path(recorded).exists() else None
    return without(saved, ["policy.device", "policy.dtype"] * ("profile" in given))


def without(settings: Mapping[str, Any], keys: list[str], prefix: str = "") -> dict[str, Any]:
    """A copy that lacks the dotted keys."""
    return {
        name: without(value, keys, f"{prefix}{name}.") if isinstance(value, Mapping) else value
        for name, value in settings.items()
        if prefix + name not in keys or isinstance(value, Mapping)
    }


def _move(saved: dict[str, Any], source: RunFolder, algo: str, name: str) -> None:
    """Keep the preset and what was set by hand, wherever the new environment has the same setting."""
    old = saved["env"]
    # Of a notebook's class, which may be gone, only the settings that every environment has are known.
    known = _ANY_ENV if old["name"].startswith(IN_MEMORY) else old["name"]
    chosen = _chosen_keys(saved, source, algo, known)
    old_types, new_types = (get_type_hints(env_class(each).Settings) for each in (known, name))
    wanted = [key for key in old if f"env.{key}" in chosen and key not in _OF_THE_DATA]
    # ToolWorld's tools are a number and the user's are a list, so a name alone is not enough.
    kept = [key for key in wanted if key in new_types and new_types[key] == old_types.get(key)]
    left = [f"env.{key}={old[key]}" for key in wanted if key not in kept]
    if saved.get("preset") and not suits(
        preset_settings(saved["preset"]), name.lower(), env_class(name).Settings
    ):
        left.insert(0, f"preset={saved.pop('preset')}")
    if left:
        note(f"{name} has no such settings, so these of the run don't carry over: {', '.join(left)}.")
    as_a_part = old.get("parts", {}).get(name.lower(), {})
    saved["env"] = {key: old[key] for key in ("reflection", "context", *kept) if key in old} | as_a_part
    saved["eval"]["split"] = None
    if _TOKEN_LIMIT not in chosen:
        saved["policy"].pop("max_action_tokens", None)


def _chosen_keys(saved: Mapping[str, Any], source: RunFolder, algo: str, env: str) -> set[str]:
    """Format 1 doesn't record which keys were given, so all that differ from their defaults count too."""
    ran = source.config()
    basis = {"env.name": env, "model": ran["model"], "profile": ran["profile"]}
    # The user's own algorithm may be gone or untrusted, and it sets none of these defaults.
    basis |= {"algo.name": "grpo" if ":" in algo else algo}
    basis |= {"algo.teacher": "any"} if algo == "fireact" else {}
    basis |= {f"env.weights.{name}": "1" for name in ran["env"].get("weights", ())}
    defaults = dict(flattened(by_key(load_config(basis))))
    differing = {key: value for key, value in flattened(saved) if value != defaults.get(key)}
    # A lower limit may be an earlier budget's or a recipe's, and would cut another environment's actions.
    if differing.get(_TOKEN_LIMIT, 0) < defaults[_TOKEN_LIMIT]:
        differing.pop(_TOKEN_LIMIT, None)
    preset = preset_settings(ran["preset"]) if ran.get("preset") else {}
    keys = [*differing, *ran.get("given", []), *(key for key in preset if key.startswith("env."))]
    return {".".join(key.split(".")[:2]) for key in keys}
