"""Each preset through the real trainer."""

from dataclasses import replace
from itertools import combinations, islice
from statistics import fmean, pstdev

import pytest
import torch

from reflectgym.algorithms import RL_ALGORITHMS
from reflectgym.algorithms.advantages import find_estimator
from reflectgym.algorithms.history import Schedule
from reflectgym.errors import ReflectGymError
from reflectgym.experiment.layers import load_config
from reflectgym.trainers.rl.health import Health
from tests.models import assert_same_gradient, gradient, plain_logprobs, random_policy
from tests.trainers.test_grpo import by_step, train, weights, wordy, world


def preset(name):
    return load_config({"algo.name": name, "profile": "cpu"})


def two_rewards():
    """With one reward, GDPO would be GRPO."""
    env = world()
    last = {"function": lambda episode: len(episode.steps[-1].action.text) % 3 / 2, "weight": 0.03}
    return type(env)(rewards={**env.rubric.settings, "other": last}, tools=5, train_tasks=4, max_steps=2)


def test_clipping_fires_in_every_preset_and_no_two_give_the_same_update(tmp_path):
    start, updates = torch.cat([w.flatten() for w in weights(random_policy(), "lora").values()]), {}
    for name in RL_ALGORITHMS:
        config, policy = preset(name), random_policy()
        assert config.train.updates_per_step >= 2
        reports, _ = train(
            tmp_path, policy, two_rewards(), algo=config.algo, updates_per_step=8, learning_rate=0.8
        )
        assert max(report.metrics["clip_ratio"] for report in reports) > 0, name
        updates[name] = torch.cat([w.flatten() for w in weights(policy, "lora").values()]) - start
    assert len(updates) == 13
    for first, second in combinations(updates, 2):
        assert torch.cosine_similarity(updates[first], updates[second], 0) < 0.999, (first, second)


def objective(name, logprobs, old, advantage, mean_length):
    """One episode's term of what each paper maximises."""
    log_ratio = logprobs - old

    def clipped(ratio, low=0.2, high=0.2):
        return torch.minimum(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)

    return {
        "dr_grpo": clipped(log_ratio.exp()).sum() / (8 * 2),
        "dapo": clipped(log_ratio.exp(), high=0.28).sum() / mean_length,
        "gspo": clipped(log_ratio.mean().exp(), 3e-4, 4e-4).mean(),
        "cispo": (log_ratio.exp().clamp(max=5).detach() * advantage * logprobs).sum() / mean_length,
        "rloo": clipped(log_ratio.sum().exp()).mean(),
        "reinforce_pp": clipped(log_ratio.exp()).sum() / mean_length,
        "turn_grpo": clipped(log_ratio.exp()).sum() / mean_length,
        "rft": (advantage * logprobs).sum() / mean_length,
    }[name]


@pytest.mark.parametrize(
    "name", ["dr_grpo", "dapo", "gspo", "cispo", "rloo", "reinforce_pp", "turn_grpo", "rft"]
)
def test_the_second_update_follows_the_papers_objective(tmp_path, monkeypatch, name):
    algo, policy, model = preset(name).algo, random_policy(), random_policy().model
    estimator = by_step if name == "rft" else find_estimator(algo.estimator, algo.gamma, {})
    step, states = torch.optim.AdamW.step, []

    def remembering(self, *arguments):
        states.append({key: value.clone() for key, value in policy.model.state_dict().items()})
        return step(self, *arguments)

    monkeypatch.setattr(torch.optim.AdamW, "step", remembering)
    (report,), (_, found) = train(
        tmp_path,
        policy,
        algo=algo,
        estimator=estimator,
        updates_per_step=2,
        micro_batch=2,
        learning_rate=0.01,
    )
    model.load_state_dict(states[-1])
    rollouts = report.rollouts
    batch = [steps for at in (0, 4) for steps in estimator([one.episode for one in rollouts[at : at + 4]])]
    if name == "reinforce_pp":  # its authors whiten over tokens, with the population's variance
        tokens = [
            steps[s.step]
            for one, steps in zip(rollouts, batch, strict=True)
            for s in one.segments
            for _ in s.sampled
        ]
        batch = [[(value - fmean(tokens)) / pstdev(tokens) for value in steps] for steps in batch]
    mean_length = sum(len(rollout.sequence().trained) for rollout in rollouts) / 8
    for rollout, steps in zip(rollouts[4:], batch[4:], strict=True):
        advantage = torch.tensor([steps[s.step] for s in rollout.segments for _ in s.sampled])
        old = torch.tensor([value for segment in rollout.segments for value in segment.logprobs])
        logprobs = plain_logprobs(model, rollout.sequence(), 0.9)
        (-objective(name, logprobs, old, advantage, mean_length) / 4).backward()
    assert_same_gradient(gradient(model), found)


def test_dynamic_sampling_replaces_flat_groups_within_its_bound_and_the_budget(tmp_path):
    flat = {task.id for task in islice(Schedule(world().tasks, 0), 1, 4)}
    env = world(lambda episode: 0.5 if episode.task.id in flat else wordy(episode))
    algo = replace(preset("dapo").algo, resample=1)
    reports, _ = train(tmp_path, random_policy(), env, algo=algo, steps=3)
    assert [report.metrics["episodes"] for report in reports] == [12, 24]
    assert reports[0].metrics["zero_advantage_groups"] == pytest.approx(2 / 3)


def test_an_estimator_of_the_wrong_shape_is_named(tmp_path):
    with pytest.raises(ReflectGymError, match="a number for each of its steps"):
        train(tmp_path, random_policy(), estimator=lambda group: [1.0] * len(group))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda step: {}, None),
        (lambda step: {"success": 0.5 + step / 50, "return": 0.7 + step / 20}, None),
        (lambda step: {"return": 0.7 + step / 50}, "process reward rose"),
        (lambda step: {"zero_advantage_groups": 0.8}, "no variance"),
        (lambda step: {"success": 0.5 * (step < 10)}, "collapsed"),
        (lambda step: {"tool_call_rate": step < 10}, "no tool calls"),
    ],
)
def test_each_kind_of_trouble_is_warned_of_once(change, message):
    steady = {"success": 0.5, "return": 0.7, "reward/answer": 0.5, "tool_call_rate": 1}
    health = Health(steps=20, episodes_per_step=64, metric="success")
    warnings = [text for step in range(20) for text in health.warnings({**steady, **change(step)})]
    assert [message in text for text in warnings] == ([True] if message else [])
