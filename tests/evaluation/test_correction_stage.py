"""Tables name the correction, and never count its gain as RL's."""

import csv
import io

import pytest

from reflectgym.cli.results import print_results
from reflectgym.evaluation.compare.api import compare
from reflectgym.evaluation.episodes import episode_row
from reflectgym.evaluation.report.html import write_run_report
from reflectgym.evaluation.scores import score_episodes
from reflectgym.evaluation.stages import stage_summaries
from tests.runs import scoring, write_run


def staged(path, seed=0, settings=(), **solved):
    """Each stage solves so many of 10 tasks."""
    played = {stage: scoring([1] * count + [0] * (10 - count)) for stage, count in solved.items()}
    training = {"algo": "grpo", "seed": seed, "rl_episodes": 64 * ("rl" in solved)}
    if "correction" in solved:
        training |= {"correction": "the gold labels", "correction_episodes": 32}
    *earlier, last = played
    run = write_run(path, played[last], seed=seed, settings=settings, training=training)
    for stage in earlier:
        run.write(f"episodes_{stage}.jsonl", map(episode_row, played[stage]))
    scores = {stage: score_episodes(episodes, []) for stage, episodes in played.items()}
    run.write_results({**run.results(), "stages": stage_summaries(played, scores, "success")})
    return run


@pytest.mark.parametrize(
    ("solved", "gain", "start"),
    [
        ({"untrained": 0, "warm_start": 2, "correction": 7, "rl": 8}, 0.1, "correction"),
        ({"untrained": 0, "warm_start": 2, "rl": 8}, 0.6, "warm start"),
        ({"untrained": 1, "rl": 8}, 0.7, "untrained"),
        ({"warm_start": 2, "correction": 7}, None, None),
    ],
)
def test_the_gain_is_rls_own(tmp_path, solved, gain, start):
    staged(tmp_path / "run", **solved)
    comparison = compare(tmp_path)
    (method,), header = comparison.methods, comparison.rows()[0]
    assert (method.gain and method.gain.value) == pytest.approx(gain)
    assert (f"The gain of RL is over the stage before it: {start}." in comparison.notes) == bool(start)
    assert ("Correction" in header) == ("correction" in solved)
    assert next(csv.DictReader(io.StringIO(comparison.as_csv())))["correction"] == str("correction" in solved)


def test_the_warm_start_never_stands_in_for_a_lost_correction(tmp_path):
    run = staged(tmp_path / "run", warm_start=2, correction=7, rl=8)
    (run.path / "episodes_correction.jsonl").unlink()
    assert compare(tmp_path).methods[0].gain is None


def test_a_run_with_no_settings_of_correction_had_none(tmp_path):
    def settings(episodes):
        return {"correction": {"episodes": episodes, "rounds": 2}, "given": []}

    staged(tmp_path / "older", 0, warm_start=2, rl=3)
    staged(tmp_path / "off", 1, settings(0), warm_start=2, rl=3)
    staged(tmp_path / "on", 2, settings(32), warm_start=2, correction=7, rl=8)
    found = {method.label: len(method.runs) for method in compare(tmp_path).methods}
    assert found == {"correction=on": 1, "correction=off": 2}
    staged(tmp_path / "more", 3, settings(64), warm_start=2, correction=7, rl=8)
    assert len(compare(tmp_path).methods) == 3


def test_a_runs_tables_give_each_stage_its_own_gain(tmp_path, capsys):
    run = staged(tmp_path / "run", warm_start=2, correction=7, rl=8)
    print_results(run.results(), run)
    printed, page = " ".join(capsys.readouterr().out.split()), write_run_report(run).read_text()
    assert "warm start correction RL" in printed and "<th>correction</th><th>RL</th>" in page
    for text in (printed, page):
        assert text.index("+0.500") < text.index("+0.100") and "correction is supervised" in text
