import pytest

from reflectgym.actions import Reflection, write_action
from reflectgym.evaluation.report.cells import stage_rows
from reflectgym.evaluation.scores import score_episodes
from tests.helpers import answer, call

RIGHT, WRONG = answer("Łódź"), answer("Lima")
AGREE, OBJECT = (write_action(reflection=Reflection(verdict, text="So.")) for verdict in ("right", "wrong"))


def scores_of(env, *plays):
    sessions = [env.begin(env.tasks[0]) for _ in plays]
    for session, actions in zip(sessions, plays, strict=True):
        for action in actions:
            session.step(action)
    return score_episodes([session.episode for session in sessions], ())


def test_a_review_s_catches_spoils_and_gain(hotpot):
    search = call("search", query="eels")
    scores = scores_of(
        hotpot(reflection="final", max_steps=2),
        [WRONG, AGREE],
        [WRONG, "No verdict."],
        [WRONG, OBJECT, WRONG],
        [WRONG, OBJECT, RIGHT],
        [WRONG, OBJECT, RIGHT],
        [RIGHT, AGREE],
        [RIGHT, OBJECT, RIGHT],
        [RIGHT, OBJECT, search],  # With no second answer, the first stands.
        [RIGHT, OBJECT, WRONG],
        [search, search],
    )
    gain = scores["review"].pop("gain")
    assert scores["review"] == {"wrong": 5, "caught": 3, "mended": 2, "right": 4, "doubted": 3, "spoiled": 1}
    assert gain["mean"] == pytest.approx(0.1) and gain["interval"][0] < 0 < gain["interval"][1]
    rows = dict(stage_rows([{**scores, "review": {**scores["review"], "gain": gain}}], []))
    assert (rows["wrong answers caught"], rows["right answers spoiled"]) == ("3 of 5", "1 of 4")


def test_with_no_review_nothing_is_reported(hotpot):
    scores = scores_of(hotpot(reflection="off"), [RIGHT])
    assert "review" not in scores and "wrong answers caught" not in dict(stage_rows([scores], []))
