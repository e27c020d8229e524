"""TRL's vLLM integration, over the stand-in."""

import os
import socket
from functools import partial
from unittest import mock

import pytest
import torch

from reflectgym.experiment import launch
from reflectgym.inference.models import add_lora
from reflectgym.inference.settings import LoraSettings
from reflectgym.policies.local import load_policy
from reflectgym.policies.settings import PolicySettings
from tests import vllm_stand_in
from tests.cli.commands import refusal
from tests.models import assert_same_gradient, gradient, plain_logprobs, save_random_model
from tests.trainers.test_grpo import by_step, train


@pytest.fixture
def served(tmp_path, monkeypatch):
    """Installs the stand-in, and gives a maker of policies with its model."""
    folder = save_random_model(tmp_path / "model")

    def make():
        policy = load_policy(str(folder), PolicySettings(max_action_tokens=5, device="cpu"))
        policy.model = add_lora(policy.model, LoraSettings(rank=2), seed=0)
        return policy

    def install(sharpness):
        vllm_stand_in.install(partial(monkeypatch.setattr, raising=False), folder, sharpness)
        return make

    with mock.patch.dict(os.environ):  # TRL sets a launcher's variables for vLLM
        yield install


@pytest.mark.parametrize("mode", ["colocate", "server"])
def test_vllm_samples_from_the_weights_of_each_step(tmp_path, served, mode):
    policy = served(sharpness=1)()
    reports, _ = train(tmp_path, policy, estimator=by_step, vllm=mode, steps=2, learning_rate=0.05)
    assert [report.metrics["vllm_logprob_gap"] for report in reports] == pytest.approx([0, 0], abs=1e-4)
    rollout = reports[1].rollouts[0]
    with policy.model.disable_adapter():
        untrained = plain_logprobs(policy.model, rollout.sequence(), 0.9)
    sampled = torch.tensor([value for segment in rollout.segments for value in segment.logprobs])
    assert (sampled - untrained).abs().max() > 0.01


def test_the_gap_to_vllms_arithmetic_is_corrected_by_importance_sampling(tmp_path, served):
    make = served(sharpness=1.1)
    (report,), (found,) = train(tmp_path, make(), estimator=by_step, vllm="colocate")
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


def test_what_vllm_cannot_do_is_refused_before_any_training(monkeypatch, capsys):
    assert "role adapters" in refusal(capsys, "train", "algo=autoact", "train.steps=1", "train.vllm=server")
    assert "model=tiny" in refusal(capsys, "train", "model=tiny", "train.vllm=colocate")
    monkeypatch.setattr(launch, "find_spec", lambda name: None)
    assert "needs vLLM" in refusal(capsys, "train", "train.vllm=colocate")
    monkeypatch.setattr(launch, "find_spec", lambda name: True)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"train.vllm_url=http://127.0.0.1:{closed.getsockname()[1]}"
        assert "No vLLM server answers" in refusal(capsys, "train", "train.vllm=server", url)
