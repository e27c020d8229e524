"""The prompted baselines of the AutoAct paper. Each is an agent over any chat model."""

from functools import partial

from reflectgym.policies.agents.baselines.cot import cot
from reflectgym.policies.agents.baselines.react import react, reflexion
from reflectgym.policies.agents.baselines.rewoo import rewoo
from reflectgym.policies.agents.baselines.specialists import bolaa, chameleon
from reflectgym.policies.agents.brief import Brief
from reflectgym.policies.agents.policy import Agent, AgentPolicy
from reflectgym.policies.dialogue import ChatModel
from reflectgym.policies.settings import PolicySettings


def baseline(settings: PolicySettings, model: ChatModel, brief: Brief | None = None) -> AgentPolicy:
    """The baseline that `settings.name` names, as a policy over a chat model."""
    agents: dict[str, Agent] = {
        "cot": cot,
        "react": react,
        "reflexion": partial(reflexion, trials=settings.trials),
        "rewoo": rewoo,
        "chameleon": chameleon,
        "bolaa": bolaa,
    }
    return AgentPolicy(
        settings.name,
        agents[settings.name],
        model,
        settings.examples,
        brief,
        supports={"reflection": ("off",), "context": ("compact",)},
        protocol={"saw_labels": True, "trials": settings.trials} if settings.name == "reflexion" else {},
        converses=settings.name in ("react", "reflexion"),
    )
