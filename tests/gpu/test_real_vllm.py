"""vLLM itself, where it is installed. It never frees its device, so each case has a process."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch

from reflectgym.envs import make_env
from reflectgym.evaluation.episodes import read_episodes
from reflectgym.inference.settings import VllmSettings
from reflectgym.policies.local import load_policy
from reflectgym.policies.settings import PolicySettings
from tests.cli.commands import command
from tests.cli.test_processes import ROOT, launch, logged
from tests.models import save_random_model, save_vision_model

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
    command("evaluate", again, f"run={run}", "policy.engine=builtin", "trust=true")
    assert read_episodes(run / "episodes.jsonl") == read_episodes(again / "episodes.jsonl")


def train_apart(*arguments):
    variables = {**os.environ, "PYTHONPATH": str(ROOT)}
    words = [sys.executable, ROOT / "train.py", *arguments]
    done = subprocess.run(words, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]


@pytest.mark.parametrize("family", ["wide", "gemma3"])
def test_it_follows_the_training_and_evaluates_as_the_built_in_engine_does(tmp_path, settings, family):
    model = (save_random_model if family == "wide" else save_vision_model)(tmp_path / "model", family)
    train_apart(f"model={model}", *settings, f"out={tmp_path / 'run'}")
    assert_it_followed_the_training(tmp_path / "run", tmp_path / "again")


def test_the_weights_of_qwen3_5_reach_it(tmp_path, settings):
    model = save_vision_model(tmp_path / "model", "qwen3_5")
    train_apart(f"model={model}", *settings, "policy.dtype=bfloat16", f"out={tmp_path / 'run'}")
    assert min(logged(tmp_path / "run", "rl", "grad_norm")) > 0
    assert max(logged(tmp_path / "run", "rl", "vllm_logprob_gap")) < 0.05


def test_a_server_writes_the_greedy_episodes_of_the_built_in_engine(tmp_path, settings, device, monkeypatch):
    """The server keeps the weights that it loaded, since sending any takes NCCL and a second GPU."""
    for method in ("init_communicator", "update_named_params"):
        monkeypatch.setattr(f"trl.generation.vllm_client.VLLMClient.{method}", lambda *_: None)
    model, env = save_random_model(tmp_path, "wide"), make_env("toolworld", train_tasks=3, max_steps=3)
    policy = load_policy(str(model), PolicySettings(device=device, engine="builtin", max_action_tokens=6))
    expected = [one.sequence() for one in policy.play(env, env.tasks)]
    with served(model) as url:
        policy.settings, policy.vllm = replace(policy.settings, engine="vllm"), VllmSettings(url)
        assert [one.sequence() for one in policy.play(env, env.tasks)] == expected
        assert not any(one.episode.error for one in policy.at_temperature(0.5).play(env, env.tasks))


@contextmanager
def served(model):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    options = (
        f"--host 127.0.0.1 --port {port} --logprobs-mode processed_logprobs --gpu-memory-utilization 0.2"
    )
    words = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, *options.split()]
    variables = {**os.environ, "VLLM_SERVER_DEV_MODE": "1", "VLLM_NO_USAGE_STATS": "1"}
    with subprocess.Popen([*words, "--dtype=float32", "--enforce-eager"], env=variables) as server:
        try:
            while not answers(port):
                assert server.poll() is None
                time.sleep(1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def answers(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.parametrize("sharers", [1, 2])
def test_two_processes_with_a_copy_each_or_one_between_them(tmp_path, settings, device, sharers):
    if device != "cpu" and torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")
    model = save_random_model(tmp_path / "model", "wide")
    uneven = [f"env={ROOT}/tests/cli/test_processes.py:UnevenWorld", f"train.vllm_tensor_parallel={sharers}"]
    launch([ROOT / "train.py"], f"model={model}", *settings, *uneven, f"out={tmp_path / 'run'}")
    assert_it_followed_the_training(tmp_path / "run", tmp_path / "again")
