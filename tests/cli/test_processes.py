"""Two processes on a CPU make the run that one makes."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from reflectgym.envs.toolworld import ToolWorld
from reflectgym.evaluation.episodes import read_episodes
from reflectgym.io.files import read_records
from tests.cli.commands import command, refusal
from tests.models import save_random_model

ROOT = Path(__file__).resolve().parents[2]
TORCHRUN = "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port"
ACCELERATE = "-m accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port"


class UnevenWorld(ToolWorld):
    """The first task's episodes take three steps, and the others' one."""

    def begin(self, task):
        session = super().begin(task)
        session.steps_left = 3 if task is self.tasks[0] else 1
        return session


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    """Three groups of four, so that the middle one is split. Many updates leave a rank with no advantage."""
    model = save_random_model(tmp_path_factory.mktemp("model"))
    return [
        *(f"model={model}", "profile=cpu", "env.tools=5", "env.train_tasks=12", "env.max_steps=4"),
        *("warmup.episodes=5", "warmup.batch_size=2", "policy.max_action_tokens=4", "policy.draft_tokens=0"),
        *("train.steps=3", "train.tasks_per_step=3", "train.group_size=4", "train.micro_batch=3"),
        *("train.updates_per_step=1", "train.learning_rate=1e-2", "eval.limit=1", "eval.untrained=false"),
        *("rewards.format.weight=0", "rewards.mine.function=tests.helpers:uneven_reward"),
    ]


def launch(script, *arguments, dying_at="", launcher=TORCHRUN):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    variables = {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = subprocess.run(
        [sys.executable, *launcher.split(), str(port), *script, "wandb.mode=disabled", *arguments],
        env={**os.environ, **variables, "DIE_ONCE_THERE_IS": dying_at},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == bool(dying_at), done.stderr[-6000:]
    return done


def logged(run, phase, name):
    return [row[name] for row in read_records(run / "metrics.jsonl") if row["phase"] == phase]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "script", "more"),
    [
        (TORCHRUN, [ROOT / "train.py"], []),
        (ACCELERATE, [ROOT / "train.py"], []),
        (TORCHRUN, ["-m", "tests.fsdp_on_cpu"], ["algo.beta=0.1", "train.save_every=2"]),
    ],
    ids=["ddp", "accelerate", "fsdp, killed and resumed"],
)
def test_two_processes_train_the_same_adapter_in_one_folder(tmp_path, settings, launcher, script, more):
    settings = [*settings, *more, "train.validation_tasks=2"]
    if more:
        launch(script, *settings, "out=runs/killed", dying_at="runs/killed/resume/rl.safetensors")
    done = launch(script, *settings, *(["out=runs/killed", "resume=true"] if more else []), launcher=launcher)
    assert ("Going on with rl" in done.stderr) == bool(more)
    (together,) = (tmp_path / "runs").iterdir()
    command("train", alone := tmp_path / "alone", *settings)
    assert done.stdout.count("Results: ") == 1
    assert max(logged(alone, "rl", "zero_advantage_groups")) > 0 and max(logged(alone, "rl", "grad_norm")) > 0
    assert logged(alone, "correction", "loss")
    for phase, name in [
        ("warm_start", "loss"),
        ("correction", "loss"),
        ("rl", "return"),
        ("rl", "grad_norm"),
        ("rl", "episodes"),
    ]:
        assert logged(together, phase, name) == pytest.approx(logged(alone, phase, name), rel=1e-3)
    found, expected = (load_file(run / "adapter/adapter_model.safetensors") for run in (together, alone))
    assert found.keys() == expected.keys()
    assert all(torch.allclose(found[name], value, atol=1e-3) for name, value in expected.items())
    assert read_episodes(together / "episodes.jsonl") == read_episodes(alone / "episodes.jsonl")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "more", "file"),
    [
        (
            [ROOT / "train.py"],
            ["algo=ppo", "rewards.all.function=tests.helpers:by_place"],
            "adapter/adapter_model",
        ),
        ([ROOT / "train.py"], ["algo=tree_grpo", "algo.resample=1"], "adapter/adapter_model"),
        (
            ["-m", "tests.fsdp_on_cpu"],
            ["algo=ppo", "algo.beta=0.1", "lora.enabled=false"],
            "full_model/model",
        ),
    ],
    ids=["a critic and a batched reward", "branches and gaps", "fsdp of every weight"],
)
def test_two_processes_match_one_under_other_algorithms(tmp_path, settings, script, more, file):
    settings = [*settings, *more, "warmup.episodes=0", "train.learning_rate=1e-3"]
    launch(script, *settings, f"out={(together := tmp_path / 'together')}")
    command("train", alone := tmp_path / "alone", *settings)
    for name in ["return", "grad_norm", "sampled_tokens", *["algo/value_loss"] * ("algo=ppo" in more)]:
        assert logged(together, "rl", name) == pytest.approx(logged(alone, "rl", name), rel=1e-3)
    found, expected = (load_file(run / f"{file}.safetensors") for run in (together, alone))
    assert all(torch.allclose(found[name], value, atol=2e-4) for name, value in expected.items())


@pytest.mark.slow
def test_ranks_with_uneven_work_share_a_vllm_server(tmp_path, settings):
    uneven = [f"env={__file__}:UnevenWorld", "env.train_tasks=2", "train.tasks_per_step=2", "train.steps=2"]
    uneven += ["warmup.episodes=0", "train.vllm=server", "train.micro_batch=2"]
    launch(["-m", "tests.vllm_stand_in"], *settings, *uneven, f"out={tmp_path / 'run'}")
    assert logged(tmp_path / "run", "rl", "steps_per_episode") == [2, 2]
    assert logged(tmp_path / "run", "rl", "vllm_logprob_gap") == pytest.approx([0, 0], abs=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train algo=autoact", "algo=autoact takes one"),
        ("evaluate policy=oracle", "policy=oracle takes one"),
        ("train model=tiny warmup.batch_size=3", "must divide among 2"),
        ("train model=tiny train.tasks_per_step=1 train.group_size=6", "3 episodes must divide among 2"),
    ],
)
def test_what_two_processes_cannot_do_is_refused(monkeypatch, capsys, arguments, message):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert message in refusal(capsys, *arguments.split())
