import json

import pytest

from reflectgym.cli.main import main
from reflectgym.evaluation.episodes import read_episodes
from tests.cli.commands import command, refusal

PLAY = ["profile=cpu", "policy=random", "eval.limit=30", "env.faults.rate=0.3", "env.reflection=both"]
CHANGES = ["rewards.format.weight=0", "rewards.mine.function=tests.helpers:length_reward"]


@pytest.mark.parametrize("changes", [[], [*CHANGES, "rewards.parameters.binary=true"]])
def test_scoring_again_gives_what_playing_again_gives(tmp_path, changes, capsys):
    command("evaluate", tmp_path / "run", *PLAY)
    before = (tmp_path / "run/episodes.jsonl").read_bytes()
    expected = command("evaluate", tmp_path / "played", *PLAY, *changes)
    main(["rescore", str(tmp_path / "run"), *changes])
    assert "| Mean part | Before | After |" in capsys.readouterr().out
    again = tmp_path / "run/rescored-1"
    assert read_episodes(again / "episodes.jsonl") == read_episodes(tmp_path / "played/episodes.jsonl")
    assert json.loads((again / "results.json").read_text())["rewards"] == expected["rewards"]
    assert (tmp_path / "run/episodes.jsonl").read_bytes() == before


def test_only_rewards_can_change(tmp_path, capsys):
    command("evaluate", tmp_path / "run", *PLAY)
    assert "rewards.NAME" in refusal(capsys, "rescore", tmp_path / "run", "env.max_steps=2")
    assert "Did you mean format" in refusal(capsys, "rescore", tmp_path / "run", "rewards.fromat.weight=1")
