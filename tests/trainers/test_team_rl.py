"""RL on a team, through the real trainer."""

import pytest
import torch
from transformers import TrainerCallback

from reflectgym.algorithms import GRPO
from reflectgym.algorithms.advantages import grpo
from reflectgym.algorithms.history import Schedule
from reflectgym.inference import scoring
from reflectgym.inference.adapters import switch_adapter
from reflectgym.inference.tokens import merged
from reflectgym.trainers.arguments import train_quietly
from reflectgym.trainers.rl.trainer import EpisodeTrainer
from reflectgym.trainers.settings import TrainSettings
from tests.helpers import length_reward
from tests.models import assert_same_gradient, plain_logprobs
from tests.teams import ROLES, random_team


def of(model, role):
    return [parameter for name, parameter in model.named_parameters() if f".{role}." in name]


def gradients(model):
    found = {role: [p.grad.flatten() for p in of(model, role) if p.grad is not None] for role in ROLES}
    return {role: torch.cat(parts) for role, parts in found.items() if parts}


def step(tmp_path, env, beta=0.0, **changes):
    """(the trained model, the step's report, each adapter's gradient)."""
    (policy, player), reports, seen = random_team(), [], {}

    class Watch(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            seen.update(gradients(policy.model))

    settings = TrainSettings(
        steps=1, tasks_per_step=1, group_size=6, updates_per_step=1, max_grad_norm=0, **changes
    )
    algo = GRPO(beta=beta)
    trainer = EpisodeTrainer(
        policy, env, Schedule(env.tasks[:1], 0), settings, algo, 0, str(tmp_path), reports.append, player
    )
    trainer.add_callback(Watch)
    train_quietly(trainer)
    return policy.model, reports[0], seen


@pytest.fixture
def env(hotpot):
    return lambda reflection: hotpot(
        reflection=reflection, max_steps=3, rewards={"mine": {"function": length_reward}}
    )


@pytest.mark.parametrize("changes", [{}, {"micro_batch": 2}, {"gradient_checkpointing": True}, {"beta": 0.5}])
def test_each_adapter_gets_the_gradient_of_its_own_tokens_only(tmp_path, env, monkeypatch, changes):
    monkeypatch.setitem(scoring.MAX_LOGITS, "cpu", 5000)  # so that scoring checkpoints its parts too
    _, report, seen = step(tmp_path, env("final"), **changes)
    model = random_team()[0].model
    model.set_requires_grad(list(ROLES))
    for rollout, advantages in zip(report.rollouts, grpo([r.episode for r in report.rollouts]), strict=True):
        tokens = sum(len(segment.sampled) for segment in rollout.segments)
        for segment in rollout.segments:
            switch_adapter(model, segment.adapter)
            (-advantages[0] * plain_logprobs(model, merged([segment])).sum() / tokens / 6).backward()
    expected = gradients(model)
    for role in ROLES:
        assert_same_gradient(expected[role], seen[role])
    assert report.metrics.get("kl", 0) == pytest.approx(0, abs=1e-8)


def test_an_adapter_that_wrote_nothing_is_unchanged(tmp_path, env):
    trained, _, _ = step(tmp_path, env("off"))
    start = random_team()[0].model
    same = [all(map(torch.equal, of(trained, role), of(start, role))) for role in (*ROLES, "base_layer")]
    assert same == [False, False, True, True]
