"""Episodes that fail are tried again, and a run with too many has no score."""

import json
import subprocess
import sys

import pytest

from reflectgym.cli.main import main
from tests.cli.commands import QUICK, command, refusal

FLAKY = """
import os
from pathlib import Path
from reflectgym import Call
from reflectgym import Need
from reflectgym import ServiceError
from reflectgym import Task
from reflectgym.envs import ToolEnv
from reflectgym.tools.documents import tool_from_function

def double(n: int) -> int:
    "Double a number."
    return 2 * n

class Flaky(ToolEnv):
    def shared_tools(self):
        return [tool_from_function(double)]

    def load_tasks(self, split):
        needs = lambda n: (Need(Call("double", {"n": n})),)
        return [Task(str(n), f"Double {n}, for {split}.", (str(2 * n),), needs(n)) for n in range(100)]

    def step(self, action):
        task, first_bad = self.episode.task, int(os.environ["FIRST_BAD"])
        once = Path(os.environ.get("ONCE", "."), task.id)
        if int(task.id) >= first_bad and self.split == os.environ.get("BAD_SPLIT", "test"):
            if self.split == "train" and "</" in action:
                return super().step(action)  # the tiny model's vocabulary is made from demonstrations
            if "ONCE" not in os.environ or not once.exists():
                once.touch()
                raise KeyError("a bug")
        return super().step(action)
"""


@pytest.fixture
def env(tmp_path):
    (tmp_path / "flaky.py").write_text(FLAKY)
    return f"env={tmp_path / 'flaky.py'}:Flaky"


def test_a_run_whose_episodes_fail_is_unfinished_and_can_be_resumed(env, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FIRST_BAD", "10")
    words = [env, "policy=oracle", "profile=cpu", "resume=true"]
    told = refusal(capsys, "evaluate", *words, "out=run", "wandb.mode=disabled")
    assert "90 of 100" in told and "a bug" in told and not (tmp_path / "run/results.json").exists()
    monkeypatch.setenv("FIRST_BAD", "100")
    results = command("evaluate", tmp_path / "run", *words)
    assert (results["n"], results["errors"]) == (100, 0)


def test_after_the_bug_is_mended_every_episode_is_played_again(env, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FIRST_BAD", "10")
    words = ["evaluate", env, "policy=oracle", "profile=cpu", "resume=true", "out=run", "wandb.mode=disabled"]
    refusal(capsys, *words)
    mended = FLAKY.replace('raise KeyError("a bug")', "pass").replace("return 2 * n", "return f'{2 * n}!'")
    (tmp_path / "flaky.py").write_text(mended)
    subprocess.run([sys.executable, "-P", "-m", "reflectgym.cli", *words], check=True, capture_output=True)
    episodes = list(map(json.loads, (tmp_path / "run/episodes.jsonl").read_text().splitlines()))
    assert [one["steps"][0]["results"][0]["text"] for one in episodes] == [f"{2 * n}!" for n in range(100)]


def test_a_passing_failure_costs_no_task(env, tmp_path, monkeypatch):
    monkeypatch.setenv("FIRST_BAD", "50")
    monkeypatch.setenv("ONCE", str(tmp_path))
    results = command("evaluate", tmp_path / "run", env, "policy=oracle", "profile=cpu")
    assert (results["n"], results["errors"]) == (100, 0)


def test_a_few_lasting_failures_are_counted_in_sight(env, tmp_path, monkeypatch):
    monkeypatch.setenv("FIRST_BAD", "98")
    results = command("evaluate", tmp_path / "run", env, "policy=oracle", "profile=cpu")
    assert (results["n"], results["errors"]) == (98, 2)


def test_rl_does_not_learn_from_the_few_episodes_that_survive(env, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FIRST_BAD", "25")
    monkeypatch.setenv("BAD_SPLIT", "train")
    small = ["warmup.episodes=0", "train.tasks_per_step=16", "train.group_size=2", "env.max_steps=1"]
    with pytest.raises(SystemExit):
        main(["train", env, *QUICK, *small, "out=run", "wandb.mode=disabled"])
    assert "training stops" in capsys.readouterr().err and not (tmp_path / "run/results.json").exists()
