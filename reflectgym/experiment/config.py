"""`Config`: every setting of a run, typed. It is saved as the run's `config.yaml`."""

import os
import re
import shlex
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from reflectgym.algorithms import GRPO, SFT
from reflectgym.envs import EnvSettings
from reflectgym.errors import InputError
from reflectgym.evaluation.evaluator import EvalSettings
from reflectgym.inference.settings import LoraSettings
from reflectgym.masking import mask_settings
from reflectgym.policies.settings import BASELINES, ENDPOINT, SCRIPTED, TINY, EndpointSettings, PolicySettings
from reflectgym.retrievers import RetrieverSettings
from reflectgym.rewards import RewardSettings, default_rewards
from reflectgym.settings import Section, as_json, by_key
from reflectgym.trainers.autoact.settings import SynthesisSettings
from reflectgym.trainers.retriever.settings import RetrieverTraining
from reflectgym.trainers.settings import CorrectionSettings, TrainSettings, WarmupSettings

_PATH_SETTINGS = (
    *("data", "model", "run", "corpus", "tools", "extra_tools", "brief", "library"),
    *("teacher", "meta_agent", "stages_from", "tokenizer"),
)
_NOT_PATHS = (TINY, ENDPOINT, "pooled", "own")


@dataclass
class NamedEnvSettings(EnvSettings):
    """An environment's own settings, joined by its name."""

    name: str = "toolworld"
    """A built-in environment, or `file.py:Class`."""


@dataclass
class WandbSettings(Section):
    """Logging to Weights & Biases."""

    section: ClassVar[str] = "wandb"

    project: str = "reflectgym"
    """The project's name. A team goes in `WANDB_ENTITY`."""
    mode: Literal["auto", "offline", "disabled"] = "auto"
    """`auto` is online where you are logged in, and otherwise offline."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < len(self.project) <= 128 or set(self.project) & set("/\\#?%:"):
            raise InputError(f"wandb.project={self.project} is no project name. Name a team in WANDB_ENTITY.")


@dataclass
class Config(Section):
    """The settings of one run. A key such as `train.steps` is a field of one of its groups."""

    env: NamedEnvSettings = field(default_factory=NamedEnvSettings)
    """The environment, and its own settings."""
    algo: GRPO | SynthesisSettings | RetrieverTraining = field(default_factory=GRPO)
    """The method of training, and its own settings. An algorithm of your own is `file.py:Class`."""
    command: Literal["train", "evaluate"] = "train"
    """What made the run. The command sets it, so that neither resumes the other's run."""
    given: list[str] = field(default_factory=list)
    """The keys that were set by hand. The command records them."""
    name: str | None = None
    """The method's label in comparisons."""
    model: str = ""
    """A chat model's name on the hub, its folder, or `tiny`. The profile chooses one if you don't."""
    profile: Literal["auto", "cpu", "gpu"] = "auto"
    """The device, the precision, speed and memory. `auto` is `gpu` where CUDA is available."""
    preset: str | None = None
    """The published protocol `search_r1` or `autoact_paper`, or the recipe `bfcl_rl`."""
    seed: Annotated[int, Field(ge=0, le=2**32 - 1)] = 0
    """The seed of the LoRA, the demonstrations, the order of tasks and sampling, but not of the splits."""
    out: str | None = None
    """The run's folder, by default `runs/<time>-<env>-<algo>`. Nothing in it is ever overwritten."""
    resume: bool = False
    """Whether to go on with the run in `out`. A finished one goes on if it is given more `train.steps`."""
    run: str | None = None
    """The run to evaluate, or the one whose policy a new training starts from."""
    trust: bool = False
    """Whether to run the code that someone else's run names."""
    task: Literal["episodes", "retrieval"] = "episodes"
    """What to evaluate."""
    task_id: str | None = None
    """The task for `reflectgym play`."""
    data: str | None = None
    """A folder of retrieval data, in the place of the environment's own splits."""
    policy: PolicySettings = field(default_factory=PolicySettings)
    endpoint: EndpointSettings = field(default_factory=EndpointSettings)
    retriever: RetrieverSettings = field(default_factory=RetrieverSettings)
    rewards: dict[str, RewardSettings] = field(default_factory=default_rewards)
    lora: LoraSettings = field(default_factory=LoraSettings)
    warmup: WarmupSettings = field(default_factory=WarmupSettings)
    correction: CorrectionSettings = field(default_factory=CorrectionSettings)
    train: TrainSettings = field(default_factory=TrainSettings)
    eval: EvalSettings = field(default_factory=EvalSettings)
    wandb: WandbSettings = field(default_factory=WandbSettings)

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.algo, SFT) and not (self.warmup.episodes or self.warmup.data):
            raise InputError("algo=sft has no RL, so it needs some warmup.episodes, or warmup.data.")
        if not self.lora.enabled and self.command == "train" and self.policy.dtype != "float32":
            raise InputError(
                f"In {self.policy.dtype}, most updates of full fine-tuning would be rounded away. "
                "With lora.enabled=false, set policy.dtype=float32."
            )
        if self.preset == "search_r1" and not getattr(self.env, "is_external", False):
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
        """Whether a server is behind the policy that is evaluated."""
        return self.policy.name == ENDPOINT or (self.policy.name in BASELINES and bool(self.endpoint.url))

    @property
    def is_local(self) -> bool:
        """Whether a model in this process is behind the policy that is evaluated."""
        return self.policy.name not in SCRIPTED and not self.is_served

    def portable(self) -> dict[str, Any]:
        """The settings as they are saved: with no secret, and with paths that hold in any folder."""
        return mask_settings(with_absolute_paths(as_json(by_key(self))))


def with_absolute_paths(settings: Any, key: str = "") -> Any:
    """A copy of nested settings, in which each file that they name has its absolute path."""
    if isinstance(settings, dict):
        return {name: with_absolute_paths(value, name) for name, value in settings.items()}
    if isinstance(settings, list):
        return [with_absolute_paths(value, key) for value in settings]
    if not isinstance(settings, str) or key in ("system_prompt", "description"):
        return settings
    if settings.startswith("mcp:"):
        return re.sub(r"(?<=[ :])[\w./-]+\.(py|m?js|ts|sh)(?!\S)", _absolute_script, settings)
    if ":" in settings:  # such as file.py:function or sql:file.db
        return ":".join(os.path.abspath(p) if os.path.isfile(p) else p for p in settings.split(":"))
    is_path = key in _PATH_SETTINGS and settings not in _NOT_PATHS and os.path.exists(settings)
    return os.path.abspath(settings) if is_path else settings


def _absolute_script(word: re.Match[str]) -> str:
    return shlex.quote(os.path.abspath(word[0])) if os.path.isfile(word[0]) else word[0]
