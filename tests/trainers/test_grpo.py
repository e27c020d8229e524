"""The real trainer, on a small random model whose episodes are of uneven length."""

import json
from dataclasses import replace

import pytest
import torch
from transformers import TrainerCallback

from reflectgym import ServiceError
from reflectgym.algorithms import GRPO, advantages
from reflectgym.algorithms.advantages import standardise
from reflectgym.algorithms.history import Schedule
from reflectgym.envs import make_env
from reflectgym.inference.scoring import score_tokens
from reflectgym.storage.run_folder import RunFolder
from reflectgym.storage.tracking import Tracker
from reflectgym.trainers.arguments import train_quietly
from reflectgym.trainers.rl.loop import train_rl
from reflectgym.trainers.rl.trainer import EpisodeTrainer
from reflectgym.trainers.settings import TrainSettings
from tests.models import assert_same_gradient, gradient, plain_logprobs, random_policy

SMALL = TrainSettings(
    steps=1, tasks_per_step=2, group_size=4, updates_per_step=1, max_grad_norm=0, temperature=0.9
)


def wordy(episode):
    return min(1, sum(len(step.action.text) for step in episode.steps) / 40)


def world(reward=wordy):
    return make_env(
        "toolworld",
        tools=5,
        train_tasks=4,
        max_steps=2,
        rewards={"format": {"weight": 0}, "mine": {"function": reward}},
    )


def train(tmp_path, policy, env=None, beta=0.0, estimator=None, algo=None, loader=None, **changes):
    """(the reports, the gradient of each update)."""
    env, settings, reports, gradients = env or world(), replace(SMALL, **changes), [], []

    class Watch(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            found = [p.grad.flatten() for p in policy.model.parameters() if p.grad is not None]
            gradients.append(torch.cat(found) if found else None)

    schedule = Schedule(env.tasks, 0)
    algo = algo or GRPO(beta=beta)
    algo = replace(algo, estimator=estimator) if estimator else algo
    trainer = EpisodeTrainer(
        policy, env, schedule, settings, algo, 0, str(tmp_path), reports.append, loader=loader
    )
    trainer.add_callback(Watch)
    train_quietly(trainer)
    return reports, gradients


def weights(policy, kind):
    return {
        name: value.clone()
        for name, value in policy.model.named_parameters()
        if ("lora" in name) == (kind == "lora")
    }


def same(first, second):
    return all(torch.equal(value, second[name]) for name, value in first.items())


def by_step(group):
    return [[(index - 1.5) * (step + 1) for step in range(len(e.steps))] for index, e in enumerate(group)]


def test_advantages_on_a_worked_example():
    assert standardise([0, 1, 2]) == pytest.approx([-1, 0, 1], abs=1e-3)
    assert standardise([0.1 + 0.2, 0.3]) == standardise([5]) * 2 == [0, 0]


@pytest.mark.parametrize("estimator", [advantages.grpo, by_step])
@pytest.mark.parametrize(
    "changes", [{"micro_batch": 1}, {"micro_batch": 3}, {"gradient_checkpointing": True}]
)
def test_the_gradient_is_grpos_on_the_sampled_tokens_at_any_micro_batch(tmp_path, estimator, changes):
    (report,), (found,) = train(tmp_path, random_policy(), estimator=estimator, **changes)
    model, rollouts = random_policy().model, report.rollouts
    assert len({len(rollout.sequence().trained) for rollout in rollouts}) > 2
    for group in (rollouts[:4], rollouts[4:]):
        assert len({rollout.episode.task.id for rollout in group}) == 1
        for rollout, steps in zip(group, estimator([rollout.episode for rollout in group]), strict=True):
            by_token = torch.tensor([steps[s.step] for s in rollout.segments for _ in s.sampled])
            (-(by_token * plain_logprobs(model, rollout.sequence(), 0.9)).mean() / 8).backward()
    assert_same_gradient(gradient(model), found)


def test_the_end_of_a_turn_is_trained_although_it_is_the_padding_token(tmp_path):
    policy = random_policy()
    assert policy.chat.tokenizer.pad_token_id == policy.chat.end_of_turn
    policy.model.get_output_embeddings().bias.data[policy.chat.end_of_turn] = 9
    (report,), (found,) = train(tmp_path, policy, estimator=by_step, max_grad_norm=0)
    only_ends = [
        r for r in report.rollouts if all(s.sampled == [policy.chat.end_of_turn] for s in r.segments)
    ]
    assert only_ends
    assert all(len(rollout.sequence().trained) == 2 for rollout in only_ends)
    assert found.norm() > 0


def test_the_first_update_is_on_policy_and_a_later_one_is_clipped(tmp_path, monkeypatch):
    scored, score = [], score_tokens
    monkeypatch.setattr(
        "reflectgym.trainers.rl.passes.score_tokens", lambda *args: scored.append(score(*args)) or scored[-1]
    )
    (report,), _ = train(
        tmp_path, random_policy(dropout=0.5), estimator=by_step, updates_per_step=2, learning_rate=0.05
    )
    sampler = [value for rollout in report.rollouts[:4] for s in rollout.segments for value in s.logprobs]
    assert torch.allclose(scored[0], torch.tensor(sampler), atol=1e-4)
    assert report.metrics["clip_ratio"] > 0


def test_groups_with_equal_rewards_cost_no_pass_and_are_counted(tmp_path, monkeypatch):
    passes, score = [], score_tokens
    monkeypatch.setattr(
        "reflectgym.trainers.rl.passes.score_tokens",
        lambda model, rows, t: passes.append(len(rows)) or score(model, rows, t),
    )
    first = next(Schedule(world().tasks, 0)).id
    env = world(lambda episode: 0.5 if episode.task.id == first else wordy(episode))
    (report,), _ = train(tmp_path, random_policy(), env)
    assert (passes, report.metrics["zero_advantage_groups"]) == ([4], 0.5)

    policy = random_policy()
    (report,), gradients = train(tmp_path, policy, world(lambda _: 0.5))
    assert (passes, gradients, report.metrics["zero_advantage_groups"]) == ([4], [None], 1)
    assert same(weights(policy, "lora"), weights(random_policy(), "lora"))


def test_kl_is_from_the_policy_that_rl_started_with_and_the_base_is_untouched(tmp_path):
    policy = random_policy()
    base = weights(policy, "base")
    reports, _ = train(tmp_path, policy, beta=0.1, steps=3, learning_rate=0.01)
    assert reports[0].metrics["kl"] == pytest.approx(0, abs=1e-7)
    assert reports[2].metrics["kl"] > 1e-4
    assert same(base, weights(policy, "base"))
    reference = {
        name.replace(".ref_default.", ".default."): value
        for name, value in weights(policy, "lora").items()
        if ".ref_default." in name
    }
    assert same(weights(random_policy(), "lora"), reference)


def test_a_gradient_that_is_not_finite_is_never_applied(tmp_path, capsys):
    class Steep(GRPO):
        def loss(self, batch):
            return (0 * batch.logprobs.sum()).sqrt()

    policy = random_policy()
    train(tmp_path, policy, algo=Steep())
    assert "not finite" in capsys.readouterr().err
    assert same(weights(policy, "lora"), weights(random_policy(), "lora"))


def test_a_failed_episode_is_recorded_and_a_policy_that_never_calls_is_warned_of(
    tmp_path, monkeypatch, capsys
):
    env, steps = world(), iter(range(1000))
    step = type(env).step

    doomed = []

    def failing_on_every_try(self, action):
        if next(steps) == 3:
            doomed.append((self.episode.task.id, action))
        if (self.episode.task.id, action) in doomed:
            raise ServiceError("down")
        return step(self, action)

    monkeypatch.setattr(type(env), "step", failing_on_every_try)
    with Tracker(RunFolder.create(tmp_path, {}), mode="disabled") as tracker:
        train_rl(
            random_policy(),
            env,
            Schedule(env.tasks, 0),
            replace(SMALL, steps=2, save_every=2),
            GRPO(),
            0,
            tracker,
        )
    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [(line["step"], line["errors"], line["tool_call_rate"]) for line in lines] == [
        (1, 1, 0),
        (2, 0, 0),
    ]
    assert "ServiceError: down" in (tmp_path / "errors.jsonl").read_text()
    assert "makes no tool calls" in capsys.readouterr().err
    assert (tmp_path / "checkpoints/step-2/adapter_model.safetensors").exists()


def test_training_sends_no_usage_report_and_takes_its_kernels_out_again(tmp_path, monkeypatch):
    policy, sent = random_policy(), []
    monkeypatch.delenv("CI", raising=False)  # TRL sends none where this is set
    monkeypatch.setattr("trl.trainer.base_trainer.send_telemetry", lambda *_, **report: sent.append(report))
    train(tmp_path, policy)
    assert not sent
    assert not any("forward" in vars(module) for module in policy.model.get_base_model().model.modules())
