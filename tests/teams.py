"""A team of three random adapters."""

from contextlib import suppress
from dataclasses import replace

import torch

from reflectgym.policies.agents.team import Team
from tests.models import random_policy

ROLES = ("plan", "tool", "reflect")
TEAM = Team({role: f"You {role}." for role in ROLES}, ("search", "retrieve"), (), "roles")


def random_team(architecture="llama", **settings):
    """(the model, what makes a policy of it). Its random bytes are read as plans, so that all roles write."""
    policy = random_policy(architecture, **settings)
    for role in ROLES:
        policy.model.add_adapter(role, policy.model.peft_config["default"])
    policy.model.set_adapter("plan")
    policy.model.delete_adapter("default")
    for name, parameter in policy.model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    return policy, lambda model: replace(TEAM.policy(model), agent=_read_generously)


def _read_generously(session, examples):
    dialogue = TEAM.plan_together(session, examples)
    with suppress(StopIteration):
        ask = next(dialogue)
        while True:
            reply = yield ask
            side = sum(reply.encode()) % 2
            endings = {
                "plan": ("Action: search", "Action: answer"),
                "reflect": ("Verdict: right", "Verdict: wrong"),
            }
            ask = dialogue.send(f"{reply} {endings.get(ask.adapter, 'ab')[side]}")
