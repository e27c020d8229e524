"""From `key=value` arguments to typed settings: defaults, then Hydra's groups, a saved run, and the user."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, make_dataclass
from importlib.resources import files
from typing import Any, cast

import yaml
from hydra import compose, initialize_config_module
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import TypeAdapter, ValidationError

from reflectgym.envs import env_class
from reflectgym.errors import InputError, check_choice, check_range, did_you_mean
from reflectgym.evaluation.evaluate import EvalSettings
from reflectgym.masking import mask_settings, unmask_settings
from reflectgym.policies.settings import (
    BASELINES,
    ENDPOINT,
    SCRIPTED,
    TINY,
    EndpointSettings,
    LoraSettings,
    PolicySettings,
)
from reflectgym.retrievers import RetrieverSettings
from reflectgym.retrievers.settings import DEFAULT_ENCODER
from reflectgym.rewards import RewardSettings, default_rewards
from reflectgym.trainers.autoact.settings import AutoActSettings, FireActSettings
from reflectgym.trainers.settings import AlgoSettings, TrainSettings, WarmupSettings

# `policy=oracle` is short for `policy.name=oracle`.
NAMED_SECTIONS = ("env", "algo", "policy", "retriever")
DEFAULT_ENV = "toolworld"
SYNTHESIS = {"autoact": AutoActSettings, "fireact": FireActSettings}
DEFAULT_MODELS = {"cpu": "HuggingFaceTB/SmolLM2-135M-Instruct", "gpu": "Qwen/Qwen3-4B-Instruct-2507"}
CPU_SYNTHESIS_MODEL = "ibm-granite/granite-4.0-350m"  # the smallest that can write its own questions
# These take the small budget, on any machine. A folder or a served model is known by the same name.
SMALL_MODELS = ("smollm2-135m-instruct", "smollm2-360m-instruct", "granite-4.0-350m")
_NULLS = ("null", "none")  # a W&B sweep passes None as a word


@dataclass
class WandbSettings:
    project: str = "reflectgym"
    mode: str = "auto"  # auto is online where the user is logged in, and otherwise offline

    def __post_init__(self) -> None:
        check_choice("wandb.mode", self.mode, ("auto", "offline", "disabled"))
        if not 0 < len(self.project) <= 128 or set(self.project) & set("/\\#?%:"):
            raise InputError(f"wandb.project={self.project} is no project name. Name a team in WANDB_ENTITY.")


@dataclass
class Config:
    env: Any = None  # the environment's own settings, with its `name`
    algo: Any = None  # likewise
    command: str = "train"  # or evaluate. The command sets it, so that neither resumes the other's run
    given: list[str] = field(default_factory=list)  # the keys that were set by hand
    name: str | None = None  # the method's label in comparisons
    model: str = ""
    profile: str = "auto"
    preset: str | None = None  # a published protocol
    seed: int = 0
    out: str | None = None
    resume: bool = False  # go on with the run in `out`
    run: str | None = None  # a finished run to evaluate
    trust: bool = False  # run the code that someone else's run names
    task: str = "episodes"  # what to evaluate: episodes or retrieval
    task_id: str | None = None  # the task to play by hand
    data: str | None = None  # retrieval data; None takes the environment's own splits
    policy: PolicySettings = field(default_factory=PolicySettings)
    endpoint: EndpointSettings = field(default_factory=EndpointSettings)
    retriever: RetrieverSettings = field(default_factory=RetrieverSettings)
    rewards: dict[str, RewardSettings] = field(default_factory=default_rewards)
    lora: LoraSettings = field(default_factory=LoraSettings)
    warmup: WarmupSettings = field(default_factory=WarmupSettings)
    train: TrainSettings = field(default_factory=TrainSettings)
    eval: EvalSettings = field(default_factory=EvalSettings)
    wandb: WandbSettings = field(default_factory=WandbSettings)

    def __post_init__(self) -> None:
        check_choice("task", self.task, ("episodes", "retrieval"))
        check_range("seed", self.seed, 0, 2**32 - 1)
        if self.algo.name == "sft" and not self.warmup.episodes:
            raise InputError("algo=sft is the warm start alone, so it needs some warmup.episodes.")
        if self.preset and not self.env.is_external:
            raise InputError(
                f"preset={self.preset} searches all of Wikipedia. Set env.corpus= to the 2018 dump, "
                "or env.search_url= to a server of it."
            )
        if self.resume and not self.out:
            raise InputError("resume=true needs out=, the folder of the run to go on with.")
        if self.eval.attempts > 1 and not self.policy.temperature and self.policy.name not in SCRIPTED:
            raise InputError("Greedy attempts are all alike. With eval.attempts, set policy.temperature=0.7.")

    @property
    def is_served(self) -> bool:
        """Whether a server, and no local model, is behind the policy that is evaluated."""
        return self.policy.name == ENDPOINT or (self.policy.name in BASELINES and bool(self.endpoint.url))


def parse_arguments(arguments: Sequence[str]) -> dict[str, str]:
    """Values are split off by hand, since Hydra's grammar refuses paths with spaces, commas or accents."""
    given = {}
    for argument in arguments:
        key, equals, value = argument.partition("=")
        if not equals or key.startswith("-"):
            raise InputError(f"Write settings as key=value, such as env=hotpotqa, and not as {argument}.")
        key = key.lstrip("+")
        given[f"{key}.name" if key in NAMED_SECTIONS else key] = value
    return given


def load_config(given: Mapping[str, str], saved: Mapping[str, Any] | None = None) -> Config:
    saved = saved or {}
    env = given.get("env.name") or saved.get("env", {}).get("name", DEFAULT_ENV)
    env = env if ":" in env else env.lower()
    algo = given.get("algo.name") or saved.get("algo", {}).get("name", "grpo")
    check_choice("algo", algo, _options("algo"))
    config = OmegaConf.structured(Config)
    config.env = make_dataclass("Env", [("name", str, field(default=env))], bases=(env_class(env).Settings,))
    config.algo = _algo_settings(algo)
    _apply(config.copy(), given)  # a mistyped key is reported before the slow look for a GPU

    profile = given.get("profile") or saved.get("profile", "auto")
    check_choice("profile", profile, ["auto", *_options("profile")])
    profile = _detect_profile() if profile == "auto" else profile
    config.model = given.get("model") or saved.get("model") or _default_model(profile, algo)
    measured = config.model if saved.get("model") else _measured_model(given, config.model)
    budget = _budget(measured, algo if algo in SYNTHESIS else env)
    groups = [f"profile={profile}", f"algo={algo}", f"budget={budget}"]
    if (preset := given.get("preset", "null")).lower() not in _NULLS:
        check_choice("preset", preset, _options("preset"))
        if "search_url" not in config.env:
            raise InputError(f"preset={preset} is for env=hotpotqa or env=musique.")
        if saved.get("env"):
            saved = _without_preset_keys(saved, preset)
        groups.append(f"preset={preset}")
    with initialize_config_module("reflectgym.configs", version_base="1.3"):
        presets = OmegaConf.to_container(compose("config", groups))
    try:
        config.merge_with(presets, _escaped(unmask_settings(saved)))
    except OmegaConfBaseException as error:
        raise InputError(f"The run's config.yaml has a bad {error.full_key}: {_first_line(error)}") from error
    if given.get("policy.name") in BASELINES:
        config.env.reflection = "off"
    _apply(config, {**given, "profile": profile, "env.name": env})
    if algo == "sft":
        config.train.steps = 0  # also under a sweep that gives every algorithm the same steps
    config.given = sorted(given)
    loaded = OmegaConf.to_object(config)
    assert isinstance(loaded, Config)
    mask_settings(asdict(loaded))  # so that any secret in them is masked in messages from now on
    return loaded


def _default_model(profile: str, algo: str) -> str:
    if algo == "retriever":
        return DEFAULT_ENCODER
    return CPU_SYNTHESIS_MODEL if profile == "cpu" and algo in SYNTHESIS else DEFAULT_MODELS[profile]


def _measured_model(given: Mapping[str, str], model: str) -> str:
    """The model whose score this will be. A scripted policy has none."""
    policy = given.get("policy.name")
    if policy == ENDPOINT or (policy in BASELINES and "endpoint.url" in given):
        return given.get("endpoint.model", "")
    return "" if policy in SCRIPTED and "model" not in given else model


def _budget(model: str, job: str) -> str:
    if model == TINY:
        return TINY
    size = "small" if any(name in model.lower() for name in SMALL_MODELS) else "standard"
    return f"{size}_{job}" if f"{size}_{job}" in _options("budget") else size


def read_flag(key: str, text: str) -> bool:
    try:
        return TypeAdapter(bool).validate_python(text)
    except ValidationError:
        raise InputError(f"{key}={text} must be true or false.") from None


def preset_settings(preset: str) -> dict[str, Any]:
    check_choice("preset", preset, _options("preset"))
    return yaml.safe_load((files("reflectgym.configs") / "preset" / f"{preset}.yaml").read_text())


def read_rewards(given: Mapping[str, str], saved: Mapping[str, Any]) -> dict[str, RewardSettings]:
    """A run's rewards with changes. Neither its environment nor its profile is looked at."""
    config = OmegaConf.structured(Config)
    config.merge_with({"rewards": _escaped(saved)})
    _apply(config, given)
    return cast(dict[str, RewardSettings], OmegaConf.to_object(config.rewards))


def _without_preset_keys(saved: Mapping[str, Any], preset: str) -> dict[str, Any]:
    """A preset that is asked for wins over a saved run."""
    sections = preset_settings(preset)
    kept = {name: {k: v for k, v in saved[name].items() if k not in keys} for name, keys in sections.items()}
    return {**saved, **kept}


def _options(group: str) -> list[str]:
    return sorted(path.name.removesuffix(".yaml") for path in (files("reflectgym.configs") / group).iterdir())


def _algo_settings(name: str) -> type:
    if name == "retriever":
        from reflectgym.trainers.retriever import RetrieverTraining

        return RetrieverTraining
    return SYNTHESIS.get(name, AlgoSettings)


def _detect_profile() -> str:
    import torch

    return "gpu" if torch.cuda.is_available() else "cpu"


def _apply(config: DictConfig, given: Mapping[str, str]) -> None:
    for key, text in given.items():
        *path, leaf = key.split(".")
        node: Any = config
        for name in path:
            if _is_open(node) and name not in node:
                node[name] = RewardSettings() if node is config.rewards else {}
            if not isinstance(node.get(name) if name in node.keys() else None, DictConfig):  # noqa: SIM118
                raise _unknown_key(config, key)
            node = node[name]
        if not _is_open(node) and leaf not in node.keys():  # noqa: SIM118
            raise _unknown_key(config, key)
        current = node.get(leaf)
        if isinstance(current, DictConfig) or node is config.rewards:
            inside = next((name for name in _keys(config) if name.startswith(f"{key}.")), f"{key}.NAME")
            raise InputError(f"{key} is a group of settings. Set one of them, such as {inside}=…")
        try:
            node[leaf] = _escaped(_value(text, key, current))
        except (OmegaConfBaseException, yaml.YAMLError) as error:
            raise InputError(f"{key}={text} is not valid: {_first_line(error)}") from error


def _value(text: str, key: str, current: Any) -> Any:
    """Typed settings convert text themselves, so that a name such as 007 stays as it was written."""
    if key == "name" and text.lower() not in _NULLS:
        return text  # a label may look like a list
    if key.startswith("endpoint.extra.") and text.lower() in _NULLS:
        return text  # none is a value of reasoning_effort
    if key == "algo.ratio":
        return text.lower()  # one of its values is none
    if text.lower() in _NULLS or (key == "eval.limit" and text == "all"):
        return None
    if isinstance(current, ListConfig) or (text.startswith("[") and text.endswith("]")):
        return yaml.load(text if text.startswith("[") else f"[{text}]", yaml.BaseLoader)
    return text


def _escaped(value: Any) -> Any:
    """`${…}` in a path or a command is text, and no interpolation."""
    if isinstance(value, Mapping):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    return value.replace("${", r"\${") if isinstance(value, str) else value


def _is_open(node: DictConfig) -> bool:
    """A dictionary takes any key, where a dataclass takes only its fields."""
    return OmegaConf.get_type(node) is dict


def _keys(node: DictConfig, prefix: str = "") -> Iterator[str]:
    for name, value in node.items():
        if isinstance(value, DictConfig):
            yield from _keys(value, f"{prefix}{name!s}.")
        else:
            yield f"{prefix}{name!s}"


def _unknown_key(config: DictConfig, key: str) -> InputError:
    keys = [*NAMED_SECTIONS, *_keys(config)]
    same_ending = [other for other in keys if other.endswith(f".{key}")]
    hint = f" Did you mean {' or '.join(same_ending)}?" if same_ending else did_you_mean(key, keys)
    return InputError(f"There is no setting {key}.{hint or ' See reflectgym --help.'}")


def _first_line(error: Exception) -> str:
    return str(error).splitlines()[0]
