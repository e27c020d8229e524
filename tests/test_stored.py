"""What each released format stored still opens. These folders are never made again."""

import shutil
from pathlib import Path

import pytest

from reflectgym import InputError
from reflectgym.cli.main import main
from reflectgym.evaluation.compare.comparison import compare
from reflectgym.evaluation.compare.groups import find_runs
from reflectgym.evaluation.episodes import read_episodes
from reflectgym.experiment.layers import load_config
from reflectgym.experiment.lifecycle import resumed_run
from reflectgym.storage.run_folder import FORMAT, RunFolder
from tests.cli.commands import command, train


@pytest.fixture(params=range(1, FORMAT + 1))
def run(request, tmp_path):
    stored = Path(__file__).parent / "stored" / f"format-{request.param}"
    return RunFolder.open(shutil.copytree(stored, tmp_path / "old"))


def test_its_adapter_gives_the_same_episodes(run, tmp_path):
    results = command("evaluate", tmp_path / "again", f"run={run.path}")
    assert results["metrics"] == run.results()["metrics"] and results["metrics"]["success"] > 0
    assert read_episodes(tmp_path / "again/episodes.jsonl") == read_episodes(run.path / "episodes.jsonl")


def test_it_can_be_compared_with_a_new_run(run, tmp_path):
    train(tmp_path / "new", "algo=sft", "eval.limit=6", "policy.max_action_tokens=64")
    means = [method.mean.value for method in compare(find_runs([tmp_path])).methods]
    assert means == [run.results()["metrics"]["success"], 0]


def test_it_counts_as_finished_although_it_may_lack_newer_settings(run):
    assert ("depth" in run.config()["lora"]) == (run.results()["format"] > 1)
    config = load_config({"out": str(run.path), "resume": "true"}, run.config())
    assert resumed_run(config) == run
    config.lora.depth = 0.5
    with pytest.raises(InputError, match=r"lora\.depth=1\.0, not 0\.5"):
        resumed_run(config)


def test_it_can_be_scored_again_and_reported(run, tmp_path):
    main(["rescore", str(run.path), f"out={tmp_path / 'again'}"])
    assert RunFolder.open(tmp_path / "again").results()["mean_return"] == pytest.approx(
        run.results()["mean_return"]
    )
    main(["report", str(run.path)])
    assert (
        read_episodes(run.path / "episodes.jsonl")[0].task.question in (run.path / "report.html").read_text()
    )
