import pytest

from reflectgym import Status
from reflectgym.envs import make_env
from reflectgym.policies import Rollout
from reflectgym.trainers.sft.demonstrations import demonstrations
from tests.models import random_policy


def assert_imitable(shown):
    for one in shown:
        seen = one.episode.task.question
        for step in one.episode.steps:
            assert all(value in seen for call in step.action.calls for value in call.arguments.values())
            seen += step.observation
        assert one.episode.metrics["success"] == one.episode.metrics["needs_met"] == 1


@pytest.mark.parametrize(
    "settings", [{}, {"faults": {"rate": 0.3}}, {"tools": 300, "k": 3}, {"reflection": "both"}]
)
def test_every_argument_comes_from_the_question_or_an_earlier_result(settings):
    shown = demonstrations(make_env("toolworld", train_tasks=60, **settings), 40, 0, mistakes=0.3, noise=0)
    assert len(shown) == 40
    assert_imitable(shown)


def test_that_holds_on_real_hotpotqa(real_data):
    shown = demonstrations(make_env("hotpotqa", data=real_data / "hotpotqa"), 150, 0, mistakes=0.2, noise=0)
    assert len(shown) == 150
    assert_imitable(shown)


def test_some_recover_from_a_mistake_which_is_itself_not_trained():
    shown = demonstrations(make_env("toolworld", train_tasks=40), 40, 0, mistakes=0.5, noise=0)
    slipped = [one for one in shown if one.mistakes]
    assert 10 < len(slipped) < 30
    statuses, chat = set(), random_policy().chat
    for one in slipped:
        (index,) = one.mistakes
        slip, repair = one.episode.steps[index : index + 2]
        statuses.add(slip.results[0].status)
        assert slip.results[0].wasted
        assert repair.results[0].met
        assert repair.action.reflection.verdict in ("error", "useless")
        sequence = Rollout(one.episode, chat.segments(one.episode, one.mistakes)).sequence()
        trained = chat.tokenizer.decode([sequence.ids[position] for position in sequence.trained])
        assert trained == "".join(s.action.text + "<|end|>" for s in one.episode.steps if s is not slip)
        assert slip.action.text in chat.tokenizer.decode(sequence.ids)
    assert statuses >= {Status.OK, Status.UNKNOWN_TOOL, Status.BAD_ARGUMENTS}


def test_a_search_for_tools_can_be_the_call_that_slips():
    env = make_env("toolworld", tools=40, k=1, train_tasks=40)
    shown = demonstrations(env, 40, seed=0, mistakes=1, noise=0)
    assert any(result.call.name == "find_tools" for one in shown for result in one.episode.results)
