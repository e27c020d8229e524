"""One ratio an episode must keep each step's own credit."""

import pytest
import torch

from reflectgym.algorithms import GRPO
from tests.models import assert_same_gradient, gradient, plain_logprobs, random_policy
from tests.trainers.test_grpo import train


def opposed(group):
    """The steps of an episode pull in opposite ways, which one mean advantage would hide."""
    return [
        [(-1.0) ** (index + step) * (1 + step) for step in range(len(e.steps))]
        for index, e in enumerate(group)
    ]


@pytest.mark.parametrize(("ratio", "epsilon"), [("geometric", 3e-4), ("product", 0.2)])
def test_each_token_has_its_episodes_ratio_and_its_own_advantage(tmp_path, monkeypatch, ratio, epsilon):
    policy, model, step, states = random_policy(), random_policy().model, torch.optim.AdamW.step, []

    def remembering(self, *arguments):
        states.append({key: value.clone() for key, value in policy.model.state_dict().items()})
        return step(self, *arguments)

    monkeypatch.setattr(torch.optim.AdamW, "step", remembering)
    algo, changes = GRPO(ratio=ratio, epsilon=epsilon), {"updates_per_step": 2, "learning_rate": 0.01}
    (report,), (_, found) = train(tmp_path, policy, algo=algo, estimator=opposed, micro_batch=2, **changes)
    assert report.metrics["clip_ratio"] > 0
    model.load_state_dict(states[-1])
    rollouts = report.rollouts[4:]
    for rollout, steps in zip(rollouts, opposed([one.episode for one in rollouts]), strict=True):
        advantage = torch.tensor([steps[s.step] for s in rollout.segments for _ in s.sampled])
        old = torch.tensor([value for segment in rollout.segments for value in segment.logprobs])
        new = plain_logprobs(model, rollout.sequence(), 0.9)
        reduce = torch.mean if ratio == "geometric" else torch.sum
        ratios = (reduce(new - old).detach() + new - new.detach()).exp()
        terms = torch.minimum(ratios * advantage, ratios.clamp(1 - epsilon, 1 + epsilon) * advantage)
        (-reduce(terms) / 4).backward()
    assert_same_gradient(gradient(model), found)
