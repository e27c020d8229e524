"""vLLM itself, where it is installed. It never frees its device, so each case has a process."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

from reflectgym.evaluation.episodes import read_episodes
from tests.cli.commands import command
from tests.cli.test_processes import ROOT, logged
from tests.models import save_random_model

pytestmark = pytest.mark.skipif(not find_spec("vllm"), reason='it needs pip install ".[vllm]"')


@pytest.fixture
def settings(device, monkeypatch):
    monkeypatch.setenv("VLLM_HOST_IP", "127.0.0.1")
    return [
        *(f"policy.device={device}", "profile=cpu", "env.tools=5", "env.train_tasks=4", "env.max_steps=3"),
        *("warmup.episodes=0", "policy.max_action_tokens=6", "policy.max_tokens=2048", "policy.batch_size=8"),
        *("train.steps=3", "train.tasks_per_step=2", "train.group_size=4", "train.learning_rate=1e-2"),
        *("train.updates_per_step=1", "eval.limit=3", "eval.untrained=false", "wandb.mode=disabled"),
        *("rewards.mine.function=tests.helpers:uneven_reward", "policy.engine=vllm", "train.vllm_memory=0.2"),
    ]


def assert_it_followed_the_training(run, again):
    assert min(logged(run, "rl", "grad_norm")) > 0
    assert max(logged(run, "rl", "vllm_logprob_gap")) < 0.01
    command("evaluate", again, f"run={run}", "policy.engine=builtin")
    assert read_episodes(run / "episodes.jsonl") == read_episodes(again / "episodes.jsonl")


def test_it_samples_from_each_steps_weights_and_evaluates_as_the_built_in_engine_does(tmp_path, settings):
    model = save_random_model(tmp_path / "model", "wide")
    done = subprocess.run(
        [sys.executable, ROOT / "train.py", f"model={model}", *settings, f"out={tmp_path / 'run'}"],
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-6000:]
    assert_it_followed_the_training(tmp_path / "run", tmp_path / "again")
