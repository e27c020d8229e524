import json
import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file

from reflectgym.evaluation.episodes import read_episodes
from reflectgym.io.files import read_records
from reflectgym.rewards import Rubric
from tests.cli.commands import QUICK, command, refusal, train
from tests.envs.suite import FIXTURE_ENVS
from tests.helpers import hotpot_rows, write_hotpot
from tests.models import random_policy

ROOT = Path(__file__).resolve().parents[2]
# It differs between episodes even for a model that can't act yet, so that every step has a gradient.
LENGTH_REWARD = "rewards.length.function=tests.helpers:length_reward"
SETTINGS = ["env.train_tasks=40", "algo.beta=0.1", LENGTH_REWARD]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("a run, é") / "${out}"
    train(out, *SETTINGS, "eval.untrained=true")
    return out


def adapter(folder):
    return load_file(folder / "adapter_model.safetensors")


def differ(first, second):
    return any(not torch.equal(value, second[name]) for name, value in first.items())


def logged(run, phase):
    rows = read_records(run / "metrics.jsonl")
    return [{**row, "seconds": 0} for row in rows if row["phase"] == phase]


def test_the_run_folder_tells_each_stage_apart(run):
    results = json.loads((run / "results.json").read_text())
    assert (results["format"], results["n"], list(results["stages"])) == (
        2,
        4,
        ["untrained", "warm_start", "rl"],
    )
    assert results["intervals"].keys() == results["metrics"].keys()
    assert results["stages"]["rl"]["gain"]["metric"] == "success"
    protocol = results["protocol"]
    assert (protocol["split"], protocol["profile"], protocol["tasks_trained_on"]) == ("test", "cpu", 0)
    assert (protocol["training"]["demonstrations"], protocol["training"]["rl_episodes"]) == (16, 16)
    assert results["rewards"]["length"] > 0
    assert [row["step"] for row in logged(run, "rl")] == [1, 2]


def test_saved_episodes_score_as_they_did(run):
    episodes = read_episodes(run / "episodes.jsonl")
    rubric = Rubric()
    assert len(episodes) == 4
    for episode in episodes:
        for name, score in rubric.scores(episode).items():
            assert sum(step.rewards[name] for step in episode.steps) == pytest.approx(
                rubric.weights[name] * score
            )


def test_the_adapter_is_plain_peft(run):
    model = AutoPeftModelForCausalLM.from_pretrained(run / "adapter")
    assert any(value.any() for name, value in model.named_parameters() if "lora_B" in name)


def test_kl_is_measured_from_the_warm_start(tmp_path):
    train(tmp_path, *SETTINGS, "train.updates_per_step=1", "train.learning_rate=0.01")
    first, second = (row["kl"] for row in logged(tmp_path, "rl"))
    assert first == pytest.approx(0, abs=1e-7)
    assert second > 1e-5


def test_evaluating_the_run_plays_the_same_episodes(run, tmp_path):
    results = command("evaluate", tmp_path, f"run={run}")
    assert read_records(tmp_path / "episodes.jsonl") == read_records(run / "episodes.jsonl")
    assert results["protocol"]["training"]["algo"] == "grpo"


def test_a_checkpoint_plays_the_episodes_of_its_stage(run, tmp_path):
    results = command("evaluate", tmp_path, f"run={run}", "eval.checkpoint=warm_start")
    assert read_records(tmp_path / "episodes.jsonl") == read_records(run / "episodes_warm_start.jsonl")
    assert results["protocol"]["checkpoint"] == "warm_start"


def test_a_run_does_not_freeze_the_step_limit_that_followed_from_its_hops(run, tmp_path):
    assert command("evaluate", tmp_path, f"run={run}", "env.hops=[5]")["protocol"]["max_steps"] == 8


def test_actions_that_are_cut_short_are_counted_and_warned_of(tmp_path, capsys):
    results = train(tmp_path, "env.train_tasks=20", "train.steps=0", "policy.max_action_tokens=1")
    assert results["cut_actions"] > 0
    assert capsys.readouterr().err.count("policy.max_action_tokens") == 2


def test_changed_data_is_warned_of_at_any_limit(tmp_path, capsys):
    data = write_hotpot(tmp_path / "data")
    train(tmp_path / "run", "env=hotpotqa", f"env.data={data}", "train.steps=0", "eval.limit=1")
    command("evaluate", tmp_path / "same", f"run={tmp_path / 'run'}", "eval.limit=all")
    assert "has changed" not in capsys.readouterr().err
    dev = data / "hotpot_dev_distractor_v1.json"
    dev.write_text(dev.read_text().replace('"answer": "smoked eels"', '"answer": "eels"'))
    command("evaluate", tmp_path / "changed", f"run={tmp_path / 'run'}", "eval.limit=all")
    assert "has changed since the run (split_fingerprint)" in capsys.readouterr().err


def test_an_adapter_is_refused_with_another_model_or_as_a_model(run, tmp_path, capsys):
    other = random_policy()
    other.model.unload().save_pretrained(tmp_path / "other")
    other.chat.tokenizer.save_pretrained(tmp_path / "other")
    assert "for another model" in refusal(capsys, "evaluate", f"run={run}", "model=other")
    assert "set run=" in refusal(capsys, "evaluate", f"model={run / 'adapter'}")


def test_a_seed_repeats_the_whole_run(run, tmp_path):
    train(tmp_path / "same", *SETTINGS)
    train(tmp_path / "other", *SETTINGS, "seed=1")
    assert not differ(adapter(run / "adapter"), adapter(tmp_path / "same/adapter"))
    assert logged(run, "rl") == logged(tmp_path / "same", "rl")
    assert differ(adapter(run / "adapter"), adapter(tmp_path / "other/adapter"))


def test_a_run_is_never_overwritten(run, capsys):
    before = (run / "results.json").read_bytes()
    assert "never overwritten" in refusal(capsys, "train", *QUICK, f"out={run}")
    assert "never overwritten" in refusal(capsys, "evaluate", "policy=oracle", f"out={run}")
    assert (run / "results.json").read_bytes() == before


def test_trained_tasks_are_not_evaluated_unless_asked_for(run, tmp_path, capsys):
    settings = [f"run={run}", "eval.split=train", "eval.limit=all"]
    assert "are training tasks" in refusal(capsys, "evaluate", *settings)
    results = command("evaluate", tmp_path, *settings, "eval.allow_trained=true")
    assert results["protocol"]["tasks_trained_on"] == 16 + 4


@pytest.mark.parametrize(
    ("setting", "stages"), [("warmup.episodes=0", ["untrained", "rl"]), ("train.steps=0", ["warm_start"])]
)
def test_either_stage_can_be_skipped(tmp_path, setting, stages):
    assert list(train(tmp_path, "env.train_tasks=20", setting)["stages"]) == stages
    assert len(read_records(tmp_path / "episodes.jsonl")) == 4


@pytest.mark.parametrize("name", ["hotpotqa", *FIXTURE_ENVS])
def test_every_environment_takes_real_steps(name, tmp_path):
    if name == "hotpotqa":
        settings = {"data": write_hotpot(tmp_path / "data")}
    else:
        settings = asdict(FIXTURE_ENVS[name](tmp_path).settings)
    paths = [f"env.data={settings['data']}", *(f"env.tools={tools}" for tools in settings.get("tools", ()))]
    out = tmp_path / "run"
    results = train(out, f"env={name}", *paths, "env.max_steps=4", "train.steps=1", LENGTH_REWARD)
    assert (results["protocol"]["env"], results["errors"]) == (name, 0)
    assert logged(out, "rl")[0]["grad_norm"] > 0
    assert differ(adapter(out / "checkpoints/warm_start"), adapter(out / "adapter"))


def test_a_mixture_trains_one_policy_and_reports_each_part(tmp_path, hotpot_data, capsys):
    parts = [f"env.parts.hotpotqa.data={hotpot_data}", "env.parts.toolworld.train_tasks=8"]
    results = train(
        tmp_path / "run", "env=mixture", "env.weights.toolworld=2", "env.weights.hotpotqa=1", *parts
    )
    table = capsys.readouterr().out
    assert "\n success  " in table
    assert "f1 (3)" in table
    trained = {row["id"].partition("/")[0] for row in read_records(tmp_path / "run/trained_tasks.jsonl")}
    assert trained == {"toolworld", "hotpotqa"}
    assert {name: part["n"] for name, part in results["by"]["env"].items()} == {"hotpotqa": 3, "toolworld": 4}
    assert command("evaluate", tmp_path / "again", f"run={tmp_path / 'run'}")["by"] == results["by"]
    command("evaluate", tmp_path / "other", f"run={tmp_path / 'run'}", "env.parts.hotpotqa.hits=1")
    assert "differ in hits" in refusal(capsys, "compare", tmp_path / "run", tmp_path / "other")


def test_the_autoact_set_is_refused_to_a_run_that_trained_on_it(tmp_path, capsys):
    plain, with_set = write_hotpot(tmp_path / "plain"), write_hotpot(tmp_path / "with_set")
    (with_set / "autoact_300.json").write_text(
        json.dumps([{**r, "_id": f"a{r['_id']}"} for r in hotpot_rows()[3:5]])
    )
    for name, data in {"exposed": plain, "clean": with_set}.items():
        train(tmp_path / name, "env=hotpotqa", f"env.data={data}")
    scope = [f"env.data={with_set}", "eval.split=autoact"]
    assert "are training tasks" in refusal(capsys, "evaluate", f"run={tmp_path / 'exposed'}", *scope)
    assert command("evaluate", tmp_path / "out", f"run={tmp_path / 'clean'}", *scope)["n"] == 2


def test_the_script_logs_offline_with_no_prompt_and_no_noise(tmp_path):
    env = {name: value for name, value in os.environ.items() if name != "WANDB_API_KEY"}
    env.update(HOME=str(tmp_path), NETRC=str(tmp_path / "none"))
    arguments = [sys.executable, ROOT / "train.py", *QUICK, "env.train_tasks=20"]
    done = subprocess.run(arguments, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Profile cpu: tiny" in done.stderr
    assert len(done.stderr.splitlines()) < 14
    assert "gain in success" in done.stdout
    assert len(list(tmp_path.glob("runs/*-toolworld-grpo/wandb/offline-run-*/*.wandb"))) == 1
