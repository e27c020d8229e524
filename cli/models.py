"""The models and policies that a `Config` names. Only a local model imports torch."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from reflectgym.cli.config import Config
from reflectgym.envs import ToolEnv
from reflectgym.envs.data import question_key
from reflectgym.errors import InputError
from reflectgym.evaluation.run_folder import RunFolder
from reflectgym.hub import must_stay_offline
from reflectgym.policies import OraclePolicy, Policy, RandomPolicy
from reflectgym.policies.agents import AgentPolicy, plain_transcript
from reflectgym.policies.baselines import baseline
from reflectgym.policies.brief import Brief, read_brief
from reflectgym.policies.endpoint import Endpoint
from reflectgym.policies.settings import ENDPOINT, SCRIPTED, TEAM, TINY
from reflectgym.policies.team import Team

if TYPE_CHECKING:
    from reflectgym.policies.local import LocalPolicy
    from reflectgym.trainers.autoact.pipeline import Helper


def build_policy(config: Config, env: ToolEnv, run: RunFolder | None) -> Policy:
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
    from reflectgym.policies.chat import ChatFormat
    from reflectgym.policies.models import as_policy, load_policy
    from reflectgym.policies.tiny import build_tiny

    if run:
        name = str(run.base_model) if config.model == TINY else config.model
        return load_policy(name, config.policy, _adapters(config, run) if with_adapter else None)
    if config.model == TINY:
        model, tokenizer = build_tiny(env if env.split == "train" else env.with_split("train"))
        return as_policy(model, ChatFormat(tokenizer), config.policy)
    return load_policy(config.model, config.policy)


def build_brief(config: Config) -> Brief | None:
    return read_brief(Path(config.policy.brief).expanduser()) if config.policy.brief else None


def example_keys(config: Config, env: ToolEnv) -> set[str]:
    """The user's own examples show their answers, so they count as trained on."""
    brief = build_brief(config)
    return {question_key(brief.posed(env, example)) for example in brief.examples} if brief else set()


def build_helper(config: Config, name: str | None, base: "LocalPolicy") -> "Helper":
    """A teacher or a meta-agent. That it can be reached is checked now, and not an hour into the run."""
    from reflectgym.policies.models import load_policy
    from reflectgym.trainers.autoact.pipeline import Helper

    decoding = {key: asdict(config.policy)[key] for key in ("max_action_tokens", "max_tokens", "dtype")}
    if name == ENDPOINT:
        server = Endpoint(config.endpoint, config.policy)
        return Helper({**server.describe(), "decoding": decoding}, lambda: server)
    if name is None or name == config.model:
        return Helper({"model": config.model, **decoding}, lambda: base)
    must_stay_offline(name)
    return Helper({"model": name, **decoding}, lambda: load_policy(name, config.policy))


def _build_team(config: Config, env: ToolEnv, run: RunFolder | None) -> AgentPolicy:
    from reflectgym.policies.adapters import load_adapters

    if run is None:
        raise InputError("policy=team is what algo=autoact trains. Evaluate such a run with run=.")
    team = Team.read(run.adapter)
    team.equip(env)
    model = build_local_model(config, env, run, with_adapter=False)
    model.model = load_adapters(model.model, _adapters(config, run), team.adapters)
    return team.policy(model, config.policy.examples, None if team.adapters else build_brief(config))


def _adapters(config: Config, run: RunFolder) -> Path:
    return run.checkpoints / config.eval.checkpoint if config.eval.checkpoint else run.adapter
