"""Turning a `Config` into the environment, the models and the policy that it describes.

Only a local model imports torch.
"""

import copy
from dataclasses import asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING

from reflectgym.envs import ToolEnv, env_class
from reflectgym.envs.data.env import question_key
from reflectgym.errors import InputError
from reflectgym.evaluation.retrieval.data import HELD_OUT, RetrievalData, from_tasks
from reflectgym.evaluation.retrieval.layouts import load_retrieval_data
from reflectgym.experiment.config import Config
from reflectgym.io.hub import must_stay_offline
from reflectgym.plugins import provided
from reflectgym.policies import OraclePolicy, Policy, RandomPolicy
from reflectgym.policies.agents.baselines import baseline
from reflectgym.policies.agents.brief import Brief, read_brief
from reflectgym.policies.agents.policy import AgentPolicy, plain_transcript
from reflectgym.policies.agents.team import Team
from reflectgym.policies.endpoint.model import Endpoint
from reflectgym.policies.settings import ENDPOINT, SCRIPTED, TEAM, TINY
from reflectgym.progress import note
from reflectgym.storage.run_folder import RunFolder

if TYPE_CHECKING:
    from reflectgym.policies.local import LocalPolicy
    from reflectgym.trainers.autoact.pipeline import LazyModel


def build_env(config: Config, split: str | None) -> ToolEnv:
    """The config's environment, on a split. None is the split that it reports on."""
    settings = {one.name: getattr(config.env, one.name) for one in fields(config.env) if one.name != "name"}
    settings |= {"split": split, "rewards": config.rewards, "retriever": config.retriever}
    if not isinstance(instance := provided(config.env.name), ToolEnv):
        return env_class(config.env.name)(**settings)
    # The copy keeps what its own constructor gave it, and the user's instance stays as it is.
    ToolEnv.__init__(env := copy.copy(instance), **settings)
    return env


def build_retrieval_data(config: Config) -> RetrievalData:
    """The folder that `data=` names, or else the environment's own tools and splits."""
    if config.data is not None:
        return load_retrieval_data(Path(config.data).expanduser())
    env = build_env(config, "train")
    splits = {
        "train": env,
        "validation": env.with_split("validation"),
        "test": env.with_split(env.report_split),
    }
    if config.eval.split and config.eval.split not in (HELD_OUT, *splits):
        splits[config.eval.split] = env.with_split(config.eval.split)
    tools = {
        name: tool.spec for part in splits.values() for name, tool in part.tool_pool(part.tasks[0]).items()
    }
    if any(need.call.name not in tools for task in env.tasks for need in task.needs or ()):
        raise InputError(
            f"Each task of {env.name} has tools of its own, so there is no pool to retrieve from. "
            "For bfcl, set env.pool=all."
        )
    return from_tasks(list(tools.values()), {name: part.tasks for name, part in splits.items()})


def build_policy(config: Config, env: ToolEnv, run: RunFolder | None) -> Policy:
    """The policy to evaluate, with the adapters of `run` if there is one."""
    name = config.policy.name
    if name in SCRIPTED:
        return OraclePolicy() if name == "oracle" else RandomPolicy()
    if name == ENDPOINT:
        return AgentPolicy(name, plain_transcript, Endpoint(config.endpoint, config.policy))
    if name == "local":
        return build_local_model(config, env, run)
    if name == TEAM:
        policy = _build_team(config, env, run)
    else:
        brief = build_brief(config)
        served = config.is_served
        model = Endpoint(config.endpoint, config.policy) if served else build_local_model(config, env, run)
        policy = baseline(config.policy, model, brief)
    policy.check(env)
    return policy


def build_local_model(
    config: Config, env: ToolEnv, run: RunFolder | None = None, with_adapter: bool = True
) -> "LocalPolicy":
    """The model of the config, with the adapter of `run` if there is one."""
    from reflectgym.experiment.tiny import build_tiny
    from reflectgym.inference.chat import ChatFormat
    from reflectgym.inference.engines.choice import why_builtin
    from reflectgym.policies.local import as_policy, load_policy

    if run:
        name = str(run.base_model) if config.model == TINY else config.model
        weights = run.weights(config.eval.checkpoint) if with_adapter else None
        policy = load_policy(name, config.policy, weights)
    elif config.model == TINY:
        model, tokenizer = build_tiny(env if env.split == "train" else env.with_split("train"))
        policy = as_policy(model, ChatFormat(tokenizer), config.policy)
    else:
        policy = load_policy(config.model, config.policy)
    policy.vllm = config.train.vllm_settings
    # Building the engine refuses a model that it can't serve, before anything is trained.
    is_builtin = policy.engine.name == "builtin"
    if is_builtin and config.policy.engine == "auto" and policy.model.device.type == "cuda":
        note(f"This model takes the built-in engine, because {why_builtin(policy.model, 'auto')}.")
    return policy


def build_brief(config: Config) -> Brief | None:
    """The user's own brief, if they gave one."""
    return read_brief(Path(config.policy.brief).expanduser()) if config.policy.brief else None


def example_keys(config: Config, env: ToolEnv) -> set[str]:
    """The user's own examples show their answers, so they count as trained on."""
    brief = build_brief(config)
    return {question_key(brief.posed(env, example)) for example in brief.examples} if brief else set()


def build_lazy_model(config: Config, name: str | None, base: "LocalPolicy") -> "LazyModel":
    """A teacher or a meta-agent. That it can be reached is checked now, and not an hour into the run."""
    from reflectgym.policies.local import load_policy
    from reflectgym.trainers.autoact.pipeline import LazyModel

    decoding = {key: asdict(config.policy)[key] for key in ("max_action_tokens", "max_tokens", "dtype")}
    if name == ENDPOINT:
        server = Endpoint(config.endpoint, config.policy)
        return LazyModel({**server.describe(), "decoding": decoding}, lambda: server)
    if name is None or name == config.model:
        return LazyModel({"model": config.model, **decoding}, lambda: base)
    must_stay_offline(name)
    return LazyModel({"model": name, **decoding}, lambda: load_policy(name, config.policy))


def _build_team(config: Config, env: ToolEnv, run: RunFolder | None) -> AgentPolicy:
    from reflectgym.inference.adapters import load_adapters

    if run is None:
        raise InputError("policy=team is what algo=autoact trains. Evaluate such a run with run=.")
    team = Team.read(run.adapter)
    team.equip(env)
    model = build_local_model(config, env, run, with_adapter=False)
    model.model = load_adapters(model.model, run.weights(config.eval.checkpoint), team.adapters)
    return team.policy(model, config.policy.examples, None if team.adapters else build_brief(config))
