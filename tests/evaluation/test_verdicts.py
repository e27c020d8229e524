"""The verdicts' accuracy is measured within each position, so a position alone can't pass it."""

import json
import random
from itertools import product

import pytest

from reflectgym import Call, Reflection
from reflectgym.actions import Action
from reflectgym.cli.results import print_results
from reflectgym.episode import CallResult, Due, Episode, Status, Step, Stop, Task
from reflectgym.evaluation.episodes import episode_row
from reflectgym.evaluation.report.html import write_run_report
from reflectgym.evaluation.scores import score_episodes
from reflectgym.evaluation.stages import stage_summaries
from reflectgym.evaluation.stored import current_results
from tests.runs import write_run

ACCURACY = "verdict_balanced_accuracy"
USEFUL, USELESS, ERROR = VERDICTS = ("useful", "useless", "error")


def judging(*pairs):
    """An episode from the (truth, verdict) of each step after the first."""
    steps = [Step(Action(""))]
    for truth, said in pairs:
        if is_review := truth in ("right", "wrong"):
            steps[-1].grade = {"success": float(truth == "right")}
        else:
            status = Status.FAILED if truth == ERROR else Status.OK
            steps[-1].results = (CallResult(Call("look", {}), status, "", (0,) * (truth == USEFUL)),)
        action = Action("", reflection=said and Reflection(said, "continue", "So it is."))
        steps.append(Step(action, Due.REVIEW if is_review else Due.REFLECTION))
    task = Task("t", "Why?", tags={"level": "easy"})
    return Episode(task, steps=steps, stop=Stop.ANSWERED, metrics={"success": 1.0})


def truths():
    """The first result is mostly useful and never an error. Later ones are mostly not useful."""
    generator, weights = random.Random(0), [(9, 1, 0), (1, 6, 2), (1, 2, 6)]
    return [[generator.choices(VERDICTS, w)[0] for w in weights[: 1 + n % 3]] for n in range(120)]


WORKED = [
    judging((USEFUL, USEFUL), (USEFUL, USEFUL), (ERROR, ERROR)),
    judging((USEFUL, USEFUL), (USELESS, USELESS), (ERROR, ERROR)),
    judging((USEFUL, None), (ERROR, USELESS)),
    judging((USELESS, USELESS), ("right", "right")),
    judging((USELESS, USEFUL), ("wrong", "right")),
    judging(),
]
# Step 2 has 5 verdicts, step 3 has 3, and its reviews are 2. Step 4 has only errors, and is left out.
WORKED_ACCURACY = (5 * (2 / 3 + 1 / 2) / 2 + 3 * (1 + 1 + 0) / 3 + 2 * (1 + 0) / 2) / 10
WORKED_CHANCE = (5 / 2 + 3 / 3 + 2 / 2) / 10


def test_a_worked_example():
    scores = score_episodes(WORKED, [])
    assert scores["metrics"][ACCURACY] == pytest.approx(WORKED_ACCURACY)
    assert (scores["verdict_chance"], scores["counts"][ACCURACY]) == (pytest.approx(WORKED_CHANCE), 5)
    table = scores["verdicts_by_position"]
    assert list(table) == ["step 2", "step 3", "step 4", "review 3"]
    assert table["step 2"] == {USEFUL: {"n": 3, "recall": 2 / 3}, USELESS: {"n": 2, "recall": 0.5}}
    assert scores["verdicts_judged"] == {ERROR: 3, "right": 1, USEFUL: 4, USELESS: 3, "wrong": 1}


@pytest.mark.parametrize("rule", list(product(VERDICTS, repeat=3)))
def test_a_rule_that_knows_only_the_position_scores_at_chance(rule):
    scores = score_episodes([judging(*zip(one, rule, strict=False)) for one in truths()], [])
    assert scores["verdict_chance"] == pytest.approx((120 / 2 + 80 / 3 + 40 / 3) / 240)
    # No first result is an error, so to say so forfeits that position.
    lost = 120 / 2 / 240 if rule[0] == ERROR else 0
    assert scores["metrics"][ACCURACY] == pytest.approx(scores["verdict_chance"] - lost)


def test_a_perfect_judge_scores_one():
    scores = score_episodes([judging(*zip(one, one, strict=True)) for one in truths()], [])
    low, high = scores["intervals"][ACCURACY]
    assert scores["metrics"][ACCURACY] == high == 1 and scores["verdict_chance"] < low < 0.95


def test_there_is_no_accuracy_where_the_position_settles_every_verdict():
    scores = score_episodes([judging((USEFUL, USEFUL), (USELESS, USELESS))] * 5, [])
    assert all(ACCURACY not in scores[key] for key in ("metrics", "intervals", "counts"))
    assert "verdict_chance" not in scores and scores["verdicts_judged"] == {USEFUL: 5, USELESS: 5}


def summaries(results):
    tops = [results, *results["stages"].values()]
    return tops + [one["by"]["level"]["easy"] for one in tops]


@pytest.fixture
def older(tmp_path):
    """A run of two stages, with an accuracy of 0.99 over all positions at once."""
    run = write_run(tmp_path / "run", WORKED)
    run.write("episodes_warm_start.jsonl", map(episode_row, WORKED))
    played = {"warm_start": WORKED, "rl": WORKED}
    stages = stage_summaries(played, {stage: score_episodes(WORKED, []) for stage in played}, "success")
    results = json.loads(json.dumps({**run.results(), "stages": stages}))
    for summary in summaries(results):
        summary["metrics"][ACCURACY] = 0.99
        del summary["verdict_chance"], summary["verdicts_by_position"]
    run.write_results(results)
    return run


def test_a_stored_accuracy_is_worked_out_again_and_shown_with_chance(older, capsys):
    found = [summary["metrics"][ACCURACY] for summary in summaries(current_results(older))]
    assert found == pytest.approx([WORKED_ACCURACY] * 6)
    print_results(older.results(), older)
    printed = " ".join(capsys.readouterr().out.split())
    assert "verdicts by chance 0.450 0.450" in printed and "0.990" not in printed
    assert "<td>verdicts by chance</td><td>0.450</td>" in write_run_report(older).read_text()


def test_a_stored_accuracy_with_no_episodes_is_dropped(older):
    (older.path / "episodes_warm_start.jsonl").unlink()
    found = current_results(older)
    assert [list(summary["metrics"]) for summary in summaries(found)] == [["success"]] * 6
    assert found["stages"]["rl"]["gain"] == older.results()["stages"]["rl"]["gain"]
