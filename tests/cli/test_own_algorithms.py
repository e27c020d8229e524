"""The examples of algorithms train, resume, sweep and compare, as the built-in ones do."""

import ast
import json
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import reflectgym
from reflectgym import algorithms
from reflectgym.cli.main import main
from reflectgym.io.files import read_records
from reflectgym.trainers import snapshots
from reflectgym.trainers.rl.batches import Batches
from tests.cli.commands import command, refusal
from tests.models import save_random_model

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
OWN = {
    "entropy_bonus": (f"{EXAMPLES}/entropy_bonus.py:EntropyBonus", "algo.bonus"),
    "forking_tokens": (f"{EXAMPLES}/forking_tokens.py:ForkingTokens", "algo.share"),
    "short_first": (f"{EXAMPLES}/curriculum.py:ShortFirst", "algo.promote_at"),
}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    model = save_random_model(tmp_path_factory.mktemp("model"))
    return [
        *(f"model={model}", "profile=cpu", "env.tools=5", "env.train_tasks=12", "env.max_steps=2"),
        *("warmup.episodes=0", "policy.max_action_tokens=4", "policy.draft_tokens=0", "eval.limit=1"),
        *("train.steps=3", "train.tasks_per_step=2", "train.group_size=4", "train.learning_rate=1e-2"),
        *("rewards.format.weight=0", "rewards.mine.function=tests.helpers:spelling_reward"),
    ]


def same_weights(first, second, file="adapter/adapter_model.safetensors"):
    found, expected = (load_file(run / file) for run in (first, second))
    return found.keys() == expected.keys() and all(torch.equal(found[key], expected[key]) for key in found)


def rl_lines(run):
    return [{**row, "seconds": 0} for row in read_records(run / "metrics.jsonl") if row["phase"] == "rl"]


def stop_before(monkeypatch, step, out, *settings):
    draw = Batches.draw

    def stopping(self, policy):
        if self.done.steps + 1 == step:
            raise KeyboardInterrupt
        return draw(self, policy)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(snapshots, "SAVING_SHARE", float("inf"))
        patch.setattr(Batches, "draw", stopping)
        command("train", out, *settings)


@pytest.mark.parametrize("name", OWN)
def test_an_example_is_short_and_imports_only_public_names(name):
    source = Path(OWN[name][0].rpartition(":")[0]).read_text()
    assert len(source.splitlines()) < 40
    for node in ast.walk(ast.parse(source)):
        assert not (isinstance(node, ast.Attribute) and node.attr.startswith("_"))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("reflectgym"):
            assert node.module == "reflectgym.algorithms"
            assert {alias.name for alias in node.names} <= set(algorithms.__all__)


@pytest.mark.parametrize(
    "settings",
    [
        *([f"algo={reference}", f"{key}=0"] for reference, key in [OWN["short_first"]]),
        *([f"algo={OWN[name][0]}"] for name in ("entropy_bonus", "forking_tokens")),
        ["algo=ppo", "algo.beta=0.1"],
        ["algo=tree_grpo", "algo.skip_after=1", "env.train_tasks=3"],
    ],
    ids=["curriculum", "loss", "advantages", "ppo", "tree and filter"],
)
def test_an_algorithm_resumes_to_the_same_weights(tmp_path, monkeypatch, capsys, small, settings):
    command("train", whole := tmp_path / "whole", *small, *settings)
    stop_before(monkeypatch, 3, stopped := tmp_path / "stopped", *small, *settings)
    command("train", stopped, *small, *settings, "resume=true")
    assert "Going on with rl after update 4" in capsys.readouterr().err
    assert same_weights(stopped, whole) and rl_lines(stopped) == rl_lines(whole)
    assert all(line["grad_norm"] for line in rl_lines(whole)[1:])
    for name in ("groups.jsonl", "trained_tasks.jsonl"):
        assert (stopped / name).read_text() == (whole / name).read_text()


@pytest.mark.slow
def test_each_example_is_swept_and_compared_under_its_own_name(tmp_path, monkeypatch, small):
    monkeypatch.setenv("PYTHONPATH", str(EXAMPLES.parent))  # each run has a process, which imports the reward
    command("train", tmp_path / "all/grpo", *small)
    for name, (reference, key) in OWN.items():
        sweep = {"program": "train.py", "method": "grid", "parameters": {key: {"values": [0.1, 0.5]}}}
        (tmp_path / "sweep.yaml").write_text(json.dumps(sweep))
        main(["sweep", "sweep.yaml", f"out=all/{name}", f"algo={reference}", *small, "wandb.mode=disabled"])
    table = str(reflectgym.compare(tmp_path / "all"))
    for name, (_, key) in OWN.items():
        assert f"{name} {key}=0.1" in table and f"{name} {key}=0.5" in table


def test_a_class_in_memory_is_named_after_itself_and_is_not_needed_to_evaluate(tmp_path, small):
    @dataclass
    class Halved(algorithms.DAPO):
        scale: float = 1.0

        def advantages(self, batch):
            self.log("scale", self.scale)
            return super().advantages(batch) * self.scale

    settings = dict(word.split("=", 1) for word in [*small, "wandb.mode=disabled", "train.steps=1"])
    run = reflectgym.train(**settings, algo=Halved(scale=0.5, loss_="token_sum"), out="runs/own")
    reflectgym.train(**settings, algo=algorithms.DAPO(loss_="token_sum"), out="runs/dapo")
    assert run.config["algo"].items() >= {"scale": 0.5, "loss": "token_sum", "resample": 2}.items()
    assert rl_lines(run.path)[0]["algo/scale"] == 0.5
    assert {method.label for method in reflectgym.compare("runs").methods} == {"Halved", "dapo"}
    moved = command("evaluate", tmp_path / "eval", f"run={run.path}", "eval.limit=1")
    assert moved["protocol"]["training"]["algo"] == "Halved"


def test_a_mistake_shows_before_a_folder_is_made(tmp_path, capsys, small):
    source = (EXAMPLES / "entropy_bonus.py").read_text()
    (tmp_path / "mine.py").write_text(source.replace("- weight * entropy", "+ (-entropy).log()"))
    message = refusal(capsys, "train", *small, "algo=mine.py:EntropyBonus", "out=run")
    assert "EntropyBonus.loss is nan" in message and not (tmp_path / "run").exists()


def test_an_edited_class_is_not_resumed(tmp_path, capsys, small):
    (tmp_path / "mine.py").write_text(source := (EXAMPLES / "entropy_bonus.py").read_text())
    command("train", tmp_path / "run", *(settings := [*small, "algo=mine.py:EntropyBonus", "train.steps=1"]))
    (tmp_path / "mine.py").write_text(source.replace("- weight", "+ weight"))
    message = refusal(capsys, "train", *settings, f"out={tmp_path / 'run'}", "resume=true", "train.steps=2")
    assert "has changed since" in message and "mine.py" in message


def test_the_saved_groups_are_bounded_and_spread_over_the_run(tmp_path, small):
    settings = ["train.steps=7", "train.saved_groups=2", "algo=turn_grpo", "train.tasks_per_step=1"]
    command("train", tmp_path / "run", *small, *settings)
    groups = read_records(tmp_path / "run/groups.jsonl")
    assert [group["step"] for group in groups] == [1, 5]
    for group in groups:
        steps = [
            [reflectgym.Step(None, rewards=s["rewards"]) for s in one["steps"]] for one in group["episodes"]
        ]
        expected = algorithms.advantages.turn_grpo(
            [reflectgym.Episode(None, steps=own) for own in steps], 0.95
        )
        found = [[step["advantage"] for step in one["steps"]] for one in group["episodes"]]
        assert any(map(any, found)) and found == [pytest.approx(row, abs=1e-5) for row in expected]
