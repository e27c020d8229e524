"""From what the user gave to a `Config`. Settings come in layers, and a later layer wins."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, make_dataclass
from importlib.resources import files
from typing import Any

import yaml

from reflectgym.algorithms import ALGORITHMS, SFT
from reflectgym.algorithms.registry import own_algorithm
from reflectgym.envs import env_class
from reflectgym.envs.toolworld import ToolWorldSettings
from reflectgym.errors import InputError, check_choice
from reflectgym.experiment.config import Config, NamedEnvSettings
from reflectgym.experiment.keys import Given, Schema, is_null
from reflectgym.masking import mask_settings, unmask_settings
from reflectgym.policies.settings import BASELINES, ENDPOINT, SCRIPTED, TINY
from reflectgym.progress import warn
from reflectgym.retrievers.base import DEFAULT_ENCODER
from reflectgym.rewards import RewardSettings, default_rewards
from reflectgym.settings import setting_types
from reflectgym.storage.run_folder import flattened
from reflectgym.trainers.autoact.settings import AutoActSettings, FireActSettings
from reflectgym.trainers.retriever.settings import RetrieverTraining
from reflectgym.trainers.settings import CorrectionSettings, TrainSettings, WarmupSettings

SYNTHESIS = {"autoact": AutoActSettings, "fireact": FireActSettings}
ALGO_SETTINGS: dict[str, type] = {**ALGORITHMS, **SYNTHESIS, "retriever": RetrieverTraining}
DEFAULT_MODELS = {"cpu": "HuggingFaceTB/SmolLM2-135M-Instruct", "gpu": "Qwen/Qwen3-4B-Instruct-2507"}
CPU_SYNTHESIS_MODEL = "ibm-granite/granite-4.0-350m"  # the smallest that can write its own questions
# These take the small budget, on any machine. A folder or a served model is known by the same name.
SMALL_MODELS = ("smollm2-135m-instruct", "smollm2-360m-instruct", "granite-4.0-350m")
FULL_RATE_SHARE = 0.1  # full fine-tuning does best at about a tenth of a LoRA's learning rate
DEFAULT_RATES = {
    f"{kind.section}.learning_rate": kind.learning_rate
    for kind in (WarmupSettings, CorrectionSettings, TrainSettings)
}
DEFAULT, RUN, GIVEN = "default", "run", "given"


@dataclass(frozen=True)
class Resolved:
    """A config, and the name of the layer that set each key. The other keys have their defaults."""

    config: Config
    layers: dict[str, str]

    def explained(self) -> Iterator[tuple[str, Any, str]]:
        """Each key, with its value as it would be saved, and its layer."""
        for key, value in flattened(self.config.portable()):
            if key not in ("command", "given"):
                yield key, value, self.layers.get(key, DEFAULT)


def load_config(given: Given, saved: Mapping[str, Any] | None = None, command: str = "train") -> Config:
    """The config that a command would run.

    Args:
        given: The settings that the user gave, by their dotted keys.
        saved: The nested settings that are taken over from a run.
        command: `train` or `evaluate`.
    """
    return resolve(given, saved, command).config


def resolve(given: Given, saved: Mapping[str, Any] | None = None, command: str = "train") -> Resolved:
    """Like `load_config`, and it also says where each value came from."""
    run = dict(flattened(unmask_settings(saved or {})))
    preset = {} if is_null(given.get("preset")) else preset_settings(str(given["preset"]))
    env = str(given.get("env.name") or (run | preset).get("env.name", NamedEnvSettings.name))
    env = env if ":" in env else env.lower()
    algo = given.get("algo.name") or (run | preset).get("algo.name", "grpo")
    kind = _algo_class(algo)
    named = make_dataclass("Env", [("name", str, field(default=env))], bases=(env_class(env).Settings,))
    schema = Schema(named, kind)
    # This comes first, so that a mistyped key is reported before the slow look for a GPU.
    own = {key: schema.read(key, value) for key, value in given.items()}
    own |= {"env.name": env} if "env.name" in own else {}
    values: dict[str, Any] = {"env.name": env, "algo.name": algo, **_default_rewards()}
    layers: dict[str, str] = {}
    for name, layer in _layers(schema, own, run, preset, env, algo, command):
        values |= layer if name == GIVEN else _read_layer(schema, name, layer)
        layers |= dict.fromkeys(layer, name)
    config = schema.build({**values, "command": command, "given": sorted(given)})
    mask_settings(asdict(config))  # so that any secret in them is masked in messages from now on
    return Resolved(config, layers)


def read_rewards(given: Given, saved: Mapping[str, Any]) -> dict[str, RewardSettings]:
    """A run's rewards with changes. Neither its environment nor its profile is looked at."""
    schema = Schema(NamedEnvSettings, ALGO_SETTINGS["grpo"])
    values = _default_rewards() | _read_layer(schema, RUN, dict(flattened(saved, "rewards.")))
    return schema.build(values | {key: schema.read(key, value) for key, value in given.items()}).rewards


def preset_settings(preset: str) -> dict[str, Any]:
    """The keys that a published protocol or a recipe sets."""
    check_choice("preset", preset, _names_in("preset"))
    return _file("preset", preset)


def suits(preset: Given, env: str, settings: type) -> bool:
    """Whether a preset is for this environment. Keys under `env` with no name are for those that search."""
    if "env.name" in preset:
        return preset["env.name"] == env
    return "search_url" in setting_types(settings) or not any(key.startswith("env.") for key in preset)


def _algo_class(name: str) -> type:
    if ":" in name:
        return own_algorithm(name)
    check_choice("algo", name, ALGO_SETTINGS)
    return ALGO_SETTINGS[name]


def _layers(
    schema: Schema, given: Given, run: Given, preset: Given, env: str, algo: str, command: str
) -> Iterator[tuple[str, Given]]:
    profile = given.get("profile") or run.get("profile", "auto")
    profile = _detect_profile() if profile == "auto" else profile
    model = given.get("model") or run.get("model") or preset.get("model") or _default_model(profile, algo)
    yield f"profile {profile}", {"model": model, **_file("profile", profile)}
    measured = model if "model" in run else _measured_model(given, model)
    budgeted: dict[str, Any] = {}
    retrieves = env == "toolworld" and _retrieves({**run, **preset, **given})
    for budget in _budgets(measured, algo if algo in SYNTHESIS else env, retrieves):
        budgeted |= (layer := _file("budget", budget))
        yield f"budget {budget}", layer
    if {**run, **given}.get("lora.enabled") is False:
        rates = {**DEFAULT_RATES, **{key: float(budgeted[key]) for key in budgeted.keys() & DEFAULT_RATES}}
        scaled = {key: float(f"{rate * FULL_RATE_SHARE:.3g}") for key, rate in rates.items()}
        yield "full fine-tuning", {"policy.dtype": "float32", **scaled}
    # A run's policy needs no scripted warm start, and the user's own data takes the place of one.
    has_a_start = command == "train" and (given.get("run") or given.get("warmup.data"))
    unscripted = {"warmup.episodes": 0} if has_a_start else {}
    # A budget's correction is no longer than the warm start that was asked for, so pure RL stays pure.
    most = {**preset, **unscripted, **given}.get("warmup.episodes")
    if most is not None and 0 <= most < budgeted.get("correction.episodes", 0):
        yield "the warm start", {"correction.episodes": most}
    if algo in _names_in("algo"):
        yield f"algo {algo}", _file("algo", algo)
    if command == "evaluate":
        yield command, {"eval.limit": None}
    yield RUN, run
    if preset:
        if not suits(preset, env, schema.env):
            meant = f"env={preset['env.name']}" if "env.name" in preset else "env=hotpotqa, musique or qa"
            raise InputError(f"preset={given['preset']} is for {meant}.")
        # These two were chosen above, where the user's own choice and a run's model win.
        skipped = {"model", "algo.name"}
        if "env.name" not in preset:  # it is for several environments, and each takes the keys that it has
            skipped |= {key for key in preset if key.startswith("env.")} - set(schema.keys())
        yield f"preset {given['preset']}", {key: value for key, value in preset.items() if key not in skipped}
    if {**run, **preset, **given}.get("env.result_tokens") and "tokenizer" in setting_types(schema.env):
        yield "the policy's tokenizer", _counting_tokens(given, run, model)
    if given.get("policy.name") in BASELINES:
        yield f"policy {given['policy.name']}", {"env.reflection": "off"}
    yield "the given start", unscripted
    if {**run, **given}.get("train.vllm"):
        yield "train.vllm", {"policy.engine": "vllm"}
    yield GIVEN, given
    if {**run, **given}.get("policy.engine") == "vllm" and not {**run, **given}.get("train.vllm"):
        # vLLM changes RL's loss, and this setting is the one that tells such runs from the others.
        yield "policy.engine", {"train.vllm": "colocate"}
    if (given.get("profile") or run.get("profile", "auto")) == "auto":
        yield "this machine", {"profile": profile}
    if algo == SFT.name:
        yield f"algo {algo}", {"train.steps": 0}  # also under a sweep that gives every algorithm some steps
    if command == "train" and "hold_out" in setting_types(schema.env):
        yield command, {"env.hold_out": True}  # a single file is training data, with a part held out


def _read_layer(schema: Schema, name: str, layer: Given) -> dict[str, Any]:
    try:
        return {key: schema.read(key, value, is_text=False) for key, value in layer.items()}
    except InputError as error:
        where = "The run's config.yaml" if name == RUN else f"The {name}"
        raise InputError(f"{where} has a bad setting. {error}") from error


def _default_rewards() -> dict[str, Any]:
    return {f"rewards.{name}.weight": reward.weight for name, reward in default_rewards().items()}


def _default_model(profile: str, algo: str) -> str:
    if algo == "retriever":
        return DEFAULT_ENCODER
    return CPU_SYNTHESIS_MODEL if profile == "cpu" and algo in SYNTHESIS else DEFAULT_MODELS.get(profile, "")


def _is_served(given: Given) -> bool:
    policy = given.get("policy.name")
    return policy == ENDPOINT or (policy in BASELINES and "endpoint.url" in given)


def _measured_model(given: Given, model: str) -> str:
    """The model whose score this will be. A scripted policy has none."""
    policy = given.get("policy.name")
    if _is_served(given):
        return given.get("endpoint.model") or ""
    return "" if policy in SCRIPTED and "model" not in given else model


def _counting_tokens(given: Given, run: Given, model: str) -> dict[str, Any]:
    """Results are cut in the tokens of the model that reads them, unless the user has named another."""
    if given.get("env.tokenizer") or (run.get("env.tokenizer") and "env.tokenizer" in run.get("given", ())):
        return {}
    policy = given.get("policy.name")
    is_served = _is_served(given)
    if not is_served and policy not in SCRIPTED and model != TINY:
        return {"env.tokenizer": model}
    if run.get("env.tokenizer"):
        return {}
    if is_served and "env.result_tokens" not in given:
        warn("Results are not cut, since the served model's tokenizer is not known. Set env.tokenizer=.")
    return {"env.result_tokens": None}


def _retrieves(values: Given) -> bool:
    """Whether a ToolWorld has too many tools to offer them all. A bad value is reported later."""
    tools, k = values.get("env.tools", ToolWorldSettings.tools), values.get("env.k", ToolWorldSettings.k)
    return isinstance(tools, int) and isinstance(k, int) and tools > k


def _budgets(model: str, job: str, retrieves: bool) -> list[str]:
    """A budget for the model's size, and then its changes for an environment or a method."""
    if model == TINY:
        return ["small", TINY, f"{TINY}_retrieval"] if retrieves else ["small", TINY]
    size = "small" if any(name in model.lower() for name in SMALL_MODELS) else "standard"
    jobs = ["fireact", "autoact"] if job == "autoact" else [job]
    return [size, *(name for one in jobs if (name := f"{size}_{one}") in _names_in("budget"))]


def _names_in(group: str) -> list[str]:
    return sorted(path.name.removesuffix(".yaml") for path in (files("reflectgym.configs") / group).iterdir())


def _file(group: str, name: str) -> dict[str, Any]:
    check_choice(group, name, _names_in(group))
    return dict(flattened(yaml.safe_load((files("reflectgym.configs") / group / f"{name}.yaml").read_text())))


def _detect_profile() -> str:
    import torch

    return "gpu" if torch.cuda.is_available() else "cpu"
