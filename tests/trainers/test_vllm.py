"""Training and evaluating with the vllm engine, over the stand-in."""

import os
import socket
from unittest import mock

import pytest
import torch

from reflectgym.errors import ReflectGymError
from reflectgym.evaluation.compare.groups import method_digest
from reflectgym.evaluation.episodes import read_episodes
from reflectgym.experiment import launch
from reflectgym.experiment.layers import load_config
from reflectgym.inference.models import add_lora
from reflectgym.inference.settings import LoraSettings, VllmSettings
from reflectgym.policies.local import load_policy
from reflectgym.policies.settings import PolicySettings
from tests import vllm_stand_in
from tests.cli.commands import command, refusal
from tests.models import assert_same_gradient, gradient, plain_logprobs, save_random_model
from tests.trainers.test_grpo import by_step, train, world


@pytest.fixture
def served(tmp_path, monkeypatch):
    """Installs the stand-in, and gives a maker of policies with its model."""
    folder = save_random_model(tmp_path / "model")

    def make(url=None):
        policy = load_policy(str(folder), PolicySettings(max_action_tokens=5, device="cpu", engine="vllm"))
        policy.model = add_lora(policy.model, LoraSettings(rank=2), seed=0)
        policy.vllm = VllmSettings(url)
        return policy

    def install(sharpness):
        vllm_stand_in.install(monkeypatch, folder, sharpness)
        return make

    with mock.patch.dict(os.environ):  # the engine sets vLLM's variables
        yield install


@pytest.mark.parametrize("url", [None, "http://127.0.0.1:8000"])
def test_vllm_samples_from_the_weights_of_each_step(tmp_path, served, url):
    policy = served(sharpness=1)(url)
    reports, _ = train(tmp_path, policy, estimator=by_step, steps=2, learning_rate=0.05)
    assert [report.metrics["vllm_logprob_gap"] for report in reports] == pytest.approx([0, 0], abs=1e-4)
    rollout = reports[1].rollouts[0]
    with policy.model.disable_adapter():
        untrained = plain_logprobs(policy.model, rollout.sequence(), 0.9)
    sampled = torch.tensor([value for segment in rollout.segments for value in segment.logprobs])
    assert (sampled - untrained).abs().max() > 0.01


def test_the_gap_to_vllms_arithmetic_is_corrected_by_importance_sampling(tmp_path, served):
    make = served(sharpness=1.1)
    (report,), (found,) = train(tmp_path, make(), estimator=by_step)
    model, weights = make().model, []
    for group in (report.rollouts[:4], report.rollouts[4:]):
        for rollout, steps in zip(group, by_step([one.episode for one in group]), strict=True):
            logprobs = plain_logprobs(model, rollout.sequence(), 0.9)
            sampled = sum(value for segment in rollout.segments for value in segment.logprobs)
            weights.append(weight := (logprobs.sum() - sampled).exp().item())
            by_token = torch.tensor([steps[s.step] for s in rollout.segments for _ in s.sampled])
            (-weight * (weight <= 3) * (by_token * logprobs).mean() / 8).backward()
    assert max(abs(weight - 1) for weight in weights) > 0.1
    assert_same_gradient(gradient(model), found)


def test_an_engine_that_samples_from_another_distribution_is_refused(served):
    with pytest.raises(ReflectGymError, match="not this model's"):
        served(sharpness=4)().play(world(), world().tasks)


@pytest.mark.parametrize("choice", ["train.vllm=colocate", "train.vllm=server", "policy.engine=vllm"])
def test_a_whole_run_uses_vllm_and_is_later_evaluated_without_it(tmp_path, served, choice):
    served(sharpness=1)
    small = ["env.tools=5", "env.max_steps=2", "policy.max_action_tokens=4", "eval.limit=2", "profile=cpu"]
    small += ["warmup.episodes=0", "train.steps=1", "train.tasks_per_step=1", "train.group_size=2"]
    trained = command("train", tmp_path / "run", f"model={tmp_path / 'model'}", choice, *small)
    plain = command("evaluate", tmp_path / "plain", f"run={tmp_path / 'run'}")
    again = command("evaluate", tmp_path / "again", f"run={tmp_path / 'run'}", choice)
    assert [one["protocol"].get("engine") for one in (trained, plain, again)] == ["vllm", None, "vllm"]
    episodes = [read_episodes(tmp_path / name / "episodes.jsonl") for name in ("run", "plain", "again")]
    assert episodes[0] == episodes[1] == episodes[2]


def test_what_vllm_cannot_do_is_refused_before_any_training(monkeypatch, capsys):
    assert "role adapters" in refusal(capsys, "train", "algo=autoact", "train.steps=1", "train.vllm=server")
    assert "model=tiny" in refusal(capsys, "train", "model=tiny", "train.vllm=colocate")
    assert "for another" in refusal(capsys, "train", "train.vllm=colocate", "policy.engine=builtin")
    assert "torchrun" in refusal(capsys, "evaluate", "policy.engine=vllm", "train.vllm_tensor_parallel=2")
    assert "Add train.vllm=" in refusal(capsys, "evaluate", "train.vllm_memory=0.5")
    monkeypatch.setattr(launch, "find_spec", lambda name: None)
    assert "needs vLLM" in refusal(capsys, "train", "train.vllm=colocate")
    monkeypatch.setattr(launch, "find_spec", lambda name: True)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"train.vllm_url=http://127.0.0.1:{closed.getsockname()[1]}"
        assert "No vLLM server answers" in refusal(capsys, "train", "train.vllm=server", url)


def test_both_ways_to_ask_for_vllm_are_one_method_and_not_the_default_one():
    asked = [{}, {"policy.engine": "vllm"}, {"train.vllm": "colocate"}]
    default, first, second = (
        method_digest(load_config({"profile": "cpu", **one}).portable()) for one in asked
    )
    assert default != first == second
