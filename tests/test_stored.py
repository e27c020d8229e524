"""What each released format stored still opens. These folders are never made again."""

import shutil
from pathlib import Path

import pytest

from reflectgym import InputError
from reflectgym.cli.main import main
from reflectgym.evaluation.compare.comparison import compare
from reflectgym.evaluation.compare.groups import find_runs
from reflectgym.evaluation.episodes import read_episodes
from reflectgym.evaluation.rescoring import rescored
from reflectgym.evaluation.stored import current_results
from reflectgym.experiment.layers import load_config
from reflectgym.experiment.lifecycle import resumed_run
from reflectgym.rewards import Rubric
from reflectgym.rewards.rubric import REWARDS_VERSION
from reflectgym.storage.run_folder import FORMAT, RunFolder
from tests.cli.commands import command, train

# Every episode meets its needs and answers rightly, for 0.1 + 0.15 + 0.15 + 0.1 + 1. In format 2, those of
# two hops say `finish` and then call. That one fault costs 0.4 * 1 / (1 + 2) of the reflection's 0.1.
RETURNS = {1: [1.5] * 6, 2: [1.5, 1.5 - 0.1 * 0.4 / 3] * 3}


@pytest.fixture(params=range(1, FORMAT + 1))
def run(request, tmp_path):
    stored = Path(__file__).parent / "stored" / f"format-{request.param}"
    return RunFolder.open(shutil.copytree(stored, tmp_path / "old"))


def test_its_adapter_gives_the_same_episodes(run, tmp_path):
    results = command("evaluate", tmp_path / "again", f"run={run.path}")
    assert results["metrics"] == current_results(run)["metrics"] and results["metrics"]["success"] > 0
    # Every stored result was useful, so the verdicts show nothing.
    assert {**results["metrics"], "verdict_balanced_accuracy": 1} == run.results()["metrics"]
    assert "verdict_balanced_accuracy" not in results["metrics"]
    episodes, rubric = read_episodes(tmp_path / "again/episodes.jsonl"), Rubric(reflection="step")
    assert episodes == [rescored(episode, rubric) for episode in read_episodes(run.path / "episodes.jsonl")]
    assert [episode.total_reward for episode in episodes] == pytest.approx(RETURNS[run.results()["format"]])
    protocol = results["protocol"]
    assert (protocol["rewards_version"], protocol["training"]) == (
        REWARDS_VERSION,
        run.results()["protocol"]["training"],
    )


def test_it_opens_although_it_used_the_static_cache_and_vllm(run, tmp_path):
    text = (run.path / "config.yaml").read_text()
    changed = text.replace("static_cache: false", "static_cache: true").replace("vllm: null", "vllm: server")
    assert changed.count("static_cache: true") == changed.count("vllm: server") == 1
    (run.path / "config.yaml").write_text(changed)
    results = command("evaluate", tmp_path / "again", f"run={run.path}")
    assert results["metrics"] == current_results(run)["metrics"]


def test_it_can_be_compared_with_a_new_run(run, tmp_path):
    new = train(tmp_path / "new", "algo=sft", "eval.limit=6", "policy.max_action_tokens=64")["protocol"]
    assert new["rewards_version"] == new["training"]["rewards_version"] == REWARDS_VERSION
    means = [method.mean.value for method in compare(find_runs([tmp_path])).methods]
    assert means == [run.results()["metrics"]["success"], 0]


def test_it_counts_as_finished_although_it_may_lack_newer_settings(run):
    assert ("depth" in run.config()["lora"]) == (run.results()["format"] > 1)
    config = load_config({"out": str(run.path), "resume": "true"}, run.config())
    assert resumed_run(config) == run
    config.lora.depth = 0.5
    with pytest.raises(InputError, match=r"lora\.depth=1\.0, not 0\.5"):
        resumed_run(config)


def test_it_can_be_scored_again_and_reported(run, tmp_path, capsys):
    main(["rescore", str(run.path), f"out={tmp_path / 'again'}"])
    again = RunFolder.open(tmp_path / "again").results()
    assert again["mean_return"] == pytest.approx(sum(RETURNS[run.results()["format"]]) / 6)
    assert again["protocol"]["rewards_version"] == REWARDS_VERSION
    assert "| Mean part | After |" in capsys.readouterr().out
    main(["report", str(run.path)])
    assert (
        read_episodes(run.path / "episodes.jsonl")[0].task.question in (run.path / "report.html").read_text()
    )


def test_a_new_run_can_start_from_it(run, tmp_path):
    settings = ["train.steps=1", "train.tasks_per_step=1", "train.group_size=2"]
    results = command("train", tmp_path / "next", f"run={run.path}", *settings)
    assert results["stages"]["start"]["metrics"] == current_results(run)["metrics"]
    assert run.trained_keys() <= RunFolder(tmp_path / "next").trained_keys()
